// Rounds, normalizes and converts rows of floats into a pipeline's planar output frame.
#pragma once

#include "cpu/image_buffer.h"

namespace rk {

// The output's dtype is behind a function pointer, so that the resampler is not compiled for each.
class FrameWriter {
 public:
  const int channels, height, width;

  // `sizes` is C, H, W. `scales` and `shifts` are empty, or have one value per channel.
  template <class T>
  FrameWriter(T* out, const int64_t* sizes, bool rounds_to_uint8, const DoubleArray& scales,
              const DoubleArray& shifts)
      : channels(sizes[0]),
        height(sizes[1]),
        width(sizes[2]),
        out_(out),
        rounds_to_uint8_(rounds_to_uint8),
        scales_(scales),
        shifts_(shifts),
        write_(&FrameWriter::write_as<T>) {}

  // Unless `limit` is 0, the values are first clamped to [0, limit].
  void write_row(int channel, int row, int column, int count, const float* values,
                 float limit = 0) const {
    (this->*write_)(channel, int64_t(row) * width + column, count, values, 1, limit);
  }

  // Sets the pixels outside `box` to `value`.
  void fill_outside(int channel, Box box, float value) const {
    const VecF32 values = splat<VecF32>(value);
    int64_t begin = 0;
    for (int64_t row = box.top; row <= box.bottom; ++row) {
      const int64_t end = row < box.bottom ? row * width + box.left : int64_t(height) * width;
      (this->*write_)(channel, begin, end - begin, reinterpret_cast<const float*>(&values), 0, 0);
      begin = row * width + box.right;
    }
  }

 private:
  // `stride` is 1, or 0 to repeat one vector.
  template <class T>
  void write_as(int channel, int64_t offset, int64_t count, const float* input, int stride,
                float limit) const {
    T* out = static_cast<T*>(out_) + int64_t(channel) * height * width + offset;
    const float scale = scales_.empty() ? 1 : scales_[channel];
    const float shift = scales_.empty() ? 0 : shifts_[channel];
    const bool rounds = rounds_to_uint8_;
    for_each_vector<T>(count, [=](int64_t i, auto lanes) {
      VecF32 values = load(input + i * stride);
      if (rounds) {
        values = clamp_nan_to_low(values, 0, 255) + 0x1p23f - 0x1p23f;
      } else if (limit) {
        values = clamp_pixels(values, limit);
      }
      store(out + i, values * scale + shift, lanes);
    });
  }

  void* out_;
  bool rounds_to_uint8_;
  const DoubleArray &scales_, &shifts_;
  void (FrameWriter::*write_)(int, int64_t, int64_t, const float*, int, float) const;
};

}  // namespace rk
