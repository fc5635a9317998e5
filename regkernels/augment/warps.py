"""Geometric stages that resample off the pixel grid: rotation, affine, perspective, elastic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .._utils.checks import check_finite, check_fraction, check_interval, check_positive
from ..reference.transform_params import Border, Filter, Floats, Op, Option, Size
from .arguments import (
    Fill,
    Interpolation,
    convert_image_fill,
    parse_fill,
    parse_interpolation,
    parse_symmetric_range,
)
from .stage import Fills, PixelFormat, PixelStage, Range, Step, StepKind, make_option, make_step

MAX_SIGMA = 128.0

_FILTERS: dict[object, Filter] = {"bilinear": Filter.LINEAR, "bicubic": Filter.CUBIC}


def _parse_xy(name: str, value: object) -> Range:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be one number or two, for x and y, got {value}")
    return check_finite(name, values[0]), check_finite(name, values[-1])


def _to_radians(degrees: Range) -> Range:
    return math.radians(degrees[0]), math.radians(degrees[1])


class WarpStage(PixelStage):
    interpolation: Interpolation
    fill: Fill

    def _validate_fields(self) -> None:
        mode = parse_interpolation(self, self.interpolation, "bicubic")
        self._set_fields(interpolation=mode, fill=parse_fill(self.fill))

    def get_fill(self) -> Floats | Fills:
        return parse_fill(self.fill)

    def _make_warp_step(self, option: Option) -> Step:
        is_cubic = option.config.filter == Filter.CUBIC
        return make_step(StepKind.EXCLUSIVE if is_cubic else StepKind.WARP, option)

    def _make_warp_option(
        self, op: Op, size: Size, pixel_format: PixelFormat, *values: float | Range
    ) -> Option:
        filter = _FILTERS.get(self.interpolation, Filter.NEAREST)
        fill = convert_image_fill(self.fill, pixel_format)
        return make_option(op, size, *values, filter=filter, border=Border.FILL, fill=fill)

    def _make_affine_option(
        self,
        size: Size,
        pixel_format: PixelFormat,
        *,
        angle: float | Range = 0.0,
        translate_x: float | Range = 0.0,
        translate_y: float | Range = 0.0,
        scale: float | Range = 1.0,
        shear_x: float | Range = 0.0,
        shear_y: float | Range = 0.0,
        center: Sequence[float] | None = None,
    ) -> Option:
        """Angles are in radians, and `angle` is clockwise."""
        center_xy = center or (size.width / 2, size.height / 2)
        values = angle, translate_x, translate_y, scale, shear_x, shear_y, *center_xy
        return self._make_warp_option(Op.AFFINE, size, pixel_format, *values)


@dataclass(frozen=True)
class RandomRotation(WarpStage):
    """Rotates counterclockwise by a uniformly sampled angle, about the image center or `center`,
    which is (x, y)."""

    degrees: float | Sequence[float]
    interpolation: Interpolation = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Fill = 0

    def _validate_fields(self) -> None:
        super()._validate_fields()
        if self.expand:
            raise ValueError(
                f"{self.name}'s expand must be False, because the output size would differ between"
                " samples, got True"
            )
        center = None if self.center is None else _parse_xy("center", self.center)
        self._set_fields(degrees=parse_symmetric_range("degrees", self.degrees), center=center)

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        min_angle, max_angle = _to_radians(parse_symmetric_range("degrees", self.degrees))
        rotation = self._make_affine_option(
            size, pixel_format, angle=(-min_angle, -max_angle), center=self.center
        )
        return (self._make_warp_step(rotation),)


@dataclass(frozen=True)
class RandomAffine(WarpStage):
    """Applies a uniformly sampled clockwise rotation, translation, scale and shear.

    `translate` is the maximum translation along x and y, as fractions of the width and height.
    `shear` is a range of degrees along x, or four numbers for the ranges along x and y.
    """

    degrees: float | Sequence[float]
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: float | Sequence[float] | None = None
    interpolation: Interpolation = "nearest"
    fill: Fill = 0
    center: Sequence[float] | None = None

    def _validate_fields(self) -> None:
        super()._validate_fields()
        fractions = _parse_xy("translate", 0.0 if self.translate is None else self.translate)
        self._set_fields(
            degrees=parse_symmetric_range("degrees", self.degrees),
            translate=tuple(check_fraction("translate", fraction) for fraction in fractions),
            scale=self._get_scale_range(),
            shear=sum(self._get_shear_ranges(), ()),
            center=None if self.center is None else _parse_xy("center", self.center),
        )

    def _get_scale_range(self) -> Range:
        return check_interval("scale", self.scale or (1.0, 1.0), check_positive)

    def _get_shear_ranges(self) -> tuple[Range, ...]:
        if isinstance(self.shear, tuple) and len(self.shear) == 4:
            shear_x, shear_y = self.shear[:2], self.shear[2:]
            return parse_symmetric_range("shear", shear_x), parse_symmetric_range("shear", shear_y)
        return parse_symmetric_range("shear", self.shear or 0.0), (0.0, 0.0)

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        fraction_x, fraction_y = _parse_xy("translate", self.translate)
        shear_x, shear_y = map(_to_radians, self._get_shear_ranges())
        option = self._make_affine_option(
            size,
            pixel_format,
            angle=_to_radians(parse_symmetric_range("degrees", self.degrees)),
            translate_x=(-fraction_x * size.width, fraction_x * size.width),
            translate_y=(-fraction_y * size.height, fraction_y * size.height),
            scale=self._get_scale_range(),
            shear_x=shear_x,
            shear_y=shear_y,
            center=self.center,
        )
        return (self._make_warp_step(option),)


@dataclass(frozen=True)
class RandomPerspective(WarpStage):
    """With probability `p`, moves each corner inward by up to `distortion_scale` * side / 2."""

    distortion_scale: float = 0.5
    p: float = 0.5
    interpolation: Interpolation = "bilinear"
    fill: Fill = 0

    def _validate_fields(self) -> None:
        super()._validate_fields()
        scale = check_fraction("distortion_scale", self.distortion_scale)
        self._set_fields(distortion_scale=scale, p=check_fraction("p", self.p))

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        max_y, max_x = (math.trunc(self.distortion_scale * (side // 2)) + 1 for side in size)
        x_min, x_max = (0, max_x), (size.width - max_x, size.width)
        y_min, y_max = (0, max_y), (size.height - max_y, size.height)
        corners = x_min, y_min, x_max, y_min, x_max, y_max, x_min, y_max
        option = self._make_warp_option(Op.PERSPECTIVE, size, pixel_format, *corners)
        # With a height or width of 1 the corners coincide, and no homography exists.
        probability = self.p if min(size) > 1 else 0.0
        return (self._make_warp_step(option._replace(probability=probability)),)


@dataclass(frozen=True)
class ElasticTransform(WarpStage):
    """Displaces each pixel by `alpha / 2` times uniform noise in (-1, 1), blurred by a Gaussian
    of `sigma` pixels (Simard et al. 2003). Each argument is one number, or two for x and y."""

    alpha: float | Sequence[float] = 50.0
    sigma: float | Sequence[float] = 5.0
    interpolation: Interpolation = "bilinear"
    fill: Fill = 0

    def _validate_fields(self) -> None:
        super()._validate_fields()
        parse_interpolation(self, self.interpolation)  # excludes bicubic
        sigmas = _parse_xy("sigma", self.sigma)
        if not 0 <= min(sigmas) <= max(sigmas) <= MAX_SIGMA:
            raise ValueError(f"sigma must be from 0 to {MAX_SIGMA:g}, got {self.sigma}")
        self._set_fields(alpha=_parse_xy("alpha", self.alpha), sigma=sigmas)

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        amplitudes = [alpha / 2 for alpha in _parse_xy("alpha", self.alpha)]
        sigmas = _parse_xy("sigma", self.sigma)
        radii = [int(8 * sigma + 1) // 2 for sigma in sigmas]
        option = self._make_warp_option(
            Op.ELASTIC, size, pixel_format, *amplitudes, *sigmas, *radii
        )
        return (make_step(StepKind.ELASTIC, option),)
