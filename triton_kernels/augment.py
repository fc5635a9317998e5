"""Crops, flips, rotates, normalizes, erases and mixes a batch in one kernel.

Each program computes the source offsets of one output tile for a sample and its partner, and then
loops over the channels. Spatial transforms and boxes are separable in rows and columns, so a pixel
costs little more than its loads. The partner is read from L2, so memory traffic is one read and one
write per element.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key

from .launching import launch_kernel, mark_unspecialized
from .mixup import load_partner
from .normals import generate_normal
from .tiles import (
    PACK,
    ceil_div,
    decode_float,
    encode_floats,
    get_compute_dtype,
    get_index_dtype,
    hint_pack_multiple,
    store_rounded,
)

_TILE_SIZE = 32  # rows and columns per tile


@triton.jit
def is_in_range(index: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    return (index - begin).to(tl.uint32) < (end - begin).to(tl.uint32)


@triton.jit
def is_in_box(box_ptr: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    top, left = tl.load(box_ptr).to(tl.int32), tl.load(box_ptr + 1).to(tl.int32)
    bottom, right = tl.load(box_ptr + 2).to(tl.int32), tl.load(box_ptr + 3).to(tl.int32)
    return is_in_range(row, top, bottom) & is_in_range(column, left, right)


@triton.jit
def is_in_any_box(
    boxes_ptr: tl.tensor, box_count: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    inside, box = row < 0, 0
    while box < box_count:
        inside |= is_in_box(boxes_ptr + 4 * box, row, column)
        box += 1
    return inside


@triton.jit
def transform_coordinate(
    index: tl.tensor, mirrored: tl.tensor, shift: tl.tensor, extent: tl.tensor, stride: tl.tensor
) -> tl.tuple:
    """Returns the offsets along one source dimension, and whether they are in bounds."""
    source = tl.where(mirrored, extent - 1 - index, index) + shift
    return source.to(stride.dtype) * stride, is_in_range(source, 0, extent)


@triton.jit
def get_source_offsets(
    geometry: tl.tuple,
    spatial_params_ptr: tl.tensor,
    sample: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
) -> tl.tuple:
    """Returns each pixel's offset within a source channel, and whether it is in bounds."""
    row_stride, column_stride, height, width = geometry
    if spatial_params_ptr is None:
        rows, columns = (row * row_stride, row < height), (column * column_stride, column < width)
    else:
        params_ptr = spatial_params_ptr + 4 * sample
        row_shift = tl.load(params_ptr).to(tl.int32)
        column_shift = tl.load(params_ptr + 1).to(tl.int32)
        flip = tl.load(params_ptr + 2).to(tl.int32)
        quarter_turns = tl.load(params_ptr + 3).to(tl.int32)
        flip_rows = quarter_turns >= 2
        flip_columns = ((quarter_turns == 1) | (quarter_turns == 2)) ^ (flip == 1)
        # An odd number of quarter turns, which requires a square image, swaps rows and columns.
        is_transposed = (quarter_turns & 1) == 1
        rows = transform_coordinate(
            row,
            tl.where(is_transposed, flip_columns, flip_rows),
            tl.where(is_transposed, column_shift, row_shift),
            height,
            tl.where(is_transposed, column_stride, row_stride),
        )
        columns = transform_coordinate(
            column,
            tl.where(is_transposed, flip_rows, flip_columns),
            tl.where(is_transposed, row_shift, column_shift),
            width,
            tl.where(is_transposed, row_stride, column_stride),
        )
    return rows[0] + columns[0], rows[1] & columns[1]


@triton.jit
def decode_scalar(value: tl.tensor, COMPUTE_DTYPE: tl.constexpr) -> tl.tensor:
    return decode_float(value) if tl.float64 == COMPUTE_DTYPE else tl.full((), value, COMPUTE_DTYPE)


@triton.jit
def load_augmented(
    plane_ptr: tl.tensor,
    source: tl.tuple,
    hole: tl.tuple,
    channel_params: tl.tuple,
    key: tl.tensor,
    offset: tl.tensor,
    position: tl.tensor,
    COMPUTE_DTYPE: tl.constexpr,
) -> tl.tensor:
    """Loads, normalizes and erases one channel. `channel_params` is (scale, shift, fill)."""
    offsets, in_bounds = source
    is_erased, any_erased = hole
    values = tl.load(plane_ptr + offsets, in_bounds, 0).to(COMPUTE_DTYPE)
    scale, shift, fill = channel_params
    values = values * decode_scalar(scale, COMPUTE_DTYPE) + decode_scalar(shift, COMPUTE_DTYPE)
    if key is None:
        values = tl.where(is_erased, decode_scalar(fill, COMPUTE_DTYPE), values)
    elif any_erased:
        values = tl.where(
            is_erased, generate_normal(key, offset, position).to(COMPUTE_DTYPE), values
        )
    return values


