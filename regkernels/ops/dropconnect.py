"""DropConnect: a linear layer with a random mask on its weights."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch.keys import resolve_key
from .._dispatch.operator import DifferentiableOperator, Grads, NeedsInputGrad
from .._dispatch.replay import replay_calls
from .._dispatch.sharding import DropoutOptions
from .._utils.checks import (
    cast_for_autocast,
    check_linear_operands,
    check_probability,
    check_tensor,
    copy_rate,
    is_zero_rate,
)
from .._utils.dtypes import upcast
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Key, Offset, Rate, to_key_tensor
from ..backends import Kernels
from ..reference import stream
from ..reference.dropconnect import compute_dropconnect_grads
from ..reference.dropout import get_dropout_scale
from .dropout import DropoutMask, get_export_rate


class WeightMask(NamedTuple):
    """The parameters from which a kernel generates the weight masks."""

    p: Rate
    key: Key
    offset: int = stream.CONNECTIONS


class DropConnectArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    mask: WeightMask


class _BackwardArgs(NamedTuple):
    grad_output: Tensor
    x: Tensor
    weight: Tensor
    mask: WeightMask
    needs_x_grad: bool = True
    needs_weight_grad: bool = True


class LinearGrads(NamedTuple):
    """A gradient that was not requested is an empty tensor."""

    x: Tensor
    weight: Tensor


class _DropConnect(DifferentiableOperator[DropConnectArgs, Tensor, DropConnectArgs, Tensor]):
    name, grad_input_count = "dropconnect", 3

    def allocate(self, args: DropConnectArgs) -> Tensor:
        return args.x.new_empty((args.x.shape[0], args.weight.shape[0]))

    def launch(self, kernels: Kernels, out: Tensor, args: DropConnectArgs) -> None:
        x, weight, mask = args.x.contiguous(), args.weight.contiguous(), args.mask
        bias = None if args.bias is None else args.bias.contiguous()
        kernels.dropconnect(
            out, x, weight, bias, mask.key, mask.p, Offset(mask.offset), stream.DROPOUT
        )

    def compute_reference(self, args: DropConnectArgs) -> Tensor:
        x, weight, bias, mask = args
        return reference.dropconnect(x, weight, bias, mask.p, to_key_tensor(mask.key), mask.offset)

    def get_saved_state(self, args: DropConnectArgs, out: Tensor) -> DropConnectArgs:
        return DropConnectArgs(args.x, args.weight, None, args.mask)

    def backward(
        self, saved: DropConnectArgs, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        needs_x_grad, needs_weight_grad, needs_bias_grad = needs_input_grad[: self.grad_input_count]
        mask = saved.mask
        grad_x = grad_weight = grad_bias = None
        if needs_x_grad or needs_weight_grad:
            grad_x, grad_weight = dropconnect_backward_op(
                _BackwardArgs(
                    grad_output, saved.x, saved.weight, mask, needs_x_grad, needs_weight_grad
                )
            )
        if needs_bias_grad:
            masked_grad = DropoutMask(mask.p, mask.key).apply(upcast(grad_output))
            grad_bias = masked_grad.sum(dim=0).to(grad_output.dtype)
        return (
            grad_x if needs_x_grad else None,
            grad_weight if needs_weight_grad else None,
            grad_bias,
        )


class _DropConnectBackward(
    DifferentiableOperator[_BackwardArgs, LinearGrads, _BackwardArgs, Grads]
):
    """Computes both gradients in one op, so that the mask is generated once."""

    name, grad_input_count = "dropconnect_backward", 3

    def allocate(self, args: _BackwardArgs) -> LinearGrads:
        x = args.x
        return LinearGrads(
            x.new_empty(x.shape if args.needs_x_grad else 0),
            x.new_empty(args.weight.shape if args.needs_weight_grad else 0),
        )

    def launch(self, kernels: Kernels, out: LinearGrads, args: _BackwardArgs) -> None:
        matrices = args.grad_output.contiguous(), args.x.contiguous(), args.weight.contiguous()
        mask = args.mask
        kernels.dropconnect_backward(
            out.x, out.weight, *matrices, mask.key, mask.p, Offset(mask.offset)
        )

    def compute_reference(self, args: _BackwardArgs) -> LinearGrads:
        mask = args.mask
        x, weight = compute_dropconnect_grads(
            args.grad_output, args.x, args.weight, mask.p, to_key_tensor(mask.key), mask.offset
        )
        return LinearGrads(
            x if args.needs_x_grad else x.new_empty(0),
            weight if args.needs_weight_grad else x.new_empty(0),
        )

    def get_saved_state(self, args: _BackwardArgs, out: LinearGrads) -> _BackwardArgs:
        return args

    def backward(
        self, saved: _BackwardArgs, grads: Grads, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        # The output and both gradients are partial derivatives of one scalar that is linear in each
        # of grad_output, x and weight, so double backward reuses the same ops.
        (grad_grad_x, grad_grad_weight), x, weight, mask = grads, saved.x, saved.weight, saved.mask
        if grad_grad_x is None or not saved.needs_x_grad:
            grad_grad_x = torch.zeros_like(x)
        if grad_grad_weight is None or not saved.needs_weight_grad:
            grad_grad_weight = torch.zeros_like(weight)
        x_term = dropconnect_op(DropConnectArgs(grad_grad_x, weight, None, mask))
        weight_term = dropconnect_op(DropConnectArgs(x, grad_grad_weight, None, mask))
        operand_grads = self(_BackwardArgs(saved.grad_output, grad_grad_x, grad_grad_weight, mask))
        return x_term + weight_term, *operand_grads


dropconnect_op = _DropConnect()
dropconnect_backward_op = _DropConnectBackward()


def _apply_shared_mask(args: DropConnectArgs) -> Tensor:
    x, weight, bias, (p, key, offset) = args
    # addmm's alpha must be a graph constant, and must not be 0, which would suppress NaN.
    is_constant = not isinstance(p, Tensor) and not torch.compiler.is_compiling() and p != 1
    scale = 1 / (1 - float(p)) if is_constant else None
    # Scaling in the mask kernel saves two launches in backward. It would round a 16-bit weight,
    # unless the scale is 2, so those are only masked, and the matmul's accumulator is scaled.
    rescale = weight.element_size() >= 4 or scale == 2
    weight = DropoutMask(p, key, offset=offset, rescale=rescale).apply(weight)
    if bias is not None:
        bias = DropoutMask(p, key, rescale=rescale).apply(bias)
    if rescale:
        return torch.nn.functional.linear(x, weight, bias)
    if scale is None:
        return torch.nn.functional.linear(x, weight, bias) * get_dropout_scale(p, x)
    if bias is None:
        return torch.addmm(x.new_empty(()), x, weight.t(), beta=0, alpha=scale)
    return torch.addmm(bias, x, weight.t(), beta=scale, alpha=scale)


@cache_by_signature
def _check_and_get_device(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.device:
    check_linear_operands(x, weight, bias, (check_tensor("x", x).dtype,))
    return x.device


@replay_calls()
def dropconnect(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    p: float | Tensor = 0.5,
    training: bool = True,
    *,
    per_example: bool = True,
    key: Tensor | None = None,
) -> Tensor:
    """DropConnect (Wan et al. 2013): `((mask * weight) @ x + bias_mask * bias) / (1 - p)`.

    `x` is [..., in_features], `weight` [out_features, in_features] and `bias` [out_features]. Each
    example along the leading dimensions has its own mask, which is generated inside the matmul and
    never stored. `per_example=False` uses one mask for the batch, and costs as much as a dense
    matmul.

    >>> rk.dropconnect(torch.ones(2, 3, 16), torch.ones(4, 16), p=0.25).shape
    torch.Size([2, 3, 4])
    """
    x, weight, bias = cast_for_autocast(x), cast_for_autocast(weight), cast_for_autocast(bias)
    device, p = _check_and_get_device(x, weight, bias), check_probability(p)
    if not training or is_zero_rate(p):
        return torch.nn.functional.linear(x, weight, bias)
    if (
        not per_example
        and (rate := get_export_rate(DropoutOptions(p, True, False, (), key))) is not None
    ):
        bias = None if bias is None else torch.dropout(bias, rate, True)
        return torch.nn.functional.linear(x, torch.dropout(weight, rate, True), bias)
    *batch_shape, in_features = x.shape
    rows = x if len(batch_shape) == 1 else x.reshape(math.prod(batch_shape), in_features)
    args = DropConnectArgs(
        rows, weight, bias, WeightMask(copy_rate(p, device), resolve_key(key, device))
    )
    out = dropconnect_op(args) if per_example else _apply_shared_mask(args)
    return out if len(batch_shape) == 1 else out.view(*batch_shape, weight.shape[0])
