"""Measures one op on one input against its baselines, and writes result files."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import platform
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import regkernels as rk
from regkernels import backends
from regkernels.backends import loading

from . import timing
from .workloads import Shape, Workload

Row = dict[str, Any]

MEMORY_BOUND = "memory-bound"  # The name of `Workload.memory_bound_baseline` in results.
_RECORDED_PACKAGES = {"kornia", "peft", "timm", "torch", "torchvision", "transformers", "triton"}


@dataclasses.dataclass(frozen=True)
class InputConfig:
    shape: Shape
    size: str = "typical"
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    backward: bool = False
    compiled: bool = False
    device: str = "cpu"

    def create_tensor(self, shape: Sequence[int]) -> Tensor:
        """Creates a random input, in `layout` if it has the rank of the main input."""
        layout = self.layout if len(shape) == len(self.shape) else "contiguous"
        padded_shape = (*shape[:-1], shape[-1] + 5) if layout == "strided" else shape
        x = torch.randn(padded_shape, device=self.device)
        x = (x * 40 + 128).clamp(0, 255).byte() if self.dtype == torch.uint8 else x.to(self.dtype)
        if layout == "channels_last":
            return x.movedim(1, -1).contiguous().movedim(-1, 1)
        return x[..., : shape[-1]]


def create_timed_call(
    function: Callable[..., Any],
    input_sets: list[list[Tensor]],
    backward: bool,
    gradient_format: torch.memory_format = torch.preserve_format,
) -> timing.Call:
    """Returns a call of `function`, optionally with backward, that cycles through `input_sets`."""
    input_cycle = itertools.cycle(input_sets)
    if not backward:
        return lambda: function(*next(input_cycle))
    result = function(*input_sets[0])
    outputs = result if isinstance(result, tuple) else [result]
    grad_output_cycle = itertools.cycle(
        [[torch.randn_like(y, memory_format=gradient_format) for y in outputs] for _ in input_sets]
    )

    def run_forward_and_backward() -> object:
        inputs = next(input_cycle)
        leaves = [x for x in inputs if x.requires_grad]
        grad_outputs = next(grad_output_cycle)
        return torch.autograd.grad(function(*inputs), leaves, grad_outputs, allow_unused=True)

    return run_forward_and_backward


def _create_input_sets(workload: Workload, config: InputConfig) -> list[list[Tensor]]:
    """On a GPU, creates enough sets of inputs to overflow the L2 cache."""
    create_inputs = functools.partial(workload.create_inputs, config.shape, config.create_tensor)
    input_sets = [create_inputs()]
    if config.device == "cuda":
        cache_bytes = torch.cuda.get_device_properties().L2_cache_size
        set_count = min(math.ceil(2 * cache_bytes / sum(x.nbytes for x in input_sets[0])), 16)
        input_sets += [create_inputs() for _ in range(set_count - 1)]
    for x in itertools.chain(*input_sets):
        x.requires_grad_(config.backward and x.is_floating_point())
    return input_sets


def create_calls(
    workload: Workload, config: InputConfig
) -> tuple[dict[str, timing.Call], dict[str, str]]:
    """Returns the calls to time, and the error of each baseline that cannot run.

    The names of regkernels' calls start with "rk".
    """
    input_sets = _create_input_sets(workload, config)
    functions = {MEMORY_BOUND: workload.memory_bound_baseline, "rk": workload.function}
    if workload.create_module:
        functions["rk module"] = workload.create_module(*input_sets[0])
    baselines = dict(workload.baselines)
    if config.compiled:
        torch.compiler.reset()
        functions["rk compiled"] = torch.compile(workload.function, fullgraph=True, dynamic=False)
        for name in workload.baselines.keys() - workload.eager_only:
            baselines[f"{name} compiled"] = torch.compile(baselines[name], dynamic=False)
    calls = {
        name: create_timed_call(one, input_sets, config.backward) for name, one in functions.items()
    }
    if config.device == "cuda":
        calls["copy"] = create_timed_call(
            lambda x, *_: x.detach().clone(), input_sets, backward=False
        )
        device = input_sets[0][0].device
        if backends.get_backend_name(device) == "cuda" and not backends.get_unavailable_reason(
            "triton", device
        ):
            calls["rk triton"] = calls["rk"]  # `measure_workload` forces the backend.
    errors = {}
    for name, function in baselines.items():
        try:
            call = create_timed_call(function, input_sets, config.backward)
            call()
            calls[name] = call
        except Exception as error:  # The library is not installed, or it rejects this input.
            errors[name] = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:100]}"
    return calls, errors


def measure_workload(workload: Workload, config: InputConfig, rounds: int = 5) -> Row:
    calls, errors = create_calls(workload, config)
    on_gpu = config.device == "cuda"
    contexts = {"rk triton": lambda: rk.use_backend("triton")}
    timings = timing.time_interleaved(calls, on_gpu, rounds, contexts=contexts)
    row: Row = {
        "op": workload.name,
        **dataclasses.asdict(config),
        "dtype": str(config.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "us": {name: round(result.wall * 1e6, 2) for name, result in timings.items()},
    }
    if errors:
        row["baseline_errors"] = errors
    if config.backward:
        eager_names = [name for name in calls if name == "rk" or name in workload.baselines]
        row["saved_bytes"] = {name: timing.measure_saved_bytes(calls[name]) for name in eager_names}
    if on_gpu:
        row["device_us"] = {name: round(result.device * 1e6, 2) for name, result in timings.items()}
        row["host_us"] = {name: round(result.host * 1e6, 2) for name, result in timings.items()}
        row["peak_bytes"] = {name: timing.measure_peak_gpu_bytes(calls[name]) for name in calls}
    return row


def find_fastest_baseline(row: Row) -> tuple[str, float]:
    """Returns the fastest baseline's name, and its time divided by regkernels'."""
    us = row["us"]
    names = [name for name in us if name.split()[0] not in (MEMORY_BOUND, "copy", "rk")]
    if not names:
        return "none", math.nan
    name = min(names, key=us.get)
    return name, us[name] / us["rk"]


def compute_memory_bound_ratio(row: Row) -> float:
    return row["us"]["rk"] / row["us"][MEMORY_BOUND]


@functools.cache
def get_environment(device: str) -> dict[str, Any]:
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        import cpuinfo  # A dependency of pytest-benchmark.

        hardware = (
            f"{cpuinfo.get_cpu_info()['brand_raw']}, {loading.get_supported_instruction_sets()[-1]}"
        )
    environment = {
        "hardware": hardware,
        "regkernels": rk.__version__,
        "python": platform.python_version(),
    }
    for package in sorted(_RECORDED_PACKAGES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            environment[package] = metadata.version(package)
    return environment


def write_results(path: Path, device: str, rows: Sequence[Row], **extra: Any) -> None:
    """Writes JSON with one row per line, which keeps diffs readable."""
    header = json.dumps({"environment": get_environment(device), **extra})[:-1]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(header + ', "rows": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]}\n")
