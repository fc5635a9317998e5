"""The backends that tests are parametrized over."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.machinery
import importlib.util
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import regkernels as rk
from regkernels.backends import get_unavailable_reason, loading, selection

from .sanitizers import TEST_BUILD
from .triton_variants import TritonDryRunKernels

ROOT = Path(__file__).parents[2]
TRITON_DRY_RUN_BACKENDS = set()  # backends whose calls also dry-run Triton's launchers


@functools.cache
def load_test_module(name):
    spec = importlib.machinery.PathFinder.find_spec(name, [str(TEST_BUILD)])
    if spec is None:
        skip_or_fail = pytest.fail if os.environ.get("CI") and shutil.which("nvcc") else pytest.skip
        skip_or_fail(f"{name} is not built: `make test` builds it where there is nvcc")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_host_grid():
    return ctypes.CDLL(load_test_module("_cuda_host").__file__)


def configure_host_grid(seed=1, last_blocks=0):
    load_host_grid().configure_grid(ctypes.c_uint64(seed), ctypes.c_int64(last_blocks))


def override_cpu_kernels(kernels):
    return mock.patch.object(selection, "_cpu", kernels)


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"

    @property
    def interpreted(self):
        return self.name == "triton" and self.device == "cpu"

    def key(self, seed=0):
        # The sequence number has high bits set, which new_key(seed) leaves at zero.
        return torch.tensor([seed * 7919 - 2**62, -(3**39) + seed], device=self.device)

    @contextlib.contextmanager
    def activate(self):
        if self.name in loading.INSTRUCTION_SETS:
            if self.name not in loading.get_supported_instruction_sets():
                pytest.skip(f"this CPU has no {self.name}")
            module = loading.load_cpu(self.name)
            context = override_cpu_kernels(
                TritonDryRunKernels(module) if self.name in TRITON_DRY_RUN_BACKENDS else module
            )
        elif self.name == "host_cuda":
            configure_host_grid()
            context = override_cpu_kernels(load_test_module("_cuda_host"))
        elif reason := get_unavailable_reason(self.name, torch.empty(0, device=self.device).device):
            pytest.skip(reason)
        else:
            context = rk.use_backend(self.name)
        with context:
            yield self


def _make_param(name, device="cpu", *marks):
    label = name if device == "cpu" else f"gpu_{name}"
    return pytest.param(Backend(name, device), id=label, marks=marks)


REFERENCE = [_make_param("reference")]
CPU = [_make_param(name, "cpu", pytest.mark.native) for name in loading.INSTRUCTION_SETS]
CUDA = [
    _make_param("host_cuda", "cpu", pytest.mark.native),
    *([_make_param("cuda", "cuda", pytest.mark.gpu)] if torch.cuda.is_available() else []),
]
TRITON = [
    _make_param("triton", "cuda", pytest.mark.gpu)
    if torch.cuda.is_available()
    else _make_param("triton")
]
ALL = REFERENCE + CPU + CUDA + TRITON
