// The records of an input pipeline. Their fields match regkernels/reference/transform_params.py.
#pragma once

#include "core/tensor.h"

namespace rk {

enum class Op {
  kIdentity,
  kAxisAligned,
  kResizedCrop,
  kAffine,
  kPerspective,
  kElastic,
  kBrightness,
  kSaturation,
  kHue,
  kPosterize,
  kSolarize,
  kContrast,
  kAutocontrast,
  kEqualize,
  kSharpness,
  kGrayscale,
  kSolarizeAdd,
  kPermuteChannels,
  kBlur,
  kNoise,
  kSaveImage,
  kEndChain,
  kBlendChains
};
enum class Filter { kNone, kNearest, kLinear, kTent, kCubic };
enum class Border { kFill, kEdge, kReflect, kSymmetric };

constexpr int kFillCount = 4, kValueCount = 8, kSideBits = 14, kSeedBits = 24, kNoisePlanes = 64;
constexpr float kTieBreak = 0x1p-10f, kBlurSigmas = 5;

inline bool is_geometric(Op op) { return op >= Op::kAxisAligned && op <= Op::kElastic; }

// An enum or integer that is stored in a floating-point table.
template <class Value, class Real>
struct Packed {
  Real value;

  operator Value() const { return Value(int(value)); }
  void operator=(Value new_value) { value = int(new_value); }
};

template <class Real>
struct OpConfig {
  Packed<Op, Real> op;
  Real height, width;
  Packed<Filter, Real> filter;
  Packed<Border, Real> border;
  Real fill[kFillCount];
};

struct Option : OpConfig<double> {
  double probability, skip_count, out_height, out_width, low[kValueCount], high[kValueCount];
};

struct Slot {
  int64_t first_option, option_count, starts_pass, placement_offset, choice_offset, values_offset;
};

struct Instruction : OpConfig<float> {
  float values[9];
};

struct PassParams {
  float matrix[6];
  Packed<int, float> top, left, bottom, right, height, width;
  Packed<Filter, float> filter, warp_filter;
  float scale_y, scale_x;
  Packed<int, float> out_height, out_width, first_slot, end_slot;
};

// The sampled transform parameters of one sample.
struct SampleParams {
  const Instruction* instructions;
  const PassParams* passes;
  int pass_count;
  float* field;  // two planes of elastic displacements: x, then y
  int64_t field_plane, field_pitch;

  SampleParams(const Tensor& all_instructions, const Tensor& all_passes, const Tensor& fields,
               int64_t sample)
      : instructions(all_instructions.as<Instruction>() + sample * all_instructions.sizes[1]),
        passes(all_passes.as<PassParams>() + sample * all_passes.sizes[1]),
        pass_count(all_passes.sizes[1]),
        field(fields.numel() ? fields.as<float>() + sample * fields.strides[0] : nullptr),
        field_plane(fields.strides[1]),
        field_pitch(fields.strides[2]) {}
};

}  // namespace rk
