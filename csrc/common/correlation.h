// Pearson correlation from covariances, and its gradient.
#pragma once

#include <cmath>

#include "common/host_device.h"

namespace moefast {

// Zero for a constant mask, which then has no correlation and no gradient.
MOEFAST_HOST_DEVICE float inverse_deviation(float variance) {
  return variance <= 1e-12f ? 0 : 1 / sqrtf(variance);
}

// With u the standardised masks of a graph of n edges, the gradient of mask i is
//   inverse_deviation_i / n * sum_j correlation_weight(i, j) u_j.
MOEFAST_HOST_DEVICE float correlation_weight(const float* grad, const float* corr, int experts,
                                             int i, int j) {
  if (i != j) return grad[i * experts + j] + grad[j * experts + i];
  float own = 0;
  for (int other = 0; other < experts; ++other) {
    if (other != i) {
      own -= (grad[i * experts + other] + grad[other * experts + i]) * corr[i * experts + other];
    }
  }
  return own;
}

}  // namespace moefast
