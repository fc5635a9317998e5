"""DropBlock's mask as one flat bit string, built in one launch as in csrc/cuda/dropblock.cu.

Each program builds one chunk of the string in a private window, which includes a halo of the
preceding words. It clears the window, samples the seeds and dilates them into blocks. Building the
mask writes 1/4 byte per element, and applying it takes one read and one write.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.layout import CONTIGUOUS, get_channels_last_order, get_mask_strides
from regkernels._utils.types import Key, Rate

from .fused_dropout import apply_fused_block_mask
from .launching import launch_kernel, mark_unspecialized
from .masks import DROP_COUNT_PARTIALS
from .stream import (
    RNG_ARGS,
    compute_keep_bits,
    generate_philox,
    load_probability,
    split_rate,
    to_float64,
)
from .tiles import get_index_dtype

_NUM_WARPS = 16
_BLOCK_GROUPS = 1024
_BLOCK_WORDS = 2048


class BlockGeometry(NamedTuple):
    """Mirrors csrc/core/dropblock.h. A candidate is a position at which a block can start."""

    extents: tuple[int, ...]
    block_size: tuple[int, ...]
    strides: tuple[int, ...]
    area: int
    plane_candidates: int
    interleaved_planes: int  # the channel count in channels-last order, else 1
    candidate_count: int
    term_count: int  # of the sums in solve_seed_rate


@triton.jit
def popcount(word: tl.tensor) -> tl.tensor:
    """LLVM compiles this to one instruction. The interpreter does not support libdevice.popc."""
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    word = (word + (word >> 4)) & 0x0F0F0F0F
    return (tl.mul(word, 0x01010101, sanitize_overflow=False) >> 24).to(tl.int32)


@triton.jit
def solve_seed_rate(p: tl.tensor, geometry: tl.tuple) -> tl.tensor:
    """Solves for the seed rate that drops a fraction `p` by Newton's method."""
    target = tl.log(tl.maximum(1 - p, 9.094947017729282e-13))
    t, iteration = tl.zeros((), tl.float64), 0
    while iteration < 12:
        survival, derivative, start = tl.zeros((64,), tl.float64), tl.zeros((64,), tl.float64), 0
        while start < geometry.term_count:
            remainder = start + tl.arange(0, 64)
            covering_seeds = tl.full((64,), 1, tl.float64)
            pixel_count = (remainder < geometry.term_count).to(tl.float64)
            for dim in tl.static_range(len(geometry.block_size)):
                size, extent = geometry.block_size[dim], geometry.extents[dim]
                plateau = tl.minimum(size, extent - size + 1)
                level, remainder = remainder % plateau + 1, remainder // plateau
                covering_seeds *= level.to(tl.float64)
                level_size = tl.where(level < plateau, 2, extent - 2 * (plateau - 1))
                pixel_count *= level_size.to(tl.float64)
            surviving = pixel_count * tl.exp(-t * covering_seeds)
            survival += surviving
            derivative += surviving * covering_seeds
            start += 64
        total = tl.sum(survival)
        t += (tl.log(total / geometry.area) - target) * total / tl.sum(derivative)
        iteration += 1
    return tl.where(p < 1, tl.maximum(1 - tl.exp(-t), 0.0), 1.0)


