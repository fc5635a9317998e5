"""The SpecAugment layer."""

import torch
from torch import Tensor

from .._utils.checks import to_python_value
from ..ops.spec_augment import spec_augment

_OPTION_NAMES = (
    "time_masks",
    "time_width",
    "time_share",
    "freq_masks",
    "freq_width",
    "fill",
    "inplace",
)


class SpecAugment(torch.nn.Module):
    """`rk.spec_augment` in training, called as `layer(x)` or `layer(x, lengths)`."""

    def __init__(
        self,
        *,
        time_masks: int = 2,
        time_width: int = 100,
        time_share: float = 1.0,
        freq_masks: int = 2,
        freq_width: int = 27,
        fill: float | str = 0.0,
        inplace: bool = False,
    ) -> None:
        super().__init__()
        values = time_masks, time_width, time_share, freq_masks, freq_width, fill, inplace
        for name, value in zip(_OPTION_NAMES, values, strict=True):
            setattr(self, name, to_python_value(name, value))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        if not self.training:
            return x
        return spec_augment(
            x, lengths=lengths, **{name: getattr(self, name) for name in _OPTION_NAMES}
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in _OPTION_NAMES)
