// The counter-based random stream. moefast/reference/random.py is its definition.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/host_device.h"

namespace moefast {

constexpr int kDropoutBits = 24;

constexpr uint64_t kCounterStep = 0x9E3779B97F4A7C15ull;

// Output number `counter` of the SplitMix64 generator that starts at `key`.
MOEFAST_HOST_DEVICE uint64_t draw(uint64_t key, uint64_t counter) {
  uint64_t z = key + (counter + 1) * kCounterStep;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return z ^ (z >> 31);
}

MOEFAST_HOST_DEVICE uint64_t row_key(uint64_t seed, uint64_t expert, uint64_t row) {
  return draw(draw(seed, expert), row);
}

// The seed under which expert `first` has the number 0.
inline int64_t seed_from_expert(uint64_t seed, uint64_t first) {
  return static_cast<int64_t>(seed + first * kCounterStep);
}

// Gumbel or logistic noise.
MOEFAST_HOST_DEVICE float mask_noise(uint64_t key, uint64_t column, bool logistic) {
  const float u = (static_cast<float>(draw(key, column) >> 41) + 0.5f) * 0x1p-23f;
  return logistic ? logf(u / (1 - u)) : -logf(-logf(u));
}

// Which of the 64 columns in `word` survive dropout. Each draw supplies one binary digit of 64
// uniform numbers, most significant first, so a rate of one half takes a single draw.
MOEFAST_HOST_DEVICE uint64_t keep_bits(uint64_t key, uint64_t word, uint32_t threshold) {
  uint64_t above = 0, tied = ~0ull, counter = word * kDropoutBits;
  for (uint32_t digits = threshold << (32 - kDropoutBits); digits && tied; digits <<= 1) {
    const uint64_t ones = draw(key, counter++);
    const uint64_t digit = 0 - static_cast<uint64_t>(digits >> 31);
    above |= tied & ones & ~digit;
    tied &= ~(ones ^ digit);
  }
  return above | tied;
}

}  // namespace moefast
