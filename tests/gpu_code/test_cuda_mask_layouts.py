"""The CUDA kernels' specialized paths give the CPU backend's masks, at each path's boundaries."""

from unittest import mock

import pytest
import torch

import regkernels as rk
from regkernels.backends import cpu_kernels, selection
from regkernels.ops.dropblock import BlockGeometry, SampleBlockMaskArgs, sample_block_mask

from ..support.backends import CUDA
from ..support.tensors import FLOAT_DTYPES, make_random_tensor, parametrize, to_layout

pytestmark = pytest.mark.parametrize("backend", CUDA, indirect=True)


def run_on_cpu(function, *args, **kwargs):
    with mock.patch.multiple(selection, _forced=None, _cpu=cpu_kernels):
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    "shape, block, channels_last, p",
    [
        ((9, 37, 13, 15), (5, 3), False, 0.3),  # tiles start inside a Philox group
        ((3, 96, 9, 11), (4, 3), True, 0.3),  # tiles span samples, and the last is partial
        ((1, 32, 3, 3), (2, 2), True, 0.5),  # a padding word
        ((2, 64, 5, 6, 7), (2, 3, 4), True, 0.3),
        ((3, 5, 1000), (100,), False, 0.9),  # a block's row spans several words
        ((2, 32, 20, 20), (1, 2), True, 0.9),  # the seed queue overflows
        ((1, 3, 128, 128), (2, 1), False, 0.9),
        ((1, 130, 512, 512), (480, 500), False, 0.5),  # some thread blocks build two tiles
        ((1, 2, 91, 93), (7, 7), False, 0.3),  # no tile fits in shared memory
    ],
    ids=str,
)
def test_block_mask_words_and_count(backend, shape, block, channels_last, p):
    order = (0, *range(2, len(shape)), 1) if channels_last else ()
    args = SampleBlockMaskArgs(backend.key(), p, BlockGeometry(shape, block, order, False))
    actual = sample_block_mask(args)
    expected = run_on_cpu(sample_block_mask, args._replace(key=args.key.cpu()))
    assert torch.equal(actual.words.cpu(), expected.words)
    assert actual.dropped_counts.sum().item() == expected.dropped_counts.sum().item() > 0


@parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(
    "shape, layout, shared_dims",
    [
        ((8, 41, 3, 5), "contiguous", ()),
        ((8, 41, 3, 5), "contiguous", (2, 3)),  # packs span two rows, and two Philox groups
        ((8, 41, 2, 4), "contiguous", (2, 3)),
        ((8, 41, 1, 7), "contiguous", (2, 3)),  # rows are shorter than a pack
        ((8, 41, 3, 5), "contiguous", (0, 2, 3)),  # rows repeat mask positions
        ((8, 41, 3, 5), "reversed", (0,)),  # rows permute mask positions
        ((8, 41, 3, 5), "channels_last", (1, 2, 3)),
        ((9, 40, 3, 5), "channels_last", (2, 3)),  # mask rows are whole Philox groups
        ((9, 40, 3, 5), "channels_last", (0, 3)),
        ((9, 40, 3, 5), "channels_last", (3,)),
    ],
    ids=str,
)
def test_dense_dropout(backend, dtype, shape, layout, shared_dims):
    x, key = to_layout(make_random_tensor(shape, dtype), layout), backend.key()
    actual = rk.dropout(x.to(backend.device), 0.3, shared_dims=shared_dims, key=key)
    expected = run_on_cpu(rk.dropout, x, 0.3, shared_dims=shared_dims, key=key.cpu())
    assert torch.equal(actual.cpu(), expected)
