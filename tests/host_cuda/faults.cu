// Kernels and launches with known bugs. tests/gpu_code/test_host_grid.py checks that the emulator
// detects them.
#include "cuda/pack.cuh"

namespace {

constexpr int kThreads = 64;

struct ReverseArgs {
  float* data;
  bool barrier;
  int barrier_threads;
};

__global__ void reverse_kernel(const ReverseArgs args) {
  __shared__ float staged[kThreads];
  staged[threadIdx.x] = args.data[threadIdx.x];
  if (args.barrier && int(threadIdx.x) < args.barrier_threads) __syncthreads();
  args.data[threadIdx.x] = staged[kThreads - 1 - threadIdx.x];
}

__global__ void copy_pack_kernel(float* data) {
  rk::store_aligned(data + rk::kPackSize, rk::load_aligned(data));
}

__global__ void record_order_kernel(int* order) { order[1 + order[0]++] = blockIdx.x; }

cudaLaunchConfig_t make_config(dim3 grid, dim3 block, size_t shared_bytes = 0) {
  return {grid, block, shared_bytes, nullptr, nullptr, 0};
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* reverse(float* data, bool barrier, int barrier_threads) {
  const auto config = make_config(1, kThreads);
  return cudaGetErrorString(
      cudaLaunchKernelEx(&config, reverse_kernel, {data, barrier, barrier_threads}));
}

const char* copy_pack(float* data) {
  const auto config = make_config(1, 1);
  return cudaGetErrorString(cudaLaunchKernelEx(&config, copy_pack_kernel, data));
}

const char* record_order(int* order, int blocks) {
  const auto config = make_config(blocks, 1);
  return cudaGetErrorString(cudaLaunchKernelEx(&config, record_order_kernel, order));
}

const char* launch_empty(int grid_x, int grid_y, int threads, int shared_bytes,
                         int argument_bytes) {
  return cudaGetErrorString(
      run_grid(make_config(dim3(grid_x, grid_y), threads, shared_bytes), argument_bytes, [] {}));
}
}
#pragma GCC visibility pop
