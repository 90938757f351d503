#pragma once

#include <cstdint>

namespace moefast {

// The number of threads that kernels called from this thread may use.
void set_thread_count(int count);
int thread_count();

void run_tasks(int64_t tasks, int threads, void (*run)(const void*, int64_t, int),
               const void* body);

// Waking a thread costs about as much as this many simple operations.
constexpr int64_t kWorkPerThread = 1 << 15;

inline int threads_for(int64_t work) {
  const int64_t useful = work / kWorkPerThread;
  return useful < 1 ? 1 : useful < thread_count() ? static_cast<int>(useful) : thread_count();
}

// Calls body(task, thread) for every task. Any thread may get any task, so a result must not
// depend on which did. Kernels that a task calls stay on its thread.
template <class Body>
void parallel_for(int64_t tasks, int threads, const Body& body) {
  run_tasks(
      tasks, threads,
      [](const void* erased, int64_t task, int thread) {
        (*static_cast<const Body*>(erased))(task, thread);
      },
      &body);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Rows [begin, end) of one expert.
struct Block {
  int64_t expert, begin, end;
  int64_t size() const { return end - begin; }
};

// `experts` x `rows` cut into tasks, expert by expert.
struct Blocks {
  int64_t experts, rows, block_rows;

  int64_t per_expert() const { return ceil_div(rows, block_rows); }
  int64_t count() const { return experts * per_expert(); }
  Block operator[](int64_t task) const {
    const int64_t begin = task % per_expert() * block_rows;
    return {task / per_expert(), begin, begin + block_rows < rows ? begin + block_rows : rows};
  }
};

}  // namespace moefast
