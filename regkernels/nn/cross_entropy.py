"""The cross entropy module."""

import torch
from torch import Tensor

from .._utils.checks import check_choice, check_fraction, check_integer
from ..ops.cross_entropy import cross_entropy


class CrossEntropyLoss(torch.nn.Module):
    """Applies `rk.cross_entropy` to `(logits, target)` or `(logits, target, perm, lam)`."""

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.register_buffer("weight", weight)
        self.ignore_index = check_integer("ignore_index", ignore_index)
        self.reduction = reduction
        self.label_smoothing = check_fraction("label_smoothing", label_smoothing)

    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        perm: Tensor | None = None,
        lam: float | Tensor | None = None,
    ) -> Tensor:
        return cross_entropy(
            logits,
            target,
            perm=perm,
            lam=lam,
            weight=self.weight,
            label_smoothing=self.label_smoothing,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
        )
