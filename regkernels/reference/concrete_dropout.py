"""Concrete dropout (Gal, Hron and Kendall 2017)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.dtypes import downcast, upcast
from .._utils.layout import unflatten
from . import stream


def concrete_dropout(
    x: Tensor, logits: Tensor, key: Tensor, temperature: float, order: Sequence[int]
) -> Tensor:
    """The element at position i in `order` has the rate `sigmoid(logits[i % len(logits)])`.

    The noise is computed from the top 23 bits of dropout's random value, so that the mask converges
    to the dropout mask as `temperature` approaches 0.
    """
    element_count, logit_count = math.prod(x.shape), logits.shape[0]
    uniform = (stream.generate_uniform_values(key, element_count, stream.DROPOUT) >> 9).to(
        logits.dtype
    ) + 0.5
    logistic_noise = (uniform / (2.0**23 - uniform)).log()
    logit = logits.repeat((element_count + logit_count - 1) // logit_count)[:element_count]
    factors = torch.sigmoid((logistic_noise - logit) / temperature) * (1 + logit.exp())
    return downcast(upcast(x) * unflatten(factors, x.shape, order), x.dtype)
