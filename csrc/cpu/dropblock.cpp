// DropBlock on one flat bit array (core/dropblock.h). Each thread builds one slab at a time, in
// cache. If seeds are rare, each seed sets its whole block. Otherwise it sets one bit, and the slab
// is dilated between two buffers. Applying the mask is one read and one write per element.
#include "core/dropblock.h"

#include <numeric>

#include "cpu/masks.h"
#include "kernels.h"

namespace rk {
namespace {

constexpr int kDilationTileWords = 512;
constexpr int64_t kSlabBits = 1 << 16;
// Setting a block's row takes about as long as dilating 20 bits.
constexpr double kMaxRowsPerCandidate = 1.0 / 20;

// dst[i] |= word i of `bits` shifted up by `shift` bits, for i in [begin, end).
void or_shifted(uint64_t* __restrict dst, const uint64_t* __restrict bits, int64_t begin,
                int64_t end, int64_t shift) {
  const int64_t words = shift / kWordBits;
  const int bit_shift = shift % kWordBits;
  if (begin <= words && words < end) dst[words] |= bits[0] << bit_shift;
  for (int64_t i = maximum(begin, words + 1); i < end; ++i) {
    dst[i] |=
        bits[i - words] << bit_shift | bits[i - words - 1] >> 1 >> (kWordBits - 1 - bit_shift);
  }
}

// Whole planes, or whole samples if their channels are interleaved, so that no block crosses a slab
// boundary.
struct Slab {
  int64_t first_word, words, first_candidate, candidate_count;
};

// The bits that a seed sets: `row_bits`, shifted to each offset from its block's first corner.
struct SeedPattern {
  uint64_t row_bits;
  IntArray row_offsets;
};

// Returns a whole block, or nothing if dilating single bits is faster at the seed rate `rate`.
std::optional<SeedPattern> make_block_pattern(const DropBlockGeometry& geometry, double rate) {
  const int last_axis = geometry.axis_count - 1;
  const int64_t width = geometry.block_size[last_axis];
  double rows_per_candidate = rate;
  for (int axis = 0; axis < last_axis; ++axis) rows_per_candidate *= geometry.block_size[axis];
  if (geometry.interleaved_planes > 1 || width > kWordBits ||
      rows_per_candidate > kMaxRowsPerCandidate)
    return {};
  SeedPattern pattern = {~uint64_t{0} >> (kWordBits - width), {0}};
  for (int axis = 0; axis < last_axis; ++axis) {
    const int64_t count = pattern.row_offsets.size();
    for (int64_t row = 0; row < count * (geometry.block_size[axis] - 1); ++row) {
      pattern.row_offsets.push_back(pattern.row_offsets[row] + geometry.stride[axis]);
    }
  }
  return pattern;
}

RK_INLINE void set_pattern(uint64_t* words, uint64_t corner, const SeedPattern& pattern,
                           bool is_shared) {
  const auto set_bits = [=](uint64_t index, uint64_t bits) {
    if (is_shared) {
      __atomic_fetch_or(&words[index], bits, __ATOMIC_RELAXED);
    } else {
      words[index] |= bits;
    }
  };
  const uint64_t row_bits = pattern.row_bits;
  for (const int64_t row_offset : pattern.row_offsets) {
    const uint64_t word = (corner + row_offset) / kWordBits,
                   shift = (corner + row_offset) % kWordBits;
    const uint64_t carried_bits = row_bits >> 1 >> (kWordBits - 1 - shift);
    set_bits(word, row_bits << shift);
    set_bits(word + (carried_bits != 0), carried_bits);  // the next word may not exist
  }
}

void sample_seeds(Context context, uint64_t* words, Slab slab, const RandomBits& random,
                  const DropBlockGeometry& geometry, const SeedPattern& pattern) {
  parallel_for(context, slab.words, 2,
               [&](int64_t begin, int64_t end) { std::fill(words + begin, words + end, 0); });
  const int skipped = slab.first_candidate % kGroupSize;
  for_each_tile(context, skipped + slab.candidate_count, kMaskTileSize,
                [&](int64_t first, int64_t count) {
    const int64_t origin = slab.first_candidate - skipped + first;
    TileBits tile_bits;
    random.generate(tile_bits.words, origin, count);
    if (first == 0) tile_bits.words[0] |= (1 << skipped) - 1;
    if (count % kWordBits) tile_bits.words[count / kWordBits] |= ~uint64_t{0} << count % kWordBits;
    // Most words contain no seed, and a branch for each word would be mispredicted.
    static_assert(kMaskTileSize / kWordBits <= 32);
    uint32_t words_with_seeds = 0;
    for (int word = 0; word * kWordBits < count; ++word) {
      words_with_seeds |= uint32_t(~tile_bits.words[word] != 0) << word;
    }
    while (words_with_seeds) {
      const int word = __builtin_ctz(words_with_seeds);
      const int bit = __builtin_ctzll(~tile_bits.words[word]);
      tile_bits.words[word] |= uint64_t{1} << bit;
      words_with_seeds ^= uint32_t(~tile_bits.words[word] == 0) << word;
      const uint64_t corner =
          geometry.corner_offsets.locate(origin + word * kWordBits + bit).offset;
      set_pattern(words, corner - slab.first_word * kWordBits, pattern, context.thread_count > 1);
    }
  });
}

// The last pass receives `drop_counts`. It adds the number of set bits to it, and writes the
// complement of the bits.
void dilate_bits(Context context, uint64_t* dilated, int64_t* drop_counts, const uint64_t* bits,
                 int64_t size, const IntArray& shifts) {
  parallel_for(context, size, 2 * shifts.size(), [&](int64_t begin, int64_t end) {
    int64_t set_bit_count = 0;
    for (int64_t first = begin; first < end; first += kDilationTileWords) {
      const int64_t last = minimum(first + kDilationTileWords, end);
      std::fill(dilated + first, dilated + last, 0);
      for (const int64_t shift : shifts) or_shifted(dilated, bits, first, last, shift);
      if (!drop_counts) continue;
      for (int64_t i = first; i < last; ++i) {
        set_bit_count += __builtin_popcountll(dilated[i]);
        dilated[i] = ~dilated[i];
      }
    }
    if (drop_counts) __atomic_fetch_add(drop_counts, set_bit_count, __ATOMIC_RELAXED);
  });
}

}  // namespace

void sample_block_mask(Context context, Tensor keep_bits, Tensor drop_counts, Tensor scratch,
                       Key key, ScalarOrTensor p, double rate_multiplier, bool exact_rate,
                       const IntArray& shape, const IntArray& block_size, bool channels_last,
                       int64_t /* chunk_words */, int64_t offset) {
  const DropBlockGeometry geometry(shape, block_size, channels_last);
  const double drop_fraction = ScalarArray(p)[0];
  const double rate =
      exact_rate ? geometry.solve_seed_rate(drop_fraction, 0, 1, [](double value) { return value; })
                 : get_scaled_seed_rate(drop_fraction, rate_multiplier);
  const std::optional<SeedPattern> block_pattern = make_block_pattern(geometry, rate);
  const SeedPattern pattern = block_pattern.value_or(SeedPattern{1, {0}});
  std::vector<IntArray> passes;
  if (!block_pattern) {
    geometry.for_each_dilation_pass([&](int64_t step, int64_t max_shift) {
      IntArray& shifts = passes.emplace_back(1, max_shift);
      for (int64_t shift = 0; shift < max_shift; shift += step) shifts.push_back(shift);
    });
  }
  if (passes.empty()) passes.push_back({0});

  const RandomBits random(key, offset, rate);
  std::fill_n(drop_counts.as<int64_t>(), drop_counts.numel(), 0);
  const auto build_slab = [&](Context slab_context, Slab slab, uint64_t* source) {
    uint64_t* target = keep_bits.as<uint64_t>() + slab.first_word;
    if (passes.size() % 2 == 0) std::swap(source, target);
    sample_seeds(slab_context, source, slab, random, geometry, pattern);
    for (const IntArray& shifts : passes) {
      int64_t* count = &shifts == &passes.back() ? drop_counts.as<int64_t>() : nullptr;
      dilate_bits(slab_context, target, count, source, slab.words, shifts);
      std::swap(source, target);
    }
  };

  const int64_t size = keep_bits.numel() / 2,
                unit_bits = geometry.area * geometry.interleaved_planes;
  const int64_t units_per_slab =
      round_up(ceil_div(kSlabBits, unit_bits), kWordBits / std::gcd<int64_t>(unit_bits, kWordBits));
  const int64_t words = units_per_slab * unit_bits / kWordBits;
  const int64_t candidate_count =
      units_per_slab * geometry.plane_seed_count * geometry.interleaved_planes;
  const int64_t slab_count = ceil_div(size, words);
  // If there are too few slabs to balance the threads, parallelize each pass instead.
  if (slab_count < 4 * context.thread_count && words > 4 * kSlabBits / kWordBits)
    return build_slab(context, {0, size, 0, geometry.candidate_count}, scratch.as<uint64_t>());
  parallel_for(context, slab_count, units_per_slab * unit_bits, [&](int64_t begin, int64_t end) {
    Context serial_context = context;
    serial_context.thread_count = 1;
    for (int64_t slab = begin; slab < end; ++slab) {
      build_slab(serial_context,
                 {slab * words, minimum(words, size - slab * words), slab * candidate_count,
                  minimum(candidate_count, geometry.candidate_count - slab * candidate_count)},
                 scratch.as<uint64_t>() + begin * words);
    }
  });
}

void apply_block_mask(Context context, Tensor out, Tensor x, Tensor keep_bits,
                      OptionalTensor drop_counts, int64_t count, const IntArray& order,
                      const IntArray& mask_strides) {
  apply_mask(context, out, x, order, Mask(x, order, mask_strides, keep_bits, drop_counts, count));
}

}  // namespace rk
