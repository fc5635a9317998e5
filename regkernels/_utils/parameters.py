"""Validates the `params` argument of the penalties and of gradient noise."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._torch_compat.distributed import get_optimized_parameter
from .checks import check_tensor, is_dtensor

Parameters = Tensor | Iterable[Tensor]


def list_parameters(params: Parameters) -> list[Tensor]:
    """Returns `params` as a list, which unlike an iterator can be read again. Validates nothing."""
    return [params] if isinstance(params, Tensor) else list(params)


def check_parameters(params: Parameters) -> list[Tensor]:
    """Returns `params` as a non-empty list in which a tied parameter appears once."""
    tensors: list[Tensor] = []
    seen = set()
    for tensor in list_parameters(params):
        check_tensor("params", tensor.to_local() if is_dtensor(tensor) else tensor)
        if is_dtensor(tensor):
            tensor = get_optimized_parameter(tensor)
        if tensor not in seen:
            seen.add(tensor)
            tensors.append(tensor)
    if not tensors:
        raise ValueError(
            "params must contain at least one tensor, got none; the iterator that `parameters()`"
            " returns can be consumed only once"
        )
    return tensors


def get_weight_grad_pairs(params: Parameters) -> list[tuple[Tensor, Tensor]]:
    """Returns `(weight, weight.grad)` for each parameter that has a gradient."""
    weights = check_parameters(params)
    pairs = [(weight, weight.grad) for weight in weights if weight.grad is not None]
    for weight, grad in pairs:
        if grad.layout is not torch.strided or grad.dtype != weight.dtype:
            raise TypeError(
                f"params must have dense gradients of their own dtype, {weight.dtype},"
                f" got {grad.layout}, {grad.dtype}"
            )
    return pairs
