// How kernels receive their arguments, and the table from which one is picked.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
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
  template <class U, class = std::enable_if_t<std::is_same_v<U, const T>>>
  operator Array<U>() const {
    return {data, {shape[0], shape[1], shape[2], shape[3]}};
  }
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

// A batch's edges, and their numbers grouped by target and by source.
struct Adjacency {
  using Fields = std::tuple<Index, Index, Index, Index, Index, Index>;
  Index source, target, in_ptr, in_edge, out_ptr, out_edge;
};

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

template <class T, class = void>
constexpr bool kIsGroup = false;
template <class T>
constexpr bool kIsGroup<T, std::void_t<typename T::Fields>> = true;

// Hands out arguments in order. A struct that lists its `Fields` takes one for each of them.
class ArgumentReader {
 public:
  explicit ArgumentReader(const Arguments& arguments) : arguments_(arguments) {}

  template <class... Ts>
  std::tuple<Ts...> read(std::tuple<Ts...>*) {
    return {next<Ts>()...};
  }

  void expect(bool at_end) const {
    if (at_end != (position_ == arguments_.size())) {
      throw std::invalid_argument("wrong number of arguments: rebuild moefast's extension");
    }
  }

 private:
  template <class T>
  T next() {
    if constexpr (kIsGroup<T>) {
      return std::apply([](auto... fields) { return T{fields...}; },
                        read(static_cast<typename T::Fields*>(nullptr)));
    } else {
      expect(false);
      return convert<T>(arguments_[position_++]);
    }
  }

  const Arguments& arguments_;
  size_t position_ = 0;
};

template <class... Parameters>
void apply(void (*function)(Parameters...), const Arguments& arguments) {
  ArgumentReader reader(arguments);
  const auto values = reader.read(static_cast<std::tuple<Parameters...>*>(nullptr));
  reader.expect(true);
  std::apply(function, values);
}

template <auto function>
void run(const Arguments& arguments) {
  moefast::apply(function, arguments);
}

struct Kernel {
  const char* name;
  void (*run)(const Arguments&);
};

// The kernels compiled for one instruction set. Every target lists them in the same order.
struct Target {
  std::string name;
  std::vector<Kernel> kernels;
  int64_t (*run_at_peak)(int64_t rounds) = nullptr;  // returns the multiply-adds that it did
};

// The targets that this processor can run, fastest first.
std::vector<Target> supported_targets();

}  // namespace moefast
