"""Runs Triton's compiler front end, which rejects some code that the interpreter accepts, on every
kernel variant that the tests requested.

`pytest --triton-variants DIRECTORY` records the variants that the interpreter runs, and those that
Triton would launch for each call of the fastest CPU backend. Triton selects the interpreter or the
compiler at import time, so the check runs in a separate process:

    python -m tests.support.triton_variants DIRECTORY [--all]

Without --all, it checks a subset that covers every value of every argument of each kernel.
"""

import collections
import concurrent.futures
import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import pickle
import sys
import threading
import zlib
from pathlib import Path
from typing import NamedTuple

import torch

from regkernels.backends import loading


class Variant(NamedTuple):
    module: str
    kernel: str
    args: tuple
    num_warps: int


class _ThreadState(threading.local):
    is_dry_run = False


_thread_state = _ThreadState()


def _import_launching():
    return importlib.import_module("regkernels._triton.launching")


def add_launch_callback(callback):
    """Calls callback(request) for each later launch, except for replays of a cached plan."""
    compile_kernel = _import_launching().compile_kernel

    def notify_and_compile(request):
        callback(request)
        if _thread_state.is_dry_run:
            return collections.defaultdict(lambda: lambda *args: None)
        return compile_kernel(request)

    _import_launching().compile_kernel = notify_and_compile


@contextlib.contextmanager
def dry_run():
    """Makes launchers in this thread call the launch callbacks and skip the launches."""
    _thread_state.is_dry_run = True
    try:
        yield
    finally:
        _thread_state.is_dry_run = False


class TritonDryRunKernels:
    """Runs native kernels, each after a dry run of the Triton launcher of the same name."""

    def __init__(self, kernels):
        self._kernels = kernels

    def __getattr__(self, name):
        kernel, triton_kernels = getattr(self._kernels, name), loading.load_triton()
        if name not in triton_kernels.__all__:
            return kernel

        def dry_run_and_call(*args, **kwargs):
            with dry_run():
                inspect.unwrap(getattr(triton_kernels, name))(*args, **kwargs)
            kernel(*args, **kwargs)

        return dry_run_and_call


def _get_representative(value):
    """Maps all values that the front end treats identically to one value."""
    if isinstance(value, torch.Tensor):
        return value.dtype
    if type(value) is int and value != 1:
        return 3 if -(2**31) <= value < 2**31 else 2**40 + 1
    return 0.5 if type(value) is float else value


@functools.cache
def _get_constexpr_flags(function):
    import triton.language as tl

    return [p.annotation is tl.constexpr for p in inspect.signature(function).parameters.values()]


def get_variant(request):
    function = request.kernel.fn
    examples = _import_launching().map_leaves(_import_launching().get_example_value, request.args)
    args = tuple(
        arg if is_constant else _import_launching().map_leaves(_get_representative, arg)
        for is_constant, arg in zip(_get_constexpr_flags(function), examples, strict=True)
    )
    return Variant(function.__module__, function.__name__, args, request.num_warps)


def record_variants(directory):
    seen, path = set(), Path(directory) / f"{os.getpid()}.pickle"
    path.parent.mkdir(parents=True, exist_ok=True)

    def record(request):
        variant = get_variant(request)
        if (text := repr(variant)) not in seen:
            seen.add(text)
            with path.open("ab") as file:
                pickle.dump(variant, file)

    add_launch_callback(record)


def read_variants(directory):
    variants = {}
    for path in Path(directory).glob("*.pickle"):
        with path.open("rb") as file:
            while file.peek(1):
                variant = pickle.load(file)
                variants[repr(variant)] = variant
    return [variants[text] for text in sorted(variants)]


def select_covering_variants(variants):
    covered_values, selected = set(), []
    for variant in sorted(variants, key=lambda variant: zlib.crc32(repr(variant).encode())):
        values = {(variant.kernel, index, repr(arg)) for index, arg in enumerate(variant.args)}
        if not values <= covered_values:
            selected.append(variant)
            covered_values |= values
    return selected


def set_compile_target(capability):
    """Makes Triton compile for the compute capability `capability` without a GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    class CompileOnlyDriver:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    triton.runtime.driver.set_active(CompileOnlyDriver())


def _patch_front_end_only():
    import triton.compiler
    from triton._C.libtriton import ir

    def run_front_end(source, target, options, **_):
        backend, context = triton.compiler.make_backend(target), ir.context()
        options = backend.parse_options(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        source.make_ir(target, options, functions, backend.get_module_map(), context)

    set_compile_target(90)
    triton.compiler.compile = run_front_end


def _get_front_end_error(variant):
    def materialize(value):
        return torch.empty(0, dtype=value) if isinstance(value, torch.dtype) else value

    kernel = getattr(importlib.import_module(variant.module), variant.kernel)
    request = _import_launching().KernelLaunch(
        kernel,
        (1, 1, 1),
        _import_launching().map_leaves(materialize, variant.args),
        variant.num_warps,
    )
    try:
        _import_launching().compile_kernel(request)
    except Exception as error:
        while error.__cause__:
            error = error.__cause__
        return f"{variant}\n    {str(error).strip().splitlines()[-1]}"
    return None


def main(directory, *flags):
    os.environ.pop("TRITON_INTERPRET", None)
    variants = read_variants(directory)
    variants = variants if "--all" in flags else select_covering_variants(variants)
    _patch_front_end_only()
    fork_context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(min(os.cpu_count(), 8), fork_context) as pool:
        errors = list(filter(None, pool.map(_get_front_end_error, variants, chunksize=8)))
    print(*errors[:10], sep="\n")
    print(f"{len(variants) - len(errors)} of {len(variants)} Triton variants pass the front end")
    return int(bool(errors))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
