// Packed ids as the text of a JSON array.
#pragma once

#include <charconv>

#include "config.h"
#include "simd.h"
#include "utf8.h"

namespace tokend {

class IdsJson {
 public:
  // How many bytes `write` may touch.
  static size_t room_for(size_t ids) { return 11 * ids + 2 + 64; }

  // Returns the end of the text.
  static char* write(Text packed, char* out, [[maybe_unused]] Simd simd) {
    *out++ = '[';
    const char *at = packed.data(), *end = at + packed.size();
#if defined(__x86_64__)
    if (simd == Simd::kAvx512) write_avx512(at, end, out);
#endif
#pragma GCC unroll 2
    for (; at < end; at += sizeof(Id)) out = write_one(load<Id>(at), out);
    out -= !packed.empty();
    *out++ = ']';
    return out;
  }

 private:
  // The values of three digits, a byte for each.
  static constexpr auto kDigits = [] {
    std::array<uint32_t, 1000> digits{};
    for (uint32_t i = 0; i < 1000; ++i) digits[i] = i / 100 | i / 10 % 10 << 8 | i % 10 << 16;
    return digits;
  }();

  // Writes a comma too. The number of digits is unpredictable, so nothing branches on it.
  static char* write_one(Id id, char* out) {
    if (id >= 1'000'000) [[unlikely]] {
      out = std::to_chars(out, out + 10, id).ptr;
      return *out = ',', out + 1;
    }
    uint64_t digits = kDigits[id / 1000] | uint64_t(kDigits[id % 1000]) << 24;
    size_t zeros = std::countr_zero(digits | 1ull << 40) / 8;
    uint64_t text = (digits | 0x2C'303030'303030) >> 8 * zeros;
    std::memcpy(out, &text, sizeof text);
    return out + 7 - zeros;
  }

#if defined(__x86_64__)
  // Eight ids at a time, each in a lane of seven digits and a comma. It stops at one that needs more.
  [[TOKEND_AVX512]] static void write_avx512(const char*& from, const char* end, char*& to) {
    using Lanes = uint64_t __attribute__((vector_size(64)));
    using Words = uint16_t __attribute__((vector_size(64)));
    const char* at = from;
    char* out = to;
    for (; end - at >= 32; at += 32) {
      __m256i narrow = load_32(at);
      if (_mm256_cmpge_epu32_mask(narrow, _mm256_set1_epi32(10'000'000))) break;
      __m512i ids = _mm512_maskz_cvtepu32_epi64(0xFF, narrow);
      // Each step divides, by multiplying, and puts quotient and remainder in lanes half as wide.
      Lanes high = Lanes(_mm512_maskz_mul_epu32(0xFF, ids, _mm512_set1_epi64(0x10624DD3))) >> 38;
      Words low = (Words(ids) - Words(high) * 1000) * 10;
      Words fours = Words(high | Lanes(low) << 48 >> 16);
      Words hundreds = Words(_mm512_mulhi_epu16(__m512i(fours), _mm512_set1_epi16(5243))) >> 3;
      Words twos = hundreds | Words(Lanes(fours - hundreds * 100) << 16);
      Words tens = Words(_mm512_mulhi_epu16(__m512i(twos), _mm512_set1_epi16(6554)));
      Lanes digits = Lanes(tens | (twos - tens * 10) << 8), marked = digits | 1ull << 48;
      // Subtracting one fills exactly the leading zeros with ones.
      uint64_t kept = _mm512_cmpneq_epi8_mask(__m512i(marked - 1), _mm512_set1_epi8(-1));
      _mm512_storeu_si512(out, _mm512_maskz_compress_epi8(kept, __m512i(digits | 0x2C303030'30303030)));
      out += std::popcount(kept);
    }
    from = at, to = out;
  }
#endif
};

}  // namespace tokend
