"""Standard normals by the Box-Muller transform, as specified in regkernels/reference/stream.py.

The polynomials are minimax fits. libdevice's functions take twice as many instructions, because
they handle input ranges that cannot occur here.
"""

import triton
import triton.language as tl

from .stream import generate_philox
from .tiles import make_constant


@triton.jit
def cos_2pi(fraction: tl.tensor) -> tl.tensor:
    """Returns cos(2 pi fraction) on [0, 1]. tl.cos would use local memory for range reduction."""
    angle = (tl.abs(fraction - 0.5) - 0.25) * make_constant(6.283185307179586, fraction)
    series = tl.full(fraction.shape, 1, fraction.dtype)
    for n in tl.static_range(20 if fraction.dtype == tl.float64 else 10, 0, -2):
        series = 1 - series * (angle * angle * make_constant(1 / (n * (n + 1)), fraction))
    return angle * series


@triton.jit
def compute_log_uniform(x: tl.tensor) -> tl.tensor:
    """Returns log(x / 2^32) for a float32 `x` in [1/2, 2^32]."""
    bits = x.to(tl.int32, bitcast=True)
    # x = 2^exponent * (1 + t), with t within 1/3 of 0.
    exponent = (bits - (0x3F2AAAAB + (32 << 23))) & -0x800000
    t = (bits - (32 << 23) - exponent).to(tl.float32, bitcast=True) - 1
    series = ((0.140263424 * t - 0.153885293) * t + 0.139958104) * t - 0.164159629
    series = (((series * t + 0.200111685) * t - 0.250078188) * t + 0.333331981) * t - 0.499999361
    return exponent.to(tl.float32) * (0.6931471805599453 / 8388608) + (series * t * t + t)


@triton.jit
def generate_normal(key: tl.tensor, offset: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Returns the normal at each `position`. Four adjacent positions share one Philox call."""
    words = generate_philox(key, offset, position >> 2)
    is_second_pair, is_sine = (position & 2) != 0, (position & 1).to(tl.uint32)
    radius_word = tl.where(is_second_pair, words[2], words[0])
    angle_word = tl.where(is_second_pair, words[3], words[1])
    radius = tl.sqrt(-2 * compute_log_uniform(radius_word.to(tl.float32) + 0.5))
    # Read as an int32, the angle is in [-pi, pi), where its cosine is an odd function of
    # `folded_angle`.
    angle = tl.sub(angle_word >> 8 << 8, is_sine << 30, sanitize_overflow=False)
    folded_angle = (
        1 - tl.abs(angle.to(tl.int32, bitcast=True).to(tl.float32)) * 9.313225746154785e-10
    )
    square = folded_angle * folded_angle
    series = (0.000151485129 * square - 0.00467376661) * square + 0.0796896789
    return radius * folded_angle * ((series * square - 0.645963711) * square + 1.57079632)
