"""Fills boxes, which are sampled in the kernel for Cutout and loaded from memory for erasing.

Out of place, each program copies a chunk of a sample and replaces the elements inside a box: one
read and one write per element. In place, a few programs process each box and write nothing else. In
a kernel, a box is a tuple of its inclusive lower corner followed by its exclusive upper corner.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key

from .batch import get_sample_dims, get_sample_tile, launch_per_sample
from .launching import launch_kernel, mark_unspecialized
from .normals import generate_normal
from .stream import generate_philox, get_keep_threshold, to_bounded_int, to_float64
from .tiles import (
    PACK,
    ceil_div,
    decode_float,
    encode_floats,
    get_compute_dtype,
    get_index_dtype,
    hint_pack_multiple,
    load_tile,
    store_rounded,
    store_tile,
    upcast,
)

_BOX_BLOCK_SIZE = 256
_SAMPLE_ELEMENTS_PER_PROGRAM = 8192  # in place; a box typically covers a fraction of them


class BoxLayout(NamedTuple):
    """Describes a range along each dimension as a periodic interval of a sample's linear index."""

    periods: tuple[int, ...]
    strides: tuple[int, ...]
    channels: int
    channel_stride: int
    index_dtype: tl.constexpr
    periods_per_pack: tl.constexpr  # the number of periods that one pack can overlap


class CutoutParams(NamedTuple):
    """The parameters from which a kernel samples Cutout's boxes."""

    extents: tuple[int, ...]
    hole_size: tuple[int, ...]
    prob_bits: int  # float64 bit pattern
    can_skip: tl.constexpr


@triton.jit
def load_box(box_ptr: tl.tensor, NDIM: tl.constexpr) -> tl.tuple:
    box: tl.tuple = ()
    for index in tl.static_range(2 * NDIM):
        box += (tl.load(box_ptr + index),)
    return box


@triton.jit
def sample_cutout_box(words: tl.tuple, extents: tl.tuple, hole_size: tl.tuple) -> tl.tuple:
    low: tl.tuple = ()
    high: tl.tuple = ()
    for dim in tl.static_range(len(extents)):
        start = to_bounded_int(words[dim], extents[dim]) - hole_size[dim] // 2
        low += (tl.maximum(start, 0),)
        high += (tl.minimum(start + hole_size[dim], extents[dim]),)
    return low + high


@triton.jit
def is_skipped(first_box_words: tl.tuple, prob: tl.tensor) -> tl.tensor:
    """Returns whether Cutout leaves a sample unchanged, given the Philox words of its first box."""
    apply_threshold, can_skip = get_keep_threshold(prob)
    return can_skip & (first_box_words[3] >= apply_threshold)


@triton.jit
def get_hole_count(
    sample: tl.tensor,
    hole_count: tl.tensor,
    cutout_params: tl.tuple,
    key: tl.tensor,
    offset: tl.tensor,
) -> tl.tensor:
    count = tl.zeros((), tl.int32) + hole_count
    if cutout_params is not None:  # noqa: SIM102 (Triton would compile both operands of `and`)
        if cutout_params.can_skip:
            words = generate_philox(key, offset, sample * hole_count)
            skipped = is_skipped(words, decode_float(cutout_params.prob_bits))
            count = tl.where(skipped, 0, count)
    return count


@triton.jit
def get_box(
    index: tl.tensor,
    boxes_ptr: tl.tensor,
    cutout_params: tl.tuple,
    key: tl.tensor,
    offset: tl.tensor,
    NDIM: tl.constexpr,
) -> tl.tuple:
    if cutout_params is None:
        box = load_box(boxes_ptr + index * (2 * NDIM), NDIM)
    else:
        box = sample_cutout_box(
            generate_philox(key, offset, index), cutout_params.extents, cutout_params.hole_size
        )
    return box


@triton.jit
def get_lane_bits_from(lane: tl.tensor) -> tl.tensor:
    """Returns a bitmask in which the bits from `lane` upward are set."""
    return -1 << tl.minimum(tl.maximum(lane, 0), 8).to(tl.int32)


