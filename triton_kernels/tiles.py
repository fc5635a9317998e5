"""Indexing, loads and stores shared by the kernels.

A pack is eight consecutive elements in the output's memory order, and a lane is an index into a
pack. A tile is the tuple (pack_start [packs, 1], lane [1, 8], valid). RAGGED means that the extent
is not a multiple of eight, so bounds are checked per element instead of per pack.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch_kernel, mark_unspecialized

PACK = 8


class OffsetCalculator(NamedTuple):
    """Maps a linear index to an element offset. Dimensions are listed innermost first.

    Where the offset equals the index, None is used in its place.
    """

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    index_dtype: tl.constexpr
    # The number of innermost rows that one pack can span, which is the number of index divisions
    # per pack. If it is 1, sizes and strides are in units of packs.
    rows_per_pack: tl.constexpr
    lane_stride: int
    stride_unit: tl.constexpr  # 8 if it divides every stride, to expose the alignment, else 1


Operand = tuple[Tensor] | tuple[Tensor, OffsetCalculator]


def get_index_dtype(numel: int) -> tl.dtype:
    """Prefers int32, because 64-bit division is a subroutine call that spills registers."""
    return tl.int32 if numel < 2**29 else tl.int64


def coalesce_dims(
    sizes: Sequence[int], strides: Sequence[int], order: Sequence[int] = ()
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Merges dimensions that are contiguous with each other. The result is innermost first."""
    merged: list[tuple[int, int]] = []
    for dim in reversed(order or range(len(sizes))):
        if sizes[dim] == 1:
            continue
        if merged and strides[dim] == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0] * sizes[dim], merged[-1][1])
        else:
            merged.append((sizes[dim], strides[dim]))
    merged_sizes, merged_strides = zip(*(merged or [(1, 1)]), strict=True)
    return merged_sizes, merged_strides


