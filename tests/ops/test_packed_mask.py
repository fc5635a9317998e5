"""The bit planes in which compiled graphs store masks."""

import pytest
import torch

import regkernels as rk
from regkernels.ops import packed_mask
from regkernels.reference import bits, stream

from ..support.tensors import make_random_tensor, parametrize

# These include planes that start inside a Philox group, are empty, or span several tiles.
SHAPES = [(8, 64), (1, 1), (3, 5), (13, 37), (16, 2500), (9, 4099), (0, 4), (4, 0)]


def to_bool_tensor(mask):
    return mask.select(*torch.tensor([True, False], device=mask.packed.device)).cpu()


@parametrize("shape", SHAPES)
@pytest.mark.parametrize("p, dtype", [(0.3, torch.float32), (1.0, torch.float64)])
def test_generated_planes_equal_the_dropout_mask(backend, shape, p, dtype):
    like, key = torch.empty(0, dtype=dtype), backend.key()
    rate = p if shape[0] % 2 else torch.tensor(p, dtype=torch.float64, device=backend.device)
    mask, scale = packed_mask.make_packed_dropout_mask(
        like, shape, (), key, rate, stream.CONNECTIONS, True
    )
    expected = rk.reference.dropout_mask(shape, p, key.cpu(), offset=stream.CONNECTIONS)
    assert torch.equal(to_bool_tensor(mask), expected)
    assert scale.dtype == dtype
    assert scale.cpu() == (1 / torch.tensor(1 - p, dtype=dtype) if p < 1 else 0)


@parametrize("shape", SHAPES)
def test_split_planes_equal_the_mask_with_zero_padding(backend, shape):
    mask, layout = make_random_tensor(shape) > 0, packed_mask.compute_plane_layout(shape, ())
    words = bits.pack(mask.view(-1)).to(backend.device)
    assert torch.equal(to_bool_tensor(packed_mask.make_packed_block_mask(words, shape, ())), mask)
    split = packed_mask.pack_block_mask(packed_mask.PackBlockMaskArgs(words, layout))
    assert torch.equal(split.cpu(), layout.pack(mask.view(-1)))
