// Nearest-neighbor, bilinear and bicubic interpolation of a plane at a vector of points.
#pragma once

#include "cpu/image_buffer.h"
#include "cpu/transform_params.h"

namespace rk {

// Pixel (i, j) has its center at (j + 1/2, i + 1/2).
struct Points {
  VecF32 x, y;

  static RK_INLINE Points from_row(int row, int column) {
    return {get_lane_indices<VecF32>() + (column + 0.5f), splat<VecF32>(row + 0.5f)};
  }
};

RK_INLINE VecI32 to_nearest_index(VecF32 coordinates, int low, int high) {
  return truncate_to_int(clamp_nan_to_low(coordinates + kTieBreak, low, high - 1));
}

// Computes indices and weights once, for any number of planes.
template <bool kBilinear>
class Interpolator {
 public:
  Interpolator() = default;

  RK_INLINE Interpolator(Points points, int height, int width, int pitch)
      : pitch_(height > 1 ? pitch : 0) {
    if (!kBilinear) {
      top_ = to_nearest_index(points.y, 0, height), left_ = to_nearest_index(points.x, 0, width);
      return;
    }
    const VecF32 x = clamp_nan_to_low(points.x - 0.5f, 0, width - 1),
                 y = clamp_nan_to_low(points.y - 0.5f, 0, height - 1);
    left_ = truncate_to_int(lanewise_min(x, splat<VecF32>(maximum(width - 2, 0))));
    top_ = truncate_to_int(lanewise_min(y, splat<VecF32>(maximum(height - 2, 0))));
    weight_x_ = x - convert_to_float(left_), weight_y_ = y - convert_to_float(top_);
  }

  // Scalar loads are faster than gather instructions, which are microcoded on AMD CPUs.
  RK_INLINE VecF32 operator()(const float* plane) const {
    const VecU32 index = VecU32(top_ * pitch_ + left_);
    if (!kBilinear)
      return gather_scalars(plane, index, std::make_integer_sequence<int, kFloatLanes>());
    return lerp(interpolate_row(plane, index), interpolate_row(plane + pitch_, index), weight_y_);
  }

#ifdef __AVX512BW__
  // Returns whether an 8x8 window contains every pixel read, which is true for most 4x4 tiles.
  RK_INLINE bool try_fit_window(int height, int width) {
    const auto get_window_start = [](VecI32 indices, int size) RK_INLINE_LAMBDA {
      const VecI32 last = VecI32(_mm512_permutexvar_epi32(_mm512_set1_epi32(15), __m512i(indices)));
      const VecI32 middle = (indices[0] + last - 6) >> 1;
      const VecI32 nonnegative = middle > 0 ? middle : 0,
                   max_start = splat<VecI32>(maximum(size - 8, 0));
      return nonnegative < max_start ? nonnegative : max_start;
    };
    const VecI32 top = get_window_start(top_, height), left = get_window_start(left_, width);
    const VecU32 row = VecU32(top_ - top), column = VecU32(left_ - left);
    window_offset_ = top[0] * pitch_ + left[0], window_indices_ = row * 8 + column;
    const VecU32 max_offset = row > column ? row : column;
    return !_mm512_cmpgt_epu32_mask(__m512i(max_offset), _mm512_set1_epi32(7 - kBilinear));
  }

  // Loads the window into four vectors, and permutes them. An ImageBuffer is at least 8x8.
  RK_INLINE VecF32 read_from_window(const float* plane) const {
    __m512 window[4];
    RK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float* row_start = plane + window_offset_ + int64_t(2 * i) * pitch_;
      window[i] = _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_loadu_ps(row_start)),
                                     _mm256_loadu_ps(row_start + pitch_), 1);
    }
    const auto select = [&](int offset) RK_INLINE_LAMBDA -> VecF32 {
      const __m512i indices = __m512i(window_indices_ + offset);
      return _mm512_mask_blend_ps(_mm512_test_epi32_mask(indices, _mm512_set1_epi32(32)),
                                  _mm512_permutex2var_ps(window[0], indices, window[1]),
                                  _mm512_permutex2var_ps(window[2], indices, window[3]));
    };
    if (!kBilinear) return select(0);
    return lerp(lerp(select(0), select(1), weight_x_), lerp(select(8), select(9), weight_x_),
                weight_y_);
  }
#else
  bool try_fit_window(int, int) { return false; }
  VecF32 read_from_window(const float* plane) const { return (*this)(plane); }
