// Reduces groups of rows, such as each graph's nodes, per expert. An empty group gives zeros.
// `ptr` points into `order`, or without one into the rows themselves.
#pragma once

#include "cpu/reduce.h"
#include "cpu/simd.h"

namespace moefast::MOEFAST_TARGET {

constexpr int64_t kGroupsPerTask = 8;

inline void pool(In x, Index ptr, Index order, int reduce, Out out) {
  const int64_t width = x.shape[2];
  const Blocks blocks{out.shape[0], out.shape[1], kGroupsPerTask};
  const int threads = threads_for(x.shape[0] * x.shape[1] * width);
  const bool largest = is_max(reduce);
  parallel_for(blocks.count(), threads, [&](int64_t task, int) {
    const auto [k, begin, end] = blocks[task];
    for (int64_t group = begin; group < end; ++group) {
      const int64_t size = ptr[group + 1] - ptr[group];
      float* total = out.row(k, group);
      fill(total, width, largest && size ? -kInfinity : 0);
      for (int64_t i = ptr[group]; i < ptr[group + 1]; ++i) {
        const float* row = x.row(k, order ? order[i] : i);
        for_vectors(width, [=](auto at) {
          const Vec value = at.get(row), so_far = at.get(total);
          at.set(total, largest ? maximum(value, so_far) : value + so_far);
        });
      }
      if (reduce == kMean && size) {
        for_vectors(width,
                    [=](auto at) { at.set(total, at.get(total) / static_cast<float>(size)); });
      }
    }
  });
}

// Only max reads `x` and `out`: it divides the gradient among the rows that tie.
inline void pool_backward(In grad, In x, In out, Index ptr, Index order, int64_t /*rows*/,
                          int reduce, Out grad_x) {
  const int64_t width = grad.shape[2];
  const Blocks blocks{grad.shape[0], grad.shape[1], kGroupsPerTask};
  const int threads = threads_for(grad_x.shape[0] * grad_x.shape[1] * width);
  const Scratch<float> shares(threads, width);
  parallel_for(blocks.count(), threads, [&](int64_t task, int thread) {
    const auto [k, begin, end] = blocks[task];
    float* share = shares[thread];
    for (int64_t group = begin; group < end; ++group) {
      const int64_t first = ptr[group], last = ptr[group + 1];
      const float *g = grad.row(k, group), *best = is_max(reduce) ? out.row(k, group) : nullptr;
      for_vectors(width, [=](auto at) {
        at.set(share, best ? initial_ties(reduce, at.get(best))
                           : splat(reduce == kMean ? last - first : 1));
      });
      for (int64_t i = first; best && i < last; ++i) {
        const float* row = x.row(k, order ? order[i] : i);
        for_vectors(width, [=](auto at) {
          at.set(share, at.get(share) + where(at.get(row) == at.get(best), splat(1)));
        });
      }
      for_vectors(width, [=](auto at) { at.set(share, at.get(g) / at.get(share)); });
      for (int64_t i = first; i < last; ++i) {
        const int64_t v = order ? order[i] : i;
        const float* row = best ? x.row(k, v) : nullptr;
        float* to = grad_x.row(k, v);
        for_vectors(width, [=](auto at) {
          at.set(to, best ? where(at.get(row) == at.get(best), at.get(share)) : at.get(share));
        });
      }
    }
  });
}

}  // namespace moefast::MOEFAST_TARGET
