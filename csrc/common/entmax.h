// The root of entmax's normalisation, for a row whose maximum has been subtracted.
//
// With a = alpha - 1 and t the logarithm of the largest probability,
//   w_k = 1 + a s_k exp(-a t),   p_k = exp(t + log(w_k) / a) where w_k > 0.
// Unlike the usual threshold, t stays well conditioned near softmax and at large alpha.
#pragma once

#include <cmath>

#include "common/host_device.h"

namespace moefast {

struct EntmaxSums {
  float p, p_over_w, p_over_w2;
};

// At this floor the formula above is softmax to within rounding.
MOEFAST_HOST_DEVICE float entmax_exponent(double alpha) {
  return fmaxf(static_cast<float>(alpha - 1), 1e-12f);
}

// The factor on s_k in w_k.
MOEFAST_HOST_DEVICE float entmax_slope(float a, float t) { return fminf(a * expf(-a * t), 1e38f); }

// One score's probability at t, which is also added to `sums`.
MOEFAST_HOST_DEVICE float entmax_term(float score, float a, float t, EntmaxSums& sums) {
  const float step = score * entmax_slope(a, t);
  if (!(step > -1)) return 0;
  const float w = 1 + step, p = expf(t + log1pf(step) / a);
  sums.p += p;
  sums.p_over_w += p / w;
  sums.p_over_w2 += p / (w * w);
  return p;
}

// Halley steps inside a bisection bracket. `sums(t)` sums over the row's support; its last call
// is at the root, and its sum of p is returned.
template <class Sums>
MOEFAST_HOST_DEVICE float solve_entmax(float a, float size, Sums sums) {
  constexpr int kHalleyRounds = 8, kMaxRounds = 64;
  constexpr float kTolerance = 3e-7f;
  float low = -logf(size) - 1e-3f, high = 0, t = 0;
  for (int round = 1;; ++round) {
    const EntmaxSums s = sums(t);
    const float excess = s.p - 1;
    if (!(fabsf(excess) > kTolerance) || round == kMaxRounds) return s.p;
    (excess > 0 ? high : low) = t;
    // The step is on log(sum p), which is linear in t for softmax.
    const float f = logf(s.p), f1 = s.p_over_w / s.p;
    const float f2 = ((1 - a) * s.p_over_w2 + a * s.p_over_w) / s.p - f1 * f1;
    float next = t - 2 * f * f1 / (2 * f1 * f1 - f * f2);
    if (round > kHalleyRounds || !(next > low && next < high)) next = 0.5f * (low + high);
    if (next == low || next == high) return s.p;
    t = next;
  }
}

}  // namespace moefast
