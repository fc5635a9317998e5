// Samples the parameters of a batch augmentation, as specified in
// regkernels/reference/sample_batch.py.
#include <algorithm>

#include "core/boxes.h"
#include "core/mixup.h"
#include "cpu/permutation.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

constexpr int kEraseGroups = 8, kEraseAttempts = 10;

// Returns the side of a cube whose volume is `fraction`.
double get_cube_side(double fraction, int axis_count) {
  return axis_count == 1   ? fraction
         : axis_count == 2 ? std::sqrt(fraction)
                           : std::exp(std::log(fraction) / 3);
}

// Writes the CutMix box, and returns the fraction of the sample that is outside it.
float sample_cutmix_box(int64_t* corners, const PhiloxWords<uint32_t>& words,
                        const IntArray& extents, float lam) {
  const int axis_count = extents.size();
  double covered = 1;
  for (int axis = 0; axis < axis_count; ++axis) {
    const int64_t half = int64_t(get_cube_side(1 - double(lam), axis_count) * extents[axis]) / 2;
    const int64_t center = to_uniform_index(words.word[axis], extents[axis]);
    corners[axis] = maximum<int64_t>(center - half, 0);
    corners[axis_count + axis] = minimum(center + half, extents[axis]);
    covered *=
        double(corners[axis_count + axis] - corners[axis]) / maximum<int64_t>(extents[axis], 1);
  }
  return 1 - covered;
}

void sample_mixing(const Tensor& perm, float* lam, float* weights, int64_t* boxes,
                   const RandomStream& mixup, const RandomStream& cutmix,
                   const FixedMixupParams& fixed, const IntArray& extents,
                   const DoubleArray& mixing_config, bool per_sample) {
  const double mixup_alpha = mixing_config[0], cutmix_alpha = mixing_config[1];
  const KeepThreshold skip_threshold(mixing_config[2]), mixup_threshold(mixing_config[3]);
  const int box_stride = 2 * extents.size();
  for (int64_t sample = 0; sample < perm.numel(); ++sample) {
    const auto words = mixup.generate(sample);
    perm.as<int64_t>()[sample] = fixed.perm ? fixed.get_partner(sample) : get_sort_key(words);
    int64_t* corners = boxes + sample * box_stride;
    if (sample > 0 && !per_sample && !fixed.has_lam) {
      lam[sample] = lam[0], weights[sample] = weights[0];
      std::copy_n(boxes, box_stride, corners);
      continue;
    }
    const int64_t param_index = per_sample ? sample : 0;
    const auto decision_words = cutmix.generate(2 * param_index + 1);
    lam[sample] = weights[sample] = 1;
    std::fill_n(corners, box_stride, 0);
    if (skip_threshold.is_kept(decision_words.word[0])) continue;
    const bool use_mixup = mixup_threshold.is_kept(decision_words.word[1]);
    const float sampled_lam =
        fixed.has_lam ? float(fixed.lam[sample])
                      : sample_symmetric_beta(words, use_mixup ? mixup_alpha : cutmix_alpha);
    if (use_mixup) {
      lam[sample] = weights[sample] = sampled_lam;
    } else {
      lam[sample] =
          sample_cutmix_box(corners, cutmix.generate(2 * param_index), extents, sampled_lam);
    }
  }
}

