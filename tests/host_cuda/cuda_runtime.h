// Replaces the CUDA runtime header, so that the .cu files compile and run as host C++. grid.cpp
// emulates the grid.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

// The toolkit's headers define these differently. Blocks run one at a time, so a static variable
// emulates shared memory.
#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

void __syncthreads();
uint64_t exchange_in_warp(uint64_t bits, int distance);

using std::fma;

template <class To, class From>
To host_bit_cast(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}
inline float __uint_as_float(uint32_t bits) { return host_bit_cast<float>(bits); }
inline int32_t __float_as_int(float value) { return host_bit_cast<int32_t>(value); }
inline int __popc(uint32_t word) { return __builtin_popcount(word); }
inline int __ffs(uint32_t word) { return __builtin_ffs(word); }
inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t(high) << 32 | low) << (shift & 31) >> 32;
}

template <class T>
T __shfl_xor_sync(uint32_t, T value, int distance) {
  using Bits = std::conditional_t<sizeof value == sizeof(uint64_t), uint64_t, uint32_t>;
  static_assert(sizeof value == sizeof(Bits));
  return host_bit_cast<T>(Bits(exchange_in_warp(host_bit_cast<Bits>(value), distance)));
}

template <class T>
T __ldg(const T* address) {
  return *address;
}
template <class T>
T atomicOr(T* address, T value) {
  return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}
template <class T>
T atomicAdd(T* address, T value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }

// The toolkit's headers declare the runtime API, and grid.cpp defines the functions that are used.
cudaError_t run_grid(const cudaLaunchConfig_t& config, size_t argument_bytes,
                     const std::function<void()>& thread);

template <class Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Args),
                               const Args& args) {
  return run_grid(*config, sizeof args, [&] { kernel(args); });
}

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }
