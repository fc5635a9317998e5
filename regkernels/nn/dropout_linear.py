"""The linear layer with dropout on its input."""

import torch
from torch import Tensor

from .._utils.checks import check_fraction
from ..ops.dropout_linear import dropout_linear
from .base import DropLayer
from .scheduled_rate import to_op_rate


class DropoutLinear(DropLayer, torch.nn.Linear):
    """`rk.dropout_linear` as a layer, with the state dict of `torch.nn.Linear`."""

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
        super().__init__(in_features, out_features, bias, device, dtype)
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        return dropout_linear(input, self.weight, self.bias, to_op_rate(self.p), self.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.format_attributes('p')}"
