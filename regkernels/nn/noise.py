"""Alpha dropout and Gaussian noise modules."""

import torch
from torch import Tensor

from .._utils.checks import check_fraction, check_nonnegative
from ..ops.noise import alpha_dropout, gaussian_dropout, gaussian_noise
from .base import DropLayer
from .scheduled_rate import to_op_rate


class AlphaDropout(DropLayer, torch.nn.AlphaDropout):  # type: ignore[misc]
    """`torch.nn.AlphaDropout` implemented by `rk.alpha_dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        if self.should_fall_back(input):
            return self.call_original_forward(input)
        # PyTorch's layer accepts `inplace` and ignores it, and a converted model may rely on that.
        inplace = self.inplace and not self.converted
        return alpha_dropout(input, to_op_rate(self.p), self.training, inplace)


class FeatureAlphaDropout(DropLayer, torch.nn.FeatureAlphaDropout):  # type: ignore[misc]
    """Alpha dropout of whole channels of N, C, ..."""

    def forward(self, input: Tensor) -> Tensor:
        if self.should_fall_back(input):
            return self.call_original_forward(input)
        inplace, shared_dims = self.inplace and not self.converted, tuple(range(2, input.dim()))
        return alpha_dropout(
            input, to_op_rate(self.p), self.training, inplace, shared_dims=shared_dims
        )


class GaussianDropout(DropLayer):
    """`rk.gaussian_dropout` as a layer."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p = check_fraction("p", p)
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return gaussian_dropout(input, to_op_rate(self.p), self.training, self.inplace)

    def extra_repr(self) -> str:
        return self.format_attributes("p", inplace=False)


class GaussianNoise(torch.nn.Module):
    """`rk.gaussian_noise` as a layer."""

    def __init__(self, std: float, inplace: bool = False) -> None:
        super().__init__()
        self.std = check_nonnegative("std", std)
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return gaussian_noise(input, self.std, self.training, self.inplace)

    def extra_repr(self) -> str:
        return f"std={self.std}"
