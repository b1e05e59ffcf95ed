// Byte-pair merging itself: join the best-ranked pair of neighbours, leftmost first, until none is left.
#pragma once

#include <numeric>

#include "pair_table.h"

namespace tokend {

struct Token {
  Symbol symbol;
  uint32_t length;  // In input symbols.
};

// Merges one run of symbols, of any length.
class Merger {
 public:
  // `symbols` must not be empty.
  void merge(const PairTable& pairs, std::span<const Symbol> symbols) {
    const uint32_t size = size_ = symbols.size();
    if (nodes_.size() <= size) nodes_.resize(size + 1), keys_.resize(2 * size + 2 * kFanOut);
    Node* nodes = nodes_.data();
    // The node past the end is also the one before the start. It merges with nothing.
    nodes[size].symbol = kNoSymbol;
    for (uint32_t at = 0; at + 1 < size; ++at)
      nodes[at] = {pairs.prefetch_pair(symbols[at], symbols[at + 1]), symbols[at], at - 1, at + 1};
    nodes[size - 1] = {{}, symbols.back(), size - 2, size};
    nodes[0].previous = size;
    for (uint64_t best = rank_all_pairs(pairs); best >> 32 < kNoSymbol;) {
      Symbol merged = best >> 32;
      uint32_t at = uint32_t(best), gone = nodes[at].next, next = nodes[gone].next;
      nodes[at].symbol = merged, nodes[at].next = next, nodes[next].previous = at;
      auto with_previous = pairs.prefetch_pair(nodes[nodes[at].previous].symbol, merged);
      auto with_next = pairs.prefetch_pair(merged, nodes[next].symbol);
      uint32_t previous = nodes[at].previous & -(at != 0);
      keys_[previous] = rank_key(pairs.look_up(with_previous), previous);
      keys_[at] = rank_key(pairs.look_up(with_next), at);
      keys_[gone] = kNoKey;
      best = best_after_changes(previous, gone);
    }
  }

  Symbol first() const { return nodes_[0].symbol; }
  void each_token(auto visit) const {
    for (uint32_t at = 0; at < size_; at = nodes_[at].next)
      visit(Token{nodes_[at].symbol, nodes_[at].next - at});
  }

 private:
  static constexpr size_t kFanOut = 8;
  static constexpr uint64_t kNoKey = ~0ull;

  struct Node {
    PairTable::PendingLookup first_pair;
    Symbol symbol;
    uint32_t previous, next;
  };

  static uint64_t rank_key(uint64_t merged, uint32_t at) { return merged << 32 | at; }
  static size_t groups_for(size_t count) { return (count + kFanOut - 1) / kFanOut; }
  static uint64_t best_of_group(const uint64_t* b) {
    return lower(lower(lower(b[0], b[1]), lower(b[2], b[3])), lower(lower(b[4], b[5]), lower(b[6], b[7])));
  }

  uint64_t rank_all_pairs(const PairTable& pairs) {
    uint64_t* level = keys_.data();
    const size_t size = size_;
    for (size_t at = 0; at + 1 < size; ++at) level[at] = rank_key(pairs.look_up(nodes_[at].first_pair), at);
    level[size - 1] = kNoKey;
    for (size_t count = size;; count = groups_for(count), level += count * kFanOut) {
      std::fill_n(level + count, kFanOut, kNoKey);
      if (count <= kFanOut) return best_after_changes(0, size - 1);
    }
  }

  uint64_t best_after_changes(size_t first, size_t last) {
    uint64_t* level = keys_.data();
    for (size_t count = size_; count > kFanOut;) {
      count = groups_for(count), first /= kFanOut, last /= kFanOut;
      uint64_t* above = level + count * kFanOut;
      for (size_t group = first; group <= last; ++group)
        above[group] = best_of_group(level + group * kFanOut);
      level = above;
    }
    return best_of_group(level);
  }

  uint32_t size_ = 0;
  std::vector<Node> nodes_;
  // A tournament tree picks the next merge: a key (rank, position) for each pair, then the best of every
  // eight, and so on up. Unlike a heap, it has no branch that depends on the ranks.
  std::vector<uint64_t> keys_;
};

// Merges input of any length a window at a time, which keeps the time linear and the scratch space in cache.
//
// That is exact, because a sequence of tokens is the right one if and only if every two neighbours,
// merged alone, come out as those two. So each window starts a little early. If its first token comes out
// unchanged, the boundary is right; if not, the window starts earlier still.
inline void merge_in_windows(const PairTable& pairs, std::span<const Symbol> symbols, size_t window,
                             Merger& merger, std::vector<Token>& tokens) {
  tokens.clear();
  for (size_t done = 0; done < symbols.size();) {
    size_t start = done, end;
    for (size_t redo = 2;; redo *= 2) {
      Symbol first = kNoSymbol;
      for (size_t i = 0; i < redo && !tokens.empty(); ++i) {
        first = tokens.back().symbol, start -= tokens.back().length;
        tokens.pop_back();
      }
      // Going further forward than back pays for going back.
      end = std::min(symbols.size(), done + std::max(window, 4 * (done - start)));
      merger.merge(pairs, symbols.subspan(start, end - start));
      if (start == 0 || merger.first() == first) break;
    }
    merger.each_token([&](Token token) { tokens.push_back(token); });
    done = end;
  }
}

}  // namespace tokend
