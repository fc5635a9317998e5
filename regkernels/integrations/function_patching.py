"""Replaces the behavior of a function in `torch.nn.functional` without breaking references to it.

Pickled models, `from ... import` statements and the dispatch tables of tensor subclasses all refer
to these functions, and may have been created before or after the replacement.
"""

import contextlib
import functools
import pkgutil
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F

from .._torch_compat.functional import register_script_alias

Function = Callable[..., Any]


def copy_function(function: Function, **global_overrides: object) -> Function:
    """Returns a new function object with the same code, and optionally with other globals."""
    namespace = function.__globals__
    if global_overrides:
        namespace = namespace | global_overrides
    return types.FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__
    )


def _is_patchable_in_place(function: Function) -> bool:
    return isinstance(function, types.FunctionType) and function.__globals__ is vars(F)


def get_unpatched_function(function: Function) -> Function:
    """Returns a function that keeps the current behavior of `function` after `patch_function`."""
    if not _is_patchable_in_place(function):
        return function
    original = functools.update_wrapper(copy_function(function), function)
    del original.__wrapped__
    return original


class FunctionProxy:
    """Calls `wrapper`, but compares, hashes and pickles as `original`, which is `F.<name>`."""

    def __init__(self, name: str, wrapper: Function, original: Function) -> None:
        functools.update_wrapper(self, original)
        self.__module__, self.__name__, self.__qualname__ = F.__name__, name, name
        self.wrapper, self.original = wrapper, original

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.wrapper(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> tuple[Function, tuple[str]]:
        return pkgutil.resolve_name, (f"{F.__name__}:{self.__name__}",)


def _call_wrapper(*args: object, **kwargs: object) -> object:
    """A code template, whose one global name `_patch_code` replaces."""
    return wrapper(*args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


@functools.cache
def _get_patched_code(name: str, wrapper_name: str) -> types.CodeType:
    """Cached, because Dynamo guards on the identity of a function's code."""
    return _call_wrapper.__code__.replace(co_name=name, co_names=(wrapper_name,))


@contextlib.contextmanager
def _patch_code(function: Function, wrapper: Function, original: Function) -> Iterator[None]:
    name, attributes = function.__name__, vars(function).copy()
    # The global is never deleted, because another thread may still be running the patched code.
    wrapper_name = f"_regkernels_{name}"
    setattr(F, wrapper_name, wrapper)
    register_script_alias(function, original)
    vars(function)["__wrapped__"] = original  # inspect.signature follows this attribute.
    function.__code__ = _get_patched_code(name, wrapper_name)
    function.__defaults__ = None
    try:
        yield
    finally:
        function.__defaults__ = original.__defaults__
        function.__code__ = original.__code__
        function.__dict__ = attributes


@contextlib.contextmanager
def _patch_attribute(name: str, wrapper: Function, original: Function) -> Iterator[None]:
    register_script_alias(wrapper, original)
    setattr(F, name, wrapper)
    try:
        yield
    finally:
        if getattr(F, name) is wrapper:  # Otherwise another library has wrapped it since.
            setattr(F, name, original)


def patch_function(
    name: str, wrapper: Function, original: Function
) -> contextlib.AbstractContextManager[None]:
    """Makes `F.<name>` call `wrapper`. `original` is the result of `get_unpatched_function`.

    PyTorch's Python functions keep their identity, and only their code changes. A builtin function,
    or another library's replacement, is replaced as a module attribute.
    """
    function = getattr(F, name)
    if _is_patchable_in_place(function):
        return _patch_code(function, wrapper, original)
    return _patch_attribute(name, wrapper, original)
