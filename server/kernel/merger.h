// Byte-pair merging itself: join the best-ranked pair of neighbours, leftmost first, until none is left.
//
// It works on symbols. The symbol that a merge makes is numbered by that merge's rank, so one lookup
// says both what a pair becomes and how soon.
#pragma once

#include "vocabulary.h"

namespace tokend {

using Symbol = uint32_t;
inline constexpr Symbol kNoSymbol = kNoId;

class PairTable {
 public:
  PairTable() = default;
  explicit PairTable(size_t pairs) : buckets_(pairs * 4 / 5 + 1) {}

  void insert(Symbol left, Symbol right, Symbol merged) {
    uint64_t key = key_of(left, right);
    for (size_t at = home(key);; at = after(at))
      for (uint64_t& entry : buckets_[at].entries)
        if (!entry) return void(entry = key | merged);
  }

  // The answer is as good as random, so it is worked out without branching on it.
  Symbol find(Symbol left, Symbol right) const {
    uint64_t key = key_of(left, right);
    for (size_t at = home(key);; at = after(at)) {
      auto& [a, b, c, d] = buckets_[at].entries;
      uint64_t merged = std::min<uint64_t>(std::min(std::min(a ^ key, b ^ key), std::min(c ^ key, d ^ key)), kNoSymbol);
      if (!d || merged != kNoSymbol) [[likely]] return merged;
    }
  }

 private:
  struct Bucket {
    uint64_t entries[4];
  };

  static uint64_t key_of(uint64_t left, uint64_t right) {
    return 1ull << 63 | left << 2 * kSymbolBits | right << kSymbolBits;
  }
  size_t home(uint64_t key) const { return ((key >> kSymbolBits) * 0x9E3779B97F4A7C15 >> 32) * buckets_.size() >> 32; }
  size_t after(size_t at) const { return at + 1 == buckets_.size() ? 0 : at + 1; }

  Table<Bucket> buckets_;
};

// Holds scratch space, so each thread needs its own.
class Merger {
 public:
  struct Token {
    Symbol symbol;
    uint32_t length;  // In input symbols.
  };

  explicit Merger(size_t window) : window_(std::max<size_t>(window, 1)) {}

  // Long input goes a window at a time, which keeps the time linear and the scratch space in cache.
  // That is exact, because a sequence of tokens is the right one if and only if every two neighbours,
  // merged alone, come out as those two. So each window starts a token early. If that token comes out
  // unchanged, the seam holds; if not, the window starts earlier still.
  std::span<const Token> merge(const PairTable& pairs, std::span<const Symbol> symbols) {
    tokens_.clear();
    for (size_t done = 0; done < symbols.size();) {
      size_t start = done, end;
      for (size_t redo = 1;; redo *= 2) {
        Symbol first = kNoSymbol;
        for (size_t i = 0; i < redo && !tokens_.empty(); ++i) {
          first = tokens_.back().symbol, start -= tokens_.back().length;
          tokens_.pop_back();
        }
        // Going at least as far forward as back pays for going back.
        end = std::min(symbols.size(), done + std::max(window_, done - start));
        merge_window(pairs, symbols.subspan(start, end - start));
        if (start == 0 || nodes_[0].symbol == first) break;
      }
      for (uint32_t at = 0; at < end - start; at = nodes_[at].next)
        tokens_.push_back({nodes_[at].symbol, nodes_[at].next - at});
      done = end;
    }
    return tokens_;
  }

 private:
  struct Node {
    Symbol symbol;
    uint32_t previous, next;
  };

  static uint64_t bid(Symbol merged, uint32_t at) { return uint64_t(merged) << 32 | at; }

  // A tournament picks the next merge. Unlike a heap, it has no branch that depends on the ranks.
  void merge_window(const PairTable& pairs, std::span<const Symbol> symbols) {
    const uint32_t size = symbols.size(), leaves = std::bit_ceil(size);
    if (nodes_.size() <= leaves) nodes_.resize(leaves + 1), tree_.resize(2 * leaves);
    Node* nodes = nodes_.data();
    uint64_t* tree = tree_.data();
    auto enter = [&](uint32_t at, Symbol merged) {
      uint64_t best = tree[leaves + at] = bid(merged, at);
      for (size_t node = leaves + at; node > 1; node /= 2) tree[node / 2] = best = std::min(best, tree[node ^ 1]);
    };

    for (uint32_t at = 0; at < size; ++at) nodes[at] = {symbols[at], at - 1, at + 1};
    nodes[size].symbol = kNoSymbol;
    for (uint32_t at = 0; at + 1 < size; ++at) tree[leaves + at] = bid(pairs.find(symbols[at], symbols[at + 1]), at);
    std::fill(tree + leaves + size - 1, tree + 2 * leaves, bid(kNoSymbol, 0));
    for (size_t node = leaves - 1; node; --node) tree[node] = std::min(tree[2 * node], tree[2 * node + 1]);

    for (Symbol merged; (merged = tree[1] >> 32) != kNoSymbol;) {
      uint32_t at = uint32_t(tree[1]), gone = nodes[at].next, next = nodes[gone].next;
      uint32_t previous = at ? nodes[at].previous : 0;
      Symbol with_previous = pairs.find(at ? nodes[previous].symbol : kNoSymbol, merged);
      Symbol with_next = pairs.find(merged, nodes[next].symbol);
      nodes[at].symbol = merged, nodes[at].next = next, nodes[next].previous = at;
      enter(gone, kNoSymbol), enter(previous, with_previous), enter(at, with_next);
    }
  }

  size_t window_;
  std::vector<Token> tokens_;
  std::vector<Node> nodes_;
  std::vector<uint64_t> tree_;
};

}  // namespace tokend
