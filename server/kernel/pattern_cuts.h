// Where a split pattern is sure to end a pre-token, judged from the four bytes around.
//
// No pattern looks behind, and the one lookahead, in \s+(?!\S), matters only at the end of a run of spaces.
// So the text between two of these cuts splits alone as it does in place. A cut that is overlooked only
// leaves several pre-tokens in one piece.
#pragma once

#include "pre_tokenizer.h"
#include "simd.h"

namespace tokend {

class PatternCuts {
 public:
  // `scan` reads this many bytes past its text, and may write this many spare offsets.
  static constexpr size_t kMargin = 72, kLongestText = 8 << 10;

  PatternCuts(Pattern pattern, Simd simd) : pattern_(pattern), simd_(simd) {
    const bool gpt2 = pattern == Pattern::kGpt2 || pattern == Pattern::kDigitsThenGpt2;
    const bool o200k = pattern == Pattern::kO200k || pattern == Pattern::kTekken;
    const bool single_digits = pattern == Pattern::kDigitsThenGpt2 || pattern == Pattern::kQwen2 ||
                               pattern == Pattern::kQwen35 || pattern == Pattern::kTekken;
    // Where digits are split off first, the spaces before them end their text.
    const bool digits_first = pattern == Pattern::kDigitsThenGpt2 || pattern == Pattern::kDeepSeek3;
    const Kinds blanks = bit(kSpaceBar) | bit(kTab), symbols = bit(kSign) | bit(kSlash) | bit(kApostrophe);

    // A contraction may follow in o200k's words, and slashes may follow its line ends.
    cuts_before_[kAlpha] = bit(kDigit) | blanks | bit(kLineEnd) | (symbols & ~(o200k ? bit(kApostrophe) : 0));
    cuts_before_[kDigit] = ~(single_digits ? 0 : bit(kDigit));
    cuts_before_[kSign] = cuts_before_[kSlash] = cuts_before_[kApostrophe] = bit(kDigit) | blanks;
    cuts_before_[kLineEnd] = bit(kAlpha) | bit(kDigit) | (symbols & ~(o200k ? bit(kSlash) : 0));
    for (Kind kind : {kAlpha, kDigit, kSign}) cuts_before_[kind + kInside] = cuts_before_[kind];
    cuts_before_[kSmall] = cuts_before_[kCapital] = cuts_before_[kAlpha];
    splits_at_capitals_ = o200k;
    ends_spaces_ = bit(kAlpha) | symbols | (digits_first ? 0 : bit(kDigit));

    for (char32_t code = 0; code < 128; ++code) ascii_[code] = kind_of(code);
    for (size_t i = 0; i < 26; ++i) ascii_['a' + i] = kSmall, ascii_['A' + i] = kCapital;
    ascii_[' '] = kSpaceBar, ascii_['/'] = kSlash, ascii_['\''] = kApostrophe;
    for (char blank : {'\t', '\v', '\f'}) ascii_[size_t(blank)] = kTab;
    ascii_['\n'] = ascii_['\r'] = gpt2 ? kTab : kLineEnd;
    for (size_t i = 0; i < 128; ++i) ascii_steps_[i] = ascii_[i] ^ (i < 16 ? 0 : ascii_[i - 16]);
  }

  // Writes the offsets of cuts inside a valid text, in order, and returns their number.
  size_t scan(const char* text, size_t size, uint16_t* offsets) const {
    // Beyond either end lies text of which nothing is known.
    alignas(64) uint8_t padded[64 + kLongestText + 2 * kMargin];
    uint8_t* kinds = padded + 64;
    kinds[-1] = kUnknown;
#if defined(__x86_64__)
    if (simd_ == Simd::kAvx512) return scan_avx512(text, size, kinds, offsets);
    if (simd_ == Simd::kAvx2) return scan_avx2(text, size, kinds, offsets);
#endif
    for (size_t at = 0; at < size; at += char_length(text[at]))
      uint8_t(text[at]) < 128 ? void(kinds[at] = ascii_[size_t(text[at])]) : classify(text, at, kinds);
    kinds[size] = kUnknown;
    uint16_t* out = offsets;
    for (size_t at = 1; at < size; ++at) *out = at, out += cuts_at(kinds + at);
    return out - offsets;
  }

 private:
  // The kind of a character's first byte. The other bytes of the first three kinds add kInside.
  enum Kind : uint8_t { kUnknown, kAlpha, kDigit, kSign, kSlash, kApostrophe, kSpaceBar, kTab, kLineEnd };
  // ASCII letters have kinds of their own, and count as kAlpha.
  static constexpr uint8_t kInside = 8, kSmall = 12, kCapital = 13;
  using Kinds = uint8_t;
  static constexpr Kinds kBits[16] = {0, 1, 2, 4, 8, 16, 32, 64, 128, 0, 0, 0, 1, 1};
  static constexpr Kinds bit(uint8_t kind) { return kBits[kind]; }

