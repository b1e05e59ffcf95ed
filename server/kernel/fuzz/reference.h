// The plainest tokenizer that follows a Config: strings throughout, and no cuts, caches or windows.
#pragma once

#include <algorithm>
#include <cstdio>
#include <map>

#include "byte_level_reference.h"

namespace tokend {

struct Reference {
  Config config;
  std::vector<std::string> tokens;  // The model's, by id.
  std::vector<std::pair<std::string, std::string>> merges;
  std::vector<reference::Regex> splits;
  std::vector<std::string> token_bytes;  // Of a byte-level model, by id.

  static std::string byte_token(uint8_t byte) {
    char name[8];
    std::snprintf(name, sizeof name, "<0x%02X>", byte);
    return name;
  }

  // Goes by the table of well-formed sequences in the Unicode standard, as the kernel does not.
  static size_t invalid_at(Text text) {
    for (size_t at = 0; at < text.size();) {
      uint8_t lead = text[at];
      size_t rest = lead < 0x80 ? 0 : lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
      if ((lead >= 0x80 && lead < 0xC2) || lead > 0xF4 || at + rest >= text.size()) return at;
      uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
      uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
      for (size_t i = 1; i <= rest; ++i, low = 0x80, high = 0xBF)
        if (uint8_t(text[at + i]) < low || uint8_t(text[at + i]) > high) return at;
      at += 1 + rest;
    }
    return kNowhere;
  }

  static std::string replaced(std::string text, Text from, Text to) {
    for (size_t at = 0; (at = text.find(from, at)) != kNowhere;) text.replace(at, from.size(), to);
    return text;
  }

  Id id_of(Text token) const { return std::find(tokens.begin(), tokens.end(), token) - tokens.begin(); }

  std::vector<Id> encode(const std::string& text, bool split_special) const {
    std::vector<Id> ids = config.prefix_ids;
    split(text, false, split_special, ids, [&](std::string segment, bool first) {
      if (config.nfc) segment = reference::nfc(segment);
      if (config.prepend == Prepend::kNormalizer) segment.insert(0, kMetaspace);
      if (config.normalizer_replaces) segment = replaced(segment, " ", kMetaspace);
      split(segment, true, split_special, ids, [&](std::string rest, bool also_first) {
        if (config.pattern) return encode_bytes(rest, ids);
        rest = replaced(rest, " ", kMetaspace);
        bool prepends = config.prepend == Prepend::kEverySegment ||
                        (config.prepend == Prepend::kFirstSegment && first && also_first);
        if (prepends && !rest.starts_with(kMetaspace)) rest.insert(0, kMetaspace);
        for (size_t end; !rest.empty(); rest.erase(0, end)) {
          end = config.split_at_spaces ? rest.find(kMetaspace, 1) : kNowhere;
          merge(rest.substr(0, end), ids);
        }
      });
    });
    ids.insert(ids.end(), config.suffix_ids.begin(), config.suffix_ids.end());
    return ids;
  }

  // Nothing if an id is unknown.
  std::optional<std::string> decode(std::span<const Id> ids, bool skip_special) const {
    std::string text, bytes;
    auto flush = [&] {
      if (invalid_at(bytes) == kNowhere)
        text += bytes;
      else
        for (size_t i = 0; i < bytes.size(); ++i) text += "\uFFFD";
      bytes.clear();
    };
    for (Id id : ids) {
      const AddedToken* added = nullptr;
      for (const AddedToken& token : config.added_tokens)
        if (token.id == id) added = &token;
      if (!added && id >= tokens.size()) return std::nullopt;
      if (added && added->special && skip_special) continue;
      const std::string& token = added ? added->text : tokens[id];
      if (config.pattern) {
        text += added ? token : token_bytes[id];
      } else if (config.decode_bytes && token.starts_with("<0x")) {
        bytes += char(std::stoi(token.substr(3, 2), nullptr, 16));
      } else {
        flush(), text += replaced(token, kMetaspace, " ");
      }
    }
    flush();
    if (config.pattern) return mended(text);
    return config.strip_spaces && text.starts_with(' ') ? text.substr(1) : text;
  }

