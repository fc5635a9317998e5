"""The description of an op's benchmark, and helpers to define one."""

import dataclasses
import functools
import importlib
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]
Function = Callable[..., Any]


def import_lazily(path: str) -> Any:
    """Imports a module on first use, so that a missing library affects only its own baselines."""

    class LazyModule:
        def __getattr__(self, name: str) -> Any:
            value = getattr(importlib.import_module(path), name)
            setattr(self, name, value)
            return value

    return LazyModule()


def construct_lazily(constructor: Callable[[], Function]) -> Function:
    """Constructs a baseline's transform on the first call, which is not timed."""
    get_instance = functools.cache(constructor)
    return lambda *inputs: get_instance()(*inputs)


def sample_sequence_shapes(rng: random.Random) -> list[Shape]:
    """Returns shapes with an odd width, a batch of one, and many short rows."""
    randint = rng.randint
    return [
        (randint(3, 12), randint(100, 400), 2 * randint(150, 600) + 1),
        (1, randint(50, 200), 8 * randint(40, 200)),
        (randint(20, 40), randint(1000, 2000), randint(9, 40)),
    ]


def sample_image_shapes(rng: random.Random) -> list[Shape]:
    """Returns shapes with three odd-sized channels, a batch of one, and narrow feature maps."""
    randint = rng.randint
    return [
        (randint(9, 40), 3, 2 * randint(30, 90) + 1, 2 * randint(30, 90) + 1),
        (1, 3, randint(300, 700), randint(300, 700)),
        (randint(4, 12), randint(20, 50), randint(300, 600), randint(9, 15)),
    ]


def sample_image_and_volume_shapes(rng: random.Random) -> list[Shape]:
    randint = rng.randint
    return [
        *sample_image_shapes(rng),
        (randint(2, 5), randint(3, 9), *(randint(20, 45) for _ in range(3))),
    ]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    small_shape: Shape  # About 1,000 elements.
    function: Function
    baselines: Mapping[str, Function]
    sample_shapes: Callable[[random.Random], list[Shape]]
    # Given the inputs, returns the rk.nn layer as a callable with the signature of `function`.
    create_module: Callable[..., Function] | None = None
    create_inputs: Callable[[Shape, Callable[..., Tensor]], list[Tensor]] = (
        lambda shape, create_tensor: [create_tensor(shape)]
    )
    # The cheapest PyTorch op that moves the same bytes.
    memory_bound_baseline: Function = lambda x, *_: x * 1.1
    is_memory_bound: bool = True
    backward: bool = True
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)
    layouts: tuple[str, ...] = ("channels_last", "strided")
    eager_only: tuple[str, ...] = ()  # Baselines that torch.compile does not support.
    # False for in-place ops, and where compiling for hundreds of inputs would take minutes.
    supports_compile: bool = True
    large_batch_factor: int = 10
    has_other_inputs: bool = True  # If False, only `shape` is measured.

    def scale_batch(self, factor: int) -> Shape:
        batch_size, *sample_shape = self.shape
        return (batch_size * factor, *sample_shape)
