"""The op that implements rk.nn.BatchAugment and the postprocessing of rk.augment.Compose."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch.keys import new_key, resolve_key
from .._dispatch.operator import Operator
from .._utils import spatial
from .._utils.checks import (
    FLOAT_DTYPES,
    IMAGE_DTYPES,
    check_choice,
    check_finite,
    check_fraction,
    check_integer,
    check_no_grad,
    check_per_axis,
    check_per_channel,
    check_positive,
    check_tensor,
)
from .._utils.layout import CONTIGUOUS, empty_in_order, get_channels_last_order, get_memory_order
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Key, to_optional_key_tensor
from ..backends import Kernels
from ..reference import stream
from ..reference.sample_batch import BatchParameters
from .cutout import MAX_HOLES
from .erase import Fill, check_fills
from .mixup import Mixed
from .sample_batch import (
    BatchConfig,
    MoveConfig,
    make_erasing_config,
    make_mixing_config,
    sample_batch_parameters,
)

MAX_CHANNELS = 64  # the GPU kernel unrolls its loop over the channels
MEMORY_FORMATS = (torch.preserve_format, torch.contiguous_format, torch.channels_last)


class OutputSpec(NamedTuple):
    """The output is `x * scales + shifts`. Holes get `fills`, or noise if `fills` is empty."""

    scales: tuple[float, ...]
    shifts: tuple[float, ...]
    fills: tuple[float, ...]
    channels_last: bool
    dtype: torch.dtype


class AugmentArgs(NamedTuple):
    x: Tensor
    params: BatchParameters
    key: Key | None
    output: OutputSpec


class _Augment(Operator[AugmentArgs, Tensor]):
    name = "augment"

    def allocate(self, args: AugmentArgs) -> Tensor:
        order = get_channels_last_order(4) if args.output.channels_last else CONTIGUOUS
        return empty_in_order(args.x, order, args.output.dtype)

    def launch(self, kernels: Kernels, out: Tensor, args: AugmentArgs) -> None:
        x, params, key, output = args
        kernels.augment(
            out,
            x,
            params.perm,
            params.weights,
            params.mix_boxes,
            params.holes,
            params.moves,
            key,
            output.scales,
            output.shifts,
            output.fills,
            output.channels_last,
            stream.ERASING_NOISE,
        )

    def compute_reference(self, args: AugmentArgs) -> Tensor:
        x, params, key, output = args
        return reference.augment(
            x,
            params.perm,
            params.weights,
            params.mix_boxes,
            params.holes,
            params.moves,
            to_optional_key_tensor(key),
            *output,
        )


augment_op = _Augment()


class BatchAugmentOptions(NamedTuple):
    """The unvalidated arguments of `rk.nn.BatchAugment`."""

    mean: float | Sequence[float]
    std: float | Sequence[float]
    padding: int
    flip: float
    quarter_turns: bool
    cutout: int | Sequence[int] | None
    holes: int
    erase_prob: float | None
    erase_scale: tuple[float, float]
    erase_ratio: tuple[float, float]
    fill: Fill
    mixup_alpha: float
    cutmix_alpha: float
    mix_prob: float
    switch_prob: float
    per_sample: bool
    dtype: torch.dtype
    format_index: int  # into MEMORY_FORMATS, because a torch.memory_format cannot be pickled

    def get_batch_config(self) -> BatchConfig:
        padding = check_integer("padding", self.padding, 0, 2**20)
        flip = check_fraction("flip", self.flip)
        moving = MoveConfig(float(padding), flip, float(bool(self.quarter_turns)))
        sides = () if self.cutout is None else check_per_axis("cutout", self.cutout, 2)
        erase_prob = check_fraction(
            "erase_prob", float(bool(sides)) if self.erase_prob is None else self.erase_prob
        )
        erases, mix_prob = bool(erase_prob or sides), check_fraction("mix_prob", self.mix_prob)
        return BatchConfig(
            mixing=make_mixing_config(
                self.mixup_alpha, self.cutmix_alpha, mix_prob, self.switch_prob
            ),
            per_sample=bool(self.per_sample),
            holes=check_integer("holes", self.holes, 1, MAX_HOLES if sides else 1) if erases else 0,
            erasing=make_erasing_config(erase_prob, self.erase_scale, self.erase_ratio)
            if erases
            else None,
            sides=sides,
            moving=moving if padding or flip or self.quarter_turns else None,
        )

    def get_channel_values(self, channel_count: int | None) -> tuple[tuple[float, ...], ...]:
        """Returns (mean, std, fills), each with one value or one per channel. Noise has no
        fills."""
        check_choice("dtype", self.dtype, FLOAT_DTYPES)
        return (
            tuple(
                check_finite("mean", m) for m in check_per_channel("mean", self.mean, channel_count)
            ),
            tuple(
                check_positive("std", s) for s in check_per_channel("std", self.std, channel_count)
            ),
            check_fills(self.fill, channel_count, self.dtype),
        )


def check_not_mask(name: str, images: Tensor) -> None:
    """Interpolating, blending or normalizing a mask would produce labels that do not exist."""
    if spatial.get_tv_tensor_name(images) == "Mask":
        raise TypeError(
            f"{name} must be images or videos, got a tv_tensors.Mask: pass it as mask= to"
            " rk.augment.Compose, rk.nn.BatchAugment or rk.cutmix"
        )


class _Plan(NamedTuple):
    config: BatchConfig
    output: OutputSpec


@cache_by_signature
def _make_plan(x: Tensor, options: BatchAugmentOptions, training: bool) -> _Plan:
    check_no_grad("x", check_tensor("x", x, IMAGE_DTYPES))
    check_not_mask("x", x)
    spatial.check_is_batch(x)
    if x.dim() != 4 or not 1 <= x.shape[1] <= MAX_CHANNELS:
        raise ValueError(
            f"x must be N, C, H, W with 1 to {MAX_CHANNELS} channels, got {tuple(x.shape)}"
        )
    channel_count, config = x.shape[1], options.get_batch_config() if training else BatchConfig()
    channel_values = options.get_channel_values(channel_count)
    if (
        spatial.is_likely_nhwc(x.shape)
        and not spatial.get_tv_tensor_name(x)
        and all(len(values) <= 1 for values in channel_values)
    ):
        raise ValueError(
            f"x must be N, C, H, W, and {tuple(x.shape)} looks like N, H, W, C: permute it, or give"
            f" a mean for each of its {channel_count} channels"
        )
    if training and options.quarter_turns and x.shape[2] != x.shape[3]:
        raise ValueError(f"x must be square for quarter_turns, got {tuple(x.shape)}")
    mean, std, fills = ((values * channel_count)[:channel_count] for values in channel_values)
    max_value = 255 if x.dtype == torch.uint8 else 1
    memory_format = MEMORY_FORMATS[options.format_index]
    is_channels_last = memory_format == torch.preserve_format and get_memory_order(x)[-1:] == (1,)
    output = OutputSpec(
        scales=tuple(1 / (max_value * s) for s in std),
        shifts=tuple(-m / s for m, s in zip(mean, std, strict=True)),
        fills=fills,
        channels_last=is_channels_last or memory_format == torch.channels_last,
        dtype=options.dtype,
    )
    return _Plan(config, output)


def postprocess_batch(x: Tensor, params: BatchParameters, key: Key, output: OutputSpec) -> Tensor:
    """Crops, flips, rotates, normalizes, erases and mixes images N, C, H, W in one kernel."""
    dtype, has_noise = output.dtype, not output.fills and params.holes.shape[1] > 0
    if torch.float64 in (x.dtype, dtype):  # the kernels do not mix float64 with other dtypes
        x, output = x.double(), OutputSpec(*output[:-1], torch.float64)
    out = augment_op(AugmentArgs(x, params, key if has_noise else None, output))
    return out if out.dtype == dtype else out.to(dtype)


def batch_augment(
    x: Tensor, options: BatchAugmentOptions, training: bool, key: Tensor | None
) -> Mixed:
    config, output = _make_plan(x, options, training)
    is_random = config.moving or config.erasing or config.mixing
    resolved_key = resolve_key(key, x.device) if is_random else new_key(0, device=x.device)
    params = sample_batch_parameters(resolved_key, x.shape, config)
    return Mixed(
        spatial.restore_tv_tensor_type(postprocess_batch(x, params, resolved_key, output), x),
        params.perm,
        params.lam,
    )
