// Vectorized elementary functions, accurate to 3 ulp (3e-7 absolute for the cosine). float64 is
// meant for gradient checks and not for speed, so it calls the C library for each lane.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/vector.h"

namespace rk {

template <class V, class Function>
RK_INLINE V map_lanes(V values, Function function) {
  LaneOf<V> lanes[kLanes<LaneOf<V>>];
  store(lanes, values);
  for (auto& lane : lanes) lane = function(lane);
  return load(lanes);
}

// Coefficients are in order of decreasing degree.
template <class... Coefficients>
RK_INLINE VecF32 evaluate_polynomial(VecF32 x, float leading, Coefficients... coefficients) {
  VecF32 sum = splat<VecF32>(leading);
  ((sum = sum * x + float(coefficients)), ...);
  return sum;
}

RK_INLINE VecF32 abs_lanes(VecF32 x) { return VecF32(VecU32(x) & 0x7FFFFFFF); }
RK_INLINE VecF64 abs_lanes(VecF64 x) { return VecF64(VecU64(x) << 1 >> 1); }

// Requires x <= 0. Subnormal results are flushed to 0, and NaN propagates.
RK_INLINE VecF32 exp_nonpositive(VecF32 x) {
  // The addition rounds x / ln 2 to an integer n and leaves n + 127 in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const VecF32 shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const VecF32 remainder = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  const VecF32 series =
      evaluate_polynomial(remainder, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5, 1, 1);
  return x < -87.0f ? VecF32{} : series * VecF32(VecU32(shifted) << 23);
}

inline VecF64 exp_nonpositive(VecF64 x) {
  return map_lanes(x, [](double value) { return std::exp(value); });
}

// Requires x to be positive and not subnormal.
RK_INLINE VecF32 log_positive(VecF32 x) {
  // x = 2^exponent * fraction, with the fraction between 1 / sqrt(2) and sqrt(2).
  const VecI32 exponent = (VecI32(x) - 0x3F3504F3) >> 23;
  const VecF32 fraction = VecF32(VecU32(x) - (VecU32(exponent) << 23));
  const VecF32 ratio = (fraction - 1) / (fraction + 1);
  return ratio * evaluate_polynomial(ratio * ratio, 2. / 9, 2. / 7, 2. / 5, 2. / 3, 2) +
         __builtin_convertvector(exponent, VecF32) * float(M_LN2);
}

// Returns cos(2 * pi * angle_bits / 2^32), using the top 24 bits of `angle_bits`.
RK_INLINE VecF32 cos_turns(VecU32 angle_bits) {
  const VecF32 fraction = __builtin_convertvector(VecI32(angle_bits >> 8), VecF32) * 0x1p-24f;
  const VecF32 angle = (abs_lanes(fraction - 0.5f) - 0.25f) * float(2 * M_PI);
  return angle * evaluate_polynomial(angle * angle, -1. / 39916800, 1. / 362880, -1. / 5040,
                                     1. / 120, -1. / 6, 1);
}

RK_INLINE VecF32 sqrt_lanes(VecF32 x) {
  return map_lanes(x, [](float value) { return __builtin_sqrtf(value); });
}

// Sets the lanes at index `lanes` and above to `fill`.
template <class V>
RK_INLINE V fill_tail(V values, FullVector, LaneOf<V>) {
  return values;
}

template <class V>
RK_INLINE V fill_tail(V values, int lanes, LaneOf<V> fill) {
  return get_lane_indices<V>() < LaneOf<V>(lanes) ? values : splat<V>(fill);
}

// Returns the maximum of a row, ignoring NaN.
template <class T>
RK_INLINE Compute<T> reduce_max(const T* row, int64_t count) {
  constexpr auto kNegativeInfinity = -std::numeric_limits<Compute<T>>::infinity();
  auto max_values = splat<Vector<T>>(kNegativeInfinity);
  for_each_vector<T>(count, [&](int64_t i, auto lanes) {
    const auto values = fill_tail(load(row + i, lanes), lanes, kNegativeInfinity);
    max_values = values > max_values ? values : max_values;
  });
  return reduce_lanes(max_values, [](auto a, auto b) { return a > b ? a : b; });
}

// Returns the maximum of a row, or 0 if that is -infinity, so that subtracting it from a fully
// masked row does not produce NaN.
template <class T>
RK_INLINE Compute<T> get_softmax_shift(const T* row, int64_t count) {
  const auto shift = reduce_max(row, count);
  return shift == -std::numeric_limits<Compute<T>>::infinity() ? 0 : shift;
}

}  // namespace rk
