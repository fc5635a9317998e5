"""CutMix (Yun et al. 2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.dtypes import get_float64_device
from . import stream
from .cutout import compute_cube_side, make_box_mask


def sample_cutmix_boxes(
    words: Tensor, extents: Sequence[int], lam: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns boxes with the area fraction `1 - lam` before clipping, and the uncovered fraction.

    As in the authors' code, a box extends equally to both sides of a uniformly sampled center.
    """
    side_fraction = compute_cube_side(
        1 - lam.to(get_float64_device(lam.device)).double(), len(extents)
    )
    ranges, covered_fraction = [], torch.ones_like(side_fraction)
    for axis, extent in enumerate(extents):
        half_size = (side_fraction * extent).long().to(lam.device) // 2
        center = stream.to_bounded_int(words[:, axis], extent)
        ranges.append(torch.stack([center - half_size, center + half_size], dim=1).clamp(0, extent))
        covered_fraction = covered_fraction * (
            ranges[-1].diff()[:, 0].to(side_fraction) / max(extent, 1)
        )
    return torch.stack(ranges, dim=2)[:, None], (1 - covered_fraction).float().to(lam.device)


def paste(x: Tensor, source: Tensor, perm: Tensor, boxes: Tensor) -> Tensor:
    """Copies the inside of each sample's boxes from `source[perm]` into `x`, out of place."""
    return torch.where(~make_box_mask(boxes, x.shape[2:]), x, source[perm])
