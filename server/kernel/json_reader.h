// Just enough JSON for `vocab` and `merges`. As Python objects they would cost more than the rest of the
// load.
#pragma once

#include <charconv>

#include "config.h"
#include "utf8.h"

namespace tokend {

class JsonReader {
 public:
  JsonReader(Text json, const char* name) : json_(json), name_(name) {}

  // Calls `read_item` for each item between the brackets.
  void each(char open, char close, auto read_item) {
    expect(open);
    if (take(close)) return;
    do read_item();
    while (take(','));
    expect(close);
  }

  bool take(char mark) {
    while (at_ < json_.size() && uint8_t(json_[at_]) <= ' ') ++at_;
    bool found = at_ < json_.size() && json_[at_] == mark;
    at_ += found;
    return found;
  }

  void expect(char mark) {
    if (!take(mark)) fail();
  }

  Id number() {
    if (take('-')) fail();
    return digits(json_.substr(at_), 10);
  }

  void append_string(std::string& out) {
    expect('"');
    for (char byte; (byte = next()) != '"';) byte == '\\' ? append_char(out, escaped()) : out.push_back(byte);
  }

  [[noreturn]] void fail() const { throw Unsupported(std::string("its ") + name_ + " section is malformed"); }

 private:
  char next() {
    if (at_ >= json_.size()) fail();
    return json_[at_++];
  }

  uint32_t digits(Text text, int base) {
    uint32_t value = 0;
    auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
    if (error != std::errc() || (base == 16 && end != text.data() + 4)) fail();
    at_ += end - text.data();
    return value;
  }

  char32_t escaped() {
    char letter = next();
    if (size_t known = Text("\"\\/bfnrt").find(letter); known != kNowhere) return "\"\\/\b\f\n\r\t"[known];
    if (letter != 'u') fail();
    char32_t high = digits(json_.substr(at_, 4), 16);
    if (high < 0xD800 || high > 0xDBFF) return high;
    if (next() != '\\' || next() != 'u') fail();
    char32_t low = digits(json_.substr(at_, 4), 16);
    if (low < 0xDC00 || low > 0xDFFF) fail();
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
  }

  Text json_;
  const char* name_;
  size_t at_ = 0;
};

}  // namespace tokend
