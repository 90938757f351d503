// Standardises each column within groups of rows, which `ptr` and `order` give as for `pool`.
#pragma once

#include "cpu/simd.h"

namespace moefast::MOEFAST_TARGET {

// Calls body(for_rows, 1 / size, group, a, b) for each group; a and b are zeroed rows for sums.
template <class Body>
void for_groups(In x, Index ptr, Index order, Body body) {
  const int64_t width = x.shape[1];
  const int threads = threads_for(x.shape[0] * width);
  const Scratch<float> sums(threads, 2 * width);
  parallel_for(ptr.shape[0] - 1, threads, [&](int64_t group, int thread) {
    const int64_t begin = ptr[group], end = ptr[group + 1];
    const auto for_rows = [&](auto at_column) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t row = order[i];
        for_vectors(width, [=](auto at) { at_column(row, at); });
      }
    };
    fill(sums[thread], 2 * width, 0);
    body(for_rows, 1.0f / std::max<int64_t>(end - begin, 1), group, sums[thread],
         sums[thread] + width);
  });
}

inline void group_norm(In x, Index ptr, Index order, float epsilon, Out out, Out rstd) {
  for_groups(
      x, ptr, order, [=](auto for_rows, float share, int64_t group, float* total, float* squares) {
        const auto centered = [=](int64_t row, auto at) {
          return at.get(x.row(row)) - at.get(total) * share;
        };
        float* scale = rstd.row(group);
        for_rows([=](int64_t row, auto at) { at.set(total, at.get(total) + at.get(x.row(row))); });
        for_rows([=](int64_t row, auto at) {
          const Vec deviation = centered(row, at);
          at.set(squares, mul_add(deviation, deviation, at.get(squares)));
        });
        for (int64_t c = 0; c < x.shape[1]; ++c) scale[c] = 1 / sqrtf(squares[c] * share + epsilon);
        for_rows(
            [=](int64_t row, auto at) { at.set(out.row(row), centered(row, at) * at.get(scale)); });
      });
}

inline void group_norm_backward(In grad, In out, In rstd, Index ptr, Index order, Out grad_x) {
  for_groups(
      grad, ptr, order, [=](auto for_rows, float share, int64_t group, float* total, float* along) {
        for_rows([=](int64_t row, auto at) {
          const Vec g = at.get(grad.row(row));
          at.set(total, at.get(total) + g);
          at.set(along, mul_add(g, at.get(out.row(row)), at.get(along)));
        });
        for_rows([=](int64_t row, auto at) {
          const Vec through_statistics =
              mul_add(at.get(out.row(row)), at.get(along), at.get(total));
          at.set(grad_x.row(row),
                 (at.get(grad.row(row)) - through_statistics * share) * at.get(rstd.row(group)));
        });
      });
}

}  // namespace moefast::MOEFAST_TARGET
