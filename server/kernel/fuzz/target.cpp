// The fuzz target. One byte chooses between a stock tokenizer, one drawn from the input, and raw
// JSON. The rest is text and ids, on which the kernel has to agree with the plain reference.
#include <fuzzer/FuzzedDataProvider.h>

#include <random>

#include "../ids_json.h"
#include "../kernel.h"
#include "reference.h"

using namespace tokend;

namespace {

// "é" and U+08E9 share a slot in the table of cuts.
const std::vector<std::string> kCharacters = {"▁", "a", "b", "\n", "é", "語", "<", "\u08E9", "\u3000", "😀"};
// One of each kind that a split pattern or NFC tells apart.
const std::vector<std::string> kPatternCharacters = {
    " ",      "a",      "s",      "\n",     "'",      "1",      "L",         "l",      "\r",
    "\t",     "/",      "<",      ",",      "\x01",   "é",      "ſ",         "Я",      "語",
    "ー",     "・",     "٣",      "\u00A0", "\u3000", "\u0301", "\u0323",    "\u0338", "\u093E",
    "\u0958", "\u1100", "\u1161", "\u11A8", "\u3097", "😀",     "\U00012550"};
constexpr size_t kStockTokenizers = 96;

void require(bool condition, const char* what) {
  if (!condition) std::fprintf(stderr, "the kernel is wrong about %s\n", what), std::abort();
}

std::string quoted(const std::string& token) {
  std::string json = "\"";
  for (char byte : token)
    json += byte == '\n'                  ? "\\u000a"
            : byte == '"' || byte == '\\' ? std::string{'\\', byte}
                                          : std::string{byte};
  return json + '"';
}

// `below(n)` makes each choice.
void draw_model(Reference& reference, auto below) {
  Config& config = reference.config;
  auto& tokens = reference.tokens;
  auto& merges = reference.merges;
  tokens.assign(kCharacters.begin(), kCharacters.begin() + 2 + below(7));
  auto add_merge = [&](std::string left, std::string right) {
    if (left.size() + right.size() > 40) return;
    if (reference.id_of(left + right) == tokens.size()) tokens.push_back(left + right);
    merges.emplace_back(left, right);
  };
  // Merges among spaces first and no other token that ends in one, as in Gemma, let indentation be cut off.
  bool spaces_first = below(2);
  for (std::string run = "▁"; spaces_first && below(5); run += "▁") {
    if (reference.id_of(run) == tokens.size()) break;
    add_merge(run, "▁");
  }
  for (size_t count = below(40); count--;) {
    std::string left = tokens[below(tokens.size())], right = tokens[below(1 + below(tokens.size()))];
    if (!spaces_first || !right.ends_with("▁")) add_merge(left, right);
  }
  for (size_t swaps = below(4); swaps-- && !merges.empty();) {
    size_t a = below(merges.size()), b = below(merges.size());
    std::swap(merges[a], merges[b]);
  }
  config.byte_fallback = below(2), config.fuse_unk = below(2);
  config.unk_token = tokens.emplace_back("[unk]");
  for (int byte = 0; config.byte_fallback && byte < 256; ++byte)
    tokens.push_back(Reference::byte_token(byte));
}

void draw_byte_level(Reference& reference, auto below) {
  Config& config = reference.config;
  config.pattern = Pattern(below(8));
  config.normalizer_replaces = false, config.nfc = below(2), config.ignore_merges = below(2);
  if (config.pattern == Pattern::kGpt2 && below(2)) config.prepend = Prepend::kEverySegment;
  reference.splits = reference::splits_of(*config.pattern);
  auto& bytes = reference.token_bytes;
  auto add_token = [&](const std::string& token) {
    if (std::count(bytes.begin(), bytes.end(), token)) return;
    bytes.push_back(token), reference.tokens.push_back(reference::spelled(token));
  };
  auto character = [&] { return kPatternCharacters[below(1 + below(kPatternCharacters.size()))]; };
  for (int byte = 0; byte < 256; ++byte) add_token({char(byte)});
  // Merges across characters are the ones that show a misplaced split.
  for (size_t count = 4 * below(64); count--;) {
    std::string left = below(4) ? std::string{character().back()} : bytes.back();
    std::string right = below(8) ? std::string{character().front()} : bytes.back();
    if (left.size() + right.size() > 40) continue;
    add_token(left + right);
    if (below(16)) reference.merges.emplace_back(reference::spelled(left), reference::spelled(right));
  }
}

void draw_spacing(Reference& reference, auto below) {
  Config& config = reference.config;
  config.prepend = below(2) ? Prepend(below(4)) : Prepend::kNever;
  config.normalizer_replaces =
      config.prepend == Prepend::kNormalizer || (config.prepend == Prepend::kNever && below(4));
  config.split_at_spaces = !config.normalizer_replaces && below(2);
  config.decode_bytes = below(4), config.strip_spaces = below(2);
}

void draw_added_tokens(Reference& reference, const std::vector<std::string>& characters, auto below) {
  Config& config = reference.config;
  config.prefix_ids.resize(below(2)), config.suffix_ids.resize(below(2));
  for (size_t count = below(5); count--;) {
    AddedToken token{Id(reference.tokens.size() + config.added_tokens.size())};
    for (size_t size = 1 + below(3); size--;)
      token.text += below(8) ? characters[below(characters.size())] : " ";
    for (bool* flag : {&token.special, &token.normalized, &token.lstrip, &token.rstrip, &token.single_word})
      *flag = below(5) == 4;
    if (token.normalized && config.prepend == Prepend::kNormalizer) token.text.insert(0, kMetaspace);
    if (token.normalized && config.normalizer_replaces)
      token.text = Reference::replaced(token.text, " ", kMetaspace);
    if (token.normalized && config.nfc) token.text = reference::nfc(token.text);
    auto same_text = [&](const AddedToken& other) { return other.text == token.text; };
    if (std::none_of(config.added_tokens.begin(), config.added_tokens.end(), same_text))
      config.added_tokens.push_back(token);
  }
}

struct Subject {
  explicit Subject(auto below) {
    if (below(2))
      characters = &kPatternCharacters, draw_byte_level(reference, below);
    else
      draw_model(reference, below), draw_spacing(reference, below);
    draw_added_tokens(reference, *characters, below);
    std::string vocab, merges;
    for (size_t id = 0; id < reference.tokens.size(); ++id)
      vocab += (id ? "," : "") + quoted(reference.tokens[id]) + ":" + std::to_string(id);
    for (auto& [left, right] : reference.merges)
      merges += (merges.empty() ? "[" : ",[") + quoted(left) + "," + quoted(right) + "]";
    Config config = reference.config;
    config.vocab = vocab = "{" + vocab + "}", config.merges = merges = "[" + merges + "]";
    Parameters parameters{size_t(128) << below(8), size_t(1) << below(8), 1 + below(64),
                          std::min(Simd(below(3)), best_simd())};
    kernel = std::make_unique<Kernel>(config, parameters);
  }