@triton.jit
def get_box_lane_bits(box: tl.tuple, layout: tl.tuple, pack_start: tl.tensor) -> tl.tensor:
    """Returns, for each pack, a bitmask of the lanes that are inside `box`."""
    index, inside = pack_start.to(layout.index_dtype), tl.full(pack_start.shape, -1, tl.int32)
    for dim in tl.static_range(len(layout.periods)):
        begin = box[dim].to(index.dtype) * layout.strides[dim]
        end = box[len(layout.periods) + dim].to(index.dtype) * layout.strides[dim]
        start = -(index % layout.periods[dim])
        inside_dim = tl.zeros(pack_start.shape, tl.int32)
        for _ in tl.static_range(layout.periods_per_pack):
            inside_dim |= get_lane_bits_from(start + begin) & ~get_lane_bits_from(start + end)
            start += layout.periods[dim]
        inside &= inside_dim
    return inside


@triton.jit
def get_fill_values(
    fill: tl.tensor,
    fills: tl.tuple,
    key: tl.tensor,
    offset: tl.tensor,
    channel: tl.tensor,
    position: tl.tensor,
    COMPUTE_DTYPE: tl.constexpr,
    NOISE: tl.constexpr,
) -> tl.tensor:
    """Returns noise if NOISE is set, else the per-channel `fills` if given, else `fill`."""
    values = tl.zeros(position.shape, COMPUTE_DTYPE) + to_float64(fill).to(COMPUTE_DTYPE)
    if NOISE:
        values = generate_normal(key, offset, position).to(COMPUTE_DTYPE)
    elif fills is not None:
        for index in tl.static_range(len(fills)):
            values = tl.where(
                channel == index, decode_float(fills[index]).to(COMPUTE_DTYPE), values
            )
    return values


