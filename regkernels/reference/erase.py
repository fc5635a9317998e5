"""Random erasing (Zhong et al. 2020)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.layout import unflatten
from . import stream
from .cutout import compute_cube_side, make_box_mask

_ERASE_GROUPS, _ERASE_ATTEMPTS = 8, 10


def _compute_box_sides(
    relative_side: Tensor, sqrt_ratio: Tensor | float, extents: Sequence[int]
) -> list[Tensor]:
    if len(extents) == 1:
        return [relative_side * extents[0]]
    square_side = (
        relative_side * (torch.ones_like(relative_side) * (extents[-2] * extents[-1])).sqrt()
    )
    return [
        *[relative_side * extents[0]][: len(extents) - 2],
        square_side * sqrt_ratio,
        square_side / sqrt_ratio,
    ]


def generate_erasing_boxes(
    key: Tensor, sample_count: int, extents: Sequence[int], erasing: Sequence[float]
) -> Tensor:
    """Returns the first of ten boxes that fits, at a uniformly sampled position. If none fits, it
    returns the last, with its area and the nearest aspect ratio that fits.

    `erasing` has the probability, the range of the area fraction and the range of log(height /
    width). A sample uses eight groups of the stream: one for the position and the probability, then
    two words per attempt.
    """
    prob, min_fraction, max_fraction, min_log_ratio, max_log_ratio = erasing
    words = stream.generate_words(key, sample_count * _ERASE_GROUPS, stream.ERASING).view(
        sample_count, _ERASE_GROUPS * 2, 2
    )
    uniforms = stream.to_unit_interval(words[:, 2 : 2 + _ERASE_ATTEMPTS])
    relative_side = compute_cube_side(
        min_fraction + (max_fraction - min_fraction) * uniforms[..., 0], len(extents)
    )
    sqrt_ratio = ((min_log_ratio + (max_log_ratio - min_log_ratio) * uniforms[..., 1]) / 2).exp()
    # A box must be smaller than the sample along every axis that is longer than one pixel.
    attempts = zip(_compute_box_sides(relative_side, sqrt_ratio, extents), extents, strict=True)
    fits = torch.stack([side + 0.5 < max(extent, 2) for side, extent in attempts]).all(dim=0)
    any_fits = fits.any(dim=1, keepdim=True)
    attempt_index = torch.where(
        any_fits, fits.byte().argmax(dim=1, keepdim=True), _ERASE_ATTEMPTS - 1
    )
    relative_side = relative_side.gather(1, attempt_index)
    sqrt_ratio = sqrt_ratio.gather(1, attempt_index)
    if len(extents) > 1:
        square_side = _compute_box_sides(relative_side, 1.0, extents)[-1].clamp(min=1e-30)
        nearest_fitting = sqrt_ratio.clamp(
            square_side / max(extents[-1], 1), max(extents[-2], 1) / square_side
        )
        sqrt_ratio = torch.where(any_fits, sqrt_ratio, nearest_fitting)
    sides = _compute_box_sides(relative_side, sqrt_ratio, extents)
    placement, ranges = words[:, :2].flatten(1), []
    for axis, extent in enumerate(extents):
        length = (sides[axis][:, 0] + 0.5).clamp(max=extent).long().to(key.device)
        low = stream.to_bounded_int(placement[:, axis], extent - length + 1)
        ranges.append(torch.stack([low, low + length], dim=1))
    is_applied = placement[:, 3] < stream.get_keep_threshold(prob, key.device)
    return (torch.stack(ranges, dim=2) * is_applied[:, None, None])[:, None]


def make_channel_tensor(values: Sequence[float], like: Tensor) -> Tensor:
    """Returns `values` as a tensor that broadcasts along the channel dimension of `like`."""
    column = torch.stack([like.new_full((), value) for value in values])
    return column.view(-1, *[1] * (like.dim() - 2))


def erase(
    x: Tensor, boxes: Tensor, fills: Sequence[float], key: Tensor | None, order: Sequence[int]
) -> Tensor:
    """With a `key`, the fill is noise, indexed in the memory `order` of each sample."""
    if key is None:
        fill_values = make_channel_tensor(fills, x)
    else:
        batch_first = [0, *(dim for dim in order if dim != 0)] if order else []
        noise = stream.generate_normals(key, math.prod(x.shape), stream.ERASING_NOISE)
        fill_values = unflatten(noise, x.shape, batch_first).to(x.dtype)
    return torch.where(~make_box_mask(boxes, x.shape[2:]), x, fill_values)