def make_offset_calculator(
    sizes: Sequence[int], strides: Sequence[int], order: Sequence[int], aligned: bool = True
) -> OffsetCalculator | None:
    """`aligned` means that every pack starts at an index that is a multiple of eight."""
    sizes, strides = coalesce_dims(sizes, strides, order)
    if strides == (1,):
        return None
    index_dtype, inner_stride = tl.constexpr(get_index_dtype(math.prod(sizes))), strides[0]
    if aligned and sizes[0] % PACK == 0:
        sizes, strides = (sizes[0] // PACK, *sizes[1:]), (inner_stride * PACK, *strides[1:])
        stride_unit = 1 if any(stride % PACK for stride in strides) else PACK
        strides = tuple(stride // stride_unit for stride in strides)
        rows_per_pack = 1
    else:
        rows_per_pack, stride_unit = 2 if sizes[0] >= PACK else PACK, 1
    sizes, strides = mark_unspecialized((sizes, strides))
    lane_stride = inner_stride if inner_stride in (0, 1) else mark_unspecialized(inner_stride)
    return OffsetCalculator(
        sizes,
        strides,
        index_dtype,
        tl.constexpr(rows_per_pack),
        lane_stride,
        tl.constexpr(stride_unit),
    )


def get_offset_calculator(
    tensor: Tensor, order: Sequence[int], aligned: bool = True
) -> OffsetCalculator | None:
    if not order and tensor.is_contiguous():
        return None
    return make_offset_calculator(tensor.shape, tensor.stride(), order, aligned)


def make_operand(tensor: Tensor, calculator: OffsetCalculator | None) -> Operand:
    """Combines a tensor and its offset calculator into one argument for `load_tile`."""
    return (tensor,) if calculator is None else (tensor, calculator)


def get_operand(
    tensor: Tensor | None, order: Sequence[int], aligned: bool = True
) -> Operand | None:
    if tensor is None:
        return None
    return make_operand(tensor, get_offset_calculator(tensor, order, aligned))


def launch_elementwise(
    kernel: triton.JITFunction, x: Tensor, *args: object, register_heavy: bool = False
) -> None:
    """Launches kernel(*args, numel, BLOCK_PACKS, RAGGED) over the elements of `x`.

    A `register_heavy` or ragged kernel gets at most 16 elements per thread. With 32, an activation
    needs 200 registers.
    """
    numel = x.numel()
    block_packs = min(get_packs_per_program(x), 256 if register_heavy or numel % PACK else 512)
    launch_kernel(
        kernel,
        (ceil_div(numel, block_packs * PACK),),
        *args, mark_unspecialized(numel), block_packs, numel % PACK != 0,
    )  # fmt: skip


def get_compute_dtype(tensor: Tensor) -> tl.dtype:
    return tl.float64 if tensor.dtype == torch.float64 else tl.float32


def get_packs_per_program(tensor: Tensor) -> int:
    """Keeps 64 bytes in flight for each of 128 threads."""
    return 128 * min(4, 8 // tensor.element_size())


def ceil_div(a: int, b: int) -> int:
    """Replaces triton.cdiv, which takes microseconds on the host."""
    return -(-a // b)


def next_power_of_two(value: int, max_value: int) -> int:
    """Returns the smallest power of two that is at least `value`, capped at `max_value`."""
    return min(1 << max(value - 1, 0).bit_length(), max_value)


def encode_floats(values: Sequence[float]) -> tuple[int, ...] | None:
    """Encodes floats as int64, because Triton rounds floats in a tuple to float32.

    Returns None if `values` is empty.
    """
    count = len(values)
    return struct.unpack(f"{count}q", struct.pack(f"{count}d", *values)) or None


@triton.jit
def decode_float(bits: tl.tensor) -> tl.tensor:
    return (tl.zeros((), tl.int64) + bits).to(tl.float64, bitcast=True)


@triton.jit
def make_constant(value: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """Returns a scalar in the dtype of `like`. A bare literal would be rounded to float32."""
    return tl.full((), value, like.dtype)


@triton.jit
def compute_offset(calculator: tl.tuple, index: tl.tensor) -> tl.tensor:
    offset = tl.zeros(index.shape, tl.int64)
    # Unsigned division takes fewer instructions.
    unsigned_dtype: tl.constexpr = tl.uint32 if calculator.index_dtype == tl.int32 else tl.uint64
    quotient = index.to(unsigned_dtype)
    for dim in tl.static_range(len(calculator.sizes) - 1):
        size = tl.cast(calculator.sizes[dim], unsigned_dtype)
        offset += (quotient % size).to(tl.int64) * calculator.strides[dim]
        quotient = quotient // size
    offset += quotient.to(tl.int64) * calculator.strides[len(calculator.sizes) - 1]
    return offset * calculator.stride_unit


@triton.jit
def compute_tile_offsets(calculator: tl.tuple, pack_start: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Returns the element offsets of the packs that start at the int64 indices `pack_start`."""
    if calculator.rows_per_pack == 1:
        offsets = (
            compute_offset(calculator, pack_start >> 3) + lane.to(tl.int64) * calculator.lane_stride
        )
    elif calculator.rows_per_pack == 2:
        left_in_row = (
            calculator.sizes[0] - pack_start.to(calculator.index_dtype) % calculator.sizes[0]
        )
        next_row_start = compute_offset(calculator, pack_start + left_in_row)
        next_row_start -= left_in_row.to(tl.int64) * calculator.lane_stride
        start = tl.where(lane < left_in_row, compute_offset(calculator, pack_start), next_row_start)
        offsets = start + lane.to(tl.int64) * calculator.lane_stride
    else:
        offsets = compute_offset(calculator, pack_start + lane)
    return offsets


@triton.jit
def hint_pack_multiple(size: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    """Returns `size` in a form from which the compiler can prove divisibility by eight."""
    if not RAGGED:
        size = size // 8 * 8
    return size


@triton.jit
def is_in_bounds(
    pack_start: tl.tensor, lane: tl.tensor, size: tl.tensor, RAGGED: tl.constexpr
) -> tl.tensor:
    return pack_start + lane < size if RAGGED else pack_start < size


@triton.jit
def get_tile(numel: tl.tensor, BLOCK_PACKS: tl.constexpr, RAGGED: tl.constexpr) -> tl.tuple:
    """Returns this program's tile of an elementwise pass over `numel` elements."""
    pack = tl.program_id(0).to(tl.int64) * BLOCK_PACKS + tl.arange(0, BLOCK_PACKS)[:, None]
    lane = tl.arange(0, 8)[None, :]
    return pack * 8, lane, is_in_bounds(pack * 8, lane, numel, RAGGED)


@triton.jit
def upcast(values: tl.tensor) -> tl.tensor:
    """Converts to the compute dtype: float32, unless `values` is float64."""
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def store_rounded(ptrs: tl.tensor, values: tl.tensor, valid: tl.tensor) -> None:
    """Stores `values` in the pointers' dtype, rounding to nearest even, also for uint8."""
    if ptrs.dtype.element_ty == tl.uint8 and values.dtype == tl.float32:
        # Adding 2^23 rounds to an integer. Convert that by value: ptxas 12.8 compiles a byte store
        # of the sum's low bits to a saturating conversion, which always gives 255.
        values = ((values + 8388608.0) - 8388608.0).to(tl.int32)
    tl.store(ptrs, values.to(ptrs.dtype.element_ty), valid)


@triton.jit
def get_tile_pointers(operand: tl.tuple, tile: tl.tuple) -> tl.tensor:
    pack_start, lane, _ = tile
    if len(operand) == 1:
        offsets = pack_start + lane
    else:
        offsets = compute_tile_offsets(operand[1], pack_start, lane)
    return operand[0] + offsets


@triton.jit
def load_tile(operand: tl.tuple, tile: tl.tuple) -> tl.tensor:
    return tl.load(get_tile_pointers(operand, tile), tile[2])


@triton.jit
def store_tile(operand: tl.tuple, tile: tl.tuple, values: tl.tensor) -> None:
    store_rounded(get_tile_pointers(operand, tile), values, tile[2])
