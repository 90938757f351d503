// moefast._C: the CPU kernels.
#include "common/torch_reader.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

PYBIND11_MODULE(_C, module) {
  using namespace moefast;
  // Never freed: they would outlive the interpreter.
  const TorchReader* reader = new TorchReader("is_cpu");
  const py::handle threads =
      py::object(py::module_::import("torch").attr("get_num_threads")).release();

  py::dict targets, peaks;
  for (const Target& target : supported_targets()) {
    py::dict kernels;
    for (const Kernel& kernel : target.kernels) {
      kernels[kernel.name] = py::cpp_function([=](const py::args& values) {
        const Arguments arguments = reader->read(values);
        set_thread_count(threads().cast<int>());
        const py::gil_scoped_release release;
        kernel.run(arguments);
      });
    }
    targets[target.name.c_str()] = kernels;
    peaks[target.name.c_str()] = py::cpp_function([=, run = target.run_at_peak](int64_t rounds) {
      set_thread_count(threads().cast<int>());
      return run(rounds);
    });
  }
  module.attr("targets") = targets;  // instruction set -> name -> kernel, fastest set first
  module.attr("run_at_peak") = peaks;
#if defined(__x86_64__)
  module.attr("on_amd") = __builtin_cpu_is("amd") != 0;
#else
  module.attr("on_amd") = false;
#endif

  py::class_<Buffer>(module, "Buffer", py::buffer_protocol())
      .def(py::init<size_t>())
      .def_buffer([](const Buffer& buffer) {
        return py::buffer_info(static_cast<uint8_t*>(buffer.data()), buffer.bytes());
      });
  module.def("empty_cache", empty_cache);
}
