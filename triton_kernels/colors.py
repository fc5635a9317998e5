"""The color instructions on a tile of (red, green, blue), and the statistics that they require.

Statistics are accumulated with integer atomics, so the result is deterministic.
"""

import triton
import triton.language as tl

from . import records as r
from .warp import clamp_nan_to_low, load_int

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def clamp_pixels(values: tl.tensor, MAX_VALUE: tl.constexpr) -> tl.tensor:
    """Clamps to [0, MAX_VALUE]. Like `torch.clamp`, this propagates NaN."""
    return tl.where(values < 0, 0.0, tl.where(values > MAX_VALUE, MAX_VALUE, values))


@triton.jit
def clamp_rgb(rgb: tl.tuple, MAX_VALUE: tl.constexpr) -> tl.tuple:
    return (
        clamp_pixels(rgb[0], MAX_VALUE),
        clamp_pixels(rgb[1], MAX_VALUE),
        clamp_pixels(rgb[2], MAX_VALUE),
    )


@triton.jit
def select_source_channel(rgb: tl.tuple, channel: tl.tensor) -> tl.tensor:
    return tl.where(channel == 0, rgb[0], tl.where(channel == 1, rgb[1], rgb[2]))


@triton.jit
def get_fixed_point_scale(MAX_VALUE: tl.constexpr) -> tl.tensor:
    """The scaled sum of 2^28 pixels fits in int64."""
    return tl.full((), 2.0**20 if MAX_VALUE <= 255 else 2.0**12, tl.float32)


@triton.jit
def compute_luma(rgb: tl.tuple) -> tl.tensor:
    return 0.2989 * rgb[0] + 0.587 * rgb[1] + 0.114 * rgb[2]


@triton.jit
def to_bins(values: tl.tensor, op_values: tl.tensor) -> tl.tensor:
    return clamp_nan_to_low(
        values * tl.load(op_values) + tl.load(op_values + 1), 0.0, tl.load(op_values + 3)
    ).to(tl.int32)


