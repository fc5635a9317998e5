"""Stages that fit an image to a size, as timm and torchvision's reference scripts define them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from .._utils.checks import check_fraction
from ..reference.transform_params import Op, Size
from .arguments import Fill, Interpolation, parse_size
from .crops import PaddingStage, ResizeStage
from .stage import PixelFormat, Step, StepKind, make_step

_DIAGONAL_BLOCK_COUNT = 8


@dataclass(frozen=True)
class ResizeKeepRatio(ResizeStage):
    """Resizes so that the image covers `size` (`longest=0`) or fits inside it (`longest=1`)."""

    size: int | Sequence[int]
    longest: float = 0.0
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def _validate_fields(self) -> None:
        self._validate_filter()
        longest = check_fraction("longest", self.longest)
        self._set_fields(size=parse_size("size", self.size), longest=longest)

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        target = parse_size("size", self.size)
        ratios = size.height / target.height, size.width / target.width
        ratio = max(ratios) * self.longest + min(ratios) * (1 - self.longest)
        output_size = Size(*(max(round(side / ratio), 1) for side in size))
        scale_x, scale_y = size.width / output_size.width, size.height / output_size.height
        return self._build_resize_steps(
            Op.AXIS_ALIGNED, size, output_size, scale_x, 0, 0, 0, scale_y, 0
        )


@dataclass(frozen=True)
class _FittingStage(PaddingStage):
    """The margins depend on the image's size. A negative margin crops."""

    size: int | Sequence[int]
    fill: Fill = 0
    padding_mode: str = "constant"
    padding: int | Sequence[int] | None = dataclasses.field(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(size=parse_size("size", self.size))

    def _build_crop_step(
        self, size: Size, pixel_format: PixelFormat, output_size: Size, *margins: Sequence[int]
    ) -> tuple[Step, ...]:
        """Creates one option for each (left, top, right, bottom) in `margins`."""
        options = [self._make_crop_option(size, pixel_format, row, output_size) for row in margins]
        return (make_step(StepKind.WARP, *options),)


@dataclass(frozen=True)
class CenterCropOrPad(_FittingStage):
    """`CenterCrop` with a `fill` and a `padding_mode`."""

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        output_size = parse_size("size", self.size)
        extra_y, extra_x = output_size.height - size.height, output_size.width - size.width
        top, left = (extra // 2 if extra > 0 else round(extra / 2) for extra in (extra_y, extra_x))
        margins = left, top, extra_x - left, extra_y - top
        return self._build_crop_step(size, pixel_format, output_size, margins)


@dataclass(frozen=True)
class PadIfSmaller(_FittingStage):
    """Pads the right and bottom edges until the image is at least `size`."""

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        output_size = Size(*map(max, size, parse_size("size", self.size)))
        margins = 0, 0, output_size.width - size.width, output_size.height - size.height
        return self._build_crop_step(size, pixel_format, output_size, margins)


@dataclass(frozen=True)
class FixedSizeCrop(_FittingStage):
    """Crops at most `size` at a random position, then pads the right and bottom edges to `size`.

    torchvision's reference uses one random number for both offsets, so that the crop moves along a
    diagonal. Here the diagonal is a chain of blocks, and the offsets are uniform within a block.
    """

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        output_size = parse_size("size", self.size)

        def get_margins(excess: int, block: int) -> tuple[int, int]:
            first, end = (max(excess, 0) * i // _DIAGONAL_BLOCK_COUNT for i in (block, block + 1))
            return -first, max(end - 1, first) - excess

        margins = []
        for block in range(_DIAGONAL_BLOCK_COUNT):
            top, bottom = get_margins(size.height - output_size.height, block)
            left, right = get_margins(size.width - output_size.width, block)
            margins.append((left, top, right, bottom))
        return self._build_crop_step(size, pixel_format, output_size, *margins)
