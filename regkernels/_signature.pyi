from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Generator, Tensor

_Args = TypeVar("_Args")

def signature(arguments: tuple[object, ...], /) -> bytes | None:
    """Returns a cache key that is equal for calls that differ only in their tensors' data.

    Returns None if a tensor is not plain, or if another argument is not a number, a string, None,
    a dtype, a device or a sequence of those."""

def get_launch_signature(arguments: tuple[object, ...], runtime_mask: int, /) -> bytes | None:
    """Returns a cache key for a kernel launch. It includes the layout and alignment of each tensor,
    and which tensors are the same object. It excludes the words of a key, and the value of each
    number whose index is a set bit of `runtime_mask`."""

def get_requires_grad_if_plain(args: tuple[object, ...], /) -> bool | None:
    """Returns whether any tensor in `args` requires grad, or None if one is not plain. A plain
    tensor is not a subclass, and its memory contains its values."""

def extract_tensors(args: _Args, tensors: list[Tensor], /) -> _Args:
    """Appends each tensor in `args` to `tensors`, and returns `args` with `...` in its place."""

def make_plan_cache(
    plans: dict[bytes, object],
    blockers: list[Callable[[], object]],
    cpu_state: Sequence[Sequence[Callable[[], object]]],
    cuda_state: Sequence[Sequence[Callable[[], object]]],
    rate_mask: int,
    rate_keywords: tuple[str, ...],
    calls_before_recording: int,
    max_plans: int,
    /,
) -> object:
    """Returns a cache. `plans` maps a signature to a plan, to None if the call must run in Python,
    or to a count of calls. The results of `cuda_state`, or of `cpu_state` if no tensor is on a GPU,
    are part of the signature. Each group of those is called in order until a result is False.
    `rate_mask` has a set bit for each positional rate."""

def replay_call(cache: object, args: tuple[object, ...], kwargs: dict[str, Any], /) -> Any:
    """Runs the call's plan and returns its result. If there is no plan, returns `...` if the call
    should be recorded, and otherwise `NotImplemented`."""

def get_call_signature(
    cache: object, args: tuple[object, ...], kwargs: dict[str, Any], /
) -> tuple[bytes, list[object]] | None:
    """Returns a call's signature and the values of its first registers, or None if a blocker is
    true or an argument has no signature."""

def compile_plan(
    steps: Sequence[object], result: object, register_count: int, context_register: int, /
) -> object:
    """Converts steps, each paired with the registers to release after it, to a native plan."""

def replay_forward(ctx: object, /, *inputs: object) -> Any:
    """The forward of an autograd Function whose last input is a plan nested in the running one."""

def replay_backward(ctx: object, /, *grads: object) -> Any:
    """The method `apply` of an autograd node. `ctx.replay_state` is a cache, a fallback, and the
    call's keys and rates. The cache's `args` are those keys and rates, the saved tensors, `grads`
    and `ctx.needs_input_grad`. If it has no plan, returns `fallback(ctx, args, should_record)`."""

def read_key_words(words: Tensor, key_type: type[_Args], device: object, /) -> _Args:
    """Returns `key_type(*words.tolist(), device)` for a dense int64[2] tensor on the CPU."""

def reserve_offset(generator: Generator, count: int, /) -> int:
    """Returns a CUDA generator's offset and adds `count` to it, without releasing the GIL."""
