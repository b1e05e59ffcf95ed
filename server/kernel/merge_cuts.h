// Where SentencePiece-style text can be cut so that the two sides, encoded apart, give the ids of the whole.
//
// Every stage of the tokenizer declares the neighbouring characters that it may treat together. Text is
// cut between all others. A needless `join` only costs speed; a missing one gives wrong ids.
#pragma once

#include <array>
#include <bitset>

#include "utf8.h"

namespace tokend {

class MergeCuts {
 public:
  // Wildcards for `join`.
  static constexpr char32_t kAny = 0x110000, kAnyNonAscii = 0x110001;
  // `scan` reads this many bytes on either side of its text, and may write this many spare offsets.
  static constexpr size_t kMargin = 72;
  static constexpr size_t kLongestSpaceRun = 255;

  explicit MergeCuts(Simd simd) : joined_(kSlots * kSlots / 8), by_bytes_(1 << 16), simd_(simd) {}

  // A space and "▁" count as one character here.
  void join(char32_t left, char32_t right) {
    each_slot(left, [&](size_t row) {
      each_slot(right, [&](size_t column) { joined_[(row * kSlots + column) / 8] |= 1 << column % 8; });
    });
  }

  // Lets a run of this many spaces be cut from what follows, even though a single space joins it.
  void allow_cut_after_spaces(size_t count) { cut_after_spaces_.set(count); }

  // Call after the last `join`.
  void finalize() {
    for (size_t left = 0; left < 256; ++left) {
      for (size_t right = 0; right < 256; ++right) {
        bool ascii = (left | right) < 128;
        by_bytes_[left | right << 8] = ascii                    ? !is_joined(left, right)
                                       : is_continuation(right) ? 0
                                                                : kCheckChars;
        if (ascii && !is_joined(left, right)) ascii_cuts_[right / 8][left] |= 1 << right % 8;
      }
    }
    size_t joined_letters = 0;
    for (size_t left = 'a'; left <= 'z'; ++left)
      for (size_t right = 'a'; right <= 'z'; ++right) joined_letters += is_joined(left, right);
    if (joined_letters > 26 * 26 / 2) skips_words_ = ~Bytes{};
  }

  // Writes the offsets of cuts inside the text, in order, and returns their number. The text need
  // not be valid: a cut never falls before a continuation byte, so its pieces are valid only if it is.
  size_t scan(const char* text, size_t size, uint16_t* offsets) const {
#if defined(__x86_64__)
    if (simd_ == Simd::kAvx512) return scan_avx512(text, size, offsets);
    if (simd_ == Simd::kAvx2) return scan_avx2(text, size, offsets);
#endif
    uint16_t* out = offsets;
    for (size_t base = 1; base < size; base += 64) out = write_cuts(text, size, base, mark(text + base), out);
    return out - offsets;
  }

  // A cut at or after `from`, or else the end. Needs no margin, and so overlooks cuts at the very edges.
  size_t next(Text text, size_t from) const {
    for (size_t at = std::max<size_t>(from, 2); at + 4 <= text.size(); ++at)
      if (cuts_at(&text[at])) return at;
    return text.size();
  }

 private:
  // An ASCII character has a slot of its own. Others share by their low 11 bits, which their last two bytes
  // hold.
  static constexpr size_t kSlots = 128 + 2048;
  static constexpr uint8_t kCut = 1, kCheckChars = 2;
  static constexpr uint64_t kSpaces = 0x2020202020202020;

  // What the bytes alone say about 64 positions, a bit for each.
  struct Marks {
    uint64_t cuts, check_chars, ends_spaces;
  };

  static void each_slot(char32_t code, auto visit) {
    if (code >= kAny) {
      for (size_t slot = code == kAny ? 0 : 128; slot < kSlots; ++slot) visit(slot);
    } else if (code == ' ' || code == kMetaspaceChar) {
      visit(' '), visit(128 + kMetaspaceChar % 2048);
    } else {
      visit(code < 128 ? code : 128 + code % 2048);
    }
  }

  static size_t slot_before(const char* end) {
    size_t last = uint8_t(end[-1]);
    // Invalid text gets here too, so the result has to be a slot for any two bytes.
    size_t non_ascii = -(last >> 7);
    return (last & ~(non_ascii & 64)) + (non_ascii & (end[-2] & 31) << 6);
  }

  bool is_joined(size_t row, size_t column) const {
    return joined_[(row * kSlots + column) / 8] >> column % 8 & 1;
  }
  bool cuts_chars_at(const char* at) const {
    return !is_joined(slot_before(at), slot_before(at + char_length(*at)));
  }

  size_t cuts_at(const char* at) const {
    size_t kind = by_bytes_[load<uint16_t>(at - 1)];
    return kind == kCheckChars ? cuts_chars_at(at) : kind;
  }

  // `at` follows two spaces and is not one. The margin before the text must hold no space.
  bool cuts_after_spaces(const char* at) const {
    const char* start = at;
    for (int same = 8; same == 8; start -= same)
      same = std::countl_zero(load<uint64_t>(start - 8) ^ kSpaces) / 8;
    size_t count = at - start;
    // A "▁" on either side would lengthen the run.
    if (start[-1] == kMetaspace.back() || Text(at, 3) == kMetaspace || is_continuation(*at)) return false;
    return count <= kLongestSpaceRun && cut_after_spaces_[count];
  }

  static Bytes is_letter(Bytes bytes) { return ((bytes | 0x20) >= 'a') & ((bytes | 0x20) <= 'z'); }

