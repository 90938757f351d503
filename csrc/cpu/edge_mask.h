// The experts' edge MLP from projected nodes [N, K, 2, M], fused with Gumbel-sigmoid.
// No tensor of one hidden vector per edge exists in either direction.
#pragma once

#include "cpu/simd.h"

namespace moefast::MOEFAST_TARGET {

enum End { kSource, kTarget };

template <class T>
T* projection(Array<T> projected, int64_t node, int64_t k, int end) {
  return projected.data + ((node * projected.shape[1] + k) * 2 + end) * projected.shape[3];
}

inline void edge_noise(Seed seed, Index rows, int64_t experts, int64_t column, bool logistic,
                       Out noise) {
  const Blocks blocks{experts, rows.shape[0], 1024};
  parallel_for(blocks.count(), threads_for(experts * rows.shape[0] * 32), [&](int64_t task, int) {
    const auto [k, begin, end] = blocks[task];
    for (int64_t e = begin; e < end; ++e) {
      noise.row(k)[e] = mask_noise(row_key(seed[0], k, rows[e]), column, logistic);
    }
  });
}

// The layers of the edge MLP that follow the projection.
struct EdgeScorer {
  using Fields = std::tuple<In, In, In>;
  In b1, w2, b2;
};

// Without `noise` or `seed` only the logits are written. `slope` is d mask / d logit.
struct MaskResults {
  using Fields = std::tuple<Out, Out, Out>;
  Out logits, mask, slope;
};

// `active` [K, E, words], if given, marks each edge's hidden units that are not zero.
inline void score_edges(In projected, EdgeScorer scorer, In noise, Seed seed,
                        const Adjacency& graph, float tau, bool hard, MaskResults scores,
                        Array<int64_t> active) {
  const In b1 = scorer.b1, w2 = scorer.w2, b2 = scorer.b2;
  const Out logits = scores.logits, mask = scores.mask, slope = scores.slope;
  const Index source = graph.source, target = graph.target;
  const int64_t experts = logits.shape[0], edges = logits.shape[1], width = projected.shape[3];
  const Blocks blocks{1, edges, 64};
  parallel_for(blocks.count(), threads_for(experts * edges * (width + 64)), [&](int64_t task, int) {
    const Block block = blocks[task];
    for (int64_t k = 0; k < experts; ++k) {
      const float *bias = b1.row(k), *weight = w2.row(k);
      for (int64_t e = block.begin; e < block.end; ++e) {
        const float* from = projection(projected, source[e], k, kSource);
        const float* to = projection(projected, target[e], k, kTarget);
        Vec even{}, odd{};
        for (int64_t first = 0; first < width; first += kWord) {
          uint64_t nonzero = 0;
          for_vectors(std::min(kWord, width - first), [&](auto at) {
            const Vec hidden =
                relu(at.get(from + first) + at.get(to + first) + at.get(bias + first));
            const Vec next = mul_add(hidden, at.get(weight + first), even);
            even = odd;
            odd = next;
            nonzero |= nonzero_bits(hidden) << at.column;
          });
          if (active) active.row(k, e)[first / kWord] = static_cast<int64_t>(nonzero);
        }
        logits.row(k)[e] = sum(even + odd) + b2[k];
      }
      for (int64_t e = block.begin; mask && e < block.end; ++e) {
        const float g = noise ? noise.row(k)[e] : mask_noise(row_key(seed[0], k, e), 0, false);
        const float score = (logits.row(k)[e] + g) / tau;
        const float odds = expf(-fabsf(score)), larger = 1 / (1 + odds), smaller = odds * larger;
        const float soft = score > 0 ? larger : smaller;
        mask.row(k)[e] = hard && score == score ? score > 0 : soft;
        slope.row(k)[e] = larger * smaller / tau;
      }
    }
  });
}

inline void edge_mask(In projected, EdgeScorer scorer, In noise, Seed seed, Adjacency graph,
                      float tau, bool hard, MaskResults scores) {
  score_edges(projected, scorer, noise, seed, graph, tau, hard, scores, {});
}

inline void edge_mask_backward(In grad, In projected, In b1, In w2, Adjacency graph,
                               Out grad_projected, Out grad_b1, Out grad_w2) {
  const int64_t nodes = projected.shape[0], experts = projected.shape[1];
  const int64_t width = projected.shape[3];
  const Blocks blocks{1, nodes, 32};
  const int64_t parts = blocks.count();
  const int threads = threads_for(experts * (nodes + graph.source.shape[0]) * width);
  const Scratch<float> b1_sums(experts * parts, width), w2_sums(experts * parts, width);

  // The gradient of one node's projection for one end, summed over the edges at that end.
  const auto gather = [&](auto end, int64_t v, int64_t k, float* w2_sum) {
    const Index &ptr = end == kSource ? graph.out_ptr : graph.in_ptr,
                &edge = end == kSource ? graph.out_edge : graph.in_edge;
    const Index& neighbour = end == kSource ? graph.target : graph.source;
    const float *own = projection(projected, v, k, end), *bias = b1.row(k), *weight = w2.row(k);
    float* total = projection(grad_projected, v, k, end);
    fill(total, width, 0);
    for (int64_t i = ptr[v]; i < ptr[v + 1]; ++i) {
      const float* other = projection(projected, neighbour[edge[i]], k, 1 - end);
      const Vec g = splat(grad.row(k)[edge[i]]);
      for_vectors(width, [=](auto at) {
        const Vec hidden = at.get(own) + at.get(other) + at.get(bias);
        const Vec active = where(~(hidden <= 0), g);
        at.set(total, mul_add(active, at.get(weight), at.get(total)));
        if (end == kSource) at.set(w2_sum, mul_add(active, hidden, at.get(w2_sum)));
      });
    }
    return total;
  };
  parallel_for(parts, threads, [&](int64_t task, int) {
    const Block block = blocks[task];
    for (int64_t k = 0; k < experts; ++k) {
      fill(b1_sums[k * parts + task], width, 0);
      fill(w2_sums[k * parts + task], width, 0);
    }
    for (int64_t v = block.begin; v < block.end; ++v) {
      for (int64_t k = 0; k < experts; ++k) {
        const int64_t part = k * parts + task;
        const float* total = gather(std::integral_constant<int, kSource>{}, v, k, w2_sums[part]);
        add_scaled(total, 1, width, b1_sums[part]);
        gather(std::integral_constant<int, kTarget>{}, v, k, nullptr);
      }
    }
  });
  parallel_for(experts, threads, [&](int64_t k, int) {
    sum_partials(b1_sums, k * parts, parts, 0, width, grad_b1.row(k));
    sum_partials(w2_sums, k * parts, parts, 0, width, grad_w2.row(k));
  });
}

}  // namespace moefast::MOEFAST_TARGET
