// UTF-8. Only the last three functions may be given text that is not valid.
#pragma once

#include <string>
#include <string_view>

#include "simd.h"

namespace tokend {

using Text = std::string_view;

inline constexpr size_t kNowhere = Text::npos;
// SentencePiece's stand-in for a space.
inline constexpr Text kMetaspace = "\xE2\x96\x81";
inline constexpr char32_t kMetaspaceChar = 0x2581;

inline bool is_continuation(uint8_t byte) { return (byte & 0xC0) == 0x80; }
// The constant lists the lengths by the top four bits of the first byte.
inline size_t char_length(uint8_t lead) { return 0x4322111111111111 >> (lead >> 4) * 4 & 15; }

// Returns the character at `at`, and moves `at` past it.
[[gnu::always_inline]] inline char32_t read_char(Text text, size_t& at) {
  uint8_t lead = text[at++];
  if (lead < 0x80) return lead;
  char32_t code = (lead & 0x1F) << 6 | (text[at++] & 0x3F);
  if (lead < 0xE0) return code;
  code = (code << 6 | (text[at++] & 0x3F)) & 0xFFFF;
  return lead < 0xF0 ? code : code << 6 | (text[at++] & 0x3F);
}

// Returns the character that ends at `at`, and moves `at` to its start.
inline char32_t read_char_before(Text text, size_t& at) {
  while (is_continuation(text[--at])) {
  }
  size_t start = at;
  return read_char(text, start);
}

inline char32_t first_char(Text text) {
  size_t at = 0;
  return read_char(text, at);
}

inline char32_t last_char(Text text) {
  size_t at = text.size();
  return read_char_before(text, at);
}

inline void append_char(std::string& text, char32_t code) {
  if (code < 0x80) return text.push_back(char(code));
  int rest = 1 + (code >= 0x800) + (code >= 0x10000);
  text.push_back(char(0xFF80 >> rest | code >> 6 * rest));
  while (rest--) text.push_back(char(0x80 | (code >> 6 * rest & 0x3F)));
}

// The text of a string, which is lengthened to pad it.
inline Text padded(std::string& text) {
  size_t size = text.size();
  return {text.append(kPadding, '\0').data(), size};
}

inline void append_replaced(std::string& out, Text text, Text from, Text to) {
  for (size_t at; (at = text.find(from)) != kNowhere; text.remove_prefix(at + from.size()))
    out.append(text.substr(0, at)).append(to);
  out.append(text);
}

// How many bytes at the start of a text, which is not ASCII, could be the start of a character.
inline size_t well_formed_bytes(Text text) {
  uint8_t lead = text[0];
  if (lead < 0xC2 || lead > 0xF4) return 0;
  // These bounds rule out needlessly long forms, surrogates, and what lies beyond U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (text.size() < 2 || uint8_t(text[1]) < low || uint8_t(text[1]) > high) return 1;
  size_t size = 2;
  while (size < std::min(char_length(lead), text.size()) && is_continuation(text[size])) ++size;
  return size;
}

// Whether any of 64 bytes cannot follow the three before it.
inline bool has_fault_64(const char* at) {
  // With its top bit flipped, a byte compares as signed just as it would have as unsigned.
  auto flipped = [](const char* from) { return load<Bytes>(from) ^ int8_t(0x80); };
  auto at_least = [](Bytes bytes, int bound) { return bytes > int8_t(bound - 0x81); };
  auto is = [](Bytes bytes, int value) { return bytes == int8_t(value - 0x80); };
  Bytes faults = {};
  for (const char* end = at + 64; at < end; at += 16) {
    Bytes byte = flipped(at), before = flipped(at - 1);
    Bytes must_continue =
        at_least(before, 0xC0) | at_least(flipped(at - 2), 0xE0) | at_least(flipped(at - 3), 0xF0);
    Bytes from_a0 = at_least(byte, 0xA0), from_90 = at_least(byte, 0x90);
    faults |= (must_continue ^ is(byte & int8_t(0xC0), 0x80)) | is(byte & int8_t(0xFE), 0xC0) |
              at_least(byte, 0xF5) | (is(before, 0xE0) & ~from_a0) | (is(before, 0xED) & from_a0) |
              (is(before, 0xF0) & ~from_90) | (is(before, 0xF4) & from_90);
  }
  return top_bits(faults);
}

// Where the first malformed character starts, or kNowhere.
inline size_t first_invalid(Text text) {
  for (size_t at = 0, resume = 3; at < text.size();) {
    if (at >= resume && text.size() - at >= 64) {
      for (; text.size() - at >= 64; at += 64)
        if (!(is_ascii_64(&text[at]) && uint8_t(text[at - 1]) < 0x80) && has_fault_64(&text[at])) break;
      // What is left holds the fault or the end, and is read a character at a time.
      while (is_continuation(text[--at])) {
      }
      resume = kNowhere;
    }
    if (uint8_t(text[at]) < 0x80) {
      at += text.size() - at >= 8 && !(load<uint64_t>(&text[at]) & 0x8080808080808080) ? 8 : 1;
    } else if (size_t size = char_length(text[at]); well_formed_bytes(text.substr(at)) == size) {
      at += size;
    } else {
      return at;
    }
  }
  return kNowhere;
}

}  // namespace tokend
