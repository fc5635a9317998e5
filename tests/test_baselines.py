"""Each benchmark baseline samples from the same distribution as the op that it is timed with."""

import random

import numpy as np
import pytest
import torch
from scipy import stats

from bench.workloads import WORKLOADS

SAMPLE_COUNT = 40
STATISTIC_NAMES = "mean", "mean square", "zero fraction", "covariance with the input"
# No baseline has the generator's packed format. timm also places seeds where no block fits, so it
# drops twice as much at the same p, with the same memory traffic.
NOT_COMPARABLE = {("generator", "torch"), ("dropblock", "timm"), ("dropblock_shared", "timm")}
PAIRS = [
    (w, baseline)
    for w in WORKLOADS
    for baseline in w.baselines
    if (w.name, baseline) not in NOT_COMPARABLE
]


def create_inputs(workload):
    generator = torch.Generator().manual_seed(0)

    def create_tensor(shape):
        values = torch.randn(shape, generator=generator)
        is_uint8 = workload.dtypes[0] == torch.uint8
        return (values * 40 + 128).clamp(0, 255).byte() if is_uint8 else values + 1

    if len(workload.shape) == 1:  # A model's weights.
        return [create_tensor((50, 40)), create_tensor((9,))]
    shape = workload.small_shape or tuple(min(size, 32) for size in workload.shape)
    if workload.small_shape == (
        2,
        3,
        12,
        14,
    ):  # The libraries round small boxes to pixels differently.
        shape = (2, 3, 64, 64)
    return workload.create_inputs((4 * shape[0], *shape[1:]), create_tensor)


def compute_statistics(function, inputs):
    inputs = [x.clone() for x in inputs]
    out = function(*inputs)
    out = inputs[0].grad if out is None else out[0] if isinstance(out, tuple) else out
    y, x = out.double(), inputs[0].double()
    covariance = ((y - y.mean()) * (x - x.mean())).mean() if x.shape == y.shape else y.max() * 0
    values = y.mean(), y.square().mean(), (y == 0).double().mean(), covariance
    return (out.shape, out.dtype), [value.item() for value in values]


@pytest.mark.parametrize(
    "workload, baseline", PAIRS, ids=[f"{w.name}-{baseline}" for w, baseline in PAIRS]
)
def test_baseline_matches_output_distribution(workload, baseline):
    random.seed(0)
    np.random.seed(0)
    inputs = create_inputs(workload)
    try:
        (metadata, actual), (expected_metadata, expected) = (
            zip(*(compute_statistics(function, inputs) for _ in range(SAMPLE_COUNT)), strict=True)
            for function in (workload.function, workload.baselines[baseline])
        )
    except ModuleNotFoundError as error:
        pytest.skip(str(error))
    assert metadata == expected_metadata
    actual, expected = np.array(actual), np.array(expected)
    # Student's t bound for a false positive rate of 1e-6, plus float32 rounding error.
    standard_error = np.sqrt(
        (actual.var(axis=0, ddof=1) + expected.var(axis=0, ddof=1)) / SAMPLE_COUNT
    )
    bound = (
        stats.t.isf(5e-7, SAMPLE_COUNT - 1) * standard_error
        + 1e-5 * np.abs(actual).mean(axis=0)
        + 1e-9
    )
    differences = np.abs(actual.mean(axis=0) - expected.mean(axis=0))
    assert not [
        name
        for name, exceeds_bound in zip(STATISTIC_NAMES, differences > bound, strict=True)
        if exceeds_bound
    ], (
        actual.mean(axis=0),
        expected.mean(axis=0),
    )
