"""The dropout layer with a learned rate."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._dispatch.keys import Device
from .._torch_compat.layer_mixins import FullPrecisionParameter
from .._utils.checks import check_fraction, check_integer, check_nonnegative, check_positive
from .._utils.dtypes import get_compute_dtype, upcast
from ..ops.concrete_dropout import concrete_dropout
from .base import DropLayer
from .regularization_terms import gather_if_sharded, match_grad_placements


class ConcreteDropout(FullPrecisionParameter, DropLayer):
    """`rk.concrete_dropout` with a learned rate, initially `p`: one in total, or `per_feature`.

    `features` is the size of the last dimension. With `channels=True` it is the size of dimension
    1, and entire channels are dropped. Add `penalty()` to the loss, and exclude `logit` from weight
    decay. `logit` stays in float32 in a 16-bit model, where its updates would round to zero.

    >>> layer = rk.nn.ConcreteDropout(3, p=0.25, channels=True)
    >>> layer(torch.ones(2, 3, 5, 5)).shape, round(layer.penalty().item(), 4)
    (torch.Size([2, 3, 5, 5]), -1.687)
    """

    full_precision_parameter = "logit"

    def __init__(
        self,
        features: int,
        p: float = 0.1,
        *,
        per_feature: bool = False,
        channels: bool = False,
        temperature: float = 0.1,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        p, features = check_fraction("p", p), check_integer("features", features, 1)
        if not 0 < p < 1:
            raise ValueError(f"p must be strictly between 0 and 1 to be learned, got {p}")
        self.features, self.initial_p = features, p
        self.channels, self.temperature = channels, check_positive("temperature", temperature)
        shape = (features,) if per_feature else (1,)
        dtype = get_compute_dtype(dtype or torch.get_default_dtype())
        self.logit = torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.logit, math.log(self.initial_p / (1 - self.initial_p)))

    @property
    def p(self) -> Tensor:  # type: ignore[override]
        return self.logit.sigmoid()

    def forward(self, input: Tensor) -> Tensor:
        dim = 1 if self.channels else input.dim() - 1
        if not 0 <= dim < input.dim() or input.shape[dim] != self.features:
            raise ValueError(
                f"input must have {self.features} features in its"
                f" {'second' if self.channels else 'last'} dimension, got {tuple(input.shape)}"
            )
        shared_dims = tuple(range(dim + 1, input.dim()))
        logit = self.logit.view(-1, *[1] * len(shared_dims)) if shared_dims else self.logit
        return concrete_dropout(
            input, logit, self.training, temperature=self.temperature, shared_dims=shared_dims
        )

    def penalty(
        self, weight: Tensor | None = None, weight_scale: float = 1.0, entropy_scale: float = 1.0
    ) -> Tensor:
        """Returns `weight_scale * sum(weight^2 / (1 - p)) - entropy_scale * sum(entropy(p))`.

        `weight` is the next layer's weight, with the features in dimension 1. With a mean log loss,
        N training examples and a length scale l, use `weight_scale = l^2 / 2N` and
        `entropy_scale = 1 / N`. Under FSDP2, every rank must call this method.
        """
        logit = upcast(gather_if_sharded(self.logit)).expand(self.features)
        entropy = F.softplus(logit) - logit * logit.sigmoid()
        total = -check_nonnegative("entropy_scale", entropy_scale) * entropy.sum()
        if weight is None:
            return total
        if weight.dim() < 2 or weight.shape[1] != self.features:
            raise ValueError(
                f"weight must have size {self.features} in dimension 1, got {tuple(weight.shape)}"
            )
        squares = upcast(match_grad_placements(weight)).square()
        squared_norms = gather_if_sharded(squares.sum([0, *range(2, weight.dim())]))
        scale = check_nonnegative("weight_scale", weight_scale)
        return total + scale * (squared_norms * (1 + logit.exp())).sum()

    def extra_repr(self) -> str:
        return self.format_attributes("features", channels=False, temperature=0.1)
