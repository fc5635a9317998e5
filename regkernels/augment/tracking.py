"""Moves boxes and keypoints through a pipeline's stages, with torchvision's conventions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..reference.transform_params import Floats, Op
from .annotations import Annotations, convert_from_xyxy
from .format_stages import ClampBoundingBoxes, ConvertBoundingBoxFormat, SanitizeBoundingBoxes
from .geometry import Geometry
from .lowering import LoweredPipeline
from .random_sizes import RandomIoUCrop
from .stage import PixelStage, Stage, StepKind
from .templates import SlotSpec

# Matrices are float32, so an edge that should equal the image's can be outside it by this much.
_EDGE_TOLERANCE = 0.01
_UNCLAMPED_KINDS = (StepKind.PERMUTATION, StepKind.RESIZE, StepKind.CUBIC_RESIZE)


class TrackedBoxes(NamedTuple):
    values: Tensor  # float64[K, 4] in XYXY format
    is_kept: Tensor | None  # bool[K], or None if no stage filters boxes
    box_format: str  # of the output


def _iterate_steps(
    stages: Sequence[Stage], lowered: LoweredPipeline
) -> Iterator[tuple[Stage, int, SlotSpec | None]]:
    """Yields (stage, slot, spec) for each geometric slot, and (stage, previous slot, None) for
    each stage that has no slots. Stops at the first stage that has not been lowered."""
    ends = iter(lowered.stage_ends)
    start = next(ends)
    for stage in stages:
        if not isinstance(stage, PixelStage):
            yield stage, start - 1, None
            continue
        if (end := next(ends, None)) is None:
            return
        for slot in range(start, end):
            if (spec := lowered.slots[slot].spec).geometric_ops:
                yield stage, slot, spec
        start = end


def _move_points(
    geometry: Geometry, slot: int, spec: SlotSpec, points: Tensor, samples: Tensor
) -> Tensor:
    if spec.kind == StepKind.ELASTIC:
        return geometry.displace_points(slot, points, samples)
    return geometry.transform_points(slot, points, samples)


def _move_boxes(
    geometry: Geometry, slot: int, spec: SlotSpec, boxes: Tensor, samples: Tensor
) -> Tensor:
    """Returns the bounds of the transformed corners. Boxes are [K, 2, 2]: two points (x, y)."""
    other_corners = torch.stack([boxes[..., 0], boxes[..., 1].flip(1)], dim=2)
    corners = _move_points(geometry, slot, spec, torch.cat([boxes, other_corners], dim=1), samples)
    return torch.stack(corners.aminmax(dim=1), dim=1)


def _is_valid_box(stage: SanitizeBoundingBoxes, boxes: Tensor, extents: Tensor) -> Tensor:
    sides = boxes[:, 1] - boxes[:, 0] + 1e-5  # keeps a box of exactly min_size despite rounding
    is_large = (sides.amin(dim=1) >= stage.min_size) & (sides.prod(dim=1) >= stage.min_area)
    return is_large & ((boxes >= 0) & (boxes <= extents)).flatten(1).all(dim=1)


def track_boxes(
    boxes: Annotations, stages: Sequence[Stage], lowered: LoweredPipeline, geometry: Geometry
) -> TrackedBoxes:
    values, is_kept, box_format = boxes.values.view(-1, 2, 2), None, boxes.box_format
    all_extents = geometry.extents[boxes.samples, :, None]
    for stage, slot, spec in _iterate_steps(stages, lowered):
        extents = all_extents[:, slot]
        if spec is not None:
            values = _move_boxes(geometry, slot, spec, values, boxes.samples)
            if isinstance(stage, RandomIoUCrop):
                centers = values.mean(dim=1, keepdim=True)
                is_inside = ((centers > 0) & (centers < extents)).all(dim=2, keepdim=True)
                is_uncropped = (extents == all_extents[:, slot - 1]).all(dim=2, keepdim=True)
                values = torch.where(is_inside | is_uncropped, values, 0)
            clamped = values.clamp(min=0).minimum(extents)
            can_crop = spec.kind not in _UNCLAMPED_KINDS or Op.RESIZED_CROP in spec.geometric_ops
            if not (can_crop and boxes.is_clamped):
                clamped = torch.where((values - clamped).abs() < _EDGE_TOLERANCE, clamped, values)
            values = clamped
        elif isinstance(stage, ClampBoundingBoxes):
            if boxes.is_clamped if stage.clamping_mode == "auto" else stage.clamping_mode:
                values = values.clamp(min=0).minimum(extents)
        elif isinstance(stage, SanitizeBoundingBoxes):
            is_valid = _is_valid_box(stage, values, extents)
            is_kept = is_valid if is_kept is None else is_kept & is_valid
        elif isinstance(stage, ConvertBoundingBoxFormat):
            box_format = str(stage.format)
    return TrackedBoxes(values.flatten(1), is_kept, box_format)


def list_kept_boxes(boxes: Annotations, tracked: TrackedBoxes) -> list[list[Floats]]:
    """Returns each sample's boxes as Python numbers."""
    is_kept = slice(None) if tracked.is_kept is None else tracked.is_kept
    lists: list[list[Floats]] = [[] for _ in boxes.items]
    rows = boxes.samples[is_kept].tolist(), tracked.values[is_kept].tolist()
    for sample, box in zip(*rows, strict=True):
        lists[sample].append(box)
    return lists


def split_boxes(
    boxes: Annotations, tracked: TrackedBoxes, sizes: Sequence[Sequence[int]]
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns each sample's output boxes, and their indices among its input boxes."""
    values, samples = convert_from_xyxy(tracked.values, tracked.box_format), boxes.samples
    counts = [len(item) for item in boxes.items]
    indices = torch.arange(len(samples), device=samples.device) - torch.searchsorted(
        samples, samples
    )
    if tracked.is_kept is not None:
        (kept,) = tracked.is_kept.nonzero(as_tuple=True)
        values, indices = values[kept], indices[kept]
        counts = samples[kept].bincount(minlength=len(counts)).tolist()
    outputs = [
        boxes.restore_sample(sample, item, sizes[sample], tracked.box_format)
        for sample, item in enumerate(values.clone().split(counts))
    ]
    return outputs, list(indices.split(counts))


def track_keypoints(
    keypoints: Annotations,
    stages: Sequence[Stage],
    lowered: LoweredPipeline,
    geometry: Geometry,
    sizes: Sequence[Sequence[int]],
) -> list[Tensor]:
    """As in torchvision, a flip maps pixel indices (x to W - 1 - x), and the other stages map
    continuous coordinates."""
    points = keypoints.values[:, None]
    for _, slot, spec in _iterate_steps(stages, lowered):
        if spec is not None:
            offset = 0.5 if spec.kind == StepKind.PERMUTATION else 0.0
            points = _move_points(geometry, slot, spec, points + offset, keypoints.samples) - offset
    parts = points.split([item.numel() // 2 for item in keypoints.items])
    return [
        keypoints.restore_sample(sample, part.reshape(item.shape), sizes[sample])
        for sample, (part, item) in enumerate(zip(parts, keypoints.items, strict=True))
    ]
