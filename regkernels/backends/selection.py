"""Selects a backend for each device, unless the user has forced one."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard, cast

import torch

from .._torch_compat.tensors import get_current_device_index
from .._utils.call_recorder import Recorder, is_current_device, thread_state
from .._utils.types import KeyWords
from . import loading
from .contract import CpuKernels, CudaKernels, Kernels, TritonKernels

NAMES = ("reference", "cpu", "cuda", "triton")

_CPU = torch.device("cpu")


def _check_backend_name(parameter: str, name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{parameter} must be one of {', '.join(NAMES)}, got {name!r}")
    return name


_forced = os.environ.get("REGKERNELS_BACKEND") or None
if _forced is not None:
    _check_backend_name("REGKERNELS_BACKEND", _forced)

# REGKERNELS_BACKEND, then each active `use_backend` context. Threads may exit them in any order.
_overrides: dict[object, str | None] = {None: _forced}
_overrides_lock = threading.Lock()
_reported_reasons: set[str] = set()  # the reasons for a fallback that were already reported

cpu_kernels = cast(CpuKernels, loading.load_cpu(loading.get_supported_instruction_sets()[-1]))
_cpu: Kernels = cpu_kernels  # the kernels for CPU tensors; tests replace this

# These return the values on which the results of `get_kernels` depend.
STATE_READERS = [functools.partial(globals().get, name) for name in ("_forced", "_cpu")]


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs every op on one backend: "reference", "cpu", "cuda" or "triton".

    Like the `torch.backends` flags, this applies to the whole process, including autograd's
    threads. The most recently entered context that is still active takes precedence. A call that
    the backend does not support raises `RuntimeError`.

    >>> key, x = rk.new_key(0), torch.ones(1000)
    >>> with rk.use_backend("reference"):
    ...     expected = rk.dropout(x, key=key)
    >>> torch.equal(rk.dropout(x, key=key), expected)
    True
    """
    global _forced
    token = object()
    with _overrides_lock:
        _forced = _overrides[token] = _check_backend_name("name", name)
    try:
        yield
    finally:
        with _overrides_lock:
            del _overrides[token]
            _forced = next(reversed(_overrides.values()))


@functools.cache
def _probe_triton(device: torch.device) -> str | None:
    """Launches a kernel, to check that Triton has a C compiler, a driver and a supported GPU."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if is_nvidia and (capability := torch.cuda.get_device_capability(device)) < (7, 0):
        return "Triton requires compute capability 7.0 or higher, got {}.{}".format(*capability)
    x = torch.empty(8, dtype=torch.float32, device=device)
    try:
        kernels = loading.load_triton()
        if kernels is None:
            return "Triton is not installed"
        if device.type == "cuda":
            key = KeyWords(0, 0, device)
            _DeviceGuardedKernels(kernels, device.index).dropout(x, x, key, 0.5, (), (), 0, True)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        return f"Triton cannot run here ({type(error).__name__}: {cause})"
    return None


def get_unavailable_reason(name: str, device: torch.device) -> str | None:
    """Returns why backend `name` cannot run on `device`, or None if it can."""
    if name == "cpu" and device.type != "cpu":
        return "it supports only CPU tensors"
    if name == "cuda":
        if device.type != "cuda" or torch.version.hip:
            return "it supports only NVIDIA GPUs"
        cuda = loading.load_cuda()
        if cuda is None:
            return (
                "the CUDA kernels were not built (install with REGKERNELS_BUILD_CUDA=1 to see why)"
            )
        with torch.cuda.device(device):
            return cuda.get_unavailable_reason(device.index) or None
    if name == "triton":
        if device.type != "cuda" and not (device.type == "cpu" and loading.is_triton_interpreted()):
            return "it supports only GPUs, or the CPU under TRITON_INTERPRET=1"
        return _probe_triton(device)
    return None


@functools.cache
def _get_default_name(device: torch.device, has_cuda_kernel: bool = True) -> str:
    if device.type == "cpu":
        return "cpu"
    name, reasons = "reference", []
    for candidate in ("cuda", "triton") if has_cuda_kernel else ("triton",):
        if (reason := get_unavailable_reason(candidate, device)) is None:
            name = candidate
            break
        # Falling back to Triton is expected if the CUDA kernels were not built, so do not warn.
        if candidate == "triton" or (loading.load_cuda() and not torch.version.hip):
            reasons.append(reason)
    new_reasons = [reason for reason in reasons if reason not in _reported_reasons]
    if device.type == "cuda" and new_reasons:
        _reported_reasons.update(new_reasons)
        ops = "" if has_cuda_kernel else " for the ops that have no CUDA kernel"
        message = f"regkernels uses its {name} backend on {device}{ops}: {'; '.join(new_reasons)}"
        warnings.warn(message, stacklevel=2)
    return name


def get_backend_name(device: torch.device) -> str:
    """Returns the name of the backend that is currently selected for `device`."""
    return _forced or _get_default_name(device)


class _DeviceGuardedKernels:
    """Wraps a backend so that each kernel runs with GPU `index` as the current device."""

    def __init__(self, kernels: object, index: int) -> None:
        self._kernels, self._index = kernels, index

    def __getattr__(self, name: str) -> Callable[..., None]:
        kernel, index = getattr(self._kernels, name), self._index

        def run_on_device(*args: object) -> None:
            if get_current_device_index() == index:
                kernel(*args)
            else:
                with torch.cuda.device(index):
                    kernel(*args)

        setattr(self, name, run_on_device)
        return run_on_device


@functools.cache
def _resolve_kernels(forced: str | None, device: torch.device, kernel: str) -> Kernels | None:
    has_cuda_kernel = hasattr(CudaKernels, kernel)
    if forced == "cuda" and not has_cuda_kernel:
        raise RuntimeError(
            f"the cuda backend cannot run this op: it has no {kernel} kernel; use triton"
        )
    if forced and (reason := get_unavailable_reason(forced, device)):
        raise RuntimeError(f"the {forced} backend cannot run on {device}: {reason}")
    name = forced or _get_default_name(device, has_cuda_kernel)
    if name == "reference":
        return None
    if name == "cpu":
        return _cpu
    kernels = loading.load_cuda() if name == "cuda" else loading.load_triton()
    return cast(
        Kernels, _DeviceGuardedKernels(kernels, device.index) if device.type == "cuda" else kernels
    )


def _record_kernels(recorder: Recorder, kernels: Any, device: torch.device) -> Kernels | None:
    if kernels is None or not is_current_device(device):
        recorder.reject("it uses the reference backend, or a device other than the current one")
        return kernels
    is_guarded = isinstance(kernels, _DeviceGuardedKernels)
    return recorder.wrap_kernels(kernels._kernels if is_guarded else kernels)


def get_kernels(device: torch.device, kernel: str) -> Kernels | None:
    """Returns the backend that runs `kernel` on `device`, or None for the reference backend."""
    is_default_cpu = _forced is None and device == _CPU
    kernels = _cpu if is_default_cpu else _resolve_kernels(_forced, device, kernel)
    recorder = thread_state.recorder
    return kernels if recorder is None else _record_kernels(recorder, kernels, device)


def get_forced_backend() -> str | None:
    return _forced


def has_cpu_kernels(kernels: Kernels | None) -> TypeGuard[CpuKernels]:
    return hasattr(kernels, "softmax_dropout")


def has_triton_kernels(kernels: Kernels | None) -> TypeGuard[TritonKernels]:
    # Only the CPU and Triton backends implement add_norm.
    return hasattr(kernels, "add_norm") and not has_cpu_kernels(kernels)
