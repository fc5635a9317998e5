"""Selects the CUDA kernels that update all of a model's gradients in one launch.

Validating a parameter in Python takes longer than the GPU takes to update it, so the result is
cached by the signature of the whole list.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._dispatch.operator import can_bypass_dispatcher
from .._signature import get_requires_grad_if_plain
from .._utils.layout import get_mask_strides, get_memory_order
from .._utils.parameters import get_weight_grad_pairs
from .._utils.plan_cache import cache_by_signature
from ..backends import get_kernels
from ..backends.contract import MultiTensorKernels


class DenseGradients(NamedTuple):
    """Distinct weights and their gradients, as `MultiTensorKernels` requires them."""

    kernels: MultiTensorKernels
    device: torch.device
    weights: list[Tensor]
    grads: list[Tensor]
    sizes: tuple[int, ...]


def _have_equal_dense_layouts(weight: Tensor, grad: Tensor) -> bool:
    dense_strides = get_mask_strides(grad.shape, get_memory_order(grad))
    return weight.shape == grad.shape and (
        grad.numel() == 0
        or all(
            size == 1 or weight.stride(dim) == grad.stride(dim) == dense_strides[dim]
            for dim, size in enumerate(grad.shape)
        )
    )


@cache_by_signature
def _get_sizes_if_dense(weights: list[Tensor], grads: list[Tensor | None]) -> tuple[int, ...]:
    """Returns the gradients' sizes, or () if the kernels do not support one of the tensors."""
    if get_requires_grad_if_plain((*weights, *grads)) is None:
        return ()
    pairs, device = get_weight_grad_pairs(weights), weights[0].device
    is_supported = all(
        weight.device == grad.device == device and _have_equal_dense_layouts(weight, grad)
        for weight, grad in pairs
    )
    return tuple(grad.numel() for _, grad in pairs) if is_supported else ()


def get_dense_gradients(params: list[Tensor]) -> DenseGradients | None:
    """Validates `params` like `get_weight_grad_pairs`, unless it returns None. It does so if no
    parameter has a gradient, or if the backend or a tensor requires one update for each tensor."""
    if not (params and can_bypass_dispatcher(params[0]) and isinstance(params[0], Tensor)):
        return None
    device = params[0].device
    kernels = get_kernels(device, "dropout")  # the preferred backend
    if not hasattr(kernels, "add_penalty_gradients"):
        return None
    weights = params
    if len(set(map(id, params))) < len(params):
        weights = list({id(weight): weight for weight in params}.values())
    optional_grads = [getattr(weight, "grad", None) for weight in weights]
    if not (sizes := _get_sizes_if_dense(weights, optional_grads)):
        return None
    grads = cast(list[Tensor], optional_grads)
    if len(sizes) < len(weights):
        weights = [weight for weight in weights if weight.grad is not None]
        grads = [grad for grad in optional_grads if grad is not None]
    if len(set(map(id, grads))) < len(grads):  # Updates of one shared gradient would race.
        return None
    return DenseGradients(cast(MultiTensorKernels, kernels), device, weights, grads, sizes)
