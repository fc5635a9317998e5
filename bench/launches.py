"""Counts launches and measures host time per call, which dominate on a GPU at typical sizes.

It needs no GPU. Inputs are tiny, so the time is host overhead. The Triton backend runs on the stub
driver of bench/recording.py.
"""

import argparse
import ctypes
import dataclasses
import functools
import importlib.util
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import regkernels as rk
from regkernels.backends import loading

from . import recording, timing
from .measure import Row, create_timed_call, write_results
from .workloads.workload import Function, Shape

ROWS, IMAGES, WIDTH = (2, 4, 16), (2, 2, 4, 8), (16,)
P, LAM = torch.tensor(0.1), torch.tensor([0.25, 0.5])
PERM, LABELS = torch.tensor([1, 0]), torch.tensor([3, 5])
PIPELINE = rk.augment.Compose(
    [
        rk.augment.RandomResizedCrop(8),
        rk.augment.RandomAffine(10),
        rk.augment.ElasticTransform(),
        rk.augment.ColorJitter(0.4, 0.4, 0.4, 0.1),
        rk.augment.RandomHorizontalFlip(),
        rk.augment.Normalize(0.5, 0.25),
        rk.augment.RandomErasing(),
        rk.augment.MixUpOrCutMix(),
    ]
)


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    function: Function
    shapes: tuple[Shape, ...]
    max_launches: int | None  # in forward; asserted by tests/gpu_code/test_launches.py
    baseline: Function | None = None
    has_cuda: bool = False
    backward: bool = True  # False if it reads outputs, which the stub leaves uninitialized

    def make_inputs(self) -> list[Tensor]:
        return [torch.randn(shape, requires_grad=self.backward) for shape in self.shapes]


def make_add_norm_baseline(norm: Function) -> Function:
    def composed(x: Tensor, residual: Tensor, *affine: Tensor) -> tuple[Tensor, Tensor]:
        summed = residual + F.dropout(x, 0.1)
        return norm(summed, WIDTH, *affine), summed

    return composed


call_with_cuda_kernel = functools.partial(Call, has_cuda=True)

CALLS = [
    call_with_cuda_kernel(
        "dropout", lambda x: rk.dropout(x, 0.1), (ROWS,), 1, lambda x: F.dropout(x, 0.1)
    ),
    call_with_cuda_kernel(
        "channel dropout",
        lambda x: rk.dropout(x, 0.1, shared_dims=(2, 3)),
        (IMAGES,),
        1,
        lambda x: F.dropout2d(x, 0.1),
    ),
    call_with_cuda_kernel(
        "stochastic depth",
        lambda x: rk.stochastic_depth(x, 0.1),
        (ROWS,),
        1,
        lambda x: x * x.new_empty(2, 1, 1).bernoulli_(0.9).div_(0.9),
    ),
    Call(
        "alpha dropout",
        lambda x: rk.alpha_dropout(x, 0.1),
        (ROWS,),
        1,
        lambda x: F.alpha_dropout(x, 0.1, True),
    ),
    Call(
        "Gaussian dropout",
        lambda x: rk.gaussian_dropout(x, 0.2),
        (ROWS,),
        1,
        lambda x: x * torch.empty_like(x).normal_(1, 0.5),
    ),
    Call(
        "dropout_add",
        lambda x, r: rk.dropout_add(x, r, 0.1),
        (ROWS, ROWS),
        1,
        lambda x, r: r + F.dropout(x, 0.1),
    ),
    Call(
        "activation_dropout",
        lambda x: rk.activation_dropout(x, 0.1),
        (ROWS,),
        1,
        lambda x: F.dropout(F.gelu(x), 0.1),
    ),
    Call(
        "add and layer norm",
        lambda x, r, w, b: rk.dropout_add_layer_norm(x, r, w, b, 0.1),
        (ROWS, ROWS, WIDTH, WIDTH),
        1,
        make_add_norm_baseline(F.layer_norm),
    ),
    Call(
        "add and RMS norm",
        lambda x, r, w: rk.dropout_add_rms_norm(x, r, w, 0.1),
        (ROWS, ROWS, WIDTH),
        1,
        make_add_norm_baseline(F.rms_norm),
    ),
    Call(
        "fractional pooling",
        lambda x: rk.fractional_max_pool2d(x, 2, (2, 5)),
        (IMAGES,),
        1,
        lambda x: F.fractional_max_pool2d(x, 2, (2, 5)),
    ),
    Call("stochastic pooling", lambda x: rk.stochastic_pool2d(x, 2), (IMAGES,), 1),
    Call(
        "dropout_linear",
        lambda x, w: rk.dropout_linear(x, w, p=0.1),
        ((2, 128), (4, 128)),
        2,
        lambda x, w: F.linear(F.dropout(x, 0.1), w),
    ),
    call_with_cuda_kernel("DropConnect", rk.dropconnect, ((2, 16), (4, 16)), 1),
    call_with_cuda_kernel("DropBlock", lambda x: rk.dropblock(x, 0.1, 3), (IMAGES,), 2),
    call_with_cuda_kernel(
        "DropBlock, tensor p and exact_rate",
        lambda x: rk.dropblock(x, P, 3, exact_rate=True),
        (IMAGES,),
        2,
    ),
    call_with_cuda_kernel("Cutout", lambda x: rk.cutout(x, 3), (IMAGES,), 1),
    call_with_cuda_kernel("Mixup", lambda x: rk.mixup(x).x, (IMAGES,), 2, backward=False),
    call_with_cuda_kernel(
        "Mixup, given perm and lam",
        lambda x: rk.mixup(x, perm=PERM, lam=LAM).x,
        (IMAGES,),
        2,
        backward=False,
    ),
    call_with_cuda_kernel(
        "Mixup, lam a number", lambda x: rk.mixup(x, lam=0.3).x, (IMAGES,), 2, backward=False
    ),
    Call("CutMix", lambda x: rk.cutmix(x).x, (IMAGES,), 2, backward=False),
    Call(
        "CutMix, given perm and lam",
        lambda x: rk.cutmix(x, perm=PERM, lam=LAM).x,
        (IMAGES,),
        2,
        backward=False,
    ),
    Call("random erasing", rk.random_erase, (IMAGES,), 2, backward=False),
    Call("spec_augment", rk.spec_augment, (IMAGES,), 2, backward=False),
    Call("mix_targets", lambda: rk.mix_targets(LABELS, PERM, LAM, 16), (), 2, backward=False),
    Call(
        "cross_entropy",
        lambda x: rk.cross_entropy(x, LABELS),
        ((2, 16),),
        2,
        lambda x: F.cross_entropy(x, LABELS),
    ),
    Call("input pipeline", lambda x: PIPELINE(x).x, ((2, 3, 16, 16),), 4, backward=False),
]


