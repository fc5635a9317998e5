// Provides a dropout mask one row at a time, for rows that may start at any position.
#pragma once

#include <algorithm>

#include "cpu/random_bits.h"

namespace rk {

class RowMask {
 public:
  // Rows are `pitch` positions apart. Without a key, every element is kept.
  RK_NO_INLINE RowMask(const OptionalKey& key, int64_t offset, double p, int64_t pitch)
      : pitch_(pitch),
        lookahead_rows_(maximum<int64_t>(kWindowSize / pitch, 1) - 1),
        generated_(round_up((lookahead_rows_ + 1) * pitch + kGroupSize, kBatchBits) / kWordBits + 2,
                   ~0ull),
        shifted_(pitch % kGroupSize ? pitch / kWordBits + 1 : 0) {
    if (key) random_.emplace(*key, offset, p);
  }

  // Returns the bits of the first `count` positions of a row. The prefetcher's arrays start at
  // position 0.
  RK_INLINE const void* get_row_bits(int64_t row, int64_t count, const Prefetcher& prefetcher) {
    if (!random_) return generated_.data();
    const int64_t first = row * pitch_;
    if (first < begin_ || first + count > end_) {
      begin_ = first - first % kGroupSize;
      end_ = begin_ + round_up(first - begin_ + lookahead_rows_ * pitch_ + count, kBatchBits);
      random_->generate(generated_.data(), begin_, end_ - begin_, prefetcher, begin_);
    }
    const uint64_t start = first - begin_;
    if (start % 8 == 0) return reinterpret_cast<const char*>(generated_.data()) + start / 8;
    const uint64_t* words = &generated_[start / kWordBits];
    const int shift = start % kWordBits;
    for (int64_t i = 0; i * kWordBits < count; ++i) {
      shifted_[i] = funnel_shift(words[i], words[i + 1], shift);
    }
    return shifted_.data();
  }

 private:
  static constexpr int64_t kWindowSize = 2048;  // positions generated at a time for short rows

  int64_t pitch_, lookahead_rows_;
  int64_t begin_ = 0, end_ = 0;
  std::optional<RandomBits> random_;
  std::vector<uint64_t> generated_, shifted_;
};

}  // namespace rk
