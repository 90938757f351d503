#pragma once

namespace moefast::MOEFAST_TARGET {

enum Reduce { kSum, kMean, kMax };  // the order of REDUCTIONS in moefast/ops/_kernel_op.py

}  // namespace moefast::MOEFAST_TARGET
