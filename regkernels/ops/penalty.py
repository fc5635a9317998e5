"""The elastic net (L1 and L2) penalty over many parameters.

The CPU backend runs one kernel per tensor. On a GPU a launch per tensor would cost more than the
arithmetic, so the CUDA backend adds to all gradients in one launch, and everything else uses
PyTorch's foreach ops.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._dispatch.operator import Context, can_bypass_dispatcher
from .._torch_compat.tensors import (
    foreach_add_,
    foreach_mul,
    foreach_mul_,
    foreach_norm,
    foreach_sign,
)
from .._utils.checks import check_nonnegative, copy_rate, is_dtensor
from .._utils.dtypes import get_compute_dtype, upcast
from .._utils.layout import empty_in_order, get_memory_order
from .._utils.parameters import Parameters, check_parameters, get_weight_grad_pairs, list_parameters
from ..backends import CpuKernels, get_kernels, has_cpu_kernels
from .multi_tensor import get_dense_gradients


def _get_cpu_kernels(tensors: Sequence[Tensor]) -> CpuKernels | None:
    on_cpu = all(tensor.is_cpu for tensor in tensors)
    kernels = get_kernels(tensors[0].device, "compute_penalty_gradient") if on_cpu else None
    return kernels if has_cpu_kernels(kernels) else None


def _compute_gradient(weight: Tensor, l1: float, l2: float) -> Tensor:
    return (l1 * upcast(weight).sign() + l2 * upcast(weight)).to(weight.dtype)


def _compute_foreach_gradients(weights: list[Tensor], l1: float, l2: float) -> list[Tensor]:
    if not l1:
        return list(foreach_mul(weights, l2))
    gradients = foreach_sign(weights)
    foreach_mul_(gradients, l1)
    foreach_add_(gradients, weights, alpha=l2)
    return list(gradients)


def _compute_scaled_gradients(
    weights: list[Tensor], l1: float, l2: float, scale: Tensor
) -> list[Tensor]:
    # Multiply the coefficient by the loss scale first, so that float16 does not underflow.
    max_coefficient = max(l1, l2) or 1.0
    gradients = _compute_foreach_gradients(weights, l1 / max_coefficient, l2 / max_coefficient)
    foreach_mul_(gradients, (scale * max_coefficient).reshape(()).to(weights[0].device))
    return gradients


def _group_for_foreach(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Groups `tensors` by device, dtype and type, as the foreach fast path requires."""
    groups: dict[tuple[object, ...], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype, is_dtensor(tensor)), []).append(tensor)
    return list(groups.values())


