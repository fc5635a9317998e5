"""Cutout (DeVries and Taylor 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import stream


def cutout_boxes(
    key: Tensor, samples: int, holes: int, extents: Sequence[int], sides: Sequence[int], prob: float
) -> Tensor:
    """Returns int64[samples, holes, 2, axes]: each box's start and exclusive end along each axis.

    Each box uses one Philox group, with one word per axis for its center. The last word of a
    sample's first group determines whether the sample gets any boxes.
    """
    words = stream.generate_words(key, samples * holes, stream.CUTOUT).view(samples, holes, 4)
    ranges = []
    for axis, (extent, side) in enumerate(zip(extents, sides, strict=True)):
        start = stream.to_bounded_int(words[..., axis], extent) - side // 2
        ranges.append(torch.stack([start, start + side], dim=2).clamp(0, extent))
    is_applied = words[:, :1, 3] < stream.get_keep_threshold(prob, key.device)
    return torch.stack(ranges, dim=3) * is_applied[..., None, None]


def compute_cube_side(fraction: Tensor, axis_count: int) -> Tensor:
    """Returns the side length of a cube whose volume is `fraction`, in 1 to 3 dimensions."""
    return (
        fraction
        if axis_count == 1
        else fraction.sqrt()
        if axis_count == 2
        else (fraction.log() / 3).exp()
    )


def make_box_mask(boxes: Tensor, extents: Sequence[int]) -> Tensor:
    """Returns bool[samples, 1, *extents], which is True inside any of a sample's boxes."""
    axis_count = len(extents)
    corners = boxes.view(*boxes.shape, *[1] * axis_count)
    is_inside = torch.ones((), dtype=torch.bool, device=boxes.device)
    for axis, extent in enumerate(extents):
        index = torch.arange(extent, device=boxes.device).view(
            extent, *[1] * (axis_count - 1 - axis)
        )
        is_inside = is_inside & (corners[:, :, 0, axis] <= index) & (index < corners[:, :, 1, axis])
    return is_inside.any(dim=1, keepdim=True)


def fill_boxes(x: Tensor, boxes: Tensor, fill: float) -> Tensor:
    return torch.where(~make_box_mask(boxes, x.shape[2:]), x, x.new_full((), fill))


def cutout(
    x: Tensor,
    sides: Sequence[int],
    key: Tensor,
    holes: int = 1,
    fill: float = 0.0,
    prob: float = 1.0,
) -> Tensor:
    return fill_boxes(x, cutout_boxes(key, x.shape[0], holes, x.shape[2:], sides, prob), fill)
