// Cutout. Out of place, each thread samples the boxes of its sample, loads packs and overwrites the
// elements inside a box: one read and one write per element. In place, a few blocks fill each box,
// and no other element is accessed.
#include "core/boxes.h"
#include "cuda/batch.cuh"

namespace rk {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kBoxElementsPerBlock = 8192;  // of the sample; a box is typically much smaller

// In any dense layout, a range along one axis is a periodic range of the sample's flat index.
struct PeriodicRanges {
  FastDivisor period[kMaxAxes];
  int64_t step[kMaxAxes];

  explicit PeriodicRanges(const SampleDims& dims) {
    int64_t inner = 1;
    for (int dim_index = dims.rank - 1; dim_index >= 0; inner *= dims.size[dim_index--]) {
      if (dims.axis[dim_index] == SampleDims::kChannel) continue;
      step[dims.axis[dim_index]] = inner;
      period[dims.axis[dim_index]] = FastDivisor(inner * dims.size[dim_index]);
    }
  }

  // Returns a bit for each element of the pack at `first`, set if it is in `range` along `axis`.
  RK_DEVICE uint32_t get_inside_bits(int axis, const CutoutSampler::Range& range,
                                     int64_t first) const {
    const int64_t begin = range.begin * step[axis], end = range.end * step[axis];
    uint32_t bits = 0;
    RK_NO_UNROLL
    for (int64_t start = -period[axis].remainder(first); start < kPackSize;
         start += period[axis].value()) {
      bits |= get_bits_from(start + begin) & ~get_bits_from(start + end);
    }
    return bits;
  }

  static RK_DEVICE uint32_t get_bits_from(int64_t element) {
    return ~0u << int(minimum<int64_t>(maximum<int64_t>(element, 0), kPackSize));
  }
};

// Dense kernels process twice as many packs per thread, to amortize the sampling of the boxes.
template <class T, class Layout>
constexpr int kCutoutPacks = (std::is_same_v<Layout, Dense> ? 2 : 1) * kBatchPacks<T, Layout>;

template <class T, class Layout>
struct CopyAndFillArgs {
  BatchOperand<T, Layout> out, x;
  BatchGrid grid;
  CutoutSampler boxes;
  PeriodicRanges ranges;
  Compute<T> fill;
};

template <class T, class Layout>
__global__ void __launch_bounds__(kBatchThreads)
    copy_and_fill_kernel(const __grid_constant__ CopyAndFillArgs<T, Layout> args) {
  constexpr int kPacks = kCutoutPacks<T, Layout>;
  const int64_t sample = args.grid.get_sample_index(), width = args.grid.width;
  if (sample >= args.grid.sample_count) return;
  Pack<T> packs[kPacks] = {};
  RK_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    const int64_t first = args.grid.get_first_element(i);
    if (first < width) packs[i] = args.x.read(sample, first, get_pack_length(first, width));
  }
  uint32_t covered[kPacks] = {};
  RK_NO_UNROLL
  for (int64_t hole = 0; hole < args.boxes.hole_count; ++hole) {
    auto words = args.boxes.generate(sample, hole);
    if (hole == 0 && args.boxes.is_skipped(words)) break;
    uint32_t outside[kPacks] = {};
    RK_NO_UNROLL
    for (int axis = 0; axis < args.boxes.axis_count; ++axis) {
      const auto range = args.boxes.get_range(words.word[0], axis);
      // Shift the words, because indexing them with `axis` would place them in local memory.
      words.word[0] = words.word[1], words.word[1] = words.word[2];
      RK_UNROLL
      for (int i = 0; i < kPacks; ++i) {
        outside[i] |= ~args.ranges.get_inside_bits(axis, range, args.grid.get_first_element(i));
      }
    }
    RK_UNROLL
    for (int i = 0; i < kPacks; ++i) covered[i] |= ~outside[i];
  }
  const T fill = narrow<T>(args.fill);
  RK_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    const int64_t first = args.grid.get_first_element(i);
    if (first >= width) break;
    RK_UNROLL
    for (int j = 0; j < kPackSize; ++j) {
      if (covered[i] >> j & 1) packs[i].values[j] = fill;
    }
    args.out.write(sample, first, get_pack_length(first, width), packs[i]);
  }
}

