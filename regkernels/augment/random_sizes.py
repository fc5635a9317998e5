"""Stages with a random output size. The host samples them, because it allocates their outputs."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from .._utils.checks import (
    check_fraction,
    check_integer,
    check_interval,
    check_nonnegative,
    check_positive,
)
from ..reference.transform_params import Border, Floats, Op, Size
from .arguments import MAX_SIDE, Fill, Interpolation, convert_image_fill, parse_fill, parse_size
from .crops import ResizeStage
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

HOST_VALUE_COUNT = 4
_MAX_IOU_ROUNDS = 100  # torchvision never returns if no option can be satisfied


class HostSampledStage(PixelStage):
    def lower_sample(
        self, size: Size, pixel_format: PixelFormat, uniforms: Sequence[float]
    ) -> tuple[Step, ...]:
        """Returns one sample's steps, given its HOST_VALUE_COUNT uniform numbers in (0, 1)."""
        raise NotImplementedError

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        raise ValueError(
            f"RandomApply and RandomChoice must not contain {self.name}, which changes the size"
        )


class _RandomResizeStage(HostSampledStage, ResizeStage):
    def _sample_sides(self, size: Size, uniform: float) -> Sequence[float]:
        """Returns the output's height and width, before truncation."""
        raise NotImplementedError

    def lower_sample(
        self, size: Size, pixel_format: PixelFormat, uniforms: Sequence[float]
    ) -> tuple[Step, ...]:
        height, width = (max(math.trunc(side), 1) for side in self._sample_sides(size, uniforms[0]))
        matrix = size.width / width, 0, 0, 0, size.height / height, 0
        return self._build_resize_steps(Op.AXIS_ALIGNED, size, Size(height, width), *matrix)


@dataclass(frozen=True)
class RandomResize(_RandomResizeStage):
    """Resizes the shorter side to a uniformly sampled integer in [`min_size`, `max_size`)."""

    min_size: int
    max_size: int
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def _validate_fields(self) -> None:
        self._validate_filter()
        check_integer("max_size", self.max_size, check_integer("min_size", self.min_size, 1) + 1)

    def _sample_sides(self, size: Size, uniform: float) -> Sequence[float]:
        shorter = self.min_size + math.floor(uniform * (self.max_size - self.min_size))
        return [shorter * side / min(size) for side in size]


@dataclass(frozen=True)
class ScaleJitter(_RandomResizeStage):
    """Resizes the image to fit `target_size`, which is (width, height) as in torchvision, times a
    factor that is uniform in `scale_range` (Ghiasi et al. 2021)."""

    target_size: Sequence[int]
    scale_range: Range = (0.1, 2.0)
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def _validate_fields(self) -> None:
        self._validate_filter()
        self._set_fields(
            target_size=tuple(parse_size("target_size", self.target_size)),
            scale_range=check_interval("scale_range", self.scale_range, check_positive),
        )

    def _sample_sides(self, size: Size, uniform: float) -> Sequence[float]:
        (width, height), (low, high) = self.target_size, self.scale_range
        factor = min(height / size.height, width / size.width) * (low + uniform * (high - low))
        return [side * factor for side in size]


@dataclass(frozen=True)
class RandomShortestSize(_RandomResizeStage):
    """Resizes the shorter side to one of `min_size`, or less if `max_size` limits the longer."""

    min_size: int | Sequence[int]
    max_size: int | None = None
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def _validate_fields(self) -> None:
        self._validate_filter()
        if not (sides := self._get_min_sizes()):
            raise ValueError(f"min_size must have at least one integer, got {self.min_size}")
        self._set_fields(min_size=tuple(check_integer("min_size", n, 1, MAX_SIDE) for n in sides))
        if self.max_size is not None:
            check_integer("max_size", self.max_size, 1)

    def _get_min_sizes(self) -> Sequence[int]:
        return self.min_size if isinstance(self.min_size, Sequence) else (self.min_size,)

    def _sample_sides(self, size: Size, uniform: float) -> Sequence[float]:
        sides = self._get_min_sizes()
        factor = sides[math.floor(uniform * len(sides))] / min(size)
        if self.max_size is not None:
            factor = min(factor, self.max_size / max(size))
        return [side * factor for side in size]


