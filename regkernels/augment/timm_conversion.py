"""Converts the transforms that `timm.data.create_transform` returns."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .crops import Pad, RandomResizedCrop
from .fitting import CenterCropOrPad, ResizeKeepRatio
from .postprocessing import RandomErasing, ToDtype
from .stage import Stage
from .timm_policies import TimmAugMix, TimmAutoAugment, TimmRandAugment


def _convert_resized_crop(transform: Any) -> Stage:
    mode = "random" if isinstance(transform.interpolation, Sequence) else transform.interpolation
    return RandomResizedCrop(transform.size, transform.scale, transform.ratio, mode)


def _convert_resize_keep_ratio(transform: Any) -> Stage:
    if transform.random_scale_prob or transform.random_aspect_prob:
        raise ValueError(
            "random_scale_prob and random_aspect_prob must be 0, got"
            f" {transform.random_scale_prob} and {transform.random_aspect_prob}"
        )
    return ResizeKeepRatio(transform.size, transform.longest, transform.interpolation)


def _convert_erasing(transform: Any) -> Stage:
    if transform.rand_color or (transform.min_count, transform.max_count) != (1, 1):
        raise ValueError(
            f'mode must be "const" or "pixel" and max_count must be 1, got {transform.mode!r} and'
            f" {transform.max_count}"
        )
    min_log_ratio, max_log_ratio = transform.log_aspect_ratio
    return RandomErasing(
        transform.probability,
        (transform.min_area, transform.max_area),
        (math.exp(min_log_ratio), math.exp(max_log_ratio)),
        "random" if transform.per_pixel else 0.0,
    )


def _get_operation_entries(operations: Sequence[Any]) -> list[tuple[str, float, float]]:
    for operation in operations:
        if type(operation).__module__ != "timm.data.auto_augment":
            raise TypeError(f"each operation must be timm's AugmentOp, got {operation!r}")
    return [(operation.name, operation.prob, operation.magnitude) for operation in operations]


def _get_shared_settings(operations: Sequence[Any]) -> dict[str, Any]:
    settings = [
        {
            "magnitude_std": operation.magnitude_std,
            "magnitude_max": operation.magnitude_max or 10,
            "translate_const": operation.hparams.get("translate_const", 0),
            "translate_pct": operation.hparams.get("translate_pct", 0.45),
            "interpolation": operation.kwargs["resample"],
            "fill": operation.kwargs["fillcolor"],
        }
        for operation in operations
    ]
    if not settings or any(other != settings[0] for other in settings):
        raise ValueError(f"there must be operations, all with equal hparams, got {settings}")
    return settings[0]


def _convert_rand_augment(transform: Any) -> Stage:
    if transform.choice_weights is not None:
        raise ValueError(f"choice_weights must be None, got {transform.choice_weights}")
    entries = _get_operation_entries(transform.ops)
    return TimmRandAugment(entries, transform.num_layers, **_get_shared_settings(transform.ops))


def _convert_auto_augment(transform: Any) -> Stage:
    policy = [_get_operation_entries(sub_policy) for sub_policy in transform.policy]
    operations = [operation for sub_policy in transform.policy for operation in sub_policy]
    return TimmAutoAugment(policy, **_get_shared_settings(operations))


def _convert_augmix(transform: Any) -> Stage:
    entries, settings = _get_operation_entries(transform.ops), _get_shared_settings(transform.ops)
    return TimmAugMix(entries, transform.alpha, transform.width, transform.depth, **settings)


_CONVERTERS: dict[str, Callable[[Any], Stage]] = {
    "AugMixAugment": _convert_augmix,
    "AutoAugment": _convert_auto_augment,
    "CenterCropOrPad": lambda crop: CenterCropOrPad(crop.size, crop.fill, crop.padding_mode),
    "MaybeToTensor": lambda _: ToDtype(torch.get_default_dtype(), scale=True),
    "RandAugment": _convert_rand_augment,
    "RandomErasing": _convert_erasing,
    "RandomResizedCropAndInterpolation": _convert_resized_crop,
    "ResizeKeepRatio": _convert_resize_keep_ratio,
    "ToTensor": lambda transform: ToDtype(transform.dtype),
    "TrimBorder": lambda transform: Pad(-transform.border_size, padding_mode="edge"),
}


def convert_transform(transform: object) -> tuple[Stage, ...] | None:
    """Returns the equivalent stages, or None if the transform's class is unknown."""
    name = type(transform).__name__
    if not type(transform).__module__.startswith("timm.data."):
        return None
    if name == "MaybePILToTensor":
        return ()
    return (_CONVERTERS[name](transform),) if name in _CONVERTERS else None