  // Leaves `cuts` empty, and also gives the ASCII pairs that are worth looking up.
  std::pair<Marks, uint64_t> mark(const char* at) const {
    Marks marks{};
    uint64_t check_bytes = 0;
    for (int i = 0; i < 64; i += 16) {
      Bytes before = load<Bytes>(at + i - 2), left = load<Bytes>(at + i - 1), right = load<Bytes>(at + i);
      Bytes in_word = (is_letter(left) | (left == ' ')) & is_letter(right),
            indents = (left == ' ') & (right == ' ');
      check_bytes |= top_bits(~(left | right | ((in_word | indents) & skips_words_))) << i;
      marks.check_chars |= top_bits((left | right) & (right >= -64)) << i;
      marks.ends_spaces |= top_bits((before == ' ') & (left == ' ') & (right != ' ')) << i;
    }
    return {marks, check_bytes};
  }

  [[gnu::always_inline]] uint64_t resolve(const char* at, Marks marks) const {
    for (uint64_t left = marks.check_chars; left; left &= left - 1)
      marks.cuts |= uint64_t(cuts_chars_at(at + std::countr_zero(left))) << std::countr_zero(left);
    for (uint64_t left = marks.ends_spaces; left; left &= left - 1)
      marks.cuts |= uint64_t(cuts_after_spaces(at + std::countr_zero(left))) << std::countr_zero(left);
    return marks.cuts;
  }

  [[gnu::always_inline]] uint16_t* write_cuts(const char* text, size_t size, size_t base,
                                              std::pair<Marks, uint64_t> marked, uint16_t* out) const {
    const uint8_t* by_bytes = by_bytes_.data();
    uint64_t cuts = resolve(text + base, marked.first), left = cuts | marked.second;
    if (size - base < 64) left &= (1ull << (size - base)) - 1;
    for (; left; left &= left - 1) {
      size_t bit = std::countr_zero(left);
      *out = base + bit;
      out += (by_bytes[load<uint16_t>(text + base + bit - 1)] | cuts >> bit) & kCut;
    }
    return out;
  }

#if defined(__x86_64__)
  // `mark`, 32 bytes at a time. AVX2 has no lookup wide enough for the table of pairs.
  [[TOKEND_AVX2]] size_t scan_avx2(const char* text, size_t size, uint16_t* offsets) const {
    using Wide = int8_t __attribute__((vector_size(32)));
    const Wide skips_words = Wide{} + skips_words_[0];
    uint16_t* out = offsets;
    for (size_t base = 1; base < size; base += 64) {
      Marks marks{};
      uint64_t check_bytes = 0;
      for (int i = 0; i < 64; i += 32) {
        const char* at = text + base + i;
        Wide before = Wide(load_32(at - 2)), left = Wide(load_32(at - 1)), right = Wide(load_32(at));
        Wide left_letter = ((left | 0x20) >= 'a') & ((left | 0x20) <= 'z');
        Wide in_word = (left_letter | (left == ' ')) & ((right | 0x20) >= 'a') & ((right | 0x20) <= 'z');
        Wide indents = (left == ' ') & (right == ' ');
        check_bytes |= top_bits_32(__m256i(~(left | right | ((in_word | indents) & skips_words)))) << i;
        marks.check_chars |= top_bits_32(__m256i((left | right) & (right >= -64))) << i;
        marks.ends_spaces |= top_bits_32(__m256i((before == ' ') & (left == ' ') & (right != ' '))) << i;
      }
      out = write_cuts(text, size, base, {marks, check_bytes}, out);
    }
    return out - offsets;
  }

  // Looks up 64 ASCII pairs at once: the left byte picks from each of 16 rows, and the right byte picks a row
  // and a bit.
  [[TOKEND_AVX512]] size_t scan_avx512(const char* text, size_t size, uint16_t* offsets) const {
    uint16_t* out = offsets;
    for (size_t base = 1; base < size; base += 64) {
      __m512i left = _mm512_loadu_si512(text + base - 1), right = _mm512_loadu_si512(text + base);
      __m512i row = _mm512_and_si512(right, _mm512_set1_epi8(0x78)), bits = _mm512_setzero_si512();
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) {
        __m512i low = _mm512_loadu_si512(ascii_cuts_[i]), high = _mm512_loadu_si512(ascii_cuts_[i] + 64);
        bits = _mm512_mask_mov_epi8(bits, _mm512_cmpeq_epi8_mask(row, _mm512_set1_epi8(8 * i)),
                                    _mm512_permutex2var_epi8(low, left, high));
      }
      __m512i bit = _mm512_shuffle_epi8(_mm512_set1_epi64(0x8040201008040201), right);
      uint64_t non_ascii = _mm512_movepi8_mask(_mm512_or_si512(left, right));
      uint64_t continuations = _mm512_cmplt_epi8_mask(right, _mm512_set1_epi8(-64));
      __m512i space = _mm512_set1_epi8(' '), before = _mm512_loadu_si512(text + base - 2);
      uint64_t run_ends = _mm512_cmpeq_epi8_mask(before, space) & _mm512_cmpeq_epi8_mask(left, space) &
                          _mm512_cmpneq_epi8_mask(right, space);
      uint64_t cuts = resolve(
          text + base, {_mm512_test_epi8_mask(bits, bit) & ~non_ascii, non_ascii & ~continuations, run_ends});
      out = write_offsets_avx512(_bzhi_u64(cuts, std::min<size_t>(size - base, 64)), base, out);
    }
    return out - offsets;
  }
#endif

  Table<uint8_t> joined_;    // A bit for each pair of slots.
  Table<uint8_t> by_bytes_;  // For each pair of bytes: kCut, kCheckChars, or 0 for joined.
  uint8_t ascii_cuts_[16][128] = {};
  std::bitset<kLongestSpaceRun + 1> cut_after_spaces_;
  Bytes skips_words_ = {};  // All ones where so few cuts fall inside words that looking is not worth it.
  Simd simd_;
};

}  // namespace tokend
