// moefast._C: the CPU kernels, called with tensors' addresses and shapes. No PyTorch header or
// library is involved, so one build serves every PyTorch version. Shapes and indices are checked
// in Python, ahead of every back end.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/kernel.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace py = pybind11;

namespace moefast {
namespace {

class TorchReader {
 public:
  int thread_count() const { return get_num_threads_().cast<int>(); }

  Argument read(py::handle value) const {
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
        !value.attr(is_cpu_).cast<bool>() || !value.attr(is_contiguous_)().cast<bool>()) {
      throw py::type_error("a kernel takes contiguous float32, int32 and int64 CPU tensors");
    }
    argument.type = dtype.is(float32_) ? Type::kFloat32
                    : dtype.is(int32_) ? Type::kInt32
                                       : Type::kInt64;
    bool empty = false;
    for (size_t d = 0; d < shape.size(); ++d) {
      empty |= (argument.array.shape[d] = shape[d].cast<int64_t>()) == 0;
    }
    if (!empty)
      argument.array.data = reinterpret_cast<void**>(value.attr(data_ptr_)().cast<uintptr_t>());
    return argument;
  }

 private:
  static py::object name(const char* text) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
  }

  py::module_ torch_ = py::module_::import("torch");
  py::object float32_ = torch_.attr("float32"), int32_ = torch_.attr("int32");
  py::object int64_ = torch_.attr("int64"), get_num_threads_ = torch_.attr("get_num_threads");
  py::object dtype_ = name("dtype"), shape_ = name("shape"), is_cpu_ = name("is_cpu");
  py::object is_contiguous_ = name("is_contiguous"), data_ptr_ = name("data_ptr");
};

}  // namespace
}  // namespace moefast

PYBIND11_MODULE(_C, module) {
  using namespace moefast;
  const TorchReader* torch = new TorchReader;  // never freed: it would outlive the interpreter

  py::dict targets;
  for (const Target& target : supported_targets()) {
    py::dict kernels;
    for (const Kernel& kernel : target.kernels) {
      kernels[kernel.name] = py::cpp_function([torch, kernel](const py::args& values) {
        Arguments arguments;
        arguments.reserve(values.size());
        for (py::handle value : values) arguments.push_back(torch->read(value));
        set_thread_count(torch->thread_count());
        const py::gil_scoped_release release;
        kernel.run(arguments);
      });
    }
    targets[target.name.c_str()] = kernels;
  }
  module.attr("targets") = targets;  // instruction set -> name -> kernel, fastest set first

  py::class_<Buffer>(module, "Buffer", py::buffer_protocol())
      .def(py::init<size_t>())
      .def_buffer([](const Buffer& buffer) {
        return py::buffer_info(static_cast<uint8_t*>(buffer.data()), buffer.bytes());
      });
  module.def("empty_cache", empty_cache);
}
