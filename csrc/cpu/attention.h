// GAT's attention: the softmax, over each node's incoming edges, of
// LeakyReLU(source_score + target_score + edge_score).
#pragma once

#include "cpu/aggregate.h"
#include "cpu/simd_math.h"

namespace moefast::MOEFAST_TARGET {

struct EdgeScores {
  In source_score, target_score, edge_score;
  Index source;

  float along(int64_t k, int64_t e, int64_t v) const {
    const float ends = source_score.row(k)[source[e]] + target_score.row(k)[v];
    return edge_score ? ends + edge_score.row(k)[e] : ends;
  }
};

inline void attention(In source_score, In target_score, In edge_score, Index source,
                      Index /*target*/, Index in_ptr, Index in_edge, Index /*out_ptr*/,
                      Index /*out_edge*/, float slope, Out out) {
  const int64_t experts = out.shape[0], edges = out.shape[1];
  const EdgeScores scores{source_score, target_score, edge_score, source};
  const Blocks blocks{experts, source_score.shape[1], 4 * kNodesPerTask};
  // In the order of the targets a block's scores are adjacent, so exp takes whole vectors.
  const Scratch<float> sorted(experts, edges);
  parallel_for(blocks.count(), threads_for(experts * edges * 8), [&](int64_t task, int) {
    const auto [k, begin, end] = blocks[task];
    float* values = sorted[k];
    for (int64_t v = begin; v < end; ++v) {
      float largest = -kInfinity;
      for (int64_t i = in_ptr[v]; i < in_ptr[v + 1]; ++i) {
        const float score = scores.along(k, in_edge[i], v);
        values[i] = std::max(score, 0.0f) + slope * std::min(score, 0.0f);
        largest = std::max(largest, values[i]);
      }
      for (int64_t i = in_ptr[v]; i < in_ptr[v + 1]; ++i) values[i] -= largest;
    }
    float* block = values + in_ptr[begin];
    for_vectors(in_ptr[end] - in_ptr[begin], [=](auto at) {
      const Vec x = at.get(block);
      at.set(block, where(x == x, exp(x), x));
    });
    for (int64_t v = begin; v < end; ++v) {
      const double total = std::accumulate(values + in_ptr[v], values + in_ptr[v + 1], 0.0);
      const double share = 1 / total;
      for (int64_t i = in_ptr[v]; i < in_ptr[v + 1]; ++i) {
        out.row(k)[in_edge[i]] = static_cast<float>(values[i] * share);
      }
    }
  });
}

inline void attention_backward(In grad, In weights, In source_score, In target_score, In edge_score,
                               Index source, Index /*target*/, Index in_ptr, Index in_edge,
                               Index out_ptr, Index out_edge, float slope, Out grad_source,
                               Out grad_target, Out grad_edge) {
  const EdgeScores scores{source_score, target_score, edge_score, source};
  const Blocks blocks{grad.shape[0], source_score.shape[1], 4 * kNodesPerTask};
  const int threads = threads_for(grad.shape[0] * grad.shape[1] * 8);
  parallel_for(blocks.count(), threads, [&](int64_t task, int) {
    const auto [k, begin, end] = blocks[task];
    const float *g = grad.row(k), *weight = weights.row(k);
    for (int64_t v = begin; v < end; ++v) {
      double mean = 0, total = 0;
      for (int64_t i = in_ptr[v]; i < in_ptr[v + 1]; ++i) {
        mean += double{weight[in_edge[i]]} * g[in_edge[i]];
      }
      for (int64_t i = in_ptr[v]; i < in_ptr[v + 1]; ++i) {
        const int64_t e = in_edge[i];
        const float factors[] = {slope, 1};  // a branch on the sign would be mispredicted
        total += grad_edge.row(k)[e] =
            weight[e] * static_cast<float>(g[e] - mean) * factors[scores.along(k, e, v) > 0];
      }
      grad_target.row(k)[v] = static_cast<float>(total);
    }
  });
  parallel_for(blocks.count(), threads, [&](int64_t task, int) {
    const auto [k, begin, end] = blocks[task];
    for (int64_t v = begin; v < end; ++v) {
      double total = 0;
      for (int64_t i = out_ptr[v]; i < out_ptr[v + 1]; ++i) total += grad_edge.row(k)[out_edge[i]];
      grad_source.row(k)[v] = static_cast<float>(total);
    }
  });
}

}  // namespace moefast::MOEFAST_TARGET
