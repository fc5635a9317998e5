// Wraps the CUDA runtime. tests/host_cuda emulates it on machines without a GPU.
#pragma once

#include <cuda_runtime.h>

#include <string>

#include "kernels.h"

namespace rk {

inline void check_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// regkernels/backends has made this PyTorch's current device, but PyTorch sets the driver's device
// lazily.
inline void select_device(int device) {
  int current;
  check_status(cudaGetDevice(&current));
  if (current != device) check_status(cudaSetDevice(device));
}

// Grids are one-dimensional, because only the x dimension can exceed 65,535 blocks.
template <class Args>
void launch_kernel(Context context, void (*kernel)(Args), int64_t block_count, dim3 block_dim,
                   const Args& args) {
  if (block_count == 0) return;
  if (block_count > INT32_MAX) {
    throw std::invalid_argument(
        "the input is too large: a CUDA grid has at most 2^31 - 1 blocks, got " +
        std::to_string(block_count));
  }
  select_device(context.device);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(block_count);
  config.blockDim = block_dim;
  config.stream = static_cast<cudaStream_t>(context.stream);
  check_status(cudaLaunchKernelEx(&config, kernel, args));
}

__device__ __forceinline__ int64_t get_global_thread_index() {
  return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

constexpr int kWarpSize = 32;

// Every lane of the warp must call this, and all receive the same sum.
template <class T>
__device__ __forceinline__ T warp_sum(T value) {
  RK_UNROLL
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0u, value, distance);
  }
  return value;
}

}  // namespace rk
