// Writes a mask as eight bit planes (regkernels/reference/packed_mask.py): 1/8 byte per element.
// For each tile of bytes, a thread gets the bits of each plane and transposes the eight rows with
// vector instructions.
#include "cpu/masks.h"
#include "kernels.h"

namespace rk {
namespace {

constexpr int kPlanes = 8;
constexpr int kTileSize = 4096, kTileWords = kTileSize / kWordBits;

using Rows = uint64_t[kPlanes][kTileWords];

// One step of an 8x8 bit transpose: swaps bit kBit of the row index with the same bit of the index
// within a byte.
template <int kBit>
RK_INLINE void swap_index_bit(Rows& rows, uint64_t low_bits_mask) {
  RK_UNROLL
  for (int row = 0; row < kPlanes; ++row) {
    if (row & kBit) continue;
    for (int word = 0; word < kTileWords; ++word) {
      const uint64_t differing = (rows[row][word] >> kBit ^ rows[row + kBit][word]) & low_bits_mask;
      rows[row][word] ^= differing << kBit;
      rows[row + kBit][word] ^= differing;
    }
  }
}

// get_bits(words, first, count) writes the bits from position `first`, which is a multiple of 64.
template <class GetBits>
void write_packed_mask(Context context, const Tensor& packed_mask, int64_t position_count,
                       GetBits get_bits) {
  const int64_t byte_count = packed_mask.numel();
  parallel_for(context, ceil_div(byte_count, kTileSize), kTileSize * kPlanes,
               [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kTileSize; first < end * kTileSize; first += kTileSize) {
      const int64_t width = minimum<int64_t>(kTileSize, byte_count - first);
      Rows rows = {};
      for (int plane = 0; plane < kPlanes; ++plane) {
        const int64_t start = plane * byte_count + first;
        const int64_t count = minimum(width, position_count - start);
        if (count <= 0) break;
        const int shift = start % kWordBits, words = ceil_div(count, kWordBits);
        uint64_t fetched[kTileWords + kBatchWords];
        fetched[words] = 0;
        get_bits(fetched, start - shift, count + shift);
        for (int word = 0; word < words; ++word) {
          rows[plane][word] = funnel_shift(fetched[word], fetched[word + 1], shift);
        }
        rows[plane][words - 1] &= ~uint64_t{0} >> (words * kWordBits - count);
      }
      swap_index_bit<1>(rows, 0x5555555555555555);
      swap_index_bit<2>(rows, 0x3333333333333333);
      swap_index_bit<4>(rows, 0x0F0F0F0F0F0F0F0F);
      // Byte j of row i is now output byte 8 * j + i.
      uint8_t tile[kTileSize];
      for (int j = 0; j < kTileSize / kPlanes; ++j) {
        RK_UNROLL
        for (int i = 0; i < kPlanes; ++i) {
          tile[kPlanes * j + i] = reinterpret_cast<uint8_t*>(rows[i])[j];
        }
      }
      std::memcpy(packed_mask.as<uint8_t>() + first, tile, width);
    }
  });
}

}  // namespace

void sample_packed_mask(Context context, Tensor packed_mask, Tensor scale, Key key, Probability p,
                        int64_t count, int64_t offset, bool rescale) {
  if (scale.dtype == DType::kDouble) {
    *scale.as<double>() = get_dropout_scale<double>(p.get(), rescale);
  } else {
    *scale.as<float>() = get_dropout_scale<float>(p.get(), rescale);
  }
  const RandomBits random(key, offset, p.get());
  write_packed_mask(context, packed_mask, count, [&](uint64_t* words, int64_t first, int64_t bits) {
    random.generate(words, first, bits);
  });
}

void pack_block_mask(Context context, Tensor packed_mask, Tensor keep_bits, int64_t count) {
  write_packed_mask(context, packed_mask, count, [&](uint64_t* words, int64_t first, int64_t bits) {
    std::memcpy(words, keep_bits.as<uint64_t>() + first / kWordBits, ceil_div(bits, kWordBits) * 8);
  });
}

}  // namespace rk
