"""Dropout with a tensor of rates that broadcasts against the input."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch.keys import resolve_key
from .._dispatch.operator import Grads, InplaceOperator, NeedsInputGrad
from .._dispatch.sharding import DropoutOptions
from .._utils.checks import check_dims, check_no_grad, check_shape_and_device, check_writable
from .._utils.dtypes import get_compute_dtype
from .._utils.layout import CONTIGUOUS, empty_in_order, get_memory_order
from .._utils.types import Key, Order, to_key_tensor
from ..backends import Kernels
from ..reference import stream
from ..reference.dropout import get_mask_shape


class RateMask(NamedTuple):
    rates: Tensor
    key: Key
    order: Order


class RateDropoutArgs(NamedTuple):
    x: Tensor
    mask: RateMask


class _RateDropout(InplaceOperator[RateDropoutArgs, RateMask]):
    name = "rate_dropout"

    def allocate(self, args: RateDropoutArgs) -> Tensor:
        return empty_in_order(args.x, args.mask.order)

    def launch(self, kernels: Kernels, out: Tensor, args: RateDropoutArgs) -> None:
        x, mask = args
        kernels.rate_dropout(
            out, x, mask.rates.expand(x.shape), mask.key, mask.order, stream.DROPOUT
        )

    def compute_reference(self, args: RateDropoutArgs) -> Tensor:
        x, mask = args
        return reference.rate_dropout(x, mask.rates, to_key_tensor(mask.key), mask.order)

    def get_saved_state(self, args: RateDropoutArgs, out: Tensor) -> RateMask:
        return args.mask

    def backward(self, saved: RateMask, grad: Tensor, needs_input_grad: NeedsInputGrad) -> Grads:
        return (self(RateDropoutArgs(grad, saved)),)


rate_dropout = _RateDropout()


def apply_rate_dropout(x: Tensor, p: Tensor, request: DropoutOptions) -> Tensor:
    check_shape_and_device("p", p, p.shape, x.device)
    check_no_grad("p", p)
    shared_dims = check_dims("shared_dims", request.shared_dims, x.dim())
    mask_shape = get_mask_shape(x.shape, shared_dims)
    if p.dim() > x.dim() or any(
        size != 1 and size != mask_size
        for size, mask_size in zip(p.shape, mask_shape[x.dim() - p.dim() :], strict=True)
    ):
        raise ValueError(
            f"p must broadcast to the mask's shape, {tuple(mask_shape)}, got {tuple(p.shape)}"
        )
    if not request.training:
        return x
    if request.inplace:
        check_writable(x)
    rates, key = p.float().nan_to_num(0.0).clamp(0, 1), resolve_key(request.key, x.device)
    if not shared_dims:
        return rate_dropout.apply(
            RateDropoutArgs(x, RateMask(rates, key, get_memory_order(x))), request.inplace
        )
    ones = torch.ones(mask_shape, dtype=get_compute_dtype(x.dtype), device=x.device)
    factors = rate_dropout(RateDropoutArgs(ones, RateMask(rates, key, CONTIGUOUS)))
    return x.mul_(factors) if request.inplace else (x * factors).to(x.dtype)
