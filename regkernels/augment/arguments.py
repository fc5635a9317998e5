"""Parses the arguments that several stages share. `Stage` has converted sequences to tuples."""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

from .._utils.checks import (
    check_choice,
    check_finite,
    check_integer,
    check_interval,
    check_nonnegative,
    check_number,
    check_per_axis,
    check_per_channel,
)
from ..reference.transform_params import FILL_COUNT, SIDE_BITS, Floats, Size
from .stage import Fills, PixelFormat, Range, Stage

MAX_SIDE = 1 << SIDE_BITS

Interpolation = str | int | enum.Enum
Fill = float | Sequence[float] | Mapping[object, object] | None

_PILLOW_MODES = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
IMAGE_TYPE_NAMES = ("Image", "Video", "Tensor")


def parse_size(name: str, value: object) -> Size:
    if isinstance(value, tuple) and len(value) == 1:
        value = value[0]
    sides = check_per_axis(name, value, 2)
    return Size(*(check_integer(name, side, 1, MAX_SIDE) for side in sides))


def parse_symmetric_range(name: str, value: object) -> Range:
    """Accepts a pair (min, max), or a number `x` for (-x, x)."""
    if isinstance(value, tuple):
        return check_interval(name, value, check_finite)
    return -check_nonnegative(name, value), check_nonnegative(name, value)


def parse_interpolation(stage: Stage, value: object, *extra_modes: str) -> str:
    mode = value.value if isinstance(value, enum.Enum) else value
    mode = _PILLOW_MODES.get(mode, mode) if isinstance(mode, int) else mode
    allowed = ("nearest", "nearest-exact", "bilinear", *extra_modes)
    check_choice(f"{stage.name}'s interpolation", mode, allowed)
    return str(mode)


def index_by_type_name(values: Mapping[object, Any]) -> dict[object, Any]:
    """Replaces the `tv_tensors` classes among the keys by their names."""
    return {getattr(key, "__name__", key): value for key, value in values.items()}


def _parse_fill_number(value: object) -> float:
    """NaN becomes the `math.nan` object, so that tuples with it compare and hash equal."""
    return math.nan if math.isnan(check_number("fill", value)) else check_finite("fill", value)


def _parse_fill_values(value: object) -> Floats:
    values = check_per_channel("fill", 0.0 if value is None else value)
    return tuple(map(_parse_fill_number, values))


def parse_fill(value: object) -> Floats | Fills:
    if isinstance(value, Fills):
        return value
    if not isinstance(value, Mapping):
        return _parse_fill_values(value)
    fills = index_by_type_name(value)
    image_fills = {_parse_fill_values(fills[name]) for name in IMAGE_TYPE_NAMES if name in fills}
    if len(image_fills) > 1:
        raise ValueError(f"fill must be the same for images, videos and tensors, got {value}")
    mask_fill = _parse_fill_number(fills["Mask"] or 0) if "Mask" in fills else None
    other_fill = _parse_fill_values(fills.get("others"))
    return Fills(image_fills.pop() if image_fills else other_fill, mask_fill, other_fill)


def convert_image_fill(fill: object, pixel_format: PixelFormat) -> Floats:
    """Converts a result of `parse_fill` to FILL_COUNT values in the input's units."""
    image_fill = fill.image if isinstance(fill, Fills) else fill
    values = cast(Floats, check_per_channel("fill", image_fill, pixel_format.channel_count))
    dtype, max_value = pixel_format.dtype, pixel_format.max_value
    if not dtype.is_floating_point and not all(0 <= value <= max_value for value in values):
        dtype_name = str(dtype).removeprefix("torch.")
        raise ValueError(f"fill must be from 0 to {max_value} for {dtype_name}, got {image_fill}")
    fills = tuple(math.nan if math.isnan(x) else x for x in pixel_format.to_input_units(values))
    if len(set(fills[FILL_COUNT - 1 :])) > 1:
        raise ValueError(
            f"with more than {FILL_COUNT} channels, fill must be one number and its stage must"
            f" precede Normalize, got {image_fill}"
        )
    return (fills + fills[-1:] * FILL_COUNT)[:FILL_COUNT]
