#pragma once

#include "cpu/simd.h"

namespace moefast::MOEFAST_TARGET {

// The order of KERNEL_REDUCTIONS in moefast/ops/_kernel_op.py.
enum Reduce { kSum, kMean, kMax, kScatterMax };

inline bool is_max(int reduce) { return reduce >= kMax; }

// The count of ties ahead of the first row: PyG's scatter also counts the zero it starts from.
MOEFAST_INLINE Vec initial_ties(int reduce, Vec largest) {
  return reduce == kScatterMax ? where(largest == 0, splat(1)) : Vec{};
}

}  // namespace moefast::MOEFAST_TARGET
