// Writes a mask as eight bit planes (regkernels/reference/packed_mask.py): 1/8 byte per element.
// Each thread produces eight bytes from one Philox group of each plane, or from two groups if the
// plane starts inside a group.
#include "cuda/launch.cuh"
#include "cuda/random_mask.cuh"

namespace rk {
namespace {

constexpr int kPlanes = 8, kThreads = 128;

struct PackedMask {
  uint8_t* data;
  int64_t byte_count, position_count;
};

template <class GetGroupBits>
RK_DEVICE void write_packed_mask(const PackedMask& packed_mask, GetGroupBits get_group_bits) {
  const int64_t first = get_global_thread_index() * kGroupSize;
  if (first >= packed_mask.byte_count) return;
  uint64_t packed = 0;
  RK_NO_UNROLL
  for (int plane = 0; plane < kPlanes; ++plane) {
    const int64_t start = plane * packed_mask.byte_count + first;
    if (start >= packed_mask.position_count) break;
    const int shift = start & (kGroupSize - 1);
    const int count = minimum<int64_t>(packed_mask.position_count - start, kGroupSize);
    uint32_t bits = get_group_bits(start / kGroupSize);
    if (shift + count > kGroupSize) bits |= get_group_bits(start / kGroupSize + 1) << kGroupSize;
    bits = bits >> shift & ((1u << count) - 1);
    // The multiplication moves bit i of a nibble to bit 8 * i.
    const auto spread_bits = [](uint32_t nibble) {
      return uint64_t(nibble * 0x204081u & 0x01010101u);
    };
    packed |= (spread_bits(bits & 15) | spread_bits(bits >> 4) << 32) << plane;
  }
  if (first + kGroupSize <= packed_mask.byte_count) {
    *reinterpret_cast<uint64_t*>(packed_mask.data + first) = packed;
    return;
  }
  for (int64_t byte = first; byte < packed_mask.byte_count; ++byte, packed >>= 8) {
    packed_mask.data[byte] = packed;
  }
}

template <class C>
struct SamplePackedMaskArgs {
  PackedMask packed_mask;
  C* scale;
  RandomMaskSource source;
};

template <class C>
__global__ void sample_packed_mask_kernel(const SamplePackedMaskArgs<C> args) {
  const RandomMask<C> mask = args.source.template resolve<C>();
  if (get_global_thread_index() == 0) *args.scale = mask.scale;
  write_packed_mask(args.packed_mask,
                    [&](int64_t group) { return mask.scale == 0 ? 0 : mask.get_bits(group); });
}

struct PackBlockMaskArgs {
  PackedMask packed_mask;
  const uint8_t* keep_bits;
};

__global__ void pack_block_mask_kernel(const PackBlockMaskArgs args) {
  write_packed_mask(args.packed_mask,
                    [&](int64_t group) { return uint32_t(args.keep_bits[group]); });
}

int64_t get_block_count(const Tensor& packed_mask) {
  return ceil_div(packed_mask.numel(), kThreads * kGroupSize);
}

}  // namespace

void sample_packed_mask(Context context, Tensor packed_mask, Tensor scale, Key key, Probability p,
                        int64_t count, int64_t offset, bool rescale) {
  const auto launch_with_scale = [&](auto* scale_data) {
    using C = std::remove_pointer_t<decltype(scale_data)>;
    const SamplePackedMaskArgs<C> args = {{packed_mask.as<uint8_t>(), packed_mask.numel(), count},
                                          scale_data,
                                          {key, p, offset, rescale}};
    launch_kernel(context, sample_packed_mask_kernel<C>,
                  maximum<int64_t>(get_block_count(packed_mask), 1), kThreads, args);
  };
  scale.dtype == DType::kDouble ? launch_with_scale(scale.as<double>())
                                : launch_with_scale(scale.as<float>());
}

void pack_block_mask(Context context, Tensor packed_mask, Tensor keep_bits, int64_t count) {
  const PackBlockMaskArgs args = {{packed_mask.as<uint8_t>(), packed_mask.numel(), count},
                                  keep_bits.as<uint8_t>()};
  launch_kernel(context, pack_block_mask_kernel, get_block_count(packed_mask), kThreads, args);
}

}  // namespace rk
