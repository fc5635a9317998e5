"""Compares each hot op's host time with that of the PyTorch call that it replaces.

Inputs are tiny, so the time is host overhead. Calls are repeated in groups, and one backward pass
differentiates a whole group, as in a model, so that the autograd engine's start is amortized.
"""

import argparse
import contextlib
import functools
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import regkernels as rk
from regkernels.backends import loading

from . import cli, recording
from .measure import Row, write_results
from .workloads.workload import import_lazily

timm_layers = import_lazily("timm.layers")

Function = Callable[..., Any]
ROWS, IMAGES, HEADS, WIDTH = (2, 4, 16), (2, 2, 4, 8), (1, 2, 8, 16), (16,)
GROUP_SIZE = 32


class Comparison(NamedTuple):
    name: str
    function: Function
    baseline: Function
    shapes: tuple[tuple[int, ...], ...]
    max_ratio: float = 1.0
    is_enabled: bool = False  # `function` runs under rk.enable()


def list_comparisons(device: str) -> list[Comparison]:
    labels, relu = torch.tensor([3, 5], device=device), F.relu
    converted = rk.convert(torch.nn.Sequential(torch.nn.Dropout(0.1)))[0]

    def dropout(x: Tensor) -> Tensor:
        return F.dropout(x, 0.1)

    def dropout2d(x: Tensor) -> Tensor:
        return F.dropout2d(x, 0.1)

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, dropout_p=0.1)

    def stochastic_depth(x: Tensor) -> Tensor:
        return timm_layers.drop_path(x, 0.1, True)

    def add_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(residual + dropout(x), WIDTH, weight, bias)

    channel_dims = 2, 3
    return [
        Comparison("dropout", lambda x: rk.dropout(x, 0.1), dropout, (ROWS,)),
        Comparison("dropout, module", rk.nn.Dropout(0.1), torch.nn.Dropout(0.1), (ROWS,)),
        Comparison("dropout, converted", converted, torch.nn.Dropout(0.1), (ROWS,)),
        Comparison("dropout, enabled", dropout, dropout, (ROWS,), is_enabled=True),
        Comparison(
            "channels", lambda x: rk.dropout(x, 0.1, shared_dims=channel_dims), dropout2d, (IMAGES,)
        ),
        Comparison("channels, module", rk.nn.Dropout2d(0.1), torch.nn.Dropout2d(0.1), (IMAGES,)),
        Comparison("channels, enabled", dropout2d, dropout2d, (IMAGES,), is_enabled=True),
        Comparison("depth", lambda x: rk.stochastic_depth(x, 0.1), stochastic_depth, (ROWS,)),
        Comparison("depth, module", rk.nn.DropPath(0.1), timm_layers.DropPath(0.1), (ROWS,)),
        Comparison(
            "dropout_add",
            lambda x, residual: rk.dropout_add(x, residual, 0.1),
            lambda x, residual: residual + dropout(x),
            (ROWS, ROWS),
        ),
        Comparison(
            "activation_dropout",
            lambda x: rk.activation_dropout(x, 0.1, activation="relu"),
            lambda x: dropout(relu(x)),
            (ROWS,),
        ),
        Comparison(
            "add and layer norm",
            lambda x, residual, w, b: rk.dropout_add_layer_norm(x, residual, w, b, 0.1)[0],
            add_norm,
            (ROWS, ROWS, WIDTH, WIDTH),
        ),
        Comparison(
            "attention",
            lambda q, k, v: rk.scaled_dot_product_attention(q, k, v, dropout_p=0.1),
            attention,
            (HEADS,) * 3,
        ),
        Comparison("attention, enabled", attention, attention, (HEADS,) * 3, is_enabled=True),
        Comparison(
            "dropout_linear",
            lambda x, weight: rk.dropout_linear(x, weight, p=0.1),
            lambda x, weight: F.linear(dropout(x), weight),
            (ROWS, (4, 16)),
        ),
        Comparison(
            "cross_entropy",
            lambda x: rk.cross_entropy(x, labels),
            lambda x: F.cross_entropy(x, labels),
            ((2, 16),),
        ),
        Comparison(
            "fractional pooling",
            lambda x: rk.fractional_max_pool2d(x, 2, (2, 5)),
            lambda x: F.fractional_max_pool2d(x, 2, (2, 5)),
            (IMAGES,),
            max_ratio=1.3,
        ),
    ]