@dataclass(frozen=True)
class RandomZoomOut(HostSampledStage):
    """With probability `p`, pads the image to a multiple of its size that is uniform in
    `side_range`, at a uniformly sampled position (Liu et al. 2016)."""

    fill: Fill = 0
    side_range: Range = (1.0, 4.0)
    p: float = 0.5

    def _validate_fields(self) -> None:
        side_range = check_interval("side_range", self.side_range, check_positive)
        if side_range[0] < 1:
            raise ValueError(f"side_range must be at least 1, got {self.side_range}")
        p = check_fraction("p", self.p)
        self._set_fields(fill=parse_fill(self.fill), side_range=side_range, p=p)

    def get_fill(self) -> Floats | Fills:
        return parse_fill(self.fill)

    def lower_sample(
        self, size: Size, pixel_format: PixelFormat, uniforms: Sequence[float]
    ) -> tuple[Step, ...]:
        (low, high), (decision, zoom, x, y) = self.side_range, uniforms
        factor = low + zoom * (high - low) if decision < self.p else 1
        canvas = Size(*(math.trunc(side * factor) for side in size))
        left = math.trunc((canvas.width - size.width) * x)
        top = math.trunc((canvas.height - size.height) * y)
        matrix, fill = (1, 0, -left, 0, 1, -top), convert_image_fill(self.fill, pixel_format)
        pad = make_option(
            Op.AXIS_ALIGNED, size, *matrix, output_size=canvas, border=Border.FILL, fill=fill
        )
        return (make_step(StepKind.WARP, pad),)


def _has_overlapping_box(crop: Sequence[int], boxes: Sequence[Floats], min_iou: float) -> bool:
    """Considers only the boxes whose centers are inside `crop`. All are (x1, y1, x2, y2)."""
    left, top, right, bottom = crop
    crop_area = (right - left) * (bottom - top)
    for x1, y1, x2, y2 in boxes:
        if 2 * left < x1 + x2 < 2 * right and 2 * top < y1 + y2 < 2 * bottom:
            overlap = (min(x2, right) - max(x1, left)) * (min(y2, bottom) - max(y1, top))
            if overlap >= min_iou * (crop_area + (x2 - x1) * (y2 - y1) - overlap):
                return True
    return False


@dataclass(frozen=True)
class RandomIoUCrop(HostSampledStage):
    """Crops a region whose IoU with some box is at least a random one of `sampler_options`, where 1
    means no crop (Liu et al. 2016). It requires boxes. A box whose center is outside the region
    becomes (0, 0, 0, 0), for `SanitizeBoundingBoxes` to remove."""

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Sequence[float] | None = None
    trials: int = 40

    def _validate_fields(self) -> None:
        scales = self.min_scale, self.max_scale
        ratios = self.min_aspect_ratio, self.max_aspect_ratio
        check_interval("(min_scale, max_scale)", scales, check_fraction)
        check_interval("(min_aspect_ratio, max_aspect_ratio)", ratios, check_positive)
        check_integer("trials", self.trials, 1)
        options = self.sampler_options or (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
        self._set_fields(
            sampler_options=tuple(check_nonnegative("sampler_options", iou) for iou in options)
        )

    @classmethod
    def from_torchvision(cls, transform: object, **overrides: object) -> Stage:
        return super().from_torchvision(transform, sampler_options=vars(transform)["options"])

    def sample_crop(self, size: Size, boxes: Sequence[Floats], uniforms: Floats) -> Sequence[int]:
        """Returns (left, top, right, bottom), which `lower_sample` receives as its `uniforms`."""
        seed = sum(int(uniform * 2**32) << 32 * index for index, uniform in enumerate(uniforms))
        sample_uniform, options = random.Random(seed).random, self.sampler_options or ()
        scale_span = self.max_scale - self.min_scale
        for _ in range(_MAX_IOU_ROUNDS if boxes else 0):
            if (min_iou := options[int(sample_uniform() * len(options))]) >= 1:
                break
            for _ in range(self.trials):
                width = int(size.width * (self.min_scale + scale_span * sample_uniform()))
                height = int(size.height * (self.min_scale + scale_span * sample_uniform()))
                if height and self.min_aspect_ratio <= width / height <= self.max_aspect_ratio:
                    left = int((size.width - width) * sample_uniform())
                    top = int((size.height - height) * sample_uniform())
                    crop = left, top, left + width, top + height
                    if _has_overlapping_box(crop, boxes, min_iou):
                        return crop
        return 0, 0, size.width, size.height

    def lower_sample(
        self, size: Size, pixel_format: PixelFormat, uniforms: Sequence[float]
    ) -> tuple[Step, ...]:
        left, top, right, bottom = map(math.trunc, uniforms)
        output_size = Size(bottom - top, right - left)
        crop = make_option(Op.AXIS_ALIGNED, size, 1, 0, left, 0, 1, top, output_size=output_size)
        return (make_step(StepKind.WARP, crop),)
