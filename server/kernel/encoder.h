// The hot path: cut text into pieces, and copy each piece's ids from a cache.
//
// Only valid text enters a cache, and a hit compares every byte. So a hit needs no UTF-8 check, and a
// collision costs time but never changes an id. An Encoder serves one thread at a time.
#pragma once

#include "pipeline.h"

namespace tokend {

class Encoder {
 public:
  Encoder(const Pipeline& pipeline, const Tuning& tuning)
      : pipeline_(pipeline),
        tuning_(tuning),
        lines_(std::bit_floor(std::max<size_t>(tuning.cache_bytes / 2 / sizeof(Line), 1))),
        // Comes to the other half: 16 bytes of slots and 12 of headers for each piece, and 36 of content.
        backing_(lines_.size() - 1, lines_.size() * 36),
        scratch_(tuning) {}

  // `text` lies between two cuts. Returns the offset of its first invalid character, or kNowhere.
  size_t encode(Text text, bool starts_text, bool split_special, Buffer<Id>& out) {
    split_special_ = split_special;
    for (size_t done = 0; done < text.size();) {
      Text rest = text.substr(done);
      size_t count = cut_block(rest), invalid;
      bool is_apart = starts_text && done == 0 && pipeline_.treats_start_apart();
      if (count == 0) {
        Text piece = rest.substr(0, pipeline_.cuts().next(rest, kBlock));
        invalid = first_invalid(piece);
        if (invalid != kNowhere) return done + invalid;
        // Scratch space grows with the piece, so this one gets its own.
        Pipeline::Scratch scratch(tuning_);
        pipeline_.encode(piece, is_apart, split_special, scratch, out);
        done += piece.size();
        continue;
      }
      if (is_apart) {
        invalid = first_invalid(piece_at(0));
        if (invalid != kNowhere) return invalid;
        pipeline_.encode(piece_at(0), true, split_special, scratch_, out);
      }
      invalid = encode_pieces(is_apart, count, out);
      if (invalid != kNowhere) return done + invalid;
      done += edges_[count];
    }
    return kNowhere;
  }

 private:
  static constexpr size_t kBlock = 2048, kKeyBytes = 32, kLineIds = 7, kLongestCached = 512;

  // A piece and its ids in one cache line.
  struct alignas(64) Line {
    char key[kKeyBytes];
    Id ids[kLineIds];
    uint16_t size, count;
  };

  using Lanes [[gnu::vector_size(16)]] = uint64_t;

  // Loading from `kRamp + kKeyBytes - n` gives a mask for the first n bytes.
  static constexpr auto kRamp = [] {
    std::array<uint8_t, 2 * kKeyBytes> ramp{};
    for (size_t i = 0; i < kKeyBytes; ++i) ramp[i] = 0xFF;
    return ramp;
  }();

  const char* block() const { return padded_ + Cuts::kMargin; }
  Text piece_at(size_t i) const { return {block() + edges_[i], size_t(edges_[i + 1] - edges_[i])}; }

  // Copies the next block to where wide loads are safe, and returns how many pieces end inside it.
  size_t cut_block(Text rest) {
    // The character that straddles the block's end decides the last cut.
    std::memcpy(padded_ + Cuts::kMargin, rest.data(), std::min(rest.size(), kBlock + 4));
    size_t count = pipeline_.cuts().scan(block(), std::min(rest.size(), kBlock), edges_ + 1);
    if (rest.size() <= kBlock) edges_[++count] = rest.size();
    return count;
  }

  // Hashes the size and the first and last eight bytes, with no branch on the size.
  static uint32_t quick_hash(const char* piece, size_t size) {
    size_t near = std::min<size_t>(size, 8);
    uint64_t head = load<uint64_t>(piece) & load<uint64_t>(&kRamp[kKeyBytes - near]);
    uint64_t tail = load<uint64_t>(piece + size - 8) & ~load<uint64_t>(&kRamp[kKeyBytes - 8 + near]);
    uint64_t mixed = (head + size) * 0x9E3779B97F4A7C15 + tail;
    return (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> 40;
  }

  static bool holds(const Line& line, const char* piece, size_t size) {
    if (line.size != size) return false;
    const uint8_t* mask = &kRamp[kKeyBytes - size];
    Lanes differs = ((load<Lanes>(piece) ^ load<Lanes>(line.key)) & load<Lanes>(mask)) |
                    ((load<Lanes>(piece + 16) ^ load<Lanes>(line.key + 16)) & load<Lanes>(mask + 16));
    return !(differs[0] | differs[1]);
  }

  size_t encode_pieces(size_t first, size_t count, Buffer<Id>& out) {
    // Every line is asked for before the first is needed, so that the waits for memory overlap.
    Line* lines = lines_.data();
    const size_t last_line = lines_.size() - 1;
    for (size_t i = first; i < count; ++i) {
      Text piece = piece_at(i);
      __builtin_prefetch(homes_[i] = &lines[quick_hash(piece.data(), piece.size()) & last_line]);
    }
    for (size_t i = first; i < count; ++i) {
      Id* end = out.room((count - i) * kLineIds + 1);
      for (; i < count; ++i) {
        Text piece = piece_at(i);
        const Line& line = *homes_[i];
        if (!holds(line, piece.data(), piece.size())) [[unlikely]] break;
        std::memcpy(end, reinterpret_cast<const char*>(&line) + kKeyBytes, sizeof(Line) - kKeyBytes);
        end += line.count;
      }
      out.end_at(end);
      if (i == count) break;
      size_t invalid = encode_missed(piece_at(i), *homes_[i], out);
      if (invalid != kNowhere) return edges_[i] + invalid;
    }
    return kNowhere;
  }

  [[gnu::noinline]] size_t encode_missed(Text piece, Line& line, Buffer<Id>& out) {
    size_t start = out.size();
    uint64_t hash = PieceTable::hash(piece);
    if (auto known = backing_.find(piece, hash); !known.empty()) {
      out.append(known);
    } else {
      if (size_t invalid = first_invalid(piece); invalid != kNowhere) return invalid;
      bool depends_on_request = pipeline_.encode(piece, false, split_special_, scratch_, out);
      if (depends_on_request || piece.size() > kLongestCached) return kNowhere;
      if (!backing_.insert(piece, hash, out.from(start))) backing_.clear();
    }
    if (auto ids = out.from(start); piece.size() <= kKeyBytes && ids.size() <= kLineIds) {
      std::memcpy(line.key, piece.data(), kKeyBytes);
      std::copy(ids.begin(), ids.end(), line.ids);
      line.size = piece.size(), line.count = ids.size();
    }
    return kNowhere;
  }

  const Pipeline& pipeline_;
  Tuning tuning_;
  Table<Line> lines_;   // Direct-mapped: the newest piece wins its line.
  PieceTable backing_;  // Also has the pieces that lost their line or do not fit one. Emptied when full.
  Pipeline::Scratch scratch_;
  bool split_special_ = false;

  char padded_[kBlock + 2 * Cuts::kMargin] = {};
  uint16_t edges_[kBlock + Cuts::kMargin] = {};  // Piece i of the block runs from edges_[i] to edges_[i + 1].
  Line* homes_[kBlock];
};

}  // namespace tokend
