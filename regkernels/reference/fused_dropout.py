"""Dropout fused with a bias, an activation, a factor and a residual."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._utils.dtypes import upcast
from .._utils.types import Activation
from . import activations


def compute_fused_dropout(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    factor: Tensor | None,
    activation: Activation,
    use_derivative: bool,
    dtype: torch.dtype,
    apply_mask: Callable[[Tensor], Tensor],
) -> Tensor:
    """Returns `residual + apply_mask(factor * f(x + bias))`, where f is the activation or its
    derivative."""
    values = activations.apply_activation(upcast(x), bias, "none" if use_derivative else activation)
    values = activations.compute_derivative(values, activation) if use_derivative else values
    values = apply_mask(values if factor is None else values * factor)
    return (values if residual is None else values + residual).to(dtype)
