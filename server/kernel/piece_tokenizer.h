// The library's stages in the library's order: added tokens, normalizer, normalized added tokens,
// Metaspace, BPE. It takes any piece of valid text between two cuts, and keeps no state.
#pragma once

#include "added_tokens.h"
#include "word_batch.h"

namespace tokend {

class PieceTokenizer {
 public:
  PieceTokenizer(const Config& config, const Vocabulary& vocabulary, const Parameters& parameters)
      : cuts_(parameters.vectorised),
        raw_tokens_(config, false, cuts_),
        normalized_tokens_(config, true, cuts_),
        bpe_(config, vocabulary, cuts_),
        prepend_(config.prepend),
        normalizer_replaces_(config.normalizer_replaces),
        split_at_spaces_(config.split_at_spaces) {
    if (leaves_spaces_alone(config))
      for (size_t count = 2; count <= Cuts::kLongestSpaceRun; ++count)
        if (bpe_.spaces_stand_alone(count)) cuts_.allow_cut_after_spaces(count);
    cuts_.finalize();
  }

  const Cuts& cuts() const { return cuts_; }
  const Bpe& bpe() const { return bpe_; }
  bool prepends_at_start() const { return prepend_ != Prepend::kNever; }

  // Adds a piece's tokens and words to a batch. Returns whether they depend on `split_special`.
  bool add(Text piece, bool starts_text, bool split_special, WordBatch& batch) const {
    auto add_token = [&](Id id) { batch.add_token(id); };
    bool saw_normalized = false;
    std::string buffer;
    bool saw_raw = raw_tokens_.split(piece, split_special, add_token, [&](Text segment, size_t offset) {
      Place place = offset ? kAfterToken : starts_text ? kTextStart : kInside;
      segment = normalize(segment, place, buffer);
      if (normalized_tokens_.empty()) return add_words(segment, place, batch);
      saw_normalized |= normalized_tokens_.split(
          segment, split_special, add_token,
          [&](Text rest, size_t inner) { add_words(rest, inner ? kAfterToken : place, batch); });
    });
    batch.end_piece();
    return saw_raw || saw_normalized;
  }

 private:
  enum Place { kTextStart, kAfterToken, kInside };

  static bool starts_with_space(Text text) { return text.starts_with(' ') || text.starts_with(kMetaspace); }

  // Whether every run of spaces reaches the model as it stands in the text, and matters to no other stage.
  static bool leaves_spaces_alone(const Config& config) {
    auto involves_spaces = [](const AddedToken& token) {
      return token.lstrip || token.rstrip || token.single_word || token.text.find(' ') != kNowhere ||
             (token.normalized && token.text.find(kMetaspace) != kNowhere);
    };
    return config.prepend == Prepend::kNever && !config.split_at_spaces &&
           std::none_of(config.added_tokens.begin(), config.added_tokens.end(), involves_spaces);
  }

  Text normalize(Text segment, Place place, std::string& buffer) const {
    bool prepends = prepend_ == Prepend::kNormalizer && place != kInside;
    // The model reads a space as "▁" by itself. Only normalized tokens need to see it written out.
    if (normalizer_replaces_ && !normalized_tokens_.empty()) {
      append_replaced(buffer.assign(prepends ? kMetaspace : ""), segment, " ", kMetaspace);
      return buffer;
    }
    return prepends ? Text(buffer.assign(" ").append(segment)) : segment;
  }

  void add_words(Text text, Place place, WordBatch& batch) const {
    bool prepends = (prepend_ == Prepend::kFirstSegment && place == kTextStart) ||
                    (prepend_ == Prepend::kEverySegment && place != kInside);
    std::string buffer;
    if (prepends && !starts_with_space(text)) text = buffer.assign(" ").append(text);
    size_t start = 0;
    for (size_t at = 1; split_at_spaces_ && at < text.size(); ++at) {
      if (!starts_with_space(text.substr(at))) continue;
      batch.add_word(text.substr(start, at - start));
      start = at;
    }
    batch.add_word(text.substr(start));
  }

  Cuts cuts_;
  AddedTokens raw_tokens_, normalized_tokens_;
  Bpe bpe_;
  Prepend prepend_;
  bool normalizer_replaces_, split_at_spaces_;
};

}  // namespace tokend
