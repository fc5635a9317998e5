"""Layers that sample their output from its mean and variance instead of sampling each weight."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .._dispatch.keys import Device
from .._torch_compat.layer_mixins import FullPrecisionParameter, NoTransformerFastPath
from .._torch_compat.modules import get_conv_forward
from .._utils.checks import check_fraction, check_number, check_probability, is_zero_rate
from .._utils.dtypes import as_float64, get_compute_dtype, upcast
from ..ops.gaussian_sample import gaussian_sample
from ..reference.dropout import get_dropout_scale
from .base import DropLayer
from .regularization_terms import gather_if_sharded, match_grad_placements
from .scheduled_rate import to_op_rate

LinearFunction = Callable[[Tensor, Tensor, Tensor | None], Tensor]
IntOrPair = int | tuple[int, int]

# Molchanov et al.'s approximation of the KL divergence from the log-uniform prior.
_KL_SCALE, _KL_SHIFT, _KL_SLOPE = 0.63576, 1.87320, 1.48695


def _sample_output(
    linear_function: LinearFunction, x: Tensor, mean: Tensor, weight_variance: Tensor
) -> Tensor:
    if mean.dtype != torch.float16:
        return gaussian_sample(mean, linear_function(x.square(), weight_variance.to(x.dtype), None))
    # The squares overflow or underflow float16.
    with torch.autocast(x.device.type, enabled=False):
        return gaussian_sample(mean, linear_function(upcast(x).square(), weight_variance, None))


class FastDropoutLinear(DropLayer, torch.nn.Linear):
    """A `torch.nn.Linear`, with the same state dict, with fast dropout (Wang and Manning 2013).

    In training, each output is sampled from a Gaussian with the mean and variance that dropout on
    the input would give it. The outputs are independent, so this approximates per-example
    DropConnect with two dense matmuls.

    >>> rk.nn.FastDropoutLinear(8, 3, p=0.2)(torch.ones(5, 8)).shape
    torch.Size([5, 3])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        p: float = 0.5,
    ) -> None:
        p = check_fraction("p", p)
        if p == 1:
            raise ValueError("p must be below 1 for fast dropout, got 1.0")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        mean, p = F.linear(input, self.weight, self.bias), check_probability(to_op_rate(self.p))
        if not self.training or is_zero_rate(p):
            return mean
        squared_weight = upcast(self.weight).square()
        odds = as_float64(p, mean.device) * get_dropout_scale(p, squared_weight)
        return _sample_output(F.linear, input, mean, squared_weight * odds)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.format_attributes('p')}"


class _Variational(FullPrecisionParameter, DropLayer):
    """Each weight is a Gaussian with the mean `weight` and the variance `exp(log_variance)`."""

    # In bfloat16 the spacing of values near -10 is 0.06, so updates would round to zero.
    full_precision_parameter = "log_variance"
    weight: Tensor

    def _add_variances(self, threshold: float) -> None:
        self.threshold = check_number("threshold", threshold)
        dtype = get_compute_dtype(self.weight.dtype)
        self.log_variance = torch.nn.Parameter(torch.empty_like(self.weight, dtype=dtype))
        self._reset_variances()

    def _reset_variances(self) -> None:
        if hasattr(self, "log_variance"):
            torch.nn.init.constant_(self.log_variance, -10.0)

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        self._reset_variances()

    def log_alpha(self) -> Tensor:
        """Returns `log(variance / weight^2)` per weight: dropout's `log(p / (1 - p))`."""
        weight, log_variance = map(match_grad_placements, (self.weight, self.log_variance))
        return upcast(log_variance) - (upcast(weight).square() + 1e-16).log()

    def kept(self) -> Tensor:
        """Returns a mask that is True for the weights that are not pruned in eval."""
        return self.log_alpha() < self.threshold

    def kl(self) -> Tensor:
        """Returns the KL divergence from the prior, summed over the weights.

        Divide it by the size of the training set and add it to a mean loss. Under FSDP2, every rank
        must call this method.
        """
        log_alpha = self.log_alpha()
        sigmoid_term = _KL_SCALE * torch.sigmoid(-_KL_SHIFT - _KL_SLOPE * log_alpha)
        return gather_if_sharded((sigmoid_term + F.softplus(-log_alpha) / 2).sum())

    def _compute_output(
        self, linear_function: LinearFunction, x: Tensor, bias: Tensor | None
    ) -> Tensor:
        if not self.training:
            return linear_function(x, self.weight * self.kept(), bias)
        mean = linear_function(x, self.weight, bias)
        return _sample_output(linear_function, x, mean, upcast(self.log_variance).exp())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.format_attributes('threshold')}"


class VariationalLinear(NoTransformerFastPath, _Variational, torch.nn.Linear):
    """Variational dropout (Kingma et al. 2015) that prunes weights (Molchanov et al. 2017).

    Each weight has a learned noise variance, which adding `kl()` to the loss increases. In eval,
    weights whose `log_alpha()` is at least `threshold` are zero; `kept()` is the mask of the
    others. `log_variance` stays in float32 in a 16-bit model.

    >>> layer = rk.nn.VariationalLinear(8, 3)
    >>> (layer(torch.ones(5, 8)).square().mean() + layer.kl() / 1000).backward()
    >>> layer.log_variance.grad.shape
    torch.Size([3, 8])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        threshold: float = 3.0,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._add_variances(threshold)

    def forward(self, input: Tensor) -> Tensor:
        return self._compute_output(F.linear, input, self.bias)


class VariationalConv2d(_Variational, torch.nn.Conv2d):
    """`torch.nn.Conv2d` with the variational dropout of `VariationalLinear`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: IntOrPair | str = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        threshold: float = 3.0,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        self._add_variances(threshold)

    def forward(self, input: Tensor) -> Tensor:
        return self._compute_output(get_conv_forward(self), input, self.bias)
