"""Times atypical inputs on the CPU, each against one baseline and a target time ratio."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import regkernels as rk

from . import cli, timing
from .measure import Row, create_timed_call, write_results
from .workloads import BY_NAME
from .workloads.workload import Function, Shape

InputFactory = Callable[[], list[Tensor]]


class EdgeCase(NamedTuple):
    name: str
    create_inputs: InputFactory  # Backward is timed too if any input requires grad.
    function: Function
    baseline: Function
    max_time_ratio: float
    gradient_format: torch.memory_format = torch.preserve_format


def _create_leaf(*shape: int, **options: Any) -> Tensor:
    return torch.empty(shape, **options).normal_().requires_grad_()


def _define_feature_maps(*shape: int, channels_last: bool = False) -> InputFactory:
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    return lambda: [_create_leaf(*shape, memory_format=memory_format)]


def _define_case(
    name: str, create_inputs: InputFactory, op: str, baseline: str | None, max_time_ratio: float = 1
) -> EdgeCase:
    """Uses the workload named `op`. A `baseline` of None selects its memory-bound baseline."""
    workload = BY_NAME[op]
    function = workload.baselines[baseline] if baseline else workload.memory_bound_baseline
    return EdgeCase(name, create_inputs, workload.function, function, max_time_ratio)


def _format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _add_and_normalize(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    return F.layer_norm(summed := x + residual, x.shape[-1:], weight, bias), summed


def _define_norm_cases(*shape: int) -> list[EdgeCase]:
    def create_inputs() -> list[Tensor]:
        return [_create_leaf(*size) for size in (shape, shape, shape[-1:], shape[-1:])]

    function = BY_NAME["dropout_add_layer_norm"].function
    name = f"Layer norm of {_format_shape(shape)}"
    return [
        EdgeCase(f"{name} vs. no dropout", create_inputs, function, _add_and_normalize, 1.2),
        EdgeCase(
            f"{name}, sum unused, vs. no dropout",
            create_inputs,
            lambda *inputs: function(*inputs)[0],
            lambda *inputs: _add_and_normalize(*inputs)[0],
            1.2,
        ),
    ]


def _define_shared_mask_cases(name: str, op: str, baseline: str) -> list[EdgeCase]:
    inputs = {
        "on 32x512x7x7": _define_feature_maps(32, 512, 7, 7),
        "on 128x256x4x4": _define_feature_maps(128, 256, 4, 4),
        "on 32x24x32x32, channels last": _define_feature_maps(32, 24, 32, 32, channels_last=True),
        "with a gradient in another layout": _define_feature_maps(16, 256, 14, 14),
    }
    *cases, last = (_define_case(f"{name} {key}", inputs[key], op, baseline) for key in inputs)
    return [*cases, last._replace(gradient_format=torch.channels_last)]


EDGE_CASES = [
    _define_case("Mixup of a million scalars", lambda: [torch.randn(10**6)], "mixup", "lerp"),
    _define_case("Mixup of 200000x4", lambda: [torch.randn(200000, 4)], "mixup", "lerp"),
    EdgeCase(
        "Fractional pooling with indices",
        _define_feature_maps(32, 64, 32, 32),
        lambda x: rk.fractional_max_pool2d(x, 2, 22, return_indices=True)[0],
        lambda x: F.fractional_max_pool2d(x, 2, 22, return_indices=True)[0],
        0.5,
    ),
    _define_case(
        "Attention with one query, and frozen keys and values",
        lambda: [_create_leaf(8, 12, 1, 64), *(torch.randn(8, 12, 2048, 64) for _ in range(2))],
        "attention",
        "torch",
    ),
    EdgeCase(
        "Cross entropy of transposed logits",
        lambda: [_create_leaf(1000, 4096).t(), torch.randint(1000, (4096,))],
        rk.cross_entropy,
        F.cross_entropy,
        0.5,
    ),
    *_define_shared_mask_cases("Channel dropout", "channel_dropout", "torch"),
    *_define_shared_mask_cases("Stochastic depth", "stochastic_depth", "timm"),
    *(
        _define_case(f"{name} on one image", lambda: [torch.randn(1, 3, 480, 640)], op, "timm")
        for name, op in (("Erasing", "random_erase"), ("Cutout", "cutout"))
    ),
    *(
        _define_case(
            f"DropBlock on {_format_shape(shape)} vs. memory-bound",
            _define_feature_maps(*shape),
            "dropblock",
            None,
            1.2,
        )
        for shape in ((64, 256, 56, 56), (32, 256, 28, 28), (8, 64, 56, 56))
    ),
    *_define_norm_cases(7, 333, 1001),
    *_define_norm_cases(4, 100, 4096),
    _define_case(
        "DropConnect in bf16 vs. a dense matmul",
        lambda: [_create_leaf(rows, 1024, dtype=torch.bfloat16) for rows in (128, 512)],
        "dropconnect",
        None,
        8,
    ),
]


def measure_edge_case(case: EdgeCase, rounds: int) -> Row:
    inputs = case.create_inputs()
    backward = any(x.requires_grad for x in inputs)
    calls = {
        name: create_timed_call(function, [inputs], backward, case.gradient_format)
        for name, function in (("rk", case.function), ("baseline", case.baseline))
    }
    timings = timing.time_interleaved(calls, rounds=rounds)
    us = {name: round(result.wall * 1e6, 1) for name, result in timings.items()}
    return {"case": case.name, "us": us, "target": case.max_time_ratio}


def main() -> None:
    parser = cli.create_parser("edge_cases", __doc__, rounds=21, cpu_only=True)
    cli.add_filter_option(parser)
    options, rows = parser.parse_args(), []
    for case in EDGE_CASES:
        if re.search(options.filter, case.name):
            timing.keep_freed_memory()
            rows.append(row := measure_edge_case(case, options.rounds))
            ratio = row["us"]["rk"] / row["us"]["baseline"]
            description = f"{ratio:5.2f}x, target {case.max_time_ratio}x: {case.name}"
            cli.print_target_results({description: ratio <= case.max_time_ratio})
    write_results(options.json, "cpu", rows)


if __name__ == "__main__":
    main()
