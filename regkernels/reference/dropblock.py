"""DropBlock (Ghiasi et al. 2018)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.dtypes import get_compute_dtype
from . import stream
from .dropout import MaskSelector, apply_mask, make_selector

_NEWTON_STEPS = 12


def fit_block(spatial_shape: Sequence[int], block: Sequence[int]) -> tuple[list[int], list[int]]:
    """Returns the block size clamped to the feature map, and the seed positions per axis."""
    block_size = [min(side, extent) for side, extent in zip(block, spatial_shape, strict=True)]
    return block_size, [
        extent - side + 1 for side, extent in zip(block_size, spatial_shape, strict=True)
    ]


def compute_seed_rate(
    p: Tensor, spatial_shape: Sequence[int], block: Sequence[int], exact_rate: bool
) -> Tensor:
    """Returns gamma, the probability of a seed at each valid position. Above 1 it acts as 1."""
    block_size, seed_counts = fit_block(spatial_shape, block)
    if not exact_rate:
        return p * (math.prod(spatial_shape) / (math.prod(block_size) * math.prod(seed_counts)))

    # A pixel that `coverage` seed positions cover is kept with probability (1 - gamma)^coverage.
    # Along an axis, coverage rises from 1 at both borders to a constant maximum.
    coverage = pixel_fraction = torch.ones(1, dtype=p.dtype, device=p.device)
    for extent, side, seed_count in zip(spatial_shape, block_size, seed_counts, strict=True):
        max_coverage = min(side, seed_count)
        coverages = torch.arange(1, max_coverage + 1, dtype=p.dtype, device=p.device)
        pixel_counts = torch.where(coverages < max_coverage, 2, extent - 2 * (max_coverage - 1)).to(
            p.dtype
        )
        coverage = torch.outer(coverage, coverages).view(-1)
        pixel_fraction = torch.outer(pixel_fraction, pixel_counts / extent).view(-1)

    # log(survival) is convex and decreasing in t = -log(1 - gamma), so Newton's method from t = 0
    # does not overshoot.
    p = stream.clamp_probability(p, p.device)
    target = torch.log1p(-p.clamp(max=1 - 2.0**-40))
    t = torch.zeros_like(p)
    for _ in range(_NEWTON_STEPS):
        surviving = pixel_fraction * torch.exp(-t * coverage)
        survival = surviving.sum()
        t = t + (survival.log() - target) * survival / (surviving * coverage).sum()
    return torch.where(p < 1, -torch.expm1(-t), 1.0)


def dropblock_mask(
    shape: Sequence[int],
    p: float | Tensor,
    block: Sequence[int],
    key: Tensor,
    exact_rate: bool = False,
) -> Tensor:
    """Returns True where kept. Seeds are indexed in row-major order of (N, C, *seed_counts)."""
    if math.prod(shape) == 0:
        return torch.ones(tuple(shape), dtype=torch.bool, device=key.device)
    block_size, seed_counts = fit_block(shape[2:], block)
    gamma = compute_seed_rate(stream.clamp_probability(p, key.device), shape[2:], block, exact_rate)
    seed_shape = (*shape[:2], *seed_counts)
    dropped = ~stream.generate_keep_mask(
        key, gamma, math.prod(seed_shape), stream.BLOCK_SEEDS
    ).view(seed_shape)
    for dim, side in enumerate(block_size, start=2):
        padding = [0, 0] * (len(shape) - 1 - dim) + [side - 1, side - 1]
        dropped = torch.nn.functional.pad(dropped, padding).unfold(dim, side, 1).any(dim=-1)
    return ~dropped


def scale_by_mask(
    x: Tensor, select: MaskSelector, count: int, dropped_count: Tensor | None
) -> Tensor:
    """Masks `x` and scales it by `count / (count - dropped_count)`, or by 1 if `dropped_count` is
    None.

    If every position is dropped, the result is zero.
    """
    dtype = get_compute_dtype(x.dtype)
    if dropped_count is None:
        return apply_mask(x, select, x.new_ones((), dtype=dtype))
    total = torch.full_like(dropped_count, count)
    return apply_mask(x, select, total.to(dtype) / (total - dropped_count).clamp(min=1).to(dtype))


def dropblock(
    x: Tensor,
    p: float | Tensor,
    block: Sequence[int],
    key: Tensor,
    share_channels: bool = False,
    exact_rate: bool = False,
) -> Tensor:
    shape = (x.shape[0], 1, *x.shape[2:]) if share_channels else x.shape
    keep_mask = dropblock_mask(shape, p, block, key, exact_rate)
    return scale_by_mask(x, make_selector(keep_mask), keep_mask.numel(), (~keep_mask).sum())
