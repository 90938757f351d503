// Sums, exp and log on vectors, to about one unit in the last place.
#pragma once

#include "cpu/simd.h"

namespace moefast::MOEFAST_TARGET {

constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // n * kLn2High is exact

// A sum in double precision, for terms of very different sizes.
class ExactSum {
 public:
  MOEFAST_INLINE void add(Vec v) {
    for (int i = 0; i < kLanes; ++i) lanes_[i] += v[i];
  }
  MOEFAST_INLINE double value() const { return std::accumulate(lanes_, lanes_ + kLanes, 0.0); }

 private:
  double lanes_[kLanes] = {};
};

// Zero below -87, and capped at exp(88).
MOEFAST_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f;
  const Mask vanishes = x < -87.0f;
  x = where(~vanishes, where(x > 88.0f, splat(88), x));
  const Vec n = (x * 1.44269504f + kRounder) - kRounder;
  const Vec r = (x - n * kLn2High) - n * kLn2Low;
  Vec series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = mul_add(series, r, splat(term));
  }
  return where(~vanishes, series * (Vec)((__builtin_convertvector(n, Mask) + 127) << 23));
}

// log(x) for a normal x > 0. `x_minus_1` is used near 1, where it may be more exact than x.
MOEFAST_INLINE Vec log(Vec x, Vec x_minus_1) {
  const Mask exponent = ((Mask)x - (Mask)splat(0.70710678f)) >> 23;
  const Vec f = where(exponent == 0, x_minus_1, (Vec)((Mask)x - exponent * (1 << 23)) - 1);
  const Vec s = f / (f + 2), s2 = s * s;  // log(1 + f) = 2 atanh(s)
  Vec series = splat(2.0f / 9);
  for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = mul_add(series, s2, splat(term));
  const Vec n = __builtin_convertvector(exponent, Vec);
  return mul_add(n, splat(kLn2High), mul_add(s, series, n * kLn2Low));
}

}  // namespace moefast::MOEFAST_TARGET
