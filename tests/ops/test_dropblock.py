import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import regkernels as rk
from bench.timing import measure_saved_bytes
from regkernels.reference import stream
from regkernels.reference.dropblock import compute_seed_rate

from ..support.backends import CPU
from ..support.tensors import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_matches_float64,
    assert_rate,
    make_random_tensor,
    parametrize,
    to_layout,
)


def assert_matches_reference(backend, x, p, block, **options):
    key = backend.key()
    return assert_matches_float64(
        backend,
        lambda x: rk.dropblock(x, p, block, key=key, **options),
        lambda x: rk.reference.dropblock(x, p, block, key.cpu(), **options),
        [x],
    )


def count_coverage(extents, block):
    """Returns how many seed positions cover each pixel, by enumerating every block."""
    coverage = torch.zeros(extents, dtype=torch.float64)
    for corner in itertools.product(
        *(range(e - b + 1) for e, b in zip(extents, block, strict=True))
    ):
        coverage[tuple(slice(c, c + b) for c, b in zip(corner, block, strict=True))] += 1
    return coverage


@parametrize("dtype", FLOAT_DTYPES)
@parametrize("layout", LAYOUTS)
@parametrize("share_channels", [False, True])
def test_layouts(backend, dtype, layout, share_channels):
    x = to_layout(make_random_tensor((4, 5, 6, 7), dtype, backend.device), layout)
    y = assert_matches_reference(backend, x, 0.3, (3, 2), share_channels=share_channels)
    assert y.stride() == torch.empty_like(x).stride()


@parametrize("layout", ["contiguous", "channels_last"])
@parametrize("exact_rate", [False, True])
@pytest.mark.parametrize(
    "shape, block",
    [
        ((2, 16, 14, 14), (4, 4)),
        ((4, 8, 4, 4), (7, 7)),
        ((4, 8, 4, 5), (3, 3)),
        ((2, 3, 9, 9), (1, 1)),
        ((2, 3, 1000), (100,)),
        ((2, 3, 5, 6, 7), (2, 3, 4)),
        ((1, 2, 150, 130), (9, 17)),
        ((1, 1, 1), (1,)),
        ((0, 3, 4, 4), (2, 2)),
        ((2, 3, 0, 4), (2, 2)),
    ],
    ids=str,
)
def test_shapes(backend, layout, exact_rate, shape, block):
    x = to_layout(make_random_tensor(shape, device=backend.device), layout)
    assert_matches_reference(backend, x, 0.3, block, exact_rate=exact_rate)


@pytest.mark.parametrize("backend", CPU, indirect=True)
@parametrize("layout", ["contiguous", "channels_last"])
@parametrize("threads", [1, 3])
@parametrize("shape", [(70, 27, 13, 15), (130, 3, 2001), (1, 3, 331, 333)])
def test_mask_of_many_chunks_matches_the_reference(backend, set_threads, layout, threads, shape):
    set_threads(threads)
    x, block = to_layout(torch.ones(shape), layout), (5,) * (len(shape) - 2)
    expected = rk.reference.dropblock(x, 0.3, block, backend.key())
    assert torch.equal(rk.dropblock(x, 0.3, block, key=backend.key()), expected)


@given(
    axes=st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=3),
    p=st.floats(0, 1),
    seed=st.integers(0, 99),
)
def test_mask_is_the_union_of_whole_blocks(backend, axes, p, seed):
    extents, given_block = zip(*axes, strict=True)
    block = [min(axis) for axis in axes]
    seed_counts = [e - b + 1 for e, b in zip(extents, block, strict=True)]
    gamma = p * (math.prod(extents) / (math.prod(block) * math.prod(seed_counts)))
    key = backend.key(seed)
    seeds = ~stream.generate_keep_mask(
        key.cpu(), gamma, 6 * math.prod(seed_counts), stream.BLOCK_SEEDS
    )
    expected = torch.ones(2, 3, *extents, dtype=torch.bool)
    for n, c, *corner in seeds.view(2, 3, *seed_counts).nonzero().tolist():
        expected[(n, c, *(slice(i, i + b) for i, b in zip(corner, block, strict=True)))] = False
    assert torch.equal(rk.dropblock_mask(expected.shape, p, given_block, key=key).cpu(), expected)


@parametrize("share_channels", [False, True])
def test_dropblock_mask_equals_the_applied_mask(backend, share_channels):
    x = to_layout(torch.ones(3, 5, 8, 9, device=backend.device), "channels_last")
    options = {"share_channels": share_channels, "key": backend.key()}
    mask = rk.dropblock_mask(x.shape, 0.3, 3, **options)
    assert torch.equal(mask, rk.dropblock(x, 0.3, 3, **options) != 0)


