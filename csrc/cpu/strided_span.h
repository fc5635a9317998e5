// Presents strided elements of any floating-point dtype as contiguous values of a compute type C. A
// kernel that uses these functions is compiled twice (float and double), and not once for each
// combination of operand dtypes.
#pragma once

#include "cpu/vector.h"

namespace rk {

struct StridedSpan {
  int64_t offset, stride, count;
};

// Returns the span's address if it is contiguous and has type C, and otherwise null.
template <class C>
RK_INLINE C* get_direct_address(const Tensor& tensor, StridedSpan span) {
  constexpr DType kComputeDType = std::is_same_v<C, double> ? DType::kDouble : DType::kFloat;
  return tensor.dtype == kComputeDType && span.stride == 1 ? tensor.as<C>() + span.offset : nullptr;
}

// Calls body(T{}) if the compute type of `dtype` is C, which the operator guarantees.
template <class C, class Body>
RK_INLINE void dispatch_for_compute_type(DType dtype, Body body) {
  dispatch_float(dtype, [&](auto element) {
    if constexpr (std::is_same_v<Compute<decltype(element)>, C>) body(element);
  });
}

// Converts the span into `buffer`, padded with zeros to a whole number of vectors.
template <class C>
RK_NO_INLINE C* copy_span(C* buffer, const Tensor& tensor, StridedSpan span) {
  dispatch_for_compute_type<C>(tensor.dtype, [&](auto element) {
    using T = decltype(element);
    const T* src = tensor.as<T>() + span.offset;
    if (span.stride != 1) {
      // Gather into the end of the buffer, so that widening never overwrites unread elements.
      char* end = reinterpret_cast<char*>(buffer + round_up(span.count, kLanes<C>));
      char* packed = end - round_up(span.count, kLanes<C>) * sizeof(T);
      std::memset(end - kLanes<C> * sizeof(T), 0, kLanes<C> * sizeof(T));
      for (int64_t i = 0; i < span.count; ++i) {
        std::memcpy(packed + i * sizeof(T), src + i * span.stride, sizeof(T));
      }
      if constexpr (!std::is_same_v<T, C>) {
        for (int64_t i = 0; i < span.count; i += kLanes<C>) {
          T lanes[kLanes<C>];
          std::memcpy(lanes, packed + i * sizeof(T), sizeof lanes);
          store(buffer + i, load(lanes));
        }
      }
    } else {
      for_each_vector<T, kLightUnroll>(
          span.count, [=](int64_t i, auto lanes) { store(buffer + i, load(src + i, lanes)); });
    }
  });
  return buffer;
}

template <class C>
RK_INLINE const C* read_span(const Tensor& tensor, StridedSpan span, C* buffer) {
  const C* direct = get_direct_address<C>(tensor, span);
  return direct ? direct : copy_span(buffer, tensor, span);
}

// `buffer` must be padded to a whole number of vectors.
template <class C>
RK_NO_INLINE void write_span(const Tensor& tensor, StridedSpan span, const C* buffer) {
  dispatch_for_compute_type<C>(tensor.dtype, [&](auto element) {
    using T = decltype(element);
    T* dst = tensor.as<T>() + span.offset;
    if (span.stride == 1) return convert<kLightUnroll>(dst, buffer, span.count);
    for (int64_t i = 0; i < span.count; i += kLanes<C>) {
      T lanes[kLanes<C>];
      store(lanes, load(buffer + i));
      for (int64_t lane = 0; lane < minimum<int64_t>(kLanes<C>, span.count - i); ++lane) {
        dst[(i + lane) * span.stride] = lanes[lane];
      }
    }
  });
}

}  // namespace rk
