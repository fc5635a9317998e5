"""Samples the random parameters of a batch's augmentation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import stream
from .cutmix import sample_cutmix_boxes
from .cutout import cutout_boxes
from .erase import generate_erasing_boxes
from .mixup import mixup_parameters


class BatchParameters(NamedTuple):
    """The random parameters of a batch. The tensors of disabled stages are empty."""

    perm: Tensor
    lam: Tensor  # the weight of each sample's own label
    weights: Tensor  # the weight of its own pixels: lam for Mixup, otherwise 1
    mix_boxes: Tensor
    holes: Tensor
    moves: Tensor  # int64[N, 4]: the crop's shift in rows and columns, flip, and quarter turns


def _sample_mixing(
    key: Tensor,
    given_lam: Tensor | None,
    samples: int,
    extents: Sequence[int],
    mixing: Sequence[float],
    per_sample: bool,
) -> tuple[Tensor, ...]:
    """A sample uses two groups of the stream: one for the box center, one to select the method."""
    mixup_alpha, cutmix_alpha, prob, cutmix_prob = mixing
    words = stream.generate_words(key, 2 * samples, stream.CUTMIX).view(samples, 2, 4)
    words = words if per_sample else words[:1].expand_as(words)
    is_mixed = words[:, 1, 0] < stream.get_keep_threshold(prob, key.device)
    is_cutmix = words[:, 1, 1] < stream.get_keep_threshold(cutmix_prob, key.device)
    perm, mixup_lam = mixup_parameters(key, samples, mixup_alpha, per_sample)
    cutmix_lam = mixup_parameters(key, samples, cutmix_alpha, per_sample)[1]
    if given_lam is not None:
        mixup_lam = cutmix_lam = given_lam
    boxes, cutmix_lam = sample_cutmix_boxes(words[:, 0], extents, cutmix_lam)
    weights = torch.where(is_mixed & ~is_cutmix, mixup_lam, 1)
    lam = torch.where(is_mixed & is_cutmix, cutmix_lam, weights)
    return perm, lam, weights, boxes * (is_mixed & is_cutmix).view(samples, 1, 1, 1)


def _sample_moves(key: Tensor, samples: int, moving: Sequence[float]) -> Tensor:
    padding, flip, turns = int(moving[0]), moving[1], int(moving[2])
    words = stream.generate_words(key, samples, stream.SHIFT_AND_FLIP)
    shifts = stream.to_bounded_int(words[:, :2], 2 * padding + 1) - padding
    is_flipped = words[:, 2:3] < stream.get_keep_threshold(flip, key.device)
    return torch.cat([shifts, is_flipped.long(), (words[:, 3:] >> 30) * turns], dim=1)


def batch_parameters(
    key: Tensor,
    given_lam: Tensor | None,
    samples: int,
    extents: Sequence[int],
    mixing: Sequence[float],
    per_sample: bool,
    holes: int,
    erasing: Sequence[float],
    sides: Sequence[int],
    moving: Sequence[float],
) -> BatchParameters:
    """An empty sequence disables its stage. With `sides`, the holes are Cutout's, with
    probability `erasing[0]`."""
    hole_boxes = key.new_empty((samples, 0, 2, len(extents)))
    if mixing:
        perm, lam, weights, mix_boxes = _sample_mixing(
            key, given_lam, samples, extents, mixing, per_sample
        )
    else:
        perm = torch.arange(samples, device=key.device)
        lam = key.new_ones(samples, dtype=torch.float32)
        weights, mix_boxes = lam.new_empty(0), hole_boxes.clone()
    if sides:
        hole_boxes = cutout_boxes(key, samples, holes, extents, sides, erasing[0])
    elif erasing:
        hole_boxes = generate_erasing_boxes(key, samples, extents, erasing)
    moves = _sample_moves(key, samples, moving) if moving else key.new_empty((0, 4))
    return BatchParameters(perm, lam, weights, mix_boxes, hole_boxes, moves)
