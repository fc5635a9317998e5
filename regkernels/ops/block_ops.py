"""The fused dropout ops as a converted block calls them. `x` and `p` are already validated.

A function returns None if it cannot fuse its other tensors. Those checks are here so that a replay
skips them.

Each result has the dtype and the memory order that PyTorch's separate ops give, and each mask is
the one that `rk.dropout(x, p)` would generate. `rk.explain` reports the functions by name.
"""

import torch
from torch import Tensor

from .._dispatch.keys import resolve_key
from .._dispatch.replay import replay_calls
from .._utils.checks import is_supported_tensor
from .._utils.layout import get_memory_order
from .._utils.types import Activation, Rate
from .dropout import DropoutMask
from .fused_dropout import FusedDropoutArgs, fused_dropout_op
from .norm import MAX_FUSED_WIDTH, AddNormArgs, NormConfig, add_norm_op


def _create_mask(x: Tensor, p: Rate) -> DropoutMask:
    return DropoutMask(p, resolve_key(None, x.device), (), get_memory_order(x))


@replay_calls("p")
def activation_dropout(x: Tensor, p: Rate, activation: Activation, saves_output: bool) -> Tensor:
    """With `saves_output`, ReLU's backward reads the result, which must then not be modified."""
    mask, saves_output = _create_mask(x, p), saves_output and activation == "relu"
    return fused_dropout_op(
        FusedDropoutArgs(x, None, None, mask, activation, x.dtype, saves_output=saves_output)
    )


def _can_fuse_add(x: Tensor, residual: Tensor, is_residual_first: bool) -> bool:
    return (
        is_supported_tensor(residual)
        # The first operand determines the sum's memory order.
        and (residual if is_residual_first else x).is_contiguous()
        and residual.shape == x.shape
        and (residual.dtype is x.dtype or (residual.dtype is torch.float32 and x.itemsize == 2))
        and residual.device == x.device
    )


def _can_fuse_norm(x: Tensor, dtype: torch.dtype, parameters: list[Tensor], centered: bool) -> bool:
    """`dtype` is that of the sum."""
    order = get_memory_order(x)
    if dtype.itemsize == 2 and torch.is_autocast_enabled(x.device.type):
        # Only layer_norm on the CPU keeps a 16-bit dtype, and it accepts float32 parameters.
        if not (centered and x.is_cpu):
            return False
        dtype = torch.float32
    return (
        all(
            is_supported_tensor(parameter)
            and (parameter.dtype, parameter.shape, parameter.device)
            == (dtype, x.shape[-1:], x.device)
            for parameter in parameters
        )
        and x.shape[-1] <= MAX_FUSED_WIDTH
        and (not order or order[-1] == x.ndim - 1)
    )


@replay_calls("p")
def dropout_add(x: Tensor, p: Rate, residual: Tensor, is_residual_first: bool) -> Tensor | None:
    """The result is contiguous, and has the dtype of `residual`."""
    if not _can_fuse_add(x, residual, is_residual_first):
        return None
    mask = _create_mask(x, p)
    return fused_dropout_op(
        FusedDropoutArgs(x, None, residual, mask, "none", residual.dtype, is_contiguous=True)
    )


@replay_calls("p")
def dropout_add_norm(
    x: Tensor,
    p: Rate,
    residual: Tensor,
    is_residual_first: bool,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    returns_sum: bool,
) -> tuple[Tensor, Tensor | None] | None:
    """Returns the norm and, if `returns_sum`, the sum. Both are like `dropout_add`'s result."""
    parameters = [weight] if bias is None else [weight, bias]
    if not (
        _can_fuse_add(x, residual, is_residual_first)
        and _can_fuse_norm(x, residual.dtype, parameters, centered)
    ):
        return None
    config = NormConfig(p, resolve_key(None, x.device), eps, centered, get_memory_order(x), True)
    args = AddNormArgs(x, residual, weight, bias, config)
    return add_norm_op(args)[:2] if returns_sum else (add_norm_op.compute_first_output(args), None)
