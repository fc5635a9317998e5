// A kernel indexes its elements 0, 1, 2... in the output's memory order. Each operand, including a
// mask, has an OffsetCalculator that maps this index to an offset. Dimensions are coalesced
// separately for each operand, so a dense operand is one row regardless of the other operands'
// strides.
#pragma once

#include "core/tensor.h"

namespace rk {

// Division of an index below 2^63 by multiplication (Granlund and Montgomery 1994).
class FastDivisor {
 public:
  FastDivisor() = default;

  explicit FastDivisor(int64_t value)
      : value_(value), shift_(value > 1 ? 64 - __builtin_clzll(value - 1) : 0) {
    const __uint128_t excess = (uint64_t{1} << shift_) - value;
    multiplier_ = uint64_t((excess << 64) / uint64_t(value)) + 1;
  }

  RK_INLINE int64_t value() const { return value_; }

  RK_INLINE int64_t quotient(int64_t index) const {
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(index, multiplier_);
#else
    const uint64_t high = (__uint128_t(index) * multiplier_) >> 64;
#endif
    return (high + index) >> shift_;
  }

  RK_INLINE int64_t remainder(int64_t index) const { return index - quotient(index) * value_; }

 private:
  int64_t value_;
  uint64_t multiplier_;
  int shift_;
};

// `order` lists dimensions from outermost to innermost; empty means 0, 1, 2...
inline int get_dim(const IntArray& order, int dim_index) {
  return order.empty() ? dim_index : order[dim_index];
}

class OffsetCalculator {
 public:
  static constexpr int kMaxRank = 12;  // MAX_RANK in regkernels/_utils/checks.py

  struct Location {
    int64_t offset;
    int64_t row_remaining;
  };

  // Describes `count` contiguous elements.
  explicit OffsetCalculator(int64_t count = 1) : rank_(1), outer_size_(count) { strides_[0] = 1; }

  RK_NO_INLINE OffsetCalculator(int rank, const int64_t* sizes, const int64_t* strides,
                                const IntArray& order = {}, int skipped_dim = -1)
      : OffsetCalculator() {
    for (int dim_index = rank - 1; dim_index >= 0; --dim_index) {
      const int dim = get_dim(order, dim_index);
      if (dim != skipped_dim) add_outer_dim(sizes[dim], strides[dim]);
    }
  }

  OffsetCalculator(const Tensor& tensor, const IntArray& order, int skipped_dim = -1)
      : OffsetCalculator(tensor.rank, tensor.sizes, tensor.strides, order, skipped_dim) {}

  RK_INLINE int64_t row_stride() const { return strides_[0]; }

  int64_t row_length() const { return rank_ == 1 ? outer_size_ : inner_sizes_[0].value(); }

  // Returns the number of consecutive rows that start at the same offset.
  int64_t get_row_repeat_count() const {
    return rank_ == 1 || strides_[1] != 0 ? 1 : rank_ == 2 ? outer_size_ : inner_sizes_[1].value();
  }

  RK_INLINE bool is_flat() const { return rank_ == 1 && strides_[0] == 1; }

  RK_INLINE Location locate(int64_t index) const {
    if (rank_ == 1) return {index * strides_[0], outer_size_ - index};
    int64_t outer = inner_sizes_[0].quotient(index);
    const int64_t column = index - outer * inner_sizes_[0].value();
    int64_t offset = column * strides_[0];
    RK_NO_UNROLL
    for (int dim = 1; dim < rank_ - 1; ++dim) {
      const int64_t next = inner_sizes_[dim].quotient(outer);
      offset += (outer - next * inner_sizes_[dim].value()) * strides_[dim];
      outer = next;
    }
    return {offset + outer * strides_[rank_ - 1], inner_sizes_[0].value() - column};
  }

  // Calls visit(elements processed, offset, length) for each part of [first, first + count) that
  // lies in one row.
  template <class Count, class Visit>
  RK_INLINE void for_each_run(int64_t first, Count count, Visit visit) const {
    RK_NO_UNROLL
    for (Count processed = 0; processed < count;) {
      const Location location = locate(first + processed);
      const Count length = Count(minimum<int64_t>(count - processed, location.row_remaining));
      visit(processed, location.offset, length);
      processed += length;
    }
  }

 private:
  friend class OffsetIterator;

  void add_outer_dim(int64_t size, int64_t stride) {
    if (size <= 1) return;  // no offset is computed for an empty tensor
    if (outer_size_ == 1) {
      strides_[0] = stride;
    } else if (stride != strides_[rank_ - 1] * outer_size_) {
      if (rank_ == kMaxRank) {
        throw std::invalid_argument("a tensor must have at most 12 dimensions");
      }
      inner_sizes_[rank_ - 1] = FastDivisor(outer_size_);
      strides_[rank_++] = stride;
      outer_size_ = 1;
    }
    outer_size_ *= size;
  }

  int rank_;
  int64_t outer_size_;
  FastDivisor inner_sizes_[kMaxRank - 1];  // innermost first
  int64_t strides_[kMaxRank];
};

// Iterates over an OffsetCalculator's offsets, and moves to the next row by addition instead of
// division. For the CPU, where one thread visits many rows.
class OffsetIterator {
 public:
  OffsetIterator(const OffsetCalculator& offset_calc, int64_t index)
      : offset_calc_(offset_calc),
        length_(offset_calc.row_length()),
        stride_(offset_calc.row_stride()),
        row_jump_(offset_calc.rank_ > 1 ? offset_calc.strides_[1] - length_ * stride_ : 0) {
    seek(index);
  }

  int64_t offset, row_remaining;

  // `count` must not exceed row_remaining.
  RK_INLINE void advance(int64_t count) {
    offset += count * stride_, index_ += count;
    if ((row_remaining -= count) > 0) return;
    if (--rows_remaining_ == 0) return seek(index_);
    offset += row_jump_, row_remaining = length_;
  }

 private:
  RK_INLINE void seek(int64_t index) {
    const OffsetCalculator::Location location = offset_calc_.locate(index_ = index);
    offset = location.offset, row_remaining = location.row_remaining;
    const FastDivisor* sizes = offset_calc_.inner_sizes_;
    rows_remaining_ = offset_calc_.rank_ > 2
                          ? sizes[1].value() - sizes[1].remainder(sizes[0].quotient(index))
                          : INT64_MAX;
  }

  const OffsetCalculator& offset_calc_;
  const int64_t length_, stride_, row_jump_;
  int64_t index_, rows_remaining_;  // until the index of an outer dimension changes
};

// Returns the offsets of a mask for `tensor`. Empty `mask_strides` mean one position per element.
inline OffsetCalculator make_mask_offset_calc(const Tensor& tensor, const IntArray& mask_strides,
                                              const IntArray& order) {
  if (mask_strides.empty()) return OffsetCalculator(tensor.numel());
  return OffsetCalculator(tensor.rank, tensor.sizes, mask_strides.data(), order);
}

// A batch with an OffsetCalculator for the elements of one sample.
template <class T>
struct BatchView {
  T* data;
  int64_t stride;
  OffsetCalculator offset_calc;

  BatchView(const Tensor& batch, const IntArray& order)
      : data(batch.as<T>()), stride(batch.strides[0]), offset_calc(batch, order, 0) {}

  RK_INLINE T* operator[](int64_t sample) const { return data + sample * stride; }
};

}  // namespace rk
