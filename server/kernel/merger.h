// Byte-pair merging itself: join the best-ranked pair of neighbours, leftmost first, until none is left.
//
// It works on symbols. The symbol that a merge makes is numbered by that merge's rank, so one lookup
// says both what a pair becomes and how soon.
#pragma once

#include <numeric>

#include "vocabulary.h"

namespace tokend {

using Symbol = uint32_t;
inline constexpr Symbol kNoSymbol = kNoId;

// Takes values, not references as std::min does, which is what keeps compilers from branching.
inline uint64_t lower(uint64_t a, uint64_t b) { return a < b ? a : b; }

class PairTable {
  struct Bucket {
    uint64_t entries[4];
  };

 public:
  // A lookup whose bucket has been prefetched.
  struct PendingLookup {
    uint64_t key;
    const Bucket* bucket;
  };

  PairTable() = default;
  explicit PairTable(size_t pairs) : buckets_(pairs * 4 / 5 + 1) {}

  void insert(Symbol left, Symbol right, Symbol merged) {
    uint64_t key = key_of(left, right);
    for (size_t at = home(key);; at = after(at))
      for (uint64_t& entry : buckets_[at].entries)
        if (!entry) return void(entry = key | merged);
  }

  PendingLookup prefetch_pair(Symbol left, Symbol right) const {
    uint64_t key = key_of(left, right);
    const Bucket* bucket = &buckets_[home(key)];
    prefetch(bucket);
    return {key, bucket};
  }

  // The result is unpredictable, so it is computed without branches.
  uint64_t look_up(PendingLookup pending) const {
    for (auto [key, bucket] = pending;; bucket = &buckets_[after(bucket - buckets_.data())]) {
      auto& [a, b, c, d] = bucket->entries;
      uint64_t merged = lower(lower(lower(a ^ key, b ^ key), lower(c ^ key, d ^ key)), kNoSymbol);
      if (!(d & -uint64_t(merged == kNoSymbol))) [[likely]]
        return merged;
    }
  }

 private:
  static uint64_t key_of(uint64_t left, uint64_t right) {
    return 1ull << 63 | left << 2 * kSymbolBits | right << kSymbolBits;
  }
  size_t home(uint64_t key) const {
    return ((key >> kSymbolBits) * 0x9E3779B97F4A7C15 >> 32) * buckets_.size() >> 32;
  }
  size_t after(size_t at) const { return at + 1 == buckets_.size() ? 0 : at + 1; }

  Table<Bucket> buckets_;
};

struct Token {
  Symbol symbol;
  uint32_t length;  // In input symbols.
};

// Merges one run of symbols, a step at a time. Each step ends by prefetching the memory that the next one
// reads, so a caller that steps several in turn seldom waits.
class Merger {
 public:
  // `symbols` must not be empty.
  void start(const PairTable& pairs, std::span<const Symbol> symbols) {
    const uint32_t size = size_ = symbols.size();
    if (nodes_.size() <= size) nodes_.resize(size + 1), keys_.resize(2 * size + 2 * kFanOut);
    Node* nodes = nodes_.data();
    // The node past the end is also the one before the start. It merges with nothing.
    nodes[size].symbol = kNoSymbol;
    for (uint32_t at = 0; at + 1 < size; ++at)
      nodes[at] = {pairs.prefetch_pair(symbols[at], symbols[at + 1]), symbols[at], at - 1, at + 1};
    nodes[size - 1] = {{}, symbols.back(), size - 2, size};
    nodes[0].previous = size;
    at_ = kNotBegun;
  }

  // Returns false once nothing is left to merge.
  [[gnu::always_inline]] bool step(const PairTable& pairs) {
    uint64_t best = at_ == kNotBegun ? rank_all_pairs(pairs) : rank_new_pairs(pairs);
    Symbol merged = best >> 32;
    if (merged >= kNoSymbol) return false;
    Node* nodes = nodes_.data();
    uint32_t at = uint32_t(best), gone = nodes[at].next, next = nodes[gone].next;
    nodes[at].symbol = merged, nodes[at].next = next, nodes[next].previous = at;
    with_previous_ = pairs.prefetch_pair(nodes[nodes[at].previous].symbol, merged);
    with_next_ = pairs.prefetch_pair(merged, nodes[next].symbol);
    at_ = at, gone_ = gone;
    return true;
  }

  Symbol first() const { return nodes_[0].symbol; }
  void each_token(auto visit) const {
    for (uint32_t at = 0; at < size_; at = nodes_[at].next)
      visit(Token{nodes_[at].symbol, nodes_[at].next - at});
  }

 private:
  static constexpr uint32_t kNotBegun = ~0u;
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

  uint64_t rank_new_pairs(const PairTable& pairs) {
    uint32_t at = at_, gone = gone_, previous = nodes_[at].previous & -(at != 0);
    uint64_t* keys = keys_.data();
    keys[previous] = rank_key(pairs.look_up(with_previous_), previous);
    keys[at] = rank_key(pairs.look_up(with_next_), at);
    keys[gone] = kNoKey;
    return best_after_changes(previous, gone);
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

  uint32_t size_ = 0, at_ = kNotBegun, gone_ = 0;
  PairTable::PendingLookup with_previous_{}, with_next_{};
  std::vector<Node> nodes_;
  // A tournament tree picks the next merge: a key (rank, position) for each pair, then the best of every
  // eight, and so on up. Unlike a heap, it has no branch that depends on the ranks.
  std::vector<uint64_t> keys_;
};

// Interleaves many short runs, so that their cache misses overlap.
class MergerBatch {
 public:
  bool full() const { return count_ == kSize; }

  void add(const PairTable& pairs, std::span<const Symbol> symbols, uint32_t label) {
    mergers_[count_].start(pairs, symbols);
    labels_[count_++] = label;
  }

  // Merges all to the end, calls `visit(label, merging)` for each, and empties the batch.
  void finish(const PairTable& pairs, auto visit) {
    size_t count = std::exchange(count_, 0);
    uint8_t busy[kSize];
    std::iota(busy, busy + count, 0);
    for (size_t left = count; left;)
      for (size_t i = 0, round = std::exchange(left, 0); i < round; ++i)
        busy[left] = busy[i], left += mergers_[busy[i]].step(pairs);
    for (size_t i = 0; i < count; ++i) visit(labels_[i], mergers_[i]);
  }

 private:
  static constexpr size_t kSize = 48;

  Merger mergers_[kSize];
  uint32_t labels_[kSize];
  size_t count_ = 0;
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
      merger.start(pairs, symbols.subspan(start, end - start));
      while (merger.step(pairs)) {
      }
      if (start == 0 || merger.first() == first) break;
    }
    merger.each_token([&](Token token) { tokens.push_back(token); });
    done = end;
  }
}

}  // namespace tokend
