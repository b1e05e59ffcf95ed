// The split patterns of byte-level models, written out by hand. Each takes linear time.
//
// text/backends/kernel/patterns.py has the regular expressions. Their alternatives are tried here in the
// same order, and the first that matches wins.
#pragma once

#include "config.h"
#include "unicode.h"

namespace tokend {

class PreTokenizer {
 public:
  explicit PreTokenizer(Pattern pattern)
      : pattern_(pattern),
        letters_(pattern == Pattern::kQwen35 ? kLetter | kMark : kLetter),
        symbols_((kSymbol | kOther | kMark) & ~letters_),
        most_digits_(pattern == Pattern::kLlama3 || pattern == Pattern::kO200k ? 3 : 1),
        splits_at_capitals_(pattern == Pattern::kO200k || pattern == Pattern::kTekken) {
    bool gpt2 = pattern == Pattern::kGpt2 || pattern == Pattern::kDigitsThenGpt2;
    for (char32_t code = 0; code < 128; ++code)
      leads_word_[code] = code == ' ' || (!gpt2 && code != '\'' && unicode_[code] & kSymbol);
  }

  // A shortcut past `split` for most pieces: true for ASCII letters, perhaps after a character that joins
  // them. The piece must be padded.
  bool is_one_short_word(Text piece) const {
    Bytes bytes = load<Bytes>(piece.data());
    uint32_t start = leads_word_[uint8_t(piece[0])],
             all = ((1 << std::min<size_t>(piece.size(), 17)) - 1) >> start;
    uint32_t lower = top_bits((bytes >= 'a') & (bytes <= 'z')) >> start & all;
    uint32_t upper = top_bits((bytes >= 'A') & (bytes <= 'Z')) >> start & all;
    return !(((lower | upper) ^ all) | (upper & lower << 1 & -splits_at_capitals_));
  }

  // Calls `on_word` for each pre-token of a valid text.
  void split(Text text, auto on_word) const {
    switch (pattern_) {
      case Pattern::kGpt2:
        return each_match<&PreTokenizer::match_gpt2>(text, on_word);
      case Pattern::kDigitsThenGpt2:
        return isolate<&PreTokenizer::match_numeral>(
            text, [&](Text part) { each_match<&PreTokenizer::match_gpt2>(part, on_word); });
      case Pattern::kLlama3:
      case Pattern::kQwen2:
      case Pattern::kQwen35:
        return each_match<&PreTokenizer::match_llama3>(text, on_word);
      case Pattern::kO200k:
      case Pattern::kTekken:
        return each_match<&PreTokenizer::match_o200k>(text, on_word);
      case Pattern::kDeepSeek3:
        return isolate<&PreTokenizer::match_three_digits>(text, [&](Text part) {
          isolate<&PreTokenizer::match_han_or_kana>(
              part, [&](Text inner) { isolate<&PreTokenizer::match_deepseek>(inner, on_word); });
        });
    }
  }

  // DeepSeek's second split.
  static bool is_han_or_kana(char32_t code) {
    return (code >= 0x4E00 && code <= 0x9FA5) || (code >= 0x3040 && code <= 0x30FF);
  }

 private:
  // Every `match_` function gives the end of the match that starts at `at`, or `at` if there is none.

  // For a pattern that matches everywhere.
  template <auto match>
  void each_match(Text text, auto on_part) const {
    for (size_t at = 0, end; at < text.size(); at = end)
      end = (this->*match)(text, at), on_part(Text(&text[at], end - at));
  }

  // Gives the matches, and the text between them.
  template <auto match>
  void isolate(Text text, auto on_part) const {
    size_t done = 0;
    for (size_t at = 0; at < text.size();) {
      size_t end = (this->*match)(text, at);
      if (end == at) {
        at += char_length(text[at]);
        continue;
      }
      if (at > done) on_part(text.substr(done, at - done));
      on_part(text.substr(at, end - at));
      done = at = end;
    }
    if (done < text.size()) on_part(text.substr(done));
  }

  // Moves past a character. At the end of the text there is none, and it has no traits.
  [[gnu::always_inline]] Traits read(Text text, size_t& at) const {
    return at < text.size() ? unicode_[read_char(text, at)] : 0;
  }
  Traits peek(Text text, size_t at) const { return read(text, at); }

  size_t skip(Text text, size_t at, Traits wanted) const {
    for (size_t ahead = at; read(text, ahead) & wanted;) at = ahead;
    return at;
  }

  size_t skip_digits(Text text, size_t at, size_t most) const {
    for (size_t ahead = at; most-- && read(text, ahead) & kNumber;) at = ahead;
    return at;
  }

