"""The full-size models of `bench.gpu_steps`, with their regularizers' rates and their targets."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import regkernels as rk

from . import models
from .models import TransformerSize
from .training import Task, create_training_step
from .workloads.workload import import_lazily

timm, torchvision = import_lazily("timm"), import_lazily("torchvision")

VARIANTS = {
    "none": "the stock model with no regularizer",
    "baseline": "the stock model with its own library's regularizers",
    "rk": "rk.enable() and rk.convert(model)",
    "rk_skip": "the same with skip_dropped=True, for models with stochastic depth",
}
_COMPILED_LAYER_COUNT = 4


class BuildOptions(NamedTuple):
    variant: str
    compiled: bool  # Reduces the layer count, which bounds the compile time.
    dry_run: bool  # Reduces every size, to test the benchmark on a CPU.

    def get_rate(self, p: float) -> float:
        return 0.0 if self.variant == "none" else p


class ModelSpec(NamedTuple):
    build: Callable[[BuildOptions], Task]
    # The eager step time of the last variant, over that of the model with no regularizer.
    max_time_ratio: float | None = None
    variants: tuple[str, ...] = ("none", "baseline", "rk")


def _scale_size(size: TransformerSize, options: BuildOptions, **compiled: int) -> TransformerSize:
    if options.dry_run:
        return TransformerSize(64, 4, 1, 100, batch_size=2, length=32)
    if options.compiled:
        return dataclasses.replace(size, **{"layer_count": _COMPILED_LAYER_COUNT, **compiled})
    return size


def _define_transformer(
    build: Callable[[TransformerSize, float], Task],
    size: TransformerSize,
    max_time_ratio: float | None = None,
    p: float = 0.1,
    **compiled: int,
) -> ModelSpec:
    """`compiled` overrides fields of `size` under torch.compile."""
    return ModelSpec(
        lambda options: build(_scale_size(size, options, **compiled), options.get_rate(p)),
        max_time_ratio,
    )


def _build_encoder(size: TransformerSize, p: float) -> Task:
    x = torch.randn(size.batch_size, size.length, size.width)
    model = models.create_encoder(size, p, "gelu")
    return Task(model, lambda model: model(x).float().square().mean())


def _define_lora(
    size: TransformerSize, ffn_ratio: float, max_time_ratio: float | None = None
) -> ModelSpec:
    def build_task(size: TransformerSize, p: float) -> Task:
        model = models.create_lora_model(size, p, int(ffn_ratio * size.width), size.head_count // 4)
        tokens = models.create_tokens(size)
        return Task(model, lambda model: model(tokens).last_hidden_state.float().square().mean())

    return _define_transformer(build_task, size, max_time_ratio, p=0.05, layer_count=2)


def _create_image_task(model: nn.Module, batch_size: int, options: BuildOptions) -> Task:
    shape = (4, 3, 32, 32) if options.dry_run else (batch_size, 3, 224, 224)
    images = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    model.to(memory_format=torch.channels_last)
    return models.create_classification_task(model, images)


def _define_timm(architecture: str, p: float, max_time_ratio: float | None = None) -> ModelSpec:
    family = architecture.partition("_")[0]
    dry_run_sizes: dict[str, dict[str, object]] = {
        "vit": {"img_size": 32, "embed_dim": 24, "depth": 2},
        "convnext": {"dims": (8, 16, 24, 32), "depths": (1, 1, 1, 1)},
        "swin": {"img_size": 32, "embed_dim": 12, "depths": (1, 1, 1, 1)},
    }

    def build_task(options: BuildOptions) -> Task:
        sizes = dry_run_sizes[family] if options.dry_run else {}
        if options.compiled and family == "vit":
            sizes = {"depth": _COMPILED_LAYER_COUNT, **sizes}
        model = timm.create_model(architecture, drop_path_rate=options.get_rate(p), **sizes)
        return _create_image_task(model, 128, options)

    return ModelSpec(build_task, max_time_ratio, tuple(VARIANTS))


def _build_resnet50(options: BuildOptions) -> Task:
    block_counts = [1, 1, 1, 1] if options.dry_run else [3, 4, 6, 3]
    model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, block_counts)
    block_size = 1 if options.dry_run else 7
    if options.variant == "baseline":
        rk.nn.add_dropblock(model, block_size=block_size, layer=torchvision.ops.DropBlock2d)
    elif options.variant != "none":
        rk.nn.add_dropblock(model, block_size=block_size)
    return _create_image_task(model, 256, options)


_BASE = TransformerSize(768, 12, layer_count=12, vocab_size=30522, batch_size=32, length=512)
_resize_base = functools.partial(dataclasses.replace, _BASE)
_build_bert = functools.partial(models.build_bert, classifier=True)

MODELS = {
    "bert": _define_transformer(_build_bert, _BASE, 0.90),
    "gpt2": _define_transformer(
        models.build_gpt2,
        _resize_base(vocab_size=50304, batch_size=16, length=1024),
        1.0,
        batch_size=4,
    ),
    "encoder": _define_transformer(_build_encoder, _BASE, 1.0),
    "t5": _define_transformer(
        models.build_t5, _resize_base(vocab_size=32128, target_length=128), 1.0
    ),
    "bart": _define_transformer(
        models.build_bart,
        _resize_base(layer_count=6, vocab_size=50304, length=1024, target_length=128),
        1.0,
    ),
    "lora_8b": _define_lora(
        TransformerSize(4096, 32, layer_count=6, vocab_size=32000, batch_size=2, length=2048),
        ffn_ratio=3.5,
        max_time_ratio=0.78,
    ),
    "vit_b": _define_timm("vit_base_patch16_224", 0.4, 0.88),
    "convnext_b": _define_timm("convnext_base", 0.5, 0.85),
    "resnet50": ModelSpec(_build_resnet50, 1.01),
    "swin_s": _define_timm("swin_small_patch4_window7_224", 0.3),
    "bert_short": _define_transformer(_build_bert, _resize_base(length=128)),
    "bert_dense": _define_transformer(functools.partial(_build_bert, padded=False), _BASE),
    "lora_1b": _define_lora(
        TransformerSize(2048, 32, layer_count=16, vocab_size=32000, batch_size=4, length=1024),
        ffn_ratio=4,
    ),
}


def build_step(name: str, options: BuildOptions, device: str) -> Callable[[], Tensor]:
    """The variants "rk" and "rk_skip" must be built and run under `rk.enable()`."""
    torch.manual_seed(0)
    with torch.device(device):
        task = MODELS[name].build(options)
    if options.variant.startswith("rk"):
        rk.convert(task.model, skip_dropped=options.variant == "rk_skip")
    if options.compiled:
        task.model.compile()
    create_optimizer = functools.partial(torch.optim.AdamW, lr=1e-6, fused=True)
    return create_training_step(task, True, create_optimizer)
