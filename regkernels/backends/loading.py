"""Imports the backends. Each is a module that implements the kernels of contract.py."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType

import torch

# Slowest first.
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


def get_supported_instruction_sets() -> tuple[str, ...]:
    """Returns the instruction sets up to PyTorch's CPU capability (see ATEN_CPU_CAPABILITY)."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    last_index = INSTRUCTION_SETS.index(capability) if capability in INSTRUCTION_SETS else 0
    return INSTRUCTION_SETS[: last_index + 1]


def load_cpu(instruction_set: str) -> ModuleType:
    try:
        return importlib.import_module(f"regkernels._cpu_{instruction_set}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"regkernels._cpu_{instruction_set} is not built for this Python version: "
            "run `pip install .` in the regkernels source directory"
        ) from error


@functools.cache
def load_cuda() -> ModuleType | None:
    """Returns None if the CUDA module was not built. Raises if it exists and fails to import."""
    name = "regkernels._cuda"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


@functools.cache
def load_triton() -> ModuleType | None:
    if importlib.util.find_spec("triton") is None:
        return None
    return importlib.import_module("regkernels._triton")


def is_triton_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
