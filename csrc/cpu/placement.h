// Recognizes a pass that only resamples, pads, crops and flips. Its output is one rectangle of the
// resampled image on a constant background, so it needs neither a warp nor a full-size buffer.
#pragma once

#include <optional>

#include "cpu/resample.h"

namespace rk {

struct Placement {
  Box box;                   // the output pixels that are not fill
  IndexRange rows, columns;  // their indices in the resampled image
  const float* fill;         // null if `box` is the entire output
};

// Maps the output indices [begin, end) along one axis to first + step * index in a step's input.
struct AxisMapping {
  int64_t begin, end, first = 0, step = 1;

  // Composes with x -> scale * x + shift. Returns false unless that maps pixels to pixels.
  bool try_compose(float scale, float shift) {
    if (std::abs(scale) != 1 || shift != std::floor(shift)) return false;
    first = scale > 0 ? first + int64_t(shift) : int64_t(shift) - 1 - first;
    step = scale > 0 ? step : -step;
    return true;
  }

  // Drops the indices that map outside [0, size), and returns whether there were any.
  bool clip(int64_t size) {
    const int64_t count = end - begin, low = step > 0 ? -first : first - size + 1;
    const int64_t new_begin = std::clamp(low, begin, end);
    end = std::clamp(low + size, new_begin, end), begin = new_begin;
    return end - begin < count;
  }

  IndexRange get_range() const { return {int(first + step * begin), int(step), int(end - begin)}; }
};

inline std::optional<Placement> find_placement(const SampleParams& params, const PassParams& pass) {
  const bool is_transposed = pass.matrix[0] == 0;
  if (is_transposed || pass.warp_filter > Filter::kNearest) return {};
  if (pass.scale_x != 1 || pass.scale_y != 1) return {};
  AxisMapping rows{0, pass.out_height}, columns{0, pass.out_width};
  const float* fill = nullptr;
  for (int slot = pass.end_slot; slot-- > pass.first_slot;) {
    const Instruction& step = params.instructions[slot];
    const float* m = step.values;
    if (step.op == Op::kIdentity) continue;
    if (step.op != Op::kAxisAligned || m[1] != 0 || m[3] != 0) return {};
    if (!columns.try_compose(m[0], m[2]) || !rows.try_compose(m[4], m[5])) return {};
    const bool pads_rows = rows.clip(step.height), pads_columns = columns.clip(step.width);
    if (!pads_rows && !pads_columns) continue;
    const bool is_other_fill = fill && std::memcmp(fill, step.fill, sizeof step.fill) != 0;
    if (step.border != Border::kFill || is_other_fill) return {};
    fill = step.fill;
  }
  if (rows.begin == rows.end || columns.begin == columns.end) return {};
  const Box box{rows.begin, columns.begin, rows.end, columns.end};
  return Placement{box, rows.get_range(), columns.get_range(), fill};
}

}  // namespace rk
