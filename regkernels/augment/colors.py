"""Color stages. They require one or three channels, and must precede `Normalize`."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from .._utils.checks import (
    check_choice,
    check_finite,
    check_fraction,
    check_integer,
    check_interval,
    check_nonnegative,
)
from ..reference.transform_params import Op, Option, Size, get_max_value
from .stage import PixelFormat, PixelStage, Range, Step, StepKind, make_option, make_step

_INVERT_THRESHOLD = -1e30
_STEP_KINDS = {
    Op.CONTRAST: StepKind.REDUCTION,
    Op.AUTOCONTRAST: StepKind.REDUCTION,
    Op.EQUALIZE: StepKind.REDUCTION,
    Op.SHARPNESS: StepKind.EXCLUSIVE,
}


def make_color_option(
    op: Op, size: Size, pixel_format: PixelFormat, amount: float | Range = 0.0
) -> Option:
    """`amount` is a factor, a hue shift, a bit count, or a threshold as a fraction of the maximum.

    Values are not rounded between stages, so for integers the thresholds are offset by 0.5, which
    is equivalent to rounding first.
    """
    max_value, is_uint8 = pixel_format.max_value, pixel_format.dtype == torch.uint8
    is_integer = not pixel_format.dtype.is_floating_point
    if op in (Op.SATURATION, Op.HUE, Op.GRAYSCALE) and pixel_format.channel_count == 1:
        return make_option(Op.IDENTITY, size)
    if op == Op.CONTRAST:
        return make_option(op, size, amount, float(pixel_format.channel_count == 1))
    if op == Op.AUTOCONTRAST:
        return make_option(op, size, 0.5 if is_integer else 1e-5 * max_value)
    if op == Op.EQUALIZE:
        return make_option(
            op, size, *((1, 0.5) if is_uint8 else (255.999 / max_value, 0)), max_value / 255, 255
        )
    if op == Op.POSTERIZE and not isinstance(amount, tuple):
        bin_width = (max_value + is_integer) / 2**amount
        return make_option(
            op, size, 1 / bin_width, is_integer * 0.5 / bin_width, bin_width, 2**amount - 1
        )
    if op == Op.SOLARIZE and not isinstance(amount, tuple):
        return make_option(
            op,
            size,
            math.ceil(amount * max_value - 1e-4) - 0.5 if is_integer else amount * max_value,
        )
    return make_option(op, size, amount)


def make_invert_option(size: Size) -> Option:
    return make_option(Op.SOLARIZE, size, _INVERT_THRESHOLD)


class ColorStage(PixelStage):
    is_scale_invariant: ClassVar[bool] = False  # whether floats of any range are valid
    requires_gray_or_rgb: ClassVar[bool] = True

    def get_output_format(self, pixel_format: PixelFormat) -> PixelFormat:
        if self.requires_gray_or_rgb and pixel_format.channel_count not in (1, 3):
            raise ValueError(
                f"{self.name} requires 1 or 3 channels, got {pixel_format.channel_count}"
            )
        is_unscaled = (
            pixel_format.dtype.is_floating_point
            and pixel_format.divisors[0] != pixel_format.max_value
        )
        if is_unscaled and not self.is_scale_invariant:
            raise ValueError(
                f"{self.name} requires floats in [0, 1], got unscaled integer values:"
                " pass scale=True to ToDtype"
            )
        return pixel_format


def _parse_jitter_range(
    name: str, value: object, neutral_value: float, min_value: float, max_value: float
) -> Range | None:
    if value is None:
        return None
    if not isinstance(value, tuple):
        radius = check_nonnegative(name, value)
        value = max(neutral_value - radius, min_value), neutral_value + radius
    low, high = check_interval(name, value, check_finite)
    if low < min_value or high > max_value:
        raise ValueError(f"{name} must be between {min_value} and {max_value}, got {value}")
    return None if low == high == neutral_value else (low, high)


@dataclass(frozen=True)
class ColorJitter(ColorStage):
    """Applies uniformly sampled brightness, contrast and saturation factors and a hue shift, in
    a random order. Each argument is a range, or the maximum distance from 1 (from 0 for `hue`)."""

    brightness: float | Sequence[float] | None = None
    contrast: float | Sequence[float] | None = None
    saturation: float | Sequence[float] | None = None
    hue: float | Sequence[float] | None = None

    def _validate_fields(self) -> None:
        self._set_fields(**{op.name.lower(): amount for op, amount in self._get_ranges().items()})

    def _get_ranges(self) -> dict[Op, Range | None]:
        return {
            Op.BRIGHTNESS: _parse_jitter_range("brightness", self.brightness, 1, 0, math.inf),
            Op.CONTRAST: _parse_jitter_range("contrast", self.contrast, 1, 0, math.inf),
            Op.SATURATION: _parse_jitter_range("saturation", self.saturation, 1, 0, math.inf),
            Op.HUE: _parse_jitter_range("hue", self.hue, 0, -0.5, 0.5),
        }

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        """Builds one option per permutation in every slot. Contrast starts a pass, so it always
        occupies the middle slot, and identity options pad the other adjustments around it."""
        options = {
            op: make_color_option(op, size, pixel_format, bounds)
            for op, bounds in self._get_ranges().items()
            if bounds
        }
        other_count, rows = len(options) - 1, []
        for order in itertools.permutations(options):
            row = [options[op] for op in order]
            if Op.CONTRAST in order:
                contrast_index = order.index(Op.CONTRAST)
                identity = [make_option(Op.IDENTITY, size)]
                row = identity * (other_count - contrast_index) + row + identity * contrast_index
            rows.append(row)
        return tuple(
            make_step(
                _STEP_KINDS.get(column[0].config.op, StepKind.POINTWISE),
                *column,
                choice_distance=index,
            )
            for index, column in enumerate(zip(*rows, strict=True))
        )


def _make_permutation_step(size: Size, pixel_format: PixelFormat, probability: float) -> Step:
    if pixel_format.channel_count == 1:
        return make_step(StepKind.POINTWISE, make_option(Op.IDENTITY, size))
    orders = itertools.permutations(range(3))
    options = [
        make_option(Op.PERMUTE_CHANNELS, size, *order, probability=probability) for order in orders
    ]
    return make_step(StepKind.POINTWISE, *options)


@dataclass(frozen=True)
class RandomChannelPermutation(ColorStage):
    """Applies a uniformly sampled permutation to the channels."""

    is_scale_invariant = True

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        return (_make_permutation_step(size, pixel_format, 1.0),)


@dataclass(frozen=True)
class RandomPhotometricDistort(ColorStage):
    """Adjusts brightness, contrast, saturation and hue, and permutes the channels, each with
    probability `p` (Liu et al. 2016). In half of the samples, contrast follows hue."""

    brightness: Range = (0.875, 1.125)
    contrast: Range = (0.5, 1.5)
    saturation: Range = (0.5, 1.5)
    hue: Range = (-0.05, 0.05)
    p: float = 0.5

    def _validate_fields(self) -> None:
        for name in ("brightness", "contrast", "saturation"):
            self._set_fields(**{name: check_interval(name, getattr(self, name), check_nonnegative)})
        hue = _parse_jitter_range(
            "hue", check_interval("hue", self.hue, check_finite), 0, -0.5, 0.5
        )
        self._set_fields(hue=hue or (0.0, 0.0), p=check_fraction("p", self.p))

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        def make_adjustment(op: Op, bounds: Range) -> Option:
            return make_color_option(op, size, pixel_format, bounds)._replace(probability=self.p)

        contrast, identity = (
            make_adjustment(Op.CONTRAST, self.contrast),
            make_option(Op.IDENTITY, size),
        )
        return (
            make_step(StepKind.POINTWISE, make_adjustment(Op.BRIGHTNESS, self.brightness)),
            make_step(StepKind.REDUCTION, contrast, identity),
            make_step(StepKind.POINTWISE, make_adjustment(Op.SATURATION, self.saturation)),
            make_step(StepKind.POINTWISE, make_adjustment(Op.HUE, self.hue)),
            make_step(StepKind.REDUCTION, identity, contrast, choice_distance=3),
            _make_permutation_step(size, pixel_format, self.p),
        )


@dataclass(frozen=True)
class Grayscale(ColorStage):
    """Outputs 0.2989 red + 0.587 green + 0.114 blue, in one or three channels."""

    is_scale_invariant = True
    num_output_channels: int = 1

    def _validate_fields(self) -> None:
        check_choice("num_output_channels", self.num_output_channels, (1, 3))

    def get_output_format(self, pixel_format: PixelFormat) -> PixelFormat:
        pixel_format, count = super().get_output_format(pixel_format), self.num_output_channels
        return pixel_format._replace(
            divisors=pixel_format.divisors[:1] * count, shifts=pixel_format.shifts[:1] * count
        )

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        return (make_step(StepKind.POINTWISE, make_color_option(Op.GRAYSCALE, size, pixel_format)),)


class _RandomColorStage(ColorStage):
    op: ClassVar[Op]
    p: float

    def _validate_fields(self) -> None:
        self._set_fields(p=check_fraction("p", self.p))

    def _make_option(self, size: Size, pixel_format: PixelFormat) -> Option:
        return make_color_option(self.op, size, pixel_format)

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        option = self._make_option(size, pixel_format)._replace(probability=self.p)
        return (make_step(_STEP_KINDS.get(self.op, StepKind.POINTWISE), option),)


@dataclass(frozen=True)
class RandomGrayscale(_RandomColorStage):
    """With probability `p`, sets every channel to the grayscale value."""

    op = Op.GRAYSCALE
    is_scale_invariant = True
    p: float = 0.1


@dataclass(frozen=True)
class RandomAutocontrast(_RandomColorStage):
    """With probability `p`, rescales each channel to the full value range."""

    op = Op.AUTOCONTRAST
    p: float = 0.5


@dataclass(frozen=True)
class RandomEqualize(_RandomColorStage):
    """With probability `p`, equalizes each channel's 256-bin histogram."""

    op = Op.EQUALIZE
    p: float = 0.5


