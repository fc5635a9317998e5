"""Workloads of the fused dropout ops, attention and the loss."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import regkernels as rk

from .masks import apply_torchvision_dropblock
from .workload import Workload, import_lazily, sample_image_shapes, sample_sequence_shapes

timm_mixup = import_lazily("timm.data.mixup")

SEQUENCE_OPTIONS: dict[str, Any] = {
    "shape": (8, 512, 768),
    "small_shape": (2, 8, 64),
    "sample_shapes": sample_sequence_shapes,
}


def compose_dropout_add_norm(norm: Any) -> Any:
    def apply_ops(x: Tensor, residual: Tensor, *affine: Tensor) -> tuple[Tensor, Tensor]:
        summed = residual + F.dropout(x, 0.1)
        return norm(summed, summed.shape[-1:], *affine), summed

    return apply_ops


def define_norm_module(module_class: Any) -> Any:
    def create_module(x: Tensor, residual: Tensor, *affine: Tensor) -> Any:
        module = module_class(x.shape[-1], 0.1)
        for name, tensor in zip(("weight", "bias")[: len(affine)], affine, strict=True):
            delattr(module, name)
            vars(module)[name] = tensor
        return lambda x, residual, *_: module(x, residual)

    return create_module


def create_loss_inputs(shape: Any, create_tensor: Any) -> list[Tensor]:
    logits = create_tensor(shape)
    row_count, class_count = shape
    return [
        logits,
        torch.randint(class_count, (row_count,), device=logits.device),
        torch.arange(row_count, device=logits.device).flip(0),  # timm's permutation.
    ]


def compute_soft_target_loss(logits: Tensor, target: Tensor, perm: Tensor) -> Tensor:
    """Builds the soft targets by scattering into one matrix, which is the fastest method."""
    soft_targets = torch.zeros_like(logits).scatter_(1, target[:, None], 0.7)
    soft_targets.scatter_add_(1, target[perm, None], torch.full_like(logits[:, :1], 0.3))
    return F.cross_entropy(logits, soft_targets, label_smoothing=0.1)


def define_unmixed_loss(name: str, shape: tuple[int, ...], layouts: tuple[str, ...]) -> Workload:
    def create_inputs(shape: tuple[int, ...], create_tensor: Callable[..., Tensor]) -> list[Tensor]:
        logits = create_tensor(shape)
        return [logits, torch.randint(shape[1], (shape[0], *shape[2:]), device=logits.device)]

    return Workload(
        name,
        shape,
        (),
        rk.cross_entropy,
        {"torch": F.cross_entropy},
        lambda rng: [],
        create_inputs=create_inputs,
        layouts=layouts,
        is_memory_bound=False,
        large_batch_factor=1,
        has_other_inputs=False,
    )


def define_mixed_loss(name: str, shape: tuple[int, int], **options: Any) -> Workload:
    return Workload(
        name,
        shape,
        (10, 100),
        lambda x, target, perm: rk.cross_entropy(
            x, target, perm=perm, lam=0.7, label_smoothing=0.1
        ),
        {"torch": compute_soft_target_loss},
        lambda rng: [
            (rng.randint(30, 300), 2 * rng.randint(500, 3000) + 1),
            (rng.randint(9000, 30000), 10),
        ],
        create_module=lambda *_: functools.partial(
            rk.nn.CrossEntropyLoss(label_smoothing=0.1), lam=0.7
        ),
        create_inputs=create_loss_inputs,
        layouts=("strided",),
        **options,
    )


WORKLOADS = [
    Workload(
        "dropout_add",
        function=lambda x, residual: rk.dropout_add(x, residual, 0.1),
        baselines={"torch": lambda x, residual: residual + F.dropout(x, 0.1)},
        create_module=lambda *_: rk.nn.DropoutAdd(0.1),
        create_inputs=lambda shape, create_tensor: [create_tensor(shape), create_tensor(shape)],
        memory_bound_baseline=lambda x, residual: torch.add(residual, x, alpha=1.1),
        **SEQUENCE_OPTIONS,
    ),
    Workload(
        "activation_dropout",
        function=lambda x: rk.activation_dropout(x, 0.1),
        baselines={"torch": lambda x: F.dropout(F.gelu(x), 0.1)},
        create_module=lambda x: rk.nn.ActivationDropout(0.1),
        memory_bound_baseline=torch.relu,
        **SEQUENCE_OPTIONS,
    ),
    Workload(
        "dropout_add_layer_norm",
        function=lambda x, residual, weight, bias: rk.dropout_add_layer_norm(
            x, residual, weight, bias, 0.1
        ),
        baselines={"torch": compose_dropout_add_norm(F.layer_norm)},
        create_module=define_norm_module(rk.nn.DropoutAddLayerNorm),
        create_inputs=lambda shape, create_tensor: [
            create_tensor(shape),
            create_tensor(shape),
            create_tensor(shape[-1:]),
            create_tensor(shape[-1:]),
        ],
        memory_bound_baseline=lambda x, residual, *_: (x * 1.1, residual.relu()),
        layouts=("strided",),
        **SEQUENCE_OPTIONS,
    ),
    Workload(
        "dropout_add_rms_norm",
        function=lambda x, residual, weight: rk.dropout_add_rms_norm(x, residual, weight, 0.1),
        baselines={"torch": compose_dropout_add_norm(F.rms_norm)},
        create_module=define_norm_module(rk.nn.DropoutAddRMSNorm),
        create_inputs=lambda shape, create_tensor: [
            create_tensor(shape),
            create_tensor(shape),
            create_tensor(shape[-1:]),
        ],
        memory_bound_baseline=lambda x, residual, *_: (x * 1.1, residual.relu()),
        layouts=("strided",),
        **SEQUENCE_OPTIONS,
    ),
    Workload(
        "relu_dropblock_add",
        (16, 1024, 14, 14),
        (2, 2, 14, 14),
        lambda x, residual: rk.dropblock(x, 0.1, 7, relu=True, residual=residual),
        {"torchvision": lambda x, residual: residual + apply_torchvision_dropblock(x.relu())},
        sample_image_shapes,
        create_inputs=lambda shape, create_tensor: [create_tensor(shape), create_tensor(shape)],
        memory_bound_baseline=lambda x, residual: torch.add(residual, x, alpha=1.1),
    ),
    Workload(
        "attention",
        (8, 12, 256, 64),
        (1, 2, 16, 32),
        lambda q, k, v: rk.scaled_dot_product_attention(q, k, v, dropout_p=0.1),
        {"torch": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)},
        lambda rng: [
            (rng.randint(2, 6), rng.randint(3, 8), 2 * rng.randint(50, 150) + 1, 48),
            (1, 2, rng.randint(1000, 2000), 64),
        ],
        create_inputs=lambda shape, create_tensor: [create_tensor(shape) for _ in range(3)],
        memory_bound_baseline=F.scaled_dot_product_attention,
        is_memory_bound=False,
        layouts=("strided",),
        large_batch_factor=3,
    ),
    Workload(
        "mix_targets",
        (256, 1000),
        (10, 100),
        lambda x, target, perm: rk.mix_targets(target, perm, 0.7, x.shape[1], 0.1),
        {"timm": lambda x, target, perm: timm_mixup.mixup_target(target, x.shape[1], 0.7, 0.1)},
        lambda rng: [(rng.randint(30, 300), 2 * rng.randint(500, 3000) + 1)],
        create_inputs=create_loss_inputs,
        is_memory_bound=False,
        backward=False,
        dtypes=(torch.float32,),
        layouts=(),
    ),
    define_mixed_loss("cross_entropy", (256, 1000)),
    define_unmixed_loss("cross_entropy_pixels", (8, 21, 256, 256), layouts=("channels_last",)),
    define_unmixed_loss("cross_entropy_narrow", (65536, 2), layouts=()),
    define_mixed_loss(
        "cross_entropy_wide", (2048, 32000), large_batch_factor=1, has_other_inputs=False
    ),
]
