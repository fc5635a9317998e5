// Erasing: fills boxes with a constant, a value for each channel, or Gaussian noise.
#include "cpu/boxes.h"
#include "cpu/random_values.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

template <class T>
void fill_channels(Context context, const Tensor& out, const Tensor& x, const Boxes& boxes,
                   const DoubleArray& fills, const IntArray& order) {
  const SampleDims dims(out, order);
  std::vector<T> values;
  for (const double fill : fills) values.push_back(from_compute<T>(fill));
  int64_t channel_strides[kMaxAxes + 1];
  for (int dim_index = 0; dim_index < dims.rank; ++dim_index) {
    channel_strides[dim_index] = dims.axis[dim_index] == SampleDims::kChannel;
  }
  copy_and_fill_boxes<T>(context, out, x, boxes, order,
                         [&](int64_t, T* sample, const BoxRegion& region) {
    if (values.size() == 1) return region.fill(sample, dims.stride, values[0]);
    region.copy(sample, dims.stride, values.data(), channel_strides);
  });
}

// An element's stream position is its index in the batch, with each sample in memory order.
template <class T>
void fill_noise(Context context, const Tensor& out, const Tensor& x, const Boxes& boxes,
                const RandomValues& random, const IntArray& order) {
  const SampleDims dims(out, order);
  int64_t dense_strides[kMaxAxes + 1], width = 1;
  for (int dim_index = dims.rank - 1; dim_index >= 0; width *= dims.size[dim_index--]) {
    dense_strides[dim_index] = width;
  }
  copy_and_fill_boxes<T>(context, out, x, boxes, order,
                         [&](int64_t sample, T* data, const BoxRegion& region) {
    const OffsetCalculator elements = region.make_offset_calc(dims.stride);
    const OffsetCalculator positions = region.make_offset_calc(dense_strides);
    for (int64_t processed = 0; processed < region.numel();) {
      const OffsetCalculator::Location element = elements.locate(processed);
      const OffsetCalculator::Location position = positions.locate(processed);
      const int64_t length =
          positions.row_stride() == 1 ? minimum(element.row_remaining, position.row_remaining) : 1;
      store_normals(data + region.get_offset(dims.stride) + element.offset, elements.row_stride(),
                    random, sample * width + region.get_offset(dense_strides) + position.offset,
                    length);
      processed += length;
    }
  });
}

}  // namespace

void erase_boxes(Context context, Tensor out, Tensor x, Tensor boxes, const DoubleArray& fills,
                 OptionalKey key, const IntArray& order, int64_t offset) {
  if (x.numel() == 0) return;
  dispatch_float_or_byte(x.dtype, [&](auto element) {
    using T = decltype(element);
    if (!key) return fill_channels<T>(context, out, x, Boxes(boxes), fills, order);
    fill_noise<T>(context, out, x, Boxes(boxes), RandomValues(*key, offset), order);
  });
}

}  // namespace rk
