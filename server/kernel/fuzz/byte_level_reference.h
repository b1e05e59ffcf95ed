// The stages of a byte-level pipeline in their plainest form: a backtracking matcher, and NFC by the book.
#pragma once

#include <functional>
#include <map>

#include "../pre_tokenizer.h"

namespace tokend::reference {

using Codes = std::u32string;

inline Codes to_codes(Text text) {
  Codes codes;
  for (size_t at = 0; at < text.size();) codes += read_char(text, at);
  return codes;
}

inline std::string to_utf8(const Codes& codes) {
  std::string text;
  for (char32_t code : codes) append_char(text, code);
  return text;
}

inline std::string spelled(Text bytes) {
  auto is_printable = [](int byte) { return (byte >= '!' && byte <= '~') || (byte >= 0xA1 && byte != 0xAD); };
  Codes letters;
  for (uint8_t byte : bytes) {
    char32_t stand_in = 0x100;
    for (int lower = 0; lower < byte; ++lower) stand_in += !is_printable(lower);
    letters += is_printable(byte) ? byte : stand_in;
  }
  return to_utf8(letters);
}

struct NfcTables {
  NfcTables() {
    using namespace unicode_tables;
    for (size_t i = 0; i < kCombiningClasses.size(); i += 2)
      classes[kCombiningClasses[i]] = kCombiningClasses[i + 1];
    for (const char32_t* row = kDecompositions.data(); *row; row += Codes(row).size() + 1)
      parts[*row] = row + 1;
    for (size_t i = 0; i < kCompositions.size(); i += 3)
      wholes[Codes(kCompositions.substr(i, 2))] = kCompositions[i + 2];
    for (char32_t i = 0; i < 19 * 21 * 28; ++i) {
      char32_t lead = 0x1100 + i / 588, vowel = 0x1161 + i % 588 / 28, trail = 0x11A7 + i % 28;
      parts[0xAC00 + i] = i % 28 ? Codes{lead, vowel, trail} : Codes{lead, vowel};
      wholes[i % 28 ? Codes{0xAC00 + i - i % 28, trail} : Codes{lead, vowel}] = 0xAC00 + i;
    }
  }
  std::map<char32_t, int> classes;
  std::map<char32_t, Codes> parts;
  std::map<Codes, char32_t> wholes;
};

inline std::string nfc(Text text) {
  static const NfcTables tables;
  auto class_of = [](char32_t code) { return tables.classes.contains(code) ? tables.classes.at(code) : 0; };
  Codes apart, together;
  for (char32_t code : to_codes(text))
    apart += tables.parts.contains(code) ? tables.parts.at(code) : Codes{code};
  for (auto start = apart.begin(); start != apart.end();) {
    start = std::find_if(start, apart.end(), class_of);
    auto end = std::find_if_not(start, apart.end(), class_of);
    std::stable_sort(std::exchange(start, end), end,
                     [&](auto a, auto b) { return class_of(a) < class_of(b); });
  }
  size_t starter = kNowhere;
  for (char32_t code : apart) {
    if (starter != kNowhere &&
        (starter + 1 == together.size() || class_of(together.back()) < class_of(code))) {
      if (auto whole = tables.wholes.find({together[starter], code}); whole != tables.wholes.end()) {
        together[starter] = whole->second;
        continue;
      }
    }
    if (!class_of(code)) starter = together.size();
    together += code;
  }
  return to_utf8(together);
}

// A class of characters, repeated greedily. With `most` at 0 it is a negative lookahead instead.
struct Repeat {
  std::function<bool(char32_t)> has;
  size_t least = 1, most = 1;
};
using Branch = std::vector<Repeat>;
using Regex = std::vector<Branch>;

inline size_t match(std::span<const Repeat> branch, const Codes& text, size_t at) {
  if (branch.empty()) return at;
  auto& [has, least, most] = branch[0];
  if (!most && at < text.size() && has(text[at])) return kNowhere;
  size_t count = 0;
  while (count < most && at + count < text.size() && has(text[at + count])) ++count;
  for (++count; count-- > least;)
    if (size_t end = match(branch.subspan(1), text, at + count); end != kNowhere) return end;
  return kNowhere;
}

inline std::vector<Regex> splits_of(Pattern pattern) {
  auto any = [](Traits traits) { return [=](char32_t code) { return Unicode::tables()[code] & traits; }; };
  auto none = [&](Traits traits) { return std::not_fn(any(traits)); };
  auto among = [](Codes codes) { return [=](char32_t code) { return codes.find(code) != kNowhere; }; };
  auto contractions = [&](bool any_case, const Branch& before) {
    Regex regex;
    for (Codes ending : {U"s", U"t", U"re", U"ve", U"m", U"ll", U"d"}) {
      regex.emplace_back(before).push_back({among(U"'")});
      for (char32_t code : ending)
        regex.back().push_back(
            {among(any_case ? Codes{code, code - 32, code == 's' ? U'ſ' : code} : Codes{code})});
    }
    return regex;
  };
  const size_t all = kNowhere;
  const Traits letter = pattern == Pattern::kQwen35 ? kLetter | kMark : kLetter;
  const Repeat space{among(U" "), 0}, before_word{none(kNewline | kLetter | kNumber), 0},
      letters{any(letter), 1, all}, symbols{none(kSpace | letter | kNumber), 1, all},
      digits{any(kNumber), 1, pattern == Pattern::kLlama3 || pattern == Pattern::kO200k ? 3u : 1u},
      line_ends{any(kNewline), 0, all}, spaces{any(kSpace), 1, all};
  std::vector<Regex> splits;
  Regex regex;
  auto add = [&](const Regex& more) { regex.insert(regex.end(), more.begin(), more.end()); };
  if (pattern == Pattern::kGpt2 || pattern == Pattern::kDigitsThenGpt2) {
    if (pattern != Pattern::kGpt2) splits.push_back({Branch{{any(kNumeral)}}});
    add(contractions(false, {}));
    add({{space, letters}, {space, {any(kNumber), 1, all}}, {space, symbols}});
  } else {
    if (pattern == Pattern::kDeepSeek3) {
      splits = {{Branch{{any(kNumber), 1, 3}}}, {Branch{{PreTokenizer::is_han_or_kana, 1, all}}}};
      auto ascii = [](int (*is)(int)) { return [=](char32_t code) { return code < 128 && is(code); }; };
      add({{{ascii(std::ispunct)}, {ascii(std::isalpha), 1, all}},
           {{none(kNewline | kLetter | kSymbol), 0}, {any(kLetter | kMark), 1, all}},
           {space, {any(kSymbol), 1, all}, line_ends}});
    } else if (pattern == Pattern::kO200k || pattern == Pattern::kTekken) {
      for (size_t uppers : {0, 1}) {
        Branch word = {before_word,
                       {any(kUpper | kCaseless | kMark), uppers, all},
                       {any(kLower | kCaseless | kMark), 1 - uppers, all}};
        if (pattern == Pattern::kO200k) add(contractions(true, word));
        add({word});
      }
      add({{digits}, {space, symbols, {among(U"\r\n/"), 0, all}}});
    } else {
      add(contractions(true, {}));
      add({{before_word, letters}, {digits}, {space, symbols, line_ends}});
    }
    add({{{any(kSpace), 0, all}, {any(kNewline), 1, all}}});
  }
  add({{spaces, {none(kSpace), 0, 0}}, {spaces}});
  splits.push_back(regex);
  return splits;
}

inline std::vector<Codes> split(const std::vector<Regex>& splits, Text text) {
  std::vector<Codes> parts = {to_codes(text)};
  for (const Regex& regex : splits) {
    for (const Codes& part : std::exchange(parts, {})) {
      parts.emplace_back();
      for (size_t at = 0; at < part.size();) {
        size_t end = kNowhere;
        for (size_t i = 0; i < regex.size() && end == kNowhere; ++i) end = match(regex[i], part, at);
        if (end == kNowhere)
          parts.back() += part[at++];
        else
          parts.push_back(part.substr(at, end - at)), parts.emplace_back(), at = end;
      }
    }
    std::erase(parts, Codes());
  }
  return parts;
}

}  // namespace tokend::reference
