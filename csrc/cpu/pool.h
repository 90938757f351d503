// Reduces each graph's nodes, per expert. An empty graph gives zeros.
#pragma once

#include "cpu/reduce.h"
#include "cpu/simd.h"

namespace moefast::MOEFAST_TARGET {

constexpr int64_t kGraphsPerTask = 8;

inline void pool(In x, Index node_ptr, int reduce, Out out) {
  const int64_t width = x.shape[2];
  const Blocks blocks{out.shape[0], out.shape[1], kGraphsPerTask};
  parallel_for(
      blocks.count(), threads_for(x.shape[0] * x.shape[1] * width), [&](int64_t task, int) {
        const auto [k, begin, end] = blocks[task];
        for (int64_t graph = begin; graph < end; ++graph) {
          const int64_t size = node_ptr[graph + 1] - node_ptr[graph];
          float* total = out.row(k, graph);
          fill(total, width, reduce == kMax && size ? -kInfinity : 0);
          for (int64_t v = node_ptr[graph]; v < node_ptr[graph + 1]; ++v) {
            const float* row = x.row(k, v);
            for_vectors(width, [=](auto at) {
              const Vec value = at.get(row), so_far = at.get(total);
              at.set(total, reduce == kMax ? maximum(value, so_far) : value + so_far);
            });
          }
          if (reduce == kMean && size) {
            for_vectors(width,
                        [=](auto at) { at.set(total, at.get(total) / static_cast<float>(size)); });
          }
        }
      });
}

// Only max reads `x` and `out`: it divides the gradient among the nodes that tie.
inline void pool_backward(In grad, In x, In out, Index node_ptr, int64_t /*nodes*/, int reduce,
                          Out grad_x) {
  const int64_t width = grad.shape[2];
  const Blocks blocks{grad.shape[0], grad.shape[1], kGraphsPerTask};
  const int threads = threads_for(grad_x.shape[0] * grad_x.shape[1] * width);
  const Scratch<float> shares(threads, width);
  parallel_for(blocks.count(), threads, [&](int64_t task, int thread) {
    const auto [k, begin, end] = blocks[task];
    float* share = shares[thread];
    for (int64_t graph = begin; graph < end; ++graph) {
      const int64_t first = node_ptr[graph], last = node_ptr[graph + 1];
      const float *g = grad.row(k, graph), *best = reduce == kMax ? out.row(k, graph) : nullptr;
      fill(share, width, reduce == kSum ? 1 : reduce == kMean ? last - first : 0);
      for (int64_t v = first; best && v < last; ++v) {
        const float* row = x.row(k, v);
        for_vectors(width, [=](auto at) {
          at.set(share, at.get(share) + where(at.get(row) == at.get(best), splat(1)));
        });
      }
      for_vectors(width, [=](auto at) { at.set(share, at.get(g) / at.get(share)); });
      for (int64_t v = first; v < last; ++v) {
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
