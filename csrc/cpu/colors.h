// The color instructions, on an image of one or three channels in [0, max_pixel_value].
#pragma once

#include <cmath>

#include "cpu/image_buffer.h"
#include "cpu/transform_params.h"

namespace rk {

struct Rgb {
  VecF32 red, green, blue;

  // A stride of 0 reads a single channel as red, green and blue.
  static RK_INLINE int64_t get_channel_stride(const ImageBuffer& image) {
    return image.channels == 3 ? image.plane_size : 0;
  }
  static RK_INLINE Rgb load_from(const float* red, int64_t channel_stride) {
    return {load(red), load(red + channel_stride), load(red + 2 * channel_stride)};
  }
  RK_INLINE VecF32 compute_luma() const { return 0.2989f * red + 0.587f * green + 0.114f * blue; }
};

template <class Function>
RK_INLINE void map_channel(ImageBuffer& image, int channel, Function function) {
  const int64_t offset = channel * image.plane_size;
  image.for_each_vector(
      [=](float* address, int) { store(address + offset, function(load(address + offset))); });
}

template <class Function>
RK_INLINE void map_values(ImageBuffer& image, Function function) {
  for (int channel = 0; channel < image.channels; ++channel) map_channel(image, channel, function);
}

template <class Function>
RK_INLINE void map_pixels(ImageBuffer& image, Function function) {
  const int64_t channel_stride = Rgb::get_channel_stride(image);
  image.for_each_vector([=](float* address, int) {
    const Rgb result = function(Rgb::load_from(address, channel_stride));
    store(address, result.red);
    store(address + channel_stride, result.green);
    store(address + 2 * channel_stride, result.blue);
  });
}

inline void rescale_channel(ImageBuffer& image, int channel, float factor, float shift,
                            float max_pixel_value) {
  map_channel(image, channel,
              [=](VecF32 v) { return clamp_pixels(v * factor + shift, max_pixel_value); });
}

inline void rescale(ImageBuffer& image, float factor, float shift, float max_pixel_value) {
  for (int channel = 0; channel < image.channels; ++channel) {
    rescale_channel(image, channel, factor, shift, max_pixel_value);
  }
}

inline float compute_mean_luma(const ImageBuffer& image, bool is_single_channel) {
  const int64_t channel_stride = Rgb::get_channel_stride(image);
  double total = 0;
  VecF32 row = {};
  image.for_each_vector([&](const float* address, int remaining) {
    const VecF32 luma =
        is_single_channel ? load(address) : Rgb::load_from(address, channel_stride).compute_luma();
    row += get_lane_indices<VecI32>() < remaining ? luma : VecF32{};
    if (remaining <= kFloatLanes) total += sum_lanes(row), row = VecF32{};
  });
  return total / (double(image.height) * image.width);
}

RK_INLINE Rgb adjust_hue(Rgb pixel, float hue_shift) {
  const auto [red, green, blue] = pixel;
  // The product is NaN if any channel is, and otherwise 0.
  const VecF32 max_channel =
      lanewise_max(red, lanewise_max(green, blue)) + (red + green + blue) * 0;
  const VecF32 value_range = max_channel - lanewise_min(red, lanewise_min(green, blue));
  const VecF32 difference = max_channel == red     ? green - blue
                            : max_channel == green ? blue - red
                                                   : red - green;
  const VecF32 sector = max_channel == red     ? VecF32{}
                        : max_channel == green ? splat<VecF32>(2)
                                               : splat<VecF32>(4);
  const VecF32 hue = sector + difference / (value_range > 0 ? value_range : splat<VecF32>(1)) +
                     (6 * hue_shift + 6);
  const auto channel = [=](float phase) RK_INLINE_LAMBDA {
    const VecF32 position =
        hue + phase - 6 * convert_to_float(truncate_to_int((hue + phase) * (1.0f / 6)));
    return max_channel - value_range * clamp_nan_to_low(lanewise_min(position, 4 - position), 0, 1);
  };
  return {channel(5), channel(3), channel(1)};
}

inline void autocontrast(ImageBuffer& image, int channel, float min_range, float max_pixel_value) {
  const int64_t offset = channel * image.plane_size;
  VecF32 lows = splat<VecF32>(*image.row(channel, 0)), highs = lows, nans = {};
  image.for_each_vector([&](const float* address, int remaining) {
    const VecF32 values = get_lane_indices<VecI32>() < remaining ? load(address + offset) : lows;
    lows = lanewise_min(values, lows), highs = lanewise_max(values, highs);
    nans = values != values ? values : nans;
  });
  const float low =
      reduce_lanes(lows, [](auto a, auto b) { return a < b ? a : b; }) + sum_lanes(nans);
  const float value_range = reduce_lanes(highs, [](auto a, auto b) { return a > b ? a : b; }) - low;
  if (value_range <= min_range) return;
  rescale_channel(image, channel, max_pixel_value / value_range,
                  -low * max_pixel_value / value_range, max_pixel_value);
}

// `values` has the scale and shift from a pixel value to its bin, and the bin width.
inline void equalize(ImageBuffer& image, int channel, const float* values) {
  const int64_t offset = channel * image.plane_size;
  const auto to_bins = [scale = values[0], shift = values[1]](VecF32 v) RK_INLINE_LAMBDA {
    return truncate_to_int(clamp_nan_to_low(v * scale + shift, 0, 255));
  };
  // Four histograms avoid store forwarding stalls on equal neighbors. Bin 256 counts the padding.
  int32_t counts[4][257] = {};
  image.for_each_vector([&](const float* address, int remaining) {
    const VecI32 bins =
        get_lane_indices<VecI32>() < remaining ? to_bins(load(address + offset)) : 256;
    RK_UNROLL
    for (int lane = 0; lane < kFloatLanes; ++lane) ++counts[lane % 4][bins[lane]];
  });
  int32_t cumulative[256], total = 0, count_below_max = 0;
  for (int bin = 0; bin < 256; ++bin) {
    cumulative[bin] = total;
    total += counts[0][bin] + counts[1][bin] + counts[2][bin] + counts[3][bin];
    if (total > cumulative[bin]) count_below_max = cumulative[bin];
  }
  const int32_t pixels_per_bin = count_below_max / 255;
  float table[256];
  for (int bin = 0; bin < 256; ++bin) {
    const int32_t equalized_bin =
        pixels_per_bin ? (cumulative[bin] + pixels_per_bin / 2) / pixels_per_bin : bin;
    table[bin] = minimum(equalized_bin, 255) * values[2];
  }
  map_channel(image, channel, [&](VecF32 v) {
    const VecI32 bins = to_bins(v);
    VecF32 equalized;
    RK_UNROLL
    for (int lane = 0; lane < kFloatLanes; ++lane) equalized[lane] = table[bins[lane]];
    return v != v ? v : equalized;
  });
}

// Blends with a 3x3 blur whose center weight is 5/13. Border pixels are copied.
inline void sharpen(ImageBuffer& out, const ImageBuffer& image, float factor,
                    float max_pixel_value) {
  const int height = image.height, width = image.width, pitch = image.pitch;
  out.resize(image.channels, height, width);
  for (int channel = 0; channel < image.channels; ++channel) {
    for (int row = 0; row < height; ++row) {
      const float* source = image.row(channel, row);
      float* target = out.row(channel, row);
      std::copy_n(source, round_up(width, kFloatLanes), target);
      if (row == 0 || row == height - 1) continue;
      const auto sum_column = [=](const float* address) RK_INLINE_LAMBDA {
        return load(address - pitch) + load(address) + load(address + pitch);
      };
      for_each_vector<float>(width - 2, [=](int64_t i, auto lanes) {
        const VecF32 center = load(source + i + 1);
        const VecF32 sum = sum_column(source + i) + sum_column(source + i + 1) +
                           sum_column(source + i + 2) + 4 * center;
        store(target + i + 1, center * factor + sum * ((1 - factor) / 13), lanes);
      });
    }
  }
  rescale(out, 1, 0, max_pixel_value);
}

inline void apply_color_op(ImageBuffer& image, ImageBuffer& temporary,
                           const Instruction& instruction, float max_pixel_value) {
  const float *values = instruction.values, amount = values[0];
  switch (Op(instruction.op)) {
    case Op::kBrightness:
      return rescale(image, amount, 0, max_pixel_value);
    case Op::kContrast:
      return rescale(image, amount, (1 - amount) * compute_mean_luma(image, values[1] != 0),
                     max_pixel_value);
    case Op::kGrayscale:
      return map_pixels(image, [](Rgb pixel) {
        const VecF32 luma = pixel.compute_luma();
        return Rgb{luma, luma, luma};
      });
    case Op::kSaturation:
      return map_pixels(image, [=](Rgb pixel) {
        const VecF32 luma = (1 - amount) * pixel.compute_luma();
        const auto blend = [=](VecF32 v) {
          return clamp_pixels(v * amount + luma, max_pixel_value);
        };
        return Rgb{blend(pixel.red), blend(pixel.green), blend(pixel.blue)};
      });
    case Op::kHue:
      return map_pixels(image, [=](Rgb pixel) { return adjust_hue(pixel, amount); });
    case Op::kPosterize:
      return map_values(
          image, [=, shift = values[1], bin_width = values[2], last_bin = values[3]](VecF32 v) {
        const VecI32 bins = truncate_to_int(clamp_nan_to_low(v * amount + shift, 0, last_bin));
        return v != v ? v : convert_to_float(bins) * bin_width;
      });
    case Op::kSolarize:
      return map_values(image, [=](VecF32 v) { return v >= amount ? max_pixel_value - v : v; });
    case Op::kSolarizeAdd:
      return map_values(image, [=, addend = values[1]](VecF32 v) {
        return v < amount ? lanewise_min(v + addend, splat<VecF32>(max_pixel_value)) : v;
      });
    case Op::kPermuteChannels:
      return map_pixels(image, [=, second = values[1], third = values[2]](Rgb pixel) {
        const auto select = [&](float channel) RK_INLINE_LAMBDA {
          return channel == 0 ? pixel.red : channel == 1 ? pixel.green : pixel.blue;
        };
        return Rgb{select(amount), select(second), select(third)};
      });
    case Op::kAutocontrast:
      for (int c = 0; c < image.channels; ++c) autocontrast(image, c, amount, max_pixel_value);
      return;
    case Op::kEqualize:
      for (int c = 0; c < image.channels; ++c) equalize(image, c, values);
      return;
    case Op::kSharpness:
      sharpen(temporary, image, amount, max_pixel_value);
      return std::swap(image, temporary);
    default:
      return;
  }
}

}  // namespace rk
