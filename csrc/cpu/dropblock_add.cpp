// The end of a ResNet block with DropBlock on both paths: relu(mask * x + mask * residual). Forward
// takes two reads and one write per element, and backward two reads and two writes.
#include "cpu/activations.h"
#include "cpu/masks.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

// Calls body(index, lanes, two input vectors, two vectors of mask factors).
template <class T, class Body>
void for_each_masked_vector(Context context, const Tensor& a, const Tensor& b, const Mask& mask,
                            const Mask& residual_mask, const IntArray& order, Body body) {
  const Operand<T> a_operand(a, order), b_operand(b, order);
  const auto scale = splat<Vector<T>>(mask.get_scale<Compute<T>>());
  const auto residual_scale = splat<Vector<T>>(residual_mask.get_scale<Compute<T>>());
  for_each_tile(context, a.numel(), kMaskTileSize, [&](int64_t first, int64_t count) {
    T a_buffer[kMaskTileSize], b_buffer[kMaskTileSize];
    TileBits buffer, residual_buffer;
    const T* a_data = a_operand.read(first, count, a_buffer);
    const T* b_data = b_operand.read(first, count, b_buffer);
    const Prefetcher prefetcher(a_operand.get_prefetch_address(first, count),
                                b_operand.get_prefetch_address(first, count));
    const uint64_t* bits = mask.get_tile_bits(first, count, buffer, prefetcher);
    const uint64_t* residual_bits =
        residual_mask.get_tile_bits(first, count, residual_buffer, prefetcher);
    for_each_vector<T>(count, [=](int64_t i, auto lanes) {
      body(first + i, lanes, load(a_data + i, lanes), load(b_data + i, lanes),
           select_lanes(get_lane_bits<T>(bits, i), scale),
           select_lanes(get_lane_bits<T>(residual_bits, i), residual_scale));
    });
  });
}

}  // namespace

void dropblock_add_relu(Context context, Tensor out, OptionalTensor residual_out, Tensor x,
                        Tensor other, Tensor keep_bits, Tensor drop_counts,
                        Tensor residual_keep_bits, Tensor residual_drop_counts, int64_t count,
                        const IntArray& order, const IntArray& mask_strides) {
  if (x.numel() == 0) return;
  const Mask mask(x, order, mask_strides, keep_bits, drop_counts, count);
  const Mask residual_mask(x, order, mask_strides, residual_keep_bits, residual_drop_counts, count);
  dispatch_float(x.dtype, [&](auto element) {
    using T = decltype(element);
    using V = Vector<T>;
    T *dst = out.as<T>(), *residual_dst = get_data_or_null<T>(residual_out);
    for_each_masked_vector<T>(
        context, x, other, mask, residual_mask, order,
        [=](int64_t i, auto lanes, V values, V others, V factor, V residual_factor) {
      if (!residual_dst) {
        return store(dst + i, Relu::forward(values * factor + others * residual_factor), lanes);
      }
      const V grad = others <= 0 ? V{} : values;
      store(dst + i, grad * factor, lanes);
      store(residual_dst + i, grad * residual_factor, lanes);
    });
  });
}

}  // namespace rk
