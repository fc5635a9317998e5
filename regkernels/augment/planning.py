"""Analyzes a list of stages: their order, the pixel format at each, and the output's format."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.checks import check_per_channel
from .._utils.plan_cache import MAX_PLANS
from ..ops.augment import OutputSpec
from ..ops.cutout import check_fill
from ..ops.sample_batch import BatchConfig, MoveConfig
from ..reference.transform_params import Floats, Size, get_max_value
from .colors import ColorStage
from .crops import RandomCrop, RandomHorizontalFlip, RandomQuarterTurns
from .postprocessing import ErasingStage, MixingStage, Normalize
from .stage import PixelFormat, PixelStage, Stage
from .warps import ElasticTransform


class BoundStage(NamedTuple):
    stage: PixelStage
    input_format: PixelFormat


class PipelinePlan(NamedTuple):
    """The part of a pipeline's configuration that is independent of the image sizes."""

    pixel_stages: tuple[BoundStage, ...]
    channel_count: int  # that the kernels read: one channel is expanded for Grayscale(3)
    rounds_to_uint8: bool  # whether the last pixel stage outputs uint8
    batch_config: BatchConfig
    output: OutputSpec
    outputs_uint16: bool  # if so, the kernels write float32, which `convert_output` converts
    mixes_chains: bool  # whether any stage is AugMix

    @property
    def untracked_stage(self) -> str | None:
        """The name of a stage whose geometry a mask or another target cannot follow, if any."""
        return "AugMix" if self.mixes_chains else None


def _get_order_conflict(earlier: Stage, later: Stage) -> str | None:
    match earlier, later:
        case ErasingStage() | MixingStage(), PixelStage():
            return "erasing and mixing must follow all geometric and color stages"
        case ErasingStage() | MixingStage(), ErasingStage():
            return "a pipeline supports one erasing stage, which must precede mixing"
        case MixingStage(), MixingStage():
            return "a pipeline supports one mixing stage; use RandomChoice for MixUp or CutMix"
        case Normalize(), ColorStage():
            return "it requires unnormalized pixel values in [0, 1] or [0, 255]"
        case ErasingStage(value="random"), Normalize():
            return 'value="random" writes standard normal noise, which must not be normalized'
        case ElasticTransform(), ElasticTransform():
            return "a pipeline supports one ElasticTransform"
    return None


def check_stage_order(stages: Sequence[Stage], labels: Sequence[str]) -> None:
    """`labels` has each stage's position in the user's list, for the error message."""
    leaves = [(index, leaf) for index, stage in enumerate(stages) for leaf in stage.get_leaves()]
    for position, (index, stage) in enumerate(leaves):
        for earlier_index, earlier in leaves[:position]:
            if reason := _get_order_conflict(earlier, stage):
                raise ValueError(
                    f"{labels[index]} ({stage.name}) must not follow {labels[earlier_index]}"
                    f" ({earlier.name}): {reason}"
                )


def _convert_hole_fills(
    stage: ErasingStage, stage_format: PixelFormat, output_format: PixelFormat
) -> Floats:
    """Returns the erased value of each channel in the output's units, or () for noise."""
    if stage.value == "random":
        if not stage_format.dtype.is_floating_point:
            raise TypeError(
                f'{stage.name} with value="random" requires a floating-point input, got'
                f" {stage_format.dtype}: add ToDtype before it"
            )
        return ()
    count = stage_format.channel_count
    values = check_per_channel("value", stage.value, count)
    fills = tuple(check_fill(value, stage_format.dtype) for value in values)
    divisors, shifts = output_format.divisors, output_format.shifts
    if (stage_format.divisors, stage_format.shifts) == (divisors, shifts):
        return (fills * count)[:count]
    rows = zip(stage_format.to_input_units(fills), divisors, shifts, strict=True)
    return tuple(value / divisor + shift for value, divisor, shift in rows)


@functools.lru_cache(maxsize=MAX_PLANS)
def plan_pipeline(
    stages: tuple[Stage, ...], dtype: torch.dtype, channel_count: int, channels_last: bool
) -> PipelinePlan:
    max_value = get_max_value(dtype)
    pixel_format = PixelFormat(max_value, dtype, (1.0,) * channel_count, (0.0,) * channel_count)
    pixel_stages, config, erasing = [], BatchConfig(), None
    for stage in stages:
        input_format, pixel_format = pixel_format, stage.get_output_format(pixel_format)
        channel_count = max(channel_count, pixel_format.channel_count)
        if isinstance(stage, PixelStage):
            pixel_stages.append(BoundStage(stage, input_format))
        elif isinstance(stage, ErasingStage):
            config, erasing = stage.get_batch_config(), (stage, pixel_format)
        elif isinstance(stage, MixingStage):
            config = config._replace(
                mixing=stage.get_mixing_config(), per_sample=bool(stage.per_sample)
            )
    rendered_dtype = pixel_stages[-1].input_format.dtype if pixel_stages else dtype
    outputs_uint16 = pixel_format.dtype == torch.uint16
    output = OutputSpec(
        scales=tuple(1 / divisor for divisor in pixel_format.divisors),
        shifts=pixel_format.shifts,
        fills=_convert_hole_fills(*erasing, pixel_format) if erasing else (),
        channels_last=channels_last,
        dtype=torch.float32 if outputs_uint16 else pixel_format.dtype,
    )
    rounds_to_uint8 = rendered_dtype == torch.uint8
    mixes_chains = any(leaf.mixes_chains for stage in stages for leaf in stage.get_leaves())
    return PipelinePlan(
        tuple(pixel_stages),
        channel_count,
        rounds_to_uint8,
        config,
        output,
        outputs_uint16,
        mixes_chains,
    )


def convert_output(x: Tensor, plan: PipelinePlan) -> Tensor:
    """Converts the kernels' result, which it may overwrite, to the pipeline's output dtype."""
    if not plan.outputs_uint16:
        return x
    return x.clamp_(0, get_max_value(torch.uint16)).round_().to(torch.uint16)


@functools.lru_cache(maxsize=MAX_PLANS)
def match_moves(pixel_stages: tuple[BoundStage, ...], size: Size) -> MoveConfig | None:
    """Matches BatchAugment's padded crop, flip and quarter turns, each optional, in that order.

    The postprocessing kernel applies those while it reads, so they need no rendering pass.
    """
    remaining, padding, flip_prob, quarter_turns = list(pixel_stages), 0, 0.0, 0.0
    if remaining and isinstance(crop := remaining[0].stage, RandomCrop):
        margin = crop.get_zero_padding(size, remaining.pop(0).input_format)
        if margin is None or margin < 0:
            return None
        padding = margin
    if remaining and isinstance(flip := remaining[0].stage, RandomHorizontalFlip):
        flip_prob, remaining = flip.p, remaining[1:]
    is_square = size.height == size.width
    if remaining and isinstance(remaining[0].stage, RandomQuarterTurns) and is_square:
        quarter_turns, remaining = 1.0, remaining[1:]
    return None if remaining else MoveConfig(float(padding), flip_prob, quarter_turns)
