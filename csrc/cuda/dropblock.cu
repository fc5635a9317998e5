// DropBlock on one flat bit array (core/dropblock.h), built in one launch. Applying the mask is one
// read and one write per element.
//
// block_mask_tiles.cuh builds most masks in shared memory. The kernel here supports any geometry.
// Each thread block produces a chunk of the array in its own scratch window, which includes a halo
// of the preceding bits whose seeds can reach the chunk. It zeroes the window, samples the seed
// candidates (eight per thread), sets a bit for each seed, and dilates in place.
#include "cuda/block_mask_tiles.cuh"
#include "cuda/masked_scale.cuh"

namespace rk {
namespace {

constexpr int kThreads = 512;
constexpr int kWordsPerThread = 4;

struct BlockMaskArgs {
  uint32_t *keep_bits, *scratch;
  int64_t* drop_counts;
  int64_t words, chunk_words, window_words;
  Key key;
  int64_t offset;
  ScalarArray p;
  double rate_multiplier;
  bool exact_rate;
  DropBlockGeometry geometry;
};

struct Window {
  uint32_t* words;
  int64_t size;
  int64_t first_bit;  // negative for the first chunk
};

// An index in candidate order: a number of whole groups of interleaved planes, and a number of
// positions within a plane.
struct SeedIndex {
  int64_t planes, positions;
};

RK_DEVICE SeedIndex count_candidates_before(const DropBlockGeometry& geometry, int64_t pixel) {
  SeedIndex before = {pixel / geometry.area, 0};
  int64_t remainder = pixel % geometry.area;
  int64_t area = geometry.area;
  int64_t positions = geometry.plane_seed_count;
  RK_NO_UNROLL
  for (int axis = 0; axis < geometry.axis_count; ++axis) {
    area /= geometry.extent[axis], positions /= geometry.seed_extent[axis];
    before.positions += minimum(remainder / area, geometry.seed_extent[axis]) * positions;
    if (remainder / area >= geometry.seed_extent[axis]) break;
    remainder %= area;
  }
  return before;
}

// A window's candidates form three segments: the end of a plane, whole planes, and the start of
// another plane. A Philox group may include candidates outside its segment. Those are valid seeds
// too, so they are set if they fall in the window.
RK_DEVICE void sample_seeds(const BlockMaskArgs& args, const Window& window, double rate) {
  const DropBlockGeometry& geometry = args.geometry;
  const int64_t end_bit = window.first_bit + window.size * 32;
  const SeedIndex begin = count_candidates_before(
      geometry, maximum<int64_t>(window.first_bit, 0) / geometry.interleaved_planes);
  const SeedIndex end =
      count_candidates_before(geometry, ceil_div(end_bit, geometry.interleaved_planes));
  const int64_t group_candidates = geometry.interleaved_planes * geometry.plane_seed_count;
  const bool spans_planes = end.planes > begin.planes;
  const RandomStream stream(args.key, args.offset);
  const KeepThreshold threshold(rate);
  RK_NO_UNROLL
  for (int segment = 0; segment < (spans_planes ? 3 : 1); ++segment) {
    const int64_t first = segment == 0   ? begin.planes * group_candidates + begin.positions
                          : segment == 1 ? (begin.planes + 1) * group_candidates
                                         : end.planes * group_candidates;
    const int64_t length =
        segment == 0 ? (spans_planes ? geometry.plane_seed_count : end.positions) - begin.positions
        : segment == 1 ? end.planes * group_candidates - first
                       : end.positions;
    const int64_t plane_count = segment == 1 ? 1 : geometry.interleaved_planes;
    const int64_t groups = length > 0 ? ceil_div(length + kGroupSize - 1, kGroupSize) : 0;
    RK_NO_UNROLL
    for (int64_t item = threadIdx.x; item < plane_count * groups; item += kThreads) {
      const int64_t plane = plane_count > 1 ? item / groups : 0;
      const int64_t group =
          uint64_t(first + plane * geometry.plane_seed_count) / kGroupSize + item - plane * groups;
      if (group * kGroupSize >= geometry.candidate_count) continue;
      uint32_t seeds = ~threshold.get_keep_bits(generate_group(stream, group));
      for (seeds &= (1u << get_pack_length(group * kGroupSize, geometry.candidate_count)) - 1;
           seeds; seeds &= seeds - 1) {
        const uint64_t bit =
            geometry.corner_offsets.locate(group * kGroupSize + __ffs(seeds) - 1).offset -
            window.first_bit;
        if (bit < uint64_t(window.size) * 32) atomicOr(&window.words[bit / 32], 1u << bit % 32);
      }
    }
  }
}

// Dilates in place from the last word to the first, because each word depends only on earlier
// words.
RK_DEVICE void dilate(const Window& window, int64_t step, int64_t max_shift) {
  for (int64_t end_word = window.size; end_word > 0; end_word -= kThreads * kWordsPerThread) {
    uint32_t dilated[kWordsPerThread] = {};
    RK_NO_UNROLL
    for (int64_t tap = 0; tap < max_shift + step; tap += step) {
      const int64_t shift = minimum(tap, max_shift);
      RK_UNROLL
      for (int i = 0; i < kWordsPerThread; ++i) {
        const int64_t source = end_word - 1 - i * kThreads - threadIdx.x - (shift >> 5);
        dilated[i] |= __funnelshift_l(source > 0 ? window.words[source - 1] : 0,
                                      source >= 0 ? window.words[source] : 0, uint32_t(shift));
      }
    }
    __syncthreads();
    RK_UNROLL
    for (int i = 0; i < kWordsPerThread; ++i) {
      const int64_t word = end_word - 1 - i * kThreads - threadIdx.x;
      if (word >= 0) window.words[word] = dilated[i];
    }
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads, 1)
    block_mask_kernel(const __grid_constant__ BlockMaskArgs args) {
  __shared__ double rate;
  __shared__ int64_t warp_counts[kThreads / kWarpSize];
  const int64_t first = blockIdx.x * args.chunk_words;
  const int64_t halo_words = args.window_words - args.chunk_words;
  if (blockIdx.x == 0 && threadIdx.x >= gridDim.x && threadIdx.x < kDropCountSize) {
    args.drop_counts[threadIdx.x] = 0;
  }
  const int64_t output_words = minimum(args.chunk_words, args.words - first);
  const Window window = {args.scratch + blockIdx.x * args.window_words, halo_words + output_words,
                         (first - halo_words) * 32};
  for (int64_t word = threadIdx.x; word < window.size; word += kThreads) window.words[word] = 0;
  if (threadIdx.x < kWarpSize) {
    const auto reduce_sum = [](double value) { return warp_sum(value); };
    const double seed_rate =
        args.exact_rate
            ? args.geometry.solve_seed_rate(args.p[0], threadIdx.x, kWarpSize, reduce_sum)
            : get_scaled_seed_rate(args.p[0], args.rate_multiplier);
    if (threadIdx.x == 0) rate = seed_rate;
  }
  __syncthreads();
  sample_seeds(args, window, rate);
  __syncthreads();
  args.geometry.for_each_dilation_pass(
      [&](int64_t step, int64_t max_shift) { dilate(window, step, max_shift); });

  int64_t count = 0;
  for (int64_t word = threadIdx.x; word < output_words; word += kThreads) {
    const uint32_t bits = window.words[halo_words + word];
    args.keep_bits[first + word] = ~bits;
    count += __popc(bits);
  }
  count = warp_sum(count);
  if (threadIdx.x % kWarpSize == 0) warp_counts[threadIdx.x / kWarpSize] = count;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kThreads / kWarpSize; ++warp) count += warp_counts[warp];
  args.drop_counts[blockIdx.x] = count;
}

template <class C>
struct StoredMask {
  const uint8_t* groups;
  const int64_t* drop_counts;
  int64_t count;

