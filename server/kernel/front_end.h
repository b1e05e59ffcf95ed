// All that differs between families of tokenizers: the stages from text to the words that BPE merges.
#pragma once

#include "encoder.h"

namespace tokend {

// It never changes once built, so any number of threads may use it.
class FrontEnd {
 public:
  virtual ~FrontEnd() = default;

  virtual const Bpe& bpe() const = 0;

  // A place at or after `from` where the two sides, encoded apart, give the ids of the whole; or the end.
  // It is never before a continuation byte, so the text need not be valid.
  virtual size_t next_cut(Text text, size_t from) const = 0;

  // `text` lies between two such places. Returns the offset of its first invalid character, or kNowhere.
  virtual size_t encode(Text text, bool starts_text, bool split_special, Encoder& encoder,
                        Buffer<Id>& out) const = 0;
};

}  // namespace tokend
