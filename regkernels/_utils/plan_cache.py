"""Caches validation and planning by call signature: shapes, strides, dtypes and scalars."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch.compiler import is_compiling

from .._signature import signature
from .._torch_compat.modes import is_tracing

MAX_PLANS = 512  # per decorated function

Params = ParamSpec("Params")
Plan = TypeVar("Plan")

# Replaced on every read. A read in another thread causes only an unnecessary cache miss.
_last_data_read = object()


def record_data_read() -> None:
    """Prevents caching of the running call, whose result depends on the values in a tensor."""
    global _last_data_read
    if not is_compiling():
        _last_data_read = object()


def cache_by_signature(function: Callable[Params, Plan]) -> Callable[Params, Plan]:
    """Caches the results of calls that have only positional arguments.

    `function` must read no global state, must return neither a tensor nor None, and must call
    `record_data_read` if it reads the values in a tensor.
    """
    plans: dict[bytes, Plan] = {}

    @functools.wraps(function)
    def get_plan(*args: Params.args, **kwargs: Params.kwargs) -> Plan:
        if is_compiling() or kwargs or is_tracing() or (key := signature(args)) is None:
            return function(*args, **kwargs)
        plan = plans.get(key)
        if plan is None:
            previous_read = _last_data_read
            plan = function(*args, **kwargs)
            if _last_data_read is previous_read:
                if len(plans) >= MAX_PLANS:
                    plans.clear()  # Unlike LRU eviction, this is thread-safe without a lock.
                plans[key] = plan
        return plan

    return get_plan
