// Runs BPE on many words together.
//
// The model's tables are far larger than a core's cache, and one word alone would spend most of its time
// waiting for them. So each stage goes over the whole batch and prefetches what the next stage will read.
#pragma once

#include "bpe.h"

namespace tokend {

class WordBatch {
 public:
  WordBatch(const Bpe& bpe, const Parameters& parameters)
      : bpe_(bpe), window_(std::max<size_t>(parameters.merge_window, 1)), mergers_(parameters.simd) {
    // A word may give no ids, and even no ids must be padded.
    found_.room(0);
  }

  void clear() { ids_.shorten(0), piece_edges_.resize(1); }

  // A piece is a series of tokens and words, of which it has at least one. A word is not empty.
  void add_token(Id id) {
    Item& item = next_item();
    item.ids = {found_.size(), 1}, found_.push(id);
  }
  void add_word(Text word) {
    Item& item = next_item();
    words_.append(word);
    describe(item, {words_.data() + words_.size() - word.size(), word.size()});
  }
  void add_padded_word(Text word) {
    Item& item = next_item();
    words_.append_padded(word);
    describe(item, word);
  }
  void end_piece() { items_.back().ends_piece = true; }

  // Makes the ids of every piece so far available.
  void finish() {
    for (const Item& item : items_) bpe_.whole_words().prefetch_record(item.hash);
    for (size_t i = 0; i < items_.size(); ++i)
      if (items_[i].word.size) encode_word(i);
    finish_mergers();
    for (const Item& item : items_) {
      ids_.append_padded({found_.data() + item.ids.start, item.ids.size});
      if (item.ends_piece) piece_edges_.push_back(ids_.size());
    }
    items_.clear(), words_.shorten(0), found_.shorten(0);
  }

  std::span<const Id> ids() const { return ids_.from(0); }
  std::span<const Id> ids_of_piece(size_t i) const {
    return ids_.from(piece_edges_[i]).first(piece_edges_[i + 1] - piece_edges_[i]);
  }

 private:
  static constexpr size_t kMaxItems = 256, kLargeScratch = 64 << 10;

  struct Range {
    size_t start = 0, size = 0;
  };
  struct Item {
    Range word, ids;  // In `words_` and `found_`.
    uint64_t hash = 0;
    bool ends_piece = false;
  };

  Item& next_item() {
    if (items_.size() == kMaxItems) finish();
    return items_.emplace_back();
  }

  void describe(Item& item, Text last_word) {
    item.word = {words_.size() - last_word.size(), last_word.size()}, item.hash = PieceTable::hash(last_word);
    bpe_.whole_words().prefetch_bucket(item.hash);
  }

  void encode_word(size_t i) {
    Item& item = items_[i];
    Text word(words_.data() + item.word.start, item.word.size);
    if (auto ids = bpe_.whole_words().find(word, item.hash); !ids.empty()) {
      item.ids = {found_.size(), 1}, found_.push(ids[0]);
      return;
    }
    if (mergers_.full()) finish_mergers();
    const size_t longest_short = std::min(window_, ShortWord::kLongest);
    if (bpe_.byte_tables() && word.size() <= longest_short && mergers_.add(*bpe_.byte_tables(), word, i))
      return;
    bpe_.alphabet().to_symbols(word, symbols_);
    if (!symbols_.size()) return;
    if (symbols_.size() <= longest_short) return mergers_.add(bpe_.pairs(), symbols_.from(0), i);
    long_tokens_.reserve(symbols_.size());
    merge_in_windows(bpe_.pairs(), symbols_.from(0), window_, long_merger_, long_tokens_);
    // Freeing each stage's scratch space before the next halves the peak memory of a huge word.
    if (symbols_.size() > kLargeScratch) symbols_.release();
    item.ids = {found_.size(), long_tokens_.size()};
    found_.room(long_tokens_.size());
    for (Token token : long_tokens_) found_.push(bpe_.id_of(token.symbol));
    if (long_tokens_.capacity() > kLargeScratch) long_tokens_ = std::vector<Token>();
  }

  void finish_mergers() {
    size_t first = found_.size();
    mergers_.finish(bpe_.pairs(), [&](size_t i, const ShortWord& word) {
      size_t start = found_.size();
      word.each_token([&](Token token) { found_.push(token.symbol), prefetch(&bpe_.id_of(token.symbol)); });
      items_[i].ids = {start, found_.size() - start};
    });
    for (size_t i = first; i < found_.size(); ++i) found_.data()[i] = bpe_.id_of(found_.data()[i]);
  }

  const Bpe& bpe_;
  size_t window_;

  std::vector<Item> items_;
  Buffer<char> words_;
  Buffer<Id> found_;  // The items' ids, in the order in which they became known.
  Buffer<Id> ids_;    // The same in the order of the text.
  std::vector<size_t> piece_edges_ = {0};

  Buffer<Symbol> symbols_;
  MergerBatch mergers_;
  Merger long_merger_;
  std::vector<Token> long_tokens_;
};

}  // namespace tokend
