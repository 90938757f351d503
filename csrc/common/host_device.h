#pragma once

#ifdef __CUDACC__
#define MOEFAST_HOST_DEVICE __host__ __device__ inline
#else
#define MOEFAST_HOST_DEVICE inline
#endif
