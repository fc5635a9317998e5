"""Private PyTorch API that makes a replayed call faster, or that says when it must not replay."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .resolver import find_private


def _find_predicate(path: str) -> Callable[[], object]:
    """If the name is missing, the predicate is always true, so every call runs in Python."""
    return find_private(path, lambda: True)


is_any_autocast_enabled = _find_predicate("torch._C._is_any_autocast_enabled")
get_forward_ad_level = functools.partial(vars(forward_ad).get, "_current_level")


def get_mode_predicates() -> list[Callable[[], object]]:
    """Returns predicates of which one is true if anything may observe or transform PyTorch ops."""
    paths = (
        "torch._C._len_torch_function_stack",
        "torch._C._len_torch_dispatch_stack",
        "torch._C._are_functorch_transforms_active",
        "torch._C._is_tracing",
        "torch._C._dynamo.eval_frame.get_eval_frame_callback",
    )
    is_compiling = functools.partial(vars(torch.compiler).get, "_is_compiling_flag", True)
    return [*map(_find_predicate, paths), is_compiling]


def get_capture_predicate() -> Callable[[], bool]:
    default = torch.cuda.is_current_stream_capturing
    return find_private("torch._C._cuda_isCurrentStreamCapturing", default)


def get_allocator(device: torch.device) -> Callable[..., Tensor]:
    """Returns a function of (shape, strides, dtype). A GPU must be the current device.

    Inductor's allocators bypass the argument parser and the dispatcher.
    """

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return find_private(f"torch._C._dynamo.guards._empty_strided_{device.type}", allocate)


def set_eager_backward(function: type[torch.autograd.Function], backward: Any) -> None:
    """Makes the autograd engine call `backward(ctx, *grads)` with no intermediate Python frame.
    Compiled autograd still uses `function.backward`, as does the engine if the name is missing."""
    if (node_class := getattr(function, "_backward_cls", None)) is not None:
        node_class.apply = backward
