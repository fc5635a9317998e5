"""Writes a mask in the layout of regkernels/reference/packed_mask.py: 1/8 byte per element.

Bit b of byte i is position b * byte_count + i. Each thread writes eight bytes, and reads one group
of the mask per bit plane, or two if the planes do not start at group boundaries.
"""

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key, Rate

from .launching import launch_kernel
from .stream import (
    RNG_ARGS,
    compute_keep_bits,
    generate_philox,
    get_dropout_scale,
    load_probability,
    split_rate,
)
from .tiles import PACK, ceil_div, get_tile

_BLOCK_PACKS = 128


@triton.jit
def generate_group_bits(
    key: tl.tensor, offset: tl.tensor, p: tl.tensor, group: tl.tensor, numel: tl.tensor
) -> tl.tensor:
    return compute_keep_bits(generate_philox(key, offset, group), p)


@triton.jit
def load_group_bits(
    keep_bits_ptr: tl.tensor, offset: tl.tensor, p: tl.tensor, group: tl.tensor, numel: tl.tensor
) -> tl.tensor:
    bytes_ptr = keep_bits_ptr.to(tl.pointer_type(tl.uint8))
    return tl.load(bytes_ptr + group, group * 8 < numel, 0).to(tl.int32)


@triton.jit
def store_packed_mask(
    packed_mask_ptr: tl.tensor,
    byte_count: tl.tensor,
    numel: tl.tensor,
    GET_GROUP_BITS: tl.constexpr,
    source: tl.tensor,
    offset: tl.tensor,
    p: tl.tensor,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    pack_start, lane, valid = get_tile(byte_count, BLOCK_PACKS, RAGGED)
    packed, start, plane = tl.zeros((BLOCK_PACKS, 8), tl.int32), pack_start, 0
    while plane < 8:
        bits = GET_GROUP_BITS(source, offset, p, start >> 3, numel)
        if RAGGED:
            bits |= GET_GROUP_BITS(source, offset, p, (start >> 3) + 1, numel) << 8
            bits >>= (start & 7).to(tl.int32)
        bits &= (1 << tl.minimum(tl.maximum(numel - start, 0), 8).to(tl.int32)) - 1
        packed |= ((bits >> lane) & 1) << plane
        start += byte_count
        plane += 1
    tl.store(packed_mask_ptr + pack_start + lane, packed.to(tl.uint8), valid)


@triton.jit(do_not_specialize=[*RNG_ARGS, "numel"])
def generate_packed_mask_kernel(
    packed_mask_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    byte_count: tl.tensor,
    numel: tl.int64,
    key: tl.tensor,
    offset: tl.int64,
    p: tl.float64,
    p_ptr: tl.tensor,
    RESCALE: tl.constexpr,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    rate = load_probability(p, p_ptr)
    if tl.program_id(0) == 0:
        tl.store(scale_ptr, get_dropout_scale(rate, scale_ptr.dtype.element_ty, RESCALE))
    store_packed_mask(
        packed_mask_ptr, byte_count, numel, generate_group_bits, key, offset, rate, BLOCK_PACKS,
        RAGGED,
    )  # fmt: skip


@triton.jit(do_not_specialize=["numel"])
def repack_bitmask_kernel(
    packed_mask_ptr: tl.tensor,
    keep_bits_ptr: tl.tensor,
    byte_count: tl.tensor,
    numel: tl.int64,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    store_packed_mask(
        packed_mask_ptr, byte_count, numel, load_group_bits, keep_bits_ptr, 0, 0, BLOCK_PACKS,
        RAGGED,
    )  # fmt: skip


def sample_packed_mask(
    packed_mask: Tensor, scale: Tensor, key: Key, p: Rate, count: int, offset: int, rescale: bool
) -> None:
    byte_count = packed_mask.numel()
    grid = (max(ceil_div(byte_count, _BLOCK_PACKS * PACK), 1),)
    block_args = (_BLOCK_PACKS, byte_count % PACK != 0)
    launch_kernel(
        generate_packed_mask_kernel,
        grid,
        packed_mask, scale, byte_count, count, key, offset, *split_rate(p), rescale, *block_args,
    )  # fmt: skip


def pack_block_mask(packed_mask: Tensor, keep_bits: Tensor, count: int) -> None:
    if byte_count := packed_mask.numel():
        grid = (ceil_div(byte_count, _BLOCK_PACKS * PACK),)
        launch_kernel(
            repack_bitmask_kernel,
            grid,
            packed_mask, keep_bits, byte_count, count, _BLOCK_PACKS, byte_count % PACK != 0,
        )  # fmt: skip
