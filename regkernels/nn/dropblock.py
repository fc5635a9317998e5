"""DropBlock modules."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from .._utils.checks import check_fraction, check_per_axis, to_python_value
from ..ops.dropblock import BlockMask, dropblock, sample_dropblock_mask
from .base import DropLayer
from .scheduled_rate import to_op_rate


class DropBlockNd(DropLayer):
    """`rk.dropblock` as a layer. `eps` is accepted for torchvision compatibility, and unused."""

    spatial_dims: ClassVar[int]
    share_channels = False
    exact_rate = False

    def __init__(
        self,
        p: float,
        block_size: int | Sequence[int],
        inplace: bool = False,
        eps: float = 1e-6,
        *,
        share_channels: bool = False,
        exact_rate: bool = False,
    ) -> None:
        super().__init__()
        block_size = to_python_value("block_size", block_size)
        check_per_axis("block_size", block_size, self.spatial_dims)
        self.p = check_fraction("p", p)
        self.block_size = block_size
        self.inplace = inplace
        self.eps = eps
        self.share_channels = share_channels
        self.exact_rate = exact_rate

    def forward(self, input: Tensor) -> Tensor:
        if self.should_fall_back(input):
            return self.call_original_forward(input)
        if input.dim() != self.spatial_dims + 2:
            raise ValueError(
                f"input must have dimensions N, C and {self.spatial_dims} spatial,"
                f" got shape {tuple(input.shape)}"
            )
        return self.apply_dropblock(input, self.inplace)

    def apply_dropblock(
        self, x: Tensor, inplace: bool, relu: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        """Calls `rk.dropblock` with this layer's settings."""
        return dropblock(
            x,
            to_op_rate(self.p),
            self._get_block_size(x),
            self.training,
            inplace,
            share_channels=self.share_channels,
            exact_rate=self.exact_rate,
            relu=relu,
            residual=residual,
        )

    def sample_mask(self, x: Tensor) -> BlockMask:
        """Samples the mask that this layer would apply to `x` in training."""
        p, block_size = to_op_rate(self.p), self._get_block_size(x)
        return sample_dropblock_mask(x, p, block_size, self.share_channels, self.exact_rate)

    def _get_block_size(self, x: Tensor) -> int | Sequence[int]:
        # torchvision keeps a block square when it shrinks the block to fit the input.
        if self.converted and isinstance(self.block_size, int):
            return min(self.block_size, *x.shape[2:])
        return self.block_size

    def should_fall_back(self, x: Tensor) -> bool:
        return not (self.share_channels or self.exact_rate) and super().should_fall_back(x)

    def extra_repr(self) -> str:
        return self.format_attributes(
            "p", "block_size", inplace=False, share_channels=False, exact_rate=False
        )


class DropBlock1d(DropBlockNd):
    """DropBlock on N, C, L."""

    spatial_dims = 1


class DropBlock2d(DropBlockNd):
    """DropBlock on N, C, H, W."""

    spatial_dims = 2


class DropBlock3d(DropBlockNd):
    """DropBlock on N, C, D, H, W."""

    spatial_dims = 3