template <class T, class Layout>
void launch_copy_and_fill(Context context, const BatchOperand<T, Layout>& out,
                          const BatchOperand<T, Layout>& x, const Tensor& batch,
                          const CutoutSampler& boxes, const SampleDims& dims, double fill) {
  const BatchGrid grid(batch, kCutoutPacks<T, Layout>);
  launch_kernel(context, copy_and_fill_kernel<T, Layout>, grid.get_block_count(),
                grid.get_block_dim(),
                {out, x, grid, boxes, PeriodicRanges(dims), Compute<T>(fill)});
}

template <class T>
struct FillInPlaceArgs {
  T* x;
  int64_t sample_stride;
  SampleDims dims;
  CutoutSampler boxes;
  FastDivisor blocks_per_box;
  Compute<T> fill;
};

// Each warp fills one row of the box at a time.
template <class T>
__global__ void __launch_bounds__(kThreads)
    fill_in_place_kernel(const __grid_constant__ FillInPlaceArgs<T> args) {
  const SampleDims& dims = args.dims;
  const int64_t box = args.blocks_per_box.quotient(blockIdx.x);
  const int64_t sample = box / args.boxes.hole_count;
  __shared__ int64_t corners[2 * kMaxAxes];
  if (threadIdx.x + threadIdx.y == 0) {
    args.boxes.write_box(corners, sample, box % args.boxes.hole_count);
  }
  __syncthreads();
  const auto get_box_size = [&](int dim_index) {
    return dims.get_end(corners, dim_index) - dims.get_begin(corners, dim_index);
  };

  // Coalesce the channels with the row if they are innermost and dense.
  int outer = dims.rank - 1;
  const int64_t stride = dims.stride[outer];
  int64_t length = get_box_size(outer), start = dims.get_begin(corners, outer) * stride;
  if (dims.axis[outer] == SampleDims::kChannel && dims.stride[outer - 1] == length * stride) {
    --outer;
    length *= get_box_size(outer);
    start = dims.get_begin(corners, outer) * dims.stride[outer];
  }
  int64_t row_count = 1;
  for (int dim_index = 0; dim_index < outer; ++dim_index) row_count *= get_box_size(dim_index);

  const T fill = narrow<T>(args.fill);
  for (int64_t row = args.blocks_per_box.remainder(blockIdx.x) * blockDim.y + threadIdx.y;
       row < row_count; row += args.blocks_per_box.value() * blockDim.y) {
    T* dst = args.x + sample * args.sample_stride + start;
    int64_t remaining_index = row;
    RK_NO_UNROLL
    for (int dim_index = outer - 1; dim_index >= 0; remaining_index /= get_box_size(dim_index--)) {
      dst += (dims.get_begin(corners, dim_index) + remaining_index % get_box_size(dim_index)) *
             dims.stride[dim_index];
    }
    for (int64_t i = threadIdx.x; i < length; i += blockDim.x) dst[i * stride] = fill;
  }
}

}  // namespace

void cutout(Context context, Tensor out, Tensor x, Key key, const IntArray& hole_size,
            int64_t hole_count, double prob, double fill, const IntArray& order, int64_t offset) {
  if (x.numel() == 0) return;
  const SampleDims dims(out, order);
  const CutoutSampler boxes(key, hole_count, x.sizes + 2, hole_size, prob, offset);
  if (out.data != x.data) {
    return dispatch_batch(out, x, order, [&](const auto& dst, const auto& src) {
      launch_copy_and_fill(context, dst, src, x, boxes, dims, fill);
    });
  }
  const int64_t blocks_per_box = ceil_div(x.numel() / x.sizes[0], kBoxElementsPerBlock);
  dispatch_float_or_byte(x.dtype, [&](auto element) {
    using T = decltype(element);
    launch_kernel(
        context, fill_in_place_kernel<T>, x.sizes[0] * boxes.hole_count * blocks_per_box,
        dim3(32, kThreads / 32),
        {x.as<T>(), x.strides[0], dims, boxes, FastDivisor(blocks_per_box), Compute<T>(fill)});
  });
}

}  // namespace rk
