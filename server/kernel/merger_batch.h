// Merges many short words together, a step of each in turn, so that their cache misses overlap.
#pragma once

#include "merger.h"

namespace tokend {

// Positions count from 1. Those just before and after the word hold a symbol that merges with nothing.
class ShortWord {
 public:
  static constexpr size_t kLongest = 127;

  void each_token(auto visit) const {
    for (uint32_t at = 1; at <= size_; at = next_[at]) visit(Token{symbols_[at], next_[at] - at});
  }

 private:
  friend class MergerBatch;
  static constexpr size_t kGroup = 32, kPositions = kLongest + 2;
  static constexpr uint32_t kNoKey = kNoSymbol << 8;
  static constexpr auto kCounting = [] {
    std::array<uint8_t, 2 * kPositions> numbers;
    std::iota(numbers.begin(), numbers.end(), uint8_t(-1));
    return numbers;
  }();

  void link(size_t size) {
    size_ = size, symbols_[0] = symbols_[size + 1] = kNoSymbol, keys_[0] = kNoKey;
    std::fill_n(keys_ + size, kGroup, kNoKey);
    std::memcpy(previous_, &kCounting[0], sizeof previous_), std::memcpy(next_, &kCounting[2], sizeof next_);
  }

  void rank(size_t at, uint32_t merged) { keys_[at] = merged << 8 | at; }

  // Makes the best merge, and prefetches the two pairs that it creates. Returns false if there is none.
  bool merge_best(const PairTable& pairs) {
    uint32_t best = best_of_group(keys_);
    for (size_t start = kGroup; start < size_; start += kGroup)
      best = std::min(best, best_of_group(keys_ + start));
    if (best >= kNoKey) return false;
    size_t at = best & 255, gone = next_[at], next = next_[gone], previous = previous_[at];
    Symbol merged = best >> 8;
    with_previous_ = pairs.prefetch_pair(symbols_[previous], merged);
    with_next_ = pairs.prefetch_pair(merged, symbols_[next]);
    symbols_[at] = merged, keys_[gone] = kNoKey, next_[at] = next, previous_[next] = at, at_ = at;
    return true;
  }

  // Compilers make a few vector instructions of this, which beats keeping the keys in order.
  static uint32_t best_of_group(const uint32_t* keys) {
    int32_t best = kNoKey;
    for (size_t i = 0; i < kGroup; ++i) best = std::min<int32_t>(best, keys[i]);
    return best;
  }

  PairTable::PendingLookup with_previous_, with_next_;
  uint32_t size_, at_, label_;
  alignas(
      32) uint32_t keys_[kPositions + kGroup];  // For the pair that starts here: its rank, then its position.
  Symbol symbols_[kPositions];
  uint8_t previous_[kPositions], next_[kPositions];
};

// For a byte-level model: the symbol of each byte, and what each two bytes merge into.
struct ByteTables {
  Symbol symbols[256], pairs[1 << 16];
};

class MergerBatch {
 public:
  explicit MergerBatch(Simd simd) : simd_(simd) {}

  bool full() const { return count_ == kSize; }

  // A word has from 1 to ShortWord::kLongest symbols.
  void add(const PairTable& pairs, std::span<const Symbol> symbols, uint32_t label) {
    ShortWord& word = *(unranked_[unranked_count_++] = &start(symbols.size(), label));
    word.symbols_[1] = symbols[0];
    for (size_t at = 1; at < symbols.size(); ++at)
      pairs.prefetch_pair(symbols[at - 1], word.symbols_[at + 1] = symbols[at]);
  }

  // Quicker, for a word whose bytes all have tokens. Adds nothing and returns false if one has none.
  bool add(const ByteTables& tables, Text bytes, uint32_t label) {
    ShortWord& word = start(bytes.size(), label);
    Symbol highest = word.symbols_[1] = tables.symbols[uint8_t(bytes[0])];
    for (size_t at = 1; at < bytes.size(); ++at) {
      highest = std::max(highest, word.symbols_[at + 1] = tables.symbols[uint8_t(bytes[at])]);
      word.rank(at, tables.pairs[load<uint16_t>(&bytes[at - 1])]);
    }
    count_ -= highest == kNoSymbol;
    return highest != kNoSymbol;
  }

  // Merges all to the end, calls `visit(label, word)` for each, and empties the batch.
  void finish(const PairTable& pairs, auto visit) {
#if defined(__x86_64__)
    if (simd_ != Simd::kPortable) merge_all_avx2(pairs);
#endif
    if (simd_ == Simd::kPortable) merge_all<&PairTable::look_up>(pairs);
    for (ShortWord& word : std::span(words_, std::exchange(count_, 0))) visit(word.label_, word);
  }

 private:
  static constexpr size_t kSize = 48;

  ShortWord& start(size_t size, uint32_t label) {
    ShortWord& word = words_[count_++];
    word.link(size), word.label_ = label;
    return word;
  }

  template <auto look_up>
  [[gnu::always_inline]] void merge_all(const PairTable& pairs) {
    for (ShortWord* word : std::span(unranked_, std::exchange(unranked_count_, 0)))
      for (size_t at = 1; at < word->size_; ++at)
        word->rank(at, (pairs.*look_up)(pairs.prefetch_pair(word->symbols_[at], word->symbols_[at + 1])));
    ShortWord* busy[kSize];
    std::iota(busy, busy + count_, words_);
    for (size_t left = count_; left;) {
      for (ShortWord* word : std::span(busy, std::exchange(left, 0)))
        if (word->merge_best(pairs)) busy[left++] = word;
      for (ShortWord* word : std::span(busy, left)) {
        size_t at = word->at_;
        word->rank(word->previous_[at], (pairs.*look_up)(word->with_previous_));
        word->rank(at, (pairs.*look_up)(word->with_next_));
      }
    }
  }

#if defined(__x86_64__)
  [[TOKEND_AVX2, gnu::flatten]] void merge_all_avx2(const PairTable& pairs) {
    merge_all<&PairTable::look_up_avx2>(pairs);
  }
#endif

  Simd simd_;
  ShortWord words_[kSize];
  ShortWord* unranked_[kSize];  // Those whose first pairs are still on their way from memory.
  size_t count_ = 0, unranked_count_ = 0;
};

}  // namespace tokend
