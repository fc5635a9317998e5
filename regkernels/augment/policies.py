"""Auto-augmentation policies. Each (operation, magnitude, sign) is one option of a slot."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from .._utils.checks import check_choice, check_integer
from ..reference.transform_params import Op, Option, Size
from .arguments import Fill, Interpolation
from .colors import ColorStage, make_color_option, make_invert_option
from .stage import PixelFormat, Step, StepKind, make_option, make_step
from .warps import WarpStage

MAX_BINS = 256
MAX_OPS = 16

BLEND_OPS = {
    "Brightness": Op.BRIGHTNESS,
    "Color": Op.SATURATION,
    "Contrast": Op.CONTRAST,
    "Sharpness": Op.SHARPNESS,
}
OPERATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", *BLEND_OPS),
    *("Posterize", "Solarize", "AutoContrast", "Equalize"),
)

# The 25 sub-policies that Cubuk et al. (2019) learned for each dataset. An entry is
# operation:probability:magnitude, with the probability in tenths and the magnitude from 0 to 9.
_POLICIES = {
    "imagenet": """
        Posterize:4:8 Rotate:6:9, Solarize:6:5 AutoContrast:6:0, Equalize:8:0 Equalize:6:0,
        Posterize:6:7 Posterize:6:6, Equalize:4:0 Solarize:2:4, Equalize:4:0 Rotate:8:8,
        Solarize:6:3 Equalize:6:0, Posterize:8:5 Equalize:10:0, Rotate:2:3 Solarize:6:8,
        Equalize:6:0 Posterize:4:6, Rotate:8:8 Color:4:0, Rotate:4:9 Equalize:6:0,
        Equalize:0:0 Equalize:8:0, Invert:6:0 Equalize:10:0, Color:6:4 Contrast:10:8,
        Rotate:8:8 Color:10:2, Color:8:8 Solarize:8:7, Sharpness:4:7 Invert:6:0,
        ShearX:6:5 Equalize:10:0, Color:4:0 Equalize:6:0, Equalize:4:0 Solarize:2:4,
        Solarize:6:5 AutoContrast:6:0, Invert:6:0 Equalize:10:0, Color:6:4 Contrast:10:8,
        Equalize:8:0 Equalize:6:0
    """,
    "cifar10": """
        Invert:1:0 Contrast:2:6, Rotate:7:2 TranslateX:3:9, Sharpness:8:1 Sharpness:9:3,
        ShearY:5:8 TranslateY:7:9, AutoContrast:5:0 Equalize:9:0, ShearY:2:7 Posterize:3:7,
        Color:4:3 Brightness:6:7, Sharpness:3:9 Brightness:7:9, Equalize:6:0 Equalize:5:0,
        Contrast:6:7 Sharpness:6:5, Color:7:7 TranslateX:5:8, Equalize:3:0 AutoContrast:4:0,
        TranslateY:4:3 Sharpness:2:6, Brightness:9:6 Color:2:8, Solarize:5:2 Invert:0:0,
        Equalize:2:0 AutoContrast:6:0, Equalize:2:0 Equalize:6:0, Color:9:9 Equalize:6:0,
        AutoContrast:8:0 Solarize:2:8, Brightness:1:3 Color:7:0, Solarize:4:5 AutoContrast:9:0,
        TranslateY:9:9 TranslateY:7:9, AutoContrast:9:0 Solarize:8:3, Equalize:8:0 Invert:1:0,
        TranslateY:7:9 AutoContrast:9:0
    """,
    "svhn": """
        ShearX:9:4 Invert:2:0, ShearY:9:8 Invert:7:0, Equalize:6:0 Solarize:6:6,
        Invert:9:0 Equalize:6:0, Equalize:6:0 Rotate:9:3, ShearX:9:4 AutoContrast:8:0,
        ShearY:9:8 Invert:4:0, ShearY:9:5 Solarize:2:6, Invert:9:0 AutoContrast:8:0,
        Equalize:6:0 Rotate:9:3, ShearX:9:4 Solarize:3:3, ShearY:8:8 Invert:7:0,
        Equalize:9:0 TranslateY:6:6, Invert:9:0 Equalize:6:0, Contrast:3:3 Rotate:8:4,
        Invert:8:0 TranslateY:0:2, ShearY:7:6 Solarize:4:8, Invert:6:0 Rotate:8:4,
        ShearY:3:7 TranslateX:9:3, ShearX:1:6 Invert:6:0, Solarize:7:2 TranslateY:6:7,
        ShearY:8:4 Invert:8:0, ShearX:7:9 TranslateY:8:3, ShearY:8:5 AutoContrast:7:0,
        ShearX:7:2 Invert:1:0
    """,
}


class MaxMagnitudes(NamedTuple):
    """The parameters of the operations at the maximum magnitude."""

    shear: float
    translation: float | None  # in pixels; None means `side_fraction` of the side
    degrees: float
    factor: float  # a blend factor's distance from 1
    dropped_bits: int
    side_fraction: float = 150 / 331
    max_bits: int = 8


class PolicyStage(WarpStage, ColorStage):
    max_magnitudes: ClassVar[MaxMagnitudes] = MaxMagnitudes(0.3, None, 30, 0.9, 4)

    def _make_operation(
        self, name: str, level: float, size: Size, pixel_format: PixelFormat
    ) -> Option:
        """`level` is the signed magnitude, from -1 to 1. Some operations ignore it or its sign."""
        maximum = self.max_magnitudes
        translate_y, translate_x = (
            math.trunc(level * (maximum.translation or maximum.side_fraction * side))
            for side in size
        )
        shear = math.atan(level * maximum.shear)
        match name:
            case "ShearX":
                return self._make_affine_option(size, pixel_format, shear_x=shear, center=(0, 0))
            case "ShearY":
                return self._make_affine_option(size, pixel_format, shear_y=shear, center=(0, 0))
            case "TranslateX":
                return self._make_affine_option(size, pixel_format, translate_x=translate_x)
            case "TranslateY":
                return self._make_affine_option(size, pixel_format, translate_y=translate_y)
            case "Rotate":
                return self._make_affine_option(
                    size, pixel_format, angle=-math.radians(level * maximum.degrees)
                )
            case "Posterize":
                bits = round(maximum.max_bits - abs(level) * maximum.dropped_bits)
                return make_color_option(Op.POSTERIZE, size, pixel_format, bits)
            case "Solarize":
                return make_color_option(Op.SOLARIZE, size, pixel_format, 1 - abs(level))
            case "AutoContrast" | "Equalize":
                return make_color_option(Op[name.upper()], size, pixel_format)
            case "Invert":
                return make_invert_option(size)
            case "Identity":
                return make_option(Op.IDENTITY, size)
        return make_color_option(BLEND_OPS[name], size, pixel_format, 1 + level * maximum.factor)

    def _build_choice_step(
        self,
        levels: list[float],
        size: Size,
        pixel_format: PixelFormat,
        names: Sequence[str] = OPERATIONS,
    ) -> Step:
        signed_levels = [sign * level for level in levels for sign in (1, -1)]
        options = [
            self._make_operation(name, level, size, pixel_format)
            for name in names
            for level in signed_levels
        ]
        return make_step(StepKind.EXCLUSIVE, *options)


@dataclass(frozen=True)
class TrivialAugmentWide(PolicyStage):
    """Applies one of 14 operations at a uniformly sampled magnitude (Müller and Hutter 2021)."""

    max_magnitudes = MaxMagnitudes(0.99, 32, 135, 0.99, 6)
    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Fill = None

    def _validate_fields(self) -> None:
        super()._validate_fields()
        check_integer("num_magnitude_bins", self.num_magnitude_bins, 2, MAX_BINS)

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        bin_count = self.num_magnitude_bins
        return (
            self._build_choice_step(
                [index / (bin_count - 1) for index in range(bin_count)], size, pixel_format
            ),
        )


@dataclass(frozen=True)
class RandAugment(PolicyStage):
    """Applies `num_ops` of 14 operations at a fixed `magnitude` (Cubuk et al. 2020)."""

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Fill = None

    def _validate_fields(self) -> None:
        super()._validate_fields()
        check_integer("num_ops", self.num_ops, 0, MAX_OPS)
        bin_count = check_integer("num_magnitude_bins", self.num_magnitude_bins, 2)
        check_integer("magnitude", self.magnitude, 0, bin_count - 1)

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        level = self.magnitude / (self.num_magnitude_bins - 1)
        return (self._build_choice_step([level], size, pixel_format),) * self.num_ops


@dataclass(frozen=True)
class AutoAugment(PolicyStage):
    """Applies one of the 25 pairs of operations that were learned for "imagenet", "cifar10" or
    "svhn" (Cubuk et al. 2019)."""

    policy: str | enum.Enum = "imagenet"
    interpolation: Interpolation = "nearest"
    fill: Fill = None

    def _validate_fields(self) -> None:
        super()._validate_fields()
        self._set_fields(policy=getattr(self.policy, "value", self.policy))
        check_choice("policy", self.policy, tuple(_POLICIES))

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        def parse_operation(text: str, sign: int) -> Option:
            name, tenths, magnitude = text.split(":")
            operation = self._make_operation(name, sign * int(magnitude) / 9, size, pixel_format)
            return operation._replace(probability=int(tenths) / 10)

        first_options, second_options = zip(
            *(
                map(parse_operation, pair.split(), signs)
                for pair in _POLICIES[str(self.policy)].split(",")
                for signs in [(1, 1), (1, -1), (-1, 1), (-1, -1)]
            ),
            strict=True,
        )
        return make_step(StepKind.EXCLUSIVE, *first_options), make_step(
            StepKind.EXCLUSIVE, *second_options, choice_distance=1
        )
