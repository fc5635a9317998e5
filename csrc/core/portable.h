// Macros and helpers for headers that both the host compiler and nvcc compile.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define RK_INLINE __host__ __device__ __forceinline__
#else
#define RK_INLINE inline __attribute__((always_inline))
#endif

// Mostly for setup code, which would otherwise be inlined into each kernel for each dtype.
#define RK_NO_INLINE [[gnu::noinline]]

#ifdef __CUDA_ARCH__
#define RK_UNROLL _Pragma("unroll")
#define RK_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define RK_UNROLL
#define RK_NO_UNROLL
#else
#define RK_UNROLL _Pragma("GCC unroll 16")
#define RK_NO_UNROLL
#endif

namespace rk {

// Device code cannot call std::min and std::max.
template <class T>
RK_INLINE constexpr T minimum(T a, T b) {
  return b < a ? b : a;
}

template <class T>
RK_INLINE constexpr T maximum(T a, T b) {
  return a < b ? b : a;
}

RK_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

RK_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace rk
