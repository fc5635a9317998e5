"""Sampling from a Gaussian with a mean and a variance per element."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch.keys import resolve_key
from .._dispatch.operator import DifferentiableOperator, Grads, NeedsInputGrad
from .._dispatch.replay import replay_calls
from .._utils.checks import check_broadcastable, check_tensor
from .._utils.layout import empty_in_order, get_memory_order
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Key, Order, to_key_tensor
from ..backends import Kernels
from ..reference import stream
from ..reference.gaussian_sample import apply_normals


class GaussianSampleSaved(NamedTuple):
    variance: Tensor
    key: Key
    order: Order


class GaussianSampleArgs(NamedTuple):
    x: Tensor
    variance: Tensor
    key: Key
    order: Order
    use_derivative: bool = False  # if True, x is grad_output and the result is grad_variance


class _GaussianSample(
    DifferentiableOperator[GaussianSampleArgs, Tensor, GaussianSampleSaved, Tensor]
):
    name, grad_input_count = "gaussian_sample", 2

    def allocate(self, args: GaussianSampleArgs) -> Tensor:
        return empty_in_order(args.x, args.order)

    def launch(self, kernels: Kernels, out: Tensor, args: GaussianSampleArgs) -> None:
        kernels.gaussian_sample(
            out, args.x, args.variance, args.use_derivative, args.key, args.order, stream.GAUSSIAN
        )

    def compute_reference(self, args: GaussianSampleArgs) -> Tensor:
        key = to_key_tensor(args.key)
        return reference.gaussian_sample(
            args.x, args.variance, args.use_derivative, key, args.order
        )

    def get_saved_state(self, args: GaussianSampleArgs, out: Tensor) -> GaussianSampleSaved:
        return GaussianSampleSaved(args.variance, args.key, args.order)

    def backward(
        self, saved: GaussianSampleSaved, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        if not needs_input_grad[1]:
            return (grad_output,)
        if not torch.is_grad_enabled():
            return grad_output, self(GaussianSampleArgs(grad_output, *saved, use_derivative=True))
        # Double backward has no kernel, so it uses PyTorch ops. The normals still come from the
        # kernel, because the reference's differ from the forward pass's by rounding.
        zero = torch.zeros((), dtype=torch.float32, device=grad_output.device)
        mean, variance = zero.expand(grad_output.shape), (zero + 1).expand(grad_output.shape)
        normals = self(GaussianSampleArgs(mean, variance, saved.key, saved.order))
        return grad_output, apply_normals(grad_output, saved.variance, True, normals)


gaussian_sample_op = _GaussianSample()


class _Plan(NamedTuple):
    order: Order
    dtype: torch.dtype
    inputs_match: bool


@cache_by_signature
def _make_plan(mean: Tensor, variance: Tensor) -> _Plan:
    check_broadcastable("variance", variance, check_tensor("mean", mean))
    inputs_match = variance.shape == mean.shape and variance.dtype == mean.dtype
    return _Plan(
        get_memory_order(mean), torch.promote_types(mean.dtype, variance.dtype), inputs_match
    )


@replay_calls()
def gaussian_sample(
    mean: Tensor, variance: Tensor, training: bool = True, *, key: Tensor | None = None
) -> Tensor:
    """`mean + z * sqrt(variance)` for standard normal z, differentiable in both, in one pass.

    This is the local reparameterization trick (Kingma et al. 2015). Only `variance` and the key are
    saved. `variance` broadcasts against `mean`; where it is not positive, the noise and the
    gradient of `variance` are 0.

    >>> round(rk.gaussian_sample(torch.zeros(10**6), torch.tensor(4.0)).std().item(), 1)
    2.0
    """
    order, dtype, inputs_match = _make_plan(mean, variance)
    if not training:
        return mean
    resolved_key = resolve_key(key, mean.device)
    if inputs_match:
        return gaussian_sample_op(GaussianSampleArgs(mean, variance, resolved_key, order))
    # The gradient of a broadcast variance is a sum, which can overflow a 16-bit dtype.
    dtype = dtype if variance.shape == mean.shape else torch.promote_types(dtype, torch.float32)
    expanded_variance = variance.to(dtype).expand(mean.shape)
    return gaussian_sample_op(
        GaussianSampleArgs(mean.to(dtype), expanded_variance, resolved_key, order)
    ).to(mean.dtype)
