import math

import pytest
import torch

import regkernels as rk
from bench.timing import measure_saved_bytes
from regkernels.ops.sample_batch import BatchConfig, ErasingConfig, sample_batch_parameters

from ..support.tensors import (
    IMAGE_DTYPES,
    LAYOUTS,
    assert_matches_float64,
    assert_rate,
    make_random_tensor,
    parametrize,
    to_layout,
)


def assert_matches_reference(backend, x, sides, holes=2, prob=0.8):
    key = backend.key()
    y = assert_matches_float64(
        backend,
        lambda x: rk.cutout(x, sides, holes, 3.0, prob=prob, key=key),
        lambda x: rk.reference.cutout(x, sides, key.cpu(), holes, 3.0, prob),
        [x],
        steps=0,
    )
    assert torch.equal(rk.cutout(x.clone(), sides, holes, 3.0, True, prob=prob, key=key), y)
    return y


@parametrize("dtype", IMAGE_DTYPES)
@parametrize("layout", LAYOUTS)
@parametrize("shape", [(3, 3, 7, 5), (3, 2, 6, 16)])
def test_layouts(backend, dtype, layout, shape):
    x = to_layout(make_random_tensor(shape, dtype, backend.device), layout)
    assert assert_matches_reference(backend, x, (3, 4)).stride() == torch.empty_like(x).stride()


@parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "shape, sides",
    [
        ((3, 2, 100), (30,)),
        ((3, 2, 4, 5, 6), (2, 3, 4)),
        ((2, 3, 120, 130), (70, 60)),
        ((5, 8, 2, 1), (1, 1)),
        ((3, 1, 4, 4), (9, 9)),
        ((1, 1, 1), (1,)),
        ((0, 3, 4, 4), (2, 2)),
        ((2, 3, 0, 4), (2, 2)),
    ],
    ids=str,
)
def test_shapes(backend, layout, shape, sides):
    assert_matches_reference(
        backend, to_layout(make_random_tensor(shape, device=backend.device), layout), sides
    )


@pytest.mark.parametrize("holes, prob", [(0, 1.0), (1, 0.0), (5, 1.0)])
def test_holes_and_prob(backend, holes, prob):
    assert_matches_reference(
        backend, make_random_tensor((4, 2, 9, 9), device=backend.device), (2, 2), holes, prob
    )


@parametrize("extents", [(32, 17), (2**31 + 5,), (2**40, 3, 1)])
@pytest.mark.gpu_kernels("triton")
def test_boxes_match_the_reference(backend, extents):
    arguments = 300, 2, extents, (5,) * len(extents), 0.7
    stages = BatchConfig(
        holes=2, erasing=ErasingConfig(0.7, 0.0, 0.0, 0.0, 0.0), sides=(5,) * len(extents)
    )
    boxes = sample_batch_parameters(backend.key(), (300, 1, *extents), stages).holes.cpu()
    assert torch.equal(boxes, rk.reference.cutout_boxes(backend.key().cpu(), *arguments))


@parametrize("size", [3, 4])
def test_per_pixel_rate_matches_the_closed_form(device, size):
    batch_size, extents, prob = 2**16, (6, 9), 0.6
    y = rk.cutout(torch.ones(batch_size, 2, *extents, device=device), size, prob=prob)
    assert torch.equal(y[:, 0], y[:, 1])
    axis_rates = [
        torch.tensor([sum(0 <= i - (c - size // 2) < size for c in range(n)) / n for i in range(n)])
        for n in extents
    ]
    assert_rate(
        (y[:, 0] == 0).double().mean(dim=0).cpu(), prob * torch.outer(*axis_rates), batch_size
    )


def test_fill_overwrites_nan(backend):
    x = torch.full((2, 1, 4, 4), math.nan, device=backend.device)
    assert torch.equal(rk.cutout(x, 8), torch.zeros_like(x))


def test_saves_no_tensor(device):
    x = torch.ones(8, 3, 64, 64, device=device, requires_grad=True)
    assert measure_saved_bytes(lambda: rk.cutout(x, 16)) == 0