def test_dropping_everything_gives_zeros(backend):
    x = torch.ones(2, 3, 5, 5, device=backend.device)
    assert torch.equal(rk.dropblock(x, 1.0, 5), torch.zeros_like(x))
    assert torch.equal(rk.dropblock(x, 1.0, 2, exact_rate=True), torch.zeros_like(x))


def test_float16_preserves_the_mean(device):
    y = rk.dropblock(torch.ones(8, 64, 28, 28, dtype=torch.float16, device=device), 0.1, 7)
    assert abs(y.double().mean().item() - 1) <= 2.0**-11


@pytest.mark.parametrize("size, block", [(14, 7), (7, 7), (14, 4), (6, 1)])
def test_per_pixel_rate_matches_the_closed_form(device, size, block):
    map_count, p = 2**16, 0.1
    gamma = p * size**2 / (block**2 * (size - block + 1) ** 2)
    dropped = ~rk.dropblock_mask((map_count, 1, size, size), p, block, device=device)
    expected = 1 - (1 - gamma) ** count_coverage((size, size), (block, block))
    assert_rate(dropped.double().mean(dim=(0, 1)).cpu(), expected, map_count)


@pytest.mark.parametrize("size, block, p", [(14, 7, 0.1), (14, 3, 0.3), (7, 7, 0.1)])
def test_per_pixel_rate_matches_torchvision(size, block, p):
    ops = pytest.importorskip("torchvision.ops")
    x = torch.ones(256, 128, size, size)
    actual, expected = (
        (y == 0).double().mean(dim=(0, 1))
        for y in (rk.dropblock(x, p, block), ops.drop_block2d(x, p, block))
    )
    # The difference of two estimates has the variance of one from half as many trials.
    pooled = (actual + expected) / 2
    assert_rate(pooled + (actual - expected), pooled, 256 * 128 / 2)


@parametrize("shape", [(64, 32, 14, 14), (64, 64, 7, 7)])
def test_matches_torchvision_given_the_same_seeds(monkeypatch, shape):
    """Uses the feature map shapes of bench/study.py. Only the random generators then differ."""
    ops, key = pytest.importorskip("torchvision.ops"), rk.new_key(0)

    def fill_seeds_from_key(seeds, gamma):
        return seeds.copy_(
            ~stream.generate_keep_mask(key, gamma, seeds.numel(), stream.BLOCK_SEEDS).view_as(seeds)
        )

    monkeypatch.setattr(torch.Tensor, "bernoulli_", fill_seeds_from_key)
    x = make_random_tensor(shape).requires_grad_()
    outputs = rk.dropblock(x, 0.2, 3, key=key), ops.drop_block2d(x, 0.2, 3)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, x, x)) for y in outputs))


@parametrize("p", [1e-6, 0.1, 0.5, 0.9, 0.999999])
@pytest.mark.parametrize(
    "extents, block",
    [((14, 14), (7, 7)), ((56, 56), (28, 28)), ((9,), (9,)), ((20, 20, 20), (10, 3, 10))],
    ids=str,
)
def test_exact_rate_solves_for_p(p, extents, block):
    gamma = compute_seed_rate(torch.tensor(p, dtype=torch.float64), extents, block, exact_rate=True)
    assert abs((1 - (1 - gamma) ** count_coverage(extents, block)).mean().item() - p) < 2.0**-33


def test_exact_rate_drops_p(device):
    dropped = ~rk.dropblock_mask((2**16, 1, 14, 14), 0.5, 7, exact_rate=True, device=device)
    # The variance of a feature map's mean is at most that of one pixel.
    assert_rate(dropped.double().mean().item(), 0.5, 2**16)


def test_channels_are_independent(device):
    dropped = ~rk.dropblock_mask((2**17, 2, 5, 5), 0.3, 5, device=device)
    assert_rate(dropped.all(dim=(1, 2, 3)).double().mean().item(), 0.09, 2**17)


def test_saves_one_bit_per_element(device):
    x = torch.ones(4, 64, 14, 14, device=device, requires_grad=True)
    assert measure_saved_bytes(lambda: rk.dropblock(x, 0.1, 7)) == x.numel() // 8 + 128 * 8


@pytest.mark.parametrize("backend", CPU, indirect=True)
@parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "shape, block",
    [((40, 9, 21, 23), (7, 5)), ((2, 3, 9, 30, 70), (2, 3, 64)), ((1, 1, 601, 603), (9, 17))],
    ids=str,
)
def test_mask_of_rare_seeds_matches_the_reference(backend, set_threads, threads, shape, block):
    """At this rate each seed sets its whole block, and nothing is dilated."""
    set_threads(threads)
    expected = rk.reference.dropblock(torch.ones(shape), 0.1, block, backend.key())
    assert (expected == 0).any()
    assert torch.equal(rk.dropblock(torch.ones(shape), 0.1, block, key=backend.key()), expected)
