// Finds added tokens in text: the leftmost first, and of those the longest.
#pragma once

#include <bitset>

#include "config.h"
#include "cuts.h"

namespace tokend {

// Unicode's White_Space property, which is what `lstrip` and `rstrip` take.
inline constexpr std::u32string_view kWhitespace =
    U" \t\n\v\f\r\x85\xA0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200A"
    U"\u2028\u2029\u202F\u205F\u3000";

class AddedTokens {
 public:
  // Takes the tokens that are sought in normalized text, or those sought in raw text.
  AddedTokens(const Config& config, bool normalized, Cuts& cuts) : word_characters_(config.word_characters) {
    for (const AddedToken& token : config.added_tokens)
      if (token.normalized == normalized) tokens_.push_back(token);
    std::sort(tokens_.begin(), tokens_.end(), [](auto& a, auto& b) { return a.text < b.text; });
    for (size_t i = 0; i < tokens_.size(); ++i) {
      Text text = tokens_[i].text;
      if (text.empty() || first_invalid(text) != kNowhere || (i && text == tokens_[i - 1].text))
        throw Unsupported("one of its added tokens is empty or has the text of another");
      for (size_t second = 0; second < 256; ++second)
        if (text.size() == 1 || second == uint8_t(text[1])) prefixes_.set(uint8_t(text[0]) << 8 | second);
      declare_joins(tokens_[i], config.prepend, cuts);
    }
  }

  bool empty() const { return tokens_.empty(); }

  // Calls `on_token(id)` for each token and `on_segment(segment, offset)` for the text between, in order.
  // Returns whether the text holds a special token, in which case `split_special` matters.
  bool split(Text text, bool split_special, auto on_token, auto on_segment) const {
    bool saw_special = false;
    size_t done = 0;
    for (size_t at = 0; at < text.size();) {
      const AddedToken* token = longest_at(text.substr(at));
      if (!token) {
        ++at;
        continue;
      }
      size_t start = at;
      at += token->text.size();
      saw_special |= token->special;
      // A special token that is read as text still hides the tokens inside it.
      if (token->special && split_special) continue;
      if (token->single_word && touches_word(text, start, at)) {
        at = start + 1;
        continue;
      }
      if (token->lstrip)
        for (size_t back = start; start > done && is_space(read_char_before(text, back));) start = back;
      if (token->rstrip)
        for (size_t ahead = at; at < text.size() && is_space(read_char(text, ahead));) at = ahead;
      if (start > done) on_segment(text.substr(done, start - done), done);
      on_token(token->id);
      done = at;
    }
    if (done < text.size()) on_segment(text.substr(done), done);
    return saw_special;
  }

 private:
  static bool is_space(char32_t code) { return kWhitespace.find(code) != kNowhere; }

  static void declare_joins(const AddedToken& token, Prepend prepend, Cuts& cuts) {
    size_t at = 0;
    char32_t first = read_char(token.text, at), last = first;
    while (at < token.text.size()) {
      char32_t before = std::exchange(last, read_char(token.text, at));
      cuts.join(before, last);
    }
    // What follows a token has to know that it starts a segment.
    bool prepends = prepend == Prepend::kNormalizer || prepend == Prepend::kEverySegment;
    if (prepends || token.single_word) cuts.join(last, Cuts::kAny);
    if (token.single_word) cuts.join(Cuts::kAny, first);
    if (!token.lstrip && !token.rstrip) return;
    for (char32_t space : kWhitespace) {
      for (char32_t other : kWhitespace) cuts.join(space, other);
      if (token.lstrip) cuts.join(space, first);
      if (token.rstrip) cuts.join(last, space);
      if (token.rstrip && prepends) cuts.join(space, Cuts::kAny);
    }
  }

  // Narrows the sorted tokens a byte at a time. This is off the hot path, so a trie would gain nothing.
  const AddedToken* longest_at(Text text) const {
    if (!prefixes_[uint8_t(text[0]) << 8 | (text.size() > 1 ? uint8_t(text[1]) : 0)]) return nullptr;
    const AddedToken *low = tokens_.data(), *high = low + tokens_.size(), *longest = nullptr;
    for (size_t depth = 0; depth < text.size() && low != high; ++depth) {
      uint8_t byte = text[depth];
      auto below = [&](const AddedToken& token) { return uint8_t(token.text[depth]) < byte; };
      auto not_above = [&](const AddedToken& token) { return uint8_t(token.text[depth]) <= byte; };
      if (below(*low)) low = std::partition_point(low, high, below);
      if (!not_above(high[-1])) high = std::partition_point(low, high, not_above);
      if (low != high && low->text.size() == depth + 1) longest = low++;
    }
    return longest;
  }

  bool touches_word(Text text, size_t start, size_t end) const {
    auto is_word = [&](char32_t code) {
      return std::binary_search(word_characters_.begin(), word_characters_.end(), code);
    };
    return (start && is_word(read_char_before(text, start))) ||
           (end < text.size() && is_word(read_char(text, end)));
  }

  std::vector<AddedToken> tokens_;
  std::vector<uint32_t> word_characters_;
  std::bitset<1 << 16> prefixes_;  // The first two bytes of every token.
};

}  // namespace tokend
