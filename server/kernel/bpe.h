// The tables of the BPE model. In the words that it reads, a space means "▁".
#pragma once

#include <array>
#include <cstdio>
#include <unordered_map>

#include "cuts.h"
#include "merger.h"
#include "space_runs.h"

namespace tokend {

class Bpe {
 public:
  Bpe(const Config& config, const Vocabulary& vocabulary, Cuts& cuts)
      : byte_fallback_(config.byte_fallback), fuse_unk_(config.fuse_unk) {
    read_characters(vocabulary);
    read_fallback(config, vocabulary, cuts);
    read_merges(vocabulary, cuts);
  }

  const PairTable& pairs() const { return pairs_; }
  const PieceTable& whole_words() const { return whole_words_; }
  const Id& id_of(Symbol symbol) const { return ids_[symbol]; }

  // Whether a run of this many spaces comes out the same whatever follows it.
  bool spaces_stand_alone(size_t count) const {
    Merger merger;
    merger.start(pairs_, std::vector<Symbol>(count, symbol_of(' ')));
    while (merger.step(pairs_)) {
    }
    size_t last = 0;
    merger.each_token([&](Token token) { last = token.length; });
    return space_runs_.is_final(last);
  }

  // The symbols that merging starts from. Returns whether every character has a token of its own.
  bool to_symbols(Text word, std::vector<Symbol>& symbols) const {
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

 private:
  Symbol symbol_of(char32_t code) const {
    if (code < basic_plane_.size()) return basic_plane_[code];
    auto found = other_planes_.find(code);
    return found == other_planes_.end() ? kNoSymbol : found->second;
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

  void read_fallback(const Config& config, const Vocabulary& vocabulary, Cuts& cuts) {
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
    std::stable_sort(results.begin(), results.end(),
                     [&](Id a, Id b) { return tokens[a].size() < tokens[b].size(); });

    pairs_ = PairTable(results.size());
    whole_words_ = PieceTable(results.size(), tokens.bytes() + results.size() * sizeof(Id));
    std::string word;
    auto keep_last_step = [&](Id id, const Merger& merger) {
      Symbol halves[2];
      size_t count = 0;
      merger.each_token([&](Token token) { halves[count++ % 2] = token.symbol; });
      if (count != 2) return;
      Id left = ids_[halves[0]], right = ids_[halves[1]], rank = latest[id];
      while (rank != kNoId && (merges[rank].left != left || merges[rank].right != right))
        rank = earlier[rank];
      if (rank == kNoId) return;
      pairs_.insert(halves[0], halves[1], tokens.size() + rank);
      Text token = tokens[id];
      size_t boundary = tokens[left].size();
      cuts.join(last_char(token.substr(0, boundary)), first_char(token.substr(boundary)));
      space_runs_.note_merge(token.substr(0, boundary), token.substr(boundary), rank);
      word.clear();
      append_replaced(word, token, kMetaspace, " ");
      whole_words_.insert(word, PieceTable::hash(word), {&id, 1});
    };

    // Tokens of one size cannot be steps towards each other, so they can be merged together.
    MergerBatch mergers;
    std::vector<Symbol> symbols;
    size_t size = 0;
    for (Id id : results) {
      if (std::exchange(size, tokens[id].size()) != tokens[id].size() || mergers.full())
        mergers.finish(pairs_, keep_last_step);
      // No real space ever reaches the model.
      if (size && tokens[id].find(' ') == kNowhere && to_symbols(tokens[id], symbols))
        mergers.add(pairs_, symbols, id);
    }
    mergers.finish(pairs_, keep_last_step);
  }

  bool byte_fallback_, fuse_unk_;
  std::vector<Symbol> basic_plane_ = std::vector<Symbol>(0x10000, kNoSymbol);
  std::unordered_map<char32_t, Symbol> other_planes_;
  std::array<Symbol, 256> bytes_{};
  Symbol unk_ = kNoSymbol;
  PairTable pairs_;
  SpaceRuns space_runs_;
  std::vector<Id> ids_;     // By symbol: first every id as itself, then the result of each merge.
  PieceTable whole_words_;  // The words that merge into one token.
};

}  // namespace tokend
