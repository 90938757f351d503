#include "cuda/target.h"

#include <cuda_runtime.h>

namespace moefast::cuda {

static thread_local cudaStream_t current_stream = nullptr;

void set_stream(uintptr_t stream) { current_stream = reinterpret_cast<cudaStream_t>(stream); }

template <class... Parameters>
void launch(void (*kernel)(Parameters...), int64_t blocks, Parameters... arguments) {
  if (blocks == 0) return;
  kernel<<<static_cast<unsigned>(blocks), kThreads, 0, current_stream>>>(arguments...);
  const cudaError_t status = cudaGetLastError();
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace moefast::cuda

#include "cuda/routing.cuh"

std::string moefast::cuda::load_error() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, entmax_kernel);
  cudaGetLastError();  // so that it is not reported again
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}
