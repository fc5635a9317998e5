// Provides a mask one tile at a time, as packed bits in the output's memory order.
#pragma once

#include "cpu/random_bits.h"
#include "cpu/tiles.h"

namespace rk {

// Elements per tile of a masked pass.
constexpr int kMaskTileSize = 2048;

struct TileBits {
  uint64_t words[kMaskTileSize / kWordBits + 1];
};

class Mask {
 public:
  // A dropout mask. An elementwise mask is generated on demand. A broadcast mask has at most half
  // as many positions, and is generated once in the constructor.
  Mask(Context context, const Tensor& x, const IntArray& order, const IntArray& mask_strides,
       const Key& key, int64_t offset, double p, bool rescale = true);

  // A DropBlock mask, from its bits and its partial counts of dropped elements.
  Mask(const Tensor& x, const IntArray& order, const IntArray& mask_strides,
       const Tensor& keep_bits, const OptionalTensor& drop_counts, int64_t count);

  // `first` is a multiple of kWordBits.
  const uint64_t* get_tile_bits(int64_t first, int64_t count, TileBits& buffer,
                                const Prefetcher&) const;

  // Returns the factor for kept elements.
  template <class C>
  C get_scale() const {
    return std::is_same_v<C, float> ? C(float_scale_) : C(double_scale_);
  }

  // Returns whether each row has one mask bit and at least kWordBits elements.
  bool is_constant_per_row() const {
    return offset_calc_.row_stride() == 0 && offset_calc_.row_length() >= kWordBits;
  }

  const OffsetCalculator& get_offset_calc() const { return offset_calc_; }

  // Requires a mask that is stored in memory.
  uint64_t get_bit(uint64_t position) const {
    return words_[position / kWordBits] >> position % kWordBits & 1;
  }

 private:
  uint64_t get_contiguous_bits(uint64_t position, int length) const;
  void repeat_rows(uint64_t* out, int64_t first, int64_t count) const;

  OffsetCalculator offset_calc_;
  float float_scale_;
  double double_scale_;
  std::optional<RandomBits> random_;
  std::unique_ptr<uint64_t[]> generated_words_;
  const uint64_t* words_ = nullptr;
};

// out = x * (mask ? scale : 0): one read and one write per element.
void apply_mask(Context context, const Tensor& out, const Tensor& x, const IntArray& order,
                const Mask& mask);

}  // namespace rk
