"""Activations and their derivatives, with the same formulas as csrc/cpu/activations.h."""

import triton
import triton.language as tl

from .tiles import make_constant


@triton.jit
def fast_reciprocal(x: tl.tensor) -> tl.tensor:
    """Returns 1 / x for positive `x` in two instructions, without the range checks of `/`."""
    return 1 / x if x.dtype == tl.float64 else tl.rsqrt(x * x)


@triton.jit
def fast_exp(x: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """Returns exp(FACTOR * x), without tl.exp's handling of subnormal results."""
    return tl.exp2(x * make_constant(FACTOR * 1.4426950408889634, x))


@triton.jit
def compute_normal_tail(x: tl.tensor, gaussian: tl.tensor) -> tl.tensor:
    """Returns P(Z > |x|) for a standard normal Z, given `gaussian` = exp(-x^2 / 2)."""
    if x.dtype == tl.float64:
        tail = 0.5 - 0.5 * tl.erf(tl.abs(x) * make_constant(0.7071067811865476, x))
    else:
        # Abramowitz and Stegun 7.1.26 reuses the exponential and has no branches.
        t = fast_reciprocal(1 + 0.2316418883 * tl.abs(x))
        series = (((0.5307027145 * t - 0.7265760135) * t + 0.7107068705) * t - 0.142248368) * t
        tail = (series + 0.127414796) * t * gaussian
    return tail


@triton.jit
def apply_sigmoid_gate(
    x: tl.tensor, gate: tl.tensor, gate_derivative: tl.tensor, DERIVATIVE: tl.constexpr
) -> tl.tensor:
    """Returns x * sigmoid(gate), or its derivative with respect to `x`."""
    exp_neg_abs = fast_exp(tl.abs(gate), -1.0)
    sigmoid_abs = fast_reciprocal(1 + exp_neg_abs)
    sigmoid_neg_abs = exp_neg_abs * sigmoid_abs
    sigmoid = tl.where(gate < 0, sigmoid_neg_abs, sigmoid_abs)
    return (
        sigmoid + sigmoid_abs * sigmoid_neg_abs * x * gate_derivative if DERIVATIVE else x * sigmoid
    )


@triton.jit
def apply_activation(x: tl.tensor, ACTIVATION: tl.constexpr, DERIVATIVE: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = (~(x <= 0)).to(x.dtype) if DERIVATIVE else tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "gelu":
        gaussian = fast_exp(x * x, -0.5)
        tail = compute_normal_tail(x, gaussian)
        if DERIVATIVE:
            cdf = tl.where(x < 0, tail, 1 - tail)
            x = cdf + x * gaussian * make_constant(0.3989422804014327, x)
        else:
            x = tl.maximum(x, 0.0) - tl.abs(x) * tail
    elif ACTIVATION == "gelu_tanh":
        linear = make_constant(1.5957691216057308, x)
        cubic = make_constant(0.07135481627260025, x) * x * x
        x = apply_sigmoid_gate(x, x * (linear + cubic), linear + 3 * cubic, DERIVATIVE)
    elif ACTIVATION == "silu":
        x = apply_sigmoid_gate(x, x, 1.0, DERIVATIVE)
    return x
