// Ids to text, as the ByteLevel decoder or the chain Replace, ByteFallback, Fuse, Strip gives it.
#pragma once

#include "alphabet.h"

namespace tokend {

class Decoder {
 public:
  Decoder(const Config& config, const Vocabulary& vocabulary, const TokenStrings& token_strings)
      : entries_(token_strings.size() + 1), strip_spaces_(config.strip_spaces), byte_level_(config.pattern) {
    std::vector<bool> special(token_strings.size()), literal(token_strings.size());
    // An added token is not spelled in the byte-level alphabet, unless the model has it too.
    for (const AddedToken& token : config.added_tokens)
      special[token.id] = token.special, literal[token.id] = vocabulary.find(token.text) != token.id;
    std::string text;
    for (Id id = 0; id < entries_.size(); ++id) {
      Entry& entry = entries_[id];
      if (!token_strings.has(id)) {
        entry.tag = kUnknown;
        continue;
      }
      text.clear();
      if (!byte_level_)
        append_replaced(text, token_strings[id], kMetaspace, " ");
      else if (literal[id] || !append_spelled_bytes(text, token_strings[id]))
        text = token_strings[id];
      std::optional<uint8_t> byte = config.decode_bytes ? byte_named_by(text) : std::nullopt;
      if (!byte && !special[id] && text.size() <= sizeof entry.text) {
        entry.tag = text.copy(entry.text, text.size());
        continue;
      }
      if (byte) text.assign(1, char(*byte));
      OutOfLine place{uint32_t(out_of_line_text_.size()), uint32_t(text.size())};
      std::memcpy(entry.text, &place, sizeof place);
      entry.tag = kOutOfLine | (byte ? kByte : 0) | (special[id] ? kSpecial : 0);
      out_of_line_text_ += text;
    }
  }

  // `packed` is little-endian uint32. Returns the position of the first unknown id, or kNowhere.
  size_t decode(Text packed, bool skip_special, Buffer<char>& out) const {
    const size_t count = packed.size() / sizeof(Id), start = out.size(), beyond = entries_.size() - 1;
    const Entry* entries = entries_.data();
    auto entry_at = [&](size_t i) -> const Entry& {
      return entries[std::min<size_t>(load<Id>(packed.data() + i * sizeof(Id)), beyond)];
    };
    size_t byte_run = kNowhere;  // Where the unchecked text of byte tokens starts.
    for (size_t i = 0; i < count;) {
      const Entry& entry = entry_at(i);
      if (entry.tag == kUnknown) return i;
      if (skip_special && entry.tag & kSpecial) {
        ++i;
        continue;
      }
      if (!(entry.tag & kByte)) close_byte_run(byte_run, out);
      if (entry.tag & kOutOfLine) {
        if (entry.tag & kByte) byte_run = std::min(byte_run, out.size());
        auto place = load<OutOfLine>(entry.text);
        out.append({out_of_line_text_.data() + place.start, place.size}), ++i;
        continue;
      }
      size_t stop = std::min(count, i + kStride);
      char* end = out.room((stop - i) * sizeof(Entry));
      for (; i < stop; ++i) {
        const Entry& plain = entry_at(i);
        size_t size = plain.tag;
        if (size >= kOutOfLine) break;
        std::memcpy(end, &plain, sizeof plain);
        end += size;
      }
      out.end_at(end);
    }
    close_byte_run(byte_run, out);
    if (byte_level_) replace_invalid(start, out);
    strip(start, out);
    return kNowhere;
  }

 private:
  static constexpr size_t kStride = 1024;
  static constexpr Text kReplacement = "\xEF\xBF\xBD";
  // A tag below kOutOfLine is the size of text that lies in the entry itself.
  static constexpr uint8_t kOutOfLine = 16, kByte = 32, kSpecial = 64, kUnknown = 128;

  struct Entry {
    char text[15];
    uint8_t tag;
  };
  struct OutOfLine {
    uint32_t start, size;
  };

  static std::optional<uint8_t> byte_named_by(Text token) {
    if (token.size() != 6 || !token.starts_with("<0x") || token[5] != '>') return std::nullopt;
    uint8_t byte = 0;
    // The library's number parser takes a plus sign.
    auto [end, error] = std::from_chars(&token[3 + (token[3] == '+')], &token[5], byte, 16);
    return error == std::errc() && end == &token[5] ? std::optional(byte) : std::nullopt;
  }

  // One flaw turns every byte of a run into U+FFFD.
  static void close_byte_run(size_t& run, Buffer<char>& out) {
    size_t start = std::exchange(run, kNowhere);
    if (start == kNowhere) return;
    size_t size = out.size() - start;
    if (first_invalid({out.data() + start, size}) == kNowhere) return;
    out.shorten(start);
    while (size--) out.append(kReplacement);
  }

  // Here each broken character becomes one U+FFFD.
  static void replace_invalid(size_t start, Buffer<char>& out) {
    size_t valid = first_invalid({out.data() + start, out.size() - start});
    if (valid == kNowhere) return;
    const std::string copy(out.data() + start + valid, out.data() + out.size());
    out.shorten(start + valid);
    for (Text rest = copy; !rest.empty();) {
      rest.remove_prefix(std::max<size_t>(well_formed_bytes(rest), 1));
      valid = std::min(first_invalid(rest), rest.size());
      out.append(kReplacement), out.append(rest.substr(0, valid));
      rest.remove_prefix(valid);
    }
  }

  void strip(size_t start, Buffer<char>& out) const {
    char* text = out.data() + start;
    size_t size = out.size() - start, spaces = 0;
    while (spaces < std::min(strip_spaces_, size) && text[spaces] == ' ') ++spaces;
    if (spaces) out.end_at(std::copy(text + spaces, text + size, text));
  }

  Table<Entry> entries_;  // By id. The last stands for every id beyond the vocabulary.
  std::string out_of_line_text_;
  size_t strip_spaces_;
  bool byte_level_;
};

}  // namespace tokend
