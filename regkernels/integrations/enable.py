"""Installs the wrappers of `torch.nn.functional`'s dropout functions for the whole process.

A narrower scope would be incorrect: a checkpoint recomputes its function during backward, outside
any mode or context manager that was active during forward, and would sample a different mask.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F

from .._torch_compat.functional import get_recompute_attributes, redirect_dynamo_trace_rules
from .attention_wrappers import (
    ATTENTION,
    MULTI_HEAD_ATTENTION,
    make_attention_wrapper,
    make_multi_head_attention_wrapper,
    patch_causal_bias,
)
from .function_patching import Function, get_unpatched_function, patch_function
from .functional_wrappers import (
    DROPOUT_SPECS,
    is_enabled,
    make_dropout_wrapper,
    process_state,
    thread_state,
)
from .shared_context import SharedContext

_WRAPPER_FACTORIES: dict[str, Callable[[Function], Function]] = {
    **{name: functools.partial(make_dropout_wrapper, spec) for name, spec in DROPOUT_SPECS.items()},
    ATTENTION: make_attention_wrapper,
    MULTI_HEAD_ATTENTION: make_multi_head_attention_wrapper,
}


@functools.cache
def _get_wrapper_and_original(name: str, function: Function) -> tuple[Function, Function]:
    """Cached, so that Dynamo's guards still match after `disable` and another `enable`."""
    original = get_unpatched_function(function)
    return _WRAPPER_FACTORIES[name](original), original


@contextlib.contextmanager
def _install_wrappers() -> Iterator[None]:
    functions = {
        name: _get_wrapper_and_original(name, getattr(F, name)) for name in _WRAPPER_FACTORIES
    }
    originals = {name: original for name, (_, original) in functions.items()}
    with contextlib.ExitStack() as stack:
        stack.callback(redirect_dynamo_trace_rules(originals))
        stack.enter_context(patch_causal_bias(originals[ATTENTION]))
        for name, (wrapper, original) in functions.items():
            stack.enter_context(patch_function(name, wrapper, original))
        yield


_installed_wrappers = SharedContext(_install_wrappers)
_enable_stack = contextlib.ExitStack()
_enable_lock = threading.Lock()


@contextlib.contextmanager
def override_enabled(enabled: bool) -> Iterator[None]:
    """Selects the kernels or PyTorch's implementation in this thread only."""
    previous = thread_state.enabled
    with _installed_wrappers if enabled else contextlib.nullcontext():
        thread_state.enabled = enabled
        try:
            yield
        finally:
            thread_state.enabled = previous


class _RecomputeFunction:
    """A descriptor for the attribute in which a checkpoint stores the function to recompute.

    It records whether the wrappers were enabled during forward. If that has changed by backward, it
    returns a function that recomputes with the forward's implementation, and so with its masks.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __set__(self, checkpoint: object, function: object) -> None:
        vars(checkpoint).update({self.name: function, "_regkernels_enabled": is_enabled()})

    def __delete__(self, checkpoint: object) -> None:
        del vars(checkpoint)[self.name]

    def __get__(self, checkpoint: object, owner: type) -> Any:
        if checkpoint is None or self.name not in vars(checkpoint):
            raise AttributeError(self.name)
        function = vars(checkpoint)[self.name]
        # A checkpoint with no record was created before the first call of `enable`.
        was_enabled = vars(checkpoint).get("_regkernels_enabled", False)
        return function if was_enabled == is_enabled() else override_enabled(was_enabled)(function)


@functools.cache
def _track_checkpoints() -> None:
    """The descriptors are never removed, because backward may run after `disable`."""
    for checkpoint_class, name in get_recompute_attributes():
        setattr(checkpoint_class, name, _RecomputeFunction(name))


def enable() -> None:
    """Makes PyTorch's dropout run regkernels' kernels, in every model of this process.

    This covers the dropout functions of `torch.nn.functional` and the layers that call them,
    attention with dropout, and the calls inside `nn.MultiheadAttention` and `nn.Transformer`. On a
    GPU, attention keeps PyTorch's fused kernel unless regkernels' was measured faster there.
    Signatures, errors and distributions remain PyTorch's, and eval is unchanged.
    A call that drops nothing, or that the kernels do not support, uses PyTorch's implementation.

    Call it before `from torch.nn.functional import scaled_dot_product_attention`. A checkpoint
    recomputes with the implementation that its forward pass used. A second call has no effect.

    >>> rk.enable()
    >>> torch.nn.Dropout(0.1)(torch.ones(256, 256, requires_grad=True)).grad_fn.name()
    'DropoutBackward'
    >>> rk.disable()
    """
    with _enable_lock:
        if not process_state.enabled:
            _track_checkpoints()
            _enable_stack.enter_context(_installed_wrappers)
            process_state.enabled = True


def disable() -> None:
    """Restores PyTorch's functions. It has no effect unless `enable` was called."""
    with _enable_lock:
        process_state.enabled = False
        _enable_stack.close()
