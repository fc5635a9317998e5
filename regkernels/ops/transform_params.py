"""Samples the transform parameters of an input pipeline, and renders images and masks with them.

These are not torch.library ops, because their tables are built in Python, outside compiled graphs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.types import Key, Offset, to_key_tensor
from ..backends import get_kernels
from ..reference import render as reference_render
from ..reference import stream, transform_params
from ..reference.cutmix import paste
from ..reference.cutout import make_box_mask
from ..reference.erase import make_channel_tensor
from ..reference.sample_batch import BatchParameters
from ..reference.transform_params import Border, Size, TransformParams
from .augment import OutputSpec
from .mixup import MAX_RANKED_IN_KERNEL
from .sample_batch import STREAM_OFFSETS, BatchConfig, allocate_parameters, sample_batch_parameters
from .samples import Samples

_FIELD_ALIGNMENT = 16  # in floats: the CPU kernel writes each row of a field in full vectors
_HISTOGRAM_BINS = 256
_INTEGER_DTYPES_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Program(NamedTuple):
    """A pipeline for specific input sizes, as reference/transform_params.py describes it."""

    options: Tensor  # float64[rows, OPTION_SIZE]
    slots: Tensor  # int64[N or 1, slots, 6]
    pass_sizes: tuple[Size, ...]  # the maximum output size of each pass; the last is exact
    elastic_slot: int  # 0 if there is none
    field_size: Size  # the maximum size of an elastic field
    first_sample: int  # the index of the program's first sample in the call's list
    mixes_chains: bool = False  # whether it has AugMix's instructions


class SampledParams(NamedTuple):
    transforms: TransformParams
    batch: BatchParameters
    statistics: Tensor  # int64[N * T, passes - 1, 3, 256]: accumulators for the GPU kernels


def _stores_intermediates(device: torch.device) -> bool:
    """Returns whether each pass is a separate launch that writes its result to global memory."""
    return not hasattr(get_kernels(device, "render"), "softmax_dropout")


def sample_params(
    program: Program, key: Key, images: Samples, config: BatchConfig
) -> SampledParams:
    """Samples the transforms of `images`, and the batch parameters that `config` describes."""
    options, slots, pass_sizes, elastic_slot, (height, width), first_sample, _ = program
    sample_count, pass_count, size = len(images.items), len(pass_sizes), pass_sizes[-1]
    shapes = (
        (slots.shape[1], transform_params.INSTRUCTION_SIZE),
        (pass_count, transform_params.PASS_PARAMS_SIZE),
        (2, height, width + -width % _FIELD_ALIGNMENT),
    )
    out = TransformParams(
        *[options.new_empty((sample_count, *shape), dtype=torch.float32) for shape in shapes]
    )
    stored_frames = sample_count * images.first.shape[-4] * _stores_intermediates(options.device)
    statistics = slots.new_empty((stored_frames, pass_count - 1, 3, _HISTOGRAM_BINS))
    noise_offset = Offset(stream.ELASTIC + first_sample * transform_params.NOISE_POSITIONS)
    kernels = get_kernels(options.device, "sample_pipeline_params")
    is_fused = kernels and not config.moving and sample_count <= MAX_RANKED_IN_KERNEL
    fused = config if is_fused else BatchConfig()
    batch = allocate_parameters(key, sample_count if is_fused else 0, len(size), fused)
    if kernels:
        kernels.sample_pipeline_params(
            *(*out, statistics, options, slots, key, elastic_slot, noise_offset, *batch, size),
            *(fused.mixing or (), fused.per_sample, fused.erasing or (), fused.sides),
            STREAM_OFFSETS,
        )
    elif sample_count:
        transform_params.sample_params(out, options, slots, to_key_tensor(key), noise_offset)
    if not is_fused:
        batch = sample_batch_parameters(key, (sample_count, 1, *size), config)
    return SampledParams(out, batch, statistics)


def can_render(output: OutputSpec, device: torch.device) -> bool:
    """Returns whether `render` should write `output` directly.

    The CPU interleaves bytes faster than floats, so it leaves channels-last to postprocessing.
    """
    if output.dtype == torch.float64:
        return False
    return _stores_intermediates(device) or not output.channels_last


def render(
    images: Samples,
    program: Program,
    params: SampledParams,
    rounds_to_uint8: bool,
    output: OutputSpec,
) -> Tensor:
    """Returns N * T, C, H, W, with one channel for each of `output.scales`."""
    x, sample_count = images.first, len(images.items)
    *intermediate_sizes, size = program.pass_sizes
    (frame_count, channel_count), scales, shifts = x.shape[-4:-2], output.scales, output.shifts
    memory_format = torch.channels_last if output.channels_last else torch.contiguous_format
    shape = sample_count * frame_count, len(scales), *size
    out = torch.empty(shape, dtype=output.dtype, device=x.device, memory_format=memory_format)
    videos = out.view(sample_count, frame_count, *shape[1:])
    if kernels := get_kernels(x.device, "render"):
        max_size = [max(sides) for sides in zip(Size(0, 0), *intermediate_sizes, strict=True)]
        buffer_count = 4 if program.mixes_chains else min(len(intermediate_sizes), 2)
        scratch_shape = buffer_count, len(params.statistics), channel_count, *max_size
        scratch = x.new_empty(scratch_shape, dtype=torch.float32)
        affine = (scales, shifts) if set(scales) != {1} or any(shifts) else ((), ())
        kernels.render(
            *(videos, images.base, images.build_layout_table(), channel_count, *params.transforms),
            *(scratch, params.statistics, rounds_to_uint8, *affine),
        )
        return out
    with torch.autocast(x.device.type, enabled=False):
        for sample, frames in enumerate(images.unbind()):
            unpacked = reference_render.unpack_sample(params.transforms, sample)
            image = reference_render.render(frames, unpacked)[:, : len(scales)]
            image = image.clamp(0, 255).round() if rounds_to_uint8 else image
            image = image * make_channel_tensor(scales, image) + make_channel_tensor(shifts, image)
            videos[sample] = image
    return out


def _view_as_integers(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGER_DTYPES_BY_SIZE[tensor.element_size()])


def _to_bits(value: float, dtype: torch.dtype) -> int:
    return int(_view_as_integers(torch.tensor(value, dtype=dtype, device="cpu")))


def apply_boxes(mask: Tensor, batch: BatchParameters, hole_fill: float | None) -> Tensor:
    """Fills the holes of `mask`, unless `hole_fill` is None, and then pastes CutMix's boxes."""
    out = _view_as_integers(mask)
    if hole_fill is not None:
        is_erased = make_box_mask(batch.holes, mask.shape[-2:])
        out = out.masked_fill(is_erased, _to_bits(hole_fill, mask.dtype))
    return paste(out, out, batch.perm, batch.mix_boxes).view(mask.dtype)


