"""Pooling modules."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._utils.checks import check_per_axis
from ..ops.pooling import PerAxis, fractional_max_pool2d, fractional_max_pool3d, stochastic_pool2d


def _apply_pooling(
    layer: torch.nn.FractionalMaxPool2d | torch.nn.FractionalMaxPool3d,
    function: Callable[..., Tensor],
    input: Tensor,
) -> Tensor:
    sizes = layer.kernel_size, layer.output_size, layer.output_ratio
    return function(input, *sizes, layer.return_indices, layer._random_samples)


class FractionalMaxPool2d(torch.nn.FractionalMaxPool2d):
    """`torch.nn.FractionalMaxPool2d` on `rk.fractional_max_pool2d`. It is also random in eval."""

    def forward(self, input: Tensor) -> Tensor:
        return _apply_pooling(self, fractional_max_pool2d, input)


class FractionalMaxPool3d(torch.nn.FractionalMaxPool3d):
    """`torch.nn.FractionalMaxPool3d` on `rk.fractional_max_pool3d`. It is also random in eval."""

    def forward(self, input: Tensor) -> Tensor:
        return _apply_pooling(self, fractional_max_pool3d, input)


class StochasticPool2d(torch.nn.Module):
    """`rk.stochastic_pool2d` as a layer."""

    def __init__(self, kernel_size: PerAxis, stride: PerAxis | None = None) -> None:
        super().__init__()
        self.kernel_size = check_per_axis("kernel_size", kernel_size, 2)
        self.stride = self.kernel_size if stride is None else check_per_axis("stride", stride, 2)

    def forward(self, input: Tensor) -> Tensor:
        return stochastic_pool2d(input, self.kernel_size, self.stride, self.training)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}"
