// The tables of the BPE model.
#pragma once

#include "alphabet.h"
#include "merger_batch.h"

namespace tokend {

class Bpe {
 public:
  // Calls `on_merge(left, right, rank)` for every merge that can happen.
  Bpe(const Config& config, const Vocabulary& vocabulary, Simd simd, auto on_merge)
      : alphabet_(config, vocabulary), ids_(vocabulary.tokens.size()) {
    const auto& tokens = vocabulary.tokens;
    std::iota(ids_.begin(), ids_.end(), 0);
    whole_words_ = PieceTable(tokens.size(), tokens.bytes() + tokens.size() * sizeof(Id));
    std::string word;
    auto add_whole_word = [&](Id id) {
      if (!tokens.has(id) || !alphabet_.to_word(tokens[id], word)) return;
      if (!whole_words_.insert(padded(word), id))
        throw Unsupported("too many of its tokens have the same hash");
    };
    read_merges(vocabulary, simd, [&](Id rank) {
      auto [left, right, result] = vocabulary.merges[rank];
      on_merge(tokens[left], tokens[right], rank);
      if (!config.ignore_merges) add_whole_word(result);
    });
    for (Id id = 0; config.ignore_merges && id < tokens.size(); ++id) add_whole_word(id);
    if (config.pattern) fill_byte_tables();
  }

  const Alphabet& alphabet() const { return alphabet_; }
  const PairTable& pairs() const { return pairs_; }
  const PieceTable& whole_words() const { return whole_words_; }
  const ByteTables* byte_tables() const { return byte_tables_.get(); }
  const Id& id_of(Symbol symbol) const { return ids_[symbol]; }

 private:
  void fill_byte_tables() {
    byte_tables_ = std::make_unique<ByteTables>();
    auto& [symbols, pairs] = *byte_tables_;
    for (size_t byte = 0; byte < 256; ++byte) symbols[byte] = alphabet_.symbol_of_byte(byte);
    for (size_t two = 0; two < 1 << 16; ++two)
      pairs[two] = pairs_.look_up(pairs_.prefetch_pair(symbols[two & 255], symbols[two >> 8]));
  }

  // Files list every way to split a token in two, but only one can ever happen: the last step in merging
  // the token's own text. Keeping just that one halves the table and gives each token a single rank.
  void read_merges(const Vocabulary& vocabulary, Simd simd, auto on_kept) {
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
    auto keep_last_step = [&](Id id, const auto& merger) {
      Symbol halves[2];
      size_t count = 0;
      merger.each_token([&](Token token) { halves[count++ % 2] = token.symbol; });
      if (count != 2) return;
      Id left = ids_[halves[0]], right = ids_[halves[1]], rank = latest[id];
      while (rank != kNoId && (merges[rank].left != left || merges[rank].right != right))
        rank = earlier[rank];
      if (rank == kNoId) return;
      pairs_.insert(halves[0], halves[1], tokens.size() + rank);
      on_kept(rank);
    };

    // Tokens of one size cannot be steps towards each other, so they can be merged together.
    MergerBatch mergers(simd);
    Merger long_merger;
    std::string word;
    Buffer<Symbol> symbols;
    size_t size = 0;
    for (Id id : results) {
      if (std::exchange(size, tokens[id].size()) != tokens[id].size() || mergers.full())
        mergers.finish(pairs_, keep_last_step);
      if (!alphabet_.to_word(tokens[id], word) || !alphabet_.to_symbols(word, symbols)) continue;
      if (symbols.size() <= ShortWord::kLongest)
        mergers.add(pairs_, symbols.from(0), id);
      else
        long_merger.merge(pairs_, symbols.from(0)), keep_last_step(id, long_merger);
    }
    mergers.finish(pairs_, keep_last_step);
  }

  Alphabet alphabet_;
  PairTable pairs_;
  std::unique_ptr<ByteTables> byte_tables_;
  std::vector<Id> ids_;     // By symbol: first every id as itself, then the result of each merge.
  PieceTable whole_words_;  // The words that give one token.
};

}  // namespace tokend
