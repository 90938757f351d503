// Reads tensors' addresses and shapes through Python. No PyTorch header or library is involved, so
// one build serves every PyTorch version. Shapes and indices are checked ahead of every back end.
#pragma once

#include <pybind11/pybind11.h>

#include "common/kernel.h"

namespace moefast {

namespace py = pybind11;

class TorchReader {
 public:
  // `on_device` names the tensors' attribute that must be true, such as is_cpu.
  explicit TorchReader(const char* on_device) : on_device_(name(on_device)) {}

  Arguments read(const py::args& values) const {
    Arguments arguments;
    arguments.reserve(values.size());
    for (py::handle value : values) arguments.push_back(read_one(value));
    return arguments;
  }

 private:
  Argument read_one(py::handle value) const {
    Argument argument;
    if (value.is_none()) return argument;
    if (PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr())) {
      argument.type = Type::kNumber;
      argument.number = value.cast<double>();
      return argument;
    }
    const py::object dtype = value.attr(dtype_);
    const py::tuple shape = value.attr(shape_);
    if (!(dtype.is(float32_) || dtype.is(int32_) || dtype.is(int64_)) || shape.size() > kMaxDims ||
        !value.attr(on_device_).cast<bool>() || !value.attr(is_contiguous_)().cast<bool>()) {
      throw py::type_error(
          "a kernel takes contiguous float32, int32 and int64 tensors on its device");
    }
    argument.type = dtype.is(float32_) ? Type::kFloat32
                    : dtype.is(int32_) ? Type::kInt32
                                       : Type::kInt64;
    bool empty = false;
    for (size_t d = 0; d < shape.size(); ++d) {
      empty |= (argument.array.shape[d] = shape[d].cast<int64_t>()) == 0;
    }
    if (empty) return argument;
    argument.array.data = reinterpret_cast<void**>(value.attr(data_ptr_)().cast<uintptr_t>());
    if (!argument.array.data) throw py::type_error("a kernel takes tensors that have memory");
    return argument;
  }

  static py::object name(const char* text) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
  }

  py::module_ torch_ = py::module_::import("torch");
  py::object float32_ = torch_.attr("float32"), int32_ = torch_.attr("int32");
  py::object int64_ = torch_.attr("int64");
  py::object dtype_ = name("dtype"), shape_ = name("shape"), on_device_;
  py::object is_contiguous_ = name("is_contiguous"), data_ptr_ = name("data_ptr");
};

}  // namespace moefast
