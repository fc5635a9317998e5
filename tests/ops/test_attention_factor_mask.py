"""The factor mask's statistics against those of independent bits.

Masks are standardized to mean 0 and variance 1. Each bound is five standard deviations of the
statistic for independent bits.
"""

import math

import pytest
import torch

import regkernels as rk
from regkernels.reference.attention import expand_attention_factors, sample_attention_factors

from ..support.tensors import assert_rate, parametrize

RATES = 0.001, 0.1, 0.5, 0.9
SIGMAS = 5


def sample_mask(shape, p, key=None):
    key = rk.new_key(1) if key is None else key
    return expand_attention_factors(sample_attention_factors(key, shape), shape, p)


def standardize(mask, p):
    return (mask.float() - (1 - p)) / math.sqrt(p * (1 - p))


def get_fourth_moment(p):
    return (1 - 3 * p * (1 - p)) / (p * (1 - p))


def assert_mean_is_zero(products):
    """For products of distinct standardized elements, which are uncorrelated with variance 1."""
    assert abs(products.double().mean()) <= SIGMAS / math.sqrt(products.numel())


def test_stream_is_frozen():
    factors = sample_attention_factors(rk.new_key(0), (1, 1, 2, 2))
    assert factors.shape == (1, 1, 32)
    assert factors[0, 0, [0, 1, 16, 17]].tolist() == [728262215, 166182637, 1322725361, -95558775]


@pytest.mark.parametrize(
    "shape, p",
    [*(((4, 512, 512), p) for p in RATES), ((8192, 256), 0.001), ((256, 8192), 0.9)]
    + [pytest.param((8192, 8192), p, marks=pytest.mark.slow) for p in RATES],
    ids=str,
)
def test_rate_and_variance_of_rows_and_columns(shape, p):
    mask = sample_mask(shape, p)
    assert_rate(1 - mask.sum().item() / mask.numel(), p, mask.numel())
    for dim in -1, -2:
        length = shape[dim]
        squares = standardize(mask, p).sum(dim).double().square() / length
        variance_of_square = 2 + (get_fourth_moment(p) - 3) / length
        assert abs(squares.mean() - 1) <= SIGMAS * math.sqrt(variance_of_square / squares.numel())


@pytest.mark.parametrize(
    "shape", [(512, 512), pytest.param((8192, 8192), marks=pytest.mark.slow)], ids=str
)
@parametrize("p", RATES)
def test_rectangles(shape, p):
    """The four products of a rectangle satisfy ad = bc, which its mask must not show."""
    z = standardize(sample_mask(shape, p), p)
    row_count, column_count = shape
    off_diagonal = 1 - torch.eye(row_count)
    pair_sums = (z @ z.T).double().square() - (z.square() @ z.square().T).double()
    # The sum counts each rectangle four times.
    rectangle_count = math.comb(row_count, 2) * math.comb(column_count, 2)
    assert abs((pair_sums * off_diagonal).sum() / 4) <= SIGMAS * math.sqrt(rectangle_count)


@pytest.mark.parametrize("length", [256, pytest.param(8192, marks=pytest.mark.slow)])
@parametrize("p", RATES)
def test_spectral_norm(length, p):
    def compute_norms(masks):
        z = standardize(masks, p)
        vectors = torch.randn(len(z), length, 1)
        for _ in range(60):  # power iteration
            vectors = torch.nn.functional.normalize(z.mT @ (z @ vectors), dim=1)
        return (z @ vectors).norm(dim=(1, 2))

    count = 16 if length <= 256 else 4
    actual = torch.cat(
        [compute_norms(sample_mask((1, length, length), p, rk.new_key(i))) for i in range(count)]
    )
    expected = torch.cat([compute_norms(torch.rand(1, length, length) >= p) for _ in range(count)])
    # Welch's t-test, whose two-sided p-value at this bound is 0.015 or less.
    standard_error = ((actual.var() + expected.var()) / count).sqrt()
    assert abs(actual.mean() - expected.mean()) <= SIGMAS * standard_error


@parametrize("p", RATES)
def test_heads_samples_and_calls_are_independent(p):
    first, second = (
        standardize(sample_mask((2, 2, 700, 700), p, rk.new_key()), p) for _ in range(2)
    )
    assert_mean_is_zero(first[0] * first[1])
    assert_mean_is_zero(first[:, 0] * first[:, 1])
    assert_mean_is_zero(first * second)
    assert_mean_is_zero((first * first.mT)[..., torch.ones(700, 700, dtype=torch.bool).triu(1)])
