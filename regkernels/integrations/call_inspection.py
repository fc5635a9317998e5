"""Inspects Python frames, and the calls that a `TorchFunctionMode` intercepts."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType

from torch import Tensor, nn

from .attention_wrappers import ATTENTION, ATTENTION_PARAMETERS
from .functional_wrappers import DROPOUT_SPECS

Arguments = Mapping[str, object]

_RATE_NAMES = "p", "dropout_p", "drop_prob", "prob"


def walk_stack() -> Iterator[FrameType]:
    """Yields the frames of this thread, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def get_module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def is_library_module(module_name: str | None) -> bool:
    """Returns whether a Python module is part of PyTorch or regkernels."""
    return module_name is not None and module_name.startswith(("torch.", "regkernels."))


def find_user_frame(frames: Iterable[FrameType]) -> FrameType | None:
    """Returns the first of `frames` that is outside PyTorch and regkernels."""
    return next((frame for frame in frames if not is_library_module(get_module_name(frame))), None)


def get_frame_arguments(frame: FrameType) -> dict[str, object]:
    """Returns the current values of the named parameters of `frame`."""
    code, variables = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {name: variables.get(name) for name in names}


def bind_arguments(name: str, args: Sequence[object], kwargs: Arguments) -> dict[str, object]:
    """Maps parameter names to the arguments of a call of PyTorch's function `name`.

    A positional argument whose name is not known is listed under its index.
    """
    names: Sequence[str] = ()
    if name == ATTENTION:
        names = *ATTENTION_PARAMETERS, "is_causal"
    elif name.rstrip("_") in DROPOUT_SPECS or name == "bernoulli_":
        names = "input", "p"
    return {
        **{names[index] if index < len(names) else str(index): x for index, x in enumerate(args)},
        **kwargs,
    }


def find_rate(arguments: Arguments) -> float | None:
    """Returns the dropout rate among `arguments`, or None. For a tensor, returns its mean."""
    rate = next((arguments[name] for name in _RATE_NAMES if name in arguments), None)
    if isinstance(rate, Tensor):
        return rate.float().mean().item()
    return float(rate) if isinstance(rate, int | float) else None


def find_layer_rate(layer: object) -> float | None:
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return find_rate({"p": layer.dropout})
    return find_rate({name: getattr(layer, name) for name in _RATE_NAMES if hasattr(layer, name)})