  // One symbol may begin a word. But after a space or another symbol it is taken, and the word starts anew.
  // A slash may instead have ended the pre-token before.
  static constexpr Kinds kTaken = kBits[kSign] | kBits[kSlash] | kBits[kApostrophe],
                         kTakes = kBits[kSign] | kBits[kApostrophe] | kBits[kSpaceBar],
                         kBlanks = kBits[kSpaceBar] | kBits[kTab];
  // In o200k, a capital after a small letter starts a word, and so does an apostrophe. But either
  // may be part of a contraction, such as 'lL, unless the byte beside it is known to be one of these.
  static constexpr Kinds kNotApostrophe = Kinds(~kBits[kApostrophe]), kNotAlpha = Kinds(~kBits[kAlpha]);

  // The rules. The vector code below says the same.
  bool cuts_at(const uint8_t* kind) const {
    bool by_pair = cuts_before_[kind[-1]] & bit(kind[0]);
    bool at_last_space = bool(bit(kind[0]) & kBlanks) & bool(bit(kind[1]) & ends_spaces_);
    bool after_symbols =
        bool(bit(kind[-2]) & kTakes) & bool(bit(kind[-1]) & kTaken) & (bit(kind[0]) == bit(kAlpha));
    if (!splits_at_capitals_) return by_pair | at_last_space | after_symbols;
    bool at_capital = bool(bit(kind[-2]) & kNotApostrophe) & (kind[0] == kCapital);
    bool at_quote = (kind[0] == kApostrophe) & bool(bit(kind[1]) & kNotAlpha);
    return by_pair | at_last_space | after_symbols | ((kind[-1] == kSmall) & (at_capital | at_quote));
  }

  Kind kind_of(char32_t code) const {
    Traits traits = unicode_[code];
    // These are split off ahead of the pattern, as its digits are.
    if (pattern_ == Pattern::kDeepSeek3 && PreTokenizer::is_han_or_kana(code))
      return traits & kLetter ? kDigit : kUnknown;
    if (pattern_ == Pattern::kDigitsThenGpt2 && !(traits & kNumber) != !(traits & kNumeral)) return kUnknown;
    return traits & kLetter ? kAlpha : traits & kNumber ? kDigit : traits & kSymbol ? kSign : kUnknown;
  }

  // For a character that is not ASCII.
  [[gnu::always_inline]] void classify(const char* text, size_t at, uint8_t* kinds) const {
    size_t end = at;
    uint8_t kind = kind_of(read_char({text, at + 4}, end)), inside = kind ? kind + kInside : kind;
    kinds[at] = kind, kinds[at + 1] = kinds[(at + end) / 2] = kinds[end - 1] = inside;
  }

#if defined(__x86_64__)
  // Both go backwards over the text first, so that the kinds of a character that straddles two vectors are
  // not overwritten.
  [[TOKEND_AVX2]] size_t scan_avx2(const char* text, size_t size, uint8_t* kinds, uint16_t* offsets) const {
    for (size_t base = (size + 31) & -32; base;) {
      base -= 32;
      // A shuffle looks up 16 entries, and gives zero for a negative index. So each byte sums the steps
      // from the first row of the table to its own.
      __m256i bytes = load_32(text + base), index = bytes, kind = _mm256_setzero_si256();
#pragma GCC unroll 8
      for (int row = 0; row < 128; row += 16, index = _mm256_subs_epi8(index, _mm256_set1_epi8(16)))
        kind ^= look_up_32(ascii_steps_ + row, index);
      _mm256_store_si256(reinterpret_cast<__m256i*>(kinds + base), kind);
      uint64_t leads = top_bits_32(bytes & _mm256_add_epi8(bytes, bytes));
      for (leads = _bzhi_u64(leads, std::min<size_t>(size - base, 64)); leads; leads &= leads - 1)
        classify(text, base + std::countr_zero(leads), kinds);
    }
    std::memset(kinds + size, kUnknown, kMargin);

    const __m256i ends_spaces = _mm256_set1_epi8(ends_spaces_);
    uint16_t* out = offsets;
    for (size_t base = 1; base < size; base += 64) {
      uint64_t cuts = 0;
      for (int half = 0; half < 64; half += 32) {
        const uint8_t* kind = kinds + base + half;
        __m256i left = load_32(kind - 1), here = load_32(kind), right = look_up_32(kBits, here);
        __m256i before = look_up_32(kBits, load_32(kind - 2)), next = look_up_32(kBits, load_32(kind + 1));
        __m256i by_pair = look_up_32(cuts_before_, left) & right;
        // The lesser of two bytes is zero if either is.
        __m256i at_last_space = _mm256_min_epu8(right & _mm256_set1_epi8(kBlanks), next & ends_spaces);
        __m256i after_symbols =
            _mm256_min_epu8(_mm256_min_epu8(before & _mm256_set1_epi8(kTakes),
                                            look_up_32(kBits, left) & _mm256_set1_epi8(kTaken)),
                            right & _mm256_set1_epi8(bit(kAlpha)));
        __m256i any = by_pair | at_last_space | after_symbols;
        if (splits_at_capitals_) {
          __m256i at_capital =
              before & _mm256_set1_epi8(kNotApostrophe) & _mm256_cmpeq_epi8(here, _mm256_set1_epi8(kCapital));
          __m256i at_quote =
              next & _mm256_set1_epi8(kNotAlpha) & _mm256_cmpeq_epi8(here, _mm256_set1_epi8(kApostrophe));
          any |= _mm256_cmpeq_epi8(left, _mm256_set1_epi8(kSmall)) & (at_capital | at_quote);
        }
        __m256i none = _mm256_cmpeq_epi8(any, _mm256_setzero_si256());
        cuts |= top_bits_32(none) << half;
      }
      out = write_offsets_avx2(~cuts, base, out);
    }
    return out - offsets;
  }

