#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <utility>

#if defined(_OPENMP)
#include <omp.h>
#else
#include <system_error>
#include <thread>
#include <vector>
#endif
#if defined(__x86_64__)
#include <pmmintrin.h>
#endif

namespace moefast {
namespace {

thread_local int allowed_threads = 1;

// A saturated edge mask has subnormal gradients, which many x86 cores multiply very slowly.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

template <class Work>
void run_on_threads(int threads, const Work& work) {
  if (threads <= 1) return work(0);
#if defined(_OPENMP)
    // Always the whole team: libgomp ends and restarts threads whenever its size changes.
#pragma omp parallel num_threads(allowed_threads)
  if (omp_get_thread_num() < threads) work(omp_get_thread_num());
#else
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) helpers.emplace_back(work, thread);
  } catch (const std::system_error&) {  // the threads that did start take all the tasks
  }
  work(0);
  for (std::thread& helper : helpers) helper.join();
#endif
}

}  // namespace

void set_thread_count(int count) { allowed_threads = std::max(count, 1); }
int thread_count() { return allowed_threads; }

void run_tasks(int64_t tasks, int threads, void (*run)(const void*, int64_t, int),
               const void* body) {
  if (tasks == 0) return;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const auto work = [&](int thread) {
    [[maybe_unused]] const FlushSubnormals flush;
    const int allowed = std::exchange(allowed_threads, 1);
    try {
      for (int64_t task; (task = next++) < tasks;) run(body, task, thread);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    allowed_threads = allowed;
  };
  run_on_threads(static_cast<int>(std::min<int64_t>(threads, tasks)), work);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace moefast
