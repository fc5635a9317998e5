"""timm's augmentation policies, whose operations and magnitudes differ from torchvision's.

A sample selects a slot's option uniformly, so each operation is listed once per variant: a sign, an
interpolation mode, and one of several equiprobable intervals of the magnitude's distribution.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from .._utils.checks import (
    check_choice,
    check_finite,
    check_fraction,
    check_integer,
    check_nonnegative,
    check_positive,
)
from ..reference.transform_params import Border, Filter, Floats, Op, Option, Size
from .arguments import Fill, Interpolation, convert_image_fill, parse_fill, parse_interpolation
from .augmix import build_mixture_steps
from .colors import ColorStage, make_color_option, make_invert_option
from .filters import make_blur_options
from .policies import MAX_OPS
from .stage import Fills, PixelFormat, Range, Step, StepKind, make_option, make_step

Entry = tuple[str, float, float]  # an operation's name, probability and magnitude

_MAX_MAGNITUDE = 10  # a level is a magnitude divided by this
# An operation has the square of one of these numbers of variants. Both are multiples of 4, the
# number of combinations of a sign and an interpolation mode.
_FIXED_GRID_SIDE, _RANDOM_GRID_SIDE = 4, 12

_FILTERS = {"bilinear": Filter.LINEAR, "bicubic": Filter.CUBIC}
_WARP_NAMES = (
    *("Rotate", "ShearX", "ShearY"),
    *("TranslateX", "TranslateY", "TranslateXRel", "TranslateYRel"),
)
_BLEND_OPS = {
    "Brightness": Op.BRIGHTNESS,
    "Color": Op.SATURATION,
    "Contrast": Op.CONTRAST,
    "Sharpness": Op.SHARPNESS,
}
_SIGNED_BLEND_OPS = {f"{name}Increasing": op for name, op in _BLEND_OPS.items()}
# These map a level to an integer number of bits, or to a threshold as a fraction of 255.
_STEPWISE_OPS: dict[str, tuple[Op, Callable[[float], float]]] = {
    "Posterize": (Op.POSTERIZE, lambda level: min(int(4 * level), 8)),
    "PosterizeIncreasing": (Op.POSTERIZE, lambda level: max(4 - int(4 * level), 0)),
    "PosterizeOriginal": (Op.POSTERIZE, lambda level: min(4 + int(4 * level), 8)),
    "Solarize": (Op.SOLARIZE, lambda level: min(int(256 * level), 256) / 255),
    "SolarizeIncreasing": (Op.SOLARIZE, lambda level: max(256 - int(256 * level), 0) / 255),
    "AutoContrast": (Op.AUTOCONTRAST, lambda _: 0.0),
    "Equalize": (Op.EQUALIZE, lambda _: 0.0),
}
_BLUR_NAMES = ("GaussianBlur", "GaussianBlurRand")
_BLUR_RADIUS = 6  # three times the largest sigma
_OPERATION_NAMES = (
    *(*_WARP_NAMES, *_BLEND_OPS, *_SIGNED_BLEND_OPS, *_STEPWISE_OPS),
    *(*_BLUR_NAMES, "Invert", "SolarizeAdd", "Desaturate"),
)


def _parse_entry(entry: Entry) -> Entry:
    name, probability, magnitude = entry
    check_choice("an operation's name", name, _OPERATION_NAMES)
    return name, check_fraction("prob", probability), check_finite("magnitude", magnitude)


def _parse_entries(entries: Sequence[Entry]) -> tuple[Entry, ...]:
    check_integer("the number of operations", len(entries), 1)
    return tuple(map(_parse_entry, entries))


def _make_blend_option(name: str, levels: Range, size: Size, pixel_format: PixelFormat) -> Option:
    if name in _BLEND_OPS:
        op, (low, high) = _BLEND_OPS[name], (0.1 + 1.8 * level for level in levels)
    elif name == "Desaturate":
        op, (low, high) = Op.SATURATION, (max(0.5 - level / 2, 0) for level in levels)
    else:
        op, (low, high) = _SIGNED_BLEND_OPS[name], (max(1 + 0.9 * level, 0.1) for level in levels)
    return make_color_option(op, size, pixel_format, (low, high))


def _make_stepwise_option(name: str, level: float, size: Size, pixel_format: PixelFormat) -> Option:
    if name == "Invert":
        return make_invert_option(size)
    if name == "SolarizeAdd":
        unit = pixel_format.max_value / 255
        return make_option(Op.SOLARIZE_ADD, size, 127.5 * unit, min(int(110 * level), 128) * unit)
    op, get_amount = _STEPWISE_OPS[name]
    return make_color_option(op, size, pixel_format, get_amount(level))


def _make_blur_options(size: Size, sigma: float | Range) -> tuple[Option, Option]:
    radius_y, radius_x = (min(_BLUR_RADIUS, side - 1) for side in size)
    return make_blur_options(size, sigma, (radius_y, radius_x))


def _make_vertical_blur_option(name: str, levels: Range, size: Size) -> Option:
    if name == "GaussianBlur":
        low, high = (min(0.1 + 1.9 * level, 2.0) for level in levels)
    else:
        low, high = 0.1, min(sum(levels), 2.0)
    return _make_blur_options(size, (low, high))[0]._replace(skip_count=1)


def _build_layer_steps(options: Sequence[Option], choice_distance: int = 0) -> list[Step]:
    """Returns one step, and a second for the horizontal half if any option is a blur."""
    steps = [make_step(StepKind.EXCLUSIVE, *options, choice_distance=choice_distance)]
    is_blur = [option.config.op == Op.BLUR for option in options]
    if any(is_blur):
        size = options[0].output_size
        halves = make_option(Op.IDENTITY, size), _make_blur_options(size, 0.0)[1]
        second_options = [halves[flag] for flag in is_blur]
        steps.append(
            make_step(StepKind.EXCLUSIVE, *second_options, choice_distance=choice_distance + 1)
        )
    return steps


@dataclass(frozen=True)
class _TimmPolicy(ColorStage):
    """`magnitude_std=math.inf` samples each magnitude uniformly from 0 to its nominal value. `fill`
    is from 0 to 255 for every dtype. `interpolation` is a mode, or a pair to select from."""

    _: KW_ONLY
    magnitude_std: float = 0.0
    magnitude_max: float = _MAX_MAGNITUDE
    translate_const: float = 250
    translate_pct: float = 0.45
    interpolation: Interpolation | Sequence[Interpolation] = ("bilinear", "bicubic")
    fill: Fill = 128

    def _validate_fields(self) -> None:
        if self.magnitude_std != math.inf:
            check_nonnegative("magnitude_std", self.magnitude_std)
        for name in ("magnitude_max", "translate_const", "translate_pct"):
            check_nonnegative(name, getattr(self, name))
        self._set_fields(interpolation=self._get_modes(), fill=parse_fill(self.fill))

    def get_fill(self) -> Floats | Fills:
        return parse_fill(self.fill)

    def _get_modes(self) -> tuple[str, ...]:
        modes = self.interpolation
        modes = modes if isinstance(modes, tuple) else (modes,)
        check_integer("the number of interpolation modes", len(modes), 1, 2)
        return tuple(parse_interpolation(self, mode, "bicubic") for mode in modes)

    def _get_grid_side(self) -> int:
        return _RANDOM_GRID_SIDE if self.magnitude_std else _FIXED_GRID_SIDE

    def _compute_level(self, magnitude: float, quantile: float) -> float:
        if self.magnitude_std == math.inf:
            magnitude *= quantile
        elif self.magnitude_std:
            # Levels are uniform within an interval, so the unbounded tails are truncated.
            tail = 1 / (4 * _RANDOM_GRID_SIDE**2)
            distribution = statistics.NormalDist(magnitude, self.magnitude_std)
            magnitude = distribution.inv_cdf(min(max(quantile, tail), 1 - tail))
        return min(max(magnitude, 0), self.magnitude_max) / _MAX_MAGNITUDE

    def _make_warp_option(
        self, name: str, levels: Range, size: Size, filter: Filter, fill: Floats
    ) -> Option:
        def scale_levels(factor: float) -> Range:
            return factor * levels[0], factor * levels[1]

        values: tuple[float | Range, ...]
        if name == "Rotate":
            angles = scale_levels(-math.radians(30))
            op, values = Op.AFFINE, (angles, 0, 0, 1, 0, 0, size.width / 2, size.height / 2)
        elif name.startswith("Shear"):
            angles = math.atan(0.3 * levels[0]), math.atan(0.3 * levels[1])
            op, values = Op.AFFINE, (0, 0, 0, 1, *((angles, 0) if "X" in name else (0, angles)))
        else:
            side = size.width if "X" in name else size.height
            is_relative = name.endswith("Rel")
            shifts = scale_levels(
                self.translate_pct * side if is_relative else self.translate_const
            )
            shift_x, shift_y = (shifts, 0.0) if "X" in name else (0.0, shifts)
            op, values = Op.AXIS_ALIGNED, (1, 0, shift_x, 0, 1, shift_y)
        return make_option(op, size, *values, filter=filter, border=Border.FILL, fill=fill)

    def _make_variants(self, entry: Entry, size: Size, pixel_format: PixelFormat) -> list[Option]:
        """Returns equiprobable options, ordered by interpolation mode, sign and then magnitude."""
        name, probability, magnitude = entry
        unit = (1 if pixel_format.dtype.is_floating_point else pixel_format.max_value) / 255
        fill = parse_fill(self.fill)
        image_fill = fill.image if isinstance(fill, Fills) else fill
        fill = convert_image_fill(tuple(unit * value for value in image_fill), pixel_format)
        is_warp = name in _WARP_NAMES
        modes = self._get_modes() if is_warp else ("",)
        signs = (1, -1) if is_warp or name in _SIGNED_BLEND_OPS else (1,)
        bin_count = self._get_grid_side() ** 2 // (len(modes) * len(signs))
        options = []
        for mode, sign, index in itertools.product(modes, signs, range(bin_count)):
            low, middle, high = (
                sign * self._compute_level(magnitude, (index + offset) / bin_count)
                for offset in (0, 0.5, 1)
            )
            if is_warp:
                filter = _FILTERS.get(mode, Filter.NEAREST)
                option = self._make_warp_option(name, (low, high), size, filter, fill)
            elif name in _BLUR_NAMES:
                option = _make_vertical_blur_option(name, (low, high), size)
            elif name in (*_STEPWISE_OPS, "Invert", "SolarizeAdd"):
                option = _make_stepwise_option(name, middle, size, pixel_format)
            else:
                option = _make_blend_option(name, (low, high), size, pixel_format)
            options.append(option._replace(probability=probability))
        return options


@dataclass(frozen=True)
class TimmRandAugment(_TimmPolicy):
    """Selects `num_layers` of `ops` with replacement, and applies each with its probability."""

    ops: Sequence[Entry]
    num_layers: int = 2

    def _validate_fields(self) -> None:
        super()._validate_fields()
        check_integer("num_layers", self.num_layers, 0, MAX_OPS)
        self._set_fields(ops=_parse_entries(self.ops))

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        variants = [self._make_variants(entry, size, pixel_format) for entry in self.ops]
        return tuple(_build_layer_steps([*itertools.chain(*variants)])) * self.num_layers


@dataclass(frozen=True)
class TimmAutoAugment(_TimmPolicy):
    """Selects one sub-policy of one or two operations, and applies each with its probability."""

    policy: Sequence[Sequence[Entry]]

    def _validate_fields(self) -> None:
        super()._validate_fields()
        lengths = sorted({len(sub_policy) for sub_policy in self.policy})
        if lengths not in ([1], [2]):
            raise ValueError(f"sub-policies must all have 1 or all 2 operations, got {lengths}")
        self._set_fields(policy=tuple(map(_parse_entries, self.policy)))

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        """Both slots use one option index. The second reads the grid of variants transposed, so
        that its sign, mode and coarse magnitude are independent of the first's."""
        side, steps = self._get_grid_side(), list[Step]()
        transposed = [row + side * column for row in range(side) for column in range(side)]
        for position, entries in enumerate(zip(*self.policy, strict=True)):
            options = []
            for entry in entries:
                variants = self._make_variants(entry, size, pixel_format)
                options += [variants[index] for index in transposed] if position else variants
            steps += _build_layer_steps(options, choice_distance=len(steps))
        return tuple(steps)


@dataclass(frozen=True)
class TimmAugMix(_TimmPolicy):
    """`AugMix` with timm's operations. A `depth` that is not positive means one to three."""

    mixes_chains = True
    ops: Sequence[Entry]
    alpha: float = 1.0
    width: int = 3
    depth: int = -1

    def _validate_fields(self) -> None:
        super()._validate_fields()
        check_integer("width", self.width, 1, MAX_OPS)
        check_integer("depth", self.depth, None, MAX_OPS)
        self._set_fields(ops=_parse_entries(self.ops), alpha=check_positive("alpha", self.alpha))
        if entries := [entry for entry in self.ops if entry[0] in _BLUR_NAMES or entry[1] != 1]:
            raise ValueError(f"ops must have probability 1 and must not blur, got {entries}")

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        variants = [self._make_variants(entry, size, pixel_format) for entry in self.ops]
        step = make_step(StepKind.EXCLUSIVE, *itertools.chain(*variants))
        return build_mixture_steps(step, size, self.width, self.depth, self.alpha)
