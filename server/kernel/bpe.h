// The BPE model: from a word, in which a space means "▁", to its ids.
#pragma once

#include <array>
#include <cstdio>
#include <unordered_map>

#include "cuts.h"
#include "merger.h"

namespace tokend {

class Bpe {
 public:
  struct Scratch {
    explicit Scratch(const Tuning& tuning) : merger(tuning.merge_window) {}
    Merger merger;
    std::vector<Symbol> symbols;
  };

  Bpe(const Recipe& recipe, const Vocabulary& vocabulary, Cuts& cuts)
      : byte_fallback_(recipe.byte_fallback), fuse_unk_(recipe.fuse_unk) {
    read_characters(vocabulary);
    read_fallback(recipe, vocabulary, cuts);
    read_merges(vocabulary, cuts);
  }

  void encode(Text word, Scratch& scratch, Buffer<Id>& out) const {
    if (auto ids = whole_words_.find(word); !ids.empty()) return out.push(ids[0]);
    spell(word, scratch.symbols);
    auto tokens = scratch.merger.merge(pairs_, scratch.symbols);
    Id* end = out.room(tokens.size());
    for (auto token : tokens) *end++ = ids_[token.symbol];
    out.end_at(end);
  }

 private:
  Symbol symbol_of(char32_t code) const {
    if (code < basic_plane_.size()) return basic_plane_[code];
    auto found = other_planes_.find(code);
    return found == other_planes_.end() ? kNoSymbol : found->second;
  }

  // Returns whether every character has a token of its own.
  bool spell(Text word, std::vector<Symbol>& symbols) const {
    symbols.clear();
    size_t last_unknown_end = kNowhere;
    for (size_t at = 0; at < word.size();) {
      size_t start = at;
      if (Symbol symbol = symbol_of(read_char(word, at)); symbol != kNoSymbol) {
        symbols.push_back(symbol);
        continue;
      }
      if (byte_fallback_) {
        for (uint8_t byte : word.substr(start, at - start)) symbols.push_back(bytes_[byte]);
      } else if (!fuse_unk_ || last_unknown_end != start) {
        symbols.push_back(unk_);
      }
      last_unknown_end = at;
    }
    return last_unknown_end == kNowhere;
  }

  void read_characters(const Vocabulary& vocabulary) {
    for (Id id = 0; id < vocabulary.tokens.size(); ++id) {
      ids_.push_back(id);
      Text token = vocabulary.tokens.has(id) ? vocabulary.tokens[id] : "";
      if (token.empty() || token.size() != char_length(token[0])) continue;
      char32_t code = first_char(token);
      (code < basic_plane_.size() ? basic_plane_[code] : other_planes_[code]) = id;
    }
    basic_plane_[' '] = basic_plane_[kMetaspaceChar];
    if (symbol_of(' ') == kNoSymbol) throw Unsupported("its vocabulary has no token for a space");
  }

  void read_fallback(const Recipe& recipe, const Vocabulary& vocabulary, Cuts& cuts) {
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
      unk_ = recipe.unk_token ? vocabulary.find(*recipe.unk_token) : kNoId;
      if (unk_ == kNoId) throw Unsupported("it has neither byte fallback nor an unknown token");
      if (Text unk = *recipe.unk_token; unk.empty() || unk.size() == char_length(unk[0]))
        throw Unsupported("its unknown token is an ordinary character");
      is_fallback[unk_] = true;
      if (fuse_unk_) join_unknown_characters(cuts);
    }
    for (auto [left, right, result] : vocabulary.merges)
      if (is_fallback[left] || is_fallback[right] || result == unk_)
        throw Unsupported("one of its merges involves a byte token or the unknown token");
  }

  void join_unknown_characters(Cuts& cuts) const {
    std::vector<char32_t> unknown = {Cuts::kAnyNonAscii};
    for (char32_t code = 0; code < 128; ++code)
      if (symbol_of(code) == kNoSymbol) unknown.push_back(code);
    for (char32_t left : unknown)
      for (char32_t right : unknown) cuts.join(left, right);
  }

  // Files list every way to split a token in two, but only one can ever happen: the last step in merging
  // the token's own text. Keeping just that one halves the table and gives each token a single rank.
  void read_merges(const Vocabulary& vocabulary, Cuts& cuts) {
    const auto& tokens = vocabulary.tokens;
    const auto& merges = vocabulary.merges;
    // A list of ranks for each token, latest first, since a merge that is listed twice takes the later rank.
    std::vector<Id> latest(tokens.size(), kNoId), earlier(merges.size()), results;
    for (Id rank = 0; rank < merges.size(); ++rank) {
      Id result = merges[rank].result;
      if (latest[result] == kNoId) results.push_back(result);
      earlier[rank] = std::exchange(latest[result], rank);
      ids_.push_back(result);
    }
    // Shortest first, so that all earlier steps are in the table already.
    std::stable_sort(results.begin(), results.end(), [&](Id a, Id b) { return tokens[a].size() < tokens[b].size(); });

    pairs_ = PairTable(results.size());
    whole_words_ = PieceTable(results.size(), tokens.bytes() + results.size() * sizeof(Id));
    Scratch scratch{Tuning()};
    std::string word;
    for (Id id : results) {
      // No real space ever reaches the model.
      if (tokens[id].find(' ') != kNowhere || !spell(tokens[id], scratch.symbols)) continue;
      auto halves = scratch.merger.merge(pairs_, scratch.symbols);
      if (halves.size() != 2) continue;
      Id left = ids_[halves[0].symbol], right = ids_[halves[1].symbol], rank = latest[id];
      while (rank != kNoId && (merges[rank].left != left || merges[rank].right != right)) rank = earlier[rank];
      if (rank == kNoId) continue;
      pairs_.insert(halves[0].symbol, halves[1].symbol, tokens.size() + rank);
      cuts.join(last_char(tokens[left]), first_char(tokens[right]));
      word.clear();
      append_replaced(word, tokens[id], kMetaspace, " ");
      whole_words_.insert(word, PieceTable::hash(word), {&id, 1});
    }
  }

  bool byte_fallback_, fuse_unk_;
  std::vector<Symbol> basic_plane_ = std::vector<Symbol>(0x10000, kNoSymbol);
  std::unordered_map<char32_t, Symbol> other_planes_;
  std::array<Symbol, 256> bytes_{};
  Symbol unk_ = kNoSymbol;
  PairTable pairs_;
  std::vector<Id> ids_;     // By symbol: first every id as itself, then the result of each merge.
  PieceTable whole_words_;  // The words that merge into one token.
};

}  // namespace tokend