@triton.jit
def count_candidates_before(geometry: tl.tuple, pixel: tl.tensor) -> tl.tuple:
    """Returns how many sets of interleaved planes, and candidates of a plane, precede `pixel`."""
    zero = pixel * 0
    remainder = pixel % geometry.area
    area = zero + geometry.area
    slice_candidates = zero + geometry.plane_candidates
    before, is_inside = zero, zero == 0
    for dim in tl.static_range(len(geometry.block_size)):
        dim_candidates = geometry.extents[dim] - geometry.block_size[dim] + 1
        area, slice_candidates = area // geometry.extents[dim], slice_candidates // dim_candidates
        before += tl.where(
            is_inside, tl.minimum(remainder // area, dim_candidates) * slice_candidates, 0
        )
        is_inside &= remainder // area < dim_candidates
        remainder %= area
    return pixel // geometry.area, before


@triton.jit
def get_corner_bit(geometry: tl.tuple, candidate: tl.tensor) -> tl.tensor:
    """Returns the bit index of the first element of a candidate's block."""
    bit, remainder = candidate * 0, candidate
    for dim in tl.static_range(len(geometry.block_size) - 1, -1, -1):
        dim_candidates = geometry.extents[dim] - geometry.block_size[dim] + 1
        bit += remainder % dim_candidates * geometry.strides[dim]
        remainder //= dim_candidates
    plane = remainder % geometry.interleaved_planes
    return bit + (remainder - plane) * geometry.area + plane


@triton.jit
def sample_seeds(
    window: tl.tuple,
    geometry: tl.tuple,
    key: tl.tensor,
    offset: tl.tensor,
    rate: tl.tensor,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """Sets the seed bits in three segments: the end of a plane, whole planes, the start of one."""
    window_ptr, window_words, first_bit = window
    low_planes, low_candidates = count_candidates_before(
        geometry, tl.maximum(first_bit, 0) // geometry.interleaved_planes
    )
    end_bit = first_bit + window_words * 32
    end_pixel = (end_bit + geometry.interleaved_planes - 1) // geometry.interleaved_planes
    high_planes, high_candidates = count_candidates_before(geometry, end_pixel)
    set_candidates = (window_words * 0 + geometry.interleaved_planes) * geometry.plane_candidates
    spans_planes = high_planes > low_planes
    segment = 0
    while segment < tl.where(spans_planes, 3, 1):
        first_candidate = tl.where(segment == 1, low_planes + 1, high_planes) * set_candidates
        length = tl.where(
            segment == 1, high_planes * set_candidates - first_candidate, high_candidates
        )
        first_candidate = tl.where(
            segment == 0, low_planes * set_candidates + low_candidates, first_candidate
        )
        head_length = (
            tl.where(spans_planes, geometry.plane_candidates, high_candidates) - low_candidates
        )
        length = tl.where(segment == 0, head_length, length)
        group_count = tl.where(length > 0, (length + 14) >> 3, 0)
        item_count = group_count * tl.where(segment == 1, 1, geometry.interleaved_planes)
        start = window_words * 0
        while start < item_count:
            item = start + tl.arange(0, BLOCK_GROUPS)
            plane_start = first_candidate + item // group_count * geometry.plane_candidates
            group = (plane_start >> 3) + item % group_count
            candidates_left = tl.maximum(geometry.candidate_count - group * 8, 0)
            valid_lanes = tl.minimum(candidates_left, 8).to(tl.int32)
            seeds = ~compute_keep_bits(generate_philox(key, offset, group), rate) & (
                (1 << valid_lanes) - 1
            )
            seeds = tl.where(item < item_count, seeds, 0)
            while tl.max(seeds) != 0:
                lane = popcount(((seeds & -seeds) - 1).to(tl.uint32))
                bit = get_corner_bit(geometry, group * 8 + lane) - first_bit
                inside = (seeds != 0) & (bit >= 0) & (bit < window_words * 32)
                tl.atomic_or(
                    window_ptr + (bit >> 5), 1 << (bit & 31).to(tl.int32), inside, sem="relaxed"
                )
                seeds &= seeds - 1
            start += BLOCK_GROUPS
        segment += 1


@triton.jit
def dilate_window(
    window: tl.tuple, step: tl.tensor, max_shift: tl.tensor, BLOCK_WORDS: tl.constexpr
) -> None:
    """ORs the window with copies of itself shifted by step, 2 * step, ... and by `max_shift`."""
    window_ptr, window_words, _ = window
    end = window_words
    while end > 0:  # descending, because a word depends only on lower words
        word = end - BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)
        dilated, tap = tl.zeros((BLOCK_WORDS,), tl.uint32), window_words * 0
        while tap < max_shift + step:
            shift = tl.minimum(tap, max_shift)
            source, bit_shift = word - (shift >> 5), (shift & 31).to(tl.uint32)
            high = tl.load(window_ptr + source, source >= 0, 0).to(tl.uint32)
            low = tl.load(window_ptr + source - 1, source > 0, 0).to(tl.uint32)
            dilated |= (high << bit_shift) | (low >> 1 >> (31 - bit_shift))
            tap += step
        tl.debug_barrier()
        tl.store(window_ptr + word, dilated.to(tl.int32), word >= 0)
        end -= BLOCK_WORDS
    tl.debug_barrier()


@triton.jit(
    do_not_specialize=[*RNG_ARGS, "rate_multiplier", "word_count", "chunk_words", "halo_words"]
)
def dropblock_mask_kernel(
    keep_bits_ptr: tl.tensor,
    drop_counts_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    word_count: tl.tensor,
    chunk_words: tl.tensor,
    halo_words: tl.tensor,
    geometry: tl.tuple,
    key: tl.tensor,
    offset: tl.int64,
    p: tl.float64,
    p_ptr: tl.tensor,
    rate_multiplier: tl.float64,
    EXACT_RATE: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(INDEX_DTYPE)
    first_word, drop_count = program * chunk_words, tl.zeros((BLOCK_WORDS,), INDEX_DTYPE)
    output_words = tl.minimum(word_count - first_word, chunk_words)
    window_ptr = scratch_ptr + program * (halo_words + chunk_words)
    window_words = halo_words + output_words
    start = program * 0
    while start < window_words:
        word = start + tl.arange(0, BLOCK_WORDS)
        tl.store(window_ptr + word, 0, word < window_words)
        start += BLOCK_WORDS
    drop_prob = load_probability(p, p_ptr)
    rate = (
        solve_seed_rate(drop_prob, geometry)
        if EXACT_RATE
        else tl.minimum(drop_prob * to_float64(rate_multiplier), 1.0)
    )
    window = window_ptr, window_words, (first_word - halo_words) * 32
    tl.debug_barrier()
    sample_seeds(window, geometry, key, offset, rate, BLOCK_GROUPS)
    tl.debug_barrier()
    for dim in tl.static_range(len(geometry.block_size)):
        length, stride = program * 0 + 1, geometry.strides[dim]
        while length < geometry.block_size[dim]:
            next_length = tl.minimum(length * 8, geometry.block_size[dim])
            dilate_window(window, length * stride, (next_length - length) * stride, BLOCK_WORDS)
            length = next_length
    start = program * 0
    while start < output_words:
        word = start + tl.arange(0, BLOCK_WORDS)
        drop_bits = tl.load(window_ptr + halo_words + word, word < output_words, 0)
        tl.store(keep_bits_ptr + first_word + word, ~drop_bits, word < output_words)
        drop_count += popcount(drop_bits.to(tl.uint32))
        start += BLOCK_WORDS
    partial_index = tl.arange(0, DROP_COUNT_PARTIALS)
    tl.store(
        drop_counts_ptr + partial_index, 0, (program == 0) & (partial_index >= tl.num_programs(0))
    )
    tl.store(drop_counts_ptr + program, tl.sum(drop_count))


def sample_block_mask(
    keep_bits: Tensor,
    drop_counts: Tensor,
    scratch: Tensor,
    key: Key,
    p: Rate,
    rate_multiplier: float,
    exact_rate: bool,
    shape: Sequence[int],
    block_size: Sequence[int],
    channels_last: bool,
    chunk_words: int,
    offset: int,
) -> None:
    extents = tuple(shape[2:])
    candidates = [extent - size + 1 for extent, size in zip(extents, block_size, strict=True)]
    strides = get_mask_strides(
        shape, get_channels_last_order(len(shape)) if channels_last else CONTIGUOUS
    )
    geometry = BlockGeometry(
        extents,
        tuple(block_size),
        tuple(strides[2:]),
        area=math.prod(extents),
        plane_candidates=math.prod(candidates),
        interleaved_planes=shape[1] if channels_last else 1,
        candidate_count=shape[0] * shape[1] * math.prod(candidates),
        term_count=math.prod(map(min, block_size, candidates)),
    )
    # Twice the size leaves room for `length * 8` in the dilation loop, before it is clamped.
    index_dtype = get_index_dtype(2 * math.prod(shape))
    launch_kernel(
        dropblock_mask_kernel,
        (scratch.shape[0],),
        keep_bits, drop_counts, scratch, keep_bits.numel(), chunk_words,
        scratch.shape[1] - chunk_words, mark_unspecialized(geometry), key, offset,
        *split_rate(p), rate_multiplier, exact_rate, index_dtype, _BLOCK_GROUPS, _BLOCK_WORDS,
        num_warps=_NUM_WARPS,
    )  # fmt: skip


def apply_block_mask(
    out: Tensor,
    x: Tensor,
    keep_bits: Tensor,
    drop_counts: Tensor | None,
    count: int,
    order: Sequence[int],
    mask_strides: Sequence[int],
) -> None:
    apply_fused_block_mask(
        out, x, None, None, None, "none", False, keep_bits, drop_counts, count, order, mask_strides
    )
