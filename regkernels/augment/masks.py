"""Determines the fills and the dtype of a segmentation mask, and renders the mask."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.checks import check_number, to_python_value
from .._utils.plan_cache import MAX_PLANS
from ..ops import transform_params
from ..ops.samples import Samples
from ..ops.transform_params import Program, SampledParams
from ..reference.transform_params import TransformParams
from .postprocessing import ToDtype
from .stage import Fills, PixelStage, Stage


class MaskPlan(NamedTuple):
    fills: tuple[tuple[int, float], ...]  # (first slot, fill), for each change of the fill
    hole_fill: float | None  # None if erasing leaves the mask unchanged
    dtypes_before: tuple[torch.dtype, ...]  # conversions before rendering
    dtypes_after: tuple[torch.dtype, ...]


def check_mask_fill(value: object, name: str = "mask_fill") -> float | None:
    """Returns a Python number or None. An integer stays exact."""
    if value is None:
        return None
    check_number(name, value)
    number: float = to_python_value(name, value)
    return number


def get_explicit_fill(stages: Sequence[Stage], mask_fill: float | None) -> float | None:
    """Returns `mask_fill` or the `tv_tensors.Mask` entry of a stage's fill dictionary, if any."""
    fills = [getattr(leaf, "fill", None) for stage in stages for leaf in stage.get_leaves()]
    candidates = {fill.mask for fill in fills if isinstance(fill, Fills)} | {mask_fill}
    values = sorted(value for value in candidates if value is not None)
    if len(values) > 1:
        raise ValueError(
            f"mask_fill and the stages' tv_tensors.Mask fills must all be equal, got {values}"
        )
    return values[0] if values else None


def is_representable(value: float, dtype: torch.dtype) -> bool:
    """An integer may be a label, so it must be exact in a floating-point dtype too."""
    if dtype == torch.bool:
        return value in (0, 1)
    if not dtype.is_floating_point:
        return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)
    if not math.isfinite(value):
        return True
    rounded = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()
    return rounded == value if value == int(value) else math.isfinite(rounded)


def _get_default_fill(stage: PixelStage, dtype: torch.dtype) -> float:
    """As in torchvision, a stage's fill also applies to the mask."""
    fill = stage.get_fill()
    assert fill is not None
    values = fill.others if isinstance(fill, Fills) else fill
    if len(set(values)) > 1 or not is_representable(values[0], dtype):
        raise ValueError(
            f"mask_fill must be given, because {stage.name}'s fill, {values}, is not a single value"
            f" of the mask's dtype, {dtype}"
        )
    return values[0]


@functools.lru_cache(maxsize=MAX_PLANS)
def plan_mask(
    stages: tuple[Stage, ...],
    filling_stages: tuple[tuple[int, PixelStage], ...],
    mask_fill: float | None,
    input_dtype: torch.dtype,
) -> MaskPlan:
    """`filling_stages` has (slot index, stage) for each slot that can write a fill."""
    conversions = tuple(
        stage.mask_dtype for stage in stages if isinstance(stage, ToDtype) and stage.mask_dtype
    )
    output_dtype = conversions[-1] if conversions else input_dtype
    fills: list[tuple[int, float]] = []
    if (explicit_fill := get_explicit_fill(stages, mask_fill)) is None:
        for slot, stage in filling_stages:
            fill = _get_default_fill(stage, output_dtype)
            if not fills or fill != fills[-1][1]:
                fills.append((slot, fill))
    elif is_representable(explicit_fill, output_dtype):
        fills.append((0, explicit_fill))
    else:
        raise ValueError(
            f"mask_fill must be representable in the output mask's dtype, {output_dtype}, got"
            f" {explicit_fill}; ToDtype's mask_dtype converts the mask"
        )
    # Converting the output is usually cheaper, but only valid if that preserves the fills.
    dtypes = input_dtype, *conversions
    if all(is_representable(fill, dtype) for _, fill in fills for dtype in dtypes):
        return MaskPlan(tuple(fills) or ((0, 0),), mask_fill, (), conversions)
    return MaskPlan(tuple(fills), mask_fill, conversions, ())


def convert_mask(mask: Tensor, dtypes: Sequence[torch.dtype]) -> Tensor:
    for dtype in dtypes:
        mask = mask.to(dtype)
    return mask


def render_mask(masks: Samples, plan: MaskPlan, program: Program, params: SampledParams) -> Tensor:
    """Returns N, K, H, W, before the conversions in `plan.dtypes_after`."""
    if plan.dtypes_before:
        masks = masks.map(lambda mask: convert_mask(mask, plan.dtypes_before))
    if not (mask := masks.first).shape[-3]:
        return mask.new_empty((len(masks.items), 0, *program.pass_sizes[-1]))
    (_, first_fill), *later_fills = plan.fills
    erases = plan.hole_fill is not None
    out = transform_params.render_mask(masks, program, params, first_fill, erases)
    for first_slot, fill in later_fills:
        is_filled = transform_params.find_filled(masks, program, params, first_slot)
        if out.dtype == torch.uint16:  # which masked_fill_ does not support
            out.view(torch.int16).masked_fill_(is_filled, (int(fill) ^ 0x8000) - 0x8000)
        else:
            out.masked_fill_(is_filled, fill)
    return out


def render_instance_masks(
    masks: Samples, plan: MaskPlan, program: Program, params: SampledParams, holes: Tensor
) -> list[Tensor]:
    """Returns 1, K, H, W for each sample of a list in which K differs, with one launch each."""
    outputs, perm = [], holes.new_zeros(1)
    for sample, mask in enumerate(masks.items):
        rows = slice(sample, sample + 1)
        batch = params.batch._replace(
            perm=perm, mix_boxes=params.batch.mix_boxes[rows], holes=holes[rows]
        )
        transforms = TransformParams(*[table[rows] for table in params.transforms])
        sample_params = params._replace(transforms=transforms, batch=batch)
        outputs.append(render_mask(Samples([mask], (1, len(mask))), plan, program, sample_params))
    return outputs
