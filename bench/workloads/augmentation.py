"""Workloads of the image augmentations, which are timed without backward."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import regkernels as rk

from .workload import (
    Workload,
    construct_lazily,
    import_lazily,
    sample_image_and_volume_shapes,
    sample_image_shapes,
)

v2 = import_lazily("torchvision.transforms.v2")
timm_data = import_lazily("timm.data")
timm_erasing = import_lazily("timm.data.random_erasing")
kornia = import_lazily("kornia.augmentation")

IMAGE_OPTIONS: dict[str, Any] = {
    "shape": (64, 3, 224, 224),
    "small_shape": (2, 3, 12, 14),
    "sample_shapes": sample_image_and_volume_shapes,
    "backward": False,
}


def create_labels(x: Tensor) -> Tensor:
    return torch.zeros(x.shape[0], dtype=torch.int64, device=x.device)


def get_half_size(x: Tensor) -> list[int]:
    return [size // 2 for size in x.shape[2:]]


def apply_lerp_mixup(x: Tensor) -> Tensor:
    """Applies Mixup with alpha=1, for which Beta(alpha, alpha) is uniform."""
    lam = torch.rand((), dtype=x.dtype, device=x.device)
    return torch.lerp(x[torch.randperm(len(x), device=x.device)], x, lam)


_v2_mixup = construct_lazily(lambda: v2.MixUp(num_classes=10))
_timm_mixup = construct_lazily(lambda: timm_data.Mixup(1.0, 0.0, num_classes=10))


# The mean area of a Cutout box of half the image size, after clipping at the border.
_CUTOUT_AREA_FRACTION = (7 / 16) ** 2


@functools.cache
def _get_timm_eraser(aspect: float) -> Any:
    """Erases a box of Cutout's shape. timm's default aspect ratios never fit a narrow image."""
    aspect_range = {"min_aspect": aspect, "max_aspect": aspect}
    return timm_erasing.RandomErasing(
        1.0, _CUTOUT_AREA_FRACTION, _CUTOUT_AREA_FRACTION, **aspect_range, device="cpu"
    )


def _apply_timm_cutout(x: Tensor) -> Tensor:
    return _get_timm_eraser(x.shape[2] / x.shape[3])(x)


_v2_cutmix = construct_lazily(lambda: v2.CutMix(num_classes=10))
_timm_cutmix = construct_lazily(lambda: timm_data.Mixup(0.0, 1.0, num_classes=10))
_timm_erase = construct_lazily(lambda: timm_erasing.RandomErasing(0.5, device="cpu"))

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_get_mean_and_std = functools.cache(
    lambda device: torch.tensor([MEAN, STD], device=device).view(2, 3, 1, 1) * 255
)


def augment_like_timm_loader(x: Tensor) -> Tensor:
    """Crops and flips each sample, then normalizes, erases and mixes the batch in place."""
    (height, width), padded = x.shape[2:], F.pad(x, [4] * 4)
    samples = []
    for image, (top, left, flip) in zip(
        padded, torch.randint(9, (len(x), 3)).tolist(), strict=True
    ):
        cropped = image[:, top : top + height, left : left + width]
        samples.append(cropped.flip(2) if flip % 2 else cropped)
    mean, std = _get_mean_and_std(x.device)
    return _timm_mixup(
        _timm_erase(torch.stack(samples).float().sub_(mean).div_(std)), create_labels(x)
    )[0]


@functools.cache
def _get_kornia_pipeline(height: int, width: int) -> Any:
    stages = (
        kornia.RandomCrop((height, width), 4),
        kornia.RandomHorizontalFlip(),
        kornia.Normalize(MEAN, STD),
    )
    return torch.nn.Sequential(*stages, kornia.RandomErasing())


def augment_with_tensor_ops(x: Tensor) -> Tensor:
    """Applies the same augmentations with no Python loop, so that torch.compile supports it."""
    samples, _, height, width = x.shape
    uniforms = torch.rand(8, samples, 1, 1, 1, device=x.device)
    rows, columns = (
        torch.arange(height, device=x.device)[:, None],
        torch.arange(width, device=x.device),
    )
    source_columns = (
        torch.where(uniforms[0] < 0.5, width - 1 - columns, columns) + (uniforms[1] * 9).long()
    )
    padded = F.pad(x, [4] * 4).gather(
        2, (rows + (uniforms[2] * 9).long()).expand(samples, 3, height, width + 8)
    )
    mean, std = torch.tensor([MEAN, STD], device=x.device).view(2, 3, 1, 1) * 255
    y = (padded.gather(3, source_columns.expand(x.shape)) - mean) / std
    half_extent = (0.02 + 0.31 * uniforms[3]).sqrt() / 2 * (uniforms[4] < 0.5)
    y = y.masked_fill(
        ((rows / height - uniforms[5]).abs() < half_extent)
        & ((columns / width - uniforms[6]).abs() < half_extent),
        0,
    )
    return torch.lerp(y.flip(0), y, uniforms[7, 0])


def define_batch_augment(name: str, shape: tuple[int, ...]) -> Workload:
    augment = rk.nn.BatchAugment(MEAN, STD, padding=4, flip=0.5, erase_prob=0.5, mixup_alpha=1.0)
    return Workload(
        name,
        shape,
        (2, 3, 12, 14),
        augment,
        {
            "loop and timm": augment_like_timm_loader,
            "kornia": lambda x: _v2_mixup(
                _get_kornia_pipeline(*x.shape[2:])(x / 255), create_labels(x)
            ),
            "tensor ops": augment_with_tensor_ops,
        },
        lambda rng: sample_image_shapes(rng)[:2],
        memory_bound_baseline=lambda x: x.float(),
        backward=False,
        eager_only=("loop and timm", "kornia"),
        dtypes=(torch.uint8,),
    )


# timm works in place, so it is given a copy.
WORKLOADS = [
    Workload(
        "mixup",
        function=lambda x: rk.mixup(x).x,
        baselines={
            "torchvision": lambda x: _v2_mixup(x, create_labels(x)),
            "timm": lambda x: _timm_mixup(x.clone(), create_labels(x)),
            "lerp": apply_lerp_mixup,
        },
        eager_only=("timm", "torchvision"),
        create_module=lambda x: rk.nn.Mixup(),
        **IMAGE_OPTIONS,
    ),
    Workload(
        "cutout",
        function=lambda x: rk.cutout(x, get_half_size(x)),
        baselines={
            "kornia": construct_lazily(
                lambda: kornia.RandomErasing((_CUTOUT_AREA_FRACTION,) * 2, (1.0, 1.0), p=1.0)
            ),
            "timm": lambda x: _apply_timm_cutout(x.clone()),
        },
        eager_only=("timm", "kornia"),
        create_module=lambda x: rk.nn.Cutout(get_half_size(x)),
        **IMAGE_OPTIONS,
    ),
    Workload(
        "cutout_in_place",
        function=lambda x: rk.cutout(x, get_half_size(x), inplace=True),
        baselines={"timm": _apply_timm_cutout},
        eager_only=("timm",),
        supports_compile=False,
        **IMAGE_OPTIONS,
    ),
    Workload(
        "cutmix",
        function=lambda x: rk.cutmix(x, spatial_dims=x.dim() - 2).x,
        baselines={
            "torchvision": lambda x: _v2_cutmix(x, create_labels(x)),
            "timm": lambda x: _timm_cutmix(x.clone(), create_labels(x)),
        },
        eager_only=("timm", "torchvision"),
        create_module=lambda x: rk.nn.CutMix(spatial_dims=x.dim() - 2),
        **IMAGE_OPTIONS,
    ),
    Workload(
        "random_erase",
        function=lambda x: rk.random_erase(x, spatial_dims=x.dim() - 2),
        baselines={
            "kornia": construct_lazily(lambda: kornia.RandomErasing()),
            "timm": lambda x: _timm_erase(x.clone()),
        },
        eager_only=("timm", "kornia"),
        create_module=lambda x: rk.nn.RandomErasing(spatial_dims=x.dim() - 2),
        **IMAGE_OPTIONS,
    ),
    define_batch_augment("batch_augment", (64, 3, 224, 224)),
    define_batch_augment("batch_augment_cifar", (512, 3, 32, 32)),
]
