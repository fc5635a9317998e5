// DropBlock's geometry and seed rate, as specified in regkernels/reference/dropblock.py.
//
// The mask is one flat bit array. Seeds are sampled only where the whole block fits, so shifting
// the entire array dilates every seed without crossing the border of a feature map.
#pragma once

#include <cmath>

#include "core/boxes.h"
#include "core/scalar_array.h"

namespace rk {

struct DropBlockGeometry {
  static constexpr int kShiftsPerPass = 8;
  static constexpr int kNewtonSteps = 12;

  int axis_count;
  int64_t extent[kMaxAxes], block_size[kMaxAxes], seed_extent[kMaxAxes], stride[kMaxAxes];
  int64_t area = 1, plane_seed_count = 1;
  int64_t interleaved_planes;  // C if channels-last, else 1
  int64_t candidate_count;     // positions that can be a seed
  OffsetCalculator
      corner_offsets;  // from a candidate's index to the bit of its block's first corner

  DropBlockGeometry(const IntArray& shape, const IntArray& block_sizes, bool channels_last)
      : axis_count(block_sizes.size()), interleaved_planes(channels_last ? shape[1] : 1) {
    IntArray seed_shape = shape, strides(shape.size());
    for (int axis = axis_count - 1; axis >= 0; --axis) {
      extent[axis] = shape[2 + axis], block_size[axis] = block_sizes[axis];
      seed_shape[2 + axis] = seed_extent[axis] = extent[axis] - block_size[axis] + 1;
      strides[2 + axis] = stride[axis] = area * interleaved_planes;
      area *= extent[axis], plane_seed_count *= seed_extent[axis];
    }
    strides[0] = area * shape[1], strides[1] = channels_last ? 1 : area;
    candidate_count = compute_product(seed_shape);
    corner_offsets = OffsetCalculator(shape.size(), seed_shape.data(), strides.data());
  }

  // Calls dilate(step, max_shift) for each pass. It must OR the bit array with copies of itself
  // that are shifted up by step, 2 * step, ... and finally by max_shift.
  template <class Dilate>
  RK_INLINE void for_each_dilation_pass(Dilate dilate) const {
    RK_NO_UNROLL
    for (int axis = 0; axis < axis_count; ++axis) {
      RK_NO_UNROLL
      for (int64_t length = 1; length < block_size[axis]; length *= kShiftsPerPass) {
        dilate(length * stride[axis],
               (minimum(length * kShiftsPerPass, block_size[axis]) - length) * stride[axis]);
      }
    }
  }

  // Returns the seed rate that drops a fraction p of the feature map, by Newton's method. The terms
  // of each sum are divided among `thread_count` threads, and `reduce_sum` adds across those
  // threads.
  template <class ReduceSum>
  RK_INLINE double solve_seed_rate(double p, int thread_index, int thread_count,
                                   ReduceSum reduce_sum) const {
    if (!(p > 0) || p >= 1) return p > 0;
    int64_t term_count = 1;
    for (int axis = 0; axis < axis_count; ++axis) {
      term_count *= minimum(block_size[axis], seed_extent[axis]);
    }
    const double target = log1p(-minimum(p, 1 - 0x1p-40));
    double t = 0;
    RK_NO_UNROLL
    for (int step = 0; step < kNewtonSteps; ++step) {
      double survival = 0, derivative = 0;
      RK_NO_UNROLL
      for (int64_t term = thread_index; term < term_count; term += thread_count) {
        double covering_seeds = 1, pixel_count = 1;
        int64_t remainder = term;
        RK_NO_UNROLL
        for (int axis = 0; axis < axis_count; ++axis) {
          const int64_t max_coverage = minimum(block_size[axis], seed_extent[axis]);
          const int64_t coverage = remainder % max_coverage + 1;
          remainder /= max_coverage;
          covering_seeds *= coverage;
          pixel_count *= coverage < max_coverage ? 2 : extent[axis] - 2 * (max_coverage - 1);
        }
        const double surviving = pixel_count * exp(-t * covering_seeds);
        survival += surviving, derivative += surviving * covering_seeds;
      }
      survival = reduce_sum(survival), derivative = reduce_sum(derivative);
      t += (log(survival / area) - target) * survival / derivative;
    }
    return -expm1(-t);
  }
};

// Returns p * rate_multiplier, clamped to [0, 1]. NaN gives 0.
RK_INLINE double get_scaled_seed_rate(double p, double rate_multiplier) {
  return p > 0 ? minimum(minimum(p, 1.0) * rate_multiplier, 1.0) : 0.0;
}

}  // namespace rk
