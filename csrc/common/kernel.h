// How kernels receive their arguments, and the table from which one is picked.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/host_device.h"

namespace moefast {

constexpr int kMaxDims = 4;

// A contiguous tensor that the caller owns. An optional one that is absent has no data.
template <class T>
struct Array {
  T* data = nullptr;
  int64_t shape[kMaxDims] = {};

  MOEFAST_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MOEFAST_HOST_DEVICE T& operator[](int64_t i) const { return data[i]; }
  MOEFAST_HOST_DEVICE T* row(int64_t i) const { return data + i * shape[1]; }
  // Row i of expert k in [K, N, F]. A first dimension of 1 is shared by all experts.
  MOEFAST_HOST_DEVICE T* row(int64_t k, int64_t i) const {
    return data + ((shape[0] == 1 ? 0 : k) * shape[1] + i) * shape[2];
  }
};

using In = Array<const float>;
using Out = Array<float>;
using Index = Array<const int32_t>;
using Seed = Array<const int64_t>;

enum class Type { kNone, kNumber, kFloat32, kInt32, kInt64 };

struct Argument {
  Type type = Type::kNone;
  double number = 0;
  Array<void*> array;
};

template <class T>
constexpr Type kTypeOf = std::is_same_v<T, float>     ? Type::kFloat32
                         : std::is_same_v<T, int32_t> ? Type::kInt32
                                                      : Type::kInt64;

template <class T>
T convert(const Argument& argument) {
  if constexpr (std::is_arithmetic_v<T>) {
    if (argument.type != Type::kNumber) throw std::invalid_argument("expected a number");
    return static_cast<T>(argument.number);
  } else {
    T array;
    using Element = std::remove_cv_t<std::remove_pointer_t<decltype(array.data)>>;
    if (argument.type != Type::kNone && argument.type != kTypeOf<Element>) {
      throw std::invalid_argument("a tensor has the wrong dtype");
    }
    array.data = reinterpret_cast<Element*>(argument.array.data);
    for (int d = 0; d < kMaxDims; ++d) array.shape[d] = argument.array.shape[d];
    return array;
  }
}

using Arguments = std::vector<Argument>;

template <class... Parameters, size_t... I>
void unpack(void (*function)(Parameters...), const Arguments& arguments,
            std::index_sequence<I...>) {
  function(convert<Parameters>(arguments[I])...);
}

template <class... Parameters>
void apply(void (*function)(Parameters...), const Arguments& arguments) {
  if (arguments.size() != sizeof...(Parameters)) {
    throw std::invalid_argument("wrong number of arguments: rebuild moefast's extension");
  }
  unpack(function, arguments, std::index_sequence_for<Parameters...>{});
}

template <auto function>
void run(const Arguments& arguments) {
  apply(function, arguments);
}

struct Kernel {
  const char* name;
  void (*run)(const Arguments&);
};

// The kernels compiled for one instruction set. Every target lists them in the same order.
struct Target {
  std::string name;
  std::vector<Kernel> kernels;
};

// The targets that this processor can run, fastest first.
std::vector<Target> supported_targets();

}  // namespace moefast
