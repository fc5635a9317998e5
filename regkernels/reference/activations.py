"""The activations that fused ops support, and their derivatives."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def apply_activation(x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Returns `activation(x + bias)` in the dtype of `x`. "none" is the identity."""
    x = x if bias is None else x + bias.to(x.dtype)
    return x if activation == "none" else ACTIVATIONS[activation](x)


def compute_derivative(x: Tensor, activation: str) -> Tensor:
    if activation == "relu":
        return (~(x <= 0)).to(x.dtype)
    if activation == "silu":
        return x.sigmoid() * (1 + x * (-x).sigmoid())
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=approximate)