@dataclass(frozen=True)
class RandomInvert(_RandomColorStage):
    """With probability `p`, inverts the pixel values."""

    op = Op.SOLARIZE
    p: float = 0.5

    def _make_option(self, size: Size, pixel_format: PixelFormat) -> Option:
        return make_invert_option(size)


@dataclass(frozen=True)
class RandomSolarize(_RandomColorStage):
    """With probability `p`, inverts the values that are at least `threshold`."""

    op = Op.SOLARIZE
    threshold: float
    p: float = 0.5

    def _validate_fields(self) -> None:
        super()._validate_fields()
        self._set_fields(threshold=check_finite("threshold", self.threshold))

    def _make_option(self, size: Size, pixel_format: PixelFormat) -> Option:
        if self.threshold > (max_value := get_max_value(pixel_format.dtype)):
            raise ValueError(
                f"threshold must be at most {max_value} for {pixel_format.dtype} images, got"
                f" {self.threshold}"
            )
        return make_color_option(self.op, size, pixel_format, self.threshold / max_value)


@dataclass(frozen=True)
class RandomPosterize(_RandomColorStage):
    """With probability `p`, keeps the `bits` most significant bits of each value."""

    op = Op.POSTERIZE
    bits: int
    p: float = 0.5

    def _validate_fields(self) -> None:
        super()._validate_fields()
        self._set_fields(bits=check_integer("bits", self.bits, 0, 8))

    def _make_option(self, size: Size, pixel_format: PixelFormat) -> Option:
        return make_color_option(self.op, size, pixel_format, self.bits)


@dataclass(frozen=True)
class RandomAdjustSharpness(_RandomColorStage):
    """With probability `p`, blends with a 3x3 blur. A `sharpness_factor` of 0 gives the blurred
    image, 1 the original, and larger values sharpen it."""

    op = Op.SHARPNESS
    sharpness_factor: float
    p: float = 0.5

    def _validate_fields(self) -> None:
        super()._validate_fields()
        self._set_fields(
            sharpness_factor=check_nonnegative("sharpness_factor", self.sharpness_factor)
        )

    def _make_option(self, size: Size, pixel_format: PixelFormat) -> Option:
        return make_color_option(self.op, size, pixel_format, self.sharpness_factor)
