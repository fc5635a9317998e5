// Gathers a mask's bits into the output's memory order, which may broadcast or permute them.
#include "cpu/masks.h"

#include <numeric>

namespace rk {
namespace {

// get_bits(position, length) returns the next bits of a row. Bits above `length` are ignored.
template <class GetBits>
void gather_bits(uint64_t* __restrict out, const OffsetCalculator& offset_calc, int64_t first,
                 int64_t count, const Prefetcher& prefetcher, GetBits get_bits) {
  const int64_t stride = offset_calc.row_stride();
  uint64_t pending = 0;
  int filled = 0;
  int64_t prefetched = 0;
  for_each_run(offset_calc, first, count,
               [&](int64_t processed, int64_t position, int64_t length) RK_INLINE_LAMBDA {
    if (prefetched <= processed && length < kWordBits) {
      prefetcher.prefetch_batch(prefetched), prefetched += kBatchBits;
    }
    if (length >= kWordBits - filled) {
      *out++ = pending | get_bits(position, kWordBits - filled) << filled;
      position += (kWordBits - filled) * stride, length -= kWordBits - filled;
      for (; length >= kWordBits; position += kWordBits * stride, length -= kWordBits) {
        *out++ = get_bits(position, kWordBits);
      }
      pending = filled = 0;
    }
    if (length > 0)
      pending |= (get_bits(position, length) & ((uint64_t{1} << length) - 1)) << filled;
    filled += length;
  });
  *out = pending;
}

}  // namespace

Mask::Mask(Context context, const Tensor& x, const IntArray& order, const IntArray& mask_strides,
           const Key& key, int64_t offset, double p, bool rescale)
    : offset_calc_(make_mask_offset_calc(x, mask_strides, order)),
      float_scale_(get_dropout_scale<float>(p, rescale)),
      double_scale_(get_dropout_scale<double>(p, rescale)),
      random_(std::in_place, key, offset, p) {
  if (offset_calc_.is_flat() || x.numel() == 0) return;
  const int64_t position_count = offset_calc_.locate(x.numel() - 1).offset + 1;
  generated_words_ = allocate_scratch<uint64_t>(round_up(position_count, kBatchBits) / kWordBits);
  for_each_tile(context, position_count, kMaskTileSize, [&](int64_t first, int64_t count) {
    random_->generate(&generated_words_[first / kWordBits], first, count);
  });
  words_ = generated_words_.get();
}

Mask::Mask(const Tensor& x, const IntArray& order, const IntArray& mask_strides,
           const Tensor& keep_bits, const OptionalTensor& drop_counts, int64_t count)
    : offset_calc_(make_mask_offset_calc(x, mask_strides, order)),
      words_(keep_bits.as<uint64_t>()) {
  const int64_t* partial_counts = get_data_or_null<int64_t>(drop_counts);
  const int64_t total =
      partial_counts
          ? std::accumulate(partial_counts, partial_counts + drop_counts->numel(), int64_t{0})
          : 0;
  float_scale_ = get_dropblock_scale<float>(count, total);
  double_scale_ = get_dropblock_scale<double>(count, total);
}

RK_INLINE uint64_t Mask::get_contiguous_bits(uint64_t position, int length) const {
  const int shift = position % kWordBits;
  const uint64_t* word = &words_[position / kWordBits];
  return funnel_shift(word[0], word[shift + length > kWordBits], shift);
}

// For a channel mask on a channels-last tensor with fewer than 64 channels. The bits are periodic,
// so each word is a shifted copy of one pattern.
void Mask::repeat_rows(uint64_t* __restrict out, int64_t first, int64_t count) const {
  const int length = offset_calc_.row_length(), step = kWordBits % length;
  const int64_t span = length * offset_calc_.get_row_repeat_count();
  for (int64_t processed = 0, end; processed < count; processed = end) {
    end = minimum(count, processed + span - (first + processed) % span);
    const OffsetCalculator::Location location = offset_calc_.locate(first + processed);
    int column = length - location.row_remaining;
    __uint128_t pattern =
        get_contiguous_bits(location.offset - column, length) & ((uint64_t{1} << length) - 1);
    for (int filled = length; filled < 2 * kWordBits; filled *= 2) pattern |= pattern << filled;
    const uint64_t low = pattern, high = pattern >> kWordBits;
    int64_t word = processed / kWordBits;
    const int used_bits = processed % kWordBits;
    const uint64_t existing_bits = used_bits ? out[word] & ((uint64_t{1} << used_bits) - 1) : 0;
    out[word] = existing_bits | funnel_shift(low, high, column) << used_bits;
    column = (column + kWordBits - used_bits) % length;
    while (++word * kWordBits < end) {
      out[word] = funnel_shift(low, high, column);
      column += step - (column + step >= length ? length : 0);
    }
  }
}

const uint64_t* Mask::get_tile_bits(int64_t first, int64_t count, TileBits& buffer,
                                    const Prefetcher& prefetcher) const {
  const int64_t stride = offset_calc_.row_stride();
  const auto gather = [&](auto get_bits) {
    gather_bits(buffer.words, offset_calc_, first, count, prefetcher, get_bits);
  };
  if (!words_) {
    random_->generate(buffer.words, first, count, prefetcher);
  } else if (offset_calc_.is_flat()) {
    return words_ + first / kWordBits;
  } else if (stride == 0) {
    gather([this](uint64_t position, int) { return -get_bit(position); });
  } else if (stride == 1 && offset_calc_.row_length() < kWordBits &&
             offset_calc_.get_row_repeat_count() >= 16) {
    repeat_rows(buffer.words, first, count);
  } else if (stride == 1) {
    gather([this](uint64_t position, int length) { return get_contiguous_bits(position, length); });
  } else {
    gather([this, stride](uint64_t position, int length) {
      uint64_t bits = 0;
      for (int i = 0; i < length; ++i) bits |= get_bit(position + i * stride) << i;
      return bits;
    });
  }
  return buffer.words;
}

}  // namespace rk
