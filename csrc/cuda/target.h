#pragma once

#include "common/kernel.h"

namespace moefast::cuda {

constexpr int kThreads = 128;

Target target();

// The stream on which this thread's kernels launch.
void set_stream(uintptr_t stream);

// Why the kernels cannot run on the current device, such as too old a driver; empty if they can.
std::string load_error();

}  // namespace moefast::cuda
