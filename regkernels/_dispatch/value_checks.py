"""Validates the values in a tensor: raises ValueError on the CPU, and asserts on a CUDA device.

Each check returns a copy, so that a compiler can neither remove it nor move it after its consumer.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._torch_compat.tensors import assert_async
from .._utils.call_recorder import record_call
from .._utils.checks import INDEX_DTYPES, check_fraction, check_no_grad, check_shape_and_device
from .._utils.types import Rate, Size
from ..backends import cpu_kernels
from .operator import Args, Operator


class RequireArgs(NamedTuple):
    value: Tensor
    valid: Tensor
    message: str


class RequireIndicesArgs(NamedTuple):
    value: Tensor
    bound: Size  # exclusive
    ignore_index: int | None
    is_permutation: bool
    message: str


def _check_and_copy(value: Tensor, valid: Tensor, message: str) -> Tensor:
    if value.is_cuda:
        assert_async(valid.all(), message)
    elif not valid.all():
        raise ValueError(f"{message}, got {value[~valid][0].item()}")
    return value.clone(memory_format=torch.contiguous_format)


class _ValueCheck(Operator[Args, Tensor]):
    def allocate(self, args: Args) -> Tensor:
        value, *_ = args
        return value.new_empty(value.shape)

    def compute_reference(self, args: Args) -> Tensor:
        value, *_ = args
        return value


class _Require(_ValueCheck[RequireArgs]):
    name = "require"

    def run(self, args: RequireArgs) -> Tensor:
        return _check_and_copy(*args)


class _RequireIndices(_ValueCheck[RequireIndicesArgs]):
    name = "require_indices"

    def run(self, args: RequireIndicesArgs) -> Tensor:
        value = args.value
        if value.is_cpu:
            out = torch.empty_like(value, memory_format=torch.contiguous_format)
            record_call(cpu_kernels.copy_valid_indices, out, *args)
            return out
        if args.is_permutation:
            valid = value.sort().values == torch.arange(args.bound, device=value.device)
        else:
            valid = value.clamp(0, args.bound - 1) == value
        valid = valid if args.ignore_index is None else valid | (value == args.ignore_index)
        return _check_and_copy(value, valid, args.message)


_require_op = _Require()
_require_indices_op = _RequireIndices()


def check_values(value: Tensor, valid: Tensor, message: str) -> Tensor:
    return _require_op(RequireArgs(value, valid, message))


def check_permutation(perm: Tensor, batch_size: int, device: torch.device) -> Tensor:
    check_shape_and_device("perm", perm, (batch_size,), device, INDEX_DTYPES)
    message = "perm must contain each index of the batch exactly once"
    return _require_indices_op(RequireIndicesArgs(perm.long(), batch_size, None, True, message))


def check_lengths(value: Tensor, max_length: int) -> Tensor:
    message = "lengths must be at least 0 and at max_length the number of frames"
    return _require_indices_op(
        RequireIndicesArgs(value.long(), max_length + 1, None, False, message)
    )


def check_labels(target: Tensor, classes: int, ignore_index: int | None = None) -> Tensor:
    message = "target must be at least 0 and below the number of classes"
    return _require_indices_op(
        RequireIndicesArgs(target.long(), classes, ignore_index, False, message)
    )


def _check_lam(lam: Tensor, batch_size: int, device: torch.device) -> None:
    check_no_grad("lam", lam)
    check_shape_and_device("lam", lam, (batch_size,) if lam.dim() else (), device)


def check_mixing_weights(lam: float | Tensor, batch_size: int, device: torch.device) -> Tensor:
    """Returns `lam` as float32[batch_size], from a number, a 0-d tensor or one value per sample."""
    if not isinstance(lam, Tensor):
        lam = check_fraction("lam", lam)
        if not torch.compiler.is_compiling():
            return torch.full((batch_size,), lam, dtype=torch.float32, device=device)
        # Unlike torch.full, a product does not specialize the graph on the value of lam.
        return torch.ones(batch_size, dtype=torch.float32, device=device) * lam
    _check_lam(lam, batch_size, device)
    lam = lam.expand(batch_size)
    return check_values(lam.float(), lam.clamp(0, 1) == lam, "lam must be between 0 and 1")


class MixingOverrides(NamedTuple):
    """Mixing parameters that the caller supplied, which are not sampled. The sampling kernels
    validate their values while copying them, so no additional launch is needed."""

    perm: Tensor | None = None
    lam: Rate | None = None


def check_mixing_overrides(
    perm: Tensor | None, lam: Rate | None, batch_size: int, device: torch.device
) -> MixingOverrides:
    """Validates everything except the values in the tensors."""
    if perm is not None:
        check_shape_and_device("perm", perm, (batch_size,), device, INDEX_DTYPES)
        perm = perm.long()
    if isinstance(lam, Tensor):
        _check_lam(lam, batch_size, device)
        lam = lam if lam.element_size() >= 4 else lam.float()
    elif lam is not None:
        lam = check_fraction("lam", lam)
    return MixingOverrides(perm, lam)