  Reference reference;
  const std::vector<std::string>* characters = &kCharacters;
  std::unique_ptr<Kernel> kernel;
};

// Most bytes stand for a character that the tokenizer cares about. A few repeat text, and one quotes raw
// bytes.
std::string to_text(Text input, const std::vector<std::string>& characters) {
  std::string text, last = " ";
  for (size_t i = 0; i < input.size() && text.size() < 9000; ++i) {
    uint8_t byte = input[i];
    if (byte < 0xF6) {
      size_t choice = byte % (characters.size() + 4);
      text += last = choice < characters.size() ? characters[choice] : " ";
    } else if (byte < 0xFE) {
      for (int count = 1 << byte % 8; count--;) text += last;
    } else if (byte == 0xFE) {
      text += std::string(text);
    } else if (++i < input.size()) {
      text += input.substr(i, 3), i += 2;
    }
  }
  return text;
}

void check_encode(Subject& subject, const std::string& text, size_t threads) {
  // An allocation of the exact size, so that a read past either end is caught.
  std::vector<char> exact(text.begin(), text.end());
  size_t invalid = Reference::invalid_at(text);
  subject.kernel->drop_caches();
  for (bool split_special : {false, true}) {
    auto expected = invalid == kNowhere ? subject.reference.encode(text, split_special) : std::vector<Id>();
    for (size_t count : {size_t(1), threads}) {
      Buffer<Id> ids;
      require(
          subject.kernel->encode({exact.data(), exact.size()}, {true, split_special, count}, ids) == invalid,
          "UTF-8");
      require(invalid != kNowhere ||
                  std::equal(expected.begin(), expected.end(), ids.data(), ids.data() + ids.size()),
              "ids");
    }
  }
}

void check_decode(Subject& subject, Text input) {
  std::vector<Id> ids;
  size_t size = subject.kernel->token_strings().size();
  // Even bytes count from the first id, and odd ones from the last.
  for (uint8_t byte : input)
    ids.push_back(byte == 0xFF ? size << input.size() % 24
                  : byte % 2   ? size - 1 - byte / 2 % size
                               : byte / 2 % size);
  for (bool skip_special : {false, true}) {
    Buffer<char> text;
    text.room(0);
    Text packed(reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(Id));
    bool known = subject.kernel->decoder().decode(packed, skip_special, text) == kNowhere;
    auto expected = subject.reference.decode(ids, skip_special);
    require(known == expected.has_value(), "unknown ids");
    require(!known || *expected == Text(text.data(), text.size()), "decoded text");
  }
}

// There is no right answer to compare with. It must be refused, or else work.
void check_json(FuzzedDataProvider& input) {
  std::string vocab = R"({"▁":0,"[unk]":1,"a":2,"aa":3)" + input.ConsumeRandomLengthString();
  std::string merges = "[" + input.ConsumeRandomLengthString();
  Config config{vocab, merges};
  if (input.ConsumeBool())
    config.unk_token = "[unk]";
  else
    config.pattern = Pattern::kO200k, config.ignore_merges = input.ConsumeBool();
  try {
    Kernel kernel(config, {.cache_bytes = 256});
    Buffer<Id> ids;
    Buffer<char> text;
    if (kernel.encode(input.ConsumeRemainingBytesAsString(), {}, ids) != kNowhere) return;
    Text packed(reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(Id));
    require(kernel.decoder().decode(packed, false, text) == kNowhere, "its own ids");
  } catch (const Unsupported&) {
  }
}

void check_ids_json(Text input) {
  std::vector<Id> ids;
  std::string expected;
  for (size_t at = 0; at + sizeof(Id) <= input.size(); at += sizeof(Id)) {
    ids.push_back(load<Id>(&input[at]) >> input.size() % 16);
    expected += (at ? "," : "") + std::to_string(ids.back());
  }
  for (Simd simd : {Simd::kPortable, best_simd()}) {
    std::vector<char> json(IdsJson::room_for(ids.size()));
    char* end = IdsJson::write({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(Id)},
                               json.data(), simd);
    require(Text(json.data(), end) == "[" + expected + "]", "ids as JSON");
  }
}

Subject& stock_subject(size_t seed) {
  static std::map<size_t, Subject> subjects;
  std::mt19937 random(seed);
  return subjects.try_emplace(seed, [&](size_t limit) -> size_t { return random() % limit; }).first->second;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  size_t kind = input.ConsumeIntegral<uint8_t>();
  if (kind >= 240) return check_json(input), 0;
  std::optional<Subject> drawn;
  if (kind >= 2 * kStockTokenizers)
    drawn.emplace([&](size_t limit) { return input.ConsumeIntegralInRange<size_t>(0, limit - 1); });
  Subject& subject = drawn ? *drawn : stock_subject(kind % kStockTokenizers);
  std::string rest = input.ConsumeRemainingBytesAsString();
  check_encode(subject, to_text(rest, *subject.characters), rest.size() % 8 ? 1 : 4);
  check_decode(subject, rest);
  check_ids_json(rest);
  return 0;
}
