"""Stochastic depth that computes a branch only for the kept samples, with static shapes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch_compat.modes import is_exporting
from .._utils.checks import check_fraction, is_supported_tensor
from ..backends.support import can_run_kernel
from ..ops.dropout import apply_dropout, get_stochastic_depth_dims
from ..ops.skipping import add_samples, choose_samples, fork_samples, gather_samples, view_along
from ..reference import skipping as reference
from .scheduled_rate import ScheduledRate

# Selects, along dimension 0, the samples for which the branch is computed.
SelectSamples = Callable[[Tensor], Tensor]


class ScaledUpdate(NamedTuple):
    """A branch's output before its layer scale, which the residual add then applies."""

    update: Tensor
    scale: Tensor | None = None  # a vector along `dim`
    dim: int = -1

    def apply_scale(self) -> Tensor:
        update, scale, dim = self
        return update if scale is None else update * view_along(scale, dim, update.dim())


Branch = Callable[[SelectSamples], Tensor | ScaledUpdate]


def compute_whole_branch(branch: Branch) -> Tensor:
    """Returns the output of `branch` for every sample."""
    out = branch(lambda x: x)
    return out.apply_scale() if isinstance(out, ScaledUpdate) else out


def _count_computed_samples(p: float, batch_size: int) -> int:
    """The result is at least 1, because DDP waits for the gradients of the branch's parameters."""
    tolerance = reference.COUNT_TOLERANCE
    if torch.compiler.is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        # Dynamo cannot pass a shape that depends on a symbolic float to an autograd Function.
        p, tolerance = guard_scalar(p), guard_scalar(tolerance)
    return max(1, math.ceil((1 - p) * batch_size - tolerance))


def _add_selected_samples(
    residual: Tensor, branch: Branch, selection: reference.SampleSelection
) -> Tensor:
    def select_samples(x: Tensor) -> Tensor:
        nonlocal residual
        if not is_supported_tensor(x) or x.device != residual.device:
            return x.index_select(0, selection.indices.to(x.device))
        if x is not residual:
            return gather_samples(x, selection)
        residual, selected = fork_samples(x, selection)
        return selected

    out = branch(select_samples)
    update, scale, dim = out = out if isinstance(out, ScaledUpdate) else ScaledUpdate(out)
    if all(is_supported_tensor(x) for x in (residual, update, scale) if x is not None):
        return add_samples(residual, update, selection, scale, dim)
    update = out.apply_scale()
    dtype = torch.promote_types(residual.dtype, update.dtype)
    return reference.add_samples(update, residual, None, selection, True, dtype)


def add_kept_samples(
    residual: Tensor, branch: Branch, p: float | ScheduledRate, rescale: bool = True
) -> Tensor:
    """Returns `residual + branch`, where each sample's branch is dropped with probability `p`."""
    rate: float | Tensor
    if isinstance(p, ScheduledRate):
        rate, min_rate = p.to_rate_tensor(), p.get_lower_bound()
    else:
        rate = min_rate = check_fraction("p", p)
    # A traced or exported graph would store the count as a constant, and use it at any batch size.
    if not is_exporting():
        count = _count_computed_samples(min_rate, residual.shape[0])
        if count < residual.shape[0] and (
            torch.compiler.is_compiling() or can_run_kernel(residual.device, "add_samples")
        ):
            selection = choose_samples(residual, rate, count, rescale)
            return _add_selected_samples(residual, branch, selection)
    update = compute_whole_branch(branch)
    return residual + apply_dropout(
        update, rate, True, False, get_stochastic_depth_dims(update, True), None, rescale
    )