#endif

 private:
  // This form is exact for weights of 0 and 1.
  static RK_INLINE VecF32 lerp(VecF32 a, VecF32 b, VecF32 weight) {
    return a * (1 - weight) + b * weight;
  }

  template <int... kLane>
  static RK_INLINE VecF32 gather_scalars(const float* plane, VecU32 index,
                                         std::integer_sequence<int, kLane...>) {
    return VecF32{plane[index[kLane]]...};
  }

  static RK_INLINE double load_pair(const float* first) {
    double pair;
    std::memcpy(&pair, first, sizeof pair);
    return pair;
  }

  // Loads two adjacent pixels for every second lane, starting at lane kFirst.
  template <int kFirst, int... kPair>
  static RK_INLINE VecU64 gather_pairs(const float* plane, VecU32 index,
                                       std::integer_sequence<int, kPair...>) {
    const VecF64 loaded = {load_pair(plane + index[2 * kPair + kFirst])...};
    return VecU64(loaded);
  }

  // One 64-bit load reads a pixel and its right neighbor.
  RK_INLINE VecF32 interpolate_row(const float* plane, VecU32 index) const {
    constexpr uint64_t kLow = 0xFFFFFFFF;
    constexpr auto kPairs = std::make_integer_sequence<int, kFloatLanes / 2>();
    const VecU64 even = gather_pairs<0>(plane, index, kPairs);
    const VecU64 odd = gather_pairs<1>(plane, index, kPairs);
    return lerp(VecF32((even & kLow) | odd << 32), VecF32(even >> 32 | (odd & ~kLow)), weight_x_);
  }

  int pitch_, window_offset_;
  VecI32 top_, left_;
  VecU32 window_indices_;
  VecF32 weight_x_, weight_y_;
};

// Keys's kernel with a = -1. Taps outside the plane read its edge.
//
// Each point reads a window of kTaps x kTaps pixels inside the plane. A vector has one row of the
// windows of every fourth lane, so no shuffle crosses a 128-bit boundary.
class CubicInterpolator {
 public:
  CubicInterpolator() = default;

  RK_INLINE CubicInterpolator(Points points, int height, int width, int pitch) {
    const VecI32 left = compute_weights(weights_x_, points.x, width);
    const VecI32 offsets = compute_weights(weights_y_, points.y, height) * pitch + left;
    std::memcpy(offsets_, &offsets, sizeof offsets);
    RK_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) row_offsets_[tap] = minimum(tap, height - 1) * pitch;
  }

  RK_INLINE VecF32 operator()(const float* plane) const {
    const VecF32 a = filter_vertically<0>(plane), b = filter_vertically<1>(plane),
                 c = filter_vertically<2>(plane), d = filter_vertically<3>(plane);
    // Transposes, so that each vector has one column of every lane's window.
    const VecF32 ab_low = shuffle_quads<0, 4, 1, 5>(a, b),
                 ab_high = shuffle_quads<2, 6, 3, 7>(a, b),
                 cd_low = shuffle_quads<0, 4, 1, 5>(c, d),
                 cd_high = shuffle_quads<2, 6, 3, 7>(c, d);
    return shuffle_quads<0, 1, 4, 5>(ab_low, cd_low) * weights_x_[0] +
           shuffle_quads<2, 3, 6, 7>(ab_low, cd_low) * weights_x_[1] +
           shuffle_quads<0, 1, 4, 5>(ab_high, cd_high) * weights_x_[2] +
           shuffle_quads<2, 3, 6, 7>(ab_high, cd_high) * weights_x_[3];
  }

  bool try_fit_window(int, int) { return false; }
  VecF32 read_from_window(const float* plane) const { return (*this)(plane); }

 private:
  static constexpr int kTaps = 4;

  // Returns the four column sums of lanes kLane, kLane + 4, ...
  template <int kLane>
  RK_INLINE VecF32 filter_vertically(const float* plane) const {
    const auto load_weighted_row = [&](int tap) RK_INLINE_LAMBDA {
      const float* row = plane + row_offsets_[tap];
      return shuffle_quads<kLane, kLane, kLane, kLane>(weights_y_[tap], weights_y_[tap]) *
             load_quads([&](int quad)
                            RK_INLINE_LAMBDA { return row + offsets_[4 * quad + kLane]; });
    };
    return load_weighted_row(0) + load_weighted_row(1) + load_weighted_row(2) +
           load_weighted_row(3);
  }

  // Returns the window's first index along one axis.
  static RK_INLINE VecI32 compute_weights(VecF32 (&weights)[kTaps], VecF32 coordinates, int size) {
    const VecF32 position = clamp_nan_to_low(coordinates - 0.5f, 0, size - 1);
    const VecF32 base = convert_to_float(truncate_to_int(position));
    const VecF32 first = clamp_nan_to_low(base - 1, 0, maximum(size - kTaps, 0));
    const VecF32 t = position - base, u = 1 - t;
    const VecF32 taps[kTaps] = {-t * u * u, (t - 2) * t * t + 1, (u - 2) * u * u + 1, -u * t * t};
    const VecF32 shift = base - 1 - first;
    const bool is_inside = size >= kTaps && sum_lanes(shift * shift) == 0;
    RK_UNROLL
    for (int i = 0; i < kTaps; ++i) weights[i] = is_inside ? taps[i] : VecF32{};
    // Taps that are clamped to the same pixel add up in one weight.
    for (int tap = 0; tap < kTaps && !is_inside; ++tap) {
      const VecF32 index = clamp_nan_to_low(base + float(tap - 1), 0, size - 1) - first;
      RK_UNROLL
      for (int i = 0; i < kTaps; ++i) weights[i] += index == float(i) ? taps[tap] : VecF32{};
    }
    return truncate_to_int(first);
  }

  uint32_t offsets_[kFloatLanes], row_offsets_[kTaps];
  VecF32 weights_x_[kTaps], weights_y_[kTaps];
};

}  // namespace rk
