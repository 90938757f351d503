// alpha-entmax along rows. common/entmax.h explains the parametrisation.
#pragma once

#include "cpu/simd_math.h"

namespace moefast::MOEFAST_TARGET {

inline void entmax_row(const float* scores, int64_t width, float a, float* p) {
  float top = -kInfinity;
  bool has_nan = false;
  for (int64_t c = 0; c < width; ++c) {
    top = std::max(top, scores[c]);
    has_nan |= scores[c] != scores[c];
  }
  if (has_nan || top == kInfinity) return fill(p, width, NAN);
  if (top == -kInfinity) return fill(p, width, 0);

  const auto sums = [=](float t) {
    const float slope = entmax_slope(a, t);
    ExactSum total;
    Vec first{}, second{};
    for_vectors(width, [&](auto at) {
      const Vec step = at.valid_or((at.get(scores) - top) * slope, -1);
      const Mask support = step > -1;
      const Vec w = where(support, step + 1, splat(1));
      const Vec value = where(support, exp(t + log(w, where(support, step)) / a));
      at.set(p, value);
      total.add(value);
      first += value / w;
      second += value / (w * w);
    });
    return EntmaxSums{static_cast<float>(total.value()), sum(first), sum(second)};
  };
  const float total = solve_entmax(a, static_cast<float>(width), sums);
  for_vectors(width, [=](auto at) { at.set(p, at.get(p) / total); });
}

inline Blocks entmax_blocks(In rows) {
  return {1, rows.shape[0], ceil_div(256, rows.shape[1] + 1)};
}

inline void entmax(In scores, double alpha, Out p) {
  const int64_t width = scores.shape[1];
  const Blocks blocks = entmax_blocks(scores);
  parallel_for(blocks.count(), threads_for(scores.shape[0] * width * 128), [&](int64_t task, int) {
    for (int64_t r = blocks[task].begin, end = blocks[task].end; r < end; ++r) {
      entmax_row(scores.row(r), width, entmax_exponent(alpha), p.row(r));
    }
  });
}

inline void entmax_backward(In grad, In p, double alpha, Out grad_scores) {
  const int64_t width = p.shape[1];
  const float power = static_cast<float>(2 - alpha);
  const Blocks blocks = entmax_blocks(p);
  parallel_for(blocks.count(), threads_for(p.shape[0] * width * 32), [&](int64_t task, int) {
    for (int64_t row = blocks[task].begin, end = blocks[task].end; row < end; ++row) {
      const float *g = grad.row(row), *probability = p.row(row);
      float* out = grad_scores.row(row);
      ExactSum total, weighted;
      for_vectors(width, [&](auto at) {
        const Vec value = at.get(probability);
        const Vec r = where(value > 0, exp(power * log(value, value - 1)), value);
        at.set(out, r);
        total.add(r);
        weighted.add(where(r != 0, r * at.get(g)));
      });
      const float mean = static_cast<float>(weighted.value() / total.value());
      for_vectors(width, [=](auto at) {
        at.set(out, where(at.get(out) != 0, at.get(out) * (at.get(g) - mean)));
      });
    }
  });
}

}  // namespace moefast::MOEFAST_TARGET
