import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import regkernels as rk
from bench.timing import measure_saved_bytes

from ..support.tensors import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_matches_float64,
    assert_rate,
    make_random_tensor,
    parametrize,
    to_layout,
)

pytestmark = pytest.mark.gpu_kernels("triton")


def assert_matches_pytorch(backend, x, window, size, sample=None):
    axes = len(window)
    samples = torch.rand(*(x.shape[:2] if x.dim() == axes + 2 else (1, len(x))), axes)
    samples = samples if sample is None else samples.fill_(sample)
    pool, torch_pool = (getattr(library, f"fractional_max_pool{axes}d") for library in (rk, F))
    out, indices = pool(x.requires_grad_(), window, size, None, True, samples.to(x.device))
    x_float32 = x.detach().cpu().float().requires_grad_()
    expected, expected_indices = torch_pool(x_float32, window, size, None, True, samples)
    assert torch.equal(indices.cpu(), expected_indices)
    # Small integers add exactly in any order and dtype.
    grad = torch.randint(-4, 5, out.shape)
    out.backward(grad.to(out))
    expected.backward(grad.float())
    torch.testing.assert_close(
        (out.cpu().float(), x.grad.cpu().float()),
        (expected, x_float32.grad),
        rtol=0,
        atol=0,
        equal_nan=True,
    )
    return out


@parametrize("dtype", FLOAT_DTYPES)
@parametrize("layout", [name for name in LAYOUTS if name != "expanded"])
def test_fractional_windows_match_pytorch_in_float32(backend, dtype, layout):
    x = to_layout(make_random_tensor((2, 3, 13, 37)).to(backend.device, dtype), layout)
    out = assert_matches_pytorch(backend, x, (2, 3), (9, 25))
    assert out.is_contiguous(memory_format=torch.channels_last) == (layout == "channels_last")


@given(
    axes=st.lists(
        st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 5)), min_size=2, max_size=3
    )
)
def test_arbitrary_fractional_geometry(backend, axes):
    window, size, slack = zip(*axes, strict=True)
    # The interpreter's time grows with the window's volume.
    assume(not backend.interpreted or math.prod(window) <= 6)
    extents = [w + s - 1 + extra for w, s, extra in zip(window, size, slack, strict=True)]
    assert_matches_pytorch(
        backend, make_random_tensor((1, *extents), device=backend.device), window, size
    )


def test_maximum_output_size_and_large_window(backend):
    assert_matches_pytorch(
        backend, make_random_tensor((1, 2, 6, 7), device=backend.device), (2, 3), (5, 5)
    )
    assert_matches_pytorch(
        backend, make_random_tensor((1, 2, 20, 24), device=backend.device), (16, 17), (2, 3)
    )


@parametrize("sample", [0.0, 0.5, 1 - 2**-20, 1 - 2**-24])
@parametrize("count", [299, 298, 150])
def test_window_offsets_at_rounding_boundaries(backend, sample, count):
    x = make_random_tensor((1, 1, 2, 300), device=backend.device)
    assert_matches_pytorch(backend, x, (2, 2), (1, count), sample)


@parametrize("layout", ["contiguous", "channels_last"])
def test_feature_maps_that_span_several_tiles(backend, layout):
    x = to_layout(
        make_random_tensor((1, 35, 37, 11) if layout != "contiguous" else (1, 2, 70, 75)), layout
    )
    size = [extent * 2 // 3 for extent in x.shape[2:]]
    assert_matches_pytorch(backend, x.to(backend.device), (3, 2), size)


def test_ties_nan_and_infinity(backend):
    x = torch.randint(3, (2, 2, 12, 12)).float()
    x[0, 0, ::3, ::2], x[0, 1] = math.nan, -math.inf
    assert_matches_pytorch(backend, x.to(backend.device), (3, 2), (6, 7))


@parametrize("dtype", FLOAT_DTYPES)
@parametrize("layout", LAYOUTS)
def test_keyed_pooling_matches_the_reference(backend, dtype, layout):
    x, key = (
        to_layout(make_random_tensor((2, 3, 9, 21), dtype, backend.device), layout),
        backend.key(),
    )

    def make_reference(*geometry):
        x_5d = x.cpu().unsqueeze(2)
        selections = rk.reference.pool(x_5d, key.cpu(), None, *geometry)[1]
        starts = rk.reference.pooling.compute_window_starts(
            x_5d.shape, geometry[0], key.cpu(), None, *geometry[1:]
        )
        return lambda x: rk.reference.pooling.gather_selected(
            x.unsqueeze(2), selections, starts, geometry[1]
        ).squeeze(2)

    assert_matches_float64(
        backend,
        lambda x: rk.fractional_max_pool2d(x, 2, (6, 15), key=key),
        make_reference((1, 6, 15), (1, 2, 2), ()),
        [x],
    )
    assert_matches_float64(
        backend,
        lambda x: rk.stochastic_pool2d(x, 3, (2, 1), key=key),
        make_reference((1, 4, 19), (1, 3, 3), (1, 2, 1)),
        [x],
    )


def test_stochastic_pooling_samples_in_proportion(device):
    trial_count, window = 2**16, torch.tensor([[1.0, 0.0, 2.0], [-5.0, 4.0, 3.0]], device=device)
    out = rk.stochastic_pool2d(window.repeat(1, 256, 256), (2, 3))
    for value in range(5):
        assert_rate((out == value).double().mean().item(), value / 10, trial_count)
    assert rk.stochastic_pool2d(window[None], (2, 3), training=False).item() == pytest.approx(3.0)


@parametrize("training", [True, False])
def test_window_without_positive_values_gives_zero(backend, training):
    x = -torch.arange(16.0, device=backend.device).view(1, 4, 4).requires_grad_()
    out = rk.stochastic_pool2d(x, 2, training=training)
    assert not out.any() and not torch.autograd.grad(out.sum(), x)[0].any()


def test_stochastic_pooling_propagates_nan_and_infinity(backend):
    x = torch.tensor([[[1.0, math.nan, 1.0, math.inf]]], device=backend.device)
    out = rk.stochastic_pool2d(x, (1, 2)).view(-1)
    assert out[0].isnan() and out[1] == math.inf


def test_saves_one_byte_per_output(device):
    x = torch.ones(4, 8, 16, 16, device=device, requires_grad=True)
    assert measure_saved_bytes(lambda: rk.fractional_max_pool2d(x, 2, 11)) == 4 * 8 * 11 * 11
    assert measure_saved_bytes(lambda: rk.stochastic_pool2d(x, 2)) == 4 * 8 * 8 * 8
