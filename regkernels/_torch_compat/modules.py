"""Private PyTorch API: the internals of `torch.nn.Module`, and the state of CUDA contexts."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module

from .resolver import resolve_private, uses_private_api

# The attributes in which a recurrent layer caches the weights of its last call.
RNN_WEIGHT_CACHES = "_flat_weights", "_flat_weight_refs"

has_cuda_context = resolve_private("torch._C._cuda_hasPrimaryContext", "RateScheduler on a GPU")


def get_conv_forward(layer: torch.nn.Conv2d) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """Returns the layer's convolution as a function of (input, weight, bias)."""
    return layer._conv_forward


def has_forward_hooks(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hooks(module: Module) -> bool:
    """Returns whether a forward or backward hook is registered on `module` itself."""
    return has_forward_hooks(module) or bool(module._backward_hooks or module._backward_pre_hooks)


@uses_private_api("WeightDrop and WeightNoise")
def replicate_module(module: Module, module_class: type[Module]) -> Module:
    """Returns an instance of `module_class` that shares the attributes, parameters, buffers and
    hooks of `module`. Its children and forward pre-hooks can be changed independently."""
    replica = object.__new__(module_class)
    vars(replica).update(
        vars(module),
        _compiled_call_impl=None,
        _modules=module._modules.copy(),
        _forward_pre_hooks=module._forward_pre_hooks.copy(),
    )
    return replica


def get_children(module: Module) -> dict[str, Module | None]:
    """Returns the module's own dict of children. `named_children` omits duplicates and None."""
    return module._modules


def get_parameters(module: Module) -> dict[str, torch.nn.Parameter | None]:
    """Returns the module's own dict of parameters, which is faster to read than its attributes."""
    return module._parameters


def get_buffers(module: Module) -> dict[str, Tensor | None]:
    """Returns the module's own dict of buffers, including those that are None."""
    return module._buffers
