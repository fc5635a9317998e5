// Dropout. Each thread processes a range of tiles: it gets a tile's mask bits and scales the tile.
#include "cpu/map_tiles.h"
#include "kernels.h"

namespace rk {
namespace {

// A fast path for masks with one bit per row, which needs no tiles.
template <class T>
void scale_rows(Context context, T* out, const Operand<T>& x, int64_t count, const Mask& mask) {
  const auto scale = mask.get_scale<Compute<T>>();
  parallel_for(context, count, 1, [&](int64_t begin, int64_t end) {
    T* const first = out + begin;
    const T* const data = x.data;
    for_each_run(mask.get_offset_calc(), x.offset_calc, begin, end - begin,
                 [=, &mask](int64_t processed, int64_t position, int64_t offset, int64_t length)
                     RK_INLINE_LAMBDA {
      const auto factor = splat<Vector<T>>(mask.get_bit(position) ? scale : 0);
      multiply(first + processed, data + offset, factor, length);
    });
  });
}

}  // namespace

void apply_mask(Context context, const Tensor& out, const Tensor& x, const IntArray& order,
                const Mask& mask) {
  dispatch_float_or_byte(x.dtype, [&](auto element) {
    using T = decltype(element);
    if (mask.is_constant_per_row()) {
      const Operand<T> input(x, order);
      if (OffsetCalculator(out, order).is_flat() && input.offset_calc.row_stride() == 1 &&
          input.offset_calc.row_length() >= kWordBits) {
        return scale_rows(context, out.as<T>(), input, x.numel(), mask);
      }
    }
    const auto scales = splat<Vector<T>>(mask.get_scale<Compute<T>>());
    map_tiles<T, kLightUnroll>(
        context, out, x, order,
        [&](int64_t first, int64_t count, const Prefetcher& prefetcher, auto apply) {
      TileBits bits;
      const uint64_t* keep_bits = mask.get_tile_bits(first, count, bits, prefetcher);
      apply([=](Vector<T> values, int64_t i, auto) {
        return values * select_lanes(get_lane_bits<T>(keep_bits, i), scales);
      });
    });
  });
}

void dropout(Context context, Tensor out, Tensor x, Key key, Probability p, const IntArray& order,
             const IntArray& mask_strides, int64_t offset, bool rescale) {
  apply_mask(context, out, x, order,
             Mask(context, x, order, mask_strides, key, offset, p.get(), rescale));
}

}  // namespace rk
