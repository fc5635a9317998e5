"""Overrides a module's methods or attributes by assigning it a subclass of its own class.

The instance is unchanged, so its hooks, flags, attributes and all references to it remain valid.
Patches stack, can be removed in any order, and survive pickling and deep copies.
"""

import functools
import sys
from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

from torch.nn import Module

Model = TypeVar("Model", bound=Module)

_PATCH_ATTRIBUTE = "_regkernels_patch"


class AttributeOverride(NamedTuple):
    """Replaces the attribute `name` with a property. Both functions must be picklable."""

    name: str
    getter: Callable[[Any, str], object]  # (module, name)
    setter: Callable[[Any, str, Any], None]  # (module, name, value)


class MethodOverrides(NamedTuple):
    """Adds the methods that `create_methods(base_class, config)` returns, by name. Both fields must
    be picklable. Each method must compute the same function as the one that it overrides."""

    create_methods: Callable[[type, Any], Mapping[str, Callable[..., Any]]]
    config: Hashable


# A mixin class precedes the module's class in the MRO, so `super()` in it calls the original.
Patch = type | AttributeOverride | MethodOverrides

# The base class and the name of each method that a `MethodOverrides` has created.
_overridden_methods: dict[object, tuple[type, str]] = {}


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def get_qualified_name(cls: type) -> str:
    """Other libraries' classes are matched by name, so that those libraries are never imported."""
    return f"{cls.__module__}.{cls.__qualname__}"


def _get_patch(cls: type) -> Patch | None:
    return vars(cls).get(_PATCH_ATTRIBUTE)


def get_declared_classes(module: Module) -> list[type[Module]]:
    """Returns the MRO without the patched classes, which reuse the name of their base class."""
    return [cls for cls in type(module).__mro__ if _get_patch(cls) is None]


def find_base_class(module: Module, names: Container[str]) -> type[Module] | None:
    """Returns the first class in the module's MRO whose qualified name is in `names`."""
    classes = get_declared_classes(module)
    return next((cls for cls in classes if get_qualified_name(cls) in names), None)


def get_overridden_method(method: object) -> Any:
    """Returns the method that `method` overrides if a `MethodOverrides` created it, or `method`."""
    location = _overridden_methods.get(method)
    return method if location is None else getattr(*location)


def overrides_forward(module: Module, base_class: type[Module]) -> bool:
    forward = get_overridden_method(type(module).forward)
    return forward is not base_class.forward or "forward" in vars(module)


def is_converted(module: Module) -> bool:
    """Returns whether `rk.convert` has applied a transform to `module`."""
    return "converted" in vars(module) and any(
        cls.__module__.startswith("regkernels.") for cls in type(module).__mro__
    )


def raise_not_scriptable(module: Module) -> NoReturn:
    """Implements `__prepare_scriptable__`, which `torch.jit.script` calls on every submodule."""
    raise TypeError(
        f"torch.jit.script cannot compile {type(module).__name__}, which runs regkernels code; call"
        " rk.revert(model) first if the model was converted, or use torch.export or torch.jit.trace"
    )


def _create_instance(*patches_and_class: Any) -> Module:
    """Pickles call this with the patches, outermost first, and then the original class."""
    *patches, cls = patches_and_class
    for patch in reversed(patches):
        cls = _create_patched_class(patch, cls)
    return object.__new__(cls)


def _reduce_patched_module(module: Module, protocol: int) -> tuple[object, ...]:
    patches: list[Patch] = []
    cls: type = type(module)
    while (patch := _get_patch(cls)) is not None:
        patches.append(patch)
        cls = cls.__bases__[-1]
    return _create_instance, (*patches, cls), module.__getstate__()


@functools.cache
def _create_patched_class(patch: Patch, base_class: type) -> type:
    # The name is kept because transformers and torch.fx look up classes by name and module.
    members: dict[str, object] = {
        "__module__": base_class.__module__,
        "__qualname__": base_class.__qualname__,
        "__reduce_ex__": _reduce_patched_module,
        "__prepare_scriptable__": raise_not_scriptable,
        _PATCH_ATTRIBUTE: patch,
    }
    if isinstance(patch, AttributeOverride):
        name, getter, setter = patch
        members[name] = property(
            lambda module: getter(module, name), lambda module, value: setter(module, name, value)
        )
        return type(base_class.__name__, (base_class,), members)
    if isinstance(patch, MethodOverrides):
        for name, method in patch.create_methods(base_class, patch.config).items():
            members[name], _overridden_methods[method] = method, (base_class, name)
        return type(base_class.__name__, (base_class,), members)
    if issubclass(patch, base_class):  # such as rk.nn.Dropout for torch.nn.Dropout
        return patch
    return type(base_class.__name__, (patch, base_class), members)


def _is_torch_wrapper(cls: type) -> bool:
    """Returns whether PyTorch created `cls` at run time, as FSDP2 and parametrizations do."""
    return (
        # The module is "abc" if the wrapped class has that metaclass, as peft's layers do.
        (cls.__module__.startswith("torch.") or cls.__module__ == "abc")
        and _get_patch(cls) is None
        and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is not cls
    )


@functools.cache
def _replace_last_base(cls: type, base_class: type) -> type:
    if (patch := _get_patch(cls)) is not None:
        return _create_patched_class(patch, base_class)
    return type(cls.__name__, (*cls.__bases__[:-1], base_class), dict(vars(cls)))


def _add_patch(cls: type, patch: Patch) -> type:
    # PyTorch finds the wrapped class by its index in the MRO, so its wrapper stays outermost.
    if _is_torch_wrapper(cls):
        return _replace_last_base(cls, _add_patch(cls.__bases__[-1], patch))
    return _create_patched_class(patch, cls)


def _remove_patch(cls: type, patch: Patch) -> type:
    base_class = cls.__bases__[-1]
    if cls is patch or _get_patch(cls) == patch:
        return base_class
    return _replace_last_base(cls, _remove_patch(base_class, patch))


def get_patches(module: Module) -> list[Patch]:
    """Returns the patches on `module`, outermost first."""
    cls: type = type(module)
    patches: list[Patch] = []
    while cls is not object:
        if (patch := _get_patch(cls)) is not None:
            patches.append(patch)
        elif cls.__module__.startswith("regkernels.") and "converted" in vars(module):
            return [*patches, cls]
        cls = cls.__bases__[-1]
    return patches


def patch_class(module: Module, patch: Patch) -> None:
    """Applies `patch` to this instance only."""
    module.__class__ = _add_patch(type(module), patch)


def unpatch_class(module: Module, patch: Patch) -> None:
    """Removes `patch`, and keeps the patches and wrapper classes that were added after it."""
    module.__class__ = _remove_patch(type(module), patch)


def get_unparametrized_class(module: Module) -> type[Module]:
    """Like `parametrize.type_before_parametrizations`, but keeps an FSDP2 class that wraps it."""
    wrappers = filter(_is_torch_wrapper, type(module).__mro__)
    parametrized = [cls for cls in wrappers if cls.__name__.startswith("Parametrized")]
    return functools.reduce(_remove_patch, parametrized, type(module))


def get_source_class(module: Module) -> type[Module]:
    """Returns the module's class without patches and without PyTorch's run-time wrappers."""
    cls: type = type(module)
    while _get_patch(cls) is not None or _is_torch_wrapper(cls):
        cls = cls.__bases__[-1]
    return cls


def get_original_class(module: Module) -> type[Module]:
    """Returns the module's class without any patches."""
    return functools.reduce(_remove_patch, get_patches(module), type(module))
