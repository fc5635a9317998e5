"""Resolves private PyTorch names, deferring the error for a missing name to its first use."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

Params = ParamSpec("Params")
Result = TypeVar("Result")


class PrivateAPIError(RuntimeError):
    """A feature requires a private PyTorch name that the installed release does not define."""

    def __init__(self, feature: str, detail: object) -> None:
        super().__init__(feature, str(detail))

    def __str__(self) -> str:
        feature, detail = self.args
        return (
            f"{feature} requires a private API that torch {torch.__version__} does not have"
            f" ({detail}); upgrade regkernels, or install a torch release that it supports"
        )


class _DeferredFunction:
    """Resolves `path` when it is first called, importing modules as necessary."""

    def __init__(self, path: str, feature: str) -> None:
        self._path, self._feature = path, feature

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        try:
            return pkgutil.resolve_name(self._path)
        except (AttributeError, ImportError) as error:
            raise PrivateAPIError(self._feature, self._path) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def find_private(path: str, default: Any = None) -> Any:
    """Returns the object at a dotted `path` that starts with "torch.", or `default` if it is not
    defined. Imports nothing, so `path` must be in a module that `import torch` loads."""
    value: Any = torch
    for name in path.split(".")[1:]:
        # vars() bypasses torch's module-level __getattr__, which would import torch._dynamo.
        value = vars(torch).get(name) if value is torch else getattr(value, name, None)
    return default if value is None else value


def resolve_private(path: str, feature: str) -> Any:
    """Returns the private function at `path`, for binding to a module-level name.

    If the function is already loaded, the result is the function itself, so a call has no overhead
    and Dynamo recognizes it. Otherwise the result resolves `path` on its first call, and raises
    `PrivateAPIError` naming `feature` if that fails.
    """
    return find_private(path, _DeferredFunction(path, feature))


def uses_private_api(
    feature: str,
) -> Callable[[Callable[Params, Result]], Callable[Params, Result]]:
    """Decorates a function that imports private modules or reads private attributes, converting its
    `ImportError` or `AttributeError` to `PrivateAPIError`. The function must not call user code."""

    def decorate(function: Callable[Params, Result]) -> Callable[Params, Result]:
        @functools.wraps(function)
        def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError) as error:
                raise PrivateAPIError(feature, error) from error

        return wrapper

    return decorate
