"""The Philox stream and the dropout thresholds, as specified in regkernels/reference/stream.py.

One Philox call returns four 32-bit words, which give the random values of a group of eight
consecutive positions. A lane is an index into a group.
"""

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Rate

from .launching import TensorSpec

# The RNG arguments of a kernel, for `do_not_specialize`: their values must not cause recompilation.
RNG_ARGS = ["key", "offset", "p", "p_ptr"]


def split_rate(p: Rate) -> tuple[float, Tensor | None]:
    """Returns a kernel's `p` and `p_ptr` arguments. The latter is None for a float `p`."""
    return (0.0, p) if isinstance(p, Tensor | TensorSpec) else (p, None)


@triton.jit
def to_float64(value: tl.tensor) -> tl.tensor:
    """Converts a float64 kernel argument, which the interpreter passes as a Python float."""
    return tl.full((), value, tl.float64)


@triton.jit
def load_probability(p: tl.tensor, p_ptr: tl.tensor) -> tl.tensor:
    """Returns `p`, or the value at `p_ptr` clamped to [0, 1] with NaN mapped to 0."""
    if p_ptr is None:
        value = to_float64(p)
    else:
        value = tl.load(p_ptr).to(tl.float64)
        value = tl.where(value > 0, tl.minimum(value, 1.0), 0.0)
    return value


@triton.jit
def get_keep_threshold(p: tl.tensor) -> tl.tuple:
    """Returns the uint32 that a random value must reach to be kept, and whether any can be kept.

    The flag is needed for p = 1, whose threshold of 2^32 does not fit in 32 bits.
    """
    threshold64 = (p * 4294967296.0 + 0.5).to(tl.int64)
    return threshold64.to(tl.uint32), (threshold64 >> 32) == 0


@triton.jit
def divide_rounded(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Divides with correct rounding, which `/` does not do for float32."""
    if denominator.dtype == tl.float64:
        quotient = numerator / denominator
    else:
        quotient = tl.div_rn(numerator, denominator)
    return quotient


@triton.jit
def get_dropout_scale(p: tl.tensor, dtype: tl.constexpr, RESCALE: tl.constexpr) -> tl.tensor:
    """Returns 0 if nothing is kept, so callers that multiply by the scale can ignore that case."""
    _, keeps_any = get_keep_threshold(p)
    scale = keeps_any.to(dtype)
    if RESCALE:
        scale = divide_rounded(scale, tl.where(keeps_any, 1 - p, 1.0).to(dtype))
    return scale


@triton.jit
def generate_philox(key: tl.tensor, offset: tl.tensor, group: tl.tensor) -> tl.tuple:
    """Returns the four Philox words of each `group`, counted from the stream position `offset`.

    `key` is a pointer to the key's two words, or a tuple of them.
    """
    if isinstance(key, tl.tensor):
        seed, sequence = tl.load(key), tl.load(key + 1)
    else:
        seed, sequence = tl.zeros((), tl.int64) + key[0], tl.zeros((), tl.int64) + key[1]
    group = group.to(tl.int64) + (offset.to(tl.uint64) >> 3).to(tl.int64)
    c0, c1 = sequence.to(tl.uint32), group.to(tl.uint32)
    c2, c3 = (sequence >> 32).to(tl.uint32), (group >> 32).to(tl.uint32)
    k0, k1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    # tl.philox multiplies twice for the high and low halves of each product. This multiplies once.
    for _ in tl.static_range(10):
        p0, p1 = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
        c0, c2 = (p1 >> 32).to(tl.uint32) ^ c1 ^ k0, (p0 >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = p1.to(tl.uint32), p0.to(tl.uint32)
        k0 = tl.add(k0, 0x9E3779B9, sanitize_overflow=False)
        k1 = tl.add(k1, 0xBB67AE85, sanitize_overflow=False)
    return c0, c1, c2, c3


@triton.jit
def select_lane_word(words: tl.tuple, lane: tl.tensor) -> tl.tensor:
    """The selects are folded at compile time where one thread owns a whole group."""
    low = tl.where(lane < 2, words[0], words[1])
    return tl.where(lane < 4, low, tl.where(lane < 6, words[2], words[3]))


@triton.jit
def get_lane_value(words: tl.tuple, lane: tl.tensor) -> tl.tensor:
    """Returns the uint32 random value of `lane`. Even lanes swap the halves of their word."""
    word = select_lane_word(words, lane)
    return tl.where((lane & 1) == 1, word, (word << 16) | (word >> 16))


@triton.jit
def compute_keep_bits(words: tl.tuple, p: tl.tensor) -> tl.tensor:
    """Returns the keep mask of each group, with one bit per lane."""
    keep_threshold, keeps_any = get_keep_threshold(p)
    keep_bits = tl.zeros(words[0].shape, tl.int32)
    for pair in tl.static_range(4):
        word = words[pair]
        keep_bits |= (((word << 16) | (word >> 16)) >= keep_threshold).to(tl.int32) << (2 * pair)
        keep_bits |= (word >= keep_threshold).to(tl.int32) << (2 * pair + 1)
    return tl.where(keeps_any, keep_bits, 0)


@triton.jit
def to_unit_interval(word: tl.tensor) -> tl.tensor:
    """Maps a uint32 to a float64 in the open interval (0, 1)."""
    return (word.to(tl.float64) + 0.5) * 2.3283064365386963e-10


@triton.jit
def to_bounded_int(word: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """Maps a uint32 to an integer in [0, bound)."""
    word64 = word.to(tl.uint64)
    bound64 = (tl.zeros(word.shape, tl.int64) + bound).to(tl.uint64)
    high, low = bound64 >> 32, bound64.to(tl.uint32).to(tl.uint64)
    return (word64 * high + ((word64 * low) >> 32)).to(tl.int64)