class _ElasticNet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, l1: float, l2: float, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        ctx.coefficients = l1, l2
        dtype = get_compute_dtype(
            max((weight.dtype for weight in weights), key=lambda dtype: dtype.itemsize)
        )
        if kernels := _get_cpu_kernels(weights):
            sums = torch.zeros(2, dtype=torch.float64, device="cpu")
            for weight in weights:
                kernels.add_weight_sums(sums, weight, get_memory_order(weight))
            return (l1 * sums[0] + l2 / 2 * sums[1]).to(dtype)
        total = weights[0].new_zeros((), dtype=dtype)
        for order, coefficient in (1, l1), (2, l2 / 2):
            if coefficient:
                norms = [
                    norm.to(total.device) for norm in foreach_norm(weights, order, dtype=dtype)
                ]
                total += coefficient * torch.stack(norms).pow(order).sum()
        return total

    @staticmethod
    def backward(ctx: Context, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (l1, l2), needs_input_grad = ctx.coefficients, ctx.needs_input_grad[2:]
        weights = [
            weight
            for weight, needed in zip(ctx.saved_tensors, needs_input_grad, strict=True)
            if needed
        ]
        if (
            torch.is_grad_enabled()
            or not can_bypass_dispatcher(grad_output)
            or len({w.device for w in weights}) > 1
        ):
            gradients = [
                _compute_gradient(weight, l1, l2) * grad_output.to(weight.device)
                for weight in weights
            ]
        elif kernels := _get_cpu_kernels([grad_output, *weights]):
            gradients, scale = [], grad_output.item()
            for weight in weights:
                order = get_memory_order(weight)
                gradients.append(empty_in_order(weight, order))
                kernels.compute_penalty_gradient(
                    gradients[-1], weight, l1 * scale, l2 * scale, False, order
                )
        else:
            gradients = _compute_scaled_gradients(weights, l1, l2, grad_output)
        remaining = iter(gradients)
        return None, None, *(next(remaining) if needed else None for needed in needs_input_grad)


def elastic_net(params: Parameters, l1: float = 0.0, l2: float = 0.0) -> Tensor:
    """Returns `l1 * sum |w| + l2 / 2 * sum w^2` over `params`, as a differentiable float32 scalar.

    A tied parameter counts once, and a frozen one adds to the value but gets no gradient. The value
    is float64 if any parameter is.

    >>> rk.elastic_net([torch.tensor([3.0, -4.0])], l1=1.0, l2=2.0)
    tensor(32.)
    """
    l1, l2 = check_nonnegative("l1", l1), check_nonnegative("l2", l2)
    weights = check_parameters(params)
    if can_bypass_dispatcher(*weights):
        return _ElasticNet.apply(l1, l2, *weights)
    terms = [
        (l1 * upcast(weight).abs() + l2 / 2 * upcast(weight).square()).sum() for weight in weights
    ]
    terms = [term.full_tensor() if is_dtensor(term) else term for term in terms]
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])


def add_penalty_gradient_(
    params: Parameters, l1: float, l2: float, scale: Tensor | None = None
) -> None:
    """Adds the penalty's gradient to each `.grad`. `scale` is the loss scale of those gradients."""
    params = list_parameters(params)
    if (l1 or l2) and (dense := get_dense_gradients(params)):
        torch.autograd.graph.increment_version(dense.grads)
        loss_scale = 1.0 if scale is None else copy_rate(scale, dense.device)
        dense.kernels.add_penalty_gradients(dense.grads, dense.weights, l1, l2, loss_scale)
        return
    pairs = get_weight_grad_pairs(params)
    if not pairs or not (l1 or l2):
        return
    weights, grads = map(list, zip(*pairs, strict=True))
    if scale is not None and scale.is_cpu:
        l1, l2, scale = l1 * scale.item(), l2 * scale.item(), None
    if scale is not None:  # Reading a GPU scale on the host would synchronize.
        for weight_group, grad_group in zip(
            _group_for_foreach(weights), _group_for_foreach(grads), strict=True
        ):
            foreach_add_(grad_group, _compute_scaled_gradients(weight_group, l1, l2, scale))
    elif can_bypass_dispatcher(*weights, *grads) and (kernels := _get_cpu_kernels(weights)):
        torch.autograd.graph.increment_version(grads)
        for weight, grad in pairs:
            kernels.compute_penalty_gradient(grad, weight, l1, l2, True, get_memory_order(grad))
    else:
        for weight_group, grad_group in zip(
            _group_for_foreach(weights), _group_for_foreach(grads), strict=True
        ):
            foreach_add_(grad_group, weight_group, alpha=l2)
            if l1:
                foreach_add_(grad_group, foreach_sign(weight_group), alpha=l1)


@torch.no_grad()
def elastic_net_grad_(params: Parameters, l1: float = 0.0, l2: float = 0.0) -> None:
    """Adds the gradient of `elastic_net` to each `.grad`, without building an autograd graph.

    Like `clip_grad_norm_`, call it after accumulation and after `GradScaler.unscale_`; `regularize`
    handles both. Like an optimizer's weight decay, it skips parameters whose `.grad` is None.

    >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
    >>> w.sum().backward()
    >>> rk.elastic_net_grad_([w], l1=1.0, l2=2.0)
    >>> w.grad
    tensor([ 8., -8.])
    """
    add_penalty_gradient_(params, check_nonnegative("l1", l1), check_nonnegative("l2", l2))
