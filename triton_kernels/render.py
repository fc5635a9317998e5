"""Applies transform parameters with one launch per pass; see regkernels/reference/render.py.

A program computes BLOCK_PIXELS pixels of three channels of a frame. The resampled image is never
stored: its filter and the warps' interpolation combine into one separable sum over the source.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from regkernels.reference.transform_params import get_max_value

from . import records as r
from .colors import accumulate_statistics, apply_color_op, clamp_rgb
from .filters import accumulate_pixel, add_noise, blur, interpolate_cubic, mix_chains, sharpen
from .launching import launch_kernel
from .tiles import ceil_div, store_rounded
from .warp import (
    apply_inverse_warps,
    clamp_nan_to_low,
    find_linear_neighbors,
    get_frame,
    load_int,
    to_nearest_index,
)

BLOCK_PIXELS = tl.constexpr(256)


@triton.jit
def evaluate_filter(distance: tl.tensor, is_cubic: tl.tensor) -> tl.tensor:
    d = tl.abs(distance)
    weight = tl.maximum(1 - d, 0.0)
    if is_cubic:
        outer_lobe = tl.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0.0)
        weight = tl.where(d < 1, (1.5 * d - 2.5) * d * d + 1, outer_lobe)
    return weight


@triton.jit
def compute_taps(
    coordinate: tl.tensor, size: tl.tensor, pass_params: tl.tensor, AXIS: tl.constexpr
) -> tl.tuple:
    """Returns the first tap, the tap count and the argument of `compute_tap_weight`, along the
    source's rows (AXIS 0) or columns (1). `size` is that side of the resampled image."""
    m, filter_type = pass_params + 3 * (1 - AXIS), load_int(pass_params + r.PASS_FILTER)
    origin, step = tl.load(m + 2), tl.load(m) + tl.load(m + 1)
    low, high = tl.load(pass_params + r.TOP + AXIS), tl.load(pass_params + r.BOTTOM + AXIS)
    is_bilinear = load_int(pass_params + r.WARP_FILTER) == r.LINEAR
    is_cubic = filter_type == r.CUBIC
    before, after, weight = find_linear_neighbors(
        tl.where(is_bilinear, coordinate, to_nearest_index(coordinate, 0.0, size) + 0.5), size
    )
    before, after = origin + step * (before + 0.5), origin + step * (after + 0.5)
    radius = tl.where(filter_type >= r.TENT, tl.maximum(tl.abs(step), 1.0), 1.0)
    support, inverse_radius = tl.where(is_cubic, 2 * radius, radius), 1 / radius
    if filter_type <= r.NEAREST:
        before = to_nearest_index(before, low, high) + 0.5
        after = to_nearest_index(after, low, high) + 0.5
        support *= 0.5
    first = tl.maximum(tl.floor(tl.minimum(before, after) - support + 0.5), low)
    count = tl.minimum(tl.ceil(2 * support + tl.where(is_bilinear, tl.abs(step), 0.0)), high - low)
    before, after, remaining = before - first - 0.5, after - first - 0.5, high - first
    before_total, after_total, tap = tl.zeros_like(coordinate), tl.zeros_like(coordinate), 0
    while tap < count:
        before_total += tl.where(
            tap < remaining, evaluate_filter((tap - before) * inverse_radius, is_cubic), 0.0
        )
        after_total += tl.where(
            tap < remaining, evaluate_filter((tap - after) * inverse_radius, is_cubic), 0.0
        )
        tap += 1
    before_weight, after_weight = (1 - weight) / before_total, weight / after_total
    taps = before, after, before_weight, after_weight, remaining, inverse_radius, is_cubic
    return first.to(tl.int32), count.to(tl.int32), taps


@triton.jit
def compute_tap_weight(taps: tl.tuple, tap: tl.tensor) -> tl.tensor:
    before, after, before_weight, after_weight, remaining, inverse_radius, is_cubic = taps
    weight = before_weight * evaluate_filter((tap - before) * inverse_radius, is_cubic)
    weight += after_weight * evaluate_filter((tap - after) * inverse_radius, is_cubic)
    return tl.where(tap < remaining, weight, 0.0)


