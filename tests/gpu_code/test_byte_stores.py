"""Checks the SASS of the Triton kernels that store bytes.

ptxas 12.8, which Triton 3.6 ships, compiles a byte store of a float register's bits to a saturating
conversion of the float's value (F2IP.U8). The PTX is correct, so only the SASS shows the fault.
"""

import functools
import itertools

import pytest
import torch

import regkernels as rk
from regkernels.ops import packed_mask

from ..support import sass
from ..support.tensors import to_layout
from ..support.triton_compiler import compile_in_subprocess

pytestmark = pytest.mark.oldest_torch

# One shape for each way of indexing: rows of whole packs, rows that end inside a pack, and rows
# shorter than a pack.
SHAPES = (4, 3, 16, 16), (4, 3, 5, 11), (4, 3, 5, 7)


def generate_byte_store_calls():
    inputs = [
        to_layout(torch.zeros(shape, dtype=torch.uint8), layout)
        for shape, layout in itertools.product(SHAPES, ("contiguous", "every_other"))
    ]
    # Mixup stores computed values. Cutout and CutMix store loaded bytes and constants, so the most
    # and the least vectorized variants represent them.
    cutout, extremes = functools.partial(rk.cutout, size=3), [inputs[0], inputs[-1]]
    for op, op_inputs in (rk.mixup, inputs), (cutout, extremes), (rk.cutmix, extremes):
        for x, inplace in itertools.product(op_inputs, (False, True)):
            label = f"shape {tuple(x.shape)}, strides {x.stride()}, {inplace=}"
            yield label, functools.partial(op, x, inplace=inplace)
    images = torch.zeros(SHAPES[0], dtype=torch.uint8)
    for inplace in False, True:
        yield "erase", functools.partial(rk.random_erase, images, fill=(1, 2, 3), inplace=inplace)
    pipeline = rk.augment.Compose([rk.augment.RandomAffine(10)])
    yield "pipeline", lambda: pipeline(images, mask=images[:, 0])
    yield "pooling", lambda: rk.stochastic_pool2d(images.float(), 2)
    yield "pooling", lambda: rk.fractional_max_pool2d(images.float(), 2, 5)
    key, words = rk.new_key(0), torch.zeros(1024, dtype=torch.int32)
    for shape in (64, 512), (3, 5):
        yield (
            "bit planes",
            lambda s=shape: packed_mask.make_packed_dropout_mask(key, s, (), key, 0.1, 0, True),
        )
        yield "bit planes", lambda s=shape: packed_mask.make_packed_block_mask(words, s, ())


def test_no_byte_store_saturates(tmp_path):
    pytest.importorskip("triton")
    launches_by_label = compile_in_subprocess(90, tmp_path, generate_byte_store_calls)
    saturating = []
    for label, launches in launches_by_label.items():
        cubins = {launch["cubin"] for launch in launches if launch["has_byte_tensor"]}
        assert cubins, f"{label} launches no kernel on a byte tensor"
        for (kernel,) in map(sass.read_kernels, cubins):
            if any(instruction.opcode.startswith("F2IP") for instruction in kernel.code):
                saturating.append(f"{label}: {kernel.name}")
    assert not saturating
