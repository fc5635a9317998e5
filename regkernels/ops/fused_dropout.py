"""Dropout fused with adjacent ops: `residual + mask * activation(x + bias)` in one pass."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from .._dispatch.operator import Grads, InplaceOperator, NeedsInputGrad
from .._dispatch.replay import replay_calls
from .._dispatch.sharding import DropoutOptions, support_dtensor
from .._utils.checks import (
    check_choice,
    check_shape_and_device,
    check_tensor,
    check_writable,
    may_overlap,
)
from .._utils.dtypes import upcast
from .._utils.layout import CONTIGUOUS, empty_in_order
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Activation, Offset, Order
from ..backends import Kernels
from ..reference import activations
from ..reference.fused_dropout import compute_fused_dropout
from .dropout import (
    DropoutMask,
    MaskPlan,
    apply_torch_dropout,
    get_export_rate,
    make_mask,
    plan_mask,
)


class Mask(Protocol):
    """The interface of the dropout and DropBlock masks."""

    @property
    def order(self) -> Order: ...

    def apply(self, x: Tensor) -> Tensor:
        """Returns `x` masked and scaled, computed by a kernel."""

    def apply_reference(self, x: Tensor) -> Tensor: ...

    def apply_fusible(self, x: Tensor) -> Tensor: ...


class FusedDropoutArgs(NamedTuple):
    x: Tensor
    bias: Tensor | None
    residual: Tensor | None
    mask: Mask
    activation: Activation
    dtype: torch.dtype
    # Backward runs the same kernel, with `factor=grad_output` and the activation's derivative.
    factor: Tensor | None = None
    use_derivative: bool = False
    # Whether the output is contiguous. Otherwise it has the mask's memory order.
    is_contiguous: bool = False
    # For ReLU: whether backward reads the output instead of x. Both have the same sign where kept.
    saves_output: bool = False

    def evaluate(self, apply_mask: Callable[[Tensor], Tensor]) -> Tensor:
        """Evaluates the fused expression in PyTorch ops, with `apply_mask` as the dropout step."""
        x, bias, residual, _, activation, dtype, factor, use_derivative = self[:8]
        out = compute_fused_dropout(
            x, bias, residual, factor, activation, use_derivative, dtype, apply_mask
        )
        return out.contiguous() if self.is_contiguous else out


class FusedDropoutSaved(NamedTuple):
    x: Tensor | None  # x and bias are saved only for an activation's derivative
    bias: Tensor | None
    mask: Mask
    activation: Activation
    dtype: torch.dtype  # of x
    bias_dtype: torch.dtype


class FusedDropoutOperator(InplaceOperator[FusedDropoutArgs, FusedDropoutSaved]):
    """The base operator. There is one subclass per mask type."""

    grad_input_count = 3

    def allocate(self, args: FusedDropoutArgs) -> Tensor:
        x, dtype = args.x, args.dtype
        order = CONTIGUOUS if args.is_contiguous else args.mask.order
        return empty_in_order(x, order, None if dtype is x.dtype else dtype)

    def compute_reference(self, args: FusedDropoutArgs) -> Tensor:
        return args.evaluate(args.mask.apply_reference)

    def compute_fusible(self, args: FusedDropoutArgs) -> Tensor:
        return args.evaluate(args.mask.apply_fusible)

    def get_saved_state(self, args: FusedDropoutArgs, out: Tensor) -> FusedDropoutSaved:
        x, bias, dtype = args.x, args.bias, args.x.dtype
        bias_dtype = dtype if bias is None else bias.dtype
        if args.activation == "none":
            return FusedDropoutSaved(None, None, args.mask, "none", dtype, bias_dtype)
        if args.saves_output:
            x, bias = out, None
        return FusedDropoutSaved(x, bias, args.mask, args.activation, dtype, bias_dtype)

    def backward(
        self, saved: FusedDropoutSaved, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        x, bias, mask, activation, dtype, bias_dtype = saved
        needs_x_grad, needs_bias_grad, needs_residual_grad = needs_input_grad[
            : self.grad_input_count
        ]
        if not (needs_x_grad or needs_bias_grad):
            return None, None, grad_output
        if x is None:
            grad_x = self(FusedDropoutArgs(grad_output, None, None, mask, "none", dtype))
        elif torch.is_grad_enabled():  # double backward, for which there is no kernel
            grad_x = compute_fused_dropout(
                x, bias, None, grad_output, activation, True, dtype, mask.apply
            )
        else:
            grad_x = self(
                FusedDropoutArgs(
                    x, bias, None, mask, activation, dtype, factor=grad_output, use_derivative=True
                )
            )
        grad_bias = None
        # Sum in the bias dtype, because the result can overflow the dtype of x.
        if needs_bias_grad:
            rows = grad_x.unsqueeze(0)
            sum_dtype = torch.promote_types(dtype, bias_dtype)
            grad_bias = rows.sum(tuple(range(grad_x.dim())), dtype=sum_dtype)
        return grad_x, grad_bias, grad_output if needs_residual_grad else None


class _FusedDropout(FusedDropoutOperator):
    name = "apply_fused_dropout"
    field_types = {"mask": DropoutMask}  # noqa: RUF012

    def launch(self, kernels: Kernels, out: Tensor, args: FusedDropoutArgs) -> None:
        x, mask = args.x, args.mask
        assert isinstance(mask, DropoutMask)
        bias = None if args.bias is None else args.bias.contiguous()
        kernels.apply_fused_dropout(
            out,
            x,
            bias,
            args.factor,
            args.residual,
            args.activation,
            args.use_derivative,
            mask.key,
            mask.p,
            mask.order,
            mask.get_strides(x),
            Offset(mask.offset),
            mask.rescale,
        )


fused_dropout_op = _FusedDropout()


def check_feature_vector(name: str, x: Tensor, vector: Tensor | None) -> None:
    """Checks that `vector`, if given, has the size of the last dimension of `x`."""
    if vector is None:
        return
    if x.dim() == 0:
        raise ValueError(f"x must have at least one dimension when {name} is given, got a scalar")
    check_shape_and_device(name, vector, x.shape[-1:], x.device)


def get_result_dtype(x: Tensor, residual: Tensor | None, allow_promotion: bool) -> torch.dtype:
    """Returns `x.dtype`, or float32 for a 16-bit `x` with a float32 residual."""
    dtype = check_tensor("residual", residual).dtype
    check_shape_and_device("residual", residual, x.shape, x.device)
    promoted_dtype = torch.promote_types(x.dtype, dtype)
    if promoted_dtype != x.dtype and (not allow_promotion or promoted_dtype != torch.float32):
        raise TypeError(f"residual must be no wider than x ({x.dtype}) in this call, got {dtype}")
    return promoted_dtype


def prepare_residual(residual: Tensor, x: Tensor, dtype: torch.dtype, inplace: bool) -> Tensor:
    """Casts `residual` to `dtype`, and copies it if an in-place write to `x` could modify it."""
    if residual.dtype != dtype:
        return residual.to(dtype)
    return residual.clone() if inplace and may_overlap(x, residual) else residual


def apply_without_dropout(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, activation: Activation, inplace: bool
) -> Tensor:
    """Computes `residual + activation(x + bias)` with PyTorch ops."""
    if inplace and (bias is not None or residual is not None or activation != "none"):
        check_writable(x)
    if inplace and bias is None and (activation == "none" or residual is None):
        x = x.relu_() if activation == "relu" else x
        return x if residual is None else x.add_(residual)
    # Upcast, so that adding the bias and applying the activation round only once.
    out = activations.apply_activation(x if bias is None else upcast(x), bias, activation)
    out = out.to(x.dtype) if residual is None else (out + residual).to(residual.dtype)
    return x.copy_(out) if inplace else out


class _Plan(NamedTuple):
    mask: MaskPlan
    dtype: torch.dtype


@cache_by_signature
def _make_plan(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation,
    shared_dims: Sequence[int],
    inplace: bool,
) -> _Plan:
    mask = plan_mask(x, shared_dims)
    check_feature_vector("bias", x, bias)
    return _Plan(
        mask, get_result_dtype(x, residual, not inplace) if activation == "none" else x.dtype
    )


@support_dtensor
def _fused_dropout(
    x: Tensor,
    request: DropoutOptions,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation,
) -> Tensor:
    inplace = request.inplace
    plan = _make_plan(x, bias, residual, activation, request.shared_dims, inplace)
    if inplace and bias is not None and may_overlap(x, bias):
        bias = bias.clone()
    if residual is not None:
        residual = prepare_residual(residual, x, plan.dtype, inplace)
    if (rate := get_export_rate(request)) is not None:
        apply_mask = functools.partial(apply_torch_dropout, p=rate, plan=plan.mask)
        out = compute_fused_dropout(
            x, bias, residual, None, activation, False, plan.dtype, apply_mask
        )
        return x.copy_(out) if inplace else out
    mask = make_mask(x, request, plan.mask)
    if mask is None:
        return apply_without_dropout(x, bias, residual, activation, inplace)
    return fused_dropout_op.apply(
        FusedDropoutArgs(x, bias, residual, mask, activation, plan.dtype), inplace
    )


@replay_calls("p")
def dropout_add(
    x: Tensor,
    residual: Tensor,
    p: float | Tensor,
    training: bool = True,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
) -> Tensor:
    """`residual + dropout(x + bias)` in one pass. Only the key is saved for backward.

    `residual` has the shape of `x`, and `bias` has the size of its last dimension. A 16-bit `x`
    with a float32 residual gives float32. `inplace=True` overwrites `x`. Sharing every dimension
    but the first gives stochastic depth with its residual add.

    >>> rk.dropout_add(torch.ones(1000), torch.ones(1000), 0.5).unique()
    tensor([1., 3.])
    """
    return _fused_dropout(
        x, DropoutOptions(p, training, inplace, shared_dims, key), bias, residual, "none"
    )


@replay_calls("p")
def activation_dropout(
    x: Tensor,
    p: float | Tensor,
    training: bool = True,
    *,
    activation: str = "gelu",
    bias: Tensor | None = None,
    key: Tensor | None = None,
) -> Tensor:
    """`dropout(activation(x + bias))` in one pass, saving only its inputs and the key.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu".

    >>> rk.activation_dropout(torch.tensor([-1.0, 1.0]).repeat(500), 0.5, activation="relu").max()
    tensor(2.)
    """
    check_choice("activation", activation, tuple(activations.ACTIVATIONS))
    return _fused_dropout(
        x, DropoutOptions(p, training, False, (), key), bias, None, cast(Activation, activation)
    )
