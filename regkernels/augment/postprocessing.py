"""Stages that the last kernel applies: dtype conversion, normalization, erasing and mixing."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from .._utils.checks import (
    IMAGE_DTYPES,
    check_choice,
    check_finite,
    check_fraction,
    check_integer,
    check_number,
    check_per_axis,
    check_per_channel,
    check_positive,
)
from ..ops.cutout import MAX_HOLES
from ..ops.sample_batch import BatchConfig, MixingConfig, make_erasing_config, make_mixing_config
from .arguments import IMAGE_TYPE_NAMES, index_by_type_name
from .inputs import MASK_DTYPES
from .stage import PixelFormat, Range, Stage


@dataclass(frozen=True)
class ToDtype(Stage):
    """Converts the images to `dtype`; with `scale`, integers are divided by their maximum. A
    mask keeps its dtype unless `mask_dtype`, or torchvision's dictionary of dtypes, gives one."""

    dtype: torch.dtype
    scale: bool = False
    mask_dtype: torch.dtype | None = None

    def _validate_fields(self) -> None:
        check_choice("ToDtype's dtype", self.dtype, IMAGE_DTYPES)
        check_choice("ToDtype's mask_dtype", self.mask_dtype, (None, *MASK_DTYPES))

    @classmethod
    def from_torchvision(cls, transform: object, **overrides: object) -> Stage:
        dtype, mask_dtype = vars(transform)["dtype"], None
        if isinstance(dtype, Mapping):
            dtypes = index_by_type_name(dtype)
            names = [name for name in (*IMAGE_TYPE_NAMES, "others") if name in dtypes]
            dtype = dtypes[names[0]] if names else None
            mask_dtype = dtypes.get("Mask", dtypes.get("others"))
        return cls(dtype, getattr(transform, "scale", True), mask_dtype)

    def get_output_format(self, pixel_format: PixelFormat) -> PixelFormat:
        if self.dtype == torch.uint8 != pixel_format.dtype:
            raise TypeError(
                f"{self.name}(torch.uint8) requires a uint8 input, got {pixel_format.dtype}"
            )
        if self.scale and self.dtype.is_floating_point and not pixel_format.dtype.is_floating_point:
            divisors = (float(pixel_format.max_value),) * pixel_format.channel_count
            pixel_format = pixel_format._replace(divisors=divisors)
        return pixel_format._replace(dtype=self.dtype)


@dataclass(frozen=True)
class Normalize(Stage):
    """Computes `(x - mean) / std`, with scalar or per-channel statistics. Ignores `inplace`."""

    mean: float | Sequence[float]
    std: float | Sequence[float]
    inplace: bool = False

    def _validate_fields(self) -> None:
        self._set_fields(mean=self._get_means(None), std=self._get_stds(None))

    def _get_means(self, channel_count: int | None) -> tuple[float, ...]:
        values = check_per_channel("mean", self.mean, channel_count)
        return tuple(check_finite("mean", value) for value in values)

    def _get_stds(self, channel_count: int | None) -> tuple[float, ...]:
        values = check_per_channel("std", self.std, channel_count)
        return tuple(check_positive("std", value) for value in values)

    def get_output_format(self, pixel_format: PixelFormat) -> PixelFormat:
        if not pixel_format.dtype.is_floating_point:
            raise TypeError(
                f"{self.name} requires a floating-point input, got {pixel_format.dtype}: add"
                " ToDtype(dtype, scale=True) before it"
            )
        count = pixel_format.channel_count
        means, stds = self._get_means(count) * count, self._get_stds(count) * count
        return pixel_format._replace(
            divisors=tuple(pixel_format.divisors[c] * stds[c] for c in range(count)),
            shifts=tuple((pixel_format.shifts[c] - means[c]) / stds[c] for c in range(count)),
        )


def _parse_hole_fill(name: str, value: object) -> tuple[float, ...] | str:
    if isinstance(value, str):
        check_choice(name, value, ("random",))
        return value
    return tuple(check_number(name, number) for number in check_per_channel(name, value))


