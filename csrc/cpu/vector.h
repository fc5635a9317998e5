// The SIMD abstraction. Kernels are written once with the compiler's vector extensions. The few
// operations that compile poorly that way are in a header for each instruction set.
#pragma once

#include <cstring>

#include "core/philox.h"
#include "core/tensor.h"

namespace rk {

#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

using VecF32 = float __attribute__((vector_size(kVectorBytes)));
using VecF64 = double __attribute__((vector_size(kVectorBytes)));
using VecU32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using VecI32 = int32_t __attribute__((vector_size(kVectorBytes)));
using VecU64 = uint64_t __attribute__((vector_size(kVectorBytes)));

// The vector type that elements of type T are loaded into.
template <class T>
using Vector = std::conditional_t<std::is_same_v<T, double>, VecF64, VecF32>;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(Compute<T>);

template <class V>
using LaneOf = std::decay_t<decltype(V{}[0])>;

template <class V>
RK_INLINE V splat(LaneOf<V> value) {
  return value - V{};  // a subtraction keeps the sign of zero
}

template <class V>
RK_INLINE V get_lane_indices() {
  V indices{};
  RK_UNROLL
  for (unsigned lane = 0; lane < sizeof(V) / sizeof(LaneOf<V>); ++lane) indices[lane] = lane;
  return indices;
}

}  // namespace rk

#if defined(__AVX512BW__)
#include "cpu/isa_avx512.h"
#elif defined(__AVX2__)
#include "cpu/isa_avx2.h"
#else
#include "cpu/isa_portable.h"
#endif

namespace rk {

// Returns lane i of `values` where bit i is set, and zero elsewhere. AVX-512 overloads this.
template <class V>
RK_INLINE V select_lanes(uint32_t bits, V values) {
  constexpr int kWordsPerLane = sizeof(LaneOf<V>) / 4;
  const VecU32 lane_bit = 1 << get_lane_indices<VecU32>() / kWordsPerLane;
  return V(VecU32(values) & VecU32((lane_bit & bits) == lane_bit));
}

template <class C, class = std::enable_if_t<std::is_floating_point_v<C>>>
RK_INLINE Vector<C> load(const C* src) {
  Vector<C> values;
  std::memcpy(&values, src, sizeof values);
  return values;
}

template <class C, class = std::enable_if_t<std::is_floating_point_v<C>>>
RK_INLINE void store(C* dst, Vector<C> values) {
  // A typed store, unlike memcpy, tells the compiler that other types are not overwritten.
  typedef C Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(C))));
  *reinterpret_cast<Unaligned*>(dst) = values;
}

RK_INLINE VecF32 load(const BFloat16* src) {
  return VecF32(widen(reinterpret_cast<const uint16_t*>(src)) << 16);
}

// The result is in the high half of each lane.
RK_INLINE VecU32 round_to_bfloat16(VecF32 values) {
  const VecU32 bits = VecU32(values);
  const VecU32 nearest_even = bits + 0x7FFF + (bits >> 16 & 1);
  return values == values ? nearest_even : splat<VecU32>(0x7FC00000);
}

RK_INLINE void store(BFloat16* dst, VecF32 values) {
  narrow_high(reinterpret_cast<uint16_t*>(dst), round_to_bfloat16(values));
}

RK_INLINE VecF32 load(const uint8_t* src) {
  return __builtin_convertvector(VecI32(widen(src)), VecF32);
}

// Rounds to nearest; the values must lie in [0, 255].
RK_INLINE void store(uint8_t* dst, VecF32 values) { narrow(dst, VecU32(values + 0x1p23f) & 0xFF); }

#ifndef __AVX512BW__
// Copies `bytes` bytes and pads them with zeros to kSize. AVX-512 has masked versions of these two.
template <int kSize>
void load_padded(void* dst, const void* src, int bytes) {
  std::memset(dst, 0, kSize);
  std::memcpy(dst, src, bytes);
}

// Copies the first `bytes` of kSize bytes.
template <int kSize>
void store_partial(void* dst, const void* src, int bytes) {
  std::memcpy(dst, src, bytes);
}
#endif

// A tag that replaces the lane count for a full vector. A tail's lane count is an int.
struct FullVector {};

template <class T>
RK_INLINE Vector<T> load(const T* src, FullVector) {
  return load(src);
}

template <class T>
RK_INLINE void store(T* dst, Vector<T> values, FullVector) {
  store(dst, values);
}

