"""LoRA and DoRA adapters with dropout, built on `dropout_linear`.

LoRA writes the adapter's product first, and the base layer's matmul accumulates into it (beta = 1).
Backward does the same for the input's gradient. So neither pass has a full-size add, and the extra
read of the buffer overlaps with the base layer's compute-bound matmul.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._dispatch.operator import Context, Grads, can_bypass_dispatcher
from .._dispatch.replay import replay_calls
from .._dispatch.replayed_function import define_apply
from .._torch_compat.modes import is_forward_ad_enabled, is_transforming
from .._utils.checks import cast_for_autocast
from .dropout import DropoutMask
from .dropout_linear import (
    DropoutLinearBackwardArgs,
    apply_masked_linear,
    dropout_linear_backward_op,
    make_input_mask,
    make_input_placeholder,
    to_matrix,
)


def can_accumulate() -> bool:
    """Returns whether `apply_dropout_lora` may be called. Its Function supports only reverse-mode
    autograd, and a compiler fuses the adds into adjacent kernels."""
    return not (is_compiling() or is_transforming() or is_forward_ad_enabled())


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _accumulate_product(
    out: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Returns `beta * out + alpha * left @ right`, and may overwrite `out`."""
    # Selective checkpointing caches the outputs of matmuls, and rejects writes to them.
    if torch.is_grad_enabled() or not can_bypass_dispatcher(out, left):
        return torch.addmm(out, left, right, beta=beta, alpha=alpha)
    return out.addmm_(left, right, beta=beta, alpha=alpha)


def _add_to_dense_base(
    x: Tensor, weight: Tensor, bias: Tensor | None, low_rank: Tensor, up: Tensor, scaling: float
) -> Tensor:
    if bias is None:
        out, beta = torch.mm(low_rank, up.t()), scaling
    else:
        out, beta = torch.addmm(_cast(bias, up.dtype), low_rank, up.t(), alpha=scaling), 1
    return _accumulate_product(_cast(out, x.dtype), to_matrix(x), weight.t(), beta)


def _add_to_base_output(out: Tensor, low_rank: Tensor, up: Tensor, scaling: float) -> Tensor:
    if out.dtype is up.dtype:
        return _accumulate_product(out, low_rank, up.t(), alpha=scaling)
    update = torch.mm(low_rank, up.t())
    if can_bypass_dispatcher(out):
        return out.add_(update, alpha=scaling)
    return torch.add(out, update, alpha=scaling).to(out.dtype)


class _LoraOptions(NamedTuple):
    mask: DropoutMask | None
    scaling: float
    x_dtype: torch.dtype
    saves_x: bool


def _forward(
    ctx: Context,
    x: Tensor,
    down: Tensor,
    up: Tensor,
    weight: Tensor | None,
    addend: Tensor,
    options: _LoraOptions,
) -> tuple[Tensor, Tensor]:
    """The low-rank activation is an output too, so that double backward reaches x and down."""
    low_rank, scaling = apply_masked_linear(x, down, options.mask), options.scaling
    if weight is None:
        out = _add_to_base_output(to_matrix(addend.detach()), to_matrix(low_rank), up, scaling)
    else:
        out = _add_to_dense_base(x, weight, addend, to_matrix(low_rank), up, scaling)
    ctx.save_for_backward(x if options.saves_x else None, down, up, weight, low_rank)
    ctx.set_materialize_grads(False)
    ctx.options, ctx.has_tensors = options, True
    # Autograd forbids in-place ops on a view that a Function returns, unless it is detached.
    return out.view(*x.shape[:-1], out.shape[1]).detach(), low_rank


