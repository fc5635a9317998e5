"""Dropout, elementwise or with a mask that is shared along some dimensions."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch.keys import Device, resolve_key, resolve_key_on_device
from .._dispatch.operator import Grads, InplaceOperator, NeedsInputGrad
from .._dispatch.replay import replay_calls
from .._dispatch.sharding import DropoutOptions, support_dtensor
from .._torch_compat.modes import is_exporting
from .._utils.checks import (
    check_dims,
    check_fraction,
    check_probability,
    check_shape_argument,
    check_tensor,
    check_writable,
    copy_rate,
    is_zero_rate,
)
from .._utils.dtypes import get_compute_dtype
from .._utils.layout import (
    CONTIGUOUS,
    DENSE,
    empty_in_order,
    get_channels_last_order,
    get_mask_strides,
    get_memory_order,
)
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Key, Offset, Order, Rate, Size, Strides, to_key_tensor
from ..backends import Kernels
from ..reference import stream
from ..reference.dropout import apply_mask, get_mask_shape
from .packed_mask import PackedMask, make_packed_dropout_mask
from .rate_dropout import apply_rate_dropout

_get_cached_mask_strides = functools.lru_cache(maxsize=256)(get_mask_strides)


class DropoutMask(NamedTuple):
    """The parameters from which a kernel generates the dropout mask, which is never stored."""

    p: Rate
    key: Key
    shared_dims: tuple[int, ...] = ()
    order: Order = CONTIGUOUS
    offset: Size = stream.DROPOUT
    rescale: bool = True

    def apply(self, x: Tensor) -> Tensor:
        return dropout_op(DropoutArgs(x, self))

    def apply_reference(self, x: Tensor) -> Tensor:
        key = to_key_tensor(self.key)
        return reference.dropout(
            x, self.p, key, self.shared_dims, self.order, self.offset, self.rescale
        )

    def generate_packed(self, x: Tensor) -> tuple[PackedMask, Tensor]:
        """Returns the bit-packed mask for `x` and its scale, for use in compiled graphs."""
        shape = get_mask_shape(x.shape, self.shared_dims)
        order = CONTIGUOUS if self.shared_dims else self.order
        return make_packed_dropout_mask(
            x, shape, order, self.key, self.p, self.offset, self.rescale
        )

    def apply_fusible(self, x: Tensor) -> Tensor:
        mask, scale = self.generate_packed(x)
        return apply_mask(x, mask.select, scale)

    def get_strides(self, x: Tensor) -> Strides:
        return (
            _get_cached_mask_strides(x.shape, CONTIGUOUS, self.shared_dims)
            if self.shared_dims
            else DENSE
        )


class DropoutArgs(NamedTuple):
    x: Tensor
    mask: DropoutMask


class _Dropout(InplaceOperator[DropoutArgs, DropoutMask]):
    name = "dropout"

    def allocate(self, args: DropoutArgs) -> Tensor:
        return empty_in_order(args.x, args.mask.order)

    def launch(self, kernels: Kernels, out: Tensor, args: DropoutArgs) -> None:
        x, mask = args
        kernels.dropout(
            out,
            x,
            mask.key,
            mask.p,
            mask.order,
            mask.get_strides(x),
            Offset(mask.offset),
            mask.rescale,
        )

    def compute_reference(self, args: DropoutArgs) -> Tensor:
        return args.mask.apply_reference(args.x)

    def compute_fusible(self, args: DropoutArgs) -> Tensor | None:
        return args.mask.apply_fusible(args.x) if args.x.is_floating_point() else None

    def get_saved_state(self, args: DropoutArgs, out: Tensor) -> DropoutMask:
        return args.mask

    def backward(self, saved: DropoutMask, grad: Tensor, needs_input_grad: NeedsInputGrad) -> Grads:
        # A shared mask is indexed logically, so the gradient can keep its own memory order.
        if saved.shared_dims and 0 not in grad.stride():
            order = get_memory_order(grad)
            saved = saved if order == saved.order else saved._replace(order=order)
        return (self(DropoutArgs(grad, saved)),)


dropout_op = _Dropout()


class MaskPlan(NamedTuple):
    shared_dims: tuple[int, ...]
    order: Order
    device: torch.device


@cache_by_signature
def plan_mask(x: Tensor, shared_dims: Sequence[int]) -> MaskPlan:
    check_tensor("x", x)
    return MaskPlan(check_dims("shared_dims", shared_dims, x.dim()), get_memory_order(x), x.device)


def make_mask(
    x: Tensor, request: DropoutOptions, plan: MaskPlan, rescale: bool = True
) -> DropoutMask | None:
    """Returns the mask's parameters, or None if nothing is dropped.

    This advances the generator, so call it after all other argument checks.
    """
    p = request.p
    if type(p) is not float or not 0.0 < p <= 1.0:
        p = copy_rate(check_probability(p), plan.device)
        if is_zero_rate(p):
            return None
    if not request.training:
        return None
    if request.inplace:
        check_writable(x)
    key = resolve_key(request.key, plan.device)
    return DropoutMask(p, key, plan.shared_dims, plan.order, stream.DROPOUT, rescale)


def get_export_rate(request: DropoutOptions) -> float | None:
    """Returns `p` if this call must export as PyTorch's dropout op, and otherwise None.

    Tools that switch an exported model to eval mode search for that op. A call with a key cannot
    use it, because it would not reproduce the key's mask.
    """
    if request.key is not None or not is_exporting() or isinstance(request.p, Tensor):
        return None
    p = check_fraction("p", request.p)
    return p if request.training and p > 0 else None


def is_channel_dropout(x: Tensor, plan: MaskPlan) -> bool:
    return x.dim() > 2 and sorted(plan.shared_dims) == list(range(2, x.dim()))


def apply_torch_dropout(x: Tensor, p: float, plan: MaskPlan, inplace: bool = False) -> Tensor:
    if not plan.shared_dims:
        return (torch.dropout_ if inplace else torch.dropout)(x, p, True)
    if is_channel_dropout(x, plan):
        return (torch.feature_dropout_ if inplace else torch.feature_dropout)(x, p, True)
    mask_shape = get_mask_shape(x.shape, plan.shared_dims)
    factors = torch.dropout(x.new_ones(mask_shape, dtype=get_compute_dtype(x.dtype)), p, True)
    return x.mul_(factors) if inplace else (x * factors).to(x.dtype)


@support_dtensor
def _dropout(x: Tensor, request: DropoutOptions, rescale: bool) -> Tensor:
    plan, p = plan_mask(x, request.shared_dims), request.p
    if type(p) is not float and isinstance(p, Tensor) and p.numel() != 1 and rescale:
        return apply_rate_dropout(x, p, request)
    if rescale and (export_rate := get_export_rate(request)) is not None:
        return apply_torch_dropout(x, export_rate, plan, request.inplace)
    mask = make_mask(x, request, plan, rescale)
    return x if mask is None else dropout_op.apply(DropoutArgs(x, mask), request.inplace)


@replay_calls("p")
def dropout(
    x: Tensor,
    p: float | Tensor = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
) -> Tensor:
    """Dropout (Srivastava et al. 2014): `x * mask / (1 - p)`. No mask is saved.

    The mask is broadcast along `shared_dims`: (2, 3) on an N, C, H, W input drops entire channels.
    The result has the shape, dtype and memory order of `x`.

    `p` may be a tensor that broadcasts against `x`, such as one rate per feature. It is clamped to
    [0, 1] and must not require grad.

    >>> y = rk.dropout(torch.ones(4, 8, 5, 5), 0.5, shared_dims=(2, 3))
    >>> y.sum(dim=(2, 3)).unique().tolist()
    [0.0, 50.0]
    """
    return _dropout(x, DropoutOptions(p, training, inplace, shared_dims, key), True)


@replay_calls("p")
def apply_dropout(
    x: Tensor,
    p: float | Tensor,
    training: bool,
    inplace: bool,
    shared_dims: Sequence[int],
    key: Tensor | None,
    rescale: bool = True,
) -> Tensor:
    """`dropout` with positional arguments. `rescale=False` omits the factor 1 / (1 - p)."""
    return _dropout(x, DropoutOptions(p, training, inplace, shared_dims, key), rescale)


def get_stochastic_depth_dims(x: Tensor, per_sample: bool) -> tuple[int, ...]:
    return tuple(range(int(per_sample), x.dim())) if isinstance(x, Tensor) else ()


@replay_calls("p")
def stochastic_depth(
    x: Tensor,
    p: float | Tensor,
    training: bool = True,
    inplace: bool = False,
    *,
    per_sample: bool = True,
    key: Tensor | None = None,
) -> Tensor:
    """Stochastic depth (Huang et al. 2016): drops a residual branch's output per sample, or for the
    whole batch, and scales the kept outputs by 1 / (1 - p).

    >>> rk.stochastic_depth(torch.ones(64, 3), 0.5).sum(dim=1).unique().tolist()
    [0.0, 6.0]
    """
    return apply_dropout(x, p, training, inplace, get_stochastic_depth_dims(x, per_sample), key)


def make_expanded_ones(shape: Sequence[int], device: torch.device) -> Tensor:
    """Returns uint8 ones with zero strides. Applying a mask to them materializes the mask."""
    return torch.ones((), dtype=torch.uint8, device=device).expand(tuple(shape))


def get_format_order(memory_format: torch.memory_format, rank: int) -> Order:
    ranks = {torch.contiguous_format: rank, torch.channels_last: 4, torch.channels_last_3d: 5}
    if ranks.get(memory_format) != rank:
        raise ValueError(
            "memory_format must be contiguous_format, channels_last (4-D) or channels_last_3d"
            f" (5-D), got {memory_format} for {rank} dimensions"
        )
    return CONTIGUOUS if memory_format == torch.contiguous_format else get_channels_last_order(rank)


def dropout_mask(
    shape: Sequence[int],
    p: float | Tensor,
    *,
    shared_dims: Sequence[int] = (),
    device: Device = None,
    memory_format: torch.memory_format = torch.contiguous_format,
    key: Tensor | None = None,
) -> Tensor:
    """Returns the mask that `dropout` applies for this shape and memory format: True where kept.

    >>> key, x = rk.new_key(0), torch.ones(3, 5)
    >>> torch.equal(rk.dropout_mask(x.shape, 0.3, key=key), rk.dropout(x, 0.3, key=key) != 0)
    True
    """
    shape, p = check_shape_argument(shape), check_probability(p)
    shared_dims = check_dims("shared_dims", shared_dims, len(shape))
    order = get_format_order(memory_format, len(shape))
    resolved_key = resolve_key_on_device(key, device, is_random=not is_zero_rate(p))
    mask = DropoutMask(
        copy_rate(p, resolved_key.device), resolved_key, shared_dims, order, rescale=False
    )
    return mask.apply(make_expanded_ones(shape, resolved_key.device)).view(torch.bool)
