// The hot path: for a block of pieces, copy the ids of those that are cached, and work out the rest.
//
// A hit compares every byte, so a collision costs time but never changes an id. An Encoder serves one thread
// at a time.
#pragma once

#include "line_cache.h"
#include "word_batch.h"

namespace tokend {

// Text that a front end has cut into pieces, and copied to where wide loads are safe.
struct Block {
  // It has to hold enough misses for their memory latency to overlap.
  static constexpr size_t kSize = 8 << 10, kMargin = kPadding;

  char* text() { return padded + kMargin; }
  Text piece(size_t i) const { return {padded + kMargin + edges[i], size_t(edges[i + 1] - edges[i])}; }

  char padded[kSize + 2 * kMargin] = {};
  uint16_t edges[kSize + kMargin] = {};  // Piece i runs from edges[i] to edges[i + 1].
};

// What a front end says of a piece that missed the caches.
enum class Outcome { kCacheable, kUncacheable, kInvalid };

class Encoder {
 public:
  Encoder(const Bpe& bpe, const Parameters& parameters)
      : bpe_(bpe),
        parameters_(parameters),
        lines_(std::bit_floor(std::max<size_t>(parameters.cache_bytes / 2 / sizeof(Line), 1))),
        // Comes to the other half: 16 bytes of buckets and 12 of headers for each piece, and 36 of content.
        second_cache_(lines_.size() - 1, lines_.size() * 36),
        batch_(bpe, parameters) {}

  Block& block() { return block_; }

  // Appends the ids of the block's first pieces, or returns false if one is invalid. For each miss,
  // `add(piece, is_unique, batch)` fills the batch. A unique first piece bypasses the caches.
  bool encode_block(size_t pieces, bool first_is_unique, Buffer<Id>& out, auto add) {
    first_is_unique_ = first_is_unique;
    auto [hits, gaps] = copy_hits(pieces);
    list_misses(gaps);
    look_up_misses();
    if (!encode_new_pieces(add)) return false;

    size_t count = hits;
    for (size_t i = 0; i < gaps; ++i) count += misses_[gaps_[i].miss].ids.size();
    Id* end = out.room(count);
    size_t copied = 0;
    for (size_t i = 0; i < gaps; copied = gaps_[i++].hits_before) {
      size_t run = gaps_[i].hits_before - copied;
      std::span<const Id> ids = misses_[gaps_[i].miss].ids;
      copy_padded<128>(end, hits_ + copied, run * sizeof(Id)), end += run;
      copy_padded<32>(end, ids.data(), ids.size_bytes()), end += ids.size();
    }
    out.end_at(std::copy(hits_ + copied, hits_ + hits, end));
    insert_misses();
    return true;
  }

  // For a piece that fits no block. A batch grows with its input, so `add(batch)` gets one that is not kept.
  void encode_alone(Buffer<Id>& out, auto add) {
    WordBatch batch(bpe_, parameters_);
    add(batch);
    batch.finish();
    out.append(batch.ids());
  }

 private:
  static constexpr size_t kBlock = Block::kSize, kLongestCached = 512, kPrefetchAhead = 64;

  struct Gap {
    uint16_t piece, hits_before, miss;
  };
  static_assert(kBlock * Line::kIds <= UINT16_MAX);

  // A piece that was not in its line, however many gaps it left.
  struct Miss {
    uint64_t hash;
    std::span<const Id> ids;
    uint16_t piece;
    bool is_cacheable;
  };

  // Fills `hits_` and `gaps_`, and returns their sizes. Inlined, it would run out of registers.
  [[gnu::noinline]] std::pair<size_t, size_t> copy_hits(size_t pieces) {
#if defined(__x86_64__)
    if (parameters_.simd != Simd::kPortable) return copy_hits_avx2(pieces);
#endif
    return copy_hits_with<&Line::hash, &Line::holds, &Line::copy_ids>(pieces);
  }

#if defined(__x86_64__)
  [[TOKEND_AVX2, gnu::flatten]] std::pair<size_t, size_t> copy_hits_avx2(size_t pieces) {
    return copy_hits_with<&Line::hash_avx2, &Line::holds_avx2, &Line::copy_ids_avx2>(pieces);
  }
#endif

