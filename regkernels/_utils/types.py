"""Argument types of ops and kernels. They are distinct so that mypy can check them, and so that
_dispatch/schema.py can map each to a torch.library type."""

import functools
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, NewType

import torch
from torch import Tensor


class KeyWords(NamedTuple):
    """An RNG key as host integers, which kernels receive by value."""

    seed: int
    sequence: int
    device: torch.device


Key = Tensor | KeyWords
# A probability or a standard deviation. A tensor is a float64 scalar, read on every graph replay.
Rate = float | Tensor
Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu"]

# Integers that may be symbolic under torch.compile. A plain int is a constant in the graph.
Size = Annotated[int, "SymInt"]
Sizes = Annotated[tuple[int, ...], "SymInt[]"]

if TYPE_CHECKING:
    # Dimensions from outermost in memory to innermost. An empty tuple means contiguous.
    Order = NewType("Order", tuple[int, ...])
    # A mask's strides. An empty tuple means one mask index per element, in memory order.
    Strides = NewType("Strides", tuple[int, ...])
    # The first index in a key's random stream that a kernel may use.
    Offset = NewType("Offset", int)
else:  # Dynamo cannot call a NewType.
    Order, Strides, Offset = tuple, tuple, int


def to_key_tensor(key: Key) -> Tensor:
    if not isinstance(key, KeyWords):
        return key
    if key.device.type == "cpu":
        return torch.tensor([key.seed, key.sequence], device=key.device)
    # Fill on the device, because a host-to-device copy would synchronize.
    make_word = functools.partial(torch.full, (), dtype=torch.int64, device=key.device)
    return torch.stack([make_word(key.seed), make_word(key.sequence)])


def to_optional_key_tensor(key: Key | None) -> Tensor | None:
    return None if key is None else to_key_tensor(key)
