"""Measures compiled blocks of real models with no regularizer, the baseline's, and regkernels'.

Attention dropout is disabled, because it runs inside a kernel that Inductor does not generate.
"""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import regkernels as rk

from . import cli, timing, traffic, training
from .measure import Row, write_results
from .workloads.workload import import_lazily

torchvision, timm, transformers = map(import_lazily, ("torchvision", "timm", "transformers"))

DROP_RATE, WIDTH, HEAD_COUNT = 0.1, 768, 12
MAX_TRAFFIC_RATIO, MAX_TIME_RATIO = 1.03, 1.05  # Relative to the baseline, and to no regularizer.


class Block(NamedTuple):
    layer: nn.Module
    sample_shape: tuple[int, ...]


def build_bert_layer(p: float) -> Block:
    """BERT layer"""
    rates = {"hidden_dropout_prob": p, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(attn_implementation="sdpa", **rates)
    return Block(transformers.models.bert.modeling_bert.BertLayer(config), (128, WIDTH))


def build_gpt2_layer(p: float) -> Block:
    """GPT-2 layer"""
    config = transformers.GPT2Config(attn_implementation="sdpa", resid_pdrop=p, attn_pdrop=0.0)
    return Block(transformers.models.gpt2.modeling_gpt2.GPT2Block(config, 0), (128, WIDTH))


def build_vit_block(p: float) -> Block:
    """timm's ViT block, with dropout and stochastic depth"""
    layer = timm.models.vision_transformer.Block(WIDTH, HEAD_COUNT, proj_drop=p, drop_path=p)
    return Block(layer, (197, WIDTH))


def build_resnet_block(p: float) -> Block:
    """ResNet-50 block with DropBlock, channels last"""
    model = torchvision.models.resnet.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 2, 1])
    if p:
        rk.nn.add_dropblock(model, 4 * p, layer=torchvision.ops.DropBlock2d)
    return Block(model.layer3[1].to(memory_format=torch.channels_last), (1024, 14, 14))


BLOCKS: dict[str, Callable[[float], Block]] = {
    "bert": build_bert_layer,
    "gpt2": build_gpt2_layer,
    "vit": build_vit_block,
    "resnet": build_resnet_block,
}


def build_variants(name: str, batch_size: int) -> tuple[dict[str, nn.Module], Tensor]:
    unregularized, (layer, shape) = BLOCKS[name](0.0).layer, BLOCKS[name](DROP_RATE)
    x = torch.randn(batch_size, *shape)
    x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
    return {
        "none": unregularized,
        "baseline": layer,
        "rk": rk.convert(copy.deepcopy(layer)),
    }, x.requires_grad_()


def _run_forward(layer: nn.Module, bf16: bool, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16, bf16):
        return layer(x)


def count_traffic(name: str, target: str, batch_size: int = 8, bf16: bool = False) -> Row:
    """Returns Inductor's count of kernels and bytes for `target`. It needs no GPU."""
    layers, x = build_variants(name, batch_size)
    results = {
        variant: traffic.measure_traffic(functools.partial(_run_forward, layer, bf16), x, target)
        for variant, layer in layers.items()
    }
    mask_sizes: list[int] = []
    for module in layers["rk"].modules():
        if isinstance(module, rk.nn.Dropout | rk.nn.DropBlock2d) and module.p:
            module.register_forward_hook(
                lambda _, inputs, out: mask_sizes.append(batch_size * out.numel())
            )
    layers["rk"](x[:1])
    return {
        "block": name,
        "description": f"{BLOCKS[name].__doc__}{', bf16 autocast' * bf16}",
        "target": target,
        "mask_elements": sum(mask_sizes),
        "moved_bytes": {variant: result.moved_bytes for variant, result in results.items()},
        "saved_bytes": {variant: result.saved_bytes for variant, result in results.items()},
        "kernel_count": {variant: result.kernel_count for variant, result in results.items()},
    }


def time_block(name: str, device: str, rounds: int) -> Row:
    """Times the compiled forward and backward passes."""
    with torch.device(device):
        layers, x = build_variants(name, 64 if device == "cuda" else 8)
    calls: dict[str, timing.Call] = {}
    grad = torch.randn_like(x)
    torch.compiler.reset()
    for variant, layer in layers.items():
        compiled, inputs = torch.compile(layer, fullgraph=True), [x, *layer.parameters()]
        calls[variant] = functools.partial(_run_step, compiled, inputs, grad)
    return {
        "block": name,
        "description": BLOCKS[name].__doc__,
        "us": training.time_steps(calls, device, rounds),
    }


def _run_step(layer: Callable[[Tensor], Tensor], inputs: list[Tensor], grad: Tensor) -> object:
    return torch.autograd.grad(layer(inputs[0]), inputs, grad)


def compute_traffic_ratio(row: Row) -> float:
    return row["moved_bytes"]["rk"] / row["moved_bytes"]["baseline"]


def compute_saved_bits(row: Row, variant: str) -> float:
    """Returns the bits saved per mask element, beyond those saved with no regularizer."""
    return 8 * (row["saved_bytes"][variant] - row["saved_bytes"]["none"]) / row["mask_elements"]


def format_row(row: Row) -> str:
    if "us" in row:
        rk_ratio, baseline_ratio = (
            row["us"][variant] / row["us"]["none"] for variant in ("rk", "baseline")
        )
        return f"time {rk_ratio:.3f}x (target {MAX_TIME_RATIO}x; baseline {baseline_ratio:.3f}x)"
    return (
        f"{row['target']}: moves {compute_traffic_ratio(row):.3f}x the baseline's bytes"
        f" (target {MAX_TRAFFIC_RATIO}x),"
        f" saves {compute_saved_bits(row, 'rk'):.2f} bits per element (target 1),"
        f" {row['kernel_count']['rk']} kernels (baseline {row['kernel_count']['baseline']})"
    )


def main() -> None:
    parser = cli.create_parser("fusion", __doc__, rounds=21)
    add = parser.add_argument
    add("--only", choices=BLOCKS, nargs="+", default=BLOCKS)
    add("--parts", choices=["count", "time"], nargs="+", default=["count", "time"])
    options = parser.parse_args()
    timing.keep_freed_memory()
    rows = []
    for name in options.only:
        jobs: list[Callable[[], Row]] = []
        if "count" in options.parts:
            targets = ("cpu", False), ("cuda", False), ("cuda", True)
            jobs += [
                functools.partial(count_traffic, name, target, bf16=bf16)
                for target, bf16 in targets
            ]
        if "time" in options.parts:
            jobs.append(functools.partial(time_block, name, options.device, options.rounds))
        for job in jobs:
            rows.append(job())
            print(f"{rows[-1]['description']}; {format_row(rows[-1])}", flush=True)
            write_results(options.json, options.device, rows)


if __name__ == "__main__":
    main()
