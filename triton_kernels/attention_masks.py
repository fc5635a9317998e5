"""Attention's preparation: the dropout mask's factors or bits, and a boolean mask's ranges.

regkernels/reference/attention.py specifies all three. The factors and the ranges share one launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key, Rate

from .attention_tiles import STRIP, describe_tensor, get_head_pointer, get_score_pointers
from .launching import launch_kernel, mark_unspecialized
from .stream import (
    RNG_ARGS,
    compute_keep_bits,
    generate_philox,
    load_probability,
    select_lane_word,
    split_rate,
)

_GROUPS = tl.constexpr(256)  # Philox calls in a program that writes factors
_BIT_ROWS = tl.constexpr(128)


@triton.jit
def write_factors(
    program: tl.tensor,
    factors: tl.tensor,
    group_count: tl.tensor,
    key: tl.tensor,
    offset: tl.tensor,
) -> None:
    groups = (program.to(tl.int64) * _GROUPS + tl.arange(0, _GROUPS))[:, None]
    members = tl.arange(0, 4)[None, :]
    words = select_lane_word(generate_philox(key, offset, groups), 2 * members) | 1
    tl.store(factors + 4 * groups + members, words.to(tl.int32), groups < group_count)


@triton.jit
def write_range(
    bounds: tl.tensor,
    mask: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    strip: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    SCAN_LENGTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Scans a strip of rows along the columns, or a strip of columns along the rows."""
    length = row_count if TRANSPOSED else column_count
    start, dense_start, dense_end, end = length, length, length, tl.zeros_like(length)
    first, offsets = tl.zeros_like(length), tl.arange(0, SCAN_LENGTH)
    while first < length:
        first = tl.multiple_of(first, SCAN_LENGTH)
        if TRANSPOSED:
            tile = batch, head, first, strip * STRIP, offsets, tl.arange(0, STRIP)
        else:
            tile = batch, head, strip * STRIP, first, tl.arange(0, STRIP), offsets
        pointers, in_bounds = get_score_pointers(mask, tile, row_count, TRANSPOSED)
        visible = tl.load(pointers, in_bounds, 0) != 0
        indices = first + offsets
        has_visible = (tl.max(visible.to(tl.int8), 0) != 0) & (indices < length)
        has_hidden = tl.max((in_bounds & ~visible).to(tl.int8), 0) != 0
        start = tl.minimum(start, tl.min(tl.where(has_visible, indices, length)))
        end = tl.maximum(end, tl.max(tl.where(has_visible, indices + 1, 0)))
        dense_start = tl.minimum(dense_start, tl.min(tl.where(has_hidden, length, indices)))
        follows_dense = has_hidden & (indices > dense_start)
        dense_end = tl.minimum(dense_end, tl.min(tl.where(follows_dense, indices, length)))
        first += SCAN_LENGTH
    # A strip with nothing visible gets four zeros.
    tl.store(bounds, tl.minimum(start, end))
    tl.store(bounds + 1, tl.minimum(dense_start, end))
    tl.store(bounds + 2, tl.minimum(dense_end, end))
    tl.store(bounds + 3, end)


@triton.jit(do_not_specialize=["key", "offset"])
def prepare_attention_kernel(
    factors: tl.tensor,
    ranges: tl.tuple,
    mask: tl.tuple,
    sizes: tl.tuple,
    key: tl.tensor,
    offset: tl.int64,
    SCAN_LENGTH: tl.constexpr,
) -> None:
    group_count, range_count, head_count, row_count, column_count = sizes
    program = tl.program_id(0)
    if mask is not None and program < range_count:
        row_strips = tl.cdiv(row_count, STRIP)
        strip_count = row_strips + tl.cdiv(column_count, STRIP)
        head_index, strip = program // strip_count, program % strip_count
        batch, head = head_index // head_count, head_index % head_count
        bounds = get_head_pointer(ranges, batch, head) + 4 * strip
        if strip < row_strips:
            write_range(
                bounds, mask, batch, head, strip, row_count, column_count, SCAN_LENGTH, False
            )
        else:
            write_range(
                bounds,
                mask,
                batch,
                head,
                strip - row_strips,
                row_count,
                column_count,
                SCAN_LENGTH,
                True,
            )
    elif factors is not None:
        write_factors(program - range_count, factors, group_count, key, offset)


def prepare_attention(
    factors: Tensor | None,
    ranges: Tensor | None,
    mask: Tensor | None,
    key: Key,
    row_count: int,
    column_count: int,
    offset: int,
) -> None:
    is_aligned = mask is None or all(size % 16 == 0 for size in (mask.stride(2), mask.shape[3]))
    group_count = 0 if factors is None else factors.numel() // 4
    range_count, head_count = (0, 1) if ranges is None else (ranges.numel() // 4, ranges.shape[1])
    launch_kernel(
        prepare_attention_kernel,
        (range_count + triton.cdiv(group_count, _GROUPS.value),),
        factors,
        None if ranges is None else describe_tensor(ranges),
        None if mask is None else describe_tensor(mask),
        mark_unspecialized((group_count, range_count, head_count, row_count, column_count)),
        key,
        offset,
        256 if is_aligned else 32,  # unaligned bytes take a register each
        num_warps=8,
    )


@triton.jit(do_not_specialize=RNG_ARGS)
def sample_attention_bits_kernel(
    bits: tl.tensor,
    sizes: tl.tuple,
    key: tl.tensor,
    offset: tl.int64,
    p: tl.float64,
    p_ptr: tl.tensor,
    IS_ALIGNED: tl.constexpr,
) -> None:
    """Writes one word for each of `_BIT_ROWS` rows. Unless rows start at multiples of eight
    positions, a word's 32 positions span five Philox groups."""
    word_count, row_count, column_count = sizes
    block_count = tl.cdiv(row_count, _BIT_ROWS)
    word_index = (tl.program_id(0) // block_count).to(tl.int64)
    rows = tl.program_id(0) % block_count * _BIT_ROWS + tl.arange(0, _BIT_ROWS)
    head_index, word = word_index // word_count, word_index % word_count
    positions = (head_index * row_count + rows) * column_count + 32 * word
    rate, kept = load_probability(p, p_ptr), tl.zeros((_BIT_ROWS,), tl.int64)
    for group in tl.static_range(4 if IS_ALIGNED else 5):
        members = compute_keep_bits(generate_philox(key, offset, (positions >> 3) + group), rate)
        kept |= members.to(tl.int64) << (8 * group)
    words = (kept >> (positions & 7)).to(tl.int32)
    tl.store(bits + word_index * row_count + rows, words, rows < row_count)


def sample_attention_bits(bits: Tensor, key: Key, p: Rate, column_count: int, offset: int) -> None:
    batch_size, head_count, word_count, row_count = bits.shape
    launch_kernel(
        sample_attention_bits_kernel,
        (batch_size * head_count * word_count * triton.cdiv(row_count, _BIT_ROWS.value),),
        bits,
        mark_unspecialized((word_count, row_count, column_count)),
        key,
        offset,
        *split_rate(p),
        column_count % 8 == 0,
    )
