"""Times training steps of small models with no regularizer, the baseline's, and regkernels'.

The last is the baseline's model under `rk.enable()` and `rk.convert(model, skip_dropped=True)`.
"""

import contextlib
import copy
import dataclasses
import functools
import io
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import regkernels as rk

from . import cli, models, timing, training
from .measure import Row, write_results
from .step_targets import DROPOUT_RATE, check_targets
from .training import Task
from .workloads.workload import import_lazily

torchvision, timm = import_lazily("torchvision"), import_lazily("timm")

_IMAGE_SIZE = 96
_LANGUAGE_MODEL_SIZE = models.TransformerSize(
    width=512, head_count=8, layer_count=2, vocab_size=1000, batch_size=4, length=256
)


class StepBenchmark(NamedTuple):
    description: str
    variants: dict[str, Task]  # "none", "baseline", and "rk", which is not yet converted.
    max_time_ratio: float = 1.0  # The target for "rk" over "none".


def _create_tasks(variants: dict[str, nn.Module], x: Tensor) -> dict[str, Task]:
    return {name: models.create_classification_task(model, x) for name, model in variants.items()}


def build_resnet50(batch_scale: int) -> StepBenchmark:
    model = torchvision.models.resnet50()
    variants = {
        "none": model,
        "baseline": rk.nn.add_dropblock(copy.deepcopy(model), layer=torchvision.ops.DropBlock2d),
        "rk": rk.nn.add_dropblock(copy.deepcopy(model)),
    }
    tasks = _create_tasks(variants, torch.randn(8 * batch_scale, 3, 224, 224))
    return StepBenchmark("ResNet-50 with DropBlock, 8x3x224x224", tasks, 1.01)


def build_mlp(batch_scale: int) -> StepBenchmark:
    def create_model(dropout: Callable[[], nn.Module]) -> nn.Module:
        hidden = [nn.Sequential(nn.Linear(n, 2048), nn.ReLU(), dropout()) for n in (784, 2048)]
        return nn.Sequential(*hidden, nn.Linear(2048, 10))

    layers = {"none": nn.Identity, "baseline": nn.Dropout, "rk": nn.Dropout}
    variants = {name: create_model(layer) for name, layer in layers.items()}
    tasks = _create_tasks(variants, torch.randn(256 * batch_scale, 784))
    return StepBenchmark("MLP 784-2048-2048-10, dropout 0.5, batch 256", tasks)


def _define_language_model(
    description: str,
    build: Callable[..., Task],
    layer_count: int = 2,
    max_time_ratio: float = 1.0,
    **options: str,
) -> Callable[[int], StepBenchmark]:
    def build_benchmark(batch_scale: int) -> StepBenchmark:
        batch_size = batch_scale * _LANGUAGE_MODEL_SIZE.batch_size
        size = dataclasses.replace(
            _LANGUAGE_MODEL_SIZE, layer_count=layer_count, batch_size=batch_size
        )
        none, baseline = (build(size, p, **options) for p in (0.0, DROPOUT_RATE))
        none.model.load_state_dict(baseline.model.state_dict())
        converted = baseline._replace(model=copy.deepcopy(baseline.model))
        variants = {"none": none, "baseline": baseline, "rk": converted}
        return StepBenchmark(description, variants, max_time_ratio)

    return build_benchmark


def _create_torchvision_convnext(p: float) -> nn.Module:
    stage = torchvision.models.convnext.CNBlockConfig
    stages = [stage(64, 128, 2), stage(128, 256, 2), stage(256, 512, 6), stage(512, None, 2)]
    return torchvision.models.ConvNeXt(stages, p, num_classes=10)


def _create_torchvision_swin(p: float) -> nn.Module:
    return torchvision.models.SwinTransformer(
        patch_size=[4, 4],
        embed_dim=64,
        depths=[2, 2, 6, 2],
        num_heads=[2, 4, 8, 16],
        window_size=[3, 3],
        stochastic_depth_prob=p,
        num_classes=10,
    )


def _create_timm_model(name: str, p: float, **options: object) -> nn.Module:
    return timm.create_model(name, num_classes=10, drop_path_rate=p, **options)


def _define_vision_model(
    description: str,
    create_model: Callable[[float], nn.Module],
    p: float = 0.5,
    max_time_ratio: float = 0.85,
) -> Callable[[int], StepBenchmark]:
    """The blocks' rates of stochastic depth increase linearly from 0 to `p`."""

    def build_benchmark(batch_scale: int) -> StepBenchmark:
        variants = {"none": create_model(0.0), "baseline": create_model(p), "rk": create_model(p)}
        images = torch.randn(64 * batch_scale, 3, _IMAGE_SIZE, _IMAGE_SIZE)
        tasks = _create_tasks(variants, images)
        return StepBenchmark(f"{description}, depth rate {p}", tasks, max_time_ratio)

    return build_benchmark


