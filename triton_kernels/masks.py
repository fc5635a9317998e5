"""The dropout mask of a tile, either generated from the key or loaded from a bitmask."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .stream import (
    compute_keep_bits,
    divide_rounded,
    generate_philox,
    get_dropout_scale,
    get_keep_threshold,
    get_lane_value,
    load_probability,
)
from .tiles import (
    PACK,
    OffsetCalculator,
    compute_offset,
    compute_tile_offsets,
    make_offset_calculator,
)

DROP_COUNT_PARTIALS = tl.constexpr(128)  # the length of DropBlock's `drop_counts`


def get_mask_calculator(
    x: Tensor, mask_strides: Sequence[int], order: Sequence[int]
) -> OffsetCalculator | None:
    calculator = make_offset_calculator(x.shape, mask_strides, order) if mask_strides else None
    if calculator is not None and calculator.rows_per_pack == 1 and calculator.lane_stride > 1:
        # load_keep_mask loads a pack's bits together only if the lane stride is 0 or 1.
        return make_offset_calculator(x.shape, mask_strides, order, aligned=False)
    return calculator


def get_philox_calculator(
    x: Tensor, mask_strides: Sequence[int], order: Sequence[int]
) -> OffsetCalculator | None:
    """Makes lane strides 0 and 1 compile-time constants, for `generate_keep_mask`'s fast paths."""
    calculator = get_mask_calculator(x, mask_strides, order)
    if calculator is None:
        return None
    if calculator.lane_stride > 1:
        return calculator._replace(rows_per_pack=tl.constexpr(PACK))
    return calculator._replace(lane_stride=tl.constexpr(calculator.lane_stride))


def is_scattered(calculator: OffsetCalculator | None) -> bool:
    """Returns whether a pack needs several Philox calls, and therefore more registers."""
    return calculator is not None and calculator.rows_per_pack != 1


@triton.jit
def load_keep_mask(
    bitmask: tl.tuple, pack_start: tl.tensor, lane: tl.tensor, numel: tl.tensor
) -> tl.tensor:
    bytes_ptr = bitmask[0].to(tl.pointer_type(tl.uint8))
    if len(bitmask) == 1:
        keep = tl.load(bytes_ptr + (pack_start >> 3), pack_start < numel).to(tl.int32) >> lane
    elif bitmask[1].rows_per_pack == 1:
        position, lane_stride = compute_offset(bitmask[1], pack_start >> 3), bitmask[1].lane_stride
        shift = (position & 7).to(tl.int32)
        low_byte = tl.load(bytes_ptr + (position >> 3), pack_start < numel).to(tl.int32)
        high_byte = tl.load(
            bytes_ptr + (position >> 3) + 1, (pack_start < numel) & (shift * lane_stride > 0), 0
        )
        keep = (low_byte | (high_byte.to(tl.int32) << 8)) >> shift >> (lane * lane_stride)
    else:
        position = compute_tile_offsets(bitmask[1], pack_start, lane)
        byte = tl.load(bytes_ptr + (position >> 3), pack_start + lane < numel)
        keep = byte.to(tl.int32) >> (position & 7).to(tl.int32)
    return (keep & 1) != 0


@triton.jit
def generate_row_keep_bits(
    key: tl.tensor,
    offset: tl.tensor,
    p: tl.tensor,
    start: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Returns the keep bits of eight positions from `start`, with a STRIDE of 0 or 1."""
    words, lane = generate_philox(key, offset, start >> 3), (start & 7).to(tl.int32)
    if STRIDE == 0:
        keep_bits = tl.where(get_lane_value(words, lane) >= get_keep_threshold(p)[0], 255, 0)
    else:
        next_group_bits = compute_keep_bits(generate_philox(key, offset, (start >> 3) + 1), p)
        keep_bits = (compute_keep_bits(words, p) | (next_group_bits << 8)) >> lane
    return keep_bits


@triton.jit
def generate_keep_mask(
    calculator: tl.tuple, key: tl.tensor, offset: tl.tensor, p: tl.tensor, tile: tl.tuple
) -> tl.tensor:
    """Makes one Philox call per pack, up to four if packs span two rows, and at most eight."""
    pack_start, lane, keep_threshold = tile[0], tile[1], get_keep_threshold(p)[0]
    if calculator is None:
        keep = get_lane_value(generate_philox(key, offset, pack_start >> 3), lane) >= keep_threshold
    elif calculator.rows_per_pack == 1:
        start = compute_offset(calculator, pack_start >> 3)
        if calculator.lane_stride == 1 and calculator.stride_unit == 8:
            keep = get_lane_value(generate_philox(key, offset, start >> 3), lane) >= keep_threshold
        else:
            keep_bits = generate_row_keep_bits(key, offset, p, start, calculator.lane_stride)
            keep = ((keep_bits >> lane) & 1) != 0
    elif calculator.rows_per_pack == 2:
        left_in_row = (
            calculator.sizes[0] - pack_start.to(calculator.index_dtype) % calculator.sizes[0]
        )
        row_bits = generate_row_keep_bits(
            key, offset, p, compute_offset(calculator, pack_start), calculator.lane_stride
        )
        next_start = compute_offset(calculator, pack_start + left_in_row)
        next_row_bits = generate_row_keep_bits(key, offset, p, next_start, calculator.lane_stride)
        lanes_in_row = tl.minimum(left_in_row, 8).to(tl.int32)
        keep_bits = (row_bits & ((1 << lanes_in_row) - 1)) | (next_row_bits << lanes_in_row)
        keep = ((keep_bits >> lane) & 1) != 0
    else:
        position = compute_offset(calculator, pack_start + lane)
        words = generate_philox(key, offset, position >> 3)
        keep = get_lane_value(words, position & 7) >= keep_threshold
    return keep


@triton.jit
def generate_mask_factors(
    calculator: tl.tuple,
    key: tl.tensor,
    offset: tl.tensor,
    p: tl.tensor,
    p_ptr: tl.tensor,
    RESCALE: tl.constexpr,
    tile: tl.tuple,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Returns the dropout scale for each kept element, and 0 for each dropped one."""
    rate = load_probability(p, p_ptr)
    keep = generate_keep_mask(calculator, key, offset, rate, tile)
    return tl.where(keep, get_dropout_scale(rate, dtype, RESCALE), 0.0)


@triton.jit
def load_mask_factors(
    bitmask: tl.tuple,
    drop_counts_ptr: tl.tensor,
    mask_numel: tl.tensor,
    tile: tl.tuple,
    numel: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Returns 0 for dropped elements, and for kept ones 1 or mask_numel / (number kept)."""
    scale = tl.full((), 1, dtype)
    if drop_counts_ptr is not None:
        total = tl.zeros((), tl.int64) + mask_numel
        # Each warp sums the partial counts redundantly, which avoids a barrier.
        thread, counts = tl.arange(0, 32), tl.zeros((32,), tl.int64)
        for start in tl.static_range(0, DROP_COUNT_PARTIALS, 32):
            counts += tl.load(drop_counts_ptr + start + thread)
        scale = divide_rounded(total.to(dtype), tl.maximum(total - tl.sum(counts), 1).to(dtype))
    return tl.where(load_keep_mask(bitmask, tile[0], tile[1], numel), scale, 0.0)
