// The hot path: cut a block of text into pieces, copy the ids of those that are cached, work out the rest.
//
// Only valid text enters a cache, and a hit compares every byte. So a hit needs no UTF-8 check, and a
// collision costs time but never changes an id. An Encoder serves one thread at a time.
#pragma once

#include "line_cache.h"
#include "piece_tokenizer.h"

namespace tokend {

class Encoder {
 public:
  Encoder(const PieceTokenizer& tokenizer, const Parameters& parameters)
      : tokenizer_(tokenizer),
        parameters_(parameters),
        lines_(std::bit_floor(std::max<size_t>(parameters.cache_bytes / 2 / sizeof(Line), 1))),
        // Comes to the other half: 16 bytes of slots and 12 of headers for each piece, and 36 of content.
        second_cache_(lines_.size() - 1, lines_.size() * 36),
        batch_(tokenizer.bpe(), parameters) {}

  // `text` lies between two cuts. Returns the offset of its first invalid character, or kNowhere.
  size_t encode(Text text, bool starts_text, bool split_special, Buffer<Id>& out) {
    split_special_ = split_special;
    for (size_t done = 0; done < text.size();) {
      Text rest = text.substr(done);
      first_gets_prefix_ = starts_text && done == 0 && tokenizer_.prepends_at_start();
      size_t pieces = cut_block(rest);
      size_t size = pieces ? edges_[pieces] : tokenizer_.cuts().next(rest, kBlock);
      size_t invalid = pieces ? encode_block(pieces, out) : encode_huge_piece(rest.substr(0, size), out);
      if (invalid != kNowhere) return done + invalid;
      done += size;
    }
    return kNowhere;
  }

 private:
  // A block has to hold enough misses for their memory latency to overlap.
  static constexpr size_t kBlock = 8 << 10, kLongestCached = 512, kPrefetchAhead = 64;

  struct Gap {
    uint16_t piece, hits_before;
  };
  static_assert(kBlock * Line::kIds <= UINT16_MAX);

  // What is known of the piece in a gap.
  struct Miss {
    uint64_t hash;
    enum : uint8_t { kRepeat, kInSecondCache, kNew, kUncacheable } kind;
    size_t source;  // For a repeat the earlier miss, and otherwise the piece's number in the batch.
    std::span<const Id> ids;
  };

  Text piece_at(size_t i) const {
    return {padded_ + Cuts::kMargin + edges_[i], size_t(edges_[i + 1] - edges_[i])};
  }

  // Copies the next block to where wide loads are safe, and returns how many pieces end inside it.
  size_t cut_block(Text rest) {
    char* block = padded_ + Cuts::kMargin;
    // The character that straddles the block's end decides the last cut.
    std::memcpy(block, rest.data(), std::min(rest.size(), kBlock + 4));
    size_t pieces = tokenizer_.cuts().scan(block, std::min(rest.size(), kBlock), edges_ + 1);
    if (rest.size() <= kBlock) edges_[++pieces] = rest.size();
    return pieces;
  }

  size_t encode_block(size_t pieces, Buffer<Id>& out) {
    auto [hits, gaps] = copy_hits(pieces);
    look_up_misses(gaps);
    size_t invalid = encode_new_pieces();
    if (invalid != kNowhere) return invalid;

    size_t copied = 0;
    for (size_t i = 0; i < gaps; ++i) {
      out.append({hits_ + copied, hits_ + gaps_[i].hits_before});
      out.append(misses_[i].ids);
      copied = gaps_[i].hits_before;
    }
    out.append({hits_ + copied, hits_ + hits});
    insert_misses();
    return kNowhere;
  }

  // Fills `hits_` and `gaps_`, and returns their sizes. Inlined, it would run out of registers.
  [[gnu::noinline]] std::pair<size_t, size_t> copy_hits(size_t pieces) {
    const char* block = padded_ + Cuts::kMargin;
    Line* lines = lines_.data();
    const size_t last_line = lines_.size() - 1;
    auto prefetch_line = [&](size_t i) {
      prefetch(piece_lines_[i] = &lines[Line::hash(block + edges_[i], block + edges_[i + 1]) & last_line]);
    };
    Id* hit = hits_;
    Gap* gap = gaps_;
    auto copy_line = [&](size_t i) {
      if (piece_lines_[i]->holds(block + edges_[i], size_t(edges_[i + 1]) - edges_[i])) [[likely]] {
        hit += piece_lines_[i]->copy_ids(hit);
      } else {
        *gap++ = {uint16_t(i), uint16_t(hit - hits_)};
      }
    };

    size_t i = first_gets_prefix_;
    if (first_gets_prefix_) *gap++ = {0, 0};
    for (size_t early = i; early < std::min(pieces, i + kPrefetchAhead); ++early) prefetch_line(early);
    for (; i + kPrefetchAhead < pieces; ++i) prefetch_line(i + kPrefetchAhead), copy_line(i);
    for (; i < pieces; ++i) copy_line(i);
    return {hit - hits_, gap - gaps_};
  }

