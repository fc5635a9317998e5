"""Recognizes dropout among the PyTorch calls that a tracked module makes."""

import re
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from .._dispatch import replay
from .._patching.overrides import find_base_class
from ..nn.base import DropLayer
from .attention_wrappers import ATTENTION
from .call_inspection import (
    Arguments,
    bind_arguments,
    find_layer_rate,
    find_rate,
    find_user_frame,
    get_frame_arguments,
    get_module_name,
)
from .function_patching import Function
from .functional_wrappers import DROPOUT_SPECS
from .layers import CONVERTIBLE_LAYER_NAMES
from .module_calls import ModuleTag, get_running_calls, walk_innermost_call

# A code object and the offset of an instruction in it.
CodeSite = tuple[CodeType, int]

# Many models define their own dropout layers and functions, which only their names identify.
_DROP_LAYER_NAME = re.compile(r"(?<!Patch)(?<!Layer)(Dropout|DropPath|DropBlock)(\dd)?$")
_DROP_FUNCTION_NAME = re.compile(
    r"(^|(?<!patch)(?<!layer)_)(drop_?(out|path|block|connect)|stochastic_depth)(\dd)?(_|$)"
)
_ATTENTION_FUNCTION_NAME = re.compile(r"attention|attn")
_TORCH_DROPOUT_NAMES = {*DROPOUT_SPECS, "feature_dropout"}


def is_drop_layer(module: Module) -> bool:
    """Returns whether the `training` flag of `module` controls only dropout."""
    if isinstance(module, DropLayer | torch.nn.MultiheadAttention | torch.nn.RNNBase):
        return True
    if find_base_class(module, CONVERTIBLE_LAYER_NAMES):
        return True
    # A ScriptModule stores its class name in original_name.
    name = getattr(module, "original_name", type(module).__name__)
    return bool(_DROP_LAYER_NAME.search(name)) and not any(True for _ in module.parameters())


class DropoutSite(NamedTuple):
    """The module and the instruction that call dropout. A drop layer has no instruction."""

    tag: ModuleTag
    code_site: CodeSite | None


class DropoutCall(NamedTuple):
    """`rate` is 0 if the call is disabled, and None if it is unknown. `arguments` is None unless
    the call is one of PyTorch's dropout or attention functions."""

    site: DropoutSite
    rate: float | None
    arguments: dict[str, object] | None = None

    @property
    def is_active(self) -> bool:
        return self.rate != 0


def _is_dropout_frame(frame: FrameType) -> bool:
    code = frame.f_code
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if "self" in parameters or get_module_name(frame).startswith("regkernels.integrations."):
        return False
    if "dropout_p" in parameters and _ATTENTION_FUNCTION_NAME.search(code.co_name):
        return True
    return bool(_DROP_FUNCTION_NAME.search(code.co_name))


def _get_effective_rate(arguments: Arguments) -> float | None:
    # torch.dropout's third parameter is named train.
    flags = (arguments[name] for name in ("training", "train", "2") if name in arguments)
    return find_rate(arguments) if next(flags, True) else 0.0


def find_dropout_call(name: str, args: Sequence[object], kwargs: Arguments) -> DropoutCall | None:
    """Returns the dropout call that a running call of PyTorch's function `name` is part of."""
    if not (module_calls := get_running_calls()):  # Autograd's threads inherit function modes.
        return None
    module_call, frames = module_calls[-1], list(walk_innermost_call())
    tag = module_call.tag
    if name == ATTENTION or name.rstrip("_") in _TORCH_DROPOUT_NAMES:
        arguments = bind_arguments(name, args, kwargs)
        caller = find_user_frame(frames)
        site = DropoutSite(tag, caller and (caller.f_code, caller.f_lasti))
        if name == ATTENTION:
            return DropoutCall(site, find_rate(arguments) or 0.0, arguments)
        return DropoutCall(site, _get_effective_rate(arguments), arguments)
    if tag.is_drop_layer:
        layer = module_call.module
        rate = find_layer_rate(layer) if vars(layer)["training"] else 0.0
        return DropoutCall(DropoutSite(tag, None), rate)
    for frame in reversed(frames):
        if _is_dropout_frame(frame) and (caller := frame.f_back):
            if get_module_name(caller) == replay.__name__:  # the wrapper that all callers share
                caller = caller.f_back or caller
            site = DropoutSite(tag, (caller.f_code, caller.f_lasti))
            return DropoutCall(site, _get_effective_rate(get_frame_arguments(frame)))
    return None


def call_with_rate(func: Function, arguments: Arguments, rate: float) -> object:
    """Calls one of PyTorch's dropout or attention functions, in training mode at `rate`."""
    if func.__name__ == ATTENTION:
        return func(**{**arguments, "dropout_p": rate})
    options = {"inplace": arguments["inplace"]} if "inplace" in arguments else {}
    return func(arguments.get("input", arguments.get("0")), rate, True, **options)


class DropoutMode(TorchFunctionMode):
    """A function mode that tells `handle_call` which calls are part of a dropout call."""

    def handle_call(
        self, func: Function, args: Sequence[object], kwargs: Arguments, dropout: DropoutCall | None
    ) -> object:
        raise NotImplementedError

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Arguments | None = None,
    ) -> object:
        kwargs = kwargs or {}
        dropout = find_dropout_call(getattr(func, "__name__", ""), args, kwargs)
        return self.handle_call(func, args, kwargs, dropout)
