// Builds DropBlock's mask in shared memory, one tile of whole planes at a time. No block crosses a
// plane's border, so a tile needs no halo, and its seed candidates are one range of the stream.
//
// The threads sample the candidates (32 per step) and append the seeds to a queue. Then
// each thread sets the bits of one row of one seed's block. Seeds are rare, so this takes far fewer
// instructions than dilating every word. Global memory receives 1/8 byte per element.
#pragma once

#include <numeric>

#include "core/dropblock.h"
#include "cuda/random_mask.cuh"

namespace rk {

constexpr int kDropCountSize = 128;
constexpr int kTileThreads = 1024;
constexpr int kMinTileWords = 256, kMaxTileWords = 8192, kSeedQueueSize = 2048;

// FastDivisor for values below 2^31, in a quarter of the instructions.
struct FastDivisor32 {
  uint32_t value, multiplier, shift;

  FastDivisor32() = default;

  explicit FastDivisor32(uint32_t value)
      : value(value), shift(value > 1 ? 32 - __builtin_clz(value - 1) : 0) {
    multiplier = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }

  // Replaces `index` with the quotient, and returns the remainder.
  RK_DEVICE uint32_t divide_in_place(uint32_t& index) const {
    const uint32_t dividend = index;
    index = (__umulhi(dividend, multiplier) + dividend) >> shift;
    return dividend - index * value;
  }
};

// A tile's bits are [plane][pixel], or [pixel][plane] for a channels-last mask. The axes are padded
// to kMaxAxes with leading extents of 1.
struct PlaneTiling {
  int64_t tile_count, candidate_count, bit_count;
  uint32_t tile_words, tile_candidates, area;
  uint32_t plane_stride, strides[kMaxAxes];  // in bits
  FastDivisor32 seed_extents[kMaxAxes], block_sizes[kMaxAxes], block_rows;
  bool is_interleaved;
  // Only if is_interleaved: the words of one pixel in a tile, in the mask, and in all samples.
  FastDivisor32 tile_pixel_words, mask_pixel_words;
  uint32_t batch_pixel_words;
};

// Returns nothing if no tile of whole words fits in shared memory.
inline std::optional<PlaneTiling> make_plane_tiling(const DropBlockGeometry& geometry) {
  const int64_t area = geometry.area;
  const int64_t planes = geometry.candidate_count / geometry.plane_seed_count;
  const bool is_interleaved = geometry.interleaved_planes > 1;
  if (is_interleaved && (geometry.interleaved_planes % 32 || planes > INT32_MAX)) return {};
  // A unit is the smallest number of planes that fills whole words.
  const int64_t unit_planes = is_interleaved ? 32 : 32 / std::gcd<int64_t>(area, 32);
  const int64_t unit_words = unit_planes * area / 32, units = ceil_div(planes, unit_planes);
  if (unit_words > kMaxTileWords) return {};
  const int64_t block_units =
      maximum(ceil_div(units, kDropCountSize), minimum(units, ceil_div(kMinTileWords, unit_words)));
  const int64_t tile_units =
      ceil_div(block_units, ceil_div(block_units, kMaxTileWords / unit_words));

  PlaneTiling tiling = {};
  tiling.tile_count = ceil_div(units, tile_units);
  tiling.candidate_count = geometry.candidate_count;
  tiling.bit_count = planes * area;
  tiling.tile_words = tile_units * unit_words;
  tiling.tile_candidates = tile_units * unit_planes * geometry.plane_seed_count;
  tiling.area = area;
  tiling.plane_stride = is_interleaved ? 1 : area;
  uint32_t stride = is_interleaved ? tile_units * unit_planes : 1;
  for (int padded = kMaxAxes - 1, axis = geometry.axis_count - 1; padded >= 0; --padded, --axis) {
    tiling.seed_extents[padded] = FastDivisor32(axis < 0 ? 1 : geometry.seed_extent[axis]);
    tiling.block_sizes[padded] = FastDivisor32(axis < 0 ? 1 : geometry.block_size[axis]);
    tiling.strides[padded] = stride;
    stride *= axis < 0 ? 1 : geometry.extent[axis];
  }
  static_assert(kMaxAxes == 3, "a block's rows span two axes");
  tiling.block_rows = FastDivisor32(tiling.block_sizes[0].value * tiling.block_sizes[1].value);
  tiling.is_interleaved = is_interleaved;
  if (is_interleaved) {
    tiling.tile_pixel_words = FastDivisor32(tile_units);
    tiling.mask_pixel_words = FastDivisor32(geometry.interleaved_planes / 32);
    tiling.batch_pixel_words = units;
  }
  return tiling;
}

// Sets the bits of one row of the block whose seed is the tile's candidate `candidate`.
RK_DEVICE void set_block_row(uint32_t* tile, const PlaneTiling& tiling, uint32_t candidate,
                             uint32_t row) {
  uint32_t bit = tiling.block_sizes[1].divide_in_place(row) * tiling.strides[1];
  bit += row * tiling.strides[0];
  RK_UNROLL
  for (int axis = kMaxAxes - 1; axis >= 0; --axis) {
    bit += tiling.seed_extents[axis].divide_in_place(candidate) * tiling.strides[axis];
  }
  bit += candidate * tiling.plane_stride;
  RK_NO_UNROLL
  for (uint32_t remaining = tiling.block_sizes[2].value; remaining > 0;) {
    const uint32_t length = tiling.is_interleaved ? 1 : minimum(remaining, 32 - bit % 32);
    atomicOr(&tile[bit / 32], ~0u >> (32 - length) << bit % 32);
    bit += length * tiling.strides[2], remaining -= length;
  }
}

// Returns the index in the mask of word `word` of a tile, or -1 if it is past the last plane.
RK_DEVICE int64_t get_mask_word_index(const PlaneTiling& tiling, int64_t tile_index,
                                      uint32_t word) {
  if (!tiling.is_interleaved) {
    const int64_t index = tile_index * tiling.tile_words + word;
    return index * 32 < tiling.bit_count ? index : -1;
  }
  uint32_t pixel = word;
  uint32_t sample = uint32_t(tile_index) * tiling.tile_pixel_words.value +
                    tiling.tile_pixel_words.divide_in_place(pixel);
  if (sample >= tiling.batch_pixel_words) return -1;
  const uint32_t channel_word = tiling.mask_pixel_words.divide_in_place(sample);
  return (uint64_t(sample) * tiling.area + pixel) * tiling.mask_pixel_words.value + channel_word;
}

struct BlockMaskTilesArgs {
  uint32_t* keep_bits;
  int64_t* drop_counts;
  int64_t words;
  Key key;
  int64_t offset;
  ScalarArray p;
  double rate_multiplier;
  PlaneTiling tiling;
};

static __global__ void __launch_bounds__(kTileThreads, 1)
    block_mask_tiles_kernel(const __grid_constant__ BlockMaskTilesArgs args) {
  __shared__ uint32_t tile[kMaxTileWords], seed_queue[kSeedQueueSize], seed_count, drop_count;
  const PlaneTiling& tiling = args.tiling;
  const RandomStream stream(args.key, args.offset);
  const KeepThreshold threshold(get_scaled_seed_rate(args.p[0], args.rate_multiplier));
  if (blockIdx.x == 0) {
    if (threadIdx.x >= gridDim.x && threadIdx.x < kDropCountSize) args.drop_counts[threadIdx.x] = 0;
    const int64_t padding_word = (tiling.bit_count + 31) / 32 + threadIdx.x;
    if (padding_word < args.words) args.keep_bits[padding_word] = ~0u;
  }
  if (threadIdx.x == 0) drop_count = 0;

  uint32_t thread_drop_count = 0;
  for (int64_t tile_index = blockIdx.x; tile_index < tiling.tile_count; tile_index += gridDim.x) {
    // A thread clears the words that it wrote out for the previous tile, so no barrier is needed.
    RK_NO_UNROLL
    for (uint32_t word = threadIdx.x; word < tiling.tile_words; word += kTileThreads)
      tile[word] = 0;
    if (threadIdx.x == 0) seed_count = 0;
    __syncthreads();

    const uint64_t first = tile_index * tiling.tile_candidates;
    const uint32_t count =
        minimum<uint64_t>(tiling.candidate_count - first, tiling.tile_candidates);
    const uint32_t skipped = first % kGroupSize;
    RK_NO_UNROLL
    for (uint32_t start = threadIdx.x * 32; start < skipped + count; start += kTileThreads * 32) {
      uint32_t seeds = ~0u;
      RK_UNROLL
      for (int i = 0; i < 32 / kGroupSize; ++i) {
        const auto words = generate_group(stream, (first + start) / kGroupSize + i);
        seeds ^= compare_group_values(words, threshold.bound) << i * kGroupSize;
      }
      if (!threshold.keeps_any) seeds = ~0u;
      RK_NO_UNROLL
      for (; seeds; seeds &= seeds - 1) {
        // A candidate of the previous tile wraps around to a large value.
        const uint32_t candidate = start + __ffs(seeds) - 1 - skipped;
        if (candidate >= count) continue;
        const uint32_t slot = atomicAdd(&seed_count, 1u);
        if (slot < kSeedQueueSize) {
          seed_queue[slot] = candidate;
          continue;
        }
        RK_NO_UNROLL
        for (uint32_t row = 0; row < tiling.block_rows.value; ++row) {
          set_block_row(tile, tiling, candidate, row);
        }
      }
    }
    __syncthreads();

    const uint32_t row_count =
        minimum<uint32_t>(seed_count, kSeedQueueSize) * tiling.block_rows.value;
    RK_NO_UNROLL
    for (uint32_t item = threadIdx.x; item < row_count; item += kTileThreads) {
      uint32_t slot = item;
      const uint32_t row = tiling.block_rows.divide_in_place(slot);
      set_block_row(tile, tiling, seed_queue[slot], row);
    }
    __syncthreads();

    RK_NO_UNROLL
    for (uint32_t word = threadIdx.x; word < tiling.tile_words; word += kTileThreads) {
      const int64_t index = get_mask_word_index(tiling, tile_index, word);
      if (index >= 0) args.keep_bits[index] = ~tile[word];
      thread_drop_count += __popc(tile[word]);
    }
  }
  atomicAdd(&drop_count, thread_drop_count);
  __syncthreads();
  if (threadIdx.x == 0) args.drop_counts[blockIdx.x] = drop_count;
}

}  // namespace rk
