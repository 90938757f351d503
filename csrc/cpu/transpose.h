// Transposes of floats and of bits.
#pragma once

#include "cpu/simd.h"

namespace moefast::MOEFAST_TARGET {

// to [columns, rows] = from [rows, columns]^T, in squares of four.
inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                      float* to, int64_t to_stride) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  const int64_t square_rows = rows / 4 * 4, square_columns = columns / 4 * 4;
  for (int64_t band = 0; band < square_rows; band += kLine) {  // whole cache lines of `to`
    for (int64_t c = 0; c < square_columns; c += 4) {
      // The processor does not follow this many rows by itself, so fetch the next band's.
      const float* next = from + (band + kLine + c % kLine) * from_stride + c / kLine * kLine;
      for (int i = 0; i < 4; ++i) {
        __builtin_prefetch(next + i * from_stride);
        __builtin_prefetch(to + (c + i) * to_stride + band + kLine);
      }
      for (int64_t r = band; r < std::min(band + kLine, square_rows); r += 4) {
        Four v[4];
        MOEFAST_UNROLL
        for (int i = 0; i < 4; ++i) {
          v[i] = *reinterpret_cast<const Four*>(from + (r + i) * from_stride + c);
        }
        MOEFAST_UNROLL
        for (int round = 0; round < 2; ++round) {
          const Four a = v[0], b = v[1], x = v[2], y = v[3];
          v[0] = Four{a[0], x[0], a[1], x[1]};
          v[1] = Four{a[2], x[2], a[3], x[3]};
          v[2] = Four{b[0], y[0], b[1], y[1]};
          v[3] = Four{b[2], y[2], b[3], y[3]};
        }
        MOEFAST_UNROLL
        for (int i = 0; i < 4; ++i) *reinterpret_cast<Four*>(to + (c + i) * to_stride + r) = v[i];
      }
    }
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = r < square_rows ? square_columns : 0; c < columns; ++c) {
      to[c * to_stride + r] = from[r * from_stride + c];
    }
  }
}

// Transposes a 64 x 64 matrix of bits, by swapping ever smaller off-diagonal squares.
inline void transpose_bits(uint64_t* rows) {
  uint64_t low_halves = 0xFFFFFFFFull;
  MOEFAST_UNROLL
  for (int side = 32; side; side /= 2) {
    for (int first = 0; first < kWord; first += 2 * side) {
      for (int r = first; r < first + side; ++r) {
        const uint64_t difference = ((rows[r] >> side) ^ rows[r + side]) & low_halves;
        rows[r] ^= difference << side;
        rows[r + side] ^= difference;
      }
    }
    low_halves ^= low_halves << (side / 2);
  }
}

}  // namespace moefast::MOEFAST_TARGET
