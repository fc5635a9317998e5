"""Modules that fuse dropout with an activation or a residual addition."""

from collections.abc import Sequence

from torch import Tensor

from .._utils.checks import check_choice, check_fraction
from ..ops.fused_dropout import activation_dropout, dropout_add
from ..reference.activations import ACTIVATIONS
from .base import DropLayer
from .scheduled_rate import to_op_rate


class DropoutAdd(DropLayer):
    """`residual + dropout(x)`."""

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, shared_dims: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.p = check_fraction("p", p)
        self.inplace = inplace
        self.shared_dims = shared_dims

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        p = to_op_rate(self.p)
        return dropout_add(
            x, residual, p, self.training, self.inplace, shared_dims=self.shared_dims
        )

    def extra_repr(self) -> str:
        return self.format_attributes("p", inplace=False, shared_dims=())


class ActivationDropout(DropLayer):
    """`dropout(activation(x))`."""

    def __init__(self, p: float = 0.5, activation: str = "gelu") -> None:
        super().__init__()
        check_choice("activation", activation, tuple(ACTIVATIONS))
        self.p = check_fraction("p", p)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return activation_dropout(x, to_op_rate(self.p), self.training, activation=self.activation)

    def extra_repr(self) -> str:
        return self.format_attributes("p", "activation")
