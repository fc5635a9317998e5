"""The CPU speed targets, under pytest-benchmark: `make targets`.

pytest-benchmark reports regkernels' time. The target is a ratio, which comes from interleaved runs.
"""

import dataclasses
from typing import Any

import pytest
import torch

from . import timing
from .measure import (
    InputConfig,
    compute_memory_bound_ratio,
    create_calls,
    find_fastest_baseline,
    measure_workload,
)
from .step_targets import check_targets
from .steps import STEPS, measure_step
from .workloads import BY_NAME

BF16: dict[str, Any] = {"dtype": torch.bfloat16}
BACKWARD: dict[str, Any] = {"backward": True}
CHANNELS_LAST: dict[str, Any] = {"layout": "channels_last"}
COMPILED: dict[str, Any] = {"compiled": True}

# Each row: the op, overrides of its typical input, the minimum speedup over the fastest baseline,
# and the maximum ratio of its time to the memory-bound baseline's.
TARGETS = [
    ("dropout", COMPILED, 30, 2),
    ("dropout", COMPILED | BF16, 30, None),
    ("dropout", COMPILED | BACKWARD, 16, 2),
    ("dropout", COMPILED | BACKWARD | BF16, 16, None),
    ("dropblock", {}, 60, 2),
    ("dropblock", CHANNELS_LAST, 60, 2),
    ("dropblock", BACKWARD, 40, 2),
    ("dropblock", BACKWARD | CHANNELS_LAST, 40, 2),
    ("dropconnect", BACKWARD, 15, None),
    ("mixup", {}, 2, 2),
    ("cutout", {}, 2, 2),
    ("dropout", {"shape": (16,)}, 0.5, None),
    ("dropout", {"shape": (16,)} | BACKWARD, 0.5, None),
    ("dropblock", {"shape": (2, 2, 2, 2)} | BACKWARD, 0.5, None),
    ("dropconnect", {"shape": (4, 4)} | BACKWARD, 0.5, None),
    ("mixup", {"shape": (2, 2, 2, 2)}, 0.5, None),
    ("cutout", {"shape": (1, 1, 4, 4)}, 0.5, None),
    ("dropout_add", COMPILED | BACKWARD, 4, 2),
    ("activation_dropout", COMPILED | BACKWARD, 4, 2),
    ("dropout_add_layer_norm", COMPILED | BACKWARD, 4, 2),
    ("dropout_add_rms_norm", COMPILED | BACKWARD, 4, 2),
    ("dropout_linear", COMPILED | BACKWARD, 5, 1.3),
    ("dropout_linear", COMPILED | BACKWARD | BF16, 5, 1.3),
    ("attention", COMPILED | BACKWARD, 1.7, 1.3),
    ("batch_augment", {}, 5, 1.5),
    ("batch_augment_cifar", {}, 5, 1.5),
    ("batch_augment", COMPILED, 1, None),
    ("batch_augment_cifar", COMPILED, 1, None),
    ("cross_entropy", BACKWARD, 2, None),
    ("cross_entropy_wide", BACKWARD, 2, None),
    ("cross_entropy_pixels", BACKWARD, 2, None),
    ("cross_entropy_narrow", BACKWARD, 2, None),
    ("concrete_dropout", BACKWARD, 8, None),
    ("gaussian_sample", BACKWARD, 3, None),
    ("fractional_max_pool2d", BACKWARD, 4, None),
    ("stochastic_pool2d", BACKWARD, 5, None),
    ("alpha_dropout", BACKWARD, 10, 2),
    ("gaussian_noise", {}, 4, None),
    ("elastic_net", BACKWARD, 3, 2),
]


def _format_id(op: str, overrides: dict[str, Any]) -> str:
    return " ".join(
        [op, *(name if value is True else str(value) for name, value in overrides.items())]
    )


@pytest.fixture(autouse=True)
def _keep_freed_memory() -> None:
    timing.keep_freed_memory()


@pytest.mark.parametrize(
    "op, overrides, min_speedup, max_time_ratio", TARGETS, ids=[_format_id(*t[:2]) for t in TARGETS]
)
def test_op_meets_targets(
    benchmark: Any,
    op: str,
    overrides: dict[str, Any],
    min_speedup: float,
    max_time_ratio: float | None,
) -> None:
    workload = BY_NAME[op]
    config = InputConfig(**{"shape": workload.shape, "dtype": workload.dtypes[0], **overrides})
    row = measure_workload(workload, config, rounds=7)
    baseline, speedup = find_fastest_baseline(row)
    benchmark.extra_info.update(row)
    benchmark(create_calls(workload, dataclasses.replace(config, compiled=False))[0]["rk"])
    print(f"{speedup:.2f}x as fast as {baseline} (target {min_speedup})")
    print(f"{compute_memory_bound_ratio(row):.2f}x the memory-bound time (target {max_time_ratio})")
    assert speedup >= min_speedup
    assert max_time_ratio is None or compute_memory_bound_ratio(row) <= max_time_ratio


@pytest.mark.parametrize("step", STEPS)
def test_step_meets_targets(step: str) -> None:
    results = check_targets(measure_step(step))
    print(*results, sep="; ")
    assert all(results.values())


@pytest.mark.parametrize("op", ["dropout", "dropblock", "dropconnect", "cutout", "mixup"])
def test_module_overhead_is_at_most_three_microseconds(op: str) -> None:
    us = measure_workload(BY_NAME[op], InputConfig(BY_NAME[op].small_shape), rounds=15)["us"]
    print(f"the module adds {us['rk module'] - us['rk']:.2f} us")
    assert us["rk module"] - us["rk"] <= 3
