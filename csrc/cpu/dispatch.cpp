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

std::vector<Target> supported_targets() {
  std::vector<Target> targets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")) {
    if (__builtin_cpu_supports("avx512f")) targets.push_back(avx512::target());
    targets.push_back(avx2::target());
  }
#elif defined(__aarch64__)
  targets.push_back(neon::target());
#endif
  targets.push_back(portable::target());
  return targets;
}

}  // namespace moefast
