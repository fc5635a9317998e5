"""Derives the transforms of paired images from the images': the same geometry, scaled."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.plan_cache import MAX_PLANS
from ..ops.sample_batch import BatchConfig
from ..ops.transform_params import Program, SampledParams
from ..reference import transform_params
from ..reference.sample_batch import BatchParameters
from ..reference.transform_params import (
    FILL_COUNT,
    Instruction,
    OpConfig,
    PassParams,
    Size,
    TransformParams,
)
from .arguments import MAX_SIDE
from .geometry import is_geometric_op
from .planning import PipelinePlan, plan_pipeline
from .postprocessing import ToDtype
from .stage import Stage

_FILL_FIELDS = slice(transform_params.CONFIG_SIZE - FILL_COUNT, transform_params.CONFIG_SIZE)


class PairedPlan(NamedTuple):
    pipeline: PipelinePlan  # without pixel stages
    scale: int
    fill: float | None  # None for the images' fills


@functools.lru_cache(maxsize=MAX_PLANS)
def plan_conversions(
    stages: tuple[Stage, ...], images: PipelinePlan, dtype: torch.dtype, channel_count: int
) -> PipelinePlan:
    """Paired images are mixed like the images, and get `ToDtype` if they are integers."""
    conversions = tuple(
        stage
        for stage in stages
        if isinstance(stage, ToDtype) and stage.dtype.is_floating_point > dtype.is_floating_point
    )
    plan = plan_pipeline(conversions, dtype, channel_count, images.output.channels_last)
    return plan._replace(
        rounds_to_uint8=dtype == torch.uint8 and (images.rounds_to_uint8 or not conversions),
        batch_config=BatchConfig(mixing=images.batch_config.mixing),
    )


def check_scale(stages: tuple[Stage, ...], programs: tuple[Program, ...], scale: int) -> None:
    for stage in stages if scale > 1 else ():
        for leaf in stage.get_leaves():
            if getattr(leaf, "padding_mode", None) == "reflect":
                raise ValueError(
                    f'{leaf.name}\'s padding_mode must not be "reflect" if paired_images has'
                    f' another scale, {scale}: the mirror axes would differ. Use "symmetric"'
                )
    max_side = max(max(size) for program in programs for size in program.pass_sizes)
    if max_side * scale > MAX_SIDE:
        raise ValueError(
            f"paired_images must have sides of at most {MAX_SIDE} after every stage, got"
            f" {max_side * scale}"
        )


@functools.cache  # never evicts, because a CUDA graph may read the tables
def _get_scale_factors(scale: int, device: torch.device) -> tuple[Tensor, ...]:
    """Returns the factor of each field of an instruction, and of a pass."""
    one, size = 1.0, Size(scale, scale)
    matrix = one, one, scale, one, one, scale, 1 / scale, 1 / scale, one
    config = dict.fromkeys(OpConfig._fields, one) | {"size": size, "fill": (one,) * FILL_COUNT}
    pass_params = dict.fromkeys(PassParams._fields, one) | {
        "matrix": matrix[:6],
        "window": (scale,) * 4,
        "resampled_size": size,
        "output_size": size,
    }
    factors = transform_params.flatten_record((*config.values(), matrix, *pass_params.values()))
    table = torch.tensor(factors, dtype=torch.float32, device=device)
    return table.tensor_split([len(transform_params.flatten_record(Instruction()))])


def _upsample_fields(fields: Tensor, sizes: Tensor, scale: int) -> Tensor:
    """Interpolates each field within its own size; the padding beyond that is uninitialized."""
    for axis, dim in enumerate((2, 3)):
        length, shape = fields.shape[dim], [len(fields), 1, 1, 1]
        shape[dim] = length * scale
        centers = (torch.arange(length * scale, device=fields.device) + 0.5) / scale - 0.5
        last = (sizes[:, axis, None].nan_to_num() - 1).clamp(0, length - 1)
        positions = centers.clamp(min=0).minimum(last).view(shape)
        low, high = (
            fields.take_along_dim(index.long(), dim) for index in (positions, positions.ceil())
        )
        fields = low.lerp(high, positions.frac())
    return fields * scale


def scale_params(
    plan: PairedPlan, program: Program, params: SampledParams, frame_count: int
) -> tuple[Program, SampledParams]:
    """Returns the arguments that render the paired images of `program`'s samples."""
    (instructions, passes, fields), scale = params.transforms, plan.scale
    if fields.numel() and scale > 1:
        fields = _upsample_fields(fields, instructions[:, program.elastic_slot, 1:3], scale)
    instruction_factors, pass_factors = _get_scale_factors(scale, passes.device)
    is_geometric = is_geometric_op(instructions[..., :1])
    instructions = torch.where(is_geometric, instructions * instruction_factors, 0)
    if plan.fill is not None:
        instructions[..., _FILL_FIELDS] = plan.fill
    statistics = params.statistics
    stored_frames = len(passes) * frame_count if len(statistics) else 0
    pass_sizes = tuple(Size(height * scale, width * scale) for height, width in program.pass_sizes)
    return program._replace(pass_sizes=pass_sizes), params._replace(
        transforms=TransformParams(instructions, passes * pass_factors, fields),
        statistics=statistics.new_empty((stored_frames, *statistics.shape[1:])),
    )


def scale_batch_params(batch: BatchParameters, scale: int) -> BatchParameters:
    """Keeps the mixing, and omits the holes and the moves."""
    holes = batch.holes.new_empty((len(batch.holes), 0, 2, 2))
    return batch._replace(mix_boxes=batch.mix_boxes * scale, holes=holes, moves=batch.moves[:0])
