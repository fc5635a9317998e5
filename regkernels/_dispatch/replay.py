"""Runs a frequent call of an op as one native call, by replaying a recording of its Python code.

A call's signature is its arguments, except the tensors' data and the rates, and the global state
below. Once a signature has recurred, the next call is recorded while it runs. Later calls replay
the recording: they allocate, generate keys, launch kernels and create autograd nodes in the same
order, with the same results. So only the Python code validates arguments.

A call runs in Python under a mode, a transform, a compiler or CUDA graph capture, if a tensor is a
subclass or is not on the current device, or if `Recorder` rejected its recording.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from .._signature import get_call_signature, make_plan_cache, replay_call
from .._torch_compat.modes import is_forward_ad_enabled
from .._torch_compat.replay import (
    get_capture_predicate,
    get_forward_ad_level,
    is_any_autocast_enabled,
)
from .._torch_compat.tensors import get_current_device_index
from .._utils.call_recorder import REPLAY_BLOCKERS, Recorder
from .._utils.plan_cache import MAX_PLANS
from ..backends import selection

# A recording costs as much as about 30 calls in Python, so rare signatures are not recorded.
CALLS_BEFORE_RECORDING = 8

Params = ParamSpec("Params")
Result = TypeVar("Result")
StateReader = Callable[[], object]

_is_capturing = get_capture_predicate()
# None of these is a Python function, each of which would add 2% to a call's time.
_COMMON_STATE: list[StateReader] = [
    torch.is_grad_enabled,
    get_forward_ad_level,
    *selection.STATE_READERS,
]


def _make_autocast_readers(device_type: str) -> tuple[StateReader, ...]:
    functions = torch.is_autocast_enabled, torch.get_autocast_dtype
    return is_any_autocast_enabled, *(functools.partial(f, device_type) for f in functions)


_caches: "weakref.WeakSet[PlanCache]" = weakref.WeakSet()


class PlanCache:
    """The plans of one function. Pass `native` to `replay_call`."""

    def __init__(
        self,
        rate_indices: Sequence[int] = (),
        rate_keywords: Sequence[str] = (),
        state: Sequence[StateReader] = (),
        calls_before_recording: int = CALLS_BEFORE_RECORDING,
    ) -> None:
        self.plans: dict[bytes, object] = {}
        self.last_rejection: str | None = None
        self.rate_indices, self.rate_keywords = rate_indices, tuple(rate_keywords)
        cpu_state = [(reader,) for reader in (*_COMMON_STATE, *state)]
        cuda_state = [*cpu_state, (get_current_device_index,), (_is_capturing,)]
        self.native = make_plan_cache(
            self.plans,
            REPLAY_BLOCKERS,
            [*cpu_state, _make_autocast_readers("cpu")],
            [*cuda_state, _make_autocast_readers("cuda")],
            sum(1 << index for index in rate_indices),
            self.rate_keywords,
            calls_before_recording,
            MAX_PLANS,
        )
        _caches.add(self)

    def record(
        self, call: Callable[[], Result], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Result:
        """Returns `call()`, and stores its plan under the signature of `args` and `kwargs`."""
        if (described := get_call_signature(self.native, args, kwargs)) is None:
            return call()
        signature, inputs = described
        recorder = Recorder(inputs)
        if any(getattr(value, "is_cuda", False) for value in inputs) and _is_capturing():
            recorder.reject("a CUDA graph is being captured")
        if is_forward_ad_enabled():
            recorder.reject("forward-mode AD is active")
        self.plans[signature] = 0  # If the call raises, it is recorded only after it recurs again.
        with recorder.activate():
            is_observable = has_torch_function((None,))  # False under DisableTorchFunction
            result = call()
        if is_observable:
            self.plans[signature] = recorder.compile_plan(result)
            self.last_rejection = recorder.rejection
        return result


def clear_plans() -> None:
    """Discards every recording, for tests that replace a part of an op."""
    for cache in list(_caches):
        cache.plans.clear()


def _copy_float(value: object) -> object:
    """`Recorder` identifies a rate by its address, so no other argument may share that."""
    return value * 1.0 if type(value) is float else value


def _record_function(
    cache: PlanCache, function: Callable[..., Result], args: Any, kwargs: Mapping[str, object]
) -> Result:
    args = tuple(_copy_float(v) if i in cache.rate_indices else v for i, v in enumerate(args))
    kwargs = {k: _copy_float(v) if k in cache.rate_keywords else v for k, v in kwargs.items()}
    return cache.record(lambda: function(*args, **kwargs), args, kwargs)


def replay_calls(
    *rates: str, state: Sequence[StateReader] = ()
) -> Callable[[Callable[Params, Result]], Callable[Params, Result]]:
    """Decorates an op's function, so that frequent calls are replayed.

    `rates` names parameters whose values between 0 and 1, exclusive, share one plan. The function
    must treat all such values alike, and pass them to kernels with no arithmetic. `state` returns
    any other global state that the function reads, besides grad mode, autocast and the backend.
    A side effect other than a PyTorch op or a kernel must go through `record_call`.
    """

    def decorate(function: Callable[Params, Result]) -> Callable[Params, Result]:
        names = list(inspect.signature(function).parameters)
        cache = PlanCache([names.index(name) for name in rates], rates, state)
        native_cache = cache.native

        def replay_or_call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
            if is_dynamo_compiling():
                return function(*args, **kwargs)
            result = replay_call(native_cache, args, kwargs)
            if result is NotImplemented:
                return function(*args, **kwargs)
            return _record_function(cache, function, args, kwargs) if result is ... else result

        # Dynamo limits recompilations per code object, so each function needs its own.
        replay_or_call.__code__ = replay_or_call.__code__.replace()
        vars(replay_or_call)["plan_cache"] = cache
        return functools.wraps(function)(replay_or_call)

    return decorate