// Loads `lanes` elements, and zeroes the other lanes.
template <class T>
RK_INLINE Vector<T> load(const T* src, int lanes) {
  T padded[kLanes<T>];
  load_padded<sizeof padded>(padded, src, lanes * sizeof(T));
  return load(padded);
}

template <class T>
RK_INLINE void store(T* dst, Vector<T> values, int lanes) {
  T padded[kLanes<T>];
  store(padded, values);
  store_partial<sizeof padded>(dst, padded, lanes * sizeof(T));
}

// The unroll factor for loops with little arithmetic, which keeps more loads in flight. Unrolling
// other loops would only increase compile time.
constexpr int kLightUnroll = 4;

// Calls body(index, lanes) for each vector of `count` elements of type T.
template <class T, int kUnroll = 1, class Body>
RK_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t index = 0;
  for (; kUnroll > 1 && index + kUnroll * kLanes<T> <= count; index += kUnroll * kLanes<T>) {
    RK_UNROLL
    for (int step = 0; step < kUnroll; ++step) body(index + step * kLanes<T>, FullVector{});
  }
  for (; index + kLanes<T> <= count; index += kLanes<T>) body(index, FullVector{});
  if (index < count) body(index, int(count - index));
}

template <class T>
RK_INLINE void multiply(T* dst, const T* src, Vector<T> factor, int64_t count) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    // All lanes have the same factor, so adjacent elements can stay in one word without shuffles.
    for (constexpr int kPairLanes = 2 * kLanes<T>; count >= kPairLanes;
         dst += kPairLanes, src += kPairLanes, count -= kPairLanes) {
      VecU32 pairs;
      std::memcpy(&pairs, src, sizeof pairs);
      pairs = round_to_bfloat16(VecF32(pairs << 16) * factor) >> 16 |
              (round_to_bfloat16(VecF32(pairs & 0xFFFF0000) * factor) & 0xFFFF0000);
      std::memcpy(static_cast<void*>(dst), &pairs, sizeof pairs);
    }
  }
  for_each_vector<T, kLightUnroll>(
      count, [=](int64_t i, auto lanes) { store(dst + i, load(src + i, lanes) * factor, lanes); });
}

// Rounds `values` to the precision of T.
template <class T>
RK_INLINE Vector<T> round_to(Vector<T> values) {
  T lanes[kLanes<T>];
  store(lanes, values);
  return load(lanes);
}

// Converts between two types that have the same compute type.
template <int kUnroll = 1, class To, class From>
RK_INLINE void convert(To* dst, const From* src, int64_t count) {
  for_each_vector<To, kUnroll>(
      count, [=](int64_t i, auto lanes) { store(dst + i, load(src + i, lanes), lanes); });
}

// Reduces all lanes by repeatedly combining the two halves.
template <class V, class Combine>
RK_INLINE auto reduce_lanes(V values, Combine combine) {
  if constexpr (sizeof(V) == 2 * sizeof(LaneOf<V>)) {
    return combine(values[0], values[1]);
  } else {
    typedef LaneOf<V> HalfVector __attribute__((vector_size(sizeof(V) / 2)));
    HalfVector halves[2];
    std::memcpy(halves, &values, sizeof values);
    return reduce_lanes(combine(halves[0], halves[1]), combine);
  }
}

template <class V>
RK_INLINE LaneOf<V> sum_lanes(V values) {
  return reduce_lanes(values, [](auto a, auto b) { return a + b; });
}

template <class T>
RK_INLINE Compute<T> to_compute(T value) {
  return load(&value, 1)[0];
}

template <class T>
RK_INLINE T from_compute(Compute<T> value) {
  T lanes[kLanes<T>];
  store(lanes, splat<Vector<T>>(value));
  return lanes[0];
}

// Converts a contiguous tensor of any floating-point dtype to C, padded with zeros to a whole
// number of vectors.
template <class C>
RK_NO_INLINE std::vector<C> to_compute_vector(const OptionalTensor& vector) {
  if (!vector) return {};
  std::vector<C> values(round_up(vector->numel(), kLanes<C>));
  dispatch_float(vector->dtype, [&](auto element) {
    using T = decltype(element);
    for_each_vector<T>(vector->numel(), [&](int64_t i, auto lanes) {
      const auto loaded = load(vector->as<T>() + i, lanes);
      for (int lane = 0; lane < minimum<int64_t>(kLanes<T>, values.size() - i); ++lane) {
        values[i + lane] = loaded[lane];
      }
    });
  });
  return values;
}

}  // namespace rk
