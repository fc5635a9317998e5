"""Checks that a replay passes the CUDA driver the same bytes as Triton's dispatch.

It must run in a separate process, without the interpreter.
"""

import ctypes
import importlib
import inspect
import re
import struct
import sys
from typing import NamedTuple
from unittest import mock

import torch

from bench import recording
from regkernels._utils.types import KeyWords, Rate
from regkernels.backends import loading

from ..support import replayed_calls

CONFIG_BYTES = 28  # of a CUlaunchConfig: the grid, the block and the shared memory

# These cover each type of parameter. The command line selects other calls by prefix.
NATIVE_REPLAY_CALLS = "dropout", "loss"


class NestedArgs(NamedTuple):
    tensors: tuple
    key: object
    p: object
    p_bits: object
    offset: object


def check_nested_tuples(launching, received, variants):
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # Triton resolves a kernel's names in its module

    @triton.jit
    def nested_kernel(args):
        total = args.key[0] + args.key[1] + args.p_bits + args.offset + args.tensors[1]
        tl.store(args.tensors[0], args.p + total)

    def launcher(out, key, p: Rate, offset):
        tensors = out, launching.mark_unspecialized(len(out))
        args = NestedArgs(tensors, key, p, launching.Float64Bits(p), offset)
        launching.launch_kernel(nested_kernel, (1,), args, num_stages=2)

    cached_launcher = launching.cache_launches(launcher)
    variants.clear()
    for seed, p, offset in (1, 0, 0), (-5, 0.1, 2**40), (16, 1.0, 8):
        out = torch.empty(3)
        received.clear()
        cached_launcher(out, KeyWords(seed, 7, out.device), p, offset)
        values = out.data_ptr(), 3, seed, 7, p, p, offset
        expected = list(map(struct.pack, "qiqqfdq", values))
        assert received[0][1 : 1 + len(expected)] == expected, received
    assert [variant.metadata.num_stages for variant in variants] == [2]


def check_native_replay(call, kernels, received, launch_ptx):
    """Compares a replayed call's launches, forward and backward, with those of Python's path."""
    inputs, grad_outputs = call.make_inputs(0), []

    def list_launches(p):
        received.clear()
        launch_ptx.clear()
        with recording.emulate_gpu_dispatch(kernels) as generator:
            generator.offset = 2**40
            outputs = call.function(p, *inputs)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            grad_outputs[:] = grad_outputs or map(torch.ones_like, outputs)
            torch.autograd.grad(outputs, inputs, grad_outputs)
        tensors = [*inputs, *grad_outputs, *outputs]
        names = {struct.pack("Q", t.data_ptr()): index for index, t in enumerate(tensors)}
        names[bytes(8)] = "null"
        launches = []
        for (config, *values), ptx in zip(received, launch_ptx, strict=True):
            declarations = re.findall(r"^\s*\.param \..*_kernel_param_\d+", ptx, re.M)
            pairs = zip(values, declarations, strict=True)
            # A gradient or a temporary has a different address in each call.
            values = [names.get(v, "temporary") if ".ptr" in text else v for v, text in pairs]
            launches.append((ptx, config, values))
        return launches

    with call.activate():
        for _ in range(replayed_calls.WARMUP_CALLS):
            list_launches(0.3)
        with replayed_calls.disable_replay():
            expected = list_launches(0.7)
        forbid_launcher = mock.patch("triton.backends.nvidia.driver.CudaLauncher.__call__", None)
        with replayed_calls.forbid_python_dispatch(), forbid_launcher:
            actual = list_launches(0.7)
    assert len(expected) >= 2 and actual == expected, [row[1:] for row in actual + expected]


def main():
    library = recording.install_driver()
    kernels = loading.load_triton()
    launching = importlib.import_module("regkernels._triton.launching")
    received, variants, compile_kernel = [], [], launching.compile_kernel
    all_variants, launch_ptx = [], []

    def compile_and_record(request):
        variants.append(compile_kernel(request))
        all_variants.append(variants[-1])
        return variants[-1]

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, parameters):
        function = ctypes.c_void_p.in_dll(library, "last_function").value
        ptx = next(variant for variant in all_variants if variant.function == function).asm["ptx"]
        bit_widths = re.findall(r"^\s*\.param \.\D(\d+).*_kernel_param_\d+", ptx, re.M)
        values = [
            ctypes.string_at(parameters[i], int(bits) // 8) for i, bits in enumerate(bit_widths)
        ]
        launch_ptx.append(ptx)
        received.append([ctypes.string_at(config, CONFIG_BYTES), *values])

    launching.compile_kernel = compile_and_record
    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(
        on_launch, ctypes.c_void_p
    ).value

    key_words = [(1, 16), (-(2**63), 2**31 + 5), (-1, 0)]
    for keys in (
        [KeyWords(*pair, torch.device("cpu")) for pair in key_words],
        torch.tensor(key_words),
    ):
        variants.clear()
        for key, p, offset in zip(keys, (0.5, 1.0, 1e-9), (0, 2**40, 8), strict=True):
            x, out = torch.empty(16, 5, 6).mT, torch.empty(16, 6, 5)
            args = out, x, key, p, (), (1, 0, 0), offset, True
            received.clear()
            kernels.dropout(*args)
            inspect.unwrap(kernels.dropout)(*args)
            assert len(received) == 2 and received[0] == received[1], received
            expected_values = [
                out.data_ptr(),
                offset,
                *([key.data_ptr()] if torch.is_tensor(key) else key[:2]),
            ]
            assert {value.to_bytes(8, "little", signed=True) for value in expected_values} <= set(
                received[0]
            )
        assert len(variants) == 1 + 3, "expected one recorded plan and three direct launches"
        assert len(set(variants)) == 1, "a new key, p or offset compiled another variant"
    check_nested_tuples(launching, received, variants)
    for name, call in replayed_calls.CALLS.items():
        if name.startswith(tuple(sys.argv[1:]) or NATIVE_REPLAY_CALLS):
            check_native_replay(call, kernels, received, launch_ptx)


if __name__ == "__main__":
    main()
