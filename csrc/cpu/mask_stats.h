// Each graph's keep rates and the Pearson correlation of its experts' masks.
#pragma once

#include "cpu/simd.h"

namespace moefast::MOEFAST_TARGET {

constexpr int64_t kEdgesPerChunk = 256;  // float sums stay this short; chunks add in double

// Copies the masks of `size` edges, minus their means, into rows of kEdgesPerChunk.
inline void gather_centered(In mask, const int32_t* edges, int64_t size, const float* mean,
                            float* centered) {
  for (int64_t k = 0; k < mask.shape[0]; ++k, centered += kEdgesPerChunk) {
    store(centered + round_up(size, kLanes) - kLanes, Vec{});
    for (int64_t i = 0; i < size; ++i) centered[i] = mask.row(k)[edges[i]] - mean[k];
  }
}

inline void mask_stats(In mask, Index edge_ptr, Index graph_edge, Out keep_rate, Out corr,
                       Out rstd) {
  const int64_t experts = mask.shape[0];
  const int threads = threads_for(experts * (experts + 8) * mask.shape[1] / 4);
  const Scratch<float> chunks(threads, experts * kEdgesPerChunk);
  const Scratch<double> products(threads, experts * experts);
  parallel_for(keep_rate.shape[0], threads, [&](int64_t graph, int thread) {
    const int32_t* edges = graph_edge.data + edge_ptr[graph];
    const int64_t size = edge_ptr[graph + 1] - edge_ptr[graph];
    const double divisor = std::max<int64_t>(size, 1);
    float *mean = keep_rate.row(graph), *scale = rstd.row(graph), *centered = chunks[thread];
    for (int64_t k = 0; k < experts; ++k) {
      double total = 0;
      for (int64_t i = 0; i < size; ++i) total += mask.row(k)[edges[i]];
      mean[k] = static_cast<float>(total / divisor);
    }
    double* product = products[thread];
    std::fill_n(product, experts * experts, 0);
    for (int64_t first = 0; first < size; first += kEdgesPerChunk) {
      const int64_t count = std::min(kEdgesPerChunk, size - first);
      gather_centered(mask, edges + first, count, mean, centered);
      for (int64_t i = 0; i < experts; ++i) {
        for (int64_t j = 0; j <= i; ++j) {
          product[i * experts + j] += dot(centered + i * kEdgesPerChunk,
                                          centered + j * kEdgesPerChunk, round_up(count, kLanes));
        }
      }
    }
    for (int64_t i = 0; i < experts; ++i) {
      scale[i] = inverse_deviation(static_cast<float>(product[i * experts + i] / divisor));
      for (int64_t j = 0; j <= i; ++j) {
        corr.row(graph, i)[j] = corr.row(graph, j)[i] =
            static_cast<float>(product[i * experts + j] / divisor * scale[i] * scale[j]);
      }
    }
  });
}

inline void mask_stats_backward(In grad_keep_rate, In grad_corr, In mask, In keep_rate, In corr,
                                In rstd, Index edge_ptr, Index graph_edge, Out grad_mask) {
  const int experts = static_cast<int>(mask.shape[0]);
  const int threads = threads_for(experts * (experts + 8) * mask.shape[1] / 4);
  const Scratch<float> chunks(threads, experts * kEdgesPerChunk), weights(threads, experts);
  parallel_for(keep_rate.shape[0], threads, [&](int64_t graph, int thread) {
    const int32_t* edges = graph_edge.data + edge_ptr[graph];
    const int64_t size = edge_ptr[graph + 1] - edge_ptr[graph];
    const float* scale = rstd.row(graph);
    float *centered = chunks[thread], *weight = weights[thread], total[kEdgesPerChunk];
    for (int64_t first = 0; first < size; first += kEdgesPerChunk) {
      const int64_t count = std::min(kEdgesPerChunk, size - first);
      gather_centered(mask, edges + first, count, keep_rate.row(graph), centered);
      for (int i = 0; i < experts; ++i) {
        for (int j = 0; j < experts; ++j) {
          weight[j] =
              scale[i] * scale[j] *
              correlation_weight(grad_corr.row(graph, 0), corr.row(graph, 0), experts, i, j);
        }
        for (int64_t c = 0; c < count; c += kLanes) {
          Vec g = splat(grad_keep_rate.row(graph)[i]);
          for (int j = 0; j < experts; ++j) {
            g = mul_add(splat(weight[j]), load(centered + j * kEdgesPerChunk + c), g);
          }
          store(total + c, g / static_cast<float>(size));
        }
        for (int64_t c = 0; c < count; ++c) grad_mask.row(i)[edges[first + c]] = total[c];
      }
    }
  });
}

}  // namespace moefast::MOEFAST_TARGET
