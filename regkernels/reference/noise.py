"""Alpha dropout (Klambauer et al. 2017) and Gaussian noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.dtypes import as_float64, downcast, upcast
from .._utils.layout import unflatten
from . import stream
from .dropout import MaskSelector, apply_mask, dropout_mask, make_selector

SATURATION = 1.7580993408473766  # SELU's value at minus infinity, negated


def alpha_dropout(
    x: Tensor,
    shifted: bool,
    p: float | Tensor,
    key: Tensor,
    shared_dims: Sequence[int],
    order: Sequence[int],
) -> Tensor:
    return apply_alpha_mask(
        x, make_selector(dropout_mask(x.shape, p, key, shared_dims, order)), p, shifted
    )


def apply_alpha_mask(x: Tensor, select: MaskSelector, p: float | Tensor, shifted: bool) -> Tensor:
    """Sets dropped values to -SATURATION, then applies the affine map that restores mean 0 and
    variance 1. `shifted=False` omits the additive term."""
    x_upcast, rate = upcast(x), stream.clamp_probability(p, x.device)
    scale = ((SATURATION**2 * rate + 1) * (1 - rate)).rsqrt()
    scale = torch.where(stream.get_keep_threshold(p, x.device) < 2**32, scale, 0)
    out = apply_mask(x_upcast, select, scale.to(x_upcast.dtype))
    if shifted:
        shift = SATURATION * scale
        out = out + select(
            (shift * rate).to(x_upcast.dtype), (shift * (rate - 1)).to(x_upcast.dtype)
        )
    return downcast(out, x.dtype)


def gaussian(
    x: Tensor, key: Tensor, std: float | Tensor, multiply: bool, order: Sequence[int], offset: int
) -> Tensor:
    x_upcast = upcast(x)
    normals = unflatten(stream.generate_normals(key, math.prod(x.shape), offset), x.shape, order)
    noise = normals.to(x_upcast.dtype) * as_float64(std, x.device).to(x_upcast.dtype)
    return downcast(x_upcast * (1 + noise) if multiply else x_upcast + noise, x.dtype)
