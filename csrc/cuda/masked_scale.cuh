// out = x * (mask ? scale : 0), for a generated or stored mask: one read and one write per element.
//
// In the dense kernel, each thread processes kVectorsPerThread vectors of 16 bytes that are one
// block width apart, and issues all their loads before the first Philox round. Where a pack spans
// several vectors, its threads generate the bits of different packs and exchange them. The mask may
// be broadcast. In the strided kernel, each thread processes one pack and computes the offsets of
// each operand.
//
// A Source has a method resolve<C>(), which reads the arguments that are in device memory. It
// returns a mask with get_bits(group index), one bit per element, and get_scale(), which all lanes
// of a warp must call.
#pragma once

#include "cuda/pack.cuh"

namespace rk {

constexpr int kScaleThreads = 128, kVectorsPerThread = 4;

template <class T, int kSize>
RK_DEVICE Pack<T, kSize> apply_keep_bits(const Pack<T, kSize>& pack, uint32_t keep_bits,
                                         Compute<T> scale) {
  auto computed = widen(pack);
  RK_UNROLL
  for (int i = 0; i < kSize; ++i) computed.values[i] *= keep_bits >> i & 1 ? scale : 0;
  return narrow(computed);
}

// Gathers the mask bits of `count` elements, fetching a group once for each run that lies in it.
template <class Mask>
RK_DEVICE uint32_t get_pack_bits(const Mask& mask, const OffsetCalculator& offset_calc,
                                 int64_t first, int count) {
  uint32_t gathered = 0;
  RK_NO_UNROLL
  for (int processed = 0; processed < count;) {
    const OffsetCalculator::Location location = offset_calc.locate(first + processed);
    const int element = location.offset & (kGroupSize - 1);
    const uint32_t bits = mask.get_bits(uint64_t(location.offset) / kGroupSize) >> element;
    const int available = offset_calc.row_stride() == 0   ? kPackSize
                          : offset_calc.row_stride() == 1 ? kGroupSize - element
                                                          : 1;
    const int length = int(minimum<int64_t>(available, location.row_remaining));
    gathered |= ((offset_calc.row_stride() == 0 ? -(bits & 1) : bits) & ((1u << length) - 1))
                << processed;
    processed += length;
  }
  return gathered & 0xFF;
}

template <class Mask>
RK_DEVICE uint32_t get_pack_bits(const Mask& mask, Dense, int64_t first, int) {
  return mask.get_bits(uint64_t(first) / kGroupSize);
}

// Returns whether the mask has one position for every `repeat_count` elements of `x`, and its
// dimensions are in the memory order of `x`.
inline bool is_mask_in_order(const Tensor& x, const IntArray& mask_strides, const IntArray& order,
                             int64_t repeat_count) {
  IntArray mask_shape(x.rank);
  for (int dim = 0; dim < x.rank; ++dim) mask_shape[dim] = mask_strides[dim] ? x.sizes[dim] : 1;
  return compute_product(mask_shape) * repeat_count == x.numel() &&
         OffsetCalculator(x.rank, mask_shape.data(), mask_strides.data(), order).is_flat();
}

// The layout of channel dropout and stochastic depth: mask position r applies to all of row r, and
// a pack spans at most two rows.
struct RowBroadcast {
  FastDivisor row_length;

  static bool is_applicable(const Tensor& x, const IntArray& mask_strides, const IntArray& order,
                            const OffsetCalculator& offset_calc) {
    return offset_calc.row_stride() == 0 && offset_calc.row_length() >= kPackSize &&
           is_mask_in_order(x, mask_strides, order, offset_calc.row_length());
  }
};

template <class Mask>
RK_DEVICE uint32_t get_pack_bits(const Mask& mask, RowBroadcast layout, int64_t first, int) {
  const uint64_t row = layout.row_length.quotient(first);
  const int in_row = minimum<uint64_t>((row + 1) * layout.row_length.value() - first, kPackSize);
  uint32_t row_bits = mask.get_bits(row / kGroupSize) >> row % kGroupSize;
  if (in_row < kPackSize && row % kGroupSize == kGroupSize - 1) {
    row_bits |= mask.get_bits(row / kGroupSize + 1) << 1;
  }
  const uint32_t head = (1u << in_row) - 1;
  return (row_bits & 1 ? head : 0) | (row_bits & 2 ? 0xFF & ~head : 0);
}

// The layout of channels-last channel dropout: each mask row is whole groups, and applies to
// `repeat_count` consecutive rows.
struct RepeatedRows {
  FastDivisor row_length, repeat_count;