@triton.jit
def resample(
    source: tl.tuple,
    channel_offsets: tl.tuple,
    pass_params: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    is_active: tl.tensor,
) -> tl.tuple:
    start, _, row_stride, column_stride = source
    height = tl.load(pass_params + r.RESAMPLED_HEIGHT)
    width = tl.load(pass_params + r.RESAMPLED_WIDTH)
    if tl.load(pass_params) == 0:  # a quarter turn
        x, y, height, width = y, x, width, height
    first_row, rows, vertical_taps = compute_taps(y, height, pass_params, 0)
    first_column, columns, horizontal_taps = compute_taps(x, width, pass_params, 1)
    origin_address = (
        start + first_row.to(tl.int64) * row_stride + first_column.to(tl.int64) * column_stride
    )
    rgb, row = (tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)), 0
    while row < rows:
        row_weight, column = compute_tap_weight(vertical_taps, row), 0
        while column < columns:
            weight = row_weight * compute_tap_weight(horizontal_taps, column)
            address = origin_address + (row * row_stride + column * column_stride)
            rgb = accumulate_pixel(rgb, address, channel_offsets, weight, is_active & (weight != 0))
            column += 1
        row += 1
    return rgb


@triton.jit
def select_channel(values: tl.tuple, channel: tl.tensor) -> tl.tensor:
    value = tl.zeros((), tl.float32)
    for index in tl.static_range(len(values)):
        value = tl.where(channel == index, values[index], value)
    return value


_UNSPECIALIZED = """out_start out_rows out_pitch out_channel_stride out_pixel_stride out_channels
    x_start sample_stride frame_stride channel_stride row_stride column_stride frames channels
    slot_count pass_count pass_index field_rows field_pitch rounds_to_uint8
    buffer_stride plane_size"""