class ErasingStage(Stage):
    p: float
    value: float | Sequence[float] | str

    def get_batch_config(self) -> BatchConfig:
        raise NotImplementedError


@dataclass(frozen=True)
class Cutout(ErasingStage):
    """With probability `p`, sets `holes` boxes of side `size` to `value`, as `rk.cutout` does."""

    size: int | Sequence[int]
    holes: int = 1
    value: float | Sequence[float] | str = 0.0
    p: float = 1.0

    def _validate_fields(self) -> None:
        self._set_fields(
            size=self.get_batch_config().sides, value=_parse_hole_fill("value", self.value)
        )

    def get_batch_config(self) -> BatchConfig:
        return BatchConfig(
            holes=check_integer("holes", self.holes, 1, MAX_HOLES),
            erasing=make_erasing_config(check_fraction("p", self.p), (0.0, 0.0), (1.0, 1.0)),
            sides=check_per_axis("size", self.size, 2),
        )


@dataclass(frozen=True)
class RandomErasing(ErasingStage):
    """With probability `p`, sets a box to `value`, or with "random" to standard normal noise, as
    `rk.random_erase` does. `inplace` has no effect."""

    p: float = 0.5
    scale: Range = (0.02, 0.33)
    ratio: Range = (0.3, 3.3)
    value: float | Sequence[float] | str = 0.0
    inplace: bool = False

    def _validate_fields(self) -> None:
        self.get_batch_config()
        value = _parse_hole_fill("value", self.value)
        self._set_fields(value=value)

    @classmethod
    def from_torchvision(cls, transform: object, **overrides: object) -> Stage:
        return super().from_torchvision(transform, value=vars(transform)["value"] or "random")

    def get_batch_config(self) -> BatchConfig:
        erasing = make_erasing_config(check_fraction("p", self.p), self.scale, self.ratio)
        return BatchConfig(holes=1, erasing=erasing)


class MixingStage(Stage):
    p: float
    per_sample: bool
    num_classes: int | None  # read only by `pipeline(images, labels)`

    def _validate_fields(self) -> None:
        check_fraction("p", self.p)
        if self.num_classes is not None:
            check_integer("num_classes", self.num_classes, 1)
        self.get_mixing_config()

    def get_mixing_config(self) -> MixingConfig | None:
        raise NotImplementedError


@dataclass(frozen=True)
class MixUp(MixingStage):
    """With probability `p`, blends each sample with a partner, as `rk.mixup` does.
    `pipeline(images, labels)` needs `num_classes` to return the mixed labels, as in torchvision."""

    alpha: float = 1.0
    _: KW_ONLY
    p: float = 1.0
    per_sample: bool = False
    num_classes: int | None = None

    def get_mixing_config(self) -> MixingConfig | None:
        return make_mixing_config(check_positive("alpha", self.alpha), 0.0, self.p, 0.0)


@dataclass(frozen=True)
class CutMix(MixingStage):
    """With probability `p`, pastes a box of a partner into each sample, as `rk.cutmix` does."""

    alpha: float = 1.0
    _: KW_ONLY
    p: float = 1.0
    per_sample: bool = False
    num_classes: int | None = None

    def get_mixing_config(self) -> MixingConfig | None:
        return make_mixing_config(0.0, check_positive("alpha", self.alpha), self.p, 1.0)


@dataclass(frozen=True)
class MixUpOrCutMix(MixingStage):
    """With probability `p`, applies CutMix (with probability `switch_prob`) or MixUp. An alpha
    of 0 disables its method. `RandomChoice([MixUp(), CutMix()])` is converted to this stage."""

    mixup_alpha: float = 1.0
    cutmix_alpha: float = 1.0
    switch_prob: float = 0.5
    _: KW_ONLY
    p: float = 1.0
    per_sample: bool = False
    num_classes: int | None = None

    def get_mixing_config(self) -> MixingConfig | None:
        return make_mixing_config(self.mixup_alpha, self.cutmix_alpha, self.p, self.switch_prob)
