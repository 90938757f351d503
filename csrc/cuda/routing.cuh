// The routing ops: entmax with a warp for each row, mask statistics with a block for each graph.
// Whoever includes this defines launch(kernel, blocks, arguments...), for blocks of kThreads.
#pragma once

#include "common/correlation.h"
#include "common/entmax.h"
#include "common/kernel.h"

namespace moefast::cuda {

constexpr int kWarps = kThreads / 32;

// Every lane gets the same bits, so the warp's later branches stay uniform.
template <class T>
__device__ T warp_sum(T value) {
  for (int offset = 16; offset; offset /= 2) value += __shfl_xor_sync(~0u, value, offset);
  return value;
}

__device__ inline float warp_max(float value) {
  for (int offset = 16; offset; offset /= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0u, value, offset));
  }
  return value;
}

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warp() { return threadIdx.x / 32; }
__device__ inline int64_t warps_row() { return int64_t{blockIdx.x} * kWarps + warp(); }

__global__ void entmax_kernel(In scores, float a, Out out) {
  const int64_t width = scores.shape[1];
  if (warps_row() >= scores.shape[0]) return;
  const float* row = scores.row(warps_row());
  float* p = out.row(warps_row());

  float top = -INFINITY;
  for (int64_t c = lane(); c < width; c += 32)
    top = fmaxf(top, row[c] != row[c] ? INFINITY : row[c]);
  top = warp_max(top);
  if (fabsf(top) == INFINITY) {
    for (int64_t c = lane(); c < width; c += 32) p[c] = top < 0 ? 0 : NAN;
    return;
  }
  const float total = solve_entmax(a, static_cast<float>(width), [&](float t) {
    EntmaxSums sums{};
    for (int64_t c = lane(); c < width; c += 32) p[c] = entmax_term(row[c] - top, a, t, sums);
    return EntmaxSums{warp_sum(sums.p), warp_sum(sums.p_over_w), warp_sum(sums.p_over_w2)};
  });
  for (int64_t c = lane(); c < width; c += 32) p[c] /= total;
}

__global__ void entmax_backward_kernel(In grad, In out, float power, Out grad_scores) {
  const int64_t width = out.shape[1];
  if (warps_row() >= out.shape[0]) return;
  const float *g = grad.row(warps_row()), *p = out.row(warps_row());
  float* r = grad_scores.row(warps_row());
  float total = 0, weighted = 0;
  for (int64_t c = lane(); c < width; c += 32) {
    r[c] = p[c] > 0 ? powf(p[c], power) : p[c];
    total += r[c];
    if (r[c] != 0) weighted += r[c] * g[c];
  }
  weighted = warp_sum(weighted);
  const float mean = weighted / warp_sum(total);
  for (int64_t c = lane(); c < width; c += 32) {
    if (r[c] != 0) r[c] *= g[c] - mean;
  }
}

// The warps share out the experts, and then the pairs of experts.
__global__ void mask_stats_kernel(In mask, Index edge_ptr, Index graph_edge, Out keep_rate,
                                  Out corr, Out rstd) {
  const int64_t graph = blockIdx.x, size = edge_ptr[graph + 1] - edge_ptr[graph];
  const int experts = static_cast<int>(mask.shape[0]);
  const int32_t* edges = graph_edge.data + edge_ptr[graph];
  float *mean = keep_rate.row(graph), *scale = rstd.row(graph);
  const auto average = [&](auto value_at) {
    double total = 0;
    for (int64_t e = lane(); e < size; e += 32) total += value_at(edges[e]);
    return static_cast<float>(warp_sum(total) / (size ? size : 1));
  };
  const auto covariance = [&](int i, float mean_i, int j, float mean_j) {
    return average(
        [&](int32_t e) { return (mask.row(i)[e] - mean_i) * (mask.row(j)[e] - mean_j); });
  };

  for (int k = warp(); k < experts; k += kWarps) {
    const float center = average([&](int32_t e) { return mask.row(k)[e]; });
    const float variance = covariance(k, center, k, center);
    if (lane() == 0) {
      mean[k] = center;
      scale[k] = inverse_deviation(variance);
    }
  }
  __syncthreads();
  for (int i = 0; i < experts; ++i) {
    for (int j = warp(); j <= i; j += kWarps) {
      const float value = covariance(i, mean[i], j, mean[j]) * scale[i] * scale[j];
      if (lane() == 0) corr.row(graph, i)[j] = corr.row(graph, j)[i] = value;
    }
  }
}

__global__ void mask_stats_backward_kernel(In grad_keep_rate, In grad_corr, In mask, In keep_rate,
                                           In corr, In rstd, Index edge_ptr, Index graph_edge,
                                           Out grad_mask) {
  const int64_t graph = blockIdx.x, size = edge_ptr[graph + 1] - edge_ptr[graph];
  const int experts = static_cast<int>(mask.shape[0]);
  const float *mean = keep_rate.row(graph), *scale = rstd.row(graph);
  for (int64_t item = threadIdx.x; item < experts * size; item += kThreads) {
    const int i = static_cast<int>(item / size);
    const int32_t e = graph_edge[edge_ptr[graph] + item % size];
    float total = grad_keep_rate.row(graph)[i];
    for (int j = 0; j < experts; ++j) {
      const float weight =
          correlation_weight(grad_corr.row(graph, 0), corr.row(graph, 0), experts, i, j);
      total += scale[i] * scale[j] * weight * (mask.row(j)[e] - mean[j]);
    }
    grad_mask.row(i)[e] = total / size;
  }
}

inline int64_t blocks_for(In rows) { return (rows.shape[0] + kWarps - 1) / kWarps; }

inline void entmax(In scores, double alpha, Out p) {
  launch(entmax_kernel, blocks_for(scores), scores, entmax_exponent(alpha), p);
}

inline void entmax_backward(In grad, In p, double alpha, Out grad_scores) {
  launch(entmax_backward_kernel, blocks_for(p), grad, p, static_cast<float>(2 - alpha),
         grad_scores);
}

inline void mask_stats(In mask, Index edge_ptr, Index graph_edge, Out keep_rate, Out corr,
                       Out rstd) {
  launch(mask_stats_kernel, keep_rate.shape[0], mask, edge_ptr, graph_edge, keep_rate, corr, rstd);
}

inline void mask_stats_backward(In grad_keep_rate, In grad_corr, In mask, In keep_rate, In corr,
                                In rstd, Index edge_ptr, Index graph_edge, Out grad_mask) {
  launch(mask_stats_backward_kernel, keep_rate.shape[0], grad_keep_rate, grad_corr, mask, keep_rate,
         corr, rstd, edge_ptr, graph_edge, grad_mask);
}

Target target() {
  return {"cuda",
          {{"entmax", run<entmax>},
           {"entmax_backward", run<entmax_backward>},
           {"mask_stats", run<mask_stats>},
           {"mask_stats_backward", run<mask_stats_backward>}}};
}

}  // namespace moefast::cuda
