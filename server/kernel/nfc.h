// Normalization Form C. Nearly all text is in it already, so only the spans that may not be are rewritten.
#pragma once

#include <numeric>
#include <unordered_map>

#include "unicode.h"

namespace tokend {

class Nfc {
 public:
  Nfc() {
    using namespace unicode_tables;
    for (size_t i = 0; i < kCombiningClasses.size(); i += 2)
      classes_[kCombiningClasses[i]] = kCombiningClasses[i + 1];
    for (size_t i = 0, end; i < kDecompositions.size(); i = end + 1) {
      end = kDecompositions.find(U'\0', i);
      decompositions_[kDecompositions[i]] = kDecompositions.substr(i + 1, end - i - 1);
    }
    for (size_t i = 0; i < kCompositions.size(); i += 3)
      compositions_[pair_of(kCompositions[i], kCompositions[i + 1])] = kCompositions[i + 2];
  }

  // Gives either the text itself or `buffer`.
  Text normalize(Text text, std::string& buffer) const {
    buffer.clear();
    Marks marks;
    size_t copied = 0;
    for (size_t at = 0; (at = skip_stable(text, at)) < text.size();) {
      size_t start = at;
      Traits traits = unicode_[read_char(text, at)];
      if (!(traits & kUnstable)) continue;
      size_t first_end = at;
      for (size_t ahead = at; at < text.size() && unicode_[read_char(text, ahead)] & kUnstable;) at = ahead;
      // A lone mark that composes with nothing stays where it is.
      if (at == first_end && !(traits & kChangesInNfc)) continue;
      if (start) read_char_before(text, start);
      buffer.append(text.substr(copied, start - copied));
      rewrite(text.substr(start, at - start), marks, buffer);
      copied = at;
    }
    return copied ? Text(buffer.append(text.substr(copied))) : text;
  }

  static constexpr Traits kUnstable = kCombining | kChangesInNfc;

 private:
  // Hangul syllables are made of a leading consonant, a vowel and perhaps a trailing consonant.
  static constexpr char32_t kFirstSyllable = 0xAC00, kFirstLead = 0x1100, kFirstVowel = 0x1161,
                            kNoTrail = 0x11A7, kLeads = 19, kVowels = 21, kTrails = 28;
  static constexpr char32_t kNone = 0x110000;

  struct Mark {
    uint32_t code : 24, combining_class : 8;
  };
  using Marks = std::vector<Mark>;

  static uint64_t pair_of(uint64_t first, uint64_t second) { return first << 32 | second; }

  // Goes to the next unstable character, or to some character near the end.
  size_t skip_stable(Text text, size_t at) const {
    for (; text.size() - at >= 64; at += 64) {
      if (is_ascii_64(&text[at])) continue;
      // None lies below U+0300, or from U+4000 to U+9FFF, where most Chinese is.
      uint64_t leads = 0;
      for (int i = 0; i < 64; i += 16) {
        Bytes bytes = load<Bytes>(&text[at + i]);
        leads |= top_bits(bytes & (bytes >= int8_t(0xCC)) & ((bytes < int8_t(0xE4)) | (bytes > int8_t(0xE9))))
                 << i;
      }
      for (; leads; leads &= leads - 1)
        if (size_t start = at + std::countr_zero(leads), end = start;
            unicode_[read_char(text, end)] & kUnstable)
          return start;
    }
    while (at < text.size() && uint8_t(text[at]) < 0xCC) ++at;
    return at;
  }

  // Decomposes, orders and composes, a starter and its marks at a time.
  void rewrite(Text span, Marks& marks, std::string& out) const {
    char32_t starter = kNone;
    auto write = [&] {
      if (starter != kNone) append_char(out, starter);
      for (Mark mark : marks) append_char(out, mark.code);
      marks.clear();
    };
    for (size_t at = 0; at < span.size();) {
      const char32_t whole = read_char(span, at);
      // A syllable would only be put together again, so it is left whole.
      auto found = decompositions_.find(whole);
      for (char32_t code : found == decompositions_.end() ? std::u32string_view(&whole, 1) : found->second) {
        if (unicode_[code] & kCombining) {
          marks.push_back({code, classes_.at(code)});
          continue;
        }
        absorb(starter, marks);
        char32_t both = marks.empty() ? compose(starter, code) : kNone;
        if (both == kNone) write();
        starter = both == kNone ? code : both;
      }
    }
    absorb(starter, marks);
    write();
  }

  // Puts the marks in order, and moves into the starter those that compose with it.
  void absorb(char32_t& starter, Marks& marks) const {
    sort_by_class(marks);
    size_t kept = 0;
    for (Mark mark : marks) {
      bool blocked = kept && marks[kept - 1].combining_class == mark.combining_class;
      if (char32_t both = blocked ? kNone : compose(starter, mark.code); both != kNone)
        starter = both;
      else
        marks[kept++] = mark;
    }
    marks.resize(kept);
  }

  // A counting sort, since a text may be nothing but marks.
  static void sort_by_class(Marks& marks) {
    auto before = [](Mark a, Mark b) { return a.combining_class < b.combining_class; };
    if (std::is_sorted(marks.begin(), marks.end(), before)) return;
    size_t starts[kClasses + 1] = {};
    for (Mark mark : marks) ++starts[mark.combining_class + 1];
    std::partial_sum(starts, starts + kClasses, starts);
    Marks sorted(marks.size());
    for (Mark mark : marks) sorted[starts[mark.combining_class]++] = mark;
    marks.swap(sorted);
  }

  char32_t compose(char32_t first, char32_t second) const {
    if (!(unicode_[second] & kChangesInNfc)) return kNone;
    if (first - kFirstLead < kLeads && second - kFirstVowel < kVowels)
      return kFirstSyllable + ((first - kFirstLead) * kVowels + second - kFirstVowel) * kTrails;
    if (char32_t syllable = first - kFirstSyllable; syllable < kLeads * kVowels * kTrails)
      return syllable % kTrails == 0 && second - kNoTrail - 1 < kTrails - 1 ? first + second - kNoTrail
                                                                            : kNone;
    auto found = compositions_.find(pair_of(first, second));
    return found == compositions_.end() ? kNone : found->second;
  }

  static constexpr size_t kClasses = [] {
    char32_t highest = 0;
    for (size_t i = 1; i < unicode_tables::kCombiningClasses.size(); i += 2)
      highest = std::max(highest, unicode_tables::kCombiningClasses[i]);
    return highest + 1;
  }();

  const Unicode& unicode_ = Unicode::tables();
  std::unordered_map<char32_t, uint8_t> classes_;
  std::unordered_map<char32_t, std::u32string_view> decompositions_;
  std::unordered_map<uint64_t, char32_t> compositions_;
};

}  // namespace tokend
