// Decides from the merges whether indentation can be cut from the word after it.
//
// A space joins the word that follows, so each depth of indentation would make a new piece of every word.
// But suppose that no token ends in a space unless it is all spaces, and that all merges among spaces rank
// before any merge of spaces with other text. Then a run of spaces finishes merging before anything else
// can touch it, and if its last token merges with no other text, nothing ever does.
#pragma once

#include <set>

#include "vocabulary.h"

namespace tokend {

class SpaceRuns {
 public:
  // Call for every merge that can happen.
  void note_merge(Text left, Text right, Id rank) {
    size_t left_spaces = spaces_in(left);
    if (left_spaces && spaces_in(right)) {
      last_among_spaces_ = std::max(last_among_spaces_, rank);
    } else if (right.ends_with(kMetaspace)) {
      text_takes_spaces_ = true;
    } else if (left_spaces) {
      first_with_text_ = std::min(first_with_text_, rank);
      merging_with_text_.insert(left_spaces);
    }
  }

  // Whether a run whose last token has this many spaces is left alone by what follows it.
  bool is_final(size_t spaces) const {
    return !text_takes_spaces_ && last_among_spaces_ < first_with_text_ &&
           !merging_with_text_.contains(spaces);
  }

 private:
  // 0 if the token has anything but spaces.
  static size_t spaces_in(Text token) {
    size_t count = 0;
    for (; token.starts_with(kMetaspace); token.remove_prefix(kMetaspace.size())) ++count;
    return token.empty() ? count : 0;
  }

  bool text_takes_spaces_ = false;
  Id last_among_spaces_ = 0, first_with_text_ = kNoId;
  std::set<size_t> merging_with_text_;
};

}  // namespace tokend
