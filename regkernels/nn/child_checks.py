"""Rejects a layer in a position where PyTorch's parent module would never call it."""

from torch.nn import Module, MultiheadAttention

from .base import DropLayer


def _has_own_output_projection_call(attention: MultiheadAttention) -> bool:
    """A subclass, such as the quantizable attention layer, may call `out_proj` in its forward."""
    forward = type(attention).forward
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    return forward is not MultiheadAttention.forward and "out_proj" in names


def check_child_is_called(parent: Module, name: str, child: Module | None) -> None:
    """A module registration hook. It runs before the assignment, so `parent` stays unchanged."""
    if (
        name == "out_proj"
        and isinstance(child, DropLayer)
        and isinstance(parent, MultiheadAttention)
        and not _has_own_output_projection_call(parent)
    ):
        raise TypeError(
            f"out_proj must be a torch.nn.Linear with no regularizer, got {type(child).__name__}:"
            " MultiheadAttention reads out_proj.weight and never calls the layer; to regularize"
            " that weight, use rk.nn.WeightDrop(attention, 'out_proj.weight')"
        )
