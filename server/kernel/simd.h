// The instruction sets that hot loops are written for. One is chosen when a kernel is built.
#pragma once

#include <array>

#include "memory.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define TOKEND_AVX2 gnu::target("avx2,bmi,bmi2,popcnt")
#define TOKEND_AVX512 gnu::target("avx512f,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,avx2,bmi,bmi2,popcnt")
#endif

namespace tokend {

// In order: a processor that runs one runs those before it.
enum class Simd { kPortable, kAvx2, kAvx512 };

inline Simd best_simd() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return Simd::kPortable;
  bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2");
  return avx512 ? Simd::kAvx512 : Simd::kAvx2;
#else
  return Simd::kPortable;
#endif
}

// Every processor has vectors of this size. A comparison gives all ones in the lanes where it holds.
using Bytes = int8_t __attribute__((vector_size(16)));

inline uint64_t top_bits(Bytes bytes) {
#if defined(__SSE2__)
  return _mm_movemask_epi8(__m128i(bytes));
#else
  // The product gathers the top bit of each of eight bytes in its top byte.
  auto gather = [](uint64_t eight) { return (eight & 0x8080808080808080) * 0x0002040810204081 >> 56; };
  auto halves = std::bit_cast<std::array<uint64_t, 2> >(bytes);
  return gather(halves[0]) | gather(halves[1]) << 8;
#endif
}

inline bool is_ascii_64(const char* at) {
  return !top_bits(load<Bytes>(at) | load<Bytes>(at + 16) | load<Bytes>(at + 32) | load<Bytes>(at + 48));
}

#if defined(__x86_64__)
// Each of these writes `base` plus the position of every set bit, and returns the new end. They may write 32
// spare offsets.
[[TOKEND_AVX2]] inline uint16_t* write_offsets_avx2(uint64_t bits, size_t base, uint16_t* out) {
  // A loop over the bits would mispredict its end each time, so every eight of them pick a row instead.
  alignas(16) static constexpr auto kPositions = [] {
    std::array<std::array<uint16_t, 8>, 256> rows{};
    for (unsigned byte = 0; byte < 256; ++byte)
      for (unsigned left = byte, i = 0; left; left &= left - 1) rows[byte][i++] = std::countr_zero(left);
    return rows;
  }();
  __m128i start = _mm_set1_epi16(base);
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i, bits >>= 8, start = _mm_add_epi16(start, _mm_set1_epi16(8))) {
    __m128i offsets = _mm_add_epi16(start, load<__m128i>(&kPositions[bits & 255]));
    std::memcpy(out, &offsets, sizeof offsets);
    out += std::popcount(bits & 255);
  }
  return out;
}

[[TOKEND_AVX512]] inline uint16_t* write_offsets_avx512(uint64_t bits, size_t base, uint16_t* out) {
  alignas(64) static constexpr uint16_t kLanes[32] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10,
                                                      11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21,
                                                      22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
  for (int half = 0; half < 64; half += 32) {
    __m512i lanes = _mm512_add_epi16(_mm512_load_si512(kLanes), _mm512_set1_epi16(base + half));
    _mm512_storeu_si512(out, _mm512_maskz_compress_epi16(uint32_t(bits >> half), lanes));
    out += std::popcount(uint32_t(bits >> half));
  }
  return out;
}

[[TOKEND_AVX2]] inline __m256i load_32(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

[[TOKEND_AVX2]] inline uint64_t top_bits_32(__m256i bytes) { return uint32_t(_mm256_movemask_epi8(bytes)); }
#endif

}  // namespace tokend