STEPS: dict[str, Callable[[int], StepBenchmark]] = {
    "bert": _define_language_model("BERT, with padding", models.build_bert, max_time_ratio=0.98),
    "gpt2": _define_language_model("GPT-2", models.build_gpt2),
    "t5": _define_language_model("T5, with padding", models.build_t5, 1),
    "t5_gelu": _define_language_model(
        "T5 1.1 (gated GELU), with padding", models.build_t5, 1, feed_forward="gated-gelu"
    ),
    "bart": _define_language_model("BART, with padding", models.build_bart, 1),
    "whisper": _define_language_model("Whisper", models.build_whisper, 1),
    "nanogpt": _define_language_model("nanoGPT-style GPT", models.build_nanogpt),
    "encoder": _define_language_model("`nn.TransformerEncoder`", models.build_encoder),
    "encoder_gelu": _define_language_model(
        "`nn.TransformerEncoder` with GELU", models.build_encoder, activation="gelu"
    ),
    "vit": _define_vision_model(
        "timm's ViT-Tiny",
        functools.partial(_create_timm_model, "vit_tiny_patch16_224", img_size=_IMAGE_SIZE),
        p=0.4,
        max_time_ratio=0.88,
    ),
    "convnext": _define_vision_model(
        "timm's ConvNeXt-Pico", functools.partial(_create_timm_model, "convnext_pico")
    ),
    "swin": _define_vision_model(
        "timm's Swin, width 64",
        functools.partial(
            _create_timm_model,
            "swin_tiny_patch4_window7_224",
            img_size=_IMAGE_SIZE,
            window_size=3,
            embed_dim=64,
            num_heads=(2, 4, 8, 16),
        ),
    ),
    "vision_convnext": _define_vision_model(
        "torchvision's ConvNeXt, width 64", _create_torchvision_convnext
    ),
    "vision_swin": _define_vision_model("torchvision's Swin, width 64", _create_torchvision_swin),
    "resnet50": build_resnet50,
    "mlp": build_mlp,
}


class _LossModule(nn.Module):
    """Presents a task to `rk.explain` as a module with no arguments."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self.compute_loss = task

    def forward(self) -> Tensor:
        return self.compute_loss(self.model)


def _count_random_calls(task: Task) -> Row:
    with contextlib.redirect_stdout(io.StringIO()):
        calls = rk.explain(_LossModule(task)).calls
    return {"call_count": len(calls), "rk_call_count": sum(call.ours for call in calls)}


def measure_step(
    name: str, device: str = "cpu", rounds: int = 21, compiled: bool = False, autocast: bool = False
) -> Row:
    batch_scale = 8 if device == "cuda" else 1
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device(device):
        description, tasks, max_time_ratio = STEPS[name](batch_scale)
    rk.convert(tasks["rk"].model, skip_dropped=True)
    if compiled:
        del tasks["none"]
        for task in tasks.values():
            task.model.compile(fullgraph=True)
    steps = {key: training.create_training_step(task, autocast) for key, task in tasks.items()}
    contexts: timing.Contexts = {"rk": training.enable_regkernels}
    us, saved_bytes = training.time_steps(steps, device, rounds, contexts), {}
    for variant, step in steps.items():
        with contexts.get(variant, contextlib.nullcontext)():
            saved_bytes[variant] = timing.measure_saved_bytes(step)
    with training.enable_regkernels():
        call_counts = _count_random_calls(tasks["rk"])
    return {
        "step": name,
        "description": description + ", bf16 autocast" * autocast,
        "compiled": compiled,
        "batch_scale": batch_scale,
        "max_time_ratio": max_time_ratio,
        "us": us,
        "saved_bytes": saved_bytes,
        **call_counts,
    }


def main() -> None:
    parser = cli.create_parser("steps", __doc__, rounds=21)
    parser.add_argument("--only", choices=STEPS, nargs="+", default=STEPS)
    parser.add_argument("--compile", action="store_true", help="run each model under torch.compile")
    parser.add_argument("--autocast", action="store_true", help="use bfloat16 autocast")
    options = parser.parse_args()
    timing.keep_freed_memory()
    rows = []
    for name in options.only:
        row = measure_step(name, options.device, options.rounds, options.compile, options.autocast)
        rows.append(row)
        training.print_steps(row["description"], row["us"], row["saved_bytes"])
        cli.print_target_results(check_targets(row))
        write_results(options.json, options.device, rows)


if __name__ == "__main__":
    main()
