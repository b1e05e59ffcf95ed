// One tokenizer, ready for any number of threads.
//
// Its tables never change once built, so forked workers share them. Only Encoders are written to, and
// those are made on first use. No thread outlives a call.
#pragma once

#include <atomic>
#include <future>
#include <mutex>

#include "decoder.h"
#include "encoder.h"

namespace tokend {

struct EncodeOptions {
  bool add_special_tokens = false, split_special_tokens = false;
  size_t threads = 1;
};

class Kernel {
 public:
  Kernel(const Recipe& recipe, const Tuning& tuning) : Kernel(recipe, tuning, Vocabulary(recipe)) {}

  const Spellings& spellings() const { return spellings_; }
  const Decoder& decoder() const { return decoder_; }
  bool vectorised() const { return pipeline_.cuts().vectorised(); }

  // Appends the text's ids. Returns the offset of its first invalid character, or kNowhere.
  size_t encode(Text text, const EncodeOptions& options, Buffer<Id>& out) {
    if (options.add_special_tokens) out.append(prefix_ids_);
    size_t threads = std::min(options.threads, text.size() / (2 * tuning_.share_bytes));
    size_t invalid = threads > 1 ? encode_spread(text, options.split_special_tokens, threads, out)
                                 : Lease(*this)->encode(text, true, options.split_special_tokens, out);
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

  // Lends the encoder that was used last. Its cache is the warmest, whichever thread warmed it.
  class Lease {
   public:
    explicit Lease(Kernel& kernel) : kernel_(kernel) {
      std::unique_lock lock(kernel.mutex_);
      if (!kernel.idle_.empty()) {
        encoder_ = std::move(kernel.idle_.back());
        kernel.idle_.pop_back();
        return;
      }
      Tuning tuning = kernel.tuning_;
      is_kept_ = kernel.kept_ < kKeptEncoders;
      kernel.kept_ += is_kept_;
      lock.unlock();
      if (!is_kept_) tuning.cache_bytes /= kSmallCacheDivisor;
      encoder_ = std::make_unique<Encoder>(kernel.pipeline_, tuning);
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
    Encoder* operator->() { return encoder_.get(); }

   private:
    Kernel& kernel_;
    std::unique_ptr<Encoder> encoder_;
    bool is_kept_ = true;
  };

  Kernel(const Recipe& recipe, const Tuning& tuning, Vocabulary&& vocabulary)
      : tuning_(tuning),
        pipeline_(recipe, vocabulary, tuning),
        spellings_(with_added_tokens(std::move(vocabulary.tokens), recipe)),
        decoder_(recipe, spellings_),
        prefix_ids_(recipe.prefix_ids),
        suffix_ids_(recipe.suffix_ids) {
    tuning_.share_bytes = std::max<size_t>(tuning.share_bytes, 1);
    idle_.reserve(kKeptEncoders);
  }

  static Spellings with_added_tokens(Spellings spellings, const Recipe& recipe) {
    for (const AddedToken& token : recipe.added_tokens) spellings.set(token.id, token.text);
    return spellings;
  }

  // Threads take small shares as they go, so that one with a cold cache or a busy core holds nobody up.
  size_t encode_spread(Text text, bool split_special, size_t threads, Buffer<Id>& out) {
    std::vector<size_t> edges = {0};
    while (edges.back() < text.size())
      edges.push_back(pipeline_.cuts().next(text, edges.back() + tuning_.share_bytes));
    const size_t shares = edges.size() - 1;
    std::vector<Buffer<Id>> ids(shares);
    std::vector<size_t> invalid(shares);
    std::atomic<size_t> taken = 0;
    auto work = [&](Lease encoder) {
      for (size_t i; (i = taken++) < shares;)
        invalid[i] =
            encoder->encode(text.substr(edges[i], edges[i + 1] - edges[i]), i == 0, split_special, ids[i]);
    };

    std::vector<std::future<void>> others;
    try {
      while (others.size() + 1 < std::min(threads, shares))
        others.push_back(std::async(std::launch::async, [&] { work(Lease(*this)); }));
    } catch (const std::system_error&) {
      // The system has no more threads to give, so those that started do it all.
    }
    work(Lease(*this));
    for (auto& other : others) other.get();

    for (size_t i = 0; i < shares; ++i) {
      if (invalid[i] != kNowhere) return edges[i] + invalid[i];
      out.append(ids[i].from(0));
    }
    return kNowhere;
  }

  Tuning tuning_;
  const Pipeline pipeline_;
  const Spellings spellings_;
  const Decoder decoder_;
  const std::vector<Id> prefix_ids_, suffix_ids_;

  std::mutex mutex_;
  std::vector<std::unique_ptr<Encoder>> idle_;
  size_t kept_ = 0;
};

}  // namespace tokend
