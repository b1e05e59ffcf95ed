// A hash table of fixed size from text to ids.
#pragma once

#include "config.h"
#include "utf8.h"

namespace tokend {

class PieceTable {
 public:
  PieceTable() = default;
  // Room for `pieces` entries whose text and ids come to `bytes`.
  PieceTable(size_t pieces, size_t bytes)
      : slots_(std::bit_ceil(2 * pieces + 1)), records_(8 + 3 * pieces + bytes / sizeof(Id)) {}

  static uint64_t hash(Text text) {
    const char* at = text.data();
    size_t size = text.size();
    uint64_t state = size, last = 0;
    if (size >= 8) {
      for (size_t i = 0; i + 8 < size; i += 8) state = mix(state ^ load<uint64_t>(at + i));
      last = load<uint64_t>(at + size - 8);
    } else if (size >= 4) {
      last = uint64_t(load<uint32_t>(at)) << 32 | load<uint32_t>(at + size - 4);
    } else if (size) {
      last = uint8_t(at[0]) << 16 | uint8_t(at[size / 2]) << 8 | uint8_t(at[size - 1]);
    }
    return mix(mix(state) ^ last);
  }

  // A lookup waits for memory twice. Calling each of these on a whole batch first overlaps the waits.
  void prefetch_slot(uint64_t hash) const { prefetch(&slots_[index(hash, 0)]); }
  void prefetch_record(uint64_t hash) const {
    Slot first = slots_[index(hash, 0)], second = slots_[index(hash, 1)];
    uint32_t tag = hash >> 32;
    const uint32_t* record = &records_[(first.record & -(first.tag == tag)) |
                                       (second.record & -(second.tag == tag && first.tag != tag))];
    prefetch(record), tokend::prefetch(record + 5);
  }

  // Empty if the text is absent.
  std::span<const Id> find(Text text) const { return find(text, hash(text)); }
  std::span<const Id> find(Text text, uint64_t hash) const {
    for (size_t probe = 0; probe < kMaxProbes; ++probe) {
      Slot slot = slots_[index(hash, probe)];
      if (!slot.record) break;
      if (slot.tag != hash >> 32) continue;
      const uint32_t* record = &records_[slot.record];
      uint32_t size = record[0], count = record[1];
      if (Text(reinterpret_cast<const char*>(record + 2 + count), size) == text) return {record + 2, count};
    }
    return {};
  }

  // False if there is no room. The text must be absent.
  bool insert(Text text, uint64_t hash, std::span<const Id> ids) {
    size_t words = 2 + ids.size() + (text.size() + 3) / 4;
    if (2 * count_ >= slots_.size() || words > records_.size() - used_) return false;
    for (size_t probe = 0; probe < kMaxProbes; ++probe) {
      Slot& slot = slots_[index(hash, probe)];
      if (slot.record) continue;
      slot = {uint32_t(hash >> 32), uint32_t(used_)};
      uint32_t* record = &records_[used_];
      record[0] = text.size(), record[1] = ids.size();
      std::copy(text.begin(), text.end(),
                reinterpret_cast<char*>(std::copy(ids.begin(), ids.end(), record + 2)));
      used_ += words, ++count_;
      return true;
    }
    return false;
  }

  void clear() { slots_.clear(), used_ = 1, count_ = 0; }

 private:
  // Chance never gets this far, and text crafted to collide gets no further.
  static constexpr size_t kMaxProbes = 256;

  struct Slot {
    uint32_t tag, record;
  };

  static uint64_t mix(uint64_t value) {
    __uint128_t product = __uint128_t(value ^ 0x243F6A8885A308D3) * 0x9E3779B97F4A7C15;
    return uint64_t(product) ^ uint64_t(product >> 64);
  }
  size_t index(uint64_t hash, size_t probe) const { return (hash + probe) & (slots_.size() - 1); }

  Table<Slot> slots_;
  Table<uint32_t> records_;  // Each is the text's size, the number of ids, the ids and the text.
  size_t used_ = 1, count_ = 0;
};

}  // namespace tokend
