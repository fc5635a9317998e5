"""Sampling from a Gaussian with a mean and a variance per element."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.dtypes import downcast, upcast
from .._utils.layout import unflatten
from . import stream


def gaussian_sample(
    x: Tensor, variance: Tensor, slope: bool, key: Tensor, order: Sequence[int]
) -> Tensor:
    normals = unflatten(
        stream.generate_normals(key, math.prod(x.shape), stream.GAUSSIAN), x.shape, order
    )
    return apply_normals(x, variance, slope, normals)


def apply_normals(x: Tensor, variance: Tensor, use_derivative: bool, normals: Tensor) -> Tensor:
    """Returns `x + normals * sqrt(variance)` or, with `use_derivative`, `x` times its derivative in
    `variance`. The noise is 0 where `variance` is not positive."""
    x_upcast, is_noiseless = upcast(x), variance <= 0
    z = torch.where(is_noiseless, 0, normals.to(x_upcast.dtype))
    std = torch.where(is_noiseless, 1, upcast(variance)).sqrt()
    return downcast(x_upcast * z / (2 * std) if use_derivative else x_upcast + z * std, x.dtype)
