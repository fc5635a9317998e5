// Kernels compute on tiles of contiguous elements. A dense operand is accessed directly, and any
// other is copied through a small buffer, so no kernel needs its own strided loop.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/offset_calculator.h"
#include "cpu/parallel.h"

namespace rk {

// Calls visit(elements processed, offset, length) for each part of [first, first + count) that lies
// in one row.
template <class Visit>
RK_INLINE void for_each_run(const OffsetCalculator& offset_calc, int64_t first, int64_t count,
                            Visit visit) {
  OffsetIterator iterator(offset_calc, first);
  for (int64_t processed = 0; processed < count;) {
    const int64_t length = minimum(count - processed, iterator.row_remaining);
    visit(processed, iterator.offset, length);
    processed += length, iterator.advance(length);
  }
}

// The same for two operands: visit(elements processed, offset, other offset, length).
template <class Visit>
RK_INLINE void for_each_run(const OffsetCalculator& offset_calc,
                            const OffsetCalculator& other_offset_calc, int64_t first, int64_t count,
                            Visit visit) {
  OffsetIterator iterator(offset_calc, first), other(other_offset_calc, first);
  for (int64_t processed = 0; processed < count;) {
    const int64_t length =
        minimum(count - processed, minimum(iterator.row_remaining, other.row_remaining));
    visit(processed, iterator.offset, other.offset, length);
    processed += length, iterator.advance(length), other.advance(length);
  }
}

// Copies a short run with two fixed-size moves that may overlap, which is faster than memmove.
template <int kBytes = 32>
RK_INLINE void copy_bytes(char* dst, const char* src, int64_t bytes) {
  if (kBytes == 32 && bytes > 2 * kBytes) {
    std::memmove(dst, src, bytes);
  } else if (bytes >= kBytes) {
    char head[kBytes], tail[kBytes];
    std::memcpy(head, src, kBytes), std::memcpy(tail, src + bytes - kBytes, kBytes);
    std::memcpy(dst, head, kBytes), std::memcpy(dst + bytes - kBytes, tail, kBytes);
  } else if constexpr (kBytes > 1) {
    copy_bytes<kBytes / 2>(dst, src, bytes);
  }
}

template <class T>
RK_INLINE void copy_run(T* dst, int64_t dst_stride, const T* src, int64_t src_stride,
                        int64_t count) {
  if (dst_stride == 1 && src_stride == 1) {
    copy_bytes(reinterpret_cast<char*>(dst), reinterpret_cast<const char*>(src), count * sizeof(T));
  } else if (dst_stride == 1 && src_stride == 0) {
    std::fill_n(dst, count, *src);
  } else if (dst_stride == 1 && src_stride == -1) {
    std::reverse_copy(src - count + 1, src + 1, dst);
  } else {
    for (int64_t i = 0; i < count; ++i) dst[i * dst_stride] = src[i * src_stride];
  }
}

// These take the element size at run time, so that they are compiled only once.
namespace type_erased {
void copy_range(int element_size, void* dst, const OffsetCalculator& dst_offset_calc,
                const void* src, const OffsetCalculator& src_offset_calc, int64_t first,
                int64_t count);
void gather(int element_size, void* dst, const void* data, const OffsetCalculator& offset_calc,
            int64_t first, int64_t count);
void scatter(int element_size, void* data, const OffsetCalculator& offset_calc, int64_t first,
             int64_t count, const void* src);
void fill(int element_size, void* data, const OffsetCalculator& offset_calc, int64_t count,
          const void* value);
}  // namespace type_erased

template <class T>
void copy_range(T* dst, const OffsetCalculator& dst_offset_calc, const T* src,
                const OffsetCalculator& src_offset_calc, int64_t first, int64_t count) {
  type_erased::copy_range(sizeof(T), dst, dst_offset_calc, src, src_offset_calc, first, count);
}

template <class T>
void gather(T* dst, const T* data, const OffsetCalculator& offset_calc, int64_t first,
            int64_t count) {
  type_erased::gather(sizeof(T), dst, data, offset_calc, first, count);
}

template <class T>
void scatter(T* data, const OffsetCalculator& offset_calc, int64_t first, int64_t count,
             const T* src) {
  type_erased::scatter(sizeof(T), data, offset_calc, first, count, src);
}

// Returns the address of elements [first, first + count), or null if they are not contiguous.
template <class T>
RK_INLINE T* get_contiguous_address(T* data, const OffsetCalculator& offset_calc, int64_t first,
                                    int64_t count) {
  const OffsetCalculator::Location location = offset_calc.locate(first);
  return offset_calc.row_stride() == 1 && location.row_remaining >= count ? data + location.offset
                                                                          : nullptr;
}

template <class T>
RK_INLINE const T* read_tile(const T* data, const OffsetCalculator& offset_calc, int64_t first,
                             int64_t count, T* buffer) {
  if (const T* direct = get_contiguous_address(data, offset_calc, first, count)) return direct;
  gather(buffer, data, offset_calc, first, count);
  return buffer;
}

// Calls fill(tile) to produce elements [first, first + count), and scatters them if necessary.
template <class T, class Fill>
RK_INLINE void write_tile(T* data, const OffsetCalculator& offset_calc, int64_t first,
                          int64_t count, T* buffer, Fill fill) {
  T* direct = get_contiguous_address(data, offset_calc, first, count);
  fill(direct ? direct : buffer);
  if (!direct) scatter(data, offset_calc, first, count, buffer);
}

// A tensor and its offsets. For an absent optional tensor, `data` is null and read() returns null.
template <class T>
struct Operand {
  using Element = std::remove_const_t<T>;

  T* data;
  OffsetCalculator offset_calc;

  Operand(T* data, const OffsetCalculator& offset_calc) : data(data), offset_calc(offset_calc) {}
  Operand(const OptionalTensor& tensor, const IntArray& order)
      : data(get_data_or_null<T>(tensor)),
        offset_calc(tensor ? OffsetCalculator(*tensor, order) : OffsetCalculator()) {}

  RK_INLINE T* get_address(int64_t index) const { return data + offset_calc.locate(index).offset; }

  // Returns the address to prefetch while a tile's random values are generated: the tile itself or,
  // if it has already been gathered, the next tile.
  RK_INLINE const T* get_prefetch_address(int64_t index, int64_t count) const {
    return data ? get_address(offset_calc.is_flat() ? index : index + count) : nullptr;
  }

  RK_INLINE const T* read(int64_t first, int64_t count, Element* buffer) const {
    return data ? read_tile<Element>(data, offset_calc, first, count, buffer) : nullptr;
  }

  template <class Fill>
  RK_INLINE void write(int64_t first, int64_t count, Element* buffer, Fill fill) const {
    write_tile(data, offset_calc, first, count, buffer, fill);
  }
};

// Calls body(first, count) for each tile of `numel` elements, in parallel.
template <class Body>
void for_each_tile(Context context, int64_t numel, int64_t tile_size, Body body) {
  parallel_for(context, ceil_div(numel, tile_size), tile_size, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * tile_size; first < end * tile_size; first += tile_size) {
      body(first, minimum(tile_size, numel - first));
    }
  });
}

}  // namespace rk
