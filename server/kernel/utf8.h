// UTF-8. Only `first_invalid` may be given text that is not valid.
#pragma once

#include <string>
#include <string_view>

#include "memory.h"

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
inline char32_t read_char(Text text, size_t& at) {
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

inline void append_replaced(std::string& out, Text text, Text from, Text to) {
  for (size_t at; (at = text.find(from)) != kNowhere; text.remove_prefix(at + from.size()))
    out.append(text.substr(0, at)).append(to);
  out.append(text);
}

// Where the first malformed character starts, or kNowhere.
inline size_t first_invalid(Text text) {
  constexpr char32_t kLowest[] = {0, 0, 0x80, 0x800, 0x10000};
  for (size_t at = 0; at < text.size();) {
    uint8_t lead = text[at];
    if (lead < 0x80) {
      bool eight = text.size() - at >= 8 && !(load<uint64_t>(&text[at]) & 0x8080808080808080);
      at += eight ? 8 : 1;
      continue;
    }
    size_t start = at, length = char_length(lead);
    if (lead < 0xC2 || lead > 0xF4 || length > text.size() - at) return start;
    for (size_t i = 1; i < length; ++i)
      if (!is_continuation(text[at + i])) return start;
    char32_t code = read_char(text, at);
    if (code < kLowest[length] || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) return start;
  }
  return kNowhere;
}

}  // namespace tokend
