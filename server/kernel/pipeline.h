// The library's stages in the library's order: added tokens, normalizer, normalized added tokens,
// Metaspace, BPE. It encodes any piece of valid text between two cuts, and remembers nothing.
#pragma once

#include "added_tokens.h"
#include "bpe.h"

namespace tokend {

class Pipeline {
 public:
  struct Scratch {
    explicit Scratch(const Tuning& tuning) : bpe(tuning) {}
    Bpe::Scratch bpe;
    std::string normalized, prefixed;
  };

  Pipeline(const Recipe& recipe, const Vocabulary& vocabulary, const Tuning& tuning)
      : cuts_(tuning.vectorised),
        raw_tokens_(recipe, false, cuts_),
        normalized_tokens_(recipe, true, cuts_),
        bpe_(recipe, vocabulary, cuts_),
        prepend_(recipe.prepend),
        normalizer_replaces_(recipe.normalizer_replaces),
        split_at_spaces_(recipe.split_at_spaces) {
    cuts_.seal();
  }

  const Cuts& cuts() const { return cuts_; }
  bool treats_start_apart() const { return prepend_ != Prepend::kNever; }

  // Returns whether the ids depend on `split_special`.
  bool encode(Text piece, bool starts_text, bool split_special, Scratch& scratch, Buffer<Id>& out) const {
    bool saw_normalized = false;
    bool saw_raw = raw_tokens_.split(piece, split_special, out, [&](Text segment, size_t offset) {
      Place place = offset ? kAfterToken : starts_text ? kTextStart : kInside;
      segment = normalize(segment, place, scratch.normalized);
      if (normalized_tokens_.empty()) return encode_words(segment, place, scratch, out);
      saw_normalized |= normalized_tokens_.split(segment, split_special, out, [&](Text rest, size_t inner_offset) {
        encode_words(rest, inner_offset ? kAfterToken : place, scratch, out);
      });
    });
    return saw_raw || saw_normalized;
  }

 private:
  enum Place { kTextStart, kAfterToken, kInside };

  static bool starts_with_space(Text text) { return text.starts_with(' ') || text.starts_with(kMetaspace); }

  Text normalize(Text segment, Place place, std::string& buffer) const {
    bool prepends = prepend_ == Prepend::kNormalizer && place != kInside;
    // The model reads a space as "▁" by itself. Only normalized tokens need to see it written out.
    if (normalizer_replaces_ && !normalized_tokens_.empty()) {
      append_replaced(buffer.assign(prepends ? kMetaspace : ""), segment, " ", kMetaspace);
      return buffer;
    }
    return prepends ? Text(buffer.assign(" ").append(segment)) : segment;
  }

  void encode_words(Text text, Place place, Scratch& scratch, Buffer<Id>& out) const {
    bool prepends = (prepend_ == Prepend::kFirstSegment && place == kTextStart) ||
                    (prepend_ == Prepend::kEverySegment && place != kInside);
    if (prepends && !starts_with_space(text)) text = scratch.prefixed.assign(" ").append(text);
    size_t start = 0;
    for (size_t at = 1; split_at_spaces_ && at < text.size(); ++at) {
      if (!starts_with_space(text.substr(at))) continue;
      bpe_.encode(text.substr(start, at - start), scratch.bpe, out);
      start = at;
    }
    bpe_.encode(text.substr(start), scratch.bpe, out);
  }

  Cuts cuts_;
  AddedTokens raw_tokens_, normalized_tokens_;
  Bpe bpe_;
  Prepend prepend_;
  bool normalizer_replaces_, split_at_spaces_;
};

}  // namespace tokend
