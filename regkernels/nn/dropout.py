"""Dropout modules. Each subclasses its `torch.nn` counterpart, if any, so isinstance finds it."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._utils.checks import check_fraction, check_tensor, is_zero_rate
from .._utils.dtypes import upcast
from ..ops.dropout import apply_dropout, dropout_mask
from ..reference.dropout import get_dropout_scale
from .base import DropLayer
from .scheduled_rate import to_op_rate

SequenceBatch = TypeVar("SequenceBatch", Tensor, PackedSequence)


class SharedDropout(DropLayer):
    """Dropout whose mask is shared along the dimensions that `get_shared_dims` returns."""

    inplace = False

    def get_shared_dims(self, rank: int) -> Sequence[int]:
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        if self.converted and self.should_fall_back(input):
            return self.call_original_forward(input)
        if not self.training:
            return input
        shared_dims = self.get_shared_dims(input.dim())
        return apply_dropout(input, to_op_rate(self.p), True, self.inplace, shared_dims, None)


class Dropout(SharedDropout, torch.nn.Dropout):  # type: ignore[misc]
    """`torch.nn.Dropout` implemented by `rk.dropout`, with that function's `shared_dims`."""

    shared_dims: Sequence[int] = ()

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, shared_dims: Sequence[int] = ()
    ) -> None:
        super().__init__(check_fraction("p", p), inplace)
        self.shared_dims = shared_dims

    def get_shared_dims(self, rank: int) -> Sequence[int]:
        return self.shared_dims

    def should_fall_back(self, x: Tensor) -> bool:
        return self.shared_dims == () and super().should_fall_back(x)

    def extra_repr(self) -> str:
        return self.format_attributes("p", "inplace", shared_dims=())


class ChannelDropout(SharedDropout):
    spatial_dims: ClassVar[int]

    def get_shared_dims(self, rank: int) -> Sequence[int]:
        spatial_dims = self.spatial_dims
        # A 3-D input to Dropout2d is ambiguous: PyTorch assumes N, C, L, but it may be C, H, W.
        if rank == spatial_dims + 2 or (rank == spatial_dims + 1 and spatial_dims != 2):
            return tuple(range(rank - spatial_dims, rank))
        if self.converted and spatial_dims > 1:
            return tuple(range(2 if spatial_dims == 2 else 1, rank))
        raise ValueError(
            f"input must have dimensions N, C and {spatial_dims} spatial, got {rank} dimensions;"
            " use rk.nn.Dropout(shared_dims=...) for other layouts"
        )


class Dropout1d(ChannelDropout, torch.nn.Dropout1d):  # type: ignore[misc]
    """Drops whole channels of N, C, L or C, L."""

    spatial_dims = 1


class Dropout2d(ChannelDropout, torch.nn.Dropout2d):  # type: ignore[misc]
    """Drops whole channels of N, C, H, W."""

    spatial_dims = 2


class Dropout3d(ChannelDropout, torch.nn.Dropout3d):  # type: ignore[misc]
    """Drops whole channels of N, C, D, H, W or C, D, H, W."""

    spatial_dims = 3


class LockedDropout(SharedDropout):
    """Dropout with one mask for all time steps (Gal and Ghahramani 2016), on T, N, ... or N, T, ...

    A `PackedSequence` gets the same mask as its padded batch, and is never modified in place.
    """

    def __init__(self, p: float = 0.5, inplace: bool = False, *, batch_first: bool = False) -> None:
        super().__init__()
        self.p = check_fraction("p", p)
        self.inplace = inplace
        self.batch_first = batch_first

    def get_shared_dims(self, rank: int) -> Sequence[int]:
        return (1,) if self.batch_first else (0,)

    def forward(self, input: SequenceBatch) -> SequenceBatch:
        if not isinstance(input, PackedSequence):
            return super().forward(input)
        data: Tensor = check_tensor("input", input.data)
        batch_sizes, p = input.batch_sizes, to_op_rate(self.p)
        if not self.training or is_zero_rate(p):
            return input
        mask = dropout_mask((int(batch_sizes[0]), *data.shape[1:]), p, device=data.device)
        mask = mask if input.sorted_indices is None else mask[input.sorted_indices]
        # At each time step, the rows belong to the longest sequences, in sorted order.
        is_active = torch.arange(len(mask), device="cpu") < batch_sizes[:, None]
        sequence_indices = is_active.nonzero()[:, 1]
        masked = upcast(data * mask[sequence_indices.to(data.device, non_blocking=True)])
        return input._replace(data=(masked * get_dropout_scale(p, masked)).to(data.dtype))

    def extra_repr(self) -> str:
        return self.format_attributes("p", inplace=False, batch_first=False)
