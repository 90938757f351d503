// Runs the CUDA kernels' own source on the host: a thread for each of a block's threads, one block
// after another. That tests their maths and indexing, not their launch on a GPU.
#include <condition_variable>
#include <mutex>
#include <thread>

#include "cuda/target.h"

#define __global__
#define __device__

namespace moefast::cuda {

class Barrier {
 public:
  void wait(int parties) {
    std::unique_lock lock(mutex_);
    const int round = round_;
    if (++waiting_ < parties) return passed_.wait(lock, [&] { return round_ != round; });
    waiting_ = 0;
    ++round_;
    passed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable passed_;
  int waiting_ = 0, round_ = 0;
};

static thread_local struct { unsigned x; } threadIdx, blockIdx;
static Barrier block_barrier, warp_barriers[kThreads / 32];
static double exchanged[kThreads];

static void __syncthreads() { block_barrier.wait(kThreads); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int offset) {
  exchanged[threadIdx.x] = value;
  warp_barriers[threadIdx.x / 32].wait(32);
  value = static_cast<T>(exchanged[threadIdx.x ^ offset]);
  warp_barriers[threadIdx.x / 32].wait(32);
  return value;
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), int64_t blocks, Parameters... arguments) {
  std::vector<std::thread> threads;
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([=] {
      threadIdx.x = thread;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        kernel(arguments...);
        __syncthreads();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace moefast::cuda

#include "cuda/routing.cuh"
