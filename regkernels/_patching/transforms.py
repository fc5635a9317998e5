"""The table from module class to transform, which `rk.convert` and `rk.revert` read."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch.nn import Module

from .overrides import (
    get_declared_classes,
    get_patches,
    get_qualified_name,
    is_converted,
    overrides_forward,
    patch_class,
    unpatch_class,
)


class Conversion(NamedTuple):
    """What `convert` did with one module: its `name` in the model, its class name (`kind`), and
    the reason why it was not converted (`left_because`), which is None if it was."""

    name: str
    kind: str
    left_because: str | None

    def __str__(self) -> str:
        reason = self.left_because
        outcome = "converted" if reason is None else f"not converted, because {reason}"
        return f"{self.name or 'the model'} ({self.kind}): {outcome}"


class ModuleTransform(NamedTuple):
    """How `convert` handles the instances of one class and of its subclasses."""

    # Replaces the class's forward. If it is None, `get_skip_reason` must return a reason.
    mixin: type[Module] | None
    # Given the module and the class that matched, returns why the mixin cannot be applied, if so.
    get_skip_reason: Callable[[Module, type[Module]], str | None] = lambda module, base_class: None
    # A module for which this returns False is neither converted nor reported.
    is_candidate: Callable[[Module], bool] = lambda module: True
    requires_skip_dropped: bool = False
    report_prefix: str = ""


class TransformMatch(NamedTuple):
    transform: ModuleTransform
    skip_reason: str | None


# Keyed by the qualified name of the class. Each file in `integrations` registers its library's.
_TRANSFORMS: dict[str, list[ModuleTransform]] = {}


def register_transforms(transforms: Mapping[str, ModuleTransform]) -> None:
    """A transform takes precedence over those that were registered earlier for the same class."""
    for class_name, transform in transforms.items():
        _TRANSFORMS.setdefault(class_name, []).insert(0, transform)


def _has_other_forward(module: Module, base_class: type[Module]) -> bool:
    if base_class is Module:  # Its transforms inspect the forward of the module's own class.
        return "forward" in vars(module)
    return overrides_forward(module, base_class)


def find_transform(module: Module) -> TransformMatch | None:
    """Returns the transform of the first class in the MRO for which `module` is a candidate."""
    if is_converted(module):
        return None
    for base_class in get_declared_classes(module):
        transforms = _TRANSFORMS.get(get_qualified_name(base_class), ())
        transform = next((t for t in transforms if t.is_candidate(module)), None)
        if transform is None:
            continue
        if transform.mixin is not None and _has_other_forward(module, base_class):
            return TransformMatch(transform, "it overrides forward")
        return TransformMatch(transform, transform.get_skip_reason(module, base_class))
    return None


def apply_transform(name: str, module: Module, skip_dropped: bool = False) -> Conversion | None:
    """Converts `module`, but not its children. Returns None if no transform matches it."""
    match = find_transform(module)
    if match is None or (match.transform.requires_skip_dropped and not skip_dropped):
        return None
    transform, skip_reason = match
    conversion = Conversion(name, transform.report_prefix + type(module).__name__, skip_reason)
    if skip_reason is None and transform.mixin is not None:
        patch_class(module, transform.mixin)
        vars(module)["converted"] = True
    return conversion


def revert_transform(module: Module) -> None:
    """Undoes `apply_transform`, if it converted `module`."""
    if not is_converted(module):
        return
    mixins = {transform.mixin for transforms in _TRANSFORMS.values() for transform in transforms}
    for patch in get_patches(module):
        if patch in mixins:
            unpatch_class(module, patch)
    del vars(module)["converted"]
