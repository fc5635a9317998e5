"""Memory orders, and the strides that map a tensor's elements to mask indices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .types import Order, Strides

CONTIGUOUS = Order(())
DENSE = Strides(())

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def get_channels_last_order(rank: int) -> Order:
    return Order((0, *range(2, rank), 1))


def get_memory_order(x: Tensor) -> Order:
    """Returns the dimensions of `x` by decreasing stride. Broadcast dimensions are not moved."""
    if x.is_contiguous():
        return CONTIGUOUS
    rank = x.dim()
    if rank in _CHANNELS_LAST and x.is_contiguous(memory_format=_CHANNELS_LAST[rank]):
        return get_channels_last_order(rank)
    strides = x.stride()
    strided_dims = [dim for dim in range(rank) if x.shape[dim] != 1 and strides[dim] != 0]
    order = list(range(rank))
    for dim in strided_dims:
        # Compute each rank by counting, because Dynamo cannot sort symbolic strides.
        outer_dims = [
            d
            for d in strided_dims
            if strides[d] > strides[dim] or (strides[d] == strides[dim] and d < dim)
        ]
        order[strided_dims[len(outer_dims)]] = dim
    return Order(tuple(order))


def empty_in_order(like: Tensor, order: Order, dtype: torch.dtype | None = None) -> Tensor:
    """Returns an uninitialized dense tensor with the shape of `like` and the memory `order`."""
    if order:
        return torch.empty_permuted(
            like.shape, order, dtype=dtype or like.dtype, device=like.device
        )
    if dtype is None and like.is_contiguous():
        return torch.empty_like(like)  # Keyword arguments add 50% to the call's time.
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def get_mask_strides(
    shape: Sequence[int], order: Order = CONTIGUOUS, shared_dims: Sequence[int] = ()
) -> Strides:
    """Returns the strides of a dense mask in `order` that is broadcast along `shared_dims`."""
    strides = [0] * len(shape)
    stride = 1
    for dim in reversed(order or range(len(shape))):
        if dim not in shared_dims:
            strides[dim] = stride
            stride = stride * shape[dim]
    return Strides(tuple(strides))


def unflatten(flat: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """Views a 1-D tensor as a tensor with the given `shape` and memory `order`."""
    if not order:
        return flat.view(tuple(shape))
    inverse = [list(order).index(dim) for dim in range(len(shape))]
    return flat.view([shape[dim] for dim in order]).permute(inverse)


def flatten(x: Tensor, order: Sequence[int]) -> Tensor:
    return (x.permute(tuple(order)) if order else x).reshape(-1)
