// The benchmarks' yardstick: multiply-adds on registers alone, as fast as the processor does them.
#pragma once

#include "cpu/simd.h"

namespace moefast::MOEFAST_TARGET {

inline int64_t run_at_peak(int64_t rounds) {
  constexpr int kChains = 12;  // enough to hide each one's latency
  const int threads = thread_count();
  parallel_for(threads, threads, [&](int64_t, int) {
    volatile float opaque = 0.5f;
    const Vec factor = splat(opaque);
    Vec chains[kChains];
    for (Vec& chain : chains) chain = splat(opaque);
    for (int64_t round = 0; round < rounds; ++round) {
      MOEFAST_UNROLL
      for (Vec& chain : chains) chain = mul_add(chain, factor, factor);
    }
    MOEFAST_UNROLL
    for (const Vec& chain : chains) opaque = sum(chain);
  });
  return threads * rounds * kChains * kLanes;
}

}  // namespace moefast::MOEFAST_TARGET
