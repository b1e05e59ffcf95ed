// A hash table of fixed size from text to ids. Every text and list of ids that it is given must be padded.
#pragma once

#include "config.h"
#include "utf8.h"

namespace tokend {

class PieceTable {
 public:
  PieceTable() = default;
  // Room for `pieces` entries whose text and ids come to `bytes`.
  PieceTable(size_t pieces, size_t bytes)
      : buckets_(std::bit_ceil(2 * pieces / kSlots + 1)),
        records_(kPadding + 3 * pieces + bytes / sizeof(Id)) {}

  static uint64_t hash(Text text) {
    uint64_t state = text.size() << 56;
    for (; text.size() > 16; text.remove_prefix(16))
      state = mix(state, load<uint64_t>(&text[0]), load<uint64_t>(&text[8]));
    auto [low, high] = first_bytes(text.data(), text.size());
    return mix(state, low, high);
  }

  // A lookup waits for memory twice. Calling each of these on a whole batch first overlaps the waits.
  void prefetch_bucket(uint64_t hash) const { prefetch(&buckets_[index(hash, 0)]); }
  void prefetch_record(uint64_t hash) const {
    const Bucket& bucket = buckets_[index(hash, 0)];
    uint32_t slots = bucket.slots_with(tag_of(hash));
    uint32_t start = bucket.records[std::countr_zero(slots | 1 << kSlots) % kSlots] & -(slots != 0);
    prefetch(&records_[start]), prefetch(&records_[start + 5]);
  }

  // Empty if the text is absent.
  std::span<const Id> find(Text text) const { return find(text, hash(text)); }
  std::span<const Id> find(Text text, uint64_t hash) const {
    for (size_t probe = 0; probe < kMaxProbes; ++probe) {
      const Bucket& bucket = buckets_[index(hash, probe)];
      for (uint32_t slots = bucket.slots_with(tag_of(hash)); slots; slots &= slots - 1) {
        const uint32_t* record = &records_[bucket.records[std::countr_zero(slots)]];
        uint32_t size = record[0], count = record[1];
        if (size == text.size() && starts_with(reinterpret_cast<const char*>(record + 2 + count), text))
          return {record + 2, count};
      }
      if (!bucket.tags[kSlots - 1]) break;
    }
    return {};
  }

  // False if there is no room. The text must be absent.
  bool insert(Text text, uint64_t hash, std::span<const Id> ids) {
    size_t words = 2 + ids.size() + (text.size() + 3) / 4;
    if (2 * count_ >= kSlots * buckets_.size() || used_ + words + kPadding / 2 > records_.size())
      return false;
    for (size_t probe = 0; probe < kMaxProbes; ++probe) {
      Bucket& bucket = buckets_[index(hash, probe)];
      uint32_t free = bucket.slots_with(0);
      if (!free) continue;
      bucket.tags[std::countr_zero(free)] = tag_of(hash), bucket.records[std::countr_zero(free)] = used_;
      uint32_t* record = &records_[used_];
      record[0] = text.size(), record[1] = ids.size();
      copy_padded<32>(record + 2, ids.data(), ids.size_bytes());
      copy_padded<32>(record + 2 + ids.size(), text.data(), text.size());
      used_ += words, ++count_;
      return true;
    }
    return false;
  }

  bool insert(Text text, Id id) {
    const Id ids[1 + kPadding / sizeof(Id)] = {id};
    return insert(text, hash(text), {ids, 1});
  }

  // Whether the bytes at `at` are those of `text`.
  static bool starts_with(const char* at, Text text) {
    for (; text.size() > 16; text.remove_prefix(16), at += 16)
      if (std::memcmp(at, text.data(), 16)) return false;
    auto [low, high] = first_bytes(at, text.size());
    auto [text_low, text_high] = first_bytes(text.data(), text.size());
    return !((low ^ text_low) | (high ^ text_high));
  }

  void clear() { buckets_.clear(), used_ = 0, count_ = 0; }

 private:
  // Chance never gets this far, and text crafted to collide gets no further.
  static constexpr size_t kMaxProbes = 32, kSlots = 8;

  // One cache line, searched all at once, since a branch for each slot would be mispredicted.
  struct Bucket {
    uint32_t slots_with(uint32_t tag) const {
#if defined(__SSE2__)
      auto four = [&](size_t at) { return _mm_cmpeq_epi32(load<__m128i>(tags + at), _mm_set1_epi32(tag)); };
      return _mm_movemask_ps(__m128(four(0))) | _mm_movemask_ps(__m128(four(4))) << 4;
#else
      uint32_t slots = 0;
      for (size_t i = 0; i < kSlots; ++i) slots |= (tags[i] == tag) << i;
      return slots;
#endif
    }

    uint32_t tags[kSlots], records[kSlots];  // A free slot's tag is 0.
  };

  static uint32_t tag_of(uint64_t hash) { return hash >> 32 | 1; }

  // Up to 16 bytes and then zeros, with no branch on their number.
  static std::pair<uint64_t, uint64_t> first_bytes(const char* at, size_t size) {
    static constexpr uint64_t kOnesThenZeros[] = {~0ull, ~0ull, 0, 0};
    const char* mask = reinterpret_cast<const char*>(kOnesThenZeros) + 16 - size;
    return {load<uint64_t>(at) & load<uint64_t>(mask), load<uint64_t>(at + 8) & load<uint64_t>(mask + 8)};
  }

  // No UTF-8 has the byte 0xF9 or 0xFB, so no text cancels a constant and zeroes the product.
  static uint64_t mix(uint64_t state, uint64_t low, uint64_t high) {
    __uint128_t product = __uint128_t(state ^ low ^ 0x9E37F9B97F4A7C15) * (high ^ 0xA43F6A88FBA308D3);
    return uint64_t(product) ^ uint64_t(product >> 64);
  }
  size_t index(uint64_t hash, size_t probe) const { return (hash + probe) & (buckets_.size() - 1); }

  Table<Bucket> buckets_;
  Table<uint32_t> records_;  // Each is the text's size, the number of ids, the ids and the text.
  size_t used_ = 0, count_ = 0;
};

}  // namespace tokend
