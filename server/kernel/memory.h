// The two kinds of storage on the hot path.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <span>
#include <utility>

namespace tokend {

static_assert(std::endian::native == std::endian::little, "ids are sent as they lie in memory");

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Memory is called padded where this many bytes past its end may be touched.
inline constexpr size_t kPadding = 128;

// Between padded places. It overshoots by up to `kStep` bytes, and so, unlike `memcpy`, takes the same
// branches for most sizes.
template <size_t kStep>
void copy_padded(void* to, const void* from, size_t bytes) {
  static_assert(kStep <= kPadding);
  size_t at = 0;
  do std::memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, kStep);
  while ((at += kStep) < bytes);
}

inline void prefetch(const void* address) {
  __builtin_prefetch(address);
  // Without a visible effect, GCC deletes calls to any function that only prefetches.
  asm volatile("");
}

// A zeroed array of fixed size. A large one asks for huge pages, since lookups land all over it.
template <class T>
class Table {
 public:
  Table() = default;
  explicit Table(size_t size) : size_(size), items_(allocate(size * sizeof(T))) {}

  size_t size() const { return size_; }
  T* data() { return items_.get(); }
  const T* data() const { return items_.get(); }
  T& operator[](size_t i) { return data()[i]; }
  const T& operator[](size_t i) const { return data()[i]; }
  void clear() { std::memset(data(), 0, size_ * sizeof(T)); }

 private:
  static constexpr size_t kCacheLine = 64, kHugePage = 2 << 20;

  struct Release {
    void* mapping;
    size_t bytes;
    void operator()(T* items) const { mapping ? void(munmap(mapping, bytes)) : std::free(items); }
  };
  using Items = std::unique_ptr<T, Release>;

  static Items allocate(size_t bytes) {
    if (bytes < kHugePage) {
      void* items = nullptr;
      if (posix_memalign(&items, kCacheLine, std::max<size_t>(bytes, 1))) throw std::bad_alloc();
      return Items(static_cast<T*>(std::memset(items, 0, bytes)), Release{nullptr, 0});
    }
    size_t mapped = bytes + kHugePage;
    void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    char* items = static_cast<char*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
#ifdef MADV_HUGEPAGE
    madvise(items, bytes, MADV_HUGEPAGE);
#endif
    return Items(reinterpret_cast<T*>(items), Release{mapping, mapped});
  }

  size_t size_ = 0;
  Items items_;
};

// Output that grows. Unlike a vector, it lets a loop write past the end first and keep part of that later.
// It is padded.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { std::free(items_); }

  size_t size() const { return size_; }
  T* data() { return items_; }
  T& operator[](size_t i) { return items_[i]; }
  std::span<const T> from(size_t start) const { return {items_ + start, size_ - start}; }

  // The end, with space for `count` more items behind it.
  T* room(size_t count) {
    if (capacity_ - size_ <= count) grow(count);
    return items_ + size_;
  }
  void end_at(const T* end) { size_ = end - items_; }
  void release() { std::free(std::exchange(items_, nullptr)), size_ = capacity_ = 0; }
  void shorten(size_t size) { size_ = size; }
  void push(T item) { *room(1) = item, ++size_; }
  void append(std::span<const T> items) { end_at(std::copy(items.begin(), items.end(), room(items.size()))); }
  void append_padded(std::span<const T> items) {
    copy_padded<32>(room(items.size()), items.data(), items.size_bytes()), size_ += items.size();
  }

 private:
  [[gnu::noinline]] void grow(size_t count) {
    size_t capacity = std::max(2 * capacity_, size_ + count + 1);
    void* items = std::realloc(items_, capacity * sizeof(T) + kPadding);
    if (!items) throw std::bad_alloc();
    items_ = static_cast<T*>(items), capacity_ = capacity;
  }

  T* items_ = nullptr;
  size_t size_ = 0, capacity_ = 0;
};

}  // namespace tokend
