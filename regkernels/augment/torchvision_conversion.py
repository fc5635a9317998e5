"""Converts torchvision's v1 and v2 transforms, and those of its reference training scripts."""

import dataclasses
from typing import Any

import torch

from .fitting import FixedSizeCrop, PadIfSmaller
from .postprocessing import ToDtype
from .stage import Stage
from .unfused import is_v2_transform

_NO_OP_NAMES = ("Identity", "PILToTensor", "ToImage", "ToPureTensor")

# The v1 classes that store their constructor's arguments unchanged, unlike their v2 namesakes.
_RAW_V1_NAMES = ("RandomCrop", "RandomErasing")


def is_builtin(transform: object) -> bool:
    """Returns False for a user's subclass, which can override any behavior."""
    return type(transform).__module__.startswith("torchvision.transforms.")


def _convert_reference_transform(transform: Any) -> tuple[Stage, ...] | None:
    """Users copy these classes from torchvision's repository, so their module is arbitrary."""
    if not isinstance(transform, torch.nn.Module):
        return None
    attributes = {name for name in vars(transform) if not name.startswith("_")} - {"training"}
    match type(transform).__name__, sorted(attributes):
        case "PadIfSmaller", ["fill", "size"] if is_v2_transform(transform):
            return (PadIfSmaller(transform.size, transform.fill),)  # type: ignore[arg-type]
        case "FixedSizeCrop", ["crop_height", "crop_width", "fill", "padding_mode"]:
            size, fill = (transform.crop_height, transform.crop_width), transform.fill
            fills = {"others": fill, "Mask": 0}
            return (FixedSizeCrop(size, fills, transform.padding_mode),)  # type: ignore[arg-type]
    return None


def convert_transform(transform: Any) -> tuple[Stage, ...] | None:
    """Returns the equivalent stages, or None if the transform's class is unknown."""
    if not is_builtin(transform):
        return _convert_reference_transform(transform)
    name = type(transform).__name__
    if name in _NO_OP_NAMES:
        return ()
    if name == "ToTensor":
        return (ToDtype(torch.get_default_dtype(), scale=True),)
    stage_class = Stage.classes_by_name.get("ToDtype" if name == "ConvertImageDtype" else name)
    if stage_class is None:
        return None
    if name in _RAW_V1_NAMES and not is_v2_transform(transform):
        fields = dataclasses.fields(stage_class)
        return (stage_class(**{field.name: getattr(transform, field.name) for field in fields}),)
    return (stage_class.from_torchvision(transform),)
