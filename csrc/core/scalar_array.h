// Reads a user's scalar or tensor argument in its own dtype, which avoids a conversion kernel.
#pragma once

#include <variant>

#include "core/tensor.h"

namespace rk {

// The tensor is float32 or float64, and has one element or one dimension.
using ScalarOrTensor = std::variant<double, Tensor>;

class ScalarArray {
 public:
  ScalarArray() = default;

  explicit ScalarArray(const ScalarOrTensor& source) {
    const Tensor* tensor = std::get_if<Tensor>(&source);
    if (!tensor) {
      scalar_ = std::get<double>(source);
      return;
    }
    is_double_ = tensor->dtype == DType::kDouble;
    if (!is_double_ && tensor->dtype != DType::kFloat) {
      throw std::invalid_argument("a tensor p or lam must be float32 or float64");
    }
    data_ = tensor->data;
    stride_ = tensor->numel() > 1 ? tensor->strides[0] : 0;
  }

  RK_INLINE double operator[](int64_t index) const {
    if (!data_) return scalar_;
    return is_double_ ? static_cast<const double*>(data_)[index * stride_]
                      : static_cast<const float*>(data_)[index * stride_];
  }

 private:
  double scalar_ = 0;
  const void* data_ = nullptr;
  int64_t stride_ = 0;
  bool is_double_ = false;
};

}  // namespace rk