@triton.jit
def get_noise_position(
    channel_start: tl.tensor, pixel: tl.tuple, PIXEL_STRIDE: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """Uses a form from which the compiler can prove that four pixels share a Philox call."""
    row_start, column = pixel
    if RAGGED or PIXEL_STRIDE > 1:
        position = channel_start + (row_start + column) * PIXEL_STRIDE
    else:
        position = ((channel_start + (row_start + (column & -4))) & -4) | (column & 3)
    return position


@triton.jit
def get_erased_mask(
    boxes_ptr: tl.tensor,
    hole_count: tl.tensor,
    sample: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
) -> tl.tuple:
    """Returns the mask of erased pixels, and whether any pixel of the tile is erased."""
    if boxes_ptr is None:
        is_erased = tl.zeros(row.shape, tl.int1)
    else:
        is_erased = is_in_any_box(boxes_ptr + sample * hole_count * 4, hole_count, row, column)
    return is_erased, tl.max(is_erased.to(tl.int32)) != 0


@triton.jit(do_not_specialize=["key", "offset"])
def augment_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    strides: tl.tuple,
    batch_size: tl.tensor,
    frame_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    perm_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    mix_boxes_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    hole_count: tl.tensor,
    spatial_params_ptr: tl.tensor,
    scales: tl.tuple,
    shifts: tl.tuple,
    fills: tl.tuple,
    key: tl.tensor,
    offset: tl.int64,
    CHANNELS_LAST: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = len(scales)
    PIXEL_STRIDE: tl.constexpr = CHANNELS if CHANNELS_LAST else 1
    width = hint_pack_multiple(width, RAGGED)
    image = tl.program_id(0) % (batch_size * frame_count)
    tile_id = tl.program_id(0) // (batch_size * frame_count)
    sample = (image // frame_count).to(tl.int64)
    image = image.to(tl.int64)
    tiles_per_row = tl.cdiv(width, TILE_SIZE)
    # Only a one-dimensional tile guarantees that adjacent threads get adjacent columns.
    tile_index = tl.arange(0, TILE_SIZE * TILE_SIZE)
    row = tile_id // tiles_per_row * TILE_SIZE + tile_index // TILE_SIZE
    column = tile_id % tiles_per_row * TILE_SIZE + tile_index % TILE_SIZE
    pixel, valid = (row.to(INDEX_DTYPE) * width, column), (row < height) & (column < width)
    area = tl.cast(height, tl.int64) * width
    geometry = tl.cast(strides[2], INDEX_DTYPE), tl.cast(strides[3], INDEX_DTYPE), height, width
    source = get_source_offsets(geometry, spatial_params_ptr, sample, row, column)
    hole = get_erased_mask(boxes_ptr, hole_count, sample, row, column)
    if weights_ptr is not None:
        partner = load_partner(perm_ptr, sample, batch_size)
        weight = tl.load(weights_ptr + sample).to(COMPUTE_DTYPE)
        partner_image = image + (partner - sample) * frame_count
        is_pasted = is_in_box(mix_boxes_ptr + sample * 4, row, column)
        offsets, in_bounds = get_source_offsets(geometry, spatial_params_ptr, partner, row, column)
        partner_source = offsets, tl.where(weight == 1, in_bounds & is_pasted, in_bounds)
        partner_hole = get_erased_mask(boxes_ptr, hole_count, partner, row, column)
    for channel in tl.static_range(CHANNELS):
        plane_ptr = x_ptr + tl.cast(strides[1], tl.int64) * channel
        channel_params = scales[channel], shifts[channel], fills[channel]
        start = channel if CHANNELS_LAST else area * channel
        channel_start = image * area * CHANNELS + start
        position = get_noise_position(channel_start, pixel, PIXEL_STRIDE, RAGGED)
        values = load_augmented(
            plane_ptr + image * strides[0], source, hole, channel_params, key, offset, position,
            COMPUTE_DTYPE,
        )  # fmt: skip
        if weights_ptr is not None:
            plane_ptr += partner_image * strides[0]
            position = get_noise_position(
                partner_image * area * CHANNELS + start, pixel, PIXEL_STRIDE, RAGGED
            )
            partner_values = load_augmented(
                plane_ptr, partner_source, partner_hole, channel_params, key, offset, position,
                COMPUTE_DTYPE,
            )  # fmt: skip
            blended = tl.where(weight == 1, values, values * weight + partner_values * (1 - weight))
            values = tl.where(is_pasted, partner_values, blended)
        store_rounded(out_ptr + channel_start + (pixel[0] + column) * PIXEL_STRIDE, values, valid)


def _get_nonempty(tensor: Tensor) -> Tensor | None:
    return tensor if tensor.numel() else None


def augment(
    out: Tensor,
    x: Tensor,
    perm: Tensor,
    weights: Tensor,
    mix_boxes: Tensor,
    holes: Tensor,
    spatial_params: Tensor,
    key: Key | None,
    scales: Sequence[float],
    shifts: Sequence[float],
    fills: Sequence[float],
    channels_last: bool,
    offset: int,
) -> None:
    image_count, channels, height, width = x.shape
    if x.numel() == 0:
        return
    compute_dtype, noise_key = get_compute_dtype(out), key if holes.numel() else None
    encode = encode_floats if compute_dtype == tl.float64 else tuple
    channel_params = mark_unspecialized(
        tuple(map(encode, (scales, shifts, fills or [0.0] * channels)))
    )
    max_offset = max(height * x.stride(2) + width * x.stride(3), channels * height * width)
    launch_kernel(
        augment_kernel,
        (image_count * ceil_div(height, _TILE_SIZE) * ceil_div(width, _TILE_SIZE),),
        *mark_unspecialized((out, x, x.stride(), len(perm))), image_count // len(perm),
        *mark_unspecialized((height, width)), perm, _get_nonempty(weights), mix_boxes,
        _get_nonempty(holes), holes.shape[1], _get_nonempty(spatial_params), *channel_params,
        noise_key, offset, channels_last, compute_dtype, get_index_dtype(max_offset), _TILE_SIZE,
        width % PACK != 0,
    )  # fmt: skip