  // 's|'t|'re|'ve|'m|'ll|'d
  static size_t match_contraction(Text text, size_t at, bool any_case) {
    if (at + 1 >= text.size() || text[at] != '\'') return at;
    if (any_case && text.substr(at + 1).starts_with("ſ")) return at + 3;
    char fold = any_case ? 0x20 : 0, first = text[at + 1] | fold;
    if (first == 's' || first == 't' || first == 'm' || first == 'd') return at + 2;
    char second = at + 2 < text.size() ? text[at + 2] | fold : 0;
    return ((first == 'r' || first == 'v') && second == 'e') || (first == 'l' && second == 'l') ? at + 3 : at;
  }

  // An optional space, then symbols, then [\r\n]* or [\r\n/]*
  size_t match_symbols(Text text, size_t at, Traits symbols, bool then_slashes) const {
    size_t start = at + (text[at] == ' '), end = skip(text, start, symbols);
    if (end == start) return at;
    while (end < text.size() &&
           (text[end] == '\n' || text[end] == '\r' || (then_slashes && text[end] == '/')))
      ++end;
    return end;
  }

  // \s*[\r\n]+|\s+(?!\S)|\s+ where `line_ends` is kNewline, and the last two where it is 0.
  size_t match_spaces(Text text, size_t at, Traits line_ends) const {
    size_t end = at, last = at, line_end = at;
    for (size_t ahead = at; Traits traits = read(text, ahead) & kSpace;) {
      last = std::exchange(end, ahead);
      if (traits & line_ends) line_end = end;
    }
    return line_end > at ? line_end : end < text.size() && last > at ? last : end;
  }

  size_t match_gpt2(Text text, size_t at) const {
    if (size_t end = match_contraction(text, at, false); end > at) return end;
    size_t start = at + (text[at] == ' ');
    Traits first = peek(text, start);
    for (Traits run : {kLetter, kNumber, symbols_})
      if (first & run) return skip(text, start, run);
    return match_spaces(text, at, 0);
  }

  size_t match_numeral(Text text, size_t at) const {
    size_t end = at;
    return read(text, end) & kNumeral ? end : at;
  }

  // Qwen's differ only in `letters_` and `most_digits_`.
  size_t match_llama3(Text text, size_t at) const {
    if (size_t end = match_contraction(text, at, true); end > at) return end;
    size_t second = at;
    Traits first = read(text, second);
    if (first & kNumber) return skip_digits(text, at, most_digits_);
    if (!(first & kNewline))
      if (size_t end = skip(text, second, letters_); end > second || first & letters_) return end;
    if (size_t end = match_symbols(text, at, symbols_, false); end > at) return end;
    return match_spaces(text, at, kNewline);
  }

  // Upper* Lower+, where caseless letters and marks count as both.
  size_t match_ending_in_lower(Text text, size_t at) const {
    size_t end = at;
    for (;;) {
      Traits traits = read(text, at);
      if (traits & kLower) return skip(text, at, kLower | kCaseless | kMark);
      if (traits & (kCaseless | kMark))
        end = at;
      else if (!(traits & kUpper))
        return end;
    }
  }

  size_t match_cased_word(Text text, size_t at, size_t second, Traits first) const {
    size_t start = first & kLetter ? at : second;
    if (size_t end = match_ending_in_lower(text, start); end > start) return end;
    // A mark is tried as the character before a word, and then as a word.
    if (first & kMark) return second;
    size_t end = skip(text, start, kUpper);
    return end > start ? end : at;
  }

  // Tekken's has no contractions, and single digits.
  size_t match_o200k(Text text, size_t at) const {
    size_t second = at;
    Traits first = read(text, second);
    if (first & kNumber) return skip_digits(text, at, most_digits_);
    if (!(first & kNewline))
      if (size_t end = match_cased_word(text, at, second, first); end > at)
        return pattern_ == Pattern::kO200k ? match_contraction(text, end, true) : end;
    if (size_t end = match_symbols(text, at, symbols_, true); end > at) return end;
    return match_spaces(text, at, kNewline);
  }

  size_t match_three_digits(Text text, size_t at) const { return skip_digits(text, at, 3); }

  size_t match_han_or_kana(Text text, size_t at) const {
    for (size_t ahead = at; at < text.size() && is_han_or_kana(read_char(text, ahead));) at = ahead;
    return at;
  }

  size_t match_deepseek(Text text, size_t at) const {
    size_t second = at;
    Traits first = read(text, second);
    if (first & kSymbol && second == at + 1) {
      size_t end = second;
      while (end < text.size() && uint8_t((text[end] | 0x20) - 'a') < 26) ++end;
      if (end > second) return end;
    }
    if (!(first & (kNewline | kSymbol)))
      if (size_t end = skip(text, second, kLetter | kMark); end > second || first & (kLetter | kMark))
        return end;
    if (size_t end = match_symbols(text, at, kSymbol, false); end > at) return end;
    return match_spaces(text, at, kNewline);
  }

  const Unicode& unicode_ = Unicode::tables();
  Pattern pattern_;
  Traits letters_, symbols_;
  size_t most_digits_;
  bool splits_at_capitals_, leads_word_[256] = {};
};

}  // namespace tokend
