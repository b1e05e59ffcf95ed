// What kind of character each is, as the `tokenizers` that engines run sees it.
#pragma once

#include <vector>

#include "unicode_tables.h"
#include "utf8.h"

namespace tokend {

// A character has exactly one of the first nine.
using Traits = uint16_t;
inline constexpr Traits kUpper = 1 << 0,  // \p{Lu} and \p{Lt}
    kLower = 1 << 1,                      // \p{Ll}
    kCaseless = 1 << 2,                   // \p{Lm} and \p{Lo}
    kMark = 1 << 3,                       // \p{M}
    kNumber = 1 << 4,                     // \p{N}
    kSymbol = 1 << 5,                     // \p{P} and \p{S}
    kBlank = 1 << 6,                      // \s, but for the next two
    kNewline = 1 << 7,                    // \r and \n
    kOther = 1 << 8,                      // Control, format, private and unassigned characters
    kNumeral = 1 << 9,                    // What the Digits pre-tokenizer splits at
    kWord = 1 << 10,                      // What a `single_word` token may not touch
    kCombining = 1 << 11,                 // NFC may move it
    kChangesInNfc = 1 << 12;              // NFC may replace it, or compose it with what comes before
inline constexpr Traits kLetter = kUpper | kLower | kCaseless, kSpace = kBlank | kNewline;

class Unicode {
 public:
  static const Unicode& tables() {
    static const Unicode unicode;
    return unicode;
  }

  Traits operator[](char32_t code) const {
    return code < kFlat ? flat_[code] : rows_[row_of_[code >> 8] << 8 | (code & 255)];
  }

 private:
  static constexpr size_t kFlat = 0x10000, kCodes = 0x110000;

  Unicode() {
    using namespace unicode_tables;
    const std::pair<Traits, std::u32string_view> sets[] = {{kUpper, kUpperRanges},
                                                           {kLower, kLowerRanges},
                                                           {kCaseless, kCaselessRanges},
                                                           {kMark, kMarkRanges},
                                                           {kNumber, kNumberRanges},
                                                           {kSymbol, kSymbolRanges},
                                                           {kBlank, kBlankRanges},
                                                           {kNewline, kNewlineRanges},
                                                           {kNumeral, kNumeralRanges},
                                                           {kWord, kWordRanges},
                                                           {kChangesInNfc, kChangesInNfcRanges}};
    Table<Traits> all(kCodes);
    for (auto [trait, ranges] : sets)
      for (size_t i = 0; i < ranges.size(); i += 2)
        for (char32_t code = ranges[i]; code <= ranges[i + 1]; ++code) all[code] |= trait;
    for (size_t i = 0; i < kCombiningClasses.size(); i += 2) all[kCombiningClasses[i]] |= kCombining;
    for (size_t code = 0; code < kCodes; ++code) all[code] |= all[code] % kOther ? 0 : kOther;

    std::copy_n(all.data(), kFlat, flat_);
    for (size_t start = kFlat; start < kCodes; start += 256) {
      const Traits* row = &all[start];
      if (rows_.empty() || !std::equal(row, row + 256, row - 256)) rows_.insert(rows_.end(), row, row + 256);
      row_of_[start >> 8] = rows_.size() / 256 - 1;
    }
  }

  Traits flat_[kFlat];
  // The higher planes, in rows of 256 characters. Most rows repeat the one before.
  uint16_t row_of_[kCodes >> 8] = {};
  std::vector<Traits> rows_;
};

}  // namespace tokend
