"""Dropout (Srivastava et al. 2014)."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._utils.dtypes import downcast, get_compute_dtype, upcast
from .._utils.layout import get_memory_order, unflatten
from . import stream

# A mask as a function of two scalars: the value for kept positions, and that for dropped ones.
MaskSelector = Callable[[Tensor, Tensor], Tensor]


def get_mask_shape(shape: Sequence[int], shared_dims: Sequence[int]) -> list[int]:
    return [1 if dim in shared_dims else size for dim, size in enumerate(shape)]


def make_selector(keep_mask: Tensor) -> MaskSelector:
    return lambda if_kept, if_dropped: torch.where(keep_mask, if_kept, if_dropped)


def apply_mask(x: Tensor, select: MaskSelector, scale: Tensor) -> Tensor:
    """Multiplies by the scaled mask, so a dropped NaN or infinity gives NaN, as in PyTorch."""
    return downcast(upcast(x) * select(scale, scale.new_zeros(())), x.dtype)


def dropout_mask(
    shape: Sequence[int],
    p: float | Tensor,
    key: Tensor,
    shared_dims: Sequence[int] = (),
    order: Sequence[int] = (),
    offset: int = stream.DROPOUT,
) -> Tensor:
    """Returns True where kept. Positions follow `order`, or row-major order with `shared_dims`."""
    mask_shape = get_mask_shape(shape, shared_dims)
    keep_mask = stream.generate_keep_mask(key, p, math.prod(mask_shape), offset)
    return unflatten(keep_mask, mask_shape, () if shared_dims else order).expand(tuple(shape))


def get_dropout_scale(p: float | Tensor, like: Tensor, rescale: bool = True) -> Tensor:
    """Returns 1 / (1 - p) in the compute dtype of `like`, or 0 if everything is dropped."""
    keeps_any = stream.get_keep_threshold(p, like.device) < 2**32
    keep_probability = (1 - stream.clamp_probability(p, like.device)).to(
        get_compute_dtype(like.dtype)
    )
    return (
        torch.where(keeps_any, 1 / keep_probability, 0)
        if rescale
        else keeps_any.to(keep_probability.dtype)
    )


def dropout(
    x: Tensor,
    p: float | Tensor,
    key: Tensor,
    shared_dims: Sequence[int] = (),
    order: Sequence[int] | None = None,
    offset: int = stream.DROPOUT,
    rescale: bool = True,
) -> Tensor:
    order = get_memory_order(x) if order is None else order
    keep_mask = dropout_mask(x.shape, p, key, shared_dims, order, offset)
    return apply_mask(x, make_selector(keep_mask), get_dropout_scale(p, x, rescale))
