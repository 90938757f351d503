// Each graph's keep rates and the Pearson correlation of its experts' masks.
// Graphs have few edges, so the vectors run across the experts.
#pragma once

#include "cpu/transpose.h"

namespace moefast::MOEFAST_TARGET {

constexpr int64_t kEdgesPerChunk = 128;  // float sums stay this short; chunks add in double

// A graph's edges are listed in rising order, and in PyG's batches without gaps.
inline bool consecutive(const int32_t* edges, int64_t count) {
  return edges[count - 1] - edges[0] == count - 1;
}

// Each thread's copy of some edges' masks, one row of experts for each edge.
class MaskChunks {
 public:
  MaskChunks(In mask, int threads)
      : stride(round_up(mask.shape[0], kLanes)),
        mask_(mask),
        rows_(threads, kEdgesPerChunk * stride) {
    for (int thread = 0; thread < threads; ++thread)
      fill(rows_[thread], kEdgesPerChunk * stride, 0);
  }

  // Calls body(rows, edges, count) for each chunk of a graph, with `origin` subtracted.
  template <class Body>
  void for_chunks(const int32_t* edges, int64_t size, const float* origin, int thread,
                  Body body) const {
    float* rows = rows_[thread];
    for (int64_t first = 0; first < size; first += kEdgesPerChunk, edges += kEdgesPerChunk) {
      const int64_t count = std::min(kEdgesPerChunk, size - first), step = stride;
      if (consecutive(edges, count)) {
        transpose(mask_.data + edges[0], mask_.shape[1], mask_.shape[0], count, rows, step);
      } else {
        for (int64_t k = 0; k < mask_.shape[0]; ++k) {
          for (int64_t e = 0; e < count; ++e) rows[e * step + k] = mask_.row(k)[edges[e]];
        }
      }
      for_vectors(mask_.shape[0], [=](auto at) {
        const Vec center = at.get(origin);
        for (float* row = rows + at.column; row < rows + count * step; row += step) {
          store(row, load(row) - center);
        }
      });
      body(rows, edges, count);
    }
  }

  const int64_t stride;

