"""Layer norm and RMS norm over the last dimension."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._utils.dtypes import upcast
from .._utils.layout import flatten


def compute_statistics(x: Tensor, eps: float, centered: bool) -> tuple[Tensor, Tensor]:
    """Returns the mean (0 for RMS norm) and the reciprocal standard deviation of each row."""
    x = upcast(x)
    mean = x.mean(dim=-1, keepdim=True) if centered else x.new_zeros((*x.shape[:-1], 1))
    return mean, torch.rsqrt((x - mean).square().mean(dim=-1, keepdim=True) + eps)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Tensor:
    """Returns the normalized `x` in float32 or float64."""
    mean, rstd = compute_statistics(x, eps, centered)
    scaled = (upcast(x) - mean) * rstd * weight.to(mean.dtype)
    return scaled if bias is None else scaled + bias.to(mean.dtype)


def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    order: Sequence[int],
    apply_mask: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the norm of the rounded `residual + apply_mask(x)`, that sum, and its statistics."""
    summed = (apply_mask(upcast(x)) + residual).to(residual.dtype)
    stats = torch.stack(
        [flatten(stat, order) for stat in compute_statistics(summed, eps, centered)], dim=1
    )
    return norm(summed, weight, bias, eps, centered).to(x.dtype), summed, stats


def compute_norm_grads(
    grad_output: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor, centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `x`, the weight and the bias."""
    grad_output, normalized = upcast(grad_output), (upcast(x) - mean) * rstd
    scaled = grad_output * weight.to(grad_output.dtype)
    grad_x = scaled - normalized * (scaled * normalized).mean(dim=-1, keepdim=True)
    if centered:
        grad_x = grad_x - scaled.mean(dim=-1, keepdim=True)
    return (
        grad_x * rstd,
        (grad_output * normalized).sum_to_size(weight.shape),
        grad_output.sum_to_size(weight.shape),
    )
