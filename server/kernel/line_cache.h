// The first cache: a short piece and its ids in one line of the processor's own cache.
//
// It is direct-mapped, and a new piece evicts the one in its line. Pieces are read with wide loads, so each
// must have 8 readable bytes before its start and 32 after it.
#pragma once

#include <array>

#include "config.h"
#include "utf8.h"

namespace tokend {

class alignas(64) Line {
 public:
  static constexpr size_t kKeyBytes = 32, kIds = 7;

  // Hashes the size and the first and last eight bytes, with no branch on the size.
  static size_t hash(const char* start, const char* end) {
    size_t size = end - start;
    const Ends& used = kEnds[uint8_t(size)];
    uint64_t head = load<uint64_t>(start) & used.head, tail = load<uint64_t>(end - 8) & used.tail;
    return (head + size + std::rotr(tail, 27)) * 0x9E3779B97F4A7C15 >> 34;
  }

  bool holds(const char* start, size_t size) const {
    if (size != size_) return false;
#if defined(__SSE2__)
    auto same = [&](size_t at) -> uint64_t {
      return _mm_movemask_epi8(_mm_cmpeq_epi8(load<__m128i>(start + at), load<__m128i>(key_ + at)));
    };
    return size_t(std::countr_one(same(0) | same(16) << 16)) >= size;
#else
    uint64_t differs = (load<uint64_t>(start) ^ load<uint64_t>(key_)) & kEnds[uint8_t(size)].head;
    return !differs && (size <= 8 || !std::memcmp(start + 8, key_ + 8, size - 8));
#endif
  }

#if defined(__x86_64__)
  // These do the same jobs in half the instructions.
  [[TOKEND_AVX2]] static size_t hash_avx2(const char* start, const char* end) {
    size_t size = end - start;
    const Ends& used = kEnds[uint8_t(size)];
    return _mm_crc32_u64(_mm_crc32_u64(size, load<uint64_t>(start) & used.head),
                         load<uint64_t>(end - 8) & used.tail);
  }

  [[TOKEND_AVX2]] bool holds_avx2(const char* start, size_t size) const {
    uint32_t same = _mm256_movemask_epi8(_mm256_cmpeq_epi8(load_32(start), load_32(key_)));
    return !_bzhi_u32(same + 1, size) && uint16_t(size) == size_;
  }

  [[TOKEND_AVX2]] size_t copy_ids_avx2(Id* to) const {
    size_t count = count_;
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), load_32(ids_));
    return count;
  }
#endif

  // Overwrites `kIds + 1` items, and returns how many of them are ids.
  size_t copy_ids(Id* to) const {
    size_t count = count_;
    std::memcpy(to, reinterpret_cast<const char*>(this) + kKeyBytes, sizeof(Line) - kKeyBytes);
    return count;
  }

  // The ids must be padded.
  void store_if_fits(Text piece, std::span<const Id> ids) {
    if (piece.size() > kKeyBytes || ids.size() > kIds) return;
    std::memcpy(key_, piece.data(), kKeyBytes);
    std::memcpy(ids_, ids.data(), sizeof ids_);
    size_ = piece.size(), count_ = ids.size();
  }

 private:
  struct Ends {
    uint64_t head, tail;
  };

  // By the low byte of the size: the bytes of the first and the last machine word that belong to the piece.
  static constexpr auto kEnds = [] {
    std::array<Ends, 256> ends{};
    for (size_t size = 1; size <= 8; ++size) ends[size] = {~0ull >> (64 - 8 * size), 0};
    std::fill(ends.begin() + 9, ends.end(), Ends{~0ull, ~0ull});
    return ends;
  }();

  char key_[kKeyBytes];
  Id ids_[kIds];
  uint16_t size_, count_;
};

}  // namespace tokend