 private:
  In mask_;
  Scratch<float> rows_;
};

MOEFAST_INLINE void add_lanes(Vec v, double* totals) {
  float lanes[kLanes];
  store(lanes, v);
  for (int lane = 0; lane < kLanes; ++lane) totals[lane] += lanes[lane];
}

constexpr int64_t kStatsPerTask = 16;

inline void mask_stats(In mask, Index edge_ptr, Index graph_edge, Out keep_rate, Out corr,
                       Out rstd) {
  const int64_t experts = mask.shape[0];
  const int threads = threads_for(experts * (experts + 8) * mask.shape[1] / 8);
  const MaskChunks chunks(mask, threads);
  const int64_t stride = chunks.stride;
  const Scratch<double> totals(threads, experts * stride);
  const Blocks blocks{1, experts ? keep_rate.shape[0] : 0, kStatsPerTask};
  parallel_for(blocks.count(), threads, [&](int64_t task, int thread) {
    for (int64_t graph = blocks[task].begin, end = blocks[task].end; graph < end; ++graph) {
      const int32_t* edges = graph_edge.data + edge_ptr[graph];
      const int64_t size = edge_ptr[graph + 1] - edge_ptr[graph];
      const double share = 1.0 / std::max<int64_t>(size, 1);
      float *mean = keep_rate.row(graph), *scale = rstd.row(graph);
      double* total = totals[thread];

      // Summed around the first edge's value, a constant mask has exactly no variance.
      const bool in_a_row = size && size <= kEdgesPerChunk && consecutive(edges, size);
      for (int64_t k = 0; k < experts; ++k) {
        const float *values = mask.row(k), origin = size ? values[edges[0]] : 0;
        Vec lanes{};
        double rest = 0;
        for_vectors(in_a_row ? size : 0,
                    [&](auto at) { lanes += at.valid_or(at.get(values + edges[0]) - origin, 0); });
        for (int64_t e = 0; !in_a_row && e < size; ++e) rest += values[edges[e]] - origin;
        mean[k] = static_cast<float>((rest + sum(lanes) + double{origin} * size) * share);
      }

      std::fill_n(total, experts * stride, 0);
      chunks.for_chunks(edges, size, mean, thread, [=](float* rows, auto, int64_t count) {
        for (int64_t i = 0; i < experts; i += 4) {  // four chains hide the latency
          for (int64_t c = 0; c <= i; c += kLanes) {
            Vec products[4] = {};
            for (const float* row = rows; row < rows + count * stride; row += stride) {
              MOEFAST_UNROLL
              for (int r = 0; r < 4; ++r) {
                products[r] = mul_add(splat(row[i + r]), load(row + c), products[r]);
              }
            }
            for (int64_t r = 0; r < std::min<int64_t>(4, experts - i); ++r) {
              add_lanes(products[r], total + (i + r) * stride + c);
            }
          }
        }
      });
      float* matrix = corr.row(graph, 0);
      for (int64_t i = 0; i < experts; ++i) {
        scale[i] = inverse_deviation(static_cast<float>(total[i * stride + i] * share));
        for (int64_t j = 0; j <= i; ++j) {
          matrix[i * experts + j] = matrix[j * experts + i] =
              static_cast<float>(total[i * stride + j] * share * scale[i] * scale[j]);
        }
      }
    }
  });
}

inline void mask_stats_backward(In grad_keep_rate, In grad_corr, In mask, In keep_rate, In corr,
                                In rstd, Index edge_ptr, Index graph_edge, Out grad_mask) {
  const int experts = static_cast<int>(mask.shape[0]);
  const int threads = threads_for(experts * (experts + 8) * mask.shape[1] / 8);
  const MaskChunks chunks(mask, threads);
  const int64_t stride = chunks.stride;
  const Scratch<float> weights(threads, experts * stride),
      results(threads, kEdgesPerChunk * kLanes);
  const Blocks blocks{1, experts ? keep_rate.shape[0] : 0, kStatsPerTask};
  parallel_for(blocks.count(), threads, [&](int64_t task, int thread) {
    float *weight = weights[thread], *result = results[thread];
    fill(weight, experts * stride, 0);
    for (int64_t graph = blocks[task].begin, end = blocks[task].end; graph < end; ++graph) {
      const int64_t size = edge_ptr[graph + 1] - edge_ptr[graph];
      const float *scale = rstd.row(graph), *g = grad_corr.row(graph, 0), *r = corr.row(graph, 0);
      const float *offset = grad_keep_rate.row(graph), share = 1.0f / std::max<int64_t>(size, 1);
      transpose(g, experts, experts, experts, weight, stride);
      for (int i = 0; i < experts; ++i) {  // correlation_weight, a row at a time
        float* row = weight + i * stride;
        Vec own{};
        for_vectors(experts, [&](auto at) {
          const uint32_t diagonal =
              i - at.column < kLanes && i >= at.column ? 1u << (i - at.column) : 0;
          const Vec both =
              where(~lanes_of(diagonal), load(row + at.column) + at.get(g + i * experts));
          own = mul_add(at.valid_or(both, 0), at.get(r + i * experts), own);
          store(row + at.column, both * at.get(scale) * scale[i]);
        });
        row[i] = -sum(own) * scale[i] * scale[i];
      }
      const auto write = [=](const float* rows, const int32_t* edges, int64_t count) {
        for_vectors(experts, [=](auto at) {
          for (int64_t e = 0; e < count; e += 4) {  // rows past `count` are computed, not used
            Vec total[4] = {at.get(offset), at.get(offset), at.get(offset), at.get(offset)};
            for (int j = 0; j < experts; ++j) {
              const Vec w = load(weight + j * stride + at.column);
              MOEFAST_UNROLL
              for (int c = 0; c < 4; ++c) {
                total[c] = mul_add(splat(rows[(e + c) * stride + j]), w, total[c]);
              }
            }
            MOEFAST_UNROLL
            for (int c = 0; c < 4; ++c) store(result + (e + c) * kLanes, total[c] * share);
          }
          const int64_t lanes = std::min<int64_t>(kLanes, experts - at.column);
          if (consecutive(edges, count)) {
            return transpose(result, kLanes, count, lanes, grad_mask.row(at.column) + edges[0],
                             grad_mask.shape[1]);
          }
          for (int64_t lane = 0; lane < lanes; ++lane) {
            float* out = grad_mask.row(at.column + lane);
            for (int64_t e = 0; e < count; ++e) out[edges[e]] = result[e * kLanes + lane];
          }
        });
      };
      chunks.for_chunks(graph_edge.data + edge_ptr[graph], size, keep_rate.row(graph), thread,
                        write);
    }
  });
}

}  // namespace moefast::MOEFAST_TARGET
