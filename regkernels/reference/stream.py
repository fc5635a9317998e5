"""The random stream. It must never change, because stored keys reproduce their masks from it.

A key is int64[2]: a seed and a sequence number. Its stream has 2^63 positions in groups of eight.
Group g is Philox4x32-10 (Salmon et al. 2011), keyed by the seed, of the counter (sequence low, g
low, sequence high, g high). Each of the four output words provides two positions: first rotated by
16 bits, then unchanged.
"""

import math
from typing import Final

import torch
from torch import Tensor

from .._utils.dtypes import as_float64, get_float64_device
from .._utils.types import Offset

GROUP_SIZE: Final = 8
_WORD_MASK: Final = 0xFFFFFFFF

# Each op uses its own range of the stream, so that ops which share a key are independent.
DROPOUT: Final = Offset(0 << 56)
BLOCK_SEEDS: Final = Offset(1 << 56)
CONNECTIONS: Final = Offset(2 << 56)
CUTOUT: Final = Offset(3 << 56)
MIXUP: Final = Offset(4 << 56)
CUTMIX: Final = Offset(5 << 56)
ERASING: Final = Offset(6 << 56)
SHIFT_AND_FLIP: Final = Offset(7 << 56)
ERASING_NOISE: Final = Offset(8 << 56)
GAUSSIAN: Final = Offset(9 << 56)
POOLING: Final = Offset(10 << 56)
GRADIENT_NOISE: Final = Offset(11 << 56)
TRANSFORM_PARAMS: Final = Offset(20 << 56)
ELASTIC: Final = Offset(21 << 56)


def philox(counter: list[Tensor], seed: Tensor) -> list[Tensor]:
    """Returns four 32-bit words, stored as int64, from a four-word counter and a 64-bit seed."""
    c0, c1, c2, c3 = counter
    k0, k1 = seed & _WORD_MASK, (seed >> 32) & _WORD_MASK
    for _ in range(10):
        # The products may overflow into the sign bit; their 64 bits are still correct.
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = ((p1 >> 32) & _WORD_MASK) ^ c1 ^ k0, ((p0 >> 32) & _WORD_MASK) ^ c3 ^ k1
        c1, c3 = p1 & _WORD_MASK, p0 & _WORD_MASK
        k0, k1 = (k0 + 0x9E3779B9) & _WORD_MASK, (k1 + 0xBB67AE85) & _WORD_MASK
    return [c0, c1, c2, c3]


def generate_group_words(key: Tensor, group: Tensor) -> Tensor:
    """Returns the four words of each group index in `group`, along a new last dimension."""
    counter = [key[1] & _WORD_MASK, group & _WORD_MASK, (key[1] >> 32) & _WORD_MASK, group >> 32]
    return torch.stack(philox(counter, key[0]), dim=-1)


def generate_words(key: Tensor, group_count: int, offset: int) -> Tensor:
    """Returns int64[group_count, 4]: the words from position `offset`, a multiple of eight."""
    # The mask changes no value. It prevents Inductor from folding the offset into the kernel's
    # index expression, which is int32.
    indices = torch.arange(group_count, device=key.device) & (2**63 - 1)
    return generate_group_words(key, indices + offset // GROUP_SIZE)


def expand_words(words: Tensor) -> Tensor:
    """Returns the two 32-bit values of each word, along a new last dimension."""
    return torch.stack([(words >> 16) | ((words & 0xFFFF) << 16), words], dim=-1)


def generate_uniform_values(key: Tensor, count: int, offset: int) -> Tensor:
    """Returns int64[count]: a uniform 32-bit value for each position from `offset`."""
    return expand_words(generate_words(key, (count + GROUP_SIZE - 1) // GROUP_SIZE, offset)).view(
        -1
    )[:count]


def clamp_probability(p: float | Tensor, device: torch.device) -> Tensor:
    return as_float64(p, device).nan_to_num(0.0).clamp(0.0, 1.0)


def get_keep_threshold(p: float | Tensor, device: torch.device) -> Tensor:
    """Returns round(p * 2^32). A position is dropped if its value is below this."""
    return (clamp_probability(p, device) * 2.0**32 + 0.5).to(torch.int64)


def generate_keep_mask(key: Tensor, p: float | Tensor, count: int, offset: int) -> Tensor:
    """Returns bool[count], where each element is False with probability `p`."""
    return generate_uniform_values(key, count, offset) >= get_keep_threshold(p, key.device)


def to_unit_interval(words: Tensor) -> Tensor:
    """Maps 32-bit words to float64 in the open interval (0, 1)."""
    return (words.to(get_float64_device(words.device)).double() + 0.5) * 2.0**-32


def to_bounded_int(words: Tensor, bound: int | Tensor) -> Tensor:
    """Maps 32-bit words to integers in [0, bound), as floor(word * bound / 2^32)."""
    return words * (bound // 2**32) + (((words * (bound % 2**32)) >> 32) & _WORD_MASK)


def generate_normals(key: Tensor, count: int, offset: int) -> Tensor:
    """Returns float32[count] standard normals, four per group, by the Box-Muller transform.

    Backends agree on them up to float32 rounding, not bitwise.
    """
    words = generate_words(key, (count + 3) // 4, offset).view(-1, 2)
    radius = (-2 * ((words[:, 0].float() + 0.5) * 2.0**-32).log()).sqrt()
    angle = (words[:, 1] >> 8).to(get_float64_device(key.device)).double() * (
        2 * math.pi * 2.0**-24
    )
    circle = torch.stack([angle.cos(), angle.sin()], dim=1).float().to(key.device)
    return (radius[:, None] * circle).view(-1)[:count]
