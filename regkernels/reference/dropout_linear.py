"""Dropout on the input of a linear layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.layout import get_memory_order
from .dropout import dropout


def dropout_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    p: float | Tensor,
    key: Tensor,
    order: Sequence[int] | None = None,
) -> Tensor:
    """Casts `x` to the weight's dtype first. Kernels may omit the rounding of the dropped input."""
    order = get_memory_order(x) if order is None else order
    return torch.nn.functional.linear(dropout(x.to(weight.dtype), p, key, (), order), weight, bias)
