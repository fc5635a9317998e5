"""Alpha dropout, Gaussian noise, and dropout with a tensor of rates."""

import math

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import regkernels as rk
from bench.timing import measure_saved_bytes
from regkernels._utils.layout import get_memory_order, unflatten
from regkernels.reference import stream

from ..support.tensors import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_matches_float64,
    assert_rate,
    assert_rounded_once,
    make_random_tensor,
    parametrize,
    to_layout,
)

pytestmark = pytest.mark.gpu_kernels("triton")

SIZES = [(), (0, 3), (5,), (4099,)]


def assert_alpha_dropout_matches_reference(backend, x, p=0.2, shared_dims=()):
    key, order = backend.key(), get_memory_order(x)

    def exact(x):
        return rk.reference.alpha_dropout(x, True, p, key.cpu(), shared_dims, order)

    assert_matches_float64(
        backend,
        lambda x: rk.alpha_dropout(x, p, shared_dims=shared_dims, key=key),
        exact,
        [x],
        lambda x: 2 * x + 4,
    )


def assert_gaussian_matches_reference(backend, x):
    key = backend.key()
    normals = unflatten(
        stream.generate_normals(key.cpu(), x.numel(), stream.GAUSSIAN), x.shape, get_memory_order(x)
    ).double()
    x_float64 = x.cpu().double()
    for actual, exact, noise in [
        (rk.gaussian_noise(x, 0.5, key=key), x_float64 + 0.5 * normals, 1),
        (rk.gaussian_dropout(x, 0.2, key=key), x_float64 * (1 + 0.5 * normals), x_float64.abs()),
    ]:
        # The normals are float32 for every dtype, and their magnitude is at most 7.
        scale = (
            1
            if x.dtype != torch.float64
            else torch.finfo(torch.float32).eps / torch.finfo(x.dtype).eps
        )
        assert_rounded_once(backend, actual, exact, x_float64.abs() + 3.5 * noise * scale)


def assert_rate_dropout_matches_reference(backend, x, rates):
    key, order = backend.key(), get_memory_order(x)
    assert_matches_float64(
        backend,
        lambda x: rk.dropout(x, rates.to(x.device), key=key),
        lambda x: rk.reference.rate_dropout(x, rates, key.cpu(), order),
        [x],
    )


@parametrize("dtype", FLOAT_DTYPES)
@parametrize("layout", LAYOUTS)
def test_layouts(backend, dtype, layout):
    x = to_layout(make_random_tensor((3, 5, 7, 8), dtype, backend.device), layout)
    assert_alpha_dropout_matches_reference(backend, x)
    assert_gaussian_matches_reference(backend, x)
    assert_rate_dropout_matches_reference(backend, x, torch.linspace(0, 1, 5).view(5, 1, 1))


@parametrize("shape", SIZES)
def test_sizes(backend, shape):
    x = make_random_tensor(shape, device=backend.device)
    assert_alpha_dropout_matches_reference(backend, x)
    assert_gaussian_matches_reference(backend, x)
    if shape:
        assert_rate_dropout_matches_reference(backend, x, torch.rand(shape))


def test_alpha_dropout_with_shared_dims_and_p_of_one(backend):
    x = make_random_tensor((6, 9, 5), device=backend.device)
    assert_alpha_dropout_matches_reference(backend, x, shared_dims=(2,))
    assert not rk.alpha_dropout(x, 1.0).any()


@parametrize("p", [0.05, 0.5])
def test_alpha_dropout_values_match_pytorch(p):
    x = torch.full((999,), 0.7)
    torch.testing.assert_close(
        rk.alpha_dropout(x, p).unique(), F.alpha_dropout(x, p, True).unique()
    )
    assert type(rk.convert(torch.nn.AlphaDropout(p))) is rk.nn.AlphaDropout


def test_normals_are_standard_and_independent(device):
    z = rk.gaussian_noise(torch.zeros(2**23, device=device), 1.0).cpu()
    for point in -4.5, -3.0, -1.0, -0.01, 0.0, 0.5, 2.0, 4.0:
        assert_rate((z < point).double().mean().item(), stats.norm.cdf(point), len(z))
    # Two normals share a Box-Muller radius, and four share a Philox call.
    for lag in 1, 2, 4, 128:
        first, second = z.view(-1, 2, lag).unbind(dim=1)
        assert_rate(
            ((first > 1) & (second > 1)).double().mean().item(), stats.norm.sf(1) ** 2, len(z) // 2
        )


def test_uniform_rate_tensor_equals_scalar_rate(backend):
    x = make_random_tensor((7, 300), device=backend.device)
    for p in 0.0, 2.0**-20, 0.25, 1.0:
        rates = torch.full((300,), p, device=backend.device)
        torch.testing.assert_close(
            rk.dropout(x, rates, key=backend.key()), rk.dropout(x, p, key=backend.key())
        )


@parametrize("shared_dims", [(), (2,)])
def test_per_feature_rates(device, shared_dims):
    rates = torch.tensor([-1.0, math.nan, 0.01, 0.3, 0.9, 5.0], device=device)[:, None]
    y = rk.dropout(torch.ones(2**16, 6, 2, device=device), rates, shared_dims=shared_dims).cpu()
    assert_rate(
        (y[..., 0] == 0).double().mean(dim=0), torch.tensor([0, 0, 0.01, 0.3, 0.9, 1]), 2**16
    )
    torch.testing.assert_close(y.amax(dim=(0, 2)), torch.tensor([1, 1, 1 / 0.99, 1 / 0.7, 10, 0]))
    assert torch.equal(y[..., 0], y[..., 1]) == bool(shared_dims)


@pytest.mark.parametrize("op", [rk.alpha_dropout, rk.gaussian_dropout, rk.gaussian_noise])
def test_saves_no_tensor(device, op):
    x = torch.ones(999, device=device, requires_grad=True)
    assert measure_saved_bytes(lambda: op(x, 0.1)) == 0
