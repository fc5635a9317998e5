"""The Mixup module."""

import torch
from torch import Tensor

from .._utils.checks import check_positive
from ..ops.mixup import Mixed, mixup


def make_identity_mix(x: Tensor) -> Mixed:
    batch_size, device = x.shape[0], x.device
    lam = torch.ones(batch_size, dtype=torch.float32, device=device)
    return Mixed(x, torch.arange(batch_size, device=device), lam)


class Mixup(torch.nn.Module):
    """`rk.mixup` in training. In eval it returns `x`, the identity permutation and `lam = 1`."""

    def __init__(
        self, alpha: float = 1.0, inplace: bool = False, *, per_sample: bool = False
    ) -> None:
        super().__init__()
        self.alpha = check_positive("alpha", alpha)
        self.inplace = inplace
        self.per_sample = per_sample

    def forward(self, x: Tensor) -> Mixed:
        if not self.training:
            return make_identity_mix(x)
        return mixup(x, self.alpha, self.inplace, per_sample=self.per_sample)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, per_sample={self.per_sample}"
