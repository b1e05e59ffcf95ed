// One tokenizer, ready for any number of threads.
//
// Its tables never change once built, so forked workers share them. Only Encoders are written to, and
// those are made on first use. No thread outlives a call.
#pragma once

#include <atomic>
#include <future>
#include <mutex>

#include "byte_level.h"
#include "decoder.h"
#include "sentencepiece.h"

namespace tokend {

struct EncodeOptions {
  bool add_special_tokens = false, split_special_tokens = false;
  size_t threads = 1;
};

class Kernel {
 public:
  Kernel(const Config& config, const Parameters& parameters)
      : Kernel(config, parameters, Vocabulary(config)) {}

  const TokenStrings& token_strings() const { return token_strings_; }
  const Decoder& decoder() const { return decoder_; }

  // Appends the text's ids. Returns the offset of its first invalid character, or kNowhere.
  size_t encode(Text text, const EncodeOptions& options, Buffer<Id>& out) {
    if (options.add_special_tokens) out.append(prefix_ids_);
    size_t threads = std::min(options.threads, text.size() / (2 * parameters_.chunk_bytes));
    size_t invalid = threads > 1
                         ? encode_parallel(text, options.split_special_tokens, threads, out)
                         : front_end_->encode(text, true, options.split_special_tokens, *Lease(*this), out);
    if (options.add_special_tokens) out.append(suffix_ids_);
    return invalid;
  }

  // Frees the caches that no call is using.
  void drop_caches() {
    std::lock_guard lock(mutex_);
    kept_ -= idle_.size();
    idle_.clear();
  }

 private:
  // Threads beyond this many at once get a small cache that lasts for one text.
  static constexpr size_t kKeptEncoders = 3, kSmallCacheDivisor = 16;

  // Borrows the most recently used encoder from the pool. Its cache is the warmest, whichever thread warmed
  // it.
  class Lease {
   public:
    explicit Lease(Kernel& kernel) : kernel_(kernel) {
      std::unique_lock lock(kernel.mutex_);
      if (!kernel.idle_.empty()) {
        encoder_ = std::move(kernel.idle_.back());
        kernel.idle_.pop_back();
        return;
      }
      Parameters parameters = kernel.parameters_;
      is_kept_ = kernel.kept_ < kKeptEncoders;
      kernel.kept_ += is_kept_;
      lock.unlock();
      if (!is_kept_) parameters.cache_bytes /= kSmallCacheDivisor;
      encoder_ = std::make_unique<Encoder>(kernel.front_end_->bpe(), parameters);
    }
    ~Lease() {
      std::lock_guard lock(kernel_.mutex_);
      if (!is_kept_) return;
      // An encoder that ran out of memory stopped halfway through a block.
      if (std::uncaught_exceptions())
        --kernel_.kept_;
      else
        kernel_.idle_.push_back(std::move(encoder_));
    }
    Encoder& operator*() { return *encoder_; }

   private:
    Kernel& kernel_;
    std::unique_ptr<Encoder> encoder_;
    bool is_kept_ = true;
  };

  Kernel(const Config& config, const Parameters& parameters, const Vocabulary& vocabulary)
      : parameters_(parameters),
        front_end_(make_front_end(config, vocabulary, parameters.simd)),
        token_strings_(with_added_tokens(vocabulary.tokens, config)),
        decoder_(config, vocabulary, token_strings_),
        prefix_ids_(config.prefix_ids),
        suffix_ids_(config.suffix_ids) {
    parameters_.chunk_bytes = std::max<size_t>(parameters.chunk_bytes, 1);
    idle_.reserve(kKeptEncoders);
  }

  static std::unique_ptr<FrontEnd> make_front_end(const Config& config, const Vocabulary& vocabulary,
                                                  Simd simd) {
    if (config.pattern) return std::make_unique<ByteLevel>(config, vocabulary, simd);
    return std::make_unique<SentencePiece>(config, vocabulary, simd);
  }

  static TokenStrings with_added_tokens(TokenStrings token_strings, const Config& config) {
    for (const AddedToken& token : config.added_tokens) token_strings.set(token.id, token.text);
    return token_strings;
  }

  // Threads take small chunks as they go, so that one with a cold cache or a busy core delays no other.
  size_t encode_parallel(Text text, bool split_special, size_t threads, Buffer<Id>& out) {
    std::vector<size_t> edges = {0};
    while (edges.back() < text.size())
      edges.push_back(front_end_->next_cut(text, edges.back() + parameters_.chunk_bytes));
    const size_t chunks = edges.size() - 1;
    std::vector<Buffer<Id>> ids(chunks);
    std::vector<size_t> invalid(chunks);
    std::atomic<size_t> taken = 0;
    auto work = [&](Lease encoder) {
      for (size_t i; (i = taken++) < chunks;)
        invalid[i] = front_end_->encode(text.substr(edges[i], edges[i + 1] - edges[i]), i == 0, split_special,
                                        *encoder, ids[i]);
    };

    std::vector<std::future<void>> others;
    try {
      while (others.size() + 1 < std::min(threads, chunks))
        others.push_back(std::async(std::launch::async, [&] { work(Lease(*this)); }));
    } catch (const std::system_error&) {
      // No more threads can be created, so those that started take every chunk.
    }
    work(Lease(*this));
    for (auto& other : others) other.get();

    for (size_t i = 0; i < chunks; ++i) {
      if (invalid[i] != kNowhere) return edges[i] + invalid[i];
      out.append(ids[i].from(0));
    }
    return kNowhere;
  }

  Parameters parameters_;
  const std::unique_ptr<const FrontEnd> front_end_;
  const TokenStrings token_strings_;
  const Decoder decoder_;
  const std::vector<Id> prefix_ids_, suffix_ids_;

  std::mutex mutex_;
  std::vector<std::unique_ptr<Encoder>> idle_;
  size_t kept_ = 0;
};

}  // namespace tokend
