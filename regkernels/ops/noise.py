"""Alpha dropout and Gaussian noise."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch.keys import resolve_key
from .._dispatch.operator import Grads, InplaceOperator, NeedsInputGrad
from .._dispatch.replay import replay_calls
from .._dispatch.sharding import DropoutOptions, support_dtensor
from .._utils.checks import (
    check_nonnegative,
    check_probability,
    check_writable,
    copy_rate,
    is_zero_rate,
)
from .._utils.dtypes import as_float64
from .._utils.layout import empty_in_order
from .._utils.types import Key, Offset, Order, Rate, Size, to_key_tensor
from ..backends import Kernels
from ..reference import stream
from ..reference.noise import apply_alpha_mask
from .dropout import DropoutMask, get_export_rate, is_channel_dropout, make_mask, plan_mask


class AlphaDropoutArgs(NamedTuple):
    x: Tensor
    mask: DropoutMask
    shifted: bool  # False gives the linear part, which backward applies to the gradient


class _AlphaDropout(InplaceOperator[AlphaDropoutArgs, DropoutMask]):
    name = "alpha_dropout"

    def allocate(self, args: AlphaDropoutArgs) -> Tensor:
        return empty_in_order(args.x, args.mask.order)

    def launch(self, kernels: Kernels, out: Tensor, args: AlphaDropoutArgs) -> None:
        x, mask, shifted = args
        kernels.alpha_dropout(
            out, x, shifted, mask.key, mask.p, mask.order, mask.get_strides(x), stream.DROPOUT
        )

    def compute_reference(self, args: AlphaDropoutArgs) -> Tensor:
        x, mask, shifted = args
        return reference.alpha_dropout(
            x, shifted, mask.p, to_key_tensor(mask.key), mask.shared_dims, mask.order
        )

    def compute_fusible(self, args: AlphaDropoutArgs) -> Tensor:
        x, mask, shifted = args
        packed_mask, _ = mask.generate_packed(x)
        return apply_alpha_mask(x, packed_mask.select, mask.p, shifted)

    def get_saved_state(self, args: AlphaDropoutArgs, out: Tensor) -> DropoutMask:
        return args.mask

    def backward(
        self, saved: DropoutMask, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        return (self(AlphaDropoutArgs(grad_output, saved, shifted=False)),)


class NoiseParams(NamedTuple):
    std: Rate
    key: Key
    multiply: bool
    order: Order
    offset: Size


class GaussianNoiseArgs(NamedTuple):
    x: Tensor
    noise: NoiseParams


class _GaussianNoise(InplaceOperator[GaussianNoiseArgs, NoiseParams]):
    name = "gaussian"

    def allocate(self, args: GaussianNoiseArgs) -> Tensor:
        return empty_in_order(args.x, args.noise.order)

    def launch(self, kernels: Kernels, out: Tensor, args: GaussianNoiseArgs) -> None:
        x, noise = args
        kernels.gaussian(
            out, x, noise.key, noise.std, noise.multiply, noise.order, Offset(noise.offset)
        )

    def compute_reference(self, args: GaussianNoiseArgs) -> Tensor:
        x, noise = args
        return reference.gaussian(
            x, to_key_tensor(noise.key), noise.std, noise.multiply, noise.order, noise.offset
        )

    def get_saved_state(self, args: GaussianNoiseArgs, out: Tensor) -> NoiseParams:
        return args.noise

    def backward(
        self, saved: NoiseParams, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        return (self(GaussianNoiseArgs(grad_output, saved)) if saved.multiply else grad_output,)


alpha_dropout_op = _AlphaDropout()
gaussian_noise_op = _GaussianNoise()


@support_dtensor
def _alpha_dropout(x: Tensor, request: DropoutOptions) -> Tensor:
    plan = plan_mask(x, request.shared_dims)
    if (rate := get_export_rate(request)) is not None and (
        not plan.shared_dims or is_channel_dropout(x, plan)
    ):
        out = (torch.feature_alpha_dropout if plan.shared_dims else torch.alpha_dropout)(
            x, rate, True
        )
        return x.copy_(out) if request.inplace else out
    mask = make_mask(x, request, plan)
    if mask is None:
        return x
    return alpha_dropout_op.apply(AlphaDropoutArgs(x, mask, shifted=True), request.inplace)


@replay_calls("p")
def alpha_dropout(
    x: Tensor,
    p: float | Tensor = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
) -> Tensor:
    """Alpha dropout (Klambauer et al. 2017), with PyTorch's formula. It preserves the zero mean and
    unit variance of a SELU network. The mask equals that of `dropout`, and only the key is saved.

    >>> y = rk.alpha_dropout(torch.randn(10**6), 0.2, key=rk.new_key(0))
    >>> round(y.var().item(), 1)
    1.0
    """
    return _alpha_dropout(x, DropoutOptions(p, training, inplace, shared_dims, key))


@support_dtensor
def apply_gaussian_noise(
    x: Tensor, request: DropoutOptions, multiply: bool, offset: int = stream.GAUSSIAN
) -> Tensor:
    """Adds or multiplies by Gaussian noise. `request.p` is the validated standard deviation."""
    plan = plan_mask(x, ())
    if not request.training or is_zero_rate(request.p):
        return x
    if request.inplace:
        check_writable(x)
    key, std = resolve_key(request.key, plan.device), copy_rate(request.p, plan.device)
    return gaussian_noise_op.apply(
        GaussianNoiseArgs(x, NoiseParams(std, key, multiply, plan.order, offset)), request.inplace
    )


@replay_calls()
def gaussian_dropout(
    x: Tensor,
    p: float | Tensor = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    key: Tensor | None = None,
) -> Tensor:
    """Gaussian dropout (Srivastava et al. 2014): multiplies `x` by noise with mean 1 and variance
    `p / (1 - p)`, for `p` below 1. Only the key is saved.

    >>> round(rk.gaussian_dropout(torch.ones(10**6), 0.2).var().item(), 2)
    0.25
    """
    p = check_probability(p)
    if not isinstance(p, Tensor):
        if p == 1:
            raise ValueError("p must be below 1 for Gaussian dropout, got 1.0")
        if p == 0 or not torch.compiler.is_compiling():
            return apply_gaussian_noise(
                x,
                DropoutOptions((p / (1 - p)) ** 0.5 if p else 0.0, training, inplace, (), key),
                True,
            )
        p = as_float64(p, x.device)  # torch 2.11 recompiles for each square root
    rate = stream.clamp_probability(copy_rate(p, p.device), p.device).clamp(max=1 - 2.0**-24)
    return apply_gaussian_noise(
        x, DropoutOptions((rate / (1 - rate)).sqrt(), training, inplace, (), key), True
    )


@replay_calls("std")
def gaussian_noise(
    x: Tensor,
    std: float | Tensor,
    training: bool = True,
    inplace: bool = False,
    *,
    key: Tensor | None = None,
) -> Tensor:
    """`x + std * z` for standard normal z, in one pass.

    >>> round(rk.gaussian_noise(torch.zeros(10**6), 0.5).std().item(), 2)
    0.5
    """
    std = (
        check_probability(std, "std") if isinstance(std, Tensor) else check_nonnegative("std", std)
    )
    return apply_gaussian_noise(x, DropoutOptions(std, training, inplace, (), key), multiply=False)
