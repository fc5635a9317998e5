"""Modules that fuse dropout, a residual addition and normalization."""

import torch
from torch import Tensor

from .._dispatch.keys import Device
from .._utils.checks import check_fraction, check_integer, check_nonnegative
from ..ops.norm import dropout_add_layer_norm, dropout_add_rms_norm
from .base import DropLayer
from .scheduled_rate import to_op_rate


class _DropoutAddNorm(DropLayer):
    def __init__(
        self,
        width: int,
        p: float,
        eps: float,
        has_bias: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.width = check_integer("width", width, 1)
        self.p = check_fraction("p", p)
        self.eps = check_nonnegative("eps", eps)
        self.weight = torch.nn.Parameter(torch.empty(width, device=device, dtype=dtype))
        self.bias = (
            torch.nn.Parameter(torch.empty(width, device=device, dtype=dtype)) if has_bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return self.format_attributes("width", "p", "eps")


class DropoutAddLayerNorm(_DropoutAddNorm):
    """`rk.dropout_add_layer_norm` as a layer, with the state dict of `torch.nn.LayerNorm`.

    It returns the normalized sum and the sum `dropout(x) + residual`.
    """

    def __init__(
        self,
        width: int,
        p: float = 0.5,
        eps: float = 1e-5,
        bias: bool = True,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(width, p, eps, bias, device, dtype)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return dropout_add_layer_norm(
            x, residual, self.weight, self.bias, to_op_rate(self.p), self.training, eps=self.eps
        )


class DropoutAddRMSNorm(_DropoutAddNorm):
    """`rk.dropout_add_rms_norm` as a layer, with the state dict of `torch.nn.RMSNorm`.

    It returns the normalized sum and the sum `dropout(x) + residual`.
    """

    def __init__(
        self,
        width: int,
        p: float = 0.5,
        eps: float = 1e-6,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(width, p, eps, False, device, dtype)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return dropout_add_rms_norm(
            x, residual, self.weight, to_op_rate(self.p), self.training, eps=self.eps
        )
