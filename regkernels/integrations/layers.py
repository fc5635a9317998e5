"""Transforms that replace another library's dropping layer with the equivalent `DropLayer`."""

from collections.abc import Callable, Mapping

from torch.nn import Module

from .._patching.transforms import ModuleTransform, register_transforms
from ..nn.base import DropLayer

# The qualified names of the layer classes that have a transform.
CONVERTIBLE_LAYER_NAMES: set[str] = set()


def _is_foreign_layer(module: Module) -> bool:
    return not isinstance(module, DropLayer)


def register_layers(
    layer_classes: Mapping[str, type[DropLayer]],
    get_skip_reason: Callable[[Module, type[Module]], str | None] = lambda module, base_class: None,
) -> None:
    CONVERTIBLE_LAYER_NAMES.update(layer_classes)
    for name, layer_class in layer_classes.items():
        transform = ModuleTransform(layer_class, get_skip_reason, _is_foreign_layer)
        register_transforms({name: transform})
