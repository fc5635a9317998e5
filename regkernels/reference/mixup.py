"""Mixup (Zhang et al. 2018)."""

import math

import torch
from torch import Tensor

from .._utils.dtypes import downcast, upcast
from . import stream


def sample_symmetric_beta(words: Tensor, alpha: float) -> Tensor:
    """Samples Beta(alpha, alpha) from the first two words of each group, without rejection.

    For uniform u and v, T = sqrt(n (u^(-2/n) - 1)) cos(2 pi v) has Student's t-distribution with n
    degrees of freedom, and for n = 2 alpha, (1 + T / sqrt(n + T^2)) / 2 is Beta(alpha, alpha).
    `odds` is T^2 / n. `tail`, the distance to the nearer of 0 and 1, is computed directly, so a
    small alpha for which `odds` overflows gives exactly 0 or 1.
    """
    cosine = torch.cos(2 * math.pi * stream.to_unit_interval(words[:, 1]))
    odds = (torch.exp(-stream.to_unit_interval(words[:, 0]).log() / alpha) - 1) * cosine * cosine
    tail = 0.5 / ((1 + odds) * (1 + 1 / torch.sqrt(1 + 1 / odds)))
    return torch.where(cosine < 0, tail, 1 - tail).float().to(words.device)


def rank_sort_keys(sort_keys: Tensor) -> Tensor:
    """Returns the rank of each sort key in ascending order. Ties are broken by index."""
    return invert_permutation(sort_keys.argsort(stable=True))


def invert_permutation(perm: Tensor) -> Tensor:
    return torch.zeros_like(perm).scatter(0, perm, torch.arange(perm.shape[0], device=perm.device))


def mixup_parameters(
    key: Tensor, samples: int, alpha: float, per_sample: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns `perm` and `lam`. Each sample uses one Philox group: two words for `lam`, and two for
    a 63-bit sort key."""
    words = stream.generate_words(key, samples, stream.MIXUP)
    lam = sample_symmetric_beta(words if per_sample else words[:1].expand(samples, 4), alpha)
    return rank_sort_keys(((words[:, 2] >> 1) << 32) | words[:, 3]), lam


def blend(x: Tensor, perm: Tensor, lam: Tensor, transposed: bool = False) -> Tensor:
    """Returns `lam * x + (1 - lam) * x[perm]`. With `transposed=True` and the inverse permutation,
    it computes the gradient."""
    x_upcast = upcast(x)
    weight = lam.to(x_upcast.dtype).view(x.shape[0], *[1] * (x.dim() - 1))
    partner_weight = 1 - (weight[perm] if transposed else weight)
    # A term with weight 0 is excluded, so that an infinity in it does not produce NaN.
    return downcast(
        x_upcast.where(weight != 0, 0) * weight
        + x_upcast[perm].where(partner_weight != 0, 0) * partner_weight,
        x.dtype,
    )


def mixup(x: Tensor, alpha: float, key: Tensor, per_sample: bool = False) -> Tensor:
    return blend(x, *mixup_parameters(key, x.shape[0], alpha, per_sample))
