"""Concrete dropout, a relaxation of dropout that is differentiable in the rate."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch.keys import resolve_key
from .._dispatch.operator import (
    DifferentiableOperator,
    Grads,
    NeedsInputGrad,
    Operator,
    compute_vjp,
)
from .._dispatch.replay import replay_calls
from .._utils.checks import check_broadcastable, check_positive
from .._utils.dtypes import get_compute_dtype
from .._utils.layout import CONTIGUOUS, empty_in_order, flatten
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Key, Order, to_key_tensor
from ..backends import Kernels
from ..reference import stream
from .dropout import plan_mask

# Backward reduces the gradient of the logits in parallel chunks of rows.
_MIN_CHUNK_ROWS, _MAX_CHUNKS = 8, 512
# A row of logits shorter than the minimum is repeated up to the target, to fill a kernel's tile.
_MIN_ROW_SIZE, _TARGET_ROW_SIZE = 512, 1024


class ConcreteDropoutArgs(NamedTuple):
    x: Tensor
    logits: Tensor  # 1-D, with a size divisible by 8; repeats along x in memory order
    key: Key
    temperature: float
    order: Order


class _BackwardArgs(NamedTuple):
    grad_output: Tensor
    saved: ConcreteDropoutArgs


class ConcreteDropoutGrads(NamedTuple):
    x: Tensor
    partials: Tensor  # [chunks, row_size]: partial sums of the gradient of the logits


def _compute_grads(grad_output: Tensor, args: ConcreteDropoutArgs) -> Grads:
    def run_reference(x: Tensor, logits: Tensor) -> Tensor:
        return concrete_dropout_op.compute_reference(args._replace(x=x, logits=logits))

    return compute_vjp(run_reference, [args.x, args.logits], grad_output)


class _ConcreteDropout(
    DifferentiableOperator[ConcreteDropoutArgs, Tensor, ConcreteDropoutArgs, Tensor]
):
    name, grad_input_count = "concrete_dropout", 2

    def allocate(self, args: ConcreteDropoutArgs) -> Tensor:
        return empty_in_order(args.x, args.order)

    def launch(self, kernels: Kernels, out: Tensor, args: ConcreteDropoutArgs) -> None:
        x, logits, key, temperature, order = args
        kernels.concrete_dropout(
            out, None, x, None, logits, key, temperature, order, stream.DROPOUT
        )

    def compute_reference(self, args: ConcreteDropoutArgs) -> Tensor:
        x, logits, key, temperature, order = args
        return reference.concrete_dropout(x, logits, to_key_tensor(key), temperature, order)

    def get_saved_state(self, args: ConcreteDropoutArgs, out: Tensor) -> ConcreteDropoutArgs:
        return args

    def backward(
        self, saved: ConcreteDropoutArgs, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        if torch.is_grad_enabled():  # double backward, for which there is no kernel
            return _compute_grads(grad_output, saved)
        grad_x, partials = concrete_dropout_backward(_BackwardArgs(grad_output, saved))
        return grad_x, partials.sum(dim=0)


class _ConcreteDropoutBackward(Operator[_BackwardArgs, ConcreteDropoutGrads]):
    name, kernel = "concrete_dropout_backward", "concrete_dropout"

    def allocate(self, args: _BackwardArgs) -> ConcreteDropoutGrads:
        x, logits, order = args.saved.x, args.saved.logits, args.saved.order
        chunk_count = torch.sym_min(
            x.numel() // (_MIN_CHUNK_ROWS * logits.shape[0]) + 1, _MAX_CHUNKS
        )
        return ConcreteDropoutGrads(
            empty_in_order(x, order), logits.new_empty(chunk_count, logits.shape[0])
        )

    def launch(self, kernels: Kernels, out: ConcreteDropoutGrads, args: _BackwardArgs) -> None:
        grad_output, (x, logits, key, temperature, order) = args
        kernels.concrete_dropout(
            out.x, out.partials, x, grad_output, logits, key, temperature, order, stream.DROPOUT
        )

    def compute_reference(self, args: _BackwardArgs) -> ConcreteDropoutGrads:
        grad_x, grad_logits = _compute_grads(*args)
        assert grad_x is not None and grad_logits is not None
        unused_chunk_count = self.allocate(args).partials.shape[0] - 1
        partials = torch.nn.functional.pad(grad_logits[None], (0, 0, 0, unused_chunk_count))
        return ConcreteDropoutGrads(grad_x, partials)


concrete_dropout_op = _ConcreteDropout()
concrete_dropout_backward = _ConcreteDropoutBackward()


class _Plan(NamedTuple):
    temperature: float
    order: Order
    shared_shape: tuple[int, ...] | None  # the mask's shape, if shared_dims is not empty
    period_shape: tuple[int, ...]  # the innermost block of x over which the logits do not repeat
    repeat_count: int  # periods per row


@cache_by_signature
def _make_plan(x: Tensor, logit: Tensor, temperature: float, shared_dims: Sequence[int]) -> _Plan:
    wrapped_dims, order, *_ = plan_mask(x, shared_dims)
    check_broadcastable("logit", logit, x)
    logit_shape = (1,) * (x.dim() - logit.dim()) + tuple(logit.shape)
    if any(logit_shape[dim] != 1 for dim in wrapped_dims):
        raise ValueError(f"logit must not vary along shared_dims, got shape {tuple(logit.shape)}")
    shape = tuple(1 if dim in wrapped_dims else size for dim, size in enumerate(x.shape))
    order, period_shape, logit_varies = CONTIGUOUS if wrapped_dims else order, [1] * x.dim(), False
    for dim in order or range(x.dim()):
        logit_varies = logit_varies or logit_shape[dim] != 1
        period_shape[dim] = shape[dim] if logit_varies else 1
    period_size = max(math.prod(period_shape), 1)
    repeat_count = 1 if period_size % 8 == 0 else 8
    if period_size * repeat_count < _MIN_ROW_SIZE:
        repeat_count *= _TARGET_ROW_SIZE // (period_size * repeat_count)
    temperature = check_positive("temperature", temperature)
    return _Plan(
        temperature, order, shape if wrapped_dims else None, tuple(period_shape), repeat_count
    )


def _make_logit_row(logit: Tensor, plan: _Plan) -> Tensor:
    """Lays out `logit` as the 1-D row that the kernel repeats along `x`."""
    if logit.numel() == 1:
        return logit.reshape(1).expand(_TARGET_ROW_SIZE)
    period_logits = flatten(logit.expand(plan.period_shape), plan.order)
    return period_logits if plan.repeat_count == 1 else period_logits.repeat(plan.repeat_count)


@replay_calls()
def concrete_dropout(
    x: Tensor,
    logit: Tensor,
    training: bool = True,
    *,
    temperature: float = 0.1,
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
) -> Tensor:
    """Concrete dropout (Gal, Hron and Kendall 2017), whose rate `p = sigmoid(logit)` is learned.

    It computes `x * sigmoid((log(u / (1 - u)) - logit) / temperature) / (1 - p)` for uniform u,
    which converges to `dropout` with the same key as `temperature` approaches 0. `logit` broadcasts
    against `x`: one value for the layer, or one per feature. Only `x`, `logit` and the key are
    saved.

    >>> logit = torch.zeros((), requires_grad=True)
    >>> rk.concrete_dropout(torch.ones(10**5), logit).square().mean().backward()
    >>> (logit.grad > 0).item()
    True
    """
    plan = _make_plan(x, logit, temperature, shared_dims)
    if not training:
        return x
    if x.numel() == 0:  # logit still gets a gradient, which DDP requires of every parameter
        return x * logit.to(x.dtype)
    logit, resolved_key = logit.to(get_compute_dtype(x.dtype)), resolve_key(key, x.device)
    values = x if plan.shared_shape is None else logit.new_ones(plan.shared_shape)
    out = concrete_dropout_op(
        ConcreteDropoutArgs(
            values, _make_logit_row(logit, plan), resolved_key, plan.temperature, plan.order
        )
    )
    return out if plan.shared_shape is None else (x * out).to(x.dtype)
