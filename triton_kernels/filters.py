"""The instructions that read neighboring pixels, generate noise, or use AugMix's buffers.

A `source` is (address, channel stride, row stride, column stride). Instructions that read it are
the first of a pass with no other geometry, so the source is their input.
"""

import triton
import triton.language as tl

from . import records as r
from .colors import clamp_rgb
from .normals import generate_normal
from .warp import clamp_nan_to_low, load_int


@triton.jit
def accumulate_pixel(
    rgb: tl.tuple,
    address: tl.tensor,
    channel_offsets: tl.tuple,
    weight: tl.tensor,
    is_active: tl.tensor,
) -> tl.tuple:
    return (
        rgb[0] + weight * tl.load(address + channel_offsets[0], is_active, 0).to(tl.float32),
        rgb[1] + weight * tl.load(address + channel_offsets[1], is_active, 0).to(tl.float32),
        rgb[2] + weight * tl.load(address + channel_offsets[2], is_active, 0).to(tl.float32),
    )


@triton.jit
def sharpen(
    rgb: tl.tuple,
    source: tl.tuple,
    channel_offsets: tl.tuple,
    instruction: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
) -> tl.tuple:
    start, _, row_stride, column_stride = source
    is_inner = (row > 0) & (row < load_int(instruction + r.HEIGHT) - 1)
    is_inner &= (column > 0) & (column < load_int(instruction + r.WIDTH) - 1)
    weight = tl.where(is_inner, (1 - tl.load(instruction + r.CONFIG_SIZE)) / 13, 0.0)
    center_weight = 1 - 9 * weight
    rgb, index = (rgb[0] * center_weight, rgb[1] * center_weight, rgb[2] * center_weight), 0
    while index < 9:
        offset = (row + index // 3 - 1) * row_stride + (column + index % 3 - 1) * column_stride
        rgb = accumulate_pixel(rgb, start + offset, channel_offsets, weight, is_inner)
        index += 1
    return rgb


@triton.jit
def blur(
    rgb: tl.tuple,
    source: tl.tuple,
    channel_offsets: tl.tuple,
    instruction: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    is_valid: tl.tensor,
) -> tl.tuple:
    """`rgb` is the center tap."""
    start, _, row_stride, column_stride = source
    axis = load_int(instruction + r.CONFIG_SIZE + 2)
    sigma = tl.load(instruction - axis * r.INSTRUCTION_SIZE + r.CONFIG_SIZE)
    radius = tl.minimum(tl.load(instruction + r.CONFIG_SIZE + 1), tl.ceil(sigma * r.BLUR_SIGMAS))
    last_index = load_int(instruction + r.HEIGHT + axis) - 1
    center, stride = (
        tl.where(axis == 0, row, column),
        tl.where(axis == 0, row_stride, column_stride),
    )
    line = start + tl.where(axis == 0, column * column_stride, row * row_stride)
    total, tap = tl.full((), 1, tl.float32), 1
    while tap <= radius:
        weight = tl.exp(-0.5 * (tap / sigma) * (tap / sigma))
        before, after = tl.abs(center - tap), last_index - tl.abs(last_index - center - tap)
        rgb = accumulate_pixel(rgb, line + before * stride, channel_offsets, weight, is_valid)
        rgb = accumulate_pixel(rgb, line + after * stride, channel_offsets, weight, is_valid)
        total += 2 * weight
        tap += 1
    return rgb[0] / total, rgb[1] / total, rgb[2] / total


@triton.jit
def evaluate_cubic_warp_filter(distance: tl.tensor) -> tl.tensor:
    d = tl.abs(distance)
    return tl.where(d < 1, (d - 2) * d * d + 1, ((5 - d) * d - 8) * d + 4)


@triton.jit
def interpolate_cubic(
    source: tl.tuple,
    channel_offsets: tl.tuple,
    pass_params: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    is_active: tl.tensor,
) -> tl.tuple:
    start, _, row_stride, column_stride = source
    last_row = tl.load(pass_params + r.RESAMPLED_HEIGHT) - 1
    last_column = tl.load(pass_params + r.RESAMPLED_WIDTH) - 1
    x, y = x - 0.5, y - 0.5
    rgb, tap = (tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)), 0
    while tap < 16:
        row, column = tl.floor(y) + (tap // 4 - 1), tl.floor(x) + (tap % 4 - 1)
        weight = evaluate_cubic_warp_filter(y - row) * evaluate_cubic_warp_filter(x - column)
        offset = clamp_nan_to_low(row, 0.0, last_row).to(tl.int32) * row_stride
        offset += clamp_nan_to_low(column, 0.0, last_column).to(tl.int32) * column_stride
        rgb = accumulate_pixel(rgb, start + offset, channel_offsets, weight, is_active)
        tap += 1
    return rgb


@triton.jit
def add_noise(
    rgb: tl.tuple,
    values: tl.tensor,
    frame: tl.tensor,
    first_channel: tl.tensor,
    pixel: tl.tensor,
    MAX_VALUE: tl.constexpr,
) -> tl.tuple:
    seed = tl.load(values + 5).to(tl.int64) + (tl.load(values + 6).to(tl.int64) << r.SEED_BITS)
    key, index = (seed, tl.load(values + 7).to(tl.int64)), 0
    # Each iteration rotates the channels, so that the generator is inlined once.
    while index < 3:
        channel = tl.where(tl.load(values + 4) != 0, 0, first_channel + index)
        position = ((frame * r.NOISE_PLANES + channel) << 2 * r.SIDE_BITS) + pixel
        noise = generate_normal(key, seed * 0, position) * tl.load(values + 1) + tl.load(values)
        truncated = clamp_nan_to_low(noise, -MAX_VALUE, MAX_VALUE).to(tl.int32).to(tl.float32)
        rgb = rgb[1], rgb[2], rgb[0] + tl.where(tl.load(values + 3) != 0, truncated, noise)
        index += 1
    if tl.load(values + 2) != 0:
        rgb = clamp_rgb(rgb, MAX_VALUE)
    return rgb


@triton.jit
def mix_chains(
    values: tl.tensor,
    instruction: tl.tensor,
    saved: tl.tensor,
    mean: tl.tensor,
    is_valid: tl.tensor,
) -> tl.tensor:
    """Applies one of AugMix's instructions to a channel. `saved` and `mean` are its addresses."""
    op, weight = load_int(instruction + r.OP), tl.load(instruction + r.CONFIG_SIZE)
    if op == r.SAVE_IMAGE:
        tl.store(saved, values, is_valid)
    else:
        if weight != 1:  # before the first chain, `mean` is uninitialized
            values = tl.load(mean, is_valid, 0.0) * (1 - weight) + values * weight
        if op == r.END_CHAIN:
            tl.store(mean, values, is_valid)
            values = tl.load(saved, is_valid, 0.0)
    return values
