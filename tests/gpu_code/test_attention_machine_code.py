"""The attention kernels through Triton's real compiler, and their sm_90 machine code."""

import re

import pytest

from regkernels.backends.attention_config import Tiles, select_tiles

from ..support import sass
from ..support.backends import ROOT
from ..support.triton_compiler import compile_in_subprocess

pytest.importorskip("triton")

from . import attention_variants

# Inner-loop instructions for each score in the prototype that these kernels replaced.
MAX_INSTRUCTIONS = Tiles(12.7, 11.5, 14.9)
MAX_SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10, 120: 99 << 10}


def get_product_loops(kernel):
    branches = (line for line in kernel.code if line.opcode == "BRA" and line.target < line.address)
    loops = (
        [line for line in kernel.code if end.target <= line.address <= end.address]
        for end in branches
    )
    return [loop for loop in loops if any(line.opcode.startswith("HGMMA") for line in loop)]


def assert_products_are_asynchronous(launch):
    """When ptxas serializes wgmma, it waits after every one of them."""
    (kernel,) = sass.read_kernels(launch["cubin"])
    assert 0 < kernel.count(r"WARPGROUP\.DEPBAR") < kernel.count("HGMMA"), kernel.name


@pytest.mark.oldest_torch
def test_kernels_compile_and_inner_loops_are_short(tmp_path):
    launches = compile_in_subprocess(90, tmp_path, attention_variants.generate_sample_calls)
    sources = "".join(path.read_text() for path in (ROOT / "triton_kernels").glob("attention*.py"))
    compiled = {launch["name"] for group in launches.values() for launch in group}
    assert compiled == set(re.findall(r"^def (\w+_kernel)\(", sources, re.M))

    tiles = select_tiles(90, "none", 64, True)
    for launch, tile, limit in zip(launches["none 64"][1:], tiles, MAX_INSTRUCTIONS, strict=True):
        (kernel,) = sass.read_kernels(launch["cubin"])
        (loop,) = get_product_loops(kernel)
        assert len(loop) / (tile.block_m * tile.block_n / 32 / tile.num_warps) <= limit
        assert kernel.resources["STACK"] == 0
        assert_products_are_asynchronous(launch)


@pytest.mark.slow
@pytest.mark.oldest_torch
@pytest.mark.parametrize("architecture", MAX_SHARED_BYTES)
def test_default_tiles_fit_shared_memory(architecture, tmp_path):
    calls = attention_variants.generate_largest_calls
    for label, launches in compile_in_subprocess(architecture, tmp_path, calls).items():
        shared_bytes = max(launch["shared_bytes"] for launch in launches)
        assert shared_bytes <= MAX_SHARED_BYTES[architecture], label


@pytest.mark.slow
@pytest.mark.oldest_torch
def test_tuned_tiles_fit_and_use_asynchronous_products(tmp_path):
    calls = attention_variants.generate_tuned_calls
    for label, launches in compile_in_subprocess(90, tmp_path, calls).items():
        for launch in launches[1:]:
            assert launch["shared_bytes"] <= MAX_SHARED_BYTES[90], label
            assert_products_are_asynchronous(launch)
