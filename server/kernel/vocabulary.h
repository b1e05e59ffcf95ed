// The model's tokens and merges as the file lists them. Other tables are built from this, and then it is
// freed.
#pragma once

#include "json_reader.h"
#include "piece_table.h"

namespace tokend {

// Ids and merge ranks share a space of this many bits, so that a merge fits in one machine word.
inline constexpr int kSymbolBits = 21;
inline constexpr Id kNoId = (1 << kSymbolBits) - 1;

// The string of each id.
class TokenStrings {
 public:
  size_t size() const { return spans_.size(); }
  size_t bytes() const { return text_.size(); }
  bool has(size_t id) const { return id < size() && spans_[id].start != kAbsent; }
  Text operator[](Id id) const { return {text_.data() + spans_[id].start, spans_[id].size}; }

  void set(Id id, Text token) {
    if (id >= kNoId || bytes() + token.size() > 1 << 30) throw Unsupported("its vocabulary is too large");
    if (first_invalid(token) != kNowhere) throw Unsupported("one of its tokens is not valid UTF-8");
    if (id >= size()) spans_.resize(id + 1);
    spans_[id] = {uint32_t(bytes()), uint32_t(token.size())};
    text_.append(token);
  }

 private:
  static constexpr uint32_t kAbsent = ~0u;
  struct Span {
    uint32_t start = kAbsent, size = 0;
  };

  std::string text_;
  std::vector<Span> spans_;
};

class Vocabulary {
 public:
  struct Merge {
    Id left, right, result;
  };

  explicit Vocabulary(const Config& config) {
    read_tokens(JsonReader(config.vocab, "vocab"));
    read_merges(JsonReader(config.merges, "merges"));
    if (tokens.size() + merges.size() >= kNoId) throw Unsupported("its vocabulary is too large");
  }

  Id find(Text token) const {
    std::string copy(token);
    return find_padded(padded(copy));
  }

  TokenStrings tokens;
  std::vector<Merge> merges;  // By rank.

 private:
  Id find_padded(Text token) const {
    auto ids = ids_.find(token);
    return ids.empty() ? kNoId : ids[0];
  }

  void read_tokens(JsonReader json) {
    std::string token;
    size_t count = 0;
    json.each('{', '}', [&] {
      token.clear();
      json.append_string(token);
      json.expect(':');
      Id id = json.number();
      if (tokens.has(id)) throw Unsupported("two of its tokens share an id");
      tokens.set(id, token), ++count;
    });
    ids_ = PieceTable(count, tokens.bytes() + count * sizeof(Id));
    for (Id id = 0; id < tokens.size(); ++id) {
      if (!tokens.has(id)) continue;
      Text text = padded(token.assign(tokens[id]));
      if (find_padded(text) != kNoId || !ids_.insert(text, id))
        throw Unsupported("its vocabulary lists a token twice");
    }
  }

  // A merge is written either ["a", "b"] or "a b".
  void read_merges(JsonReader json) {
    std::string both;
    json.each('[', ']', [&] {
      both.clear();
      bool is_pair = json.take('[');
      json.append_string(both);
      size_t split = is_pair ? both.size() : both.find(' ');
      if (is_pair) {
        json.expect(','), json.append_string(both), json.expect(']');
      } else {
        if (split == kNowhere || split != both.rfind(' ')) json.fail();
        both.erase(split, 1);
      }
      Text text = padded(both);
      Merge merge{find_padded(text.substr(0, split)), find_padded(text.substr(split)), find_padded(text)};
      if (merge.left == kNoId || merge.right == kNoId || merge.result == kNoId)
        throw Unsupported("one of its merges names a token that is not in the vocabulary");
      merges.push_back(merge);
    });
  }

  PieceTable ids_;
};

}  // namespace tokend
