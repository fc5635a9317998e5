"""Counts the variants that Triton's dispatch selects for each op as its input sizes, key and p
change. Nothing is compiled:  python -m tests.support.variant_counts
"""

import collections
import contextlib
import importlib
import json
import types

import torch
import triton.compiler

import regkernels as rk
from regkernels.backends import cpu_kernels

from .backends import override_cpu_kernels
from .cases import CASES, Case
from .triton_compiler import run_forward_backward
from .triton_variants import TritonDryRunKernels, add_launch_callback, set_compile_target

# Variants depend on sizes through their remainders modulo 16 and through power-of-two thresholds.
LENGTHS = [*range(3, 36), *(n + step for n in (48, 64, 128, 256) for step in (-1, 0, 1, 2, 4, 8))]
_AUGMENT = rk.nn.BatchAugment(padding=2, erase_prob=0.5, mixup_alpha=1.0)
_FORWARD_ONLY = Case("BatchAugment", lambda x: _AUGMENT(x.detach()).x)


def get_dynamic_dims(case):
    """Returns the dimensions that vary between calls of one layer: not channels or features."""
    rank = len(case.shapes[0])
    ends_with_features = rank == 2 or any(len(shape) == 1 for shape in case.shapes)
    return [0, *range(2 if rank == 4 else 1, rank - ends_with_features)]


def make_resized_inputs(case, dim, length):
    shape = case.shapes[0]
    resized_shape = (*shape[:dim], length, *shape[dim + 1 :])
    return [
        torch.ones(resized_shape if input_shape == shape else input_shape, requires_grad=True)
        for input_shape in case.shapes
    ]


def count_key_and_p_variants(case, launched):
    """Returns the number of variants after a first call, and after one with another key and p."""
    unaligned_key = torch.tensor([2**40 + 1, -1, 1])[1:]
    launched.clear()
    counts = []
    for options in {"key": rk.new_key(0)}, {"key": unaligned_key, "p": 0.5}:
        if not case.takes_p:
            options.pop("p", None)
        run_forward_backward(case, case.make_inputs(), **options)
        counts.append(len(set(launched)))
    launched.clear()
    return counts


def main():
    set_compile_target(90)
    triton.compiler.compile = lambda *_, **__: types.SimpleNamespace()
    compile_kernel = importlib.import_module("regkernels._triton.launching").compile_kernel
    launched, counts = [], {}
    add_launch_callback(
        lambda request: launched.append((request.kernel.__name__, id(compile_kernel(request))))
    )
    with override_cpu_kernels(TritonDryRunKernels(cpu_kernels)):
        for case in [*(case for case in CASES if case.gpu_kernels), _FORWARD_ONLY]:
            expected_errors = [ValueError] if case.name.endswith("_pool") else []
            for dim in get_dynamic_dims(case):
                forward, backward = set(), set()
                for length in LENGTHS:
                    with contextlib.suppress(*expected_errors):
                        out = case.call(*make_resized_inputs(case, dim, length))
                        forward.update(launched)
                        launched.clear()
                        if out.requires_grad:
                            out.backward(out)
                        backward.update(launched)
                        launched.clear()
                backward_only = collections.Counter(kernel for kernel, _ in backward - forward)
                counts[f"{case.name} dim {dim}"] = len(forward), *backward_only.values()
        key_counts = {
            case.name: count_key_and_p_variants(case, launched)
            for case in CASES
            if case.gpu_kernels
        }
    print(json.dumps({"sizes": counts, "key and p": key_counts}))


if __name__ == "__main__":
    main()
