#include "cpu/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <new>

namespace moefast {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kSmallestPooled = SIZE_MAX;  // the sanitizer guards only the allocator's blocks
#else
constexpr size_t kSmallestPooled = 128 << 10;
#endif
constexpr std::align_val_t kCacheLine{64};

struct Mapping {
  void* data;
  size_t capacity;
};

// Holds at most half as much again as the most that was ever in use at once.
class Pool {
 public:
  static Pool& instance() {
    static Pool* pool = [] {  // never destroyed: tensors can outlive static destructors
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new Pool;
    }();
    return *pool;
  }

  Mapping acquire(size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto best = idle_.end();
    for (auto it = idle_.begin(); it != idle_.end(); ++it) {
      const bool fits = it->capacity >= bytes && it->capacity <= 2 * bytes;
      if (fits && (best == idle_.end() || it->capacity <= best->capacity)) best = it;
    }
    Mapping mapping;
    if (best != idle_.end()) {
      mapping = *best;
      idle_.erase(best);
    } else {
      mapping = map(bytes + bytes / 8);  // room for a somewhat larger next batch
    }
    in_use_ += mapping.capacity;
    peak_ = std::max(peak_, in_use_);
    return mapping;
  }

  void release(Mapping mapping) {
    const std::lock_guard lock(mutex_);
    in_use_ -= mapping.capacity;
    idle_.push_back(mapping);
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    shrink_to(0);
    peak_ = in_use_;
  }

 private:
  Mapping map(size_t capacity) {
    const size_t peak = std::max(peak_, in_use_ + capacity);
    shrink_to(peak + peak / 2 - capacity);
    void* data =
        mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(data, capacity, MADV_HUGEPAGE);
#endif
    mapped_ += capacity;
    return {data, capacity};
  }

  void shrink_to(size_t limit) {
    for (; mapped_ > limit && !idle_.empty(); idle_.pop_front()) {
      munmap(idle_.front().data, idle_.front().capacity);
      mapped_ -= idle_.front().capacity;
    }
  }

  std::mutex mutex_;
  std::list<Mapping> idle_;  // longest idle first
  size_t mapped_ = 0, in_use_ = 0, peak_ = 0;
};

}  // namespace

Buffer::Buffer(size_t bytes) : bytes_(bytes), capacity_(0) {
  if (bytes < kSmallestPooled) {
    data_ = ::operator new(bytes, kCacheLine);
  } else {
    const Mapping mapping = Pool::instance().acquire(bytes);
    data_ = mapping.data;
    capacity_ = mapping.capacity;
  }
}

Buffer::~Buffer() {
  if (capacity_) {
    Pool::instance().release({data_, capacity_});
  } else {
    ::operator delete(data_, kCacheLine);
  }
}

void empty_cache() { Pool::instance().clear(); }

}  // namespace moefast
