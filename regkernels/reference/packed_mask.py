"""Masks as eight bit planes: with n bytes, bit k of byte j is position `k * n + j`.

Adjacent positions are in adjacent bytes, so compiled code reads them with one vector load and one
bit test. With adjacent positions in one byte it would gather, which is seven times slower on a CPU.
"""

import torch
from torch import Tensor

PLANE_COUNT = 8


def pack(flat_mask: Tensor, byte_count: int) -> Tensor:
    """Returns uint8[byte_count]. Bits after the last position are 0."""
    bits = torch.nn.functional.pad(
        flat_mask, (0, PLANE_COUNT * byte_count - flat_mask.numel())
    ).view(PLANE_COUNT, byte_count)
    return (
        (bits.int() << torch.arange(PLANE_COUNT, device=flat_mask.device)[:, None])
        .sum(dim=0)
        .byte()
    )


def unpack(planes: Tensor, row_count: int) -> Tensor:
    """Returns bool[row_count, columns] from uint8[height >= row_count / 8, columns]."""
    # This must be correct at any integer width: with dynamic shapes, Inductor on torch 2.11
    # evaluates arange in int64 whatever its dtype, so a shift into the sign bit would not work.
    plane_bits = 1 << torch.arange(PLANE_COUNT, dtype=torch.int32, device=planes.device)
    return ((planes.int() & plane_bits.view(PLANE_COUNT, 1, 1)) != 0).flatten(0, 1)[:row_count]
