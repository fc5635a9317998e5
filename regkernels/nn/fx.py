"""Makes each layer a single node under `torch.fx`, so that it reads `training` at run time."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch.fx import Proxy, Tracer
from torch.nn import Module

from .._patching.overrides import get_declared_classes
from .._torch_compat.modules import has_forward_hooks

Forward = Callable[..., object]


def call_class_forward(layer: Module, mro_index: int, *args: object, **kwargs: object) -> object:
    """Calls the forward of one class in the layer's MRO, without the layer's hooks."""
    return get_declared_classes(layer)[mro_index].forward(layer, *args, **kwargs)


def _create_layer_node(
    tracer: Tracer,
    layer: Module,
    layer_class: type[Module],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Proxy:
    if layer is tracer.root:  # a graph cannot reference its own root module
        path = "_traced_layer"
        vars(layer).pop(path, None)
        vars(layer)[path] = copy.copy(layer)
    else:
        path = tracer.path_of_module(layer)
    if type(layer).forward is layer_class.forward and not has_forward_hooks(layer):
        return tracer.create_proxy("call_module", path, tuple(args), dict(kwargs))
    # The tracer has recorded the hooks and any subclass's forward, so the node must not rerun them.
    layer_proxy = tracer.create_proxy("get_attr", path, (), {})
    node_args = layer_proxy, get_declared_classes(layer).index(layer_class), *args
    return tracer.create_proxy("call_function", call_class_forward, node_args, dict(kwargs))


def _wrap_forward(layer_class: type[Module], original_forward: Forward) -> Forward:
    def forward(self: Module, *args: object, **kwargs: object) -> object:
        first_arg = args[0] if args else next(iter(kwargs.values()), None)
        if isinstance(first_arg, Proxy):
            return _create_layer_node(first_arg.tracer, self, layer_class, args, kwargs)  # type: ignore[arg-type]
        return original_forward(self, *args, **kwargs)

    # Dynamo limits the recompilations of each code object, so layer classes must not share one.
    forward.__code__ = forward.__code__.replace()
    return functools.update_wrapper(forward, original_forward)


def register_leaf_layers(values: Iterable[object]) -> None:
    """Makes the module classes in `values` leaves. By default, FX treats only the classes of
    `torch.nn` as leaves, and would trace into the argument checks of these."""
    classes = [value for value in values if isinstance(value, type) and issubclass(value, Module)]
    for layer_class, forward in [(cls, cls.forward) for cls in classes]:
        layer_class.forward = _wrap_forward(layer_class, forward)
