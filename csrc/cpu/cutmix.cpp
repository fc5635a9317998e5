// CutMix. Out of place, a box is pasted immediately after the partner was copied, so its pixels are
// in cache. In place, each thread follows the permutation's cycles through one slab, so that each
// partner is read before its own box is overwritten.
#include "cpu/boxes.h"
#include "cpu/permutation.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

template <class T>
void paste_in_place(Context context, const Tensor& x, const int64_t* partners, const Boxes& boxes,
                    const IntArray& sample_order, const IntArray& order) {
  const BatchView<T> batch(x, order);
  const Slabs slabs(x, order);
  const int64_t* strides = slabs.dims.stride;
  const int64_t slab_elements = slabs.slices_per_slab * slabs.slice_size;
  parallel_for(context, slabs.count, x.sizes[0] * slab_elements, [&](int64_t begin, int64_t end) {
    const auto saved_leader = allocate_scratch<T>(slab_elements);
    for (int64_t slab = begin; slab < end; ++slab) {
      for (size_t first = 0, last = 0; first < sample_order.size(); first = ++last) {
        const int64_t leader = sample_order[first];
        while (partners[sample_order[last]] != leader) ++last;
        if (first == last) continue;
        const BoxRegion last_region(slabs, slab, boxes.get_corners(sample_order[last], 0));
        gather(saved_leader.get(), batch[leader] + last_region.get_offset(strides),
               last_region.make_offset_calc(strides), 0, last_region.numel());
        for (size_t step = first; step < last; ++step) {
          BoxRegion(slabs, slab, boxes.get_corners(sample_order[step], 0))
              .copy(batch[sample_order[step]], strides, batch[sample_order[step + 1]], strides);
        }
        scatter(batch[sample_order[last]] + last_region.get_offset(strides),
                last_region.make_offset_calc(strides), 0, last_region.numel(), saved_leader.get());
      }
    }
  });
}

}  // namespace

void paste_boxes(Context context, Tensor out, Tensor x, Tensor source, Tensor partner, Tensor boxes,
                 const IntArray& order) {
  if (x.numel() == 0) return;
  const int64_t* partners = partner.as<int64_t>();
  const IntArray sample_order = get_cycle_order(partners, x.sizes[0]);  // also validates `partners`
  dispatch_float_or_byte(x.dtype, [&](auto element) {
    using T = decltype(element);
    if (out.data == x.data) {
      return paste_in_place<T>(context, x, partners, Boxes(boxes), sample_order, order);
    }
    const SampleDims out_dims(out, order), source_dims(source, order);
    copy_and_fill_boxes<T>(context, out, x, Boxes(boxes), order,
                           [&](int64_t sample, T* data, const BoxRegion& region) {
      const T* partner_data = source.as<T>() + partners[sample] * source.strides[0];
      region.copy(data, out_dims.stride, partner_data, source_dims.stride);
    }, sample_order);
  });
}

}  // namespace rk