 private:
  // One U+FFFD stands for the longest start of a character, or else for one byte.
  static std::string mended(Text text) {
    auto can_be_completed = [](Text start) {
      for (Text filler : {"\x80\x80\x80", "\xA0\x80\x80"})
        if (size_t size = char_length(start[0]); start.size() < size)
          if (invalid_at((std::string(start) += filler).substr(0, size)) == kNowhere) return true;
      return false;
    };
    std::string out;
    for (size_t at, size; (at = invalid_at(text)) != kNowhere; text.remove_prefix(at + size)) {
      for (size = 1; at + size < text.size() && can_be_completed(text.substr(at, size + 1));) ++size;
      out.append(text.substr(0, at)).append("\uFFFD");
    }
    return out.append(text);
  }

  void encode_bytes(std::string text, std::vector<Id>& ids) const {
    if (config.prepend != Prepend::kNever && text[0] != ' ') text.insert(0, " ");
    for (const auto& part : reference::split(splits, text)) {
      std::string word = reference::spelled(reference::to_utf8(part));
      config.ignore_merges&& id_of(word) < tokens.size() ? ids.push_back(id_of(word)) : merge(word, ids);
    }
  }

  void split(const std::string& text, bool normalized, bool split_special, std::vector<Id>& ids,
             auto on_rest) const {
    auto before = [&](size_t at) { return at ? Unicode::tables()[last_char(Text(text).substr(0, at))] : 0; };
    auto after = [&](size_t at) {
      return at < text.size() ? Unicode::tables()[first_char(Text(text).substr(at))] : 0;
    };
    size_t done = 0;
    for (size_t at = 0; at < text.size();) {
      const AddedToken* match = nullptr;
      for (const AddedToken& token : config.added_tokens)
        if (token.normalized == normalized && Text(text).substr(at).starts_with(token.text) &&
            (!match || token.text.size() > match->text.size()))
          match = &token;
      size_t start = at, end = at += match ? match->text.size() : 1;
      if (!match || (match->special && split_special)) continue;
      if (match->single_word && (before(start) | after(end)) & kWord) continue;
      while (match->lstrip && before(start) & kSpace) read_char_before(text, start);
      while (match->rstrip && after(end) & kSpace) read_char(text, end);
      if (match->lstrip) start = std::max(start, done);
      if (start >= end) continue;
      if (start > done) on_rest(text.substr(done, start - done), done == 0);
      ids.push_back(match->id);
      done = end;
    }
    if (done < text.size()) on_rest(text.substr(done), done == 0);
  }

  static size_t utf8_size(char32_t code) {
    return code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
  }

  void merge(Text word, std::vector<Id>& ids) const {
    std::vector<std::string> parts;
    for (Text character; !word.empty(); word.remove_prefix(character.size())) {
      character = word.substr(0, utf8_size(first_char(word)));
      if (id_of(character) < tokens.size()) {
        parts.emplace_back(character);
      } else if (config.byte_fallback) {
        for (uint8_t byte : character) parts.push_back(byte_token(byte));
      } else if (!config.fuse_unk || parts.empty() || parts.back() != *config.unk_token) {
        parts.push_back(*config.unk_token);
      }
    }
    std::map<std::pair<Text, Text>, size_t> ranks;
    for (size_t rank = 0; rank < merges.size(); ++rank) ranks[merges[rank]] = rank;
    auto rank_at = [&](size_t i) {
      auto found = i + 1 < parts.size() ? ranks.find({parts[i], parts[i + 1]}) : ranks.end();
      return found == ranks.end() ? kNowhere : found->second;
    };
    std::vector<size_t> pair_ranks;
    for (size_t i = 0; i < parts.size(); ++i) pair_ranks.push_back(rank_at(i));
    for (;;) {
      size_t i = std::min_element(pair_ranks.begin(), pair_ranks.end()) - pair_ranks.begin();
      if (pair_ranks[i] == kNowhere) break;
      parts[i] += parts[i + 1];
      parts.erase(parts.begin() + i + 1), pair_ranks.erase(pair_ranks.begin() + i + 1);
      pair_ranks[i] = rank_at(i);
      if (i) pair_ranks[i - 1] = rank_at(i - 1);
    }
    for (const std::string& part : parts) ids.push_back(id_of(part));
  }
};

}  // namespace tokend
