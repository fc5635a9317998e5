"""Reads the state of the default random number generators."""

import random
import sys

import torch


def get_initialized_devices() -> list[int]:
    """Returns the accelerator's device indices if it is initialized, without initializing it."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    device_module = torch.get_device_module(accelerator)
    is_initialized = getattr(device_module, "is_initialized", device_module.is_available)()
    return list(range(device_module.device_count())) if is_initialized else []


def get_torch_rng_states() -> list[list[int]]:
    """Returns the states of PyTorch's generators, in a form that `==` compares."""
    device_states = [
        torch.get_device_module().get_rng_state(index) for index in get_initialized_devices()
    ]
    return [state.tolist() for state in (torch.get_rng_state(), *device_states)]


def get_python_rng_states() -> list[object]:
    """Returns the states of Python's and NumPy's generators, in a form that `==` compares."""
    states: list[object] = [random.getstate()]
    if numpy := sys.modules.get("numpy"):
        _, key, *position = numpy.random.get_state()
        states += [key.tobytes(), position]
    return states
