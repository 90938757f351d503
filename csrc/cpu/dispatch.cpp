#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "common/kernel.h"

namespace moefast {

#define MOEFAST_DECLARE(name) \
  namespace name {            \
  Target target();            \
  }
MOEFAST_DECLARE(avx512)
MOEFAST_DECLARE(avx2)
MOEFAST_DECLARE(neon)
MOEFAST_DECLARE(portable)

#if defined(__x86_64__)
// Zen 4 runs a 512-bit instruction in two halves, and skips zeros faster with AVX2.
static bool halves_wide_vectors() {
  constexpr unsigned kZen4Family = 0x19;
  unsigned version = 0, unused;
  __get_cpuid(1, &version, &unused, &unused, &unused);
  return __builtin_cpu_is("amd") && (version >> 8 & 0xF) + (version >> 20 & 0xFF) == kZen4Family;
}
#endif

std::vector<Target> supported_targets() {
  std::vector<Target> targets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")) {
    targets.push_back(avx2::target());
    if (__builtin_cpu_supports("avx512f")) {
      targets.insert(halves_wide_vectors() ? targets.end() : targets.begin(), avx512::target());
    }
  }
#elif defined(__aarch64__)
  targets.push_back(neon::target());
#endif
  targets.push_back(portable::target());
  return targets;
}

}  // namespace moefast
