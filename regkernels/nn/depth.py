"""Stochastic depth (Huang et al. 2016)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._utils.checks import check_choice, check_fraction, check_integer
from ..ops.dropout import apply_dropout, get_stochastic_depth_dims
from .base import DropLayer, to_name_tuple
from .dropout import SharedDropout
from .scheduled_rate import to_op_rate
from .skipping import SelectSamples, add_kept_samples


def depth_rates(p: float, depth: int) -> list[float]:
    """Returns the rates of `depth` blocks, increasing linearly from 0 to `p`.

    >>> rk.nn.depth_rates(0.5, 3)
    [0.0, 0.25, 0.5]
    """
    p, depth = check_fraction("p", p), check_integer("depth", depth, 0)
    return [p * index / max(depth - 1, 1) for index in range(depth)]


class StochasticDepth(SharedDropout):
    """torchvision's layer. `mode` is "row" to drop each sample independently, or "batch"."""

    def __init__(self, p: float, mode: str = "row") -> None:
        super().__init__()
        check_choice("mode", mode, ("row", "batch"))
        self.p = check_fraction("p", p)
        self.mode = mode

    def get_shared_dims(self, rank: int) -> Sequence[int]:
        check_choice("mode", self.mode, ("row", "batch"))
        return tuple(range(1 if self.mode == "row" else 0, rank))

    def extra_repr(self) -> str:
        return self.format_attributes("p", "mode")


class DropPath(DropLayer):
    """timm's layer, whose rate is called `drop_prob`."""

    def __init__(self, drop_prob: float = 0.0, scale_by_keep: bool = True) -> None:
        super().__init__()
        self.drop_prob = check_fraction("drop_prob", drop_prob)
        self.scale_by_keep = scale_by_keep

    def forward(self, x: Tensor) -> Tensor:
        if self.should_fall_back(x):
            return self.call_original_forward(x)
        if not self.training:
            return x
        p = to_op_rate(self.drop_prob)
        return apply_dropout(
            x, p, True, False, get_stochastic_depth_dims(x, True), None, self.scale_by_keep
        )

    def extra_repr(self) -> str:
        return self.format_attributes("drop_prob", scale_by_keep=True)


class StochasticResidual(DropLayer):
    """`x + stochastic_depth(branch(x), p)`, which does not compute the dropped samples.

    Each sample is dropped at rate `p`, whatever the batch size N, and the others are scaled by
    1 / (1 - p). The branch runs on `ceil((1 - p) * N)` samples, chosen uniformly, and the last of
    them is zeroed with the probability that corrects the rounding. Shapes are therefore static, and
    every rank runs every layer. A batch norm in the branch uses the statistics of those samples.
    Keyword arguments are passed to the branch; those named in `per_sample` are indexed like `x`.
    A traced or exported graph computes all samples and masks them, so it accepts any batch size.

    >>> block = rk.nn.StochasticResidual(torch.nn.Identity(), 0.5)
    >>> block(torch.ones(4, 1)).view(-1).sort().values
    tensor([1., 1., 3., 3.])
    """

    def __init__(
        self, branch: torch.nn.Module, p: float, *, per_sample: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.branch = branch
        self.p = check_fraction("p", p)
        self.per_sample = to_name_tuple(per_sample)

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        if isinstance(self.p, Tensor):
            raise TypeError("p must be a number, because it determines a shape; got a tensor")
        if not self.training:
            return x + self.branch(x, **kwargs)
        names = [name for name in to_name_tuple(self.per_sample) if kwargs.get(name) is not None]
        for name in names:
            if kwargs[name].shape[:1] != x.shape[:1]:
                raise ValueError(
                    f"{name} must have a row for each of {x.shape[0]} samples,"
                    f" got shape {tuple(kwargs[name].shape)}"
                )

        def compute_branch(select: SelectSamples) -> Tensor:
            return self.branch(select(x), **kwargs | {name: select(kwargs[name]) for name in names})

        return add_kept_samples(x, compute_branch, self.p)

    def extra_repr(self) -> str:
        return self.format_attributes("p", per_sample=())
