// Finds added tokens in text: the leftmost first, and of those the longest.
#pragma once

#include <bitset>

#include "config.h"
#include "unicode.h"

namespace tokend {

class AddedTokens {
 public:
  // Takes the tokens that are sought in normalized text, or those sought in raw text.
  AddedTokens(const Config& config, bool normalized) {
    for (const AddedToken& token : config.added_tokens)
      if (token.normalized == normalized) tokens_.push_back(token);
    std::sort(tokens_.begin(), tokens_.end(), [](auto& a, auto& b) { return a.text < b.text; });
    for (size_t i = 0; i < tokens_.size(); ++i) {
      Text text = tokens_[i].text;
      if (text.empty() || first_invalid(text) != kNowhere || (i && text == tokens_[i - 1].text))
        throw Unsupported("one of its added tokens is empty or has the text of another");
      for (size_t second = 0; second < 256; ++second)
        if (text.size() == 1 || second == uint8_t(text[1])) prefixes_.set(uint8_t(text[0]) << 8 | second);
      if (!first_bytes_.ends_with(text[0])) first_bytes_ += text[0];
    }
  }

  bool empty() const { return tokens_.empty(); }

  // Calls `on_token(id)` for each token and `on_segment(segment, offset)` for the text between, in order.
  // Returns whether the text holds a special token, in which case `split_special` matters.
  bool split(Text text, bool split_special, auto on_token, auto on_segment) const {
    bool saw_special = false;
    size_t done = 0, spaces_end = 0;
    FirstByteFinder finder(text, first_bytes_);
    for (size_t at = 0; (at = finder.next(at)) < text.size();) {
      const AddedToken* token = longest_at(text.substr(at));
      if (!token) {
        ++at;
        continue;
      }
      size_t start = at, end = at += token->text.size();
      saw_special |= token->special;
      // A match that is turned down still hides the tokens inside it.
      if ((token->special && split_special) || (token->single_word && touches_word(text, start, end)))
        continue;
      if (token->lstrip) {
        for (size_t back = start; start > done && unicode_[read_char_before(text, back)] & kSpace;)
          start = back;
        start = std::max(start, done);
      }
      // The search goes on from `at`, so a token among the stripped spaces is still found.
      if (token->rstrip) end = spaces_end = skip_spaces(text, std::max(end, spaces_end));
      if (start >= end) continue;
      if (start > done) on_segment(text.substr(done, start - done), done);
      on_token(token->id);
      done = end;
    }
    if (done < text.size()) on_segment(text.substr(done), done);
    return saw_special;
  }

 private:
  // Skips to where a token may start. Most models' tokens all start with one or two bytes, which `memchr`
  // finds soonest; otherwise, and in a short text, every place is tried.
  class FirstByteFinder {
   public:
    FirstByteFinder(Text text, Text bytes)
        : text_(text), bytes_(bytes), skips_(bytes.empty() || (bytes.size() <= kMost && text.size() > 32)) {}

    size_t next(size_t from) {
      if (!skips_) return from;
      size_t first = kNowhere;
      for (size_t i = 0; i < bytes_.size(); ++i) {
        if (found_[i] <= from) found_[i] = text_.find(bytes_[i], from);
        first = std::min(first, found_[i]);
      }
      return first;
    }

   private:
    static constexpr size_t kMost = 4;

    Text text_, bytes_;
    bool skips_;
    size_t found_[kMost] = {};
  };

  size_t skip_spaces(Text text, size_t at) const {
    for (size_t ahead = at; at < text.size() && unicode_[read_char(text, ahead)] & kSpace;) at = ahead;
    return at;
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
    return (start && unicode_[read_char_before(text, start)] & kWord) ||
           (end < text.size() && unicode_[read_char(text, end)] & kWord);
  }

  const Unicode& unicode_ = Unicode::tables();
  std::vector<AddedToken> tokens_;
  std::string first_bytes_;
  std::bitset<1 << 16> prefixes_;  // The first two bytes of every token.
};

}  // namespace tokend
