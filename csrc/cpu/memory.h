// Large buffers are reused, because fresh ones cost a page fault for every 4 KB.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moefast {

// Uninitialised memory, aligned to a cache line.
class Buffer {
 public:
  explicit Buffer(size_t bytes);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  void* data() const { return data_; }
  size_t bytes() const { return bytes_; }

 private:
  void* data_;
  size_t bytes_, capacity_;
};

// Returns the buffers that are not in use to the system.
void empty_cache();

// `parts` arrays of `size` elements, such as one for each thread, on separate cache lines.
template <class T>
class Scratch {
 public:
  Scratch(int64_t parts, int64_t size)
      : stride_((size * sizeof(T) + 63) / 64 * 64), buffer_(parts * stride_) {}

  T* operator[](int64_t part) const {
    return reinterpret_cast<T*>(static_cast<char*>(buffer_.data()) + part * stride_);
  }

 private:
  size_t stride_;
  Buffer buffer_;
};

}  // namespace moefast
