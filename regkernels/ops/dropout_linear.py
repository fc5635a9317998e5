"""Dropout fused into a linear layer, as in LoRA. Backward regenerates the mask from the key.

With few output features, the kernels mask `x` as they load it. Otherwise the masked input is
written to a temporary tensor for PyTorch's matmul.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch.operator import DifferentiableOperator, Grads, NeedsInputGrad
from .._dispatch.replay import replay_calls
from .._dispatch.sharding import DropoutOptions
from .._utils.checks import cast_for_autocast, check_linear_operands
from .._utils.dtypes import get_compute_dtype
from .._utils.layout import empty_in_order
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Offset, Order, to_key_tensor
from ..backends import Kernels
from .dropconnect import LinearGrads
from .dropout import (
    DropoutArgs,
    DropoutMask,
    MaskPlan,
    dropout_op,
    get_export_rate,
    make_mask,
    plan_mask,
)

MAX_FUSED_OUT_FEATURES = 64  # must equal the CPU kernel's limit


class DropoutLinearArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    mask: DropoutMask


class DropoutLinearBackwardArgs(NamedTuple):
    grad_output: Tensor
    x: Tensor
    weight: Tensor
    mask: DropoutMask
    needs_x_grad: bool = True
    needs_weight_grad: bool = True


@functools.cache
def _supports_fused_matmul(device: torch.device) -> bool:
    """Returns False below compute capability 8.0, where `tl.dot` uses no tensor cores and the
    kernels spill registers. cuBLAS computes the matmul there."""
    if device.type != "cuda" or torch.version.hip:
        return True
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _can_use_fused_kernel(x: Tensor, weight: Tensor, order: Order) -> bool:
    """The kernels require the last dimension innermost, and cast only to or from float32."""
    dtypes = {x.dtype, weight.dtype}
    return (
        0 < weight.shape[0] <= MAX_FUSED_OUT_FEATURES
        and x.numel() > 0
        and (not order or order[-1] == len(order) - 1)
        and (len(dtypes) == 1 or (torch.float32 in dtypes and torch.float64 not in dtypes))
        and _supports_fused_matmul(x.device)
    )


def to_matrix(tensor: Tensor, order: Order | None = None) -> Tensor:
    """Flattens the leading dimensions in `order`. Returns a view if the strides allow one."""
    if order:
        tensor = tensor.permute(order)
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _to_row_major(x: Tensor, order: Order) -> Tensor:
    matrix = to_matrix(x, order)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _compute_dropped_matrix(x: Tensor, weight: Tensor, mask: DropoutMask) -> Tensor:
    return to_matrix(dropout_op.run(DropoutArgs(x.to(weight.dtype), mask)))


def make_input_placeholder(grad_output: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a one-element substitute for `x`, whose values only the weight's gradient needs."""
    return grad_output.new_empty((), dtype=dtype).expand(*grad_output.shape[:-1], weight.shape[1])


