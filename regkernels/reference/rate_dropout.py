"""Dropout with a rate per element."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.dtypes import downcast, upcast
from .._utils.layout import unflatten
from . import stream


def rate_dropout(x: Tensor, rates: Tensor, key: Tensor, order: Sequence[int]) -> Tensor:
    """Compares dropout's random values with a threshold per element, from the float32 `rates`."""
    x_upcast = upcast(x)
    values = unflatten(
        stream.generate_uniform_values(key, math.prod(x.shape), stream.DROPOUT), x.shape, order
    )
    scaled_rates = rates * 2.0**32
    keep_mask = values >= scaled_rates.long() + (scaled_rates.frac() >= 0.5)
    return downcast(
        x_upcast * (keep_mask / torch.where(keep_mask, 1 - rates.to(x_upcast.dtype), 1)), x.dtype
    )
