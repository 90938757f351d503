// moefast._cuda: the routing ops, on PyTorch's current device and stream.
#include "common/torch_reader.h"
#include "cuda/target.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace moefast;
  // Never freed: they would outlive the interpreter.
  const TorchReader* reader = new TorchReader("is_cuda");
  const py::handle stream =
      py::object(py::module_::import("torch.cuda").attr("current_stream")).release();

  py::dict kernels;
  for (const Kernel& kernel : cuda::target().kernels) {
    kernels[kernel.name] = py::cpp_function([=](const py::args& values) {
      cuda::set_stream(stream().attr("cuda_stream").cast<uintptr_t>());
      kernel.run(reader->read(values));
    });
  }
  module.attr("kernels") = kernels;
  module.def("load_error", cuda::load_error);
}
