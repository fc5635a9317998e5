"""Restores a model and the random number generators after an extra forward pass."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._torch_compat.modules import get_buffers
from .rng_state import get_initialized_devices


def _restore_container(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
        return
    # Never empty the dictionary, because another thread may be reading the module's attributes.
    container.update(contents)
    for key in container.keys() - contents.keys():
        del container[key]


def _restore_tensor(tensor: Tensor, values: Tensor) -> None:
    # The comparison also skips expanded buffers, which cannot be written and so cannot change.
    if tensor.is_meta or tensor.layout is not torch.strided or torch.equal(tensor, values):
        return
    tensor.copy_(values)


@contextlib.contextmanager
def preserve_state(model: Module) -> Iterator[None]:
    """On exit, restores the generators and each module's attributes, lists, dicts and buffers."""
    if any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise ValueError("model has uninitialized lazy parameters; run one forward pass first")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(get_initialized_devices()))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        mutable_tensors = list(model.buffers())
        for module in model.modules():
            attributes = [value for value in vars(module).values() if type(value) in (dict, list)]
            for container in vars(module), get_buffers(module), *attributes:
                stack.callback(_restore_container, container, container.copy())
            # An embedding with max_norm renormalizes its weight in place.
            if getattr(module, "max_norm", None) is not None:
                mutable_tensors += module.parameters(recurse=False)
        for tensor in mutable_tensors:
            if not tensor.is_inference():
                # Writing through `data` keeps the version counter, so saved graphs remain valid.
                stack.callback(_restore_tensor, tensor.data, tensor.detach().clone())
        yield
