"""Runs the transforms at the start of a pipeline that have no stage, one image at a time."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .stage import Stage

Transform = Callable[..., Any]


def get_qualified_name(item: object) -> str:
    """Includes the module, because several libraries use the same class names."""
    named = item if inspect.isroutine(item) or inspect.isclass(item) else type(item)
    return f"{getattr(named, '__module__', 'builtins')}.{named.__name__}"


def is_v2_transform(item: object) -> bool:
    """Returns whether `item` follows torchvision's v2 protocol, as user subclasses also do."""
    return any(
        cls.__name__ == "Transform" and cls.__module__.startswith("torchvision.transforms.v2")
        for cls in type(item).__mro__
    )


def format_pipeline(unfused: Sequence[Transform], stages: Sequence[Stage]) -> str:
    lines = [repr(stage) + "," for stage in stages]
    if unfused:
        names = [get_qualified_name(transform) + "," for transform in unfused]
        lines = ["# Not fused: called on each image.", *names, "# Fused.", *lines]
    elif stages:
        lines = ["# Fused.", *lines]
    return "Compose([\n" + "".join(f"    {line}\n" for line in lines) + "])"


def _check_targets_are_supported(transforms: Sequence[Transform], names: Iterable[str]) -> None:
    for name in names:
        for index, transform in enumerate(transforms):
            description = f"stages[{index}] ({get_qualified_name(transform)})"
            if name == "paired_images":
                raise ValueError(
                    f"paired_images is not supported with {description}, which is not fused: its"
                    " geometry cannot be applied without its color changes"
                )
            if name != "labels" and not is_v2_transform(transform):
                raise ValueError(
                    f"{name} is not supported with {description}, which transforms only images:"
                    " subclass torchvision.transforms.v2.Transform or, if it moves no pixels, wrap"
                    " it in v2.Lambda(transform, image_type)"
                )


def _transform_sample(
    transforms: Sequence[Transform], image: object, targets: dict[str, Any]
) -> dict[str, Any]:
    sample = {"image": image, **targets}  # v2 treats the first plain tensor as the image
    has_plain_mask = type(targets.get("mask")) is Tensor
    if "mask" in targets:
        from torchvision import tv_tensors  # already imported, because `transforms` are v2's

        sample["mask"] = tv_tensors.Mask(sample["mask"])
    for transform in transforms:
        if targets and is_v2_transform(transform):
            sample = transform(sample)
        else:
            sample["image"] = transform(sample["image"])
    if has_plain_mask:
        sample["mask"] = sample["mask"].as_subclass(Tensor)
    return sample


def apply_unfused(
    transforms: Sequence[Transform], images: Any, targets: Mapping[str, Any]
) -> tuple[list[Any], dict[str, list[Any]]]:
    """`images` and each value of `targets` have one item per sample, as do the results."""
    _check_targets_are_supported(transforms, targets)
    if not hasattr(images, "__len__") or (isinstance(images, Tensor) and images.dim() < 4):
        raise ValueError(
            "images must be a batch or a list; pass a single sample in a list, got"
            f" {tuple(images.shape) if isinstance(images, Tensor) else get_qualified_name(images)}"
        )
    for name, values in targets.items():
        if len(values) != len(images):
            raise ValueError(f"{name} must have {len(images)} samples, got {len(values)}")
    samples = [
        _transform_sample(transforms, image, {name: targets[name][index] for name in targets})
        for index, image in enumerate(images)
    ]
    new_targets = {name: [sample[name] for sample in samples] for name in targets}
    return [sample["image"] for sample in samples], new_targets
