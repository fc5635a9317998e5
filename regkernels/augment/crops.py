"""Axis-aligned geometric stages: crops, padding, resizes, flips and quarter turns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .._utils.checks import (
    check_choice,
    check_fraction,
    check_integer,
    check_interval,
    check_nonnegative,
    check_positive,
)
from ..reference.transform_params import Border, Filter, Floats, Op, Option, Size
from .arguments import (
    MAX_SIDE,
    Fill,
    Interpolation,
    convert_image_fill,
    parse_fill,
    parse_interpolation,
    parse_size,
)
from .stage import (
    Fills,
    PixelFormat,
    PixelStage,
    Range,
    Stage,
    Step,
    StepKind,
    make_option,
    make_step,
)

_BORDERS = {
    "constant": Border.FILL,
    "edge": Border.EDGE,
    "reflect": Border.REFLECT,
    "symmetric": Border.SYMMETRIC,
}


class ResizeStage(PixelStage):
    interpolation: Interpolation
    antialias: bool | None

    def _validate_filter(self) -> None:
        mode = parse_interpolation(self, self.interpolation, "bicubic", "random")
        if mode in ("bicubic", "random") and not self.antialias:
            raise ValueError(
                f"{self.name} requires antialias=True for bicubic interpolation, got"
                f" {self.antialias}"
            )
        self._set_fields(interpolation=mode, antialias=bool(self.antialias))

    def _build_resize_steps(
        self, op: Op, size: Size, output_size: Size, *values: float | Range
    ) -> tuple[Step, ...]:
        linear = Filter.TENT if self.antialias else Filter.LINEAR
        by_mode = {
            "bilinear": [linear],
            "bicubic": [Filter.CUBIC],
            "random": [linear, Filter.CUBIC],
        }
        filters = by_mode.get(str(self.interpolation), [Filter.NEAREST])
        options = [
            make_option(op, size, *values, output_size=output_size, filter=filter)
            for filter in filters
        ]
        kind = StepKind.CUBIC_RESIZE if Filter.CUBIC in filters else StepKind.RESIZE
        return (make_step(kind, *options),)


@dataclass(frozen=True)
class RandomResizedCrop(ResizeStage):
    """Crops a random box and resizes it to `size` (Szegedy et al. 2015).

    The box's fraction of the area is uniform in `scale`, and its width / height is log-uniform in
    `ratio`. If none of ten attempts fits, it is the largest central box with a ratio in range.
    `interpolation="random"` selects bilinear or bicubic for each sample, as in timm.
    """

    size: int | Sequence[int]
    scale: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def _validate_fields(self) -> None:
        self._validate_filter()
        self._set_fields(
            size=parse_size("size", self.size),
            scale=check_interval("scale", self.scale, check_nonnegative),
            ratio=check_interval("ratio", self.ratio, check_positive),
        )

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        (height, width) = size
        (min_ratio, max_ratio) = self.ratio
        (min_scale, max_scale) = self.scale
        return self._build_resize_steps(
            Op.RESIZED_CROP,
            size,
            parse_size("size", self.size),
            (min_scale * height * width, max_scale * height * width),
            (math.log(min_ratio), math.log(max_ratio)),
            max(round(min(height, width / min_ratio)), 1),
            max(round(min(width, height * max_ratio)), 1),
        )


@dataclass(frozen=True)
class Resize(ResizeStage):
    """Resizes to `size`, which is (height, width) or the length of the shorter side. In the
    latter case `max_size` limits the longer side."""

    size: int | Sequence[int] | None
    interpolation: Interpolation = "bilinear"
    max_size: int | None = None
    antialias: bool | None = True

    def _validate_fields(self) -> None:
        self._validate_filter()
        if isinstance(self.size, tuple) and len(self.size) != 1:
            if self.max_size is not None:
                raise ValueError(f"size must be one integer if max_size is given, got {self.size}")
            self._set_fields(size=parse_size("size", self.size))
            return
        shorter = None if self.size is None else parse_size("size", self.size).height
        if self.max_size is not None or shorter is None:
            self._set_fields(max_size=check_integer("max_size", self.max_size, (shorter or 0) + 1))
        self._set_fields(size=shorter)

    def _get_output_size(self, size: Size) -> Size:
        if isinstance(self.size, Sequence):
            return Size(*self.size)
        shorter, longer = sorted(size)
        if self.size is not None:
            shorter, longer = self.size, math.trunc(self.size * longer / shorter)
        if self.max_size is not None and (self.size is None or longer > self.max_size):
            shorter, longer = max(math.trunc(self.max_size * shorter / longer), 1), self.max_size
        return Size(longer, shorter) if size.width <= size.height else Size(shorter, longer)

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        output_size = self._get_output_size(size)
        scale_x, scale_y = size.width / output_size.width, size.height / output_size.height
        return self._build_resize_steps(
            Op.AXIS_ALIGNED, size, output_size, scale_x, 0, 0, 0, scale_y, 0
        )


@dataclass(frozen=True)
class CenterCrop(PixelStage):
    """Crops the center of the image, with zero padding if the image is smaller than `size`."""

    size: int | Sequence[int]

    def _validate_fields(self) -> None:
        self._set_fields(size=parse_size("size", self.size))

    def get_fill(self) -> Floats:
        return (0.0,)

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        output_size = parse_size("size", self.size)
        top, left = (
            round((side - output_side) / 2) if side >= output_side else -((output_side - side) // 2)
            for side, output_side in zip(size, output_size, strict=True)
        )
        matrix, fill = (1, 0, left, 0, 1, top), convert_image_fill(0.0, pixel_format)
        crop = make_option(
            Op.AXIS_ALIGNED, size, *matrix, output_size=output_size, border=Border.FILL, fill=fill
        )
        return (make_step(StepKind.WARP, crop),)


def _parse_padding(padding: object) -> tuple[int, ...]:
    """Returns (left, top, right, bottom)."""
    margins = padding if isinstance(padding, tuple) else (padding,)
    if len(margins) not in (1, 2, 4):
        raise ValueError(f"padding must be 1, 2 or 4 integers, got {padding}")
    return tuple(check_integer("padding", side, -MAX_SIDE, 2**20) for side in (margins * 4)[:4])


class PaddingStage(PixelStage):
    padding: int | Sequence[int] | None
    fill: Fill
    padding_mode: str

    def _validate_fields(self) -> None:
        check_choice("padding_mode", self.padding_mode, tuple(_BORDERS))
        margins = _parse_padding(0 if self.padding is None else self.padding)
        self._set_fields(padding=margins, fill=parse_fill(self.fill))

    def get_fill(self) -> Floats | Fills | None:
        return parse_fill(self.fill) if self.padding_mode == "constant" else None

    def _make_crop_option(
        self, size: Size, pixel_format: PixelFormat, margins: Sequence[int], output_size: Size
    ) -> Option:
        """Crops `output_size` from the padded image, at a uniformly sampled position."""
        (left, top, right, bottom), border = margins, _BORDERS[self.padding_mode]
        padded = size.height + top + bottom, size.width + left + right
        if padded[0] < output_size.height or padded[1] < output_size.width:
            raise ValueError(
                f"{self.name}'s size must not exceed the padded image's size, {padded}, got"
                f" {tuple(output_size)}"
            )
        min_slack = min(size.height - max(top, bottom), size.width - max(left, right))
        if border >= Border.REFLECT and min_slack < (border == Border.REFLECT):
            raise ValueError(
                f"{self.name}'s padding is too large for padding_mode={self.padding_mode!r} on an"
                f" image of size {tuple(size)}, got {tuple(margins)}"
            )
        values = (
            1,
            0,
            -left,
            0,
            1,
            -top,
            padded[0] - output_size.height + 1,
            padded[1] - output_size.width + 1,
        )
        fill = convert_image_fill(self.fill, pixel_format)
        return make_option(
            Op.AXIS_ALIGNED, size, *values, output_size=output_size, border=border, fill=fill
        )


@dataclass(frozen=True)
class Pad(PaddingStage):
    """Pads the image. `padding` is one integer, (x, y), or (left, top, right, bottom)."""

    padding: int | Sequence[int]
    fill: Fill = 0
    padding_mode: str = "constant"

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        left, top, right, bottom = margins = _parse_padding(self.padding)
        output_size = Size(size.height + top + bottom, size.width + left + right)
        return (
            make_step(
                StepKind.WARP, self._make_crop_option(size, pixel_format, margins, output_size)
            ),
        )


@dataclass(frozen=True)
class RandomCrop(PaddingStage):
    """Crops the padded image at a uniformly sampled position. `size=None` keeps the input size."""

    size: int | Sequence[int] | None
    padding: int | Sequence[int] | None = None
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: str = "constant"

    def _validate_fields(self) -> None:
        super()._validate_fields()
        self._set_fields(size=None if self.size is None else parse_size("size", self.size))

    def get_fill(self) -> Floats | Fills | None:
        can_pad = self.pad_if_needed or max(_parse_padding(self.padding)) > 0
        return super().get_fill() if can_pad else None

    @classmethod
    def from_torchvision(cls, transform: object, **overrides: object) -> Stage:
        left, right, top, bottom = vars(transform)["padding"] or (0, 0, 0, 0)
        return super().from_torchvision(transform, padding=(left, top, right, bottom))

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        left, top, right, bottom = _parse_padding(self.padding)
        output_size = size if self.size is None else parse_size("size", self.size)
        if self.pad_if_needed:
            extra_y = max(output_size.height - size.height - top - bottom, 0)
            extra_x = max(output_size.width - size.width - left - right, 0)
            left = left + extra_x
            top = top + extra_y
            right = right + extra_x
            bottom = bottom + extra_y
        crop = self._make_crop_option(size, pixel_format, (left, top, right, bottom), output_size)
        return (make_step(StepKind.WARP, crop, move_name="crop"),)

    def get_zero_padding(self, size: Size, pixel_format: PixelFormat) -> int | None:
        """Returns the padding if the stage only translates the image and fills with the input's
        zero, otherwise None."""
        margin, *other_margins = set(_parse_padding(self.padding))
        is_zero = self.padding_mode == "constant" and not any(
            convert_image_fill(self.fill, pixel_format)
        )
        return margin if is_zero and not other_margins and self.size in (None, size) else None


@dataclass(frozen=True)
class RandomHorizontalFlip(PixelStage):
    """Flips the image horizontally with probability `p`."""

    p: float = 0.5

    def _validate_fields(self) -> None:
        self._set_fields(p=check_fraction("p", self.p))

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        flip = make_option(Op.AXIS_ALIGNED, size, -1, 0, size.width, 0, 1, 0, probability=self.p)
        return (make_step(StepKind.PERMUTATION, flip, move_name="flip"),)


@dataclass(frozen=True)
class RandomVerticalFlip(PixelStage):
    """Flips the image vertically with probability `p`."""

    p: float = 0.5

    def _validate_fields(self) -> None:
        self._set_fields(p=check_fraction("p", self.p))

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        flip = make_option(Op.AXIS_ALIGNED, size, 1, 0, 0, 0, -1, size.height, probability=self.p)
        return (make_step(StepKind.PERMUTATION, flip),)


@dataclass(frozen=True)
class RandomQuarterTurns(PixelStage):
    """Rotates a square image by 0, 90, 180 or 270 degrees, with equal probabilities."""

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        if (side := size.height) != size.width:
            raise ValueError(f"{self.name} requires square images, got {tuple(size)}")
        matrices = [
            (1, 0, 0, 0, 1, 0),
            (0, -1, side, 1, 0, 0),
            (-1, 0, side, 0, -1, side),
            (0, 1, 0, -1, 0, side),
        ]
        rotations = [make_option(Op.AXIS_ALIGNED, size, *matrix) for matrix in matrices]
        return (make_step(StepKind.PERMUTATION, *rotations, move_name="turn"),)
