"""Launches the kernels of one pipeline call."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.types import Key
from ..ops import transform_params
from ..ops.augment import OutputSpec, postprocess_batch
from ..ops.sample_batch import BatchConfig, MoveConfig, sample_batch_parameters
from ..ops.transform_params import Program, SampledParams
from ..reference.sample_batch import BatchParameters
from . import paired
from .chunks import get_chunk_samples
from .inputs import ValidatedBatch, prepare_for_kernels
from .masks import MaskPlan, convert_mask, render_instance_masks, render_mask
from .paired import PairedPlan
from .planning import PipelinePlan, convert_output


class CallPlan(NamedTuple):
    pipeline: PipelinePlan
    images: ValidatedBatch
    moves: MoveConfig | None  # set if the postprocessing kernel can apply all of the geometry
    programs: tuple[Program, ...] = ()  # one per chunk of samples; none with `moves` and no target
    is_ragged: bool = False  # whether the outputs have different sizes
    mask: tuple[ValidatedBatch, MaskPlan] | None = None
    paired_images: tuple[ValidatedBatch, PairedPlan] | None = None


class PipelineOutputs(NamedTuple):
    """Each list has one tensor, or one for each run of samples with equal output shapes."""

    images: list[Tensor]  # n * T, C, H, W
    masks: list[Tensor]  # n, K, H, W
    paired_images: list[Tensor]  # n * T, C, H, W
    batch_params: BatchParameters


class _Chunk(NamedTuple):
    samples: range
    program: Program
    params: SampledParams


def _get_render_output(plan: PipelinePlan, device: torch.device) -> OutputSpec:
    """Returns `plan.output`, or an unnormalized intermediate if postprocessing must follow."""
    config = plan.batch_config
    if not (config.erasing or config.mixing) and transform_params.can_render(plan.output, device):
        return plan.output
    count, dtype = len(plan.output.scales), torch.uint8 if plan.rounds_to_uint8 else torch.float32
    return OutputSpec((1.0,) * count, (0.0,) * count, (), False, dtype)


def _concatenate(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _render_images(
    images: ValidatedBatch,
    plan: PipelinePlan,
    chunks: list[_Chunk],
    batch_params: BatchParameters | None,
    key: Key,
) -> list[Tensor]:
    """Returns one tensor, or one per chunk if `batch_params` is None."""
    samples = prepare_for_kernels(images, plan.channel_count)
    output = _get_render_output(plan, key.device)
    parts = [
        transform_params.render(
            samples.select(indices), program, params, plan.rounds_to_uint8, output
        )
        for indices, program, params in chunks
    ]
    if batch_params is None:
        pairs = list(zip(parts, [chunk.params.batch for chunk in chunks], strict=True))
    else:
        pairs = [(_concatenate(parts), batch_params)]
    outputs = [
        x if output is plan.output else postprocess_batch(x, params, key, plan.output)
        for x, params in pairs
    ]
    return [convert_output(x, plan) for x in outputs]


def _render_masks(
    masks: ValidatedBatch,
    plan: MaskPlan,
    chunks: list[_Chunk],
    batch_params: BatchParameters,
    is_ragged: bool,
) -> list[Tensor]:
    parts = []
    for indices, program, params in chunks:
        samples = masks.samples.select(indices)
        if len(masks.leading_shapes) > 1:
            holes = batch_params.holes[indices.start : indices.stop]
            parts += render_instance_masks(samples, plan, program, params, holes)
        else:
            parts.append(render_mask(samples, plan, program, params))
    if len(chunks) > 1 and len(masks.leading_shapes) == 1 and not is_ragged:
        # CutMix's partner can be in another chunk.
        parts = [transform_params.apply_boxes(torch.cat(parts), batch_params, plan.hole_fill)]
    return [convert_mask(part, plan.dtypes_after) for part in parts]


def _render_paired_images(
    images: ValidatedBatch,
    plan: PairedPlan,
    chunks: list[_Chunk],
    batch_params: BatchParameters | None,
    key: Key,
) -> list[Tensor]:
    frame_count = images.samples.first.shape[-4]
    scaled_chunks = [
        _Chunk(indices, *paired.scale_params(plan, program, params, frame_count))
        for indices, program, params in chunks
    ]
    batch_params = batch_params and paired.scale_batch_params(batch_params, plan.scale)
    return _render_images(images, plan.pipeline, scaled_chunks, batch_params, key)


def execute(call: CallPlan, key: Key) -> PipelineOutputs:
    plan, samples, sample_count = call.pipeline, call.images.samples, call.images.sample_count
    config = plan.batch_config._replace(moving=call.moves if plan.pixel_stages else None)
    chunks, chunk_config = [], config if len(call.programs) == 1 else BatchConfig()
    for program in call.programs:
        indices = get_chunk_samples(call.programs, program, sample_count)
        params = transform_params.sample_params(program, key, samples.select(indices), chunk_config)
        chunks.append(_Chunk(indices, program, params))
    if len(chunks) == 1:
        batch_params = chunks[0].params.batch
    else:
        size = call.programs[0].pass_sizes[-1] if call.programs else call.images.sizes[0]
        batch_params = sample_batch_parameters(key, (sample_count, 1, *size), config)
    shared_params = None if call.is_ragged else batch_params
    if call.moves:
        x = [postprocess_batch(samples.first.flatten(0, 1), batch_params, key, plan.output)]
    else:
        x = _render_images(call.images, plan, chunks, shared_params, key)
    masks = _render_masks(*call.mask, chunks, batch_params, call.is_ragged) if call.mask else []
    paired_images = []
    if call.paired_images:
        paired_images = _render_paired_images(*call.paired_images, chunks, shared_params, key)
    return PipelineOutputs(x, masks, paired_images, batch_params)
