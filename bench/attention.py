"""Times attention with dropout on a GPU, beside each of PyTorch's backends with and without it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import regkernels as rk
from regkernels.backends.attention_config import MaskType

from . import cli, measure, timing

RATE = 0.1
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


class Shape(NamedTuple):
    batch_size: int
    head_count: int
    length: int
    width: int
    mask_type: MaskType = "none"
    is_bias_shared: bool = True  # by the batch

    def count_scores(self) -> int:
        return self.batch_size * self.head_count * self.length**2

    def create_inputs(self, device: str) -> list[Tensor]:
        """Returns the query, key and value as a transformer lays them out, and then any mask. A
        boolean mask pads the samples to lengths from the full one down to half."""
        batch_size, head_count, length, width = self[:4]
        create = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
        inputs = [create(batch_size, length, head_count, width).transpose(1, 2) for _ in range(3)]
        if self.mask_type == "bias":
            inputs.append(
                create(1 if self.is_bias_shared else batch_size, head_count, length, length)
            )
        inputs = [tensor.requires_grad_() for tensor in inputs]
        if self.mask_type == "boolean":
            lengths = torch.linspace(length, length // 2, batch_size, device=device)
            visible = torch.arange(length, device=device) < lengths.view(-1, 1, 1, 1)
            inputs.append(visible.repeat(1, 1, length, 1))
        return inputs

    def bind(self, function: Callable[..., Tensor], p: float = RATE) -> Callable[..., Tensor]:
        return functools.partial(function, dropout_p=p, is_causal=self.mask_type == "causal")


SHAPES = {
    "BERT": Shape(32, 12, 512, 64),
    "BERT, padded": Shape(32, 12, 512, 64, "boolean"),
    "BERT, shared bias": Shape(32, 12, 512, 64, "bias"),
    "BERT, bias per sample": Shape(32, 12, 512, 64, "bias", is_bias_shared=False),
    "BERT, padded to 437": Shape(32, 12, 437, 64, "boolean"),
    "GPT-2": Shape(16, 12, 1024, 64, "causal"),
    "ViT": Shape(128, 12, 197, 64),
    "Whisper": Shape(16, 12, 1500, 64),
    "Llama": Shape(4, 32, 4096, 128, "causal"),
}


def run_triton_attention(*inputs: Any, **options: Any) -> Tensor:
    with rk.use_backend("triton"):
        return rk.scaled_dot_product_attention(*inputs, **options)


def run_pytorch_attention(backend: SDPBackend, *inputs: Any, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*inputs, **options)


def get_implementations(shape: Shape, inputs: list[Tensor]) -> dict[str, Callable[..., Tensor]]:
    """Returns the kernel, and each of PyTorch's backends that takes the inputs, at both rates."""
    is_cuda = inputs[0].is_cuda
    implementations = {
        "rk": shape.bind(run_triton_attention if is_cuda else rk.scaled_dot_product_attention)
    }
    for name, backend in (BACKENDS if is_cuda else {"math": SDPBackend.MATH}).items():
        for p in RATE, 0.0:
            function = shape.bind(functools.partial(run_pytorch_attention, backend), p)
            try:
                function(*inputs)
            except RuntimeError:  # "No available kernel"
                continue
            implementations[f"{name} p={p}"] = function
    return implementations


def measure_shape(shape: Shape, device: str, rounds: int) -> dict[str, Any]:
    """Returns microseconds for each pass: the kernel's, and those of PyTorch's best backend."""
    inputs = shape.create_inputs(device)
    implementations = get_implementations(shape, inputs)
    row: dict[str, Any] = {"shape": shape._asdict()}
    for label, has_backward in ("forward", False), ("forward_backward", True):
        calls = {
            name: measure.create_timed_call(function, [inputs], has_backward)
            for name, function in implementations.items()
        }
        timings = timing.time_interleaved(calls, device == "cuda", rounds)
        times = {name: round(result.device * 1e6, 1) for name, result in timings.items()}
        row[label] = {
            "rk": times["rk"],
            "pytorch": min(time for name, time in times.items() if name.endswith(f"={RATE}")),
            "pytorch_no_dropout": min(t for name, t in times.items() if name.endswith("=0.0")),
            "device": times,
            "host": {name: round(result.host * 1e6, 1) for name, result in timings.items()},
        }
    return row


def check_targets(shape: Shape, times: dict[str, float]) -> dict[str, bool]:
    speedup, slowdown = times["pytorch"] / times["rk"], times["rk"] / times["pytorch_no_dropout"]
    min_speedup = 2 if shape.mask_type in ("boolean", "bias") else 1
    return {
        f"{speedup:.2f}x PyTorch's speed with dropout (at least {min_speedup})": speedup
        >= min_speedup,
        f"{slowdown:.2f}x PyTorch's time without dropout (at most 1.1)": slowdown <= 1.1,
    }


def main() -> None:
    options = cli.create_parser("attention", __doc__, rounds=5).parse_args()
    rows = []
    for name, shape in SHAPES.items():
        if options.device == "cpu":  # a dry run
            shape = shape._replace(batch_size=2, head_count=2, length=32)
        row = {"name": name, **measure_shape(shape, options.device, options.rounds)}
        rows.append(row)
        measure.write_results(options.json, options.device, rows)
        for label in "forward", "forward_backward":
            times = {key: row[label][key] for key in ("rk", "pytorch", "pytorch_no_dropout")}
            print(f"{name}, {label}, us: {times}")
        if options.device == "cuda":
            cli.print_target_results(check_targets(shape, times))


if __name__ == "__main__":
    main()
