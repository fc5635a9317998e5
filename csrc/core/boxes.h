// Boxes of a batch are int64 [N, boxes_per_sample, 2, axis_count]: the inclusive lower corner, then
// the exclusive upper corner.
#pragma once

#include "core/offset_calculator.h"
#include "core/rate.h"

namespace rk {

constexpr int kMaxAxes = 3;

struct Boxes {
  const int64_t* corners;
  int64_t boxes_per_sample;
  int axis_count;

  explicit Boxes(const Tensor& boxes)
      : corners(boxes.as<int64_t>()),
        boxes_per_sample(boxes.sizes[1]),
        axis_count(boxes.sizes[3]) {}

  RK_INLINE const int64_t* get_corners(int64_t sample, int64_t box) const {
    return corners + (sample * boxes_per_sample + box) * 2 * axis_count;
  }
};

// Samples Cutout's boxes, with one Philox call for each box.
struct CutoutSampler {
  struct Range {
    int64_t begin, end;
  };

  int64_t hole_count;
  int axis_count;
  int64_t extent[kMaxAxes], hole_size[kMaxAxes];
  Key key;
  int64_t offset;
  KeepThreshold skip_threshold;

  CutoutSampler(const Key& key, int64_t hole_count, const int64_t* extents,
                const IntArray& hole_sizes, double prob, int64_t offset)
      : hole_count(hole_count),
        axis_count(hole_sizes.size()),
        key(key),
        offset(offset),
        skip_threshold(prob) {
    for (int axis = 0; axis < axis_count; ++axis) {
      extent[axis] = extents[axis];
      hole_size[axis] = hole_sizes[axis];
    }
  }

  RK_INLINE PhiloxWords<uint32_t> generate(int64_t sample, int64_t hole) const {
    return RandomStream(key, offset).generate(sample * hole_count + hole);
  }

  // Returns whether a sample gets no holes. `words` are the random words of its first hole.
  RK_INLINE bool is_skipped(const PhiloxWords<uint32_t>& words) const {
    return skip_threshold.is_kept(words.word[3]);
  }

  RK_INLINE Range get_range(uint32_t word, int axis) const {
    const int64_t start = to_uniform_index(word, extent[axis]) - hole_size[axis] / 2;
    return {maximum<int64_t>(start, 0), minimum(start + hole_size[axis], extent[axis])};
  }

  RK_INLINE void write_box(int64_t* corners, int64_t sample, int64_t hole) const {
    const auto words = generate(sample, hole);
    const bool skipped = is_skipped(hole == 0 ? words : generate(sample, 0));
    RK_UNROLL
    for (int axis = 0; axis < kMaxAxes; ++axis) {
      if (axis >= axis_count) break;
      const Range range = skipped ? Range{} : get_range(words.word[axis], axis);
      corners[axis] = range.begin, corners[axis_count + axis] = range.end;
    }
  }

  void write_boxes(int64_t* corners, int64_t sample_count) const {
    for (int64_t box = 0; box < sample_count * hole_count; ++box) {
      write_box(corners + box * 2 * axis_count, box / hole_count, box % hole_count);
    }
  }
};

// The dimensions of one sample of a batch [N, C, spatial...], outermost in memory first.
struct SampleDims {
  static constexpr int kChannel = -1;

  int rank = 0;
  int axis[kMaxAxes + 1];  // the spatial axis, or kChannel
  int64_t size[kMaxAxes + 1], stride[kMaxAxes + 1];

  RK_NO_INLINE SampleDims(const Tensor& batch, const IntArray& order) {
    for (int dim_index = 0; dim_index < batch.rank; ++dim_index) {
      const int dim = get_dim(order, dim_index);
      if (dim == 0) continue;
      axis[rank] = dim - 2;
      size[rank] = batch.sizes[dim];
      stride[rank++] = batch.strides[dim];
    }
  }

  // The half-open range that a box covers along dimension `dim_index`.
  RK_INLINE int64_t get_begin(const int64_t* corners, int dim_index) const {
    return axis[dim_index] == kChannel ? 0 : corners[axis[dim_index]];
  }
  RK_INLINE int64_t get_end(const int64_t* corners, int dim_index) const {
    return axis[dim_index] == kChannel ? size[dim_index] : corners[rank - 1 + axis[dim_index]];
  }
};

}  // namespace rk