  static bool is_applicable(const Tensor& x, const IntArray& mask_strides, const IntArray& order,
                            const OffsetCalculator& offset_calc) {
    return offset_calc.row_stride() == 1 && offset_calc.row_length() % kGroupSize == 0 &&
           is_mask_in_order(x, mask_strides, order, offset_calc.get_row_repeat_count());
  }
};

template <class Mask>
RK_DEVICE uint32_t get_pack_bits(const Mask& mask, RepeatedRows layout, int64_t first, int) {
  const int64_t row = layout.row_length.quotient(first);
  const int64_t skipped_rows = row - layout.repeat_count.quotient(row);
  return mask.get_bits(uint64_t(first - skipped_rows * layout.row_length.value()) / kGroupSize);
}

template <class T, class Source, class MaskLayout>
struct DenseScaleArgs {
  T* out;
  const T* x;
  int64_t packs;
  Source source;
  MaskLayout mask_layout;
};

template <class T, class Source, class MaskLayout>
__global__ void __launch_bounds__(kScaleThreads)
    dense_scale_kernel(const __grid_constant__ DenseScaleArgs<T, Source, MaskLayout> args) {
  constexpr int kSize = kVectorSize<T>, kLanesPerPack = kPackSize / kSize;
  constexpr int kStep = kScaleThreads * kSize;
  const int64_t block_first = int64_t(blockIdx.x) * kVectorsPerThread * kStep;
  const int count =
      minimum<int64_t>(args.packs * kPackSize - block_first, kVectorsPerThread * kStep);
  const int first = threadIdx.x * kSize;
  const T* const x = args.x + block_first;
  Pack<T, kSize> vectors[kVectorsPerThread] = {};
  RK_UNROLL
  for (int i = 0; i < kVectorsPerThread; ++i) {
    if (first + i * kStep < count) vectors[i] = load_aligned<kSize>(x + first + i * kStep);
  }

  // Byte i receives the bits of the pack that contains vectors[i]. Clamping the index instead of
  // branching lets the Philox calls overlap and share their round keys.
  const auto mask = args.source.template resolve<Compute<T>>();
  const int lane_in_pack = threadIdx.x % kLanesPerPack;
  uint32_t keep_bits = 0;
  RK_UNROLL
  for (int start = 0; start < kVectorsPerThread; start += kLanesPerPack) {
    const int i = start + lane_in_pack;
    const int pack_first = minimum(first + i * kStep, count - 1) & -kPackSize;
    keep_bits |= get_pack_bits(mask, args.mask_layout, block_first + pack_first, kPackSize)
                 << 8 * i;
  }
  RK_UNROLL
  for (int distance = 1; distance < kLanesPerPack; distance *= 2) {
    keep_bits |= __shfl_xor_sync(~0u, keep_bits, distance);
  }
  keep_bits >>= lane_in_pack * kSize;

  const auto scale = mask.get_scale();
  T* const out = args.out + block_first;
  RK_UNROLL
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const auto result = apply_keep_bits(vectors[i], keep_bits >> 8 * i, scale);
    if (first + i * kStep < count) store_aligned(out + first + i * kStep, result);
  }
}

template <class T, class Source>
struct StridedScaleArgs {
  T* out;
  const T* x;
  int64_t count;
  Source source;
  OffsetCalculator out_offset_calc, x_offset_calc, mask_offset_calc;
};

template <class T, class Source>
__global__ void __launch_bounds__(kScaleThreads)
    strided_scale_kernel(const __grid_constant__ StridedScaleArgs<T, Source> args) {
  const int64_t first = get_global_thread_index() * kPackSize;
  const int count = first < args.count ? get_pack_length(first, args.count) : 0;
  Pack<T> pack = {};
  if (count > 0) pack = load(args.x, args.x_offset_calc, first, count);
  const auto mask = args.source.template resolve<Compute<T>>();
  const auto scale = mask.get_scale();
  if (count == 0) return;
  const uint32_t keep_bits = get_pack_bits(mask, args.mask_offset_calc, first, count);
  store(args.out, args.out_offset_calc, first, count, apply_keep_bits(pack, keep_bits, scale));
}

template <class Source>
void apply_mask(Context context, const Tensor& out, const Tensor& x, const IntArray& order,
                const IntArray& mask_strides, const Source& source) {
  const int64_t count = x.numel(), packs = ceil_div(count, kPackSize);
  const OffsetCalculator out_offset_calc(out, order);
  const OffsetCalculator x_offset_calc(x, order);
  const OffsetCalculator mask = make_mask_offset_calc(x, mask_strides, order);
  dispatch_float_or_byte(x.dtype, [&](auto element) {
    using T = decltype(element);
    const bool is_dense = Dense::is_applicable(out.as<T>(), out_offset_calc, count) &&
                          Dense::is_applicable(x.as<T>(), x_offset_calc, count);
    const auto launch_dense = [&](const auto& layout) {
      launch_kernel(context, dense_scale_kernel<T, Source, std::decay_t<decltype(layout)>>,
                    ceil_div(count, kScaleThreads * kVectorsPerThread * kVectorSize<T>),
                    kScaleThreads, {out.as<T>(), x.as<T>(), packs, source, layout});
    };
    if (is_dense && mask.is_flat()) {
      launch_dense(Dense(mask));
    } else if (is_dense && RowBroadcast::is_applicable(x, mask_strides, order, mask)) {
      launch_dense(RowBroadcast{FastDivisor(mask.row_length())});
    } else if (is_dense && RepeatedRows::is_applicable(x, mask_strides, order, mask)) {
      launch_dense(
          RepeatedRows{FastDivisor(mask.row_length()), FastDivisor(mask.get_row_repeat_count())});
    } else if (is_dense) {
      launch_dense(mask);
    } else {
      launch_kernel(context, strided_scale_kernel<T, Source>, ceil_div(packs, kScaleThreads),
                    kScaleThreads,
                    {out.as<T>(), x.as<T>(), count, source, out_offset_calc, x_offset_calc, mask});
    }
  });
}

}  // namespace rk