  [[TOKEND_AVX2]] static __m256i look_up_32(const uint8_t* sixteen, __m256i index) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(sixteen)), index);
  }

  [[TOKEND_AVX512]] size_t scan_avx512(const char* text, size_t size, uint8_t* kinds,
                                       uint16_t* offsets) const {
    const __m512i low = _mm512_loadu_si512(ascii_), high = _mm512_loadu_si512(ascii_ + 64);
    for (size_t base = (size + 63) & -64; base;) {
      base -= 64;
      __m512i bytes = _mm512_loadu_si512(text + base);
      _mm512_store_si512(kinds + base, _mm512_permutex2var_epi8(low, bytes, high));
      uint64_t leads = _mm512_cmpge_epu8_mask(bytes, _mm512_set1_epi8(char(0xC0)));
      for (leads = _bzhi_u64(leads, std::min<size_t>(size - base, 64)); leads; leads &= leads - 1)
        classify(text, base + std::countr_zero(leads), kinds);
    }
    std::memset(kinds + size, kUnknown, kMargin);

    const Kinds ends_spaces = ends_spaces_;
    const bool splits_at_capitals = splits_at_capitals_;
    uint16_t* out = offsets;
    for (size_t base = 1; base < size; base += 64) {
      const uint8_t* kind = kinds + base;
      uint64_t cuts = _mm512_test_epi8_mask(look_up_64(cuts_before_, kind - 1), look_up_64(kBits, kind));
      cuts |= are_among(kind, kBlanks) & are_among(kind + 1, ends_spaces);
      cuts |= are_among(kind - 2, kTakes) & are_among(kind - 1, kTaken) & are_among(kind, bit(kAlpha));
      if (splits_at_capitals)
        cuts |= are(kind - 1, kSmall) & ((are_among(kind - 2, kNotApostrophe) & are(kind, kCapital)) |
                                         (are(kind, kApostrophe) & are_among(kind + 1, kNotAlpha)));
      out = write_offsets_avx512(cuts, base, out);
    }
    return out - offsets;
  }

  [[TOKEND_AVX512]] static uint64_t are(const uint8_t* kinds, uint8_t wanted) {
    return _mm512_cmpeq_epi8_mask(_mm512_loadu_si512(kinds), _mm512_set1_epi8(wanted));
  }

  [[TOKEND_AVX512]] static uint64_t are_among(const uint8_t* kinds, Kinds wanted) {
    return _mm512_test_epi8_mask(look_up_64(kBits, kinds), _mm512_set1_epi8(wanted));
  }

  [[TOKEND_AVX512]] static __m512i look_up_64(const uint8_t* sixteen, const uint8_t* indices) {
    return _mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(sixteen)),
                               _mm512_loadu_si512(indices));
  }
#endif

  const Unicode& unicode_ = Unicode::tables();
  Pattern pattern_;
  Simd simd_;
  uint8_t ascii_[128], ascii_steps_[128];  // The kind of each ASCII character, and that less the row above.
  Kinds cuts_before_[16] = {};             // By the kind on the left.
  bool splits_at_capitals_;
  Kinds ends_spaces_;  // A run of spaces gives its last one to these.
};

}  // namespace tokend
