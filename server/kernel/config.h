// What the kernel is built from: one tokenizer, reduced by the Python side to the parts that matter.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "simd.h"

namespace tokend {

using Id = uint32_t;

// The kernel cannot serve this tokenizer. The message says why.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct AddedToken {
  Id id = 0;
  std::string text;  // After the normalizer, if `normalized`.
  bool special = false, normalized = false, lstrip = false, rstrip = false, single_word = false;
};

// How a byte-level model splits text into words, named for the first model that did so.
enum class Pattern { kGpt2, kDigitsThenGpt2, kLlama3, kQwen2, kQwen35, kO200k, kTekken, kDeepSeek3 };

// Where a space or "▁" is put in front of text. A segment is what lies between added tokens.
enum class Prepend {
  kNever,
  kNormalizer,    // Before every segment, ahead of the search for normalized added tokens.
  kFirstSegment,  // Metaspace: at the start of the text, unless one is there.
  kEverySegment,  // Metaspace and ByteLevel: at the start of every segment, unless one is there.
};

struct Config {
  // JSON text, read only while the kernel is being built.
  std::string_view vocab, merges;
  std::vector<AddedToken> added_tokens;
  Prepend prepend = Prepend::kNever;

  // Only a byte-level model has these.
  std::optional<Pattern> pattern;
  bool nfc = false, ignore_merges = false;

  // In the others, spaces always become "▁": in the normalizer, or else later, in Metaspace.
  bool normalizer_replaces = true;
  bool split_at_spaces = false;

  std::optional<std::string> unk_token;
  bool byte_fallback = false, fuse_unk = false;
  std::vector<Id> prefix_ids, suffix_ids;

  bool decode_bytes = false;
  size_t strip_spaces = 0;  // From the start of decoded text.
};

// These change speed and memory, never a result.
struct Parameters {
  size_t cache_bytes = 8 << 20;   // For each thread that encodes.
  size_t merge_window = 128;      // Symbols merged at a time.
  size_t chunk_bytes = 64 << 10;  // What a thread takes at a time from a text that is encoded in parallel.
  Simd simd = best_simd();
};

}  // namespace tokend
