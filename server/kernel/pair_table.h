// What two neighbouring symbols merge into.
//
// The symbol that a merge makes is numbered by that merge's rank, so one lookup says both what a pair becomes
// and how soon.
#pragma once

#include "vocabulary.h"

namespace tokend {

using Symbol = uint32_t;
inline constexpr Symbol kNoSymbol = kNoId;

// Takes values, not references as std::min does, which is what keeps compilers from branching.
inline uint64_t lower(uint64_t a, uint64_t b) { return a < b ? a : b; }

class PairTable {
  // An entry is left, right and merged. The top bit of the last says that some pair moved to the next bucket.
  struct alignas(32) Bucket {
    uint64_t entries[4];
  };

 public:
  // A lookup whose bucket has been prefetched.
  struct PendingLookup {
    uint64_t key;
    const Bucket* bucket;
  };

  PairTable() = default;
  explicit PairTable(size_t pairs) : buckets_(pairs * 4 / 5 + 1) {
    std::fill_n(buckets_.data(), buckets_.size(), Bucket{{kEmpty, kEmpty, kEmpty, kEmpty}});
  }

  void insert(Symbol left, Symbol right, Symbol merged) {
    uint64_t key = key_of(left, right);
    for (size_t at = home(key);; buckets_[at].entries[3] |= kOverflows, at = after(at))
      for (uint64_t& entry : buckets_[at].entries)
        if (entry == kEmpty) return void(entry = key | merged);
  }

  PendingLookup prefetch_pair(Symbol left, Symbol right) const {
    uint64_t key = key_of(left, right);
    const Bucket* bucket = &buckets_[home(key)];
    prefetch(bucket);
    return {key, bucket};
  }

  // The result is unpredictable, so it is computed without branches.
  uint64_t look_up(const PendingLookup& pending) const {
    auto [key, bucket] = pending;
    auto [a, b, c, d] = bucket->entries;
    uint64_t merged = lower(lower(lower(a ^ key, b ^ key), lower(c ^ key, (d & kEmpty) ^ key)), kNoSymbol);
    return d & kOverflows ? look_further(pending, merged) : merged;
  }

#if defined(__x86_64__)
  [[TOKEND_AVX2]] uint64_t look_up_avx2(const PendingLookup& pending) const {
    const uint64_t* entries = pending.bucket->entries;
    __m256i keys = load_32(entries) & _mm256_set1_epi64x(kEmpty - kNoSymbol);
    __m256i same = _mm256_cmpeq_epi64(keys, _mm256_set1_epi64x(pending.key));
    // With no match this takes the first entry, which then fails the comparison.
    uint64_t entry = entries[_tzcnt_u32(_mm256_movemask_pd(__m256d(same))) % 4];
    uint64_t merged = lower((entry & kEmpty) ^ pending.key, kNoSymbol);
    return entries[3] & kOverflows ? look_further(pending, merged) : merged;
  }
#endif

 private:
  static constexpr uint64_t kOverflows = 1ull << 63, kEmpty = kOverflows - 1;

  [[gnu::noinline, gnu::cold]] uint64_t look_further(const PendingLookup& pending, uint64_t merged) const {
    if (merged != kNoSymbol) return merged;
    return look_up({pending.key, &buckets_[after(pending.bucket - buckets_.data())]});
  }

  static uint64_t key_of(uint64_t left, uint64_t right) {
    return left << 2 * kSymbolBits | right << kSymbolBits;
  }
  size_t home(uint64_t key) const {
    return ((key >> kSymbolBits) * 0x9E3779B97F4A7C15 >> 32) * buckets_.size() >> 32;
  }
  size_t after(size_t at) const { return at + 1 == buckets_.size() ? 0 : at + 1; }

  Table<Bucket> buckets_;
};

}  // namespace tokend
