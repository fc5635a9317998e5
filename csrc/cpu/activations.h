// Vectorized activation functions and their derivatives.
#pragma once

#include <string>

#include "cpu/math.h"

namespace rk {

struct Relu {
  template <class V>
  static RK_INLINE V forward(V x) {
    return x < 0 ? V{} : x;
  }
  template <class V>
  static RK_INLINE V derivative(V x) {
    return x <= 0 ? V{} : splat<V>(1);
  }
};

struct Gelu {
  // `gaussian` is exp(-x^2 / 2). Abramowitz and Stegun 7.1.26, with an absolute error of about
  // 1e-7.
  static RK_INLINE VecF32 normal_cdf(VecF32 x, VecF32 gaussian) {
    const VecF32 t = 1 / (1 + float(0.3275911 * M_SQRT1_2) * abs_lanes(x));
    const VecF32 tail = t * gaussian *
                        evaluate_polynomial(t, 1.061405429 / 2, -1.453152027 / 2, 1.421413741 / 2,
                                            -0.284496736 / 2, 0.254829592 / 2);
    return x < 0 ? tail : 1 - tail;
  }
  static VecF64 normal_cdf(VecF64 x, VecF64) {
    return map_lanes(x, [](double value) { return std::erfc(-value * M_SQRT1_2) / 2; });
  }

  template <class V>
  static RK_INLINE V forward(V x) {
    return x * normal_cdf(x, exp_nonpositive(x * x / -2));
  }
  template <class V>
  static RK_INLINE V derivative(V x) {
    const V gaussian = exp_nonpositive(x * x / -2);
    return normal_cdf(x, gaussian) + x * gaussian * LaneOf<V>(M_2_SQRTPI * M_SQRT1_2 / 2);
  }
};

// x * sigmoid(g(x)), where Gate defines g and its derivative.
template <class Gate>
struct SigmoidGated {
  template <class V>
  static RK_INLINE V forward(V x) {
    const V gate = Gate::forward(x), decay = exp_nonpositive(-abs_lanes(gate));
    return (gate < 0 ? x * decay : x) / (1 + decay);
  }
  template <class V>
  static RK_INLINE V derivative(V x) {
    const V gate = Gate::forward(x), decay = exp_nonpositive(-abs_lanes(gate));
    const V sigmoid_positive = 1 / (1 + decay), sigmoid_negative = decay * sigmoid_positive;
    return (gate < 0 ? sigmoid_negative : sigmoid_positive) +
           sigmoid_positive * sigmoid_negative * x * Gate::derivative(x);
  }
};

struct LinearGate {
  template <class V>
  static RK_INLINE V forward(V x) {
    return x;
  }
  template <class V>
  static RK_INLINE V derivative(V) {
    return splat<V>(1);
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2 u).
struct CubicGate {
  static constexpr double kLinear = 2 * M_2_SQRTPI * M_SQRT1_2, kCubic = kLinear * 0.044715;

  template <class V>
  static RK_INLINE V forward(V x) {
    return x * (LaneOf<V>(kLinear) + LaneOf<V>(kCubic) * x * x);
  }
  template <class V>
  static RK_INLINE V derivative(V x) {
    return LaneOf<V>(kLinear) + LaneOf<V>(3 * kCubic) * x * x;
  }
};

// Calls `body` with the activation type that `name` identifies.
template <class Body>
auto dispatch_activation(const std::string& name, Body body) {
  if (name == "relu") return body(Relu{});
  if (name == "gelu") return body(Gelu{});
  if (name == "gelu_tanh") return body(SigmoidGated<CubicGate>{});
  if (name == "silu") return body(SigmoidGated<LinearGate>{});
  throw std::invalid_argument("activation must be one of relu, gelu, gelu_tanh, silu, got " + name);
}

}  // namespace rk