def list_launches(call: Call, kernels: object, get_launch_count: Callable[[], int]) -> list[str]:
    """Lists one forward pass's launches: "regkernels" per kernel, and PyTorch's ops by name."""
    inputs = call.make_inputs()
    with recording.emulate_gpu_dispatch(kernels):
        call.function(*inputs)  # excludes one-time initialization
        initial_count = get_launch_count()
        pytorch_ops = recording.list_pytorch_launches(lambda: call.function(*inputs))
        return ["regkernels"] * (get_launch_count() - initial_count) + pytorch_ops


def measure_host_microseconds(call: Call, rounds: int) -> dict[str, float]:
    triton_context = functools.partial(recording.emulate_gpu_dispatch, loading.load_triton())
    timed_call = create_timed_call(call.function, [call.make_inputs()], call.backward)
    calls, contexts = {"cpu": timed_call, "triton": timed_call}, {"triton": triton_context}
    if call.baseline:
        calls["torch"] = create_timed_call(call.baseline, [call.make_inputs()], call.backward)
    timings = timing.time_interleaved(calls, rounds=rounds, contexts=contexts)
    return {name: round(result.host * 1e6, 1) for name, result in timings.items()}


def format_row(row: Row) -> str:
    host_us, text = row.get("host_us", {}), f"{row['op']:36}{len(row['launches']):3} launches"
    for backend in filter(host_us.__contains__, ("cpu", "triton")):
        ratio = f"({host_us[backend] / host_us['torch']:.2f}x)" if "torch" in host_us else ""
        text += f"{backend:>9}{host_us[backend]:6.1f} us {ratio:7}"
    return text + (f"   torch{host_us['torch']:6.1f} us" if "torch" in host_us else "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.launches", description=__doc__)
    parser.add_argument("-k", "--filter", default="", help="a regular expression for the names")
    parser.add_argument("--rounds", type=int, default=15, help="0 only counts launches")
    parser.add_argument("--json", type=Path, default=Path("build/launches.json"))
    options = parser.parse_args()
    if importlib.util.find_spec("triton") is None:
        print("Triton is not installed, so launches cannot be counted")
        return
    counter = ctypes.c_long.in_dll(recording.install_driver(), "launches")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # silences the profiler's start and stop logs
    torch.set_num_threads(1)
    rows = []
    for call in (call for call in CALLS if re.search(options.filter, call.name)):
        row: Row = {
            "op": call.name,
            "launches": list_launches(call, loading.load_triton(), lambda: counter.value),
        }
        if options.rounds:
            row["host_us"] = measure_host_microseconds(call, options.rounds)
        rows.append(row)
        print(format_row(row), flush=True)
    write_results(options.json, "cpu", rows)
    print(f"Wrote {options.json}")


if __name__ == "__main__":
    main()