@triton.jit(do_not_specialize=["fill", "key", "offset"])
def copy_and_fill_kernel(
    out: tl.tuple,
    x: tl.tuple,
    batch_size: tl.tensor,
    sample_numel: tl.tensor,
    boxes_ptr: tl.tensor,
    cutout_params: tl.tuple,
    hole_count: tl.tensor,
    layout: tl.tuple,
    fill: tl.float64,
    fills: tl.tuple,
    key: tl.tensor,
    offset: tl.int64,
    NOISE: tl.constexpr,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    sample_numel = hint_pack_multiple(sample_numel, RAGGED)
    sample, pack_start, lane, valid = get_sample_tile(batch_size, sample_numel, BLOCK_PACKS, RAGGED)
    values = load_tile(x, (sample * sample_numel + pack_start, lane, valid))
    inside_bits, hole = tl.zeros(pack_start.shape, tl.int32), 0
    applied_holes = get_hole_count(sample, hole_count, cutout_params, key, offset)
    while hole < applied_holes:
        box = get_box(
            sample * hole_count + hole, boxes_ptr, cutout_params, key, offset, len(layout.periods)
        )
        inside_bits |= get_box_lane_bits(box, layout, pack_start)
        hole += 1
    # Generating noise costs more than the rest of the kernel, and most programs intersect no box.
    if not NOISE or tl.max(inside_bits & 255) != 0:
        channel = (
            (pack_start + lane).to(layout.index_dtype) // layout.channel_stride % layout.channels
        )
        position = sample * sample_numel + pack_start + lane
        fill_values = get_fill_values(
            fill, fills, key, offset, channel, position, upcast(values).dtype, NOISE
        )
        values = tl.where(((inside_bits >> lane) & 1) != 0, fill_values.to(values.dtype), values)
    store_tile(out, (sample * sample_numel + pack_start, lane, valid), values)


@triton.jit(do_not_specialize=["fill", "key", "offset"])
def fill_in_place_kernel(
    x_ptr: tl.tensor,
    sample_stride: tl.tensor,
    strides: tl.tuple,
    sample_numel: tl.tensor,
    boxes_ptr: tl.tensor,
    cutout_params: tl.tuple,
    hole_count: tl.tensor,
    programs_per_box: tl.tensor,
    layout: tl.tuple,
    fill: tl.float64,
    fills: tl.tuple,
    key: tl.tensor,
    offset: tl.int64,
    NOISE: tl.constexpr,
    DIM_ORDER: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """DIM_ORDER and `strides` list dimensions innermost first, with -1 for the channels."""
    box_index = tl.program_id(0) // programs_per_box
    sample = (box_index // hole_count).to(tl.int64)
    box = get_box(box_index.to(tl.int64), boxes_ptr, cutout_params, key, offset, len(strides) - 1)
    has_box = get_hole_count(sample, hole_count, cutout_params, key, offset) > 0
    box_numel = has_box.to(layout.index_dtype) * layout.channels
    for dim in tl.static_range(len(strides) - 1):
        box_numel *= (box[len(strides) - 1 + dim] - box[dim]).to(box_numel.dtype)

    start = (tl.program_id(0) % programs_per_box).to(box_numel.dtype) * BLOCK_SIZE
    while start < box_numel:
        index = start + tl.arange(0, BLOCK_SIZE)
        quotient, channel = index, index
        offsets = tl.zeros((BLOCK_SIZE,), tl.int64) + sample * sample_stride
        position = tl.zeros((BLOCK_SIZE,), tl.int64) + sample * sample_numel
        for depth in tl.static_range(len(strides)):
            if DIM_ORDER[depth] < 0:
                channel, quotient = quotient % layout.channels, quotient // layout.channels
                coordinate = channel.to(tl.int64)
                position += coordinate * layout.channel_stride
            else:
                begin = box[DIM_ORDER[depth]]
                box_size = (box[len(strides) - 1 + DIM_ORDER[depth]] - begin).to(box_numel.dtype)
                coordinate, quotient = begin + quotient % box_size, quotient // box_size
                position += coordinate * layout.strides[DIM_ORDER[depth]]
            offsets += coordinate * strides[depth]
        ptrs = x_ptr + offsets
        values = get_fill_values(fill, fills, key, offset, channel, position, COMPUTE_DTYPE, NOISE)
        store_rounded(ptrs, values, index < box_numel)
        start += programs_per_box * BLOCK_SIZE


def get_box_layout(x: Tensor, order: Sequence[int]) -> BoxLayout:
    stride_by_dim, sample_numel = {}, 1
    for dim in reversed(get_sample_dims(x, order)):
        stride_by_dim[dim] = sample_numel
        sample_numel *= x.shape[dim]
    strides = tuple(stride_by_dim[dim] for dim in range(2, x.dim()))
    periods = tuple(stride * size for stride, size in zip(strides, x.shape[2:], strict=True))
    is_aligned = all(period % PACK == 0 for period in periods)
    periods_per_pack = 1 if is_aligned else 2 if min(periods) >= PACK - 1 else PACK
    constants = tl.constexpr(get_index_dtype(sample_numel)), tl.constexpr(periods_per_pack)
    return mark_unspecialized(BoxLayout(periods, strides, x.shape[1], stride_by_dim[1], *constants))


def fill_boxes(
    out: Tensor,
    x: Tensor,
    boxes: Tensor | CutoutParams,
    hole_count: int,
    fills: Sequence[float],
    key: Key | None,
    order: Sequence[int],
    offset: int,
) -> None:
    """If `fills` is empty, fills with standard normals generated from `key`."""
    if x.numel() == 0:
        return
    batch_size, use_noise = x.shape[0], not fills
    box_args = (
        (None, mark_unspecialized(boxes)) if isinstance(boxes, CutoutParams) else (boxes, None)
    )
    fill_values = (fills[0], None) if len(fills) == 1 else (0.0, encode_floats(fills))
    layout = get_box_layout(x, order)
    fill_args = layout, *fill_values, key, offset, use_noise
    if out is not x:
        # Noise for 32 elements per thread would spill registers.
        launch_per_sample(
            copy_and_fill_kernel, out, x, order, *box_args, hole_count, *fill_args,
            max_packs=256 * use_noise, is_ragged=layout.periods_per_pack == PACK,
        )  # fmt: skip
    elif hole_count > 0:
        dims, sample_numel = get_sample_dims(x, order)[::-1], x.numel() // batch_size
        programs_per_box = ceil_div(sample_numel, _SAMPLE_ELEMENTS_PER_PROGRAM)
        strides, dim_order = tuple(x.stride(dim) for dim in dims), tuple(dim - 2 for dim in dims)
        launch_kernel(
            fill_in_place_kernel,
            (batch_size * hole_count * programs_per_box,),
            x, *mark_unspecialized((x.stride(0), strides, sample_numel)), *box_args, hole_count,
            mark_unspecialized(programs_per_box), *fill_args, dim_order, get_compute_dtype(x),
            _BOX_BLOCK_SIZE,
        )  # fmt: skip