void sample_erasing_box(int64_t* corners, const RandomStream& stream, int64_t sample,
                        const IntArray& extents, const DoubleArray& erasing_config) {
  const int axis_count = extents.size();
  std::fill_n(corners, 2 * axis_count, 0);
  const auto placement = stream.generate(sample * kEraseGroups);
  if (KeepThreshold(erasing_config[0]).is_kept(placement.word[3])) return;
  for (int attempt = 0; attempt < kEraseAttempts; ++attempt) {
    const auto words = stream.generate(sample * kEraseGroups + 1 + attempt / 2);
    const auto sample_uniform = [&](int word, double min_value, double max_value) {
      return min_value +
             (max_value - min_value) * to_unit_interval(words.word[attempt % 2 * 2 + word]);
    };
    const double side =
        get_cube_side(sample_uniform(0, erasing_config[1], erasing_config[2]), axis_count);
    const int64_t height = axis_count > 1 ? extents[axis_count - 2] : 1;
    const int64_t width = extents[axis_count - 1];
    const double square_side = side * std::sqrt(double(height) * width);
    double box_size[kMaxAxes] = {side * extents[0]};
    const auto set_aspect = [&](double sqrt_aspect) {
      if (axis_count > 1) {
        box_size[axis_count - 2] = square_side * sqrt_aspect,
                              box_size[axis_count - 1] = square_side / sqrt_aspect;
      }
    };
    const double sqrt_aspect =
        std::exp(sample_uniform(1, erasing_config[3], erasing_config[4]) / 2);
    set_aspect(sqrt_aspect);
    bool fits = true;
    for (int axis = 0; axis < axis_count; ++axis) {
      fits &= box_size[axis] + 0.5 < maximum<int64_t>(extents[axis], 2);
    }
    if (!fits) {
      if (attempt < kEraseAttempts - 1) continue;
      const double clamped_side = maximum(square_side, 1e-30);
      set_aspect(minimum(maximum(sqrt_aspect, clamped_side / maximum<int64_t>(width, 1)),
                         maximum<int64_t>(height, 1) / clamped_side));
    }
    for (int axis = 0; axis < axis_count; ++axis) {
      const int64_t length = minimum(int64_t(box_size[axis] + 0.5), extents[axis]);
      corners[axis] = to_uniform_index(placement.word[axis], extents[axis] - length + 1);
      corners[axis_count + axis] = corners[axis] + length;
    }
    return;
  }
}

void sample_spatial_params(int64_t* spatial, const PhiloxWords<uint32_t>& words,
                           const DoubleArray& spatial_config) {
  const int64_t padding = spatial_config[0];
  spatial[0] = to_uniform_index(words.word[0], 2 * padding + 1) - padding;
  spatial[1] = to_uniform_index(words.word[1], 2 * padding + 1) - padding;
  spatial[2] = !KeepThreshold(spatial_config[1]).is_kept(words.word[2]);
  spatial[3] = spatial_config[2] != 0 ? words.word[3] >> 30 : 0;
}

}  // namespace

void sample_erase_regions(Context, Tensor boxes, Key key, const IntArray& extents,
                          const DoubleArray& erasing_config, int64_t offset) {
  for (int64_t sample = 0; sample < boxes.sizes[0]; ++sample) {
    sample_erasing_box(boxes.as<int64_t>() + sample * 2 * extents.size(), RandomStream(key, offset),
                       sample, extents, erasing_config);
  }
}

void sample_batch(Context context, Tensor perm, Tensor lam, Tensor weights, Tensor mix_boxes,
                  Tensor holes, Tensor spatial_params, Key key, OptionalTensor fixed_perm,
                  std::optional<ScalarOrTensor> fixed_lam, const IntArray& extents,
                  const DoubleArray& mixing_config, bool per_sample,
                  const DoubleArray& erasing_config, const IntArray& hole_size,
                  const DoubleArray& spatial_config, bool compute_ranks, const IntArray& offsets) {
  const auto get_stream = [&](int stage) { return RandomStream(key, offsets[stage]); };
  if (mixing_config.empty()) {
    for (int64_t sample = 0; sample < perm.numel(); ++sample) {
      perm.as<int64_t>()[sample] = sample;
      lam.as<float>()[sample] = 1;
    }
  } else {
    const FixedMixupParams fixed(fixed_perm, fixed_lam);
    check_fixed_params(fixed, perm.numel());
    sample_mixing(perm, lam.as<float>(), weights.as<float>(), mix_boxes.as<int64_t>(),
                  get_stream(0), get_stream(1), fixed, extents, mixing_config, per_sample);
    if (compute_ranks && !fixed.perm) replace_with_ranks(context, perm.as<int64_t>(), perm.numel());
  }
  if (!hole_size.empty()) {
    CutoutSampler(key, holes.sizes[1], extents.data(), hole_size, erasing_config[0], offsets[2])
        .write_boxes(holes.as<int64_t>(), holes.sizes[0]);
  } else if (!erasing_config.empty()) {
    sample_erase_regions(context, holes, key, extents, erasing_config, offsets[3]);
  }
  for (int64_t sample = 0; sample < spatial_params.sizes[0]; ++sample) {
    sample_spatial_params(spatial_params.as<int64_t>() + 4 * sample, get_stream(4).generate(sample),
                          spatial_config);
  }
}

}  // namespace rk
