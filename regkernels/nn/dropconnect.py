"""The DropConnect layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._torch_compat.layer_mixins import NoTransformerFastPath
from .._utils.checks import check_fraction, check_integer
from .._utils.dtypes import upcast
from ..ops.dropconnect import dropconnect
from ..reference.dropout import get_dropout_scale
from .base import DropLayer
from .scheduled_rate import to_op_rate


class DropConnectLinear(NoTransformerFastPath, DropLayer, torch.nn.Linear):
    """A `torch.nn.Linear`, with the same state dict, that trains with `rk.dropconnect`.

    In eval it uses the mean weights. With `inference_samples` it follows Wan et al. 2013 instead:
    it averages `activation` over that many samples from a Gaussian with the mean and variance of
    the masked output. `activation`, if given, is applied in training and in eval.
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
        per_example: bool = True,
        activation: Callable[[Tensor], Tensor] | None = None,
        inference_samples: int = 0,
    ) -> None:
        p = check_fraction("p", p)
        if check_integer("inference_samples", inference_samples, 0) and activation is None:
            raise ValueError("activation must be a callable if inference_samples > 0, got None")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.p = p
        self.per_example = per_example
        self.activation = activation
        self.inference_samples = inference_samples

    def forward(self, input: Tensor) -> Tensor:
        p = to_op_rate(self.p)
        out = dropconnect(
            input, self.weight, self.bias, p, self.training, per_example=self.per_example
        )
        if self.activation is None:
            return out
        if self.training or not self.inference_samples:
            return self.activation(out)
        std = self._compute_output_std(input, p).to(out.dtype)
        samples = (
            upcast(self.activation(out + std * torch.randn_like(out)))
            for _ in range(self.inference_samples)
        )
        return (sum(samples, torch.zeros(())) / self.inference_samples).to(out.dtype)

    def _compute_output_std(self, input: Tensor, p: float | Tensor) -> Tensor:
        bias = None if self.bias is None else upcast(self.bias).square()
        with torch.autocast(input.device.type, enabled=False):  # the squares overflow float16
            squares = torch.nn.functional.linear(
                upcast(input).square(), upcast(self.weight).square(), bias
            )
        variance = squares * (p * get_dropout_scale(p, squares))
        return variance.clamp(min=torch.finfo(variance.dtype).tiny).sqrt()

    def extra_repr(self) -> str:
        attributes = self.format_attributes("p", per_example=True, inference_samples=0)
        return f"{super().extra_repr()}, {attributes}"
