// The front end for SentencePiece-style BPE. It cuts the raw text, and gives each piece that misses the
// caches the library's stages in the library's order: added tokens, normalizer, normalized added tokens,
// Metaspace.
#pragma once

#include "added_tokens.h"
#include "front_end.h"
#include "merge_cuts.h"
#include "space_runs.h"

namespace tokend {

class SentencePiece : public FrontEnd {
 public:
  SentencePiece(const Config& config, const Vocabulary& vocabulary, Simd simd)
      : cuts_(simd),
        raw_tokens_(config, false),
        normalized_tokens_(config, true),
        bpe_(config, vocabulary, simd,
             [&](Text left, Text right, Id rank) {
               cuts_.join(last_char(left), first_char(right));
               space_runs_.note_merge(left, right, rank);
             }),
        prepend_(config.prepend),
        normalizer_replaces_(config.normalizer_replaces),
        split_at_spaces_(config.split_at_spaces) {
    for (const AddedToken& token : config.added_tokens) join_around(token);
    if (config.fuse_unk && !config.byte_fallback) join_unknown_characters();
    if (leaves_spaces_alone(config))
      for (size_t count = 2; count <= MergeCuts::kLongestSpaceRun; ++count)
        if (spaces_stand_alone(count)) cuts_.allow_cut_after_spaces(count);
    cuts_.finalize();
  }

  const Bpe& bpe() const override { return bpe_; }
  size_t next_cut(Text text, size_t from) const override { return cuts_.next(text, from); }

  // Only valid text enters a cache, and a hit compares every byte. So only misses need a UTF-8 check.
  size_t encode(Text text, bool starts_text, bool split_special, Encoder& encoder,
                Buffer<Id>& out) const override {
    Block& block = encoder.block();
    for (size_t done = 0, size; done < text.size(); done += size) {
      Text rest = text.substr(done);
      // The first piece may get a "▁" that the same text elsewhere does not.
      bool gets_prefix = starts_text && done == 0 && prepend_ != Prepend::kNever;
      auto add_piece = [&](Text piece, bool is_unique, WordBatch& batch) {
        if (first_invalid(piece) != kNowhere) return Outcome::kInvalid;
        return add(piece, is_unique, split_special, batch) ? Outcome::kUncacheable : Outcome::kCacheable;
      };
      bool is_valid = true;
      if (size_t pieces = cut_block(rest, block)) {
        size = block.edges[pieces];
        is_valid = encoder.encode_block(pieces, gets_prefix, out, add_piece);
      } else {
        size = cuts_.next(rest, Block::kSize);
        encoder.encode_alone(out, [&](WordBatch& batch) {
          is_valid = add_piece(rest.substr(0, size), gets_prefix, batch) != Outcome::kInvalid;
        });
      }
      if (!is_valid) return done + first_invalid(rest);
    }
    return kNowhere;
  }

 private:
  enum Place { kTextStart, kAfterToken, kInside };
  static_assert(Block::kMargin >= MergeCuts::kMargin);

  // Returns how many pieces end inside the block.
  size_t cut_block(Text rest, Block& block) const {
    // The character that straddles the block's end decides the last cut.
    std::memcpy(block.text(), rest.data(), std::min(rest.size(), Block::kSize + 4));
    size_t pieces = cuts_.scan(block.text(), std::min(rest.size(), Block::kSize), block.edges + 1);
    if (rest.size() <= Block::kSize) block.edges[++pieces] = rest.size();
    return pieces;
  }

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

  void join_around(const AddedToken& token) {
    size_t at = 0;
    char32_t first = read_char(token.text, at), last = first;
    while (at < token.text.size()) {
      char32_t before = std::exchange(last, read_char(token.text, at));
      cuts_.join(before, last);
    }
    // What follows a token has to know that it starts a segment.
    bool prepends = prepend_ == Prepend::kNormalizer || prepend_ == Prepend::kEverySegment;
    if (prepends || token.single_word) cuts_.join(last, MergeCuts::kAny);
    if (token.single_word) cuts_.join(MergeCuts::kAny, first);
    if (!token.lstrip && !token.rstrip) return;
    std::u32string spaces;
    for (std::u32string_view ranges : {unicode_tables::kBlankRanges, unicode_tables::kNewlineRanges})
      for (size_t i = 0; i < ranges.size(); i += 2)
        for (char32_t code = ranges[i]; code <= ranges[i + 1]; ++code) spaces += code;
    for (char32_t space : spaces) {
      for (char32_t other : spaces) cuts_.join(space, other);
      if (token.lstrip) cuts_.join(space, first);
      if (token.rstrip) cuts_.join(last, space);
      if (token.rstrip && prepends) cuts_.join(space, MergeCuts::kAny);
    }
  }

  void join_unknown_characters() {
    std::vector<char32_t> unknown = {MergeCuts::kAnyNonAscii};
    for (char32_t code = 0; code < 128; ++code)
      if (bpe_.alphabet().symbol_of(code) == kNoSymbol) unknown.push_back(code);
    for (char32_t left : unknown)
      for (char32_t right : unknown) cuts_.join(left, right);
  }

  // Whether a run of this many spaces comes out the same whatever follows it.
  bool spaces_stand_alone(size_t count) const {
    Merger merger;
    merger.merge(bpe_.pairs(), std::vector<Symbol>(count, bpe_.alphabet().symbol_of(' ')));
    size_t last = 0;
    merger.each_token([&](Token token) { last = token.length; });
    return space_runs_.is_final(last);
  }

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

  MergeCuts cuts_;
  SpaceRuns space_runs_;
  AddedTokens raw_tokens_, normalized_tokens_;
  Bpe bpe_;
  Prepend prepend_;
  bool normalizer_replaces_, split_at_spaces_;
};

}  // namespace tokend