@triton.jit(do_not_specialize=_UNSPECIALIZED.split())
def render_kernel(
    out: tl.tensor,
    out_start: tl.int64,
    out_rows: tl.tensor,
    out_pitch: tl.tensor,
    out_channel_stride: tl.int64,
    out_pixel_stride: tl.int64,
    out_channels: tl.tensor,
    x: tl.tensor,
    layout_table: tl.tensor,
    x_start: tl.int64,
    sample_stride: tl.int64,
    frame_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    frames: tl.tensor,
    channels: tl.tensor,
    instructions: tl.tensor,
    slot_count: tl.tensor,
    passes: tl.tensor,
    pass_count: tl.tensor,
    pass_index: tl.tensor,
    fields: tl.tensor,
    field_rows: tl.tensor,
    field_pitch: tl.tensor,
    statistics: tl.tensor,
    chain_scratch: tl.tensor,
    buffer_stride: tl.int64,
    plane_size: tl.int64,
    rounds_to_uint8: tl.tensor,
    scales: tl.tuple,
    shifts: tl.tuple,
    MAX_VALUE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(out_rows * out_pitch, BLOCK_PIXELS)
    image = (tl.program_id(0) // tiles).to(tl.int64)
    first_pixel = tl.program_id(0) % tiles * BLOCK_PIXELS
    sample, first_channel = image // frames, 3 * tl.program_id(1)
    pass_params = passes + (sample * pass_count + pass_index) * r.PASS_PARAMS_SIZE
    height, width = load_int(pass_params + r.PASS_HEIGHT), load_int(pass_params + r.PASS_WIDTH)
    if first_pixel < height * width:
        pixel = first_pixel + tl.arange(0, BLOCK_PIXELS)
        row, column, is_valid = pixel // width, pixel % width, pixel < height * width
        strides = sample_stride, frame_stride, channel_stride, row_stride, column_stride
        source = get_frame(x + x_start, layout_table, strides, sample, image % frames)
        channel_indices = (
            first_channel,
            tl.minimum(first_channel + 1, channels - 1),
            tl.minimum(first_channel + 2, channels - 1),
        )
        channel_offsets = (
            channel_indices[0] * source[1],
            channel_indices[1] * source[1],
            channel_indices[2] * source[1],
        )
        instructions += sample * slot_count * r.INSTRUCTION_SIZE
        field = fields + 2 * sample * field_rows * field_pitch, field_rows, field_pitch
        source_x, source_y, coverage, red, green, blue = apply_inverse_warps(
            column + 0.5,
            row + 0.5,
            instructions,
            pass_params,
            field,
            load_int(pass_params + r.WARP_FILTER) == r.LINEAR,
            channel_indices,
        )
        is_read = is_valid & (coverage > 0)
        is_cubic_warp = load_int(pass_params + r.WARP_FILTER) == r.CUBIC
        if is_cubic_warp:
            rgb = interpolate_cubic(
                source, channel_offsets, pass_params, source_x, source_y, is_read
            )
        else:
            rgb = resample(source, channel_offsets, pass_params, source_x, source_y, is_read)
        if MAX_VALUE > 1 and is_cubic_warp | (load_int(pass_params + r.PASS_FILTER) == r.CUBIC):
            rgb = clamp_rgb(rgb, MAX_VALUE)
        rgb = rgb[0] * coverage + red, rgb[1] * coverage + green, rgb[2] * coverage + blue

        statistics += (image * (pass_count - 1) + pass_index) * r.STATISTICS_SIZE
        slot = load_int(pass_params + r.FIRST_SLOT)
        first_instruction = instructions + slot * r.INSTRUCTION_SIZE
        if load_int(first_instruction + r.OP) == r.SHARPNESS:
            rgb = clamp_rgb(
                sharpen(rgb, source, channel_offsets, first_instruction, row, column), MAX_VALUE
            )
        if load_int(first_instruction + r.OP) == r.BLUR:
            rgb = blur(rgb, source, channel_offsets, first_instruction, row, column, is_valid)
        while slot < load_int(pass_params + r.END_SLOT):
            instruction = instructions + slot * r.INSTRUCTION_SIZE
            rgb = apply_color_op(rgb, instruction, statistics - r.STATISTICS_SIZE, MAX_VALUE)
            if load_int(instruction + r.OP) == r.NOISE:
                op_values = instruction + r.CONFIG_SIZE
                rgb = add_noise(rgb, op_values, image % frames, first_channel, pixel, MAX_VALUE)
            if chain_scratch is not None and load_int(instruction + r.OP) >= r.SAVE_IMAGE:
                saved = chain_scratch + 2 * buffer_stride + image * channels * plane_size + pixel
                mixed: tl.tuple = ()
                for index in tl.static_range(3):
                    plane, is_mixed = saved + index * plane_size, is_valid & (index < channels)
                    mixed += (
                        mix_chains(rgb[index], instruction, plane, plane + buffer_stride, is_mixed),
                    )
                # With one channel, the other two values are copies of it.
                rgb = (
                    mixed[0],
                    tl.where(channels > 1, mixed[1], mixed[0]),
                    tl.where(channels > 1, mixed[2], mixed[0]),
                )
                tl.debug_barrier()  # the next instruction may load what this one stored
            slot += 1
        if pass_index + 1 < pass_count:
            accumulate_statistics(
                statistics, rgb, is_valid, instructions + slot * r.INSTRUCTION_SIZE, MAX_VALUE
            )

        target = out + out_start + image * out_channels * out_rows * out_pitch
        pixels = target + (row * out_pitch + column) * out_pixel_stride
        for channel in tl.static_range(3):
            values, out_channel = rgb[channel], first_channel + channel
            rounded = clamp_nan_to_low(values, 0.0, MAX_VALUE) + 2.0**23 - 2.0**23
            values = tl.where(rounds_to_uint8 != 0, rounded, values)
            if scales is not None:
                scale = select_channel(scales, out_channel)
                values = values * scale + select_channel(shifts, out_channel)
            is_stored = is_valid & (out_channel < out_channels)
            store_rounded(pixels + out_channel * out_channel_stride, values, is_stored)


def render(
    out: Tensor,
    x: Tensor,
    layout_table: Tensor | None,
    channels: int,
    instructions: Tensor,
    passes: Tensor,
    fields: Tensor,
    scratch: Tensor,
    statistics: Tensor,
    rounds_to_uint8: bool,
    scales: Sequence[float],
    shifts: Sequence[float],
) -> None:
    sample_count, frames, pass_count = *out.shape[:2], passes.shape[1]
    buffer_stride, image_stride, *strides = scratch.stride()
    source = x, layout_table, 0, *x.stride()
    # The first two buffers alternate between passes. Any others are AugMix's.
    chains = scratch if scratch.shape[0] > 2 else None, buffer_stride, strides[0]
    for index in range(pass_count if out.numel() else 0):
        is_last = index == pass_count - 1
        target, start = (out, 0) if is_last else (scratch, index % 2 * buffer_stride)
        out_channels, rows, pitch = target.shape[2:]
        is_channels_last = out_channels > 1 and rows * pitch > 1 and target.stride(2) == 1
        affine = (tuple(scales), tuple(shifts)) if is_last and scales else (None, None)
        out_strides = (1, out_channels) if is_channels_last else (rows * pitch, 1)
        tile_count = sample_count * frames * ceil_div(rows * pitch, BLOCK_PIXELS.value)
        launch_kernel(
            render_kernel,
            (tile_count, ceil_div(channels, 3)),
            *(target, start, rows, pitch, *out_strides, out_channels, *source, frames, channels),
            *(instructions, instructions.shape[1], passes, pass_count, index),
            *(fields, *fields.shape[2:], statistics, *chains),
            *(int(is_last and rounds_to_uint8), *affine, float(get_max_value(x.dtype))),
        )
        source = scratch, None, start, frames * image_stride, image_stride, *strides
