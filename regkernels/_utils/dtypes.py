"""Dtype conversions. Ops compute in float32 or float64, and round once to the output dtype."""

import torch
from torch import Tensor


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def upcast(x: Tensor) -> Tensor:
    return x.to(get_compute_dtype(x.dtype))


def downcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x if dtype.is_floating_point else x.round()).to(dtype)


def get_float64_device(device: torch.device) -> torch.device:
    """Returns the device for float64 scalars used on `device`, which may not support float64."""
    return device if device.type in ("cuda", "meta") else torch.device("cpu")


def as_float64(value: float | Tensor, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value
    # Unlike torch.tensor(value), a product does not specialize a compiled graph on the value.
    return torch.ones((), dtype=torch.float64, device=get_float64_device(device)) * value
