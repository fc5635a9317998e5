"""Runs Triton's compiler and launcher on CPU tensors, with a stub driver that counts launches.

No kernel runs, so outputs are uninitialized. This measures a call's launches and its host time,
excluding the driver's. It needs a C compiler and a process that has not yet imported Triton.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.autograd.profiler_util import FunctionEvent

from regkernels._dispatch import keys
from regkernels.backends import selection
from regkernels.ops import attention, attention_routing

# PyTorch ops that launch no kernel themselves, although the ops that they call may.
_NON_LAUNCHING_OPS = frozenset(
    f"aten::{name}"
    for names in (
        "empty empty_like empty_strided empty_permuted new_empty resize_ lift_fresh detach",
        "alias as_strided expand expand_as permute select slice squeeze t transpose unbind",
        "unsqueeze view reshape flatten movedim to _to_copy contiguous clone result_type",
    )
    for name in names.split()
)


def install_driver(capability: int = 90) -> ctypes.CDLL:
    """Returns the stub library, which exports the counter `launches` and the hook `on_launch`."""
    os.environ.pop("TRITON_INTERPRET", None)
    temporary_directory = tempfile.TemporaryDirectory()
    os.environ["TRITON_LIBCUDA_PATH"] = temporary_directory.name
    path, source = (
        Path(temporary_directory.name, "libcuda.so.1"),
        Path(__file__).with_name("recording_driver.c"),
    )
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", path], check=True
    )
    path.with_name("libcuda.so").symlink_to(path)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    if not hasattr(ctypes.CDLL(path.name), "launches"):
        raise RuntimeError("this process has already loaded the real CUDA driver")

    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.temporary_directory = temporary_directory  # Triton links each launcher against it
    driver.get_current_device, driver.get_current_stream = (lambda: 0), (lambda device: 0)
    driver.get_device_capability = lambda device: divmod(capability, 10)
    triton.runtime.driver.set_active(driver)
    return library


class _FakeCudaGenerator:
    offset = 0

    def initial_seed(self) -> int:
        return 1

    def graphsafe_get_state(self) -> "_FakeCudaGenerator":
        return self

    def get_offset(self) -> int:
        return self.offset

    def set_offset(self, offset: int) -> None:
        self.offset = offset


# Recorded calls refer to this generator, so there is only one.
_generator: Any = _FakeCudaGenerator()
_reserve_key = functools.partial(keys.reserve_key_words, _generator, torch.device("cpu"))


@contextlib.contextmanager
def emulate_gpu_dispatch(kernels: object) -> Iterator[_FakeCudaGenerator]:
    """Dispatches CPU tensors to `kernels`, and reserves keys as from a CUDA generator."""
    with (
        mock.patch.object(selection, "_cpu", kernels),
        # Attention has separate operators for the CPU and for Triton.
        mock.patch.object(attention, "is_triton_forced", lambda: True),
        mock.patch.object(attention_routing, "is_triton_forced", lambda: True),
        mock.patch.object(keys, "_sample_cpu_key", _reserve_key),
    ):
        yield _generator


def list_pytorch_launches(call: Callable[[], object]) -> list[str]:
    """Returns the PyTorch ops in `call` that would launch a kernel, copy or memset on a GPU."""

    def find_launching_ops(event: FunctionEvent) -> list[str]:
        if event.name.startswith("aten::") and event.name not in _NON_LAUNCHING_OPS:
            return [event.name]
        return [name for child in event.cpu_children for name in find_launching_ops(child)]

    with torch.autograd.profiler.profile(use_kineto=False) as trace:
        call()
    return [
        name
        for event in trace.function_events
        if not event.cpu_parent
        for name in find_launching_ops(event)
    ]
