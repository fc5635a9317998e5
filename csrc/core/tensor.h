// A non-owning view of a tensor, and dispatch on its dtype.
#pragma once

#include <optional>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "core/portable.h"

namespace rk {

// Storage types only. Each backend defines its own conversions.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type in which arithmetic on T is performed.
template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

enum class DType { kUInt8, kHalf, kBFloat16, kFloat, kDouble, kOther };

using IntArray = std::vector<int64_t>;

RK_NO_INLINE inline int64_t compute_product(const IntArray& sizes) {
  int64_t total = 1;
  for (const int64_t size : sizes) total *= size;
  return total;
}

struct Tensor {
  void* data;
  DType dtype;
  int rank;
  const int64_t* sizes;
  const int64_t* strides;  // in elements
  int device;              // the GPU's index, or -1 for the CPU

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  RK_NO_INLINE int64_t numel() const {
    int64_t total = 1;
    for (int dim = 0; dim < rank; ++dim) total *= sizes[dim];
    return total;
  }
};

using OptionalTensor = std::optional<Tensor>;

template <class T>
T* get_data_or_null(const OptionalTensor& tensor) {
  return tensor ? tensor->as<T>() : nullptr;
}

// Calls `body` with a value of the element type.
template <class Body>
void dispatch_float(DType dtype, Body body) {
  switch (dtype) {
    case DType::kHalf:
      return body(Half{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat:
      return body(float{});
    case DType::kDouble:
      return body(double{});
    default:
      throw std::invalid_argument("dtype must be float16, bfloat16, float32 or float64");
  }
}

// Calls `body` with values of two equal types, or of a 16-bit type and float. kAllowReversed also
// accepts float and a 16-bit type.
template <bool kAllowReversed = false, class Body>
void dispatch_dtype_pair(DType first, DType second, Body body) {
  const bool reversed = kAllowReversed && first == DType::kFloat;
  dispatch_float(reversed ? second : first, [&](auto element) {
    if (first == second) return body(element, element);
    if constexpr (sizeof element == 2) {
      if (second == DType::kFloat) return body(element, float{});
      if constexpr (kAllowReversed) {
        if (reversed) return body(float{}, element);
      }
    }
    throw std::invalid_argument("the two dtypes must be equal, or float32 and a 16-bit type");
  });
}

template <class Body>
void dispatch_float_or_byte(DType dtype, Body body) {
  if (dtype == DType::kUInt8) return body(uint8_t{});
  dispatch_float(dtype, body);
}

}  // namespace rk
