// Maps output pixels to source coordinates through the warps of a pass.
#pragma once

#include "cpu/interpolate.h"
#include "cpu/transform_params.h"

namespace rk {

// The warps of one pass, in reverse order.
class WarpChain {
 public:
  WarpChain(const SampleParams& params, const PassParams& pass) : params_(params), pass_(pass) {
    for (int slot = pass.end_slot; slot-- > pass.first_slot;) {
      if (is_geometric(params.instructions[slot].op)) steps_.push_back(params.instructions + slot);
    }
  }

  // Maps `points` to the resampled image. If any point is outside the input of a step that fills,
  // it calls on_fill(step, coverage). If each vector is part of one output row, `field_indices` has
  // the index of its first point in the elastic field; otherwise it is null.
  template <bool kBilinear, int kCount, class OnFill>
  RK_INLINE void apply_inverse(Points (&points)[kCount], const int64_t* field_indices,
                               OnFill on_fill) const {
    for (const Instruction* step : steps_) {
      const float height = step->height, width = step->width;
      VecI32 is_outside = {};
      RK_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const Points point = points[i] =
            transform(points[i], *step, field_indices ? field_indices[i] : -1);
        is_outside |= (clamp_nan_to_low(point.x, 0.5f, width - 0.5f) != point.x) |
                      (clamp_nan_to_low(point.y, 0.5f, height - 0.5f) != point.y);
      }
      field_indices = nullptr;
      if (!is_any_set(is_outside)) continue;
      const Border border = step->border;
      VecF32 step_coverage[kCount];
      RK_UNROLL
      for (int i = 0; i < kCount; ++i) {
        auto [x, y] = points[i];
        step_coverage[i] =
            compute_coverage<kBilinear>(x, width) * compute_coverage<kBilinear>(y, height);
        if (border >= Border::kReflect) {
          const float inset = border == Border::kReflect;
          x = lanewise_min(lanewise_max(x, inset - x), 2 * width - inset - x);
          y = lanewise_min(lanewise_max(y, inset - y), 2 * height - inset - y);
        }
        points[i] = {clamp_nan_to_low(x, 0.5f, width - 0.5f),
                     clamp_nan_to_low(y, 0.5f, height - 0.5f)};
      }
      if (border == Border::kFill) on_fill(*step, step_coverage);
    }
    RK_UNROLL
    for (Points& point : points) point = {point.x * pass_.scale_x, point.y * pass_.scale_y};
  }

 private:
  RK_INLINE Points transform(Points point, const Instruction& step, int64_t field_index) const {
    const float* m = step.values;
    if (step.op == Op::kElastic) {
      const Points shift = field_index < 0 ? interpolate_field(point, step.height, step.width)
                                           : load_field(field_index);
      return {point.x + shift.x, point.y + shift.y};
    }
    const VecF32 x = m[0] * point.x + (m[1] * point.y + m[2]),
                 y = m[3] * point.x + (m[4] * point.y + m[5]);
    if (step.op != Op::kPerspective) return {x, y};
    const VecF32 divisor = m[6] * point.x + (m[7] * point.y + m[8]);
    return {x / divisor, y / divisor};
  }

  static RK_INLINE bool is_any_set(VecI32 lanes) {
    return reduce_lanes(lanes, [](auto a, auto b) { return a | b; });
  }

  template <bool kBilinear>
  static RK_INLINE VecF32 compute_coverage(VecF32 coordinate, float size) {
    if (kBilinear)
      return clamp_nan_to_low(lanewise_min(coordinate, size - coordinate) + 0.5f, 0, 1);
    const VecF32 is_past_start = coordinate + kTieBreak >= 0 ? splat<VecF32>(1) : VecF32{};
    return coordinate + kTieBreak < size ? is_past_start : VecF32{};
  }

  RK_INLINE Points load_field(int64_t index) const {
    const float* upcoming = params_.field + index + 4 * params_.field_pitch;
    __builtin_prefetch(upcoming, 0, 2), __builtin_prefetch(upcoming + params_.field_plane, 0, 2);
    return {load(params_.field + index), load(params_.field + params_.field_plane + index)};
  }

  __attribute__((noinline)) Points interpolate_field(Points point, int height, int width) const {
    const Interpolator<true> interpolate(point, height, width, params_.field_pitch);
    return {interpolate(params_.field), interpolate(params_.field + params_.field_plane)};
  }

  const SampleParams& params_;
  const PassParams& pass_;
  std::vector<const Instruction*> steps_;
};

}  // namespace rk