def time_group(function: Function, inputs: list[Tensor]) -> tuple[float, float]:
    """Returns the microseconds per call of forward, and of forward and backward."""
    if inputs[0].is_cuda:
        torch.cuda.synchronize()
    # Separate leaves avoid the accumulation of gradients, which would take as long as the op.
    input_sets = [[x.detach().requires_grad_() for x in inputs] for _ in range(GROUP_SIZE)]
    leaves = [x for input_set in input_sets for x in input_set]
    grad_outputs = [torch.ones_like(function(*input_sets[0]))] * GROUP_SIZE
    # CPU time excludes preemption. On a GPU, backward runs in another thread.
    get_time = time.perf_counter if inputs[0].is_cuda else time.thread_time
    start = get_time()
    outputs = [function(*input_set) for input_set in input_sets]
    middle = get_time()
    torch.autograd.grad(outputs, leaves, grad_outputs)
    end = get_time()
    return (middle - start) * 1e6 / GROUP_SIZE, (end - start) * 1e6 / GROUP_SIZE


@contextlib.contextmanager
def enable_if(condition: bool) -> Iterator[None]:
    if condition:
        rk.enable()
    try:
        yield
    finally:
        rk.disable()


def measure_comparison(
    comparison: Comparison, context: Callable[[], Any], options: argparse.Namespace
) -> Row:
    """Returns the minimum microseconds of forward, and of forward and backward."""
    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    inputs = [torch.randn(shape, device=options.device, dtype=dtype) for shape in comparison.shapes]
    samples: dict[str, list[tuple[float, float]]] = {"rk": [], "baseline": []}
    for _ in range(2):  # Each pass needs a first group, which records the call.
        with context(), enable_if(comparison.is_enabled):
            samples["rk"] += [
                time_group(comparison.function, inputs) for _ in range(options.rounds)
            ]
        samples["baseline"] += [
            time_group(comparison.baseline, inputs) for _ in range(options.rounds)
        ]
    us = {
        name: [round(min(column), 1) for column in zip(*rows, strict=True)]
        for name, rows in samples.items()
    }
    return {"op": comparison.name, "us": us, "target": comparison.max_ratio}


def format_row(row: Row) -> str:
    text, is_met = f"{row['op']:22}", True
    for actual, baseline in zip(*row["us"].values(), strict=True):
        text += f"{actual:9.1f}{baseline:7.1f}{actual / baseline:6.2f}x"
        is_met &= actual <= row["target"] * baseline
    return f"{text}{row['target']:7.1f}x {'met' if is_met else 'MISSED'}"


def main() -> None:
    parser = cli.create_parser("host_time", __doc__, rounds=15)
    cli.add_filter_option(parser)
    parser.add_argument("--backend", help="forces a backend")
    parser.add_argument(
        "--stub-driver",
        action="store_true",
        help="runs the Triton backend on CPU tensors, over the driver of bench/recording.py",
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    context: Callable[[], Any] = contextlib.nullcontext
    if options.stub_driver:
        recording.install_driver()
        context = functools.partial(recording.emulate_gpu_dispatch, loading.load_triton())
    elif options.backend:
        context = functools.partial(rk.use_backend, options.backend)
    print(f"{'Minimum microseconds':22}{'forward':>23}{'with backward':>23}")
    print(f"{'':22}{'       rk  torch  ratio' * 2}  target")
    rows = []
    for comparison in list_comparisons(options.device):
        # enable() leaves small CPU tensors to PyTorch, so the stub driver would not be reached.
        is_skipped = options.stub_driver and comparison.is_enabled
        if not is_skipped and re.search(options.filter, comparison.name):
            rows.append(measure_comparison(comparison, context, options))
            print(format_row(rows[-1]), flush=True)
    write_results(options.json, options.device, rows)


if __name__ == "__main__":
    main()