@triton.jit
def to_ordered_bits(bits: tl.tensor) -> tl.tensor:
    """Maps a float's bits to an int32 with the same ordering. The map is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def accumulate_max(target: tl.tensor, values: tl.tensor, is_valid: tl.tensor) -> None:
    # NaN counts as both extremes, so that autocontrast gives NaN for the whole channel.
    values = tl.where(values != values, _INFINITY, values)
    block_max = tl.max(tl.where(is_valid, values, -_INFINITY)).to(tl.int32, bitcast=True)
    tl.atomic_max(target, to_ordered_bits(block_max).to(tl.int64) + 2**32, sem="relaxed")


@triton.jit
def load_max(address: tl.tensor) -> tl.tensor:
    return to_ordered_bits(tl.load(address).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def accumulate_statistics(
    statistics: tl.tensor,
    rgb: tl.tuple,
    is_valid: tl.tensor,
    instruction: tl.tensor,
    MAX_VALUE: tl.constexpr,
) -> None:
    """Accumulates the statistics for `instruction`, which starts the next pass."""
    op = load_int(instruction + r.OP)
    if op == r.CONTRAST:
        luma = tl.where(tl.load(instruction + r.CONFIG_SIZE + 1) != 0, rgb[0], compute_luma(rgb))
        total = tl.sum(tl.where(is_valid, luma, 0.0)) * get_fixed_point_scale(MAX_VALUE)
        if tl.abs(total) < _INFINITY:
            tl.atomic_add(statistics, total.to(tl.int64), sem="relaxed")
        else:  # fixed point has no such value: bit 0 records +inf, bit 1 -inf, and both NaN
            flags = tl.where(total > 0, 1, tl.where(total < 0, 2, 3))
            tl.atomic_or(statistics + 1, flags.to(tl.int64), sem="relaxed")
    for channel in tl.static_range(3):
        channel_statistics = statistics + 256 * channel
        if op == r.AUTOCONTRAST:
            accumulate_max(channel_statistics, -rgb[channel], is_valid)
            accumulate_max(channel_statistics + 1, rgb[channel], is_valid)
        if op == r.EQUALIZE:
            bin_index = tl.arange(0, 256)
            counts = tl.histogram(
                tl.where(is_valid, to_bins(rgb[channel], instruction + r.CONFIG_SIZE), 0), 256
            )
            counts -= tl.where(bin_index == 0, tl.sum((~is_valid).to(tl.int32)), 0)
            tl.atomic_add(
                channel_statistics + bin_index, counts.to(tl.int64), counts > 0, sem="relaxed"
            )


@triton.jit
def equalize(bins: tl.tensor, histogram: tl.tensor) -> tl.tensor:
    counts = tl.load(histogram + tl.arange(0, 256)).to(tl.int32)
    cumulative = tl.cumsum(counts) - counts
    pixels_per_bin = tl.max(tl.where(counts > 0, cumulative, 0)) // 255
    table = tl.minimum((cumulative + pixels_per_bin // 2) // tl.maximum(pixels_per_bin, 1), 255)
    return tl.where(pixels_per_bin > 0, tl.gather(table, bins, 0), bins)


@triton.jit
def compute_shifted_hue(rgb: tl.tuple, hue_shift: tl.tensor) -> tl.tuple:
    """Returns the maximum channel, the chroma, and the shifted hue in units of 60 degrees."""
    red, green, blue = rgb
    # The product is NaN if any channel is, and otherwise 0.
    max_channel = tl.maximum(red, tl.maximum(green, blue)) + (red + green + blue) * 0
    value_range = max_channel - tl.minimum(red, tl.minimum(green, blue))
    difference = tl.where(
        max_channel == red, green - blue, tl.where(max_channel == green, blue - red, red - green)
    )
    sector = tl.where(max_channel == red, 0.0, tl.where(max_channel == green, 2.0, 4.0))
    return (
        max_channel,
        value_range,
        sector + difference / tl.where(value_range > 0, value_range, 1.0) + 6 * hue_shift,
    )


@triton.jit
def convert_hue_to_channel(
    max_channel: tl.tensor, value_range: tl.tensor, hue: tl.tensor
) -> tl.tensor:
    position = hue - 6 * tl.floor(hue * (1 / 6))
    return max_channel - value_range * clamp_nan_to_low(
        tl.minimum(position, 4 - position), 0.0, 1.0
    )


@triton.jit
def adjust_channel(
    values: tl.tensor,
    base: tl.tensor,
    instruction: tl.tensor,
    statistics: tl.tensor,
    MAX_VALUE: tl.constexpr,
) -> tl.tensor:
    """`base` is the value that brightness, contrast and saturation blend with."""
    op, op_values = load_int(instruction + r.OP), instruction + r.CONFIG_SIZE
    amount = tl.load(op_values)
    if op == r.SOLARIZE:
        values = tl.where(values >= amount, MAX_VALUE - values, values)
    elif op == r.SOLARIZE_ADD:
        values = tl.where(
            values < amount, tl.minimum(values + tl.load(op_values + 1), MAX_VALUE), values
        )
    elif op == r.POSTERIZE:
        values = tl.where(
            values != values, values, to_bins(values, op_values) * tl.load(op_values + 2)
        )
    elif op == r.EQUALIZE:
        bins = equalize(to_bins(values, op_values), statistics)
        values = tl.where(values != values, values, bins * tl.load(op_values + 2))
    elif op == r.AUTOCONTRAST:
        low = -load_max(statistics)
        value_range = load_max(statistics + 1) - low
        values = tl.where(
            value_range > amount,
            clamp_pixels((values - low) * (MAX_VALUE / value_range), MAX_VALUE),
            values,
        )
    else:
        values = clamp_pixels(values * amount + base * (1 - amount), MAX_VALUE)
    return values


@triton.jit
def apply_color_op(
    rgb: tl.tuple, instruction: tl.tensor, statistics: tl.tensor, MAX_VALUE: tl.constexpr
) -> tl.tuple:
    """Applies a color instruction, unless filters.py implements it."""
    op = load_int(instruction + r.OP)
    if op == r.HUE:
        max_channel, value_range, hue = compute_shifted_hue(
            rgb, tl.load(instruction + r.CONFIG_SIZE)
        )
        red = convert_hue_to_channel(max_channel, value_range, hue + 5)
        green = convert_hue_to_channel(max_channel, value_range, hue + 3)
        rgb = red, green, convert_hue_to_channel(max_channel, value_range, hue + 1)
    elif op == r.GRAYSCALE:
        luma = compute_luma(rgb)
        rgb = luma, luma, luma
    elif op == r.PERMUTE_CHANNELS:
        sources = instruction + r.CONFIG_SIZE
        rgb = (
            select_source_channel(rgb, tl.load(sources)),
            select_source_channel(rgb, tl.load(sources + 1)),
            select_source_channel(rgb, tl.load(sources + 2)),
        )
    elif (op >= r.BRIGHTNESS) & (op <= r.SOLARIZE_ADD) & (op != r.SHARPNESS):
        base = tl.where(op == r.SATURATION, compute_luma(rgb), 0.0)
        if op == r.CONTRAST:
            area = tl.load(instruction + r.HEIGHT) * tl.load(instruction + r.WIDTH)
            base += tl.load(statistics).to(tl.float32) / (area * get_fixed_point_scale(MAX_VALUE))
            flags = tl.load(statistics + 1)
            base += tl.where(flags & 1 != 0, _INFINITY, 0.0) - tl.where(flags > 1, _INFINITY, 0.0)
        rgb = (
            adjust_channel(rgb[0], base, instruction, statistics, MAX_VALUE),
            adjust_channel(rgb[1], base, instruction, statistics + 256, MAX_VALUE),
            adjust_channel(rgb[2], base, instruction, statistics + 512, MAX_VALUE),
        )
    return rgb