def _compute_grads(ctx: Context, saved_tensors: Sequence[Any], grads: Grads) -> Grads:
    (x, down, up, weight, low_rank), (grad_output, grad_low_rank) = saved_tensors, grads
    needs_x, needs_down, needs_up, needs_weight, needs_addend, _ = ctx.needs_input_grad
    mask, scaling, x_dtype, _ = ctx.options
    grad_x = grad_down = grad_up = grad_weight = grad_addend = None
    if grad_output is None:
        grad_output = up.new_zeros((*low_rank.shape[:-1], len(up)), dtype=x_dtype)
    grad_rows, low_rank_rows = to_matrix(grad_output), to_matrix(low_rank)
    grad_update = _cast(grad_rows, up.dtype)

    # With beta=0, addmm reads only the shape of its first operand, and alpha costs no launch.
    if needs_up:
        grad_up = torch.addmm(up, grad_update.t(), low_rank_rows, beta=0, alpha=scaling)
    if needs_x or needs_down:
        grad = torch.addmm(low_rank_rows, grad_update, up, beta=0, alpha=scaling)
        grad = _cast(grad, down.dtype).view(low_rank.shape)
        if grad_low_rank is not None:
            grad = grad + grad_low_rank
        if x is None:
            x = make_input_placeholder(grad, down, x_dtype)
        grad_x, grad_down = _compute_down_grads(grad, x, down, mask, needs_x, needs_down)
    if grad_x is not None and weight is not None:
        grad_x = _accumulate_product(to_matrix(grad_x), grad_rows, weight).view(x.shape)
    if needs_weight:
        grad_weight = grad_rows.t() @ to_matrix(x)
    if needs_addend:
        grad_addend = grad_output if weight is None else grad_rows.sum(dim=0)
    return grad_x, grad_down, grad_up, grad_weight, grad_addend, None


def _compute_down_grads(
    grad: Tensor, x: Tensor, down: Tensor, mask: DropoutMask | None, needs_x: bool, needs_down: bool
) -> tuple[Tensor | None, Tensor | None]:
    if mask is None:
        return (
            _cast(grad @ down, x.dtype) if needs_x else None,
            to_matrix(grad).t() @ _cast(to_matrix(x), down.dtype) if needs_down else None,
        )
    grad_x, grad_down = dropout_linear_backward_op(
        DropoutLinearBackwardArgs(grad, x, down, mask, needs_x, needs_down)
    )
    return grad_x if needs_x else None, grad_down if needs_down else None


_apply_lora = define_apply("Lora", _forward, _compute_grads)


@replay_calls("p")
def apply_dropout_lora(
    x: Tensor,
    weight: Tensor | None,
    addend: Tensor | None,
    down: Tensor,
    up: Tensor,
    scaling: float,
    p: float | Tensor,
    training: bool,
) -> Tensor:
    """Returns `base + scaling * dropout(x, p) @ down.T @ up.T`, in the dtype of `base`.

    `base` is `F.linear(x, weight, addend)`. If `weight` is None it is `addend`, which may be
    overwritten. `x` is saved only if `down` or `weight` requires grad.
    """
    if weight is not None:
        x, weight = cast_for_autocast(x), cast_for_autocast(weight)
        addend = cast_for_autocast(addend)
    down, up = cast_for_autocast(down), cast_for_autocast(up)
    mask = make_input_mask(x, down, p, training)
    saves_x = down.requires_grad or (weight is not None and weight.requires_grad)
    options = _LoraOptions(mask, scaling, x.dtype, saves_x)
    return _apply_lora(x, down, up, weight, addend, options)[0]


def apply_dropout_dora(
    x: Tensor,
    base_output: Tensor,
    weight: Tensor,
    magnitude: Tensor,
    down: Tensor,
    up: Tensor,
    scaling: float,
    p: float | Tensor,
    training: bool,
) -> Tensor:
    """Adds a DoRA adapter (Liu et al. 2024) to `base_output`, without saving the dropped input.

    With `d = dropout(x, p)`, `update = scaling * up @ down` and `g = magnitude / norm(weight +
    update)`, the adapter is `(g - 1) * d @ (weight + update).T + d @ update.T`. The norm is taken
    over each row, and is a constant for autograd.
    """
    with torch.no_grad():
        norm = torch.add(weight.to(down.dtype), up @ down, alpha=scaling).norm(dim=1)
    down = cast_for_autocast(down)
    mask = make_input_mask(x, down, p, training)
    low_rank = apply_masked_linear(x, down, mask)
    update = torch.nn.functional.linear(low_rank * scaling, up)
    adapted = apply_masked_linear(x, weight.to(down.dtype), mask) + update
    return torch.addcmul(base_output + update, magnitude / norm - 1, adapted)