  template <auto hash, auto holds, auto copy_ids>
  [[gnu::always_inline]] std::pair<size_t, size_t> copy_hits_with(size_t pieces) {
    const char* block = block_.text();
    const uint16_t* edges = block_.edges;
    char* lines = reinterpret_cast<char*>(lines_.data());
    const size_t offset_mask = (lines_.size() - 1) * sizeof(Line), first = first_is_unique_;
    size_t start = edges[first], ahead = start;
    auto prefetch_line = [&](size_t i) {
      size_t from = std::exchange(ahead, edges[i + 1]);
      prefetch(piece_lines_[i] =
                   reinterpret_cast<Line*>(lines + (hash(block + from, block + ahead) & offset_mask)));
    };
    Id* hit = hits_;
    Gap* gap = gaps_;
    auto copy_line = [&](size_t i) {
      size_t from = std::exchange(start, edges[i + 1]);
      if ((piece_lines_[i]->*holds)(block + from, start - from)) [[likely]] {
        hit += (piece_lines_[i]->*copy_ids)(hit);
      } else {
        *gap++ = {uint16_t(i), uint16_t(hit - hits_), 0};
      }
    };

    if (first) *gap++ = {0, 0, 0};
    size_t i = first;
    for (size_t early = i; early < std::min(pieces, i + kPrefetchAhead); ++early) prefetch_line(early);
#pragma GCC unroll 2
    for (; i + kPrefetchAhead < pieces; ++i) prefetch_line(i + kPrefetchAhead), copy_line(i);
    for (; i < pieces; ++i) copy_line(i);
    return {hit - hits_, gap - gaps_};
  }

  // A new word tends to come several times in a row. Whether it does is unpredictable, so nothing branches
  // on that.
  void list_misses(size_t gaps) {
    misses_.shorten(0);
    Miss* misses = misses_.room(gaps);
    const size_t first = first_is_unique_;
    if (first) misses[0] = {0, {}, 0, false};
    size_t count = first;
    for (size_t i = first; i < gaps; ++i) {
      Text piece = block_.piece(gaps_[i].piece);
      uint64_t hash = PieceTable::hash(piece);
      second_cache_.prefetch_bucket(hash);
      misses[count] = {hash, {}, gaps_[i].piece, piece.size() <= kLongestCached};
      // Entries left by other blocks fail the comparisons.
      uint16_t& recent = recent_misses_[hash % std::size(recent_misses_)];
      size_t miss = first + lower(recent - first, count - first);
      miss += (count - miss) & -size_t(misses[miss].hash != hash);
      Text same = block_.piece(misses[miss].piece);
      if (same.size() != piece.size() || !PieceTable::starts_with(same.data(), piece)) [[unlikely]]
        miss = count;
      recent = gaps_[i].miss = miss;
      count += miss == count;
    }
    misses_.end_at(misses + count);
  }

  // Lists in `new_misses_` those that the second cache lacks too.
  void look_up_misses() {
    for (const Miss& miss : misses_.from(0)) second_cache_.prefetch_record(miss.hash);
    new_misses_.shorten(0);
    Miss** lacking = new_misses_.room(misses_.size());
    for (size_t i = 0; i < misses_.size(); ++i) {
      Miss& miss = misses_[i];
      if (miss.is_cacheable) miss.ids = second_cache_.find(block_.piece(miss.piece), miss.hash);
      *lacking = &miss, lacking += miss.ids.empty();
    }
    new_misses_.end_at(lacking);
  }

  // Gives the new misses their ids.
  bool encode_new_pieces(auto add) {
    batch_.clear();
    for (Miss* miss : new_misses_.from(0)) {
      Outcome outcome = add(block_.piece(miss->piece), first_is_unique_ && miss->piece == 0, batch_);
      if (outcome == Outcome::kInvalid) return batch_.finish(), false;
      miss->is_cacheable &= outcome == Outcome::kCacheable;
    }
    batch_.finish();
    for (size_t i = 0; i < new_misses_.size(); ++i) new_misses_[i]->ids = batch_.ids_of_piece(i);
    return true;
  }

  void insert_misses() {
    for (const Miss& miss : misses_.from(0))
      if (miss.is_cacheable) piece_lines_[miss.piece]->store_if_fits(block_.piece(miss.piece), miss.ids);
    bool is_full = false;
    for (const Miss* miss : new_misses_.from(0))
      if (miss->is_cacheable && !miss->ids.empty())
        is_full |= !second_cache_.insert(block_.piece(miss->piece), miss->hash, miss->ids);
    if (is_full) second_cache_.clear();
  }

  const Bpe& bpe_;
  Parameters parameters_;
  Table<Line> lines_;
  PieceTable second_cache_;  // Also has the pieces that were evicted or do not fit a line. Emptied when full.
  WordBatch batch_;

  Block block_;
  bool first_is_unique_ = false;
  Line* piece_lines_[kBlock];                // Each piece's cache line.
  Id hits_[kBlock * Line::kIds + kPadding];  // The ids of the pieces that were in their lines.
  Gap gaps_[kBlock];                         // Where the ids of the misses go.
  Buffer<Miss> misses_;
  Buffer<Miss*> new_misses_;
  uint16_t recent_misses_[2048] = {};
};

}  // namespace tokend
