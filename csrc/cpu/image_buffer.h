// Access to a pipeline's input frames, and the float buffer that its passes work in.
#pragma once

#include "cpu/parallel.h"
#include "cpu/pixels.h"
#include "cpu/shuffles.h"

namespace rk {

// These return b if either operand is NaN. GCC does not emit the single instruction by itself when
// b is a constant.
#if defined(__AVX512BW__)
RK_INLINE VecF32 lanewise_min(VecF32 a, VecF32 b) { return _mm512_min_ps(a, b); }
RK_INLINE VecF32 lanewise_max(VecF32 a, VecF32 b) { return _mm512_max_ps(a, b); }
#elif defined(__AVX2__)
RK_INLINE VecF32 lanewise_min(VecF32 a, VecF32 b) { return _mm256_min_ps(a, b); }
RK_INLINE VecF32 lanewise_max(VecF32 a, VecF32 b) { return _mm256_max_ps(a, b); }
#else
RK_INLINE VecF32 lanewise_min(VecF32 a, VecF32 b) { return a < b ? a : b; }
RK_INLINE VecF32 lanewise_max(VecF32 a, VecF32 b) { return a > b ? a : b; }
#endif

// Unlike clamp_pixels, this maps NaN to `low`, so the result is always a valid index.
RK_INLINE VecF32 clamp_nan_to_low(VecF32 values, float low, float high) {
  return lanewise_min(lanewise_max(values, splat<VecF32>(low)), splat<VecF32>(high));
}

// Like torch.clamp, this propagates NaN.
RK_INLINE VecF32 clamp_pixels(VecF32 values, float max_pixel_value) {
  return lanewise_min(splat<VecF32>(max_pixel_value), lanewise_max(VecF32{}, values));
}

RK_INLINE VecI32 truncate_to_int(VecF32 values) { return __builtin_convertvector(values, VecI32); }
RK_INLINE VecF32 convert_to_float(VecI32 values) { return __builtin_convertvector(values, VecF32); }

// A class, so that the vector templates find `load` by argument-dependent lookup.
struct UInt16 {
  uint16_t bits;
};

RK_INLINE VecF32 load(const UInt16* src) {
  return convert_to_float(VecI32(widen(reinterpret_cast<const uint16_t*>(src))));
}

// Returns one frame of a batch N, T, C, H, W. With `layout_table`, x is the first image of a list,
// and each image has a row in the table: its byte offset from x, and its four strides.
template <class T>
Pixels<const T> get_frame(const Tensor& x, const OptionalTensor& layout_table, int64_t sample,
                          int64_t frame) {
  const int64_t* layout = layout_table ? layout_table->as<int64_t>() + 5 * sample : x.strides;
  const uintptr_t address =
      uintptr_t(x.data) + (layout_table ? layout[0] : sample * layout[0] * sizeof(T));
  return {reinterpret_cast<const T*>(address) + frame * layout[1], layout[2], layout[3], layout[4]};
}

// Planar float image, padded to a multiple of the vector width along both axes. The padding of a
// row is initialized, so kernels can load full vectors.
class ImageBuffer {
 public:
  int channels = 0, height = 0, width = 0, pitch = 0;
  int64_t plane_size = 0;

  // Discards the contents.
  void resize(int new_channels, int new_height, int new_width) {
    channels = new_channels, height = new_height, width = new_width;
    // A pitch of an odd number of vectors avoids cache set conflicts along a column.
    pitch = (ceil_div(width, kFloatLanes) | 1) * kFloatLanes;
    plane_size = (round_up(height, kFloatLanes) + 1) * pitch;
    if (const int64_t vectors = channels * plane_size / kFloatLanes; vectors > capacity_) {
      storage_ = allocate_scratch<VecF32>(capacity_ = vectors);
    }
  }

  float* row(int channel, int row_index) const {
    return reinterpret_cast<float*>(storage_.get()) + channel * plane_size +
           int64_t(row_index) * pitch;
  }

  Pixels<const float> pixels() const { return {row(0, 0), plane_size, pitch, 1}; }

  // Calls callback(address in channel 0, remaining columns in the row) for each vector.
  template <class Callback>
  RK_INLINE void for_each_vector(Callback callback) const {
    const int rows = height, columns = width;
    for (int row_index = 0; row_index < rows; ++row_index) {
      float* address = row(0, row_index);
      for (int column = 0; column < columns; column += kFloatLanes) {
        callback(address + column, columns - column);
      }
    }
  }

 private:
  std::unique_ptr<VecF32[]> storage_;
  int64_t capacity_ = 0;
};

}  // namespace rk