  RK_DEVICE uint32_t get_bits(uint64_t index) const { return __ldg(groups + index); }

  // This is not part of resolve(), so that the loads of the bits do not wait for the reduction.
  RK_DEVICE C get_scale() const {
    if (!drop_counts) return 1;
    int64_t total = 0;
    RK_UNROLL
    for (int first = 0; first < kDropCountSize; first += kWarpSize) {
      total += __ldg(drop_counts + first + threadIdx.x % kWarpSize);
    }
    return get_dropblock_scale<C>(count, warp_sum(total));
  }
};

struct StoredSource {
  const uint8_t* keep_bits;
  const int64_t* drop_counts;
  int64_t count;

  template <class C>
  RK_DEVICE StoredMask<C> resolve() const {
    return {keep_bits, drop_counts, count};
  }
};

}  // namespace

void sample_block_mask(Context context, Tensor keep_bits, Tensor drop_counts, Tensor scratch,
                       Key key, ScalarOrTensor p, double rate_multiplier, bool exact_rate,
                       const IntArray& shape, const IntArray& block_size, bool channels_last,
                       int64_t chunk_words, int64_t offset) {
  const DropBlockGeometry geometry(shape, block_size, channels_last);
  // Solving for an exact rate needs more registers than the tile kernel's threads have.
  if (const auto tiling = exact_rate ? std::nullopt : make_plane_tiling(geometry)) {
    return launch_kernel(context, block_mask_tiles_kernel,
                         minimum<int64_t>(tiling->tile_count, kDropCountSize), kTileThreads,
                         {keep_bits.as<uint32_t>(), drop_counts.as<int64_t>(), keep_bits.numel(),
                          key, offset, ScalarArray(p), rate_multiplier, *tiling});
  }
  launch_kernel(context, block_mask_kernel, scratch.sizes[0], kThreads,
                {keep_bits.as<uint32_t>(), scratch.as<uint32_t>(), drop_counts.as<int64_t>(),
                 keep_bits.numel(), chunk_words, scratch.sizes[1], key, offset, ScalarArray(p),
                 rate_multiplier, exact_rate, geometry});
}

void apply_block_mask(Context context, Tensor out, Tensor x, Tensor keep_bits,
                      OptionalTensor drop_counts, int64_t count, const IntArray& order,
                      const IntArray& mask_strides) {
  apply_mask(context, out, x, order, mask_strides,
             StoredSource{keep_bits.as<uint8_t>(), get_data_or_null<int64_t>(drop_counts), count});
}

}  // namespace rk
