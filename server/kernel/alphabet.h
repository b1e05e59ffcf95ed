// The symbols that merging starts from: a word's characters, or for a byte-level model its bytes.
#pragma once

#include <array>
#include <cstdio>
#include <unordered_map>

#include "pair_table.h"

namespace tokend {

// A byte-level vocabulary writes printable bytes as themselves, and the rest as the letters from U+0100 up.
// Appends a token's bytes, or returns false if it has some other letter.
inline bool append_spelled_bytes(std::string& out, Text token) {
  static constexpr auto kBytes = [] {
    std::array<int16_t, 0x144> bytes{};
    for (int byte = 0, next = 0x100; byte < 256; ++byte) {
      bool printable = byte > 0x20 && (byte < 0x7F || byte > 0xA0) && byte != 0xAD;
      bytes[byte] = -1, bytes[printable ? byte : next++] = byte;
    }
    return bytes;
  }();
  for (size_t at = 0; at < token.size();) {
    char32_t letter = read_char(token, at);
    if (letter >= kBytes.size() || kBytes[letter] < 0) return false;
    out.push_back(char(kBytes[letter]));
  }
  return true;
}

class Alphabet {
 public:
  Alphabet(const Config& config, const Vocabulary& vocabulary)
      : byte_level_(config.pattern), byte_fallback_(config.byte_fallback), fuse_unk_(config.fuse_unk) {
    bytes_.fill(kNoSymbol);
    if (byte_level_) {
      read_bytes(config, vocabulary);
    } else {
      read_characters(vocabulary);
      read_fallback(config, vocabulary);
    }
  }

  Symbol symbol_of(char32_t code) const {
    if (code < basic_plane_.size()) return basic_plane_[code];
    auto found = other_planes_.find(code);
    return found == other_planes_.end() ? kNoSymbol : found->second;
  }

  Symbol symbol_of_byte(uint8_t byte) const { return bytes_[byte]; }

  // The word that a token stands for, in which a space means "▁". False if no word can hold the token.
  bool to_word(Text token, std::string& word) const {
    word.clear();
    if (byte_level_) return append_spelled_bytes(word, token) && !word.empty();
    append_replaced(word, token, kMetaspace, " ");
    return !token.empty() && token.find(' ') == kNowhere;
  }

  // Returns whether every character or byte has a token of its own.
  bool to_symbols(Text word, Buffer<Symbol>& symbols) const {
    symbols.shorten(0);
    Symbol* out = symbols.room(word.size());
    if (byte_level_) {
      // The library drops a byte that has no token.
      for (uint8_t byte : word) *out = bytes_[byte], out += *out != kNoSymbol;
      symbols.end_at(out);
      return symbols.size() == word.size();
    }
    size_t last_unknown_end = kNowhere;
    for (size_t at = 0; at < word.size();) {
      size_t start = at;
      if (Symbol symbol = symbol_of(read_char(word, at)); symbol != kNoSymbol) {
        *out++ = symbol;
        continue;
      }
      if (byte_fallback_) {
        for (uint8_t byte : word.substr(start, at - start)) *out++ = bytes_[byte];
      } else if (!fuse_unk_ || last_unknown_end != start) {
        *out++ = unk_;
      }
      last_unknown_end = at;
    }
    symbols.end_at(out);
    return last_unknown_end == kNowhere;
  }

 private:
  void read_bytes(const Config& config, const Vocabulary& vocabulary) {
    std::string word;
    for (Id id = 0; id < vocabulary.tokens.size(); ++id)
      if (vocabulary.tokens.has(id) && to_word(vocabulary.tokens[id], word) && word.size() == 1)
        bytes_[uint8_t(word[0])] = id;
    if (std::count(bytes_.begin(), bytes_.end(), kNoSymbol) && (config.unk_token || byte_fallback_))
      throw Unsupported("its vocabulary lacks a token for some byte");
  }

  void read_characters(const Vocabulary& vocabulary) {
    basic_plane_.assign(0x10000, kNoSymbol);
    for (Id id = 0; id < vocabulary.tokens.size(); ++id) {
      Text token = vocabulary.tokens.has(id) ? vocabulary.tokens[id] : "";
      if (token.empty() || token.size() != char_length(token[0])) continue;
      char32_t code = first_char(token);
      (code < basic_plane_.size() ? basic_plane_[code] : other_planes_[code]) = id;
    }
    basic_plane_[' '] = basic_plane_[kMetaspaceChar];
    if (symbol_of(' ') == kNoSymbol) throw Unsupported("its vocabulary has no token for a space");
  }

  void read_fallback(const Config& config, const Vocabulary& vocabulary) {
    std::vector<bool> is_fallback(kNoId + 1);
    if (byte_fallback_) {
      for (unsigned byte = 0; byte < 256; ++byte) {
        char name[8];
        std::snprintf(name, sizeof name, "<0x%02X>", byte);
        is_fallback[bytes_[byte] = vocabulary.find(name)] = true;
        if (bytes_[byte] == kNoId && (byte >= 128 || symbol_of(byte) == kNoSymbol))
          throw Unsupported(std::string("its vocabulary lacks the byte token ") + name);
      }
    } else {
      unk_ = config.unk_token ? vocabulary.find(*config.unk_token) : kNoId;
      if (unk_ == kNoId) throw Unsupported("it has neither byte fallback nor an unknown token");
      if (Text unk = *config.unk_token; unk.empty() || unk.size() == char_length(unk[0]))
        throw Unsupported("its unknown token is an ordinary character");
      is_fallback[unk_] = true;
    }
    for (auto [left, right, result] : vocabulary.merges)
      if (is_fallback[left] || is_fallback[right] || result == unk_)
        throw Unsupported("one of its merges involves a byte token or the unknown token");
  }

  bool byte_level_, byte_fallback_, fuse_unk_;
  std::vector<Symbol> basic_plane_;
  std::unordered_map<char32_t, Symbol> other_planes_;
  std::array<Symbol, 256> bytes_;
  Symbol unk_ = kNoSymbol;
};

}  // namespace tokend
