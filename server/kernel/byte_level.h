// The front end for byte-level BPE. It runs the library's stages in the library's order: added tokens, NFC,
// normalized added tokens, the split pattern.
//
// All but the last go over the whole text, at about the speed of reading it. The pattern is only
// applied to the pieces that miss the caches.
#pragma once

#include "added_tokens.h"
#include "front_end.h"
#include "nfc.h"
#include "pattern_cuts.h"

namespace tokend {

class ByteLevel : public FrontEnd {
 public:
  ByteLevel(const Config& config, const Vocabulary& vocabulary, Simd simd)
      : raw_tokens_(config, false),
        normalized_tokens_(config, true),
        pre_tokenizer_(*config.pattern),
        cuts_(*config.pattern, simd),
        bpe_(config, vocabulary, simd, [](Text, Text, Id) {}),
        prepends_(config.prepend != Prepend::kNever) {
    if (config.nfc) nfc_.emplace();
    for (char separator : prepends_ ? Text(" ") : Text(" \n,")) {
      auto spans = [&](const AddedToken& token) { return spans_cut(token, separator); };
      if (std::none_of(config.added_tokens.begin(), config.added_tokens.end(), spans))
        separators_ += separator;
    }
  }

  const Bpe& bpe() const override { return bpe_; }

  // Every pattern ends a pre-token between a letter and a separator, and NFC joins nothing across them.
  size_t next_cut(Text text, size_t from) const override {
    for (size_t at = from; (at = text.find_first_of(separators_, at)) != kNowhere; ++at) {
      size_t start = at - 1;
      while (start && at - start < 4 && is_continuation(text[start])) --start;
      Text before = text.substr(start, at - start);
      if (first_invalid(before) != kNowhere) continue;
      if (Traits traits = unicode_[last_char(before)]; traits & kLetter && !(traits & Nfc::kUnstable))
        return at;
    }
    return text.size();
  }

  size_t encode(Text text, bool, bool split_special, Encoder& encoder, Buffer<Id>& out) const override {
    if (size_t invalid = first_invalid(text); invalid != kNowhere) return invalid;
    BlockFiller filler{*this, encoder, out};
    auto add_token = [&](Id id) { filler.add_token(id); };
    std::string normalized, prefixed;
    raw_tokens_.split(text, split_special, add_token, [&](Text segment, size_t) {
      if (nfc_) segment = nfc_->normalize(segment, normalized);
      normalized_tokens_.split(segment, split_special, add_token, [&](Text rest, size_t) {
        filler.add_text(prepends_ && rest[0] != ' ' ? Text(prefixed.assign(" ").append(rest)) : rest);
      });
    });
    filler.flush();
    return kNowhere;
  }

 private:
  static_assert(Block::kSize <= PatternCuts::kLongestText && Block::kMargin >= PatternCuts::kMargin);
  // An added token's piece is this byte, which no valid text has, and then its id.
  static constexpr char kTokenMark = '\xFF';

  // Packs segments and tokens into blocks, so that a chat of short turns is encoded as one long text is.
  struct BlockFiller {
    const ByteLevel& front_end;
    Encoder& encoder;
    Buffer<Id>& out;
    Block& block = encoder.block();
    size_t pieces = 0;

    void add_token(Id id) {
      if (block.edges[pieces] + 1 + sizeof id > Block::kSize) flush();
      size_t used = block.edges[pieces];
      block.text()[used] = kTokenMark;
      std::memcpy(block.text() + used + 1, &id, sizeof id);
      block.edges[++pieces] = used + 1 + sizeof id;
    }

    void add_text(Text text) {
      for (;;) {
        size_t used = block.edges[pieces], size = copy_and_scan(text);
        if (size == text.size()) return void(block.edges[++pieces] = used + size);
        // The piece that was cut short starts the next block.
        text.remove_prefix(block.edges[pieces] - used);
        if (pieces)
          flush();
        else if (text.remove_prefix(add_huge_piece(text)); text.empty())
          return;
      }
    }

    void flush() {
      encoder.encode_block(std::exchange(pieces, 0), false, out, [&](Text piece, bool, WordBatch& batch) {
        front_end.add(piece, batch);
        return Outcome::kCacheable;
      });
    }

    // Takes as many whole characters as fit, adds the pieces that end inside them, and returns their size.
    size_t copy_and_scan(Text text) {
      size_t used = block.edges[pieces], size = std::min(text.size(), Block::kSize - used);
      while (size < text.size() && is_continuation(text[size])) --size;
      std::memcpy(block.text() + used, text.data(), size);
      uint16_t* edges = block.edges + pieces + 1;
      size_t count = front_end.cuts_.scan(block.text() + used, size, edges);
      for (size_t i = 0; used && i < count; ++i) edges[i] += used;
      pieces += count;
      return size;
    }

    // Encodes up to the first cut, which lies beyond a block, and returns how far that is.
    size_t add_huge_piece(Text text) {
      size_t size = 0;
      while (size < text.size() && !pieces) {
        size_t scanned = copy_and_scan(text.substr(size));
        size += pieces ? block.edges[1] : scanned;
      }
      pieces = 0;
      encoder.encode_alone(out, [&](WordBatch& batch) {
        front_end.pre_tokenizer_.split(text.substr(0, size), [&](Text word) { batch.add_word(word); });
      });
      return size;
    }
  };

  void add(Text piece, WordBatch& batch) const {
    if (piece[0] == kTokenMark)
      batch.add_token(load<Id>(&piece[1]));
    else if (pre_tokenizer_.is_one_short_word(piece))
      batch.add_padded_word(piece);
    else
      pre_tokenizer_.split(piece, [&](Text word) { batch.add_padded_word(word); });
    batch.end_piece();
  }

  // Whether a token may look across the place between a letter and this separator.
  bool spans_cut(const AddedToken& token, char separator) const {
    Text text = token.text;
    for (size_t at = 1; (at = text.find(separator, at)) != kNowhere; ++at)
      if (unicode_[last_char(text.substr(0, at))] & kLetter) return true;
    return (token.rstrip && unicode_[last_char(text)] & kLetter) ||
           (token.single_word && text[0] == separator);
  }

  const Unicode& unicode_ = Unicode::tables();
  AddedTokens raw_tokens_, normalized_tokens_;
  std::optional<Nfc> nfc_;
  PreTokenizer pre_tokenizer_;
  PatternCuts cuts_;
  Bpe bpe_;
  bool prepends_;
  std::string separators_;
};

}  // namespace tokend
