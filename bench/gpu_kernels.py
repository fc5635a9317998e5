"""Times single GPU ops against their targets: `python -m bench.gpu_kernels`.

Memory-bound ops are timed by CUDA graph replay over rotating buffers, so the cache is cold and host
time is excluded. Ops whose cost is host time are timed by the wall clock. `--dry-run` calls each op
once on the CPU with small inputs, and prints no times.
"""

import argparse
import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

import regkernels as rk
from regkernels._utils.types import KeyWords

from . import timing
from .timing import Call
from .workloads.others import add_penalty_with_foreach
from .workloads.workload import Shape

ROTATED_BYTES = 200 << 20  # four times an H100's L2 cache
MAX_BUFFERS = 32


class Comparison(NamedTuple):
    name: str
    baseline_name: str
    max_ratio: float  # the target for our time divided by the baseline's
    measure: Callable[[], tuple[float, float]]  # seconds: regkernels', and the baseline's


class Bench(NamedTuple):
    device: torch.device

    @property
    def is_dry_run(self) -> bool:
        return self.device.type == "cpu"

    def create_tensor(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        shape = (min(shape[0], 2), *shape[1:]) if self.is_dry_run else shape
        return torch.randn(shape, dtype=dtype, device=self.device)

    def time_replay(self, function: Callable[[Tensor], object], x: Tensor) -> float:
        """Returns the device time of one call."""
        function(x)
        if self.is_dry_run:
            return float("nan")
        inputs = [x.clone() for _ in range(min(ROTATED_BYTES // x.nbytes + 2, MAX_BUFFERS))]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # torch.cuda.graph would also run the garbage collector
            graph.capture_begin()
            outputs = [function(buffer) for buffer in inputs]
            graph.capture_end()
        times = [timing.time_on_gpu(graph.replay, 2).device for _ in range(5)]
        return statistics.median(times) / len(outputs)

    def time_pair(self, rk_call: Call, baseline: Call, field: str) -> tuple[float, float]:
        """Returns one field of each call's `Timing`."""
        if self.is_dry_run:
            rk_call(), baseline()
            return float("nan"), float("nan")
        times = timing.time_interleaved({"rk": rk_call, "baseline": baseline}, on_gpu=True)
        return getattr(times["rk"], field), getattr(times["baseline"], field)

    def compare_with_memory_pass(
        self,
        name: str,
        max_ratio: float,
        function: Callable[[Tensor], object],
        shape: Shape,
        dtype: torch.dtype,
        channels_last: bool = False,
    ) -> Comparison:
        def measure() -> tuple[float, float]:
            x = self.create_tensor(shape, dtype)
            x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
            return self.time_replay(function, x), self.time_replay(lambda x: x * 1.1, x)

        label = f"{name} {'x'.join(map(str, shape))} {format_dtype(dtype)}"
        return Comparison(label + " NHWC" * channels_last, "x * 1.1", max_ratio, measure)


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compare_masks(bench: Bench) -> Iterator[Comparison]:
    # Host words, as in an eager call. Under capture, a default key would add a launch.
    key = cast(Tensor, KeyWords(1, 2, bench.device))
    dropout = functools.partial(rk.dropout, p=0.1, key=key)
    channel_dropout = functools.partial(dropout, shared_dims=(2, 3))
    dropblock = functools.partial(rk.dropblock, p=0.1, block_size=7, key=key)
    compare = bench.compare_with_memory_pass
    shape: Shape
    for dtype in torch.float32, torch.bfloat16:
        for shape in (8, 512, 768), (80, 512, 768):
            yield compare("dropout", 1.05, dropout, shape, dtype)
        for channels_last in False, True:
            maps = (160, 1024, 14, 14)
            yield compare("channel dropout", 1.05, channel_dropout, maps, dtype, channels_last)
            for shape in (16, 1024, 14, 14), maps, (64, 256, 56, 56):
                yield compare("DropBlock", 1.3, dropblock, shape, dtype, channels_last)


def list_resnet50_shapes() -> list[Shape]:
    """Restates the shapes, because importing torchvision takes longer than the benchmark."""
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, depth in (64, 3), (128, 4), (256, 6), (512, 3):
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(depth):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3)]
            convolutions.append((channels := 4 * width, width, 1, 1))
    norms = [shape[:1] for shape in convolutions] * 2
    return [*convolutions, *norms, (1000, 2048), (1000,)]


def compare_gradient_updates(bench: Bench, dtype: torch.dtype) -> Iterator[Comparison]:
    weights = [bench.create_tensor(shape, dtype) for shape in list_resnet50_shapes()]
    for weight in weights:
        weight.grad = torch.randn_like(weight)

    def get_grads() -> list[Tensor]:
        return [weight.grad for weight in weights]  # type: ignore[misc]

    for field in "wall", "device":
        label = f"ResNet-50 {format_dtype(dtype)}, {field} time"
        yield Comparison(
            f"elastic_net_grad {label}",
            "foreach ops",
            0.5,
            functools.partial(
                bench.time_pair,
                lambda: rk.elastic_net_grad_(weights, 1e-5, 1e-4),
                lambda: add_penalty_with_foreach(weights, get_grads()),
                field,
            ),
        )
        yield Comparison(
            f"gradient_noise {label}",
            "foreach add",
            2,
            functools.partial(
                bench.time_pair,
                lambda: rk.gradient_noise_(weights, 0),
                lambda: torch._foreach_add_(get_grads(), 0.1),
                field,
            ),
        )


def create_linear_call(
    function: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor, backward: bool
) -> Call:
    inputs = x.detach().requires_grad_(backward), weight.detach().requires_grad_(backward)
    if not backward:
        return lambda: function(*inputs)
    grad_output = x.new_ones((len(x), len(weight)))
    return lambda: torch.autograd.grad(function(*inputs), inputs, grad_output)


def compare_shared_dropconnect(bench: Bench, dtype: torch.dtype) -> Iterator[Comparison]:
    x, weight = bench.create_tensor((128, 1024), dtype), bench.create_tensor((512, 1024), dtype)
    functions = (
        lambda x, weight: rk.dropconnect(x, weight, p=0.1, per_example=False),
        lambda x, weight: F.linear(x, F.dropout(weight, 0.1)),
    )
    for backward in False, True:
        rk_call, baseline = (create_linear_call(f, x, weight, backward) for f in functions)
        yield Comparison(
            f"shared DropConnect {format_dtype(dtype)}{' with backward' * backward}, wall time",
            "PyTorch",
            1,
            functools.partial(bench.time_pair, rk_call, baseline, "wall"),
        )


def compare_dropconnect_backends(bench: Bench) -> Comparison:
    x, weight = (bench.create_tensor((rows, 1024), torch.bfloat16) for rows in (1280, 512))
    call = create_linear_call(rk.dropconnect, x, weight, backward=True)

    def call_triton() -> None:
        with contextlib.nullcontext() if bench.is_dry_run else rk.use_backend("triton"):
            call()

    measure = functools.partial(bench.time_pair, call, call_triton, "device")
    return Comparison("DropConnect 1280x1024 bfloat16 with backward", "our Triton", 1, measure)


def compare_loss(bench: Bench) -> Comparison:
    row_count = 2 if bench.is_dry_run else 2048
    target = torch.randint(32000, (row_count,), device=bench.device)
    perm = torch.arange(row_count, device=bench.device).flip(0)
    return bench.compare_with_memory_pass(
        "mixed, smoothed loss",
        1.3,
        lambda x: rk.cross_entropy(x, target, perm=perm, lam=0.7, label_smoothing=0.1),
        (row_count, 32000),
        torch.bfloat16,
    )


def generate_comparisons(bench: Bench) -> Iterator[Comparison]:
    yield from compare_masks(bench)
    for dtype in torch.float32, torch.bfloat16:
        yield from compare_gradient_updates(bench, dtype)
        yield from compare_shared_dropconnect(bench, dtype)
    yield compare_loss(bench)
    yield compare_dropconnect_backends(bench)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--only", default="", help="a substring of the names of the rows to run")
    options = parser.parse_args()
    bench = Bench(torch.device("cpu" if options.dry_run else "cuda:0"))
    print(f"{'op':58} {'us':>7} {'baseline':>20} {'ratio':>6} target")
    for row in generate_comparisons(bench):
        if options.only in row.name:
            seconds, baseline = row.measure()
            ratio = seconds / baseline
            print(
                f"{row.name:58} {seconds * 1e6:7.1f} {row.baseline_name:>12} {baseline * 1e6:7.1f}"
                f" {ratio:6.2f} {row.max_ratio:4}{' missed' * (ratio > row.max_ratio)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