def _allocate_partials(
    result: Tensor, reduced_size: int, parallel_size: int, out_features: int
) -> Tensor:
    """Allocates partial sums for a reduction that is split into parallel chunks.

    There are no more chunks than fill a GPU, and if there are several, they have at most 1/8 as
    many elements as `x` in total.
    """
    chunk_count = max(
        min(reduced_size // max(8 * out_features, 64), 2**16 // parallel_size, 1024), 1
    )
    return result.new_empty((chunk_count, result.numel()), dtype=get_compute_dtype(result.dtype))


class _DropoutLinear(DifferentiableOperator[DropoutLinearArgs, Tensor, DropoutLinearArgs, Tensor]):
    name, grad_input_count = "dropout_linear", 3

    def allocate(self, args: DropoutLinearArgs) -> Tensor:
        return args.weight.new_empty((*args.x.shape[:-1], args.weight.shape[0]))

    def launch(self, kernels: Kernels, out: Tensor, args: DropoutLinearArgs) -> None:
        x, weight, bias, mask = args
        if not _can_use_fused_kernel(x, weight, mask.order):
            dropped = _compute_dropped_matrix(x, weight, mask)
            # Autocast does not apply to a matmul that is given out=.
            if bias is None:
                torch.mm(dropped, weight.t(), out=to_matrix(out))
            else:
                torch.addmm(bias, dropped, weight.t(), out=to_matrix(out))
            return
        ordered_out = empty_in_order(out, mask.order) if mask.order else out
        x = _to_row_major(x, mask.order)
        (row_count, in_features), out_features = x.shape, weight.shape[0]
        kernels.dropout_linear(
            to_matrix(ordered_out, mask.order),
            _allocate_partials(out, in_features, row_count, out_features),
            x,
            weight.contiguous(),
            None if bias is None else bias.contiguous(),
            mask.key,
            mask.p,
            Offset(mask.offset),
        )
        if mask.order:
            out.copy_(ordered_out)

    def compute_reference(self, args: DropoutLinearArgs) -> Tensor:
        x, weight, bias, mask = args
        return reference.dropout_linear(
            x, weight, bias, mask.p, to_key_tensor(mask.key), mask.order
        )

    def get_saved_state(self, args: DropoutLinearArgs, out: Tensor) -> DropoutLinearArgs:
        return DropoutLinearArgs(args.x, args.weight, None, args.mask)

    def backward(
        self, saved: DropoutLinearArgs, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        needs_x_grad, needs_weight_grad, needs_bias_grad = needs_input_grad[: self.grad_input_count]
        grad_x = grad_weight = None
        if needs_x_grad or needs_weight_grad:
            x, weight = saved.x, saved.weight
            if not needs_weight_grad:  # A compiled graph then does not save x.
                x = make_input_placeholder(grad_output, weight, x.dtype)
            grad_x, grad_weight = dropout_linear_backward_op(
                DropoutLinearBackwardArgs(
                    grad_output, x, weight, saved.mask, needs_x_grad, needs_weight_grad
                )
            )
        return (
            grad_x if needs_x_grad else None,
            grad_weight if needs_weight_grad else None,
            to_matrix(grad_output).sum(dim=0) if needs_bias_grad else None,
        )


class _DropoutLinearBackward(
    DifferentiableOperator[DropoutLinearBackwardArgs, LinearGrads, DropoutLinearBackwardArgs, Grads]
):
    """Computes both gradients in one op, so that the mask is generated once."""

    name, grad_input_count = "dropout_linear_backward", 3

    def allocate(self, args: DropoutLinearBackwardArgs) -> LinearGrads:
        x, weight = args.x, args.weight
        return LinearGrads(
            empty_in_order(x, args.mask.order) if args.needs_x_grad else x.new_empty(0),
            weight.new_empty(weight.shape if args.needs_weight_grad else 0),
        )

    def launch(self, kernels: Kernels, out: LinearGrads, args: DropoutLinearBackwardArgs) -> None:
        weight, mask = args.weight, args.mask
        if not _can_use_fused_kernel(args.x, weight, mask.order):
            self._launch_unfused(kernels, out, args)
            return
        # Without the weight's gradient, the kernels read only the shape and dtype of x.
        x = _to_row_major(args.x if args.needs_weight_grad else out.x, mask.order)
        (row_count, in_features), out_features = x.shape, weight.shape[0]
        kernels.dropout_linear_backward(
            to_matrix(out.x, mask.order) if args.needs_x_grad else out.x,
            out.weight,
            _allocate_partials(out.weight, row_count, in_features, out_features),
            to_matrix(args.grad_output, mask.order).contiguous(),
            x,
            weight.contiguous(),
            mask.key,
            mask.p,
            Offset(mask.offset),
        )

    def _launch_unfused(
        self, kernels: Kernels, out: LinearGrads, args: DropoutLinearBackwardArgs
    ) -> None:
        grad_output, x, weight, mask = to_matrix(args.grad_output), args.x, args.weight, args.mask
        if args.needs_weight_grad:
            torch.mm(grad_output.t(), _compute_dropped_matrix(x, weight, mask), out=out.weight)
        if args.needs_x_grad:
            unmasked_grad = weight.new_empty(x.shape)
            torch.mm(grad_output, weight, out=to_matrix(unmasked_grad))
            if x.dtype == weight.dtype:
                dropout_op.launch(kernels, out.x, DropoutArgs(unmasked_grad, mask))
            else:
                out.x.copy_(dropout_op.run(DropoutArgs(unmasked_grad, mask)))

    def compute_reference(self, args: DropoutLinearBackwardArgs) -> LinearGrads:
        grad_output, x, weight, mask, needs_x_grad, needs_weight_grad = args
        return LinearGrads(
            mask.apply_reference(grad_output @ weight).to(x.dtype)
            if needs_x_grad
            else x.new_empty(0),
            to_matrix(grad_output).t() @ to_matrix(mask.apply_reference(x.to(weight.dtype)))
            if needs_weight_grad
            else weight.new_empty(0),
        )

    def get_saved_state(
        self, args: DropoutLinearBackwardArgs, out: LinearGrads
    ) -> DropoutLinearBackwardArgs:
        return args

    def backward(
        self, saved: DropoutLinearBackwardArgs, grads: Grads, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        # grad_x does not depend on x, and grad_weight does not depend on weight.
        (grad_grad_x, grad_grad_weight), grad_output, mask = grads, saved.grad_output, saved.mask
        grad_grad_output, grad_x, grad_weight = torch.zeros_like(grad_output), None, None
        if grad_grad_x is not None and saved.needs_x_grad:
            grad_grad_output = grad_grad_output + dropout_linear_op(
                DropoutLinearArgs(grad_grad_x, saved.weight, None, mask)
            )
            grad_weight = self(
                DropoutLinearBackwardArgs(grad_output, grad_grad_x, saved.weight, mask, False)
            ).weight
        if grad_grad_weight is not None and saved.needs_weight_grad:
            grad_grad_output = grad_grad_output + dropout_linear_op(
                DropoutLinearArgs(saved.x, grad_grad_weight, None, mask)
            )
            grad_x = self(
                DropoutLinearBackwardArgs(grad_output, saved.x, grad_grad_weight, mask, True, False)
            ).x
        return grad_grad_output, grad_x, grad_weight


dropout_linear_op = _DropoutLinear()
dropout_linear_backward_op = _DropoutLinearBackward()


@cache_by_signature
def _make_plan(x: Tensor, weight: Tensor, bias: Tensor | None) -> MaskPlan:
    check_linear_operands(x, weight, bias)
    return plan_mask(x, ())


def make_input_mask(
    x: Tensor, weight: Tensor, p: float | Tensor, training: bool
) -> DropoutMask | None:
    """Validates the operands, and returns a new mask for `x`, or None if nothing is dropped."""
    return make_mask(x, DropoutOptions(p, training, False, (), None), _make_plan(x, weight, None))


def apply_masked_linear(
    x: Tensor, weight: Tensor, mask: DropoutMask | None, bias: Tensor | None = None
) -> Tensor:
    if mask is None:
        return torch.nn.functional.linear(x.to(weight.dtype), weight, bias)
    return dropout_linear_op(DropoutLinearArgs(x, weight, bias, mask))


@replay_calls("p")
def dropout_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    p: float | Tensor = 0.5,
    training: bool = True,
    *,
    key: Tensor | None = None,
) -> Tensor:
    """`F.linear(rk.dropout(x, p), weight, bias)`, saving neither the dropped input nor its mask.

    `x` is [..., in_features], `weight` [out_features, in_features] and `bias` [out_features]. `x`
    is cast to the weight's dtype internally and saved uncast, so layers that share an input, such
    as LoRA adapters (Hu et al. 2021), share one saved tensor. With at most 64 output features and
    the last dimension of `x` innermost in memory, the mask is generated inside the matmul and the
    dropped input is never written. On a GPU that requires compute capability 8.0.

    >>> key, x, weight = rk.new_key(0), torch.ones(2, 3, 32).bfloat16(), torch.ones(4, 32)
    >>> out = rk.dropout_linear(x, weight, p=0.5, key=key)
    >>> torch.equal(out, rk.dropout(x, 0.5, key=key).float() @ weight.t())
    True
    """
    weight, bias = cast_for_autocast(weight), cast_for_autocast(bias)
    plan, request = _make_plan(x, weight, bias), DropoutOptions(p, training, False, (), key)
    if (rate := get_export_rate(request)) is not None:
        dropped = torch.dropout(x.to(weight.dtype), rate, True)
        return torch.nn.functional.linear(dropped, weight, bias)
    return apply_masked_linear(x, weight, make_mask(x, request, plan), bias)
