// The blur and noise instructions, and the buffers that AugMix's instructions use.
#pragma once

#include <cmath>

#include "cpu/image_buffer.h"
#include "cpu/random_values.h"
#include "cpu/transform_params.h"

namespace rk {

// Applies a Gaussian along one axis, with reflect padding. The radius is less than that side.
inline void blur(ImageBuffer& out, const ImageBuffer& image, const Instruction* instruction) {
  const float* values = instruction->values;
  const bool is_horizontal = values[2] != 0;
  const float sigma = instruction[is_horizontal ? -1 : 0].values[0];
  const int radius = minimum(values[1], std::ceil(kBlurSigmas * sigma));
  const int height = image.height, width = image.width;
  std::vector<float> weights(radius + 1, 1), padded_row(image.pitch + 2 * radius);
  float total = 1;
  for (int tap = 1; tap <= radius; ++tap) {
    total += 2 * (weights[tap] = std::exp(-0.5f * (tap / sigma) * (tap / sigma)));
  }
  for (float& weight : weights) weight /= total;
  std::vector<const float*> all_sources(2 * radius + 1);
  const float** sources = &all_sources[radius];  // indexed by the signed distance of the tap
  out.resize(image.channels, height, width);
  for (int channel = 0; channel < image.channels; ++channel) {
    for (int row = 0; row < height; ++row) {
      if (is_horizontal) {
        float* start = &padded_row[radius];
        std::copy_n(image.row(channel, row), width, start);
        for (int tap = 1; tap <= radius; ++tap) {
          start[-tap] = start[tap], start[width - 1 + tap] = start[width - 1 - tap];
        }
        for (int tap = -radius; tap <= radius; ++tap) sources[tap] = start + tap;
      } else {
        for (int tap = -radius; tap <= radius; ++tap) {
          const int index = std::abs(row + tap);
          sources[tap] = image.row(channel, minimum(index, 2 * height - 2 - index));
        }
      }
      float* target = out.row(channel, row);
      const auto write_vectors = [&](int column, auto count) RK_INLINE_LAMBDA {
        constexpr int kCount = decltype(count)::value;
        VecF32 sums[kCount];
        RK_UNROLL
        for (int i = 0; i < kCount; ++i) {
          sums[i] = weights[0] * load(sources[0] + column + i * kFloatLanes);
        }
        for (int tap = 1; tap <= radius; ++tap) {
          const float *before = sources[-tap] + column, *after = sources[tap] + column;
          RK_UNROLL
          for (int i = 0; i < kCount; ++i) {
            sums[i] +=
                weights[tap] * (load(before + i * kFloatLanes) + load(after + i * kFloatLanes));
          }
        }
        RK_UNROLL
        for (int i = 0; i < kCount; ++i) store(target + column + i * kFloatLanes, sums[i]);
      };
      int column = 0;
      for (; column + 4 * kFloatLanes <= width; column += 4 * kFloatLanes) {
        write_vectors(column, std::integral_constant<int, 4>());
      }
      for (; column < width; column += kFloatLanes) {
        write_vectors(column, std::integral_constant<int, 1>());
      }
    }
  }
}

inline void add_noise(ImageBuffer& image, const float* values, int64_t frame,
                      float max_pixel_value) {
  const float mean = values[0], sigma = values[1];
  const bool clamps = values[2] != 0, truncates = values[3] != 0, shares_channels = values[4] != 0;
  const Key key = {int64_t(values[5]) + (int64_t(values[6]) << kSeedBits), int64_t(values[7]),
                   nullptr};
  const RandomValues random(key, 0);
  constexpr int kRows = 8;  // per call of the generator, which has a fixed cost
  const int64_t width = image.width;
  std::vector<float> normals(kRows * width + kFloatLanes);
  for (int channel = 0; channel < image.channels; ++channel) {
    const int64_t plane = frame * kNoisePlanes + (shares_channels ? 0 : channel);
    for (int row = 0; row < image.height; ++row) {
      if (row % kRows == 0) {
        random.generate_normal(normals.data(), (plane << 2 * kSideBits) + row * width,
                               minimum(kRows, image.height - row) * width);
      }
      float* pixels = image.row(channel, row);
      for (int column = 0; column < width; column += kFloatLanes) {
        VecF32 noise = load(&normals[row % kRows * width + column]) * sigma + mean;
        if (truncates) {
          noise = convert_to_float(
              truncate_to_int(clamp_nan_to_low(noise, -max_pixel_value, max_pixel_value)));
        }
        const VecF32 sum = load(pixels + column) + noise;
        store(pixels + column, clamps ? clamp_pixels(sum, max_pixel_value) : sum);
      }
    }
  }
}

// The input of AugMix's chains, and the weighted mean of their outputs.
class ChainMixer {
 public:
  void save(const ImageBuffer& image) { copy(saved_, image); }

  void end_chain(ImageBuffer& image, float weight) {
    if (weight == 1) {
      std::swap(mean_, image);
    } else {
      blend(mean_, image, weight);
    }
    copy(image, saved_);
  }

  void blend_chains(ImageBuffer& image, float weight) {
    blend(mean_, image, weight);
    std::swap(mean_, image);
  }

 private:
  static void copy(ImageBuffer& out, const ImageBuffer& image) {
    out.resize(image.channels, image.height, image.width);
    std::copy_n(image.row(0, 0), image.channels * image.plane_size, out.row(0, 0));
  }

  static void blend(ImageBuffer& out, const ImageBuffer& image, float weight) {
    for (int channel = 0; channel < image.channels; ++channel) {
      for (int row = 0; row < image.height; ++row) {
        const float* source = image.row(channel, row);
        float* target = out.row(channel, row);
        for (int column = 0, width = image.width; column < width; column += kFloatLanes) {
          store(target + column,
                load(target + column) * (1 - weight) + load(source + column) * weight);
        }
      }
    }
  }

  ImageBuffer saved_, mean_;
};

}  // namespace rk
