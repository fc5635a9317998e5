// Strided copies and fills, one row at a time.
#include "cpu/tiles.h"

namespace rk::type_erased {
namespace {

// Calls `body` with pointers to the unsigned integer type of `element_size` bytes.
template <class Body>
void dispatch_element_size(int element_size, void* dst, const void* src, Body body) {
  const auto call = [&](auto element) {
    body(static_cast<decltype(element)*>(dst), static_cast<const decltype(element)*>(src));
  };
  if (element_size <= 2) return element_size == 1 ? call(uint8_t{}) : call(uint16_t{});
  element_size == 4 ? call(uint32_t{}) : call(uint64_t{});
}

}  // namespace

void copy_range(int element_size, void* target, const OffsetCalculator& dst_offset_calc,
                const void* source, const OffsetCalculator& src_offset_calc, int64_t first,
                int64_t count) {
  const int64_t dst_stride = dst_offset_calc.row_stride();
  const int64_t src_stride = src_offset_calc.row_stride();
  dispatch_element_size(element_size, target, source, [&](auto* dst, auto* src) {
    for_each_run(dst_offset_calc, src_offset_calc, first, count,
                 [=](int64_t, int64_t dst_offset, int64_t src_offset, int64_t length)
                     RK_INLINE_LAMBDA {
      copy_run(dst + dst_offset, dst_stride, src + src_offset, src_stride, length);
    });
  });
}

void gather(int element_size, void* tile, const void* data, const OffsetCalculator& offset_calc,
            int64_t first, int64_t count) {
  const int64_t stride = offset_calc.row_stride();
  dispatch_element_size(element_size, tile, data, [&](auto* dst, auto* src) {
    for_each_run(offset_calc, first, count,
                 [=](int64_t processed, int64_t offset, int64_t length) RK_INLINE_LAMBDA {
      copy_run(dst + processed, 1, src + offset, stride, length);
    });
  });
}

void scatter(int element_size, void* data, const OffsetCalculator& offset_calc, int64_t first,
             int64_t count, const void* tile) {
  const int64_t stride = offset_calc.row_stride();
  dispatch_element_size(element_size, data, tile, [&](auto* dst, auto* src) {
    for_each_run(offset_calc, first, count,
                 [=](int64_t processed, int64_t offset, int64_t length) RK_INLINE_LAMBDA {
      copy_run(dst + offset, stride, src + processed, 1, length);
    });
  });
}

void fill(int element_size, void* data, const OffsetCalculator& offset_calc, int64_t count,
          const void* value) {
  const int64_t stride = offset_calc.row_stride();
  dispatch_element_size(element_size, data, value, [&](auto* dst, auto* src) {
    constexpr int kCacheLineElements = 64 / sizeof *dst;
    std::decay_t<decltype(*dst)> values[kCacheLineElements];
    std::fill_n(values, kCacheLineElements, *src);
    for_each_run(offset_calc, 0, count,
                 [&](int64_t, int64_t start, int64_t length) RK_INLINE_LAMBDA {
      if (stride != 1) return copy_run(dst + start, stride, values, 0, length);
      if (uint64_t(length) <= kCacheLineElements) {
        return copy_run(dst + start, 1, values, 1, length);
      }
      // The last store overlaps the previous one.
      for (int64_t i = 0; i < length; i += kCacheLineElements) {
        std::memcpy(dst + start + minimum(i, length - kCacheLineElements), values, sizeof values);
      }
    });
  });
}

}  // namespace rk::type_erased
