"""Checks the SASS of the dropout_linear kernels, whose tiles depend on the rank and the dtypes."""

import itertools
import re

import pytest
import torch

import regkernels as rk

from ..support import sass
from ..support.triton_compiler import compile_in_subprocess
from .test_machine_code import INSTRUCTIONS_PER_4_BYTES, assert_no_local_memory

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def run_forward_backward(rank, width, input_dtype, weight_dtype):
    x = torch.zeros(1024, width, dtype=input_dtype, requires_grad=True)
    weight = torch.zeros(rank, width, dtype=weight_dtype, requires_grad=True)
    rk.dropout_linear(x, weight).sum().backward()


def generate_lora_call():
    yield "lora", lambda: run_forward_backward(16, 1024, BF16, FP32)


def generate_all_tiling_calls():
    pairs = [(dtype, dtype) for dtype in (BF16, FP32, FP64)]
    pairs += [(BF16, FP32), (FP16, FP32), (FP32, BF16)]
    for rank, width, dtypes in itertools.product((16, 32, 64), (1024, 1001), pairs):
        yield (
            f"{rank} {width} {dtypes}",
            lambda args=(rank, width, *dtypes): run_forward_backward(*args),
        )


def count_in_main_loop(kernel, pattern):
    (back_edge,) = [
        branch
        for branch in kernel.body
        if branch.opcode == "BRA" and branch.target < branch.address
    ]
    loop = [
        instruction
        for instruction in kernel.body
        if back_edge.target <= instruction.address <= back_edge.address
    ]
    return sum(bool(re.match(pattern, instruction.opcode)) for instruction in loop)


def test_each_pass_loads_x_and_runs_philox_once(tmp_path):
    pytest.importorskip("triton")
    launches = compile_in_subprocess(90, tmp_path, generate_lora_call)["lora"]
    forward, _, backward, _ = (sass.read_kernels(launch["cubin"])[0] for launch in launches)
    # Per iteration, a thread loads 4 packs of x and 8 floats of the weight or of grad_output.
    packs, elements = 4, 32
    for kernel, stores in (forward, 0), (backward, packs):
        assert_no_local_memory(kernel)
        assert (
            count_in_main_loop(kernel, "LDG")
            == count_in_main_loop(kernel, r"LDG\..*128")
            == packs + 2
        )
        assert (
            count_in_main_loop(kernel, "STG") == count_in_main_loop(kernel, r"STG\..*128") == stores
        )
        assert count_in_main_loop(kernel, "HGMMA") > 0
        # A Philox call has 20 multiplications, and address arithmetic needs a few more.
        assert count_in_main_loop(kernel, r"IMAD\.(HI|WIDE)") <= 24 * packs
        assert count_in_main_loop(kernel, "") / elements <= INSTRUCTIONS_PER_4_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("sm", [80, 90, 100])
def test_no_tiling_spills(sm, tmp_path):
    pytest.importorskip("triton")
    spilling = [
        (label, kernel.name)
        for label, launches in compile_in_subprocess(
            sm, tmp_path, generate_all_tiling_calls
        ).items()
        for launch in launches
        for kernel in sass.read_kernels(launch["cubin"])
        if kernel.resources["STACK"]
    ]
    assert not spilling
