"""Recognizes other libraries' copies of timm's `DropPath` by their behavior.

transformers defines one for each model, and so do many research repositories.
"""

import math

import torch
from torch.nn import Module

from .._patching.overrides import get_qualified_name, get_source_class
from .._patching.transforms import ModuleTransform, register_transforms
from ..nn.base import DropLayer
from ..nn.depth import DropPath

_PROBE_BATCH_SIZE = 4096
_PROBE_RATE = 0.25
_PROBE_SAMPLE_SHAPES = (3,), (2, 3), (2, 3, 2)
_EXPECTED_ATTRIBUTES = {"drop_prob", "scale_by_keep", *vars(Module())}


class ForeignDropPath(DropPath):
    """A mixin for a layer that behaves like `DropPath`, and may not have `scale_by_keep`."""

    scale_by_keep = True


def is_foreign_drop_path(module: Module) -> bool:
    """Returns whether `module` might be a stochastic depth layer that `convert` does not know."""
    if isinstance(module, DropLayer) or next(module.children(), None) is not None:
        return False
    name = type(module).__name__.lower()
    return hasattr(module, "drop_prob") or "droppath" in name or "stochasticdepth" in name


def _matches_drop_path(layer: Module, sample_shape: tuple[int, ...]) -> bool:
    """Runs `layer`, which is a disposable copy, in eval mode and at two rates in training."""
    shape = _PROBE_BATCH_SIZE, *sample_shape
    x = torch.rand(shape, dtype=torch.float64, device="cpu") + 1

    def run_layer(x: torch.Tensor, drop_prob: float, training: bool) -> torch.Tensor:
        vars(layer).update(drop_prob=drop_prob, training=training)
        return layer.forward(x.clone())

    # A mask of a fixed rank would broadcast the whole input to a quadratic size.
    head = x[:2]
    if run_layer(head, _PROBE_RATE, True).shape != head.shape:
        return False
    if not (run_layer(x, 0.0, True).equal(x) and run_layer(x, _PROBE_RATE, False).equal(x)):
        return False
    factors = (run_layer(x, _PROBE_RATE, True) / x).flatten(1)
    is_kept = factors[:, :1] != 0
    scale = 1 / (1 - _PROBE_RATE) if getattr(layer, "scale_by_keep", True) else 1.0
    max_deviation = 5 * math.sqrt(_PROBE_RATE * (1 - _PROBE_RATE) / _PROBE_BATCH_SIZE)
    return (
        torch.allclose(factors, is_kept.double() * scale)
        and abs(1 - is_kept.double().mean().item() - _PROBE_RATE) < max_deviation
    )


def get_drop_path_skip_reason(module: Module, base_class: type[Module] = Module) -> str | None:
    if not isinstance(getattr(module, "drop_prob", None), int | float):
        return "it has no number named drop_prob"
    layer = object.__new__(get_source_class(module))
    vars(layer).update(vars(module))
    state_names = [name for name, _ in (*layer.named_parameters(), *layer.named_buffers())]
    # Wrappers such as FSDP2 add private attributes.
    extra_names = [name for name in vars(layer).keys() - _EXPECTED_ATTRIBUTES if name[0] != "_"]
    if names := sorted(state_names + extra_names):
        return f"its forward might depend on {', '.join(names)}"
    try:
        with torch.random.fork_rng(devices=()), torch.no_grad():
            torch.default_generator.manual_seed(0)
            matches = all(_matches_drop_path(layer, shape) for shape in _PROBE_SAMPLE_SHAPES)
    except Exception as error:
        return f"its forward raised {type(error).__name__} on a test input"
    return None if matches else "it does not drop and rescale whole samples at the rate drop_prob"


register_transforms(
    {
        get_qualified_name(Module): ModuleTransform(
            ForeignDropPath, get_drop_path_skip_reason, is_foreign_drop_path
        )
    }
)