def render_mask(
    masks: Samples, program: Program, params: SampledParams, fill: float, erases: bool
) -> Tensor:
    """Returns N, K, H, W from masks of one frame. With `erases`, holes also get `fill`."""
    mask, batch, fill_bits = masks.first, params.batch, _to_bits(fill, masks.first.dtype)
    out = mask.new_empty((len(masks.items), mask.shape[-3], *program.pass_sizes[-1]))
    out_bits = _view_as_integers(out)
    if kernels := get_kernels(mask.device, "render_mask"):
        holes = batch.holes if erases else batch.holes.new_empty((len(out), 0, 2, 2))
        kernels.render_mask(
            *(out_bits, _view_as_integers(masks.base), masks.build_layout_table()),
            *(*params.transforms, batch.perm, batch.mix_boxes, holes),
            *(fill_bits, mask.element_size()),
        )
        return out
    for sample, item in enumerate(masks.unbind()):
        unpacked = reference_render.unpack_sample(params.transforms, sample)
        out_bits[sample] = reference_render.render_mask(
            _view_as_integers(item[0]), unpacked, fill_bits
        )
    return apply_boxes(out, batch, fill if erases else None)


def find_filled(masks: Samples, program: Program, params: SampledParams, first_slot: int) -> Tensor:
    """Returns bool[N, 1, H, W]: the pixels that are filled by a slot at or after `first_slot`."""
    instructions = params.transforms.instructions.clone()
    instructions[:, :first_slot, transform_params.BORDER_INDEX] = int(Border.EDGE)
    params = params._replace(transforms=params.transforms._replace(instructions=instructions))
    # With zero strides, every sample reads the same element whatever its size.
    zeros = masks.first.new_zeros((), dtype=torch.bool)
    max_side = 1 << transform_params.SIDE_BITS
    unfilled = Samples(zeros.expand(len(masks.items), 1, 1, max_side, max_side))
    return render_mask(unfilled, program, params, True, erases=False)