  void look_up_misses(size_t gaps) {
    misses_.clear();
    for (size_t i = 0; i < gaps; ++i) {
      Text piece = piece_at(gaps_[i].piece);
      uint64_t hash = PieceTable::hash(piece);
      second_cache_.prefetch_slot(hash);
      // A new word tends to come several times in a row. Entries left by other blocks fail the comparison.
      uint16_t& earlier = recent_misses_[hash % std::size(recent_misses_)];
      if (earlier >= first_gets_prefix_ && earlier < i && misses_[earlier].kind != Miss::kRepeat &&
          misses_[earlier].hash == hash && piece_at(gaps_[earlier].piece) == piece) {
        misses_.push_back({hash, Miss::kRepeat, earlier, {}});
      } else {
        misses_.push_back({hash, Miss::kNew, 0, {}}), earlier = i;
      }
    }
    for (const Miss& miss : misses_) second_cache_.prefetch_record(miss.hash);
    for (size_t i = first_gets_prefix_; i < gaps; ++i) {
      Miss& miss = misses_[i];
      if (miss.kind == Miss::kRepeat) continue;
      miss.ids = second_cache_.find(piece_at(gaps_[i].piece), miss.hash);
      if (!miss.ids.empty()) miss.kind = Miss::kInSecondCache;
    }
  }

  // Gives every miss its ids. Returns the offset of the block's first invalid character, or kNowhere.
  size_t encode_new_pieces() {
    batch_.clear();
    size_t batched = 0;
    for (size_t i = 0; i < misses_.size(); ++i) {
      Miss& miss = misses_[i];
      if (miss.kind != Miss::kNew) continue;
      Text piece = piece_at(gaps_[i].piece);
      if (size_t invalid = first_invalid(piece); invalid != kNowhere) {
        batch_.finish();
        return edges_[gaps_[i].piece] + invalid;
      }
      bool gets_prefix = first_gets_prefix_ && i == 0;
      bool depends_on_request = tokenizer_.add(piece, gets_prefix, split_special_, batch_);
      if (gets_prefix || depends_on_request || piece.size() > kLongestCached) miss.kind = Miss::kUncacheable;
      miss.source = batched++;
    }
    batch_.finish();
    for (Miss& miss : misses_)
      if (miss.kind != Miss::kInSecondCache)
        miss.ids = miss.kind == Miss::kRepeat ? misses_[miss.source].ids : batch_.ids_of_piece(miss.source);
    return kNowhere;
  }

  void insert_misses() {
    bool is_full = false;
    for (size_t i = 0; i < misses_.size(); ++i) {
      const Miss& miss = misses_[i];
      if (miss.kind == Miss::kRepeat || miss.kind == Miss::kUncacheable) continue;
      Text piece = piece_at(gaps_[i].piece);
      piece_lines_[gaps_[i].piece]->store_if_fits(piece, miss.ids);
      if (miss.kind == Miss::kNew) is_full |= !second_cache_.insert(piece, miss.hash, miss.ids);
    }
    if (is_full) second_cache_.clear();
  }

  size_t encode_huge_piece(Text piece, Buffer<Id>& out) {
    if (size_t invalid = first_invalid(piece); invalid != kNowhere) return invalid;
    // A batch grows with its input, so this piece gets one that is not kept.
    WordBatch batch(tokenizer_.bpe(), parameters_);
    tokenizer_.add(piece, first_gets_prefix_, split_special_, batch);
    batch.finish();
    out.append(batch.ids_of_piece(0));
    return kNowhere;
  }

  const PieceTokenizer& tokenizer_;
  Parameters parameters_;
  Table<Line> lines_;
  PieceTable second_cache_;  // Also has the pieces that were evicted or do not fit a line. Emptied when full.
  WordBatch batch_;

  bool split_special_ = false;
  bool first_gets_prefix_ =
      false;  // The block's first piece may get a "▁" that the same text elsewhere does not.
  char padded_[kBlock + 2 * Cuts::kMargin] = {};
  uint16_t edges_[kBlock + Cuts::kMargin] = {};  // Piece i runs from edges_[i] to edges_[i + 1].
  Line* piece_lines_[kBlock];                    // Each piece's cache line.
  Id hits_[kBlock * Line::kIds + 1];             // The ids of the pieces that were in their lines.
  Gap gaps_[kBlock];                             // Where the ids of the misses go.
  std::vector<Miss> misses_;                     // One for each gap.
  uint16_t recent_misses_[1024] = {};
};

}  // namespace tokend
