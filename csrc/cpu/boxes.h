// Copies a batch and fills boxes in the copy. Each task is a slab of one sample that is small
// enough to stay in cache between the copy and the fill: one read and one write per element. In
// place, only the boxes are written.
#pragma once

#include "core/boxes.h"
#include "cpu/tiles.h"

namespace rk {

// A partition of a sample along its outermost dimension.
struct Slabs {
  static constexpr int64_t kTargetElements = 1 << 15, kMinSampleSize = 256;

  SampleDims dims;
  int64_t slice_size, slices_per_slab, count;

  RK_NO_INLINE Slabs(const Tensor& batch, const IntArray& order)
      : dims(batch, order),
        slice_size(batch.numel() / batch.sizes[0] / dims.size[0]),
        slices_per_slab(minimum(ceil_div(kTargetElements, slice_size), dims.size[0])),
        count(ceil_div(dims.size[0], slices_per_slab)) {}

  int64_t get_begin(int64_t slab) const { return slab * slices_per_slab; }
  int64_t get_end(int64_t slab) const {
    return minimum((slab + 1) * slices_per_slab, dims.size[0]);
  }
};

// The intersection of a box and a slab. Stride arguments are in the order of SampleDims.
struct BoxRegion {
  int rank;
  int64_t begin[kMaxAxes + 1], sizes[kMaxAxes + 1];

  RK_NO_INLINE BoxRegion(const Slabs& slabs, int64_t slab, const int64_t* corners)
      : rank(slabs.dims.rank) {
    for (int dim_index = 0; dim_index < rank; ++dim_index) {
      int64_t first = slabs.dims.get_begin(corners, dim_index);
      int64_t last = slabs.dims.get_end(corners, dim_index);
      if (dim_index == 0) {
        first = maximum(first, slabs.get_begin(slab)), last = minimum(last, slabs.get_end(slab));
      }
      begin[dim_index] = first;
      sizes[dim_index] = maximum<int64_t>(last - first, 0);
    }
  }

  RK_NO_INLINE int64_t numel() const {
    int64_t total = 1;
    for (int dim_index = 0; dim_index < rank; ++dim_index) total *= sizes[dim_index];
    return total;
  }

  RK_NO_INLINE int64_t get_offset(const int64_t* strides) const {
    int64_t total = 0;
    for (int dim_index = 0; dim_index < rank; ++dim_index) {
      total += begin[dim_index] * strides[dim_index];
    }
    return total;
  }

  OffsetCalculator make_offset_calc(const int64_t* strides) const {
    return OffsetCalculator(rank, sizes, strides);
  }

  template <class T>
  void copy(T* dst, const int64_t* dst_strides, const T* src, const int64_t* src_strides) const {
    copy_range(dst + get_offset(dst_strides), make_offset_calc(dst_strides),
               src + get_offset(src_strides), make_offset_calc(src_strides), 0, numel());
  }

  template <class T>
  void fill(T* dst, const int64_t* strides, T value) const {
    type_erased::fill(sizeof value, dst + get_offset(strides), make_offset_calc(strides), numel(),
                      &value);
  }
};

// Calls fill_region(sample index, the sample's data in `out`, region) for each non-empty region. If
// `sample_order` is given, each slab visits the samples in the reverse of that order.
template <class T, class FillRegion>
void copy_and_fill_boxes(Context context, const Tensor& out, const Tensor& x, const Boxes& boxes,
                         const IntArray& order, FillRegion fill_region,
                         const IntArray& sample_order = {}) {
  const BatchView<T> src(x, order), dst(out, order);
  const Slabs slabs(out, order);
  const int64_t task_count = x.sizes[0] * slabs.count, width = x.numel() / x.sizes[0];
  // Copy in a separate pass if there are too few slabs to balance the threads, or if the samples
  // are so small that setup would dominate.
  const bool needs_copy = out.data != x.data;
  const bool copy_separately =
      needs_copy && (task_count < 2 * context.thread_count || width < Slabs::kMinSampleSize);
  if (copy_separately) {
    const OffsetCalculator dst_offset_calc(out, order), src_offset_calc(x, order);
    parallel_for(context, x.numel(), 1, [&](int64_t begin, int64_t end) {
      copy_range(dst.data, dst_offset_calc, src.data, src_offset_calc, begin, end - begin);
    });
  }
  const auto run_tasks = [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const bool in_order = sample_order.empty() || copy_separately;
      const int64_t sample =
          in_order ? task / slabs.count : sample_order.rbegin()[task % x.sizes[0]];
      const int64_t slab = in_order ? task % slabs.count : task / x.sizes[0];
      if (needs_copy && !copy_separately) {
        copy_range(dst[sample], dst.offset_calc, src[sample], src.offset_calc,
                   slabs.get_begin(slab) * slabs.slice_size,
                   (slabs.get_end(slab) - slabs.get_begin(slab)) * slabs.slice_size);
      }
      for (int64_t box = 0; box < boxes.boxes_per_sample; ++box) {
        if (box % 8 == 7) throw_if_interrupted(context);
        const BoxRegion region(slabs, slab, boxes.get_corners(sample, box));
        if (region.numel() > 0) fill_region(sample, dst[sample], region);
      }
    }
  };
  parallel_for(context, task_count,
               slabs.slices_per_slab * slabs.slice_size * (1 + boxes.boxes_per_sample / 8) +
                   128 * boxes.boxes_per_sample,
               run_tasks);
}

}  // namespace rk
