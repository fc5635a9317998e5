"""Converts the items of a user's list, such as torchvision and timm transforms, to stages."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch

from . import timm_conversion, torchvision_conversion
from .stage import Stage
from .unfused import Transform, get_qualified_name


class ConvertedPipeline(NamedTuple):
    unfused: tuple[Transform, ...]  # the leading transforms that are called on each image
    stages: tuple[Stage, ...]
    labels: tuple[str, ...]  # each stage's index in the user's list, such as "stages[2][0]"


def _get_composed_items(item: Any) -> Sequence[object] | None:
    """Returns the list inside a regkernels or torchvision `Compose`, otherwise None."""
    if type(item).__name__ != "Compose":
        return None
    if type(item).__module__.startswith("regkernels."):
        return list(item.stages)
    return list(item.transforms) if torchvision_conversion.is_builtin(item) else None


def _flatten_items(items: object, name: str) -> Iterator[tuple[str, object]]:
    """Yields (label, item) for a sequence or a `Compose`, and expands each nested `Compose`."""
    if (composed_items := _get_composed_items(items)) is not None:
        items = composed_items
    if not isinstance(items, Sequence | torch.nn.ModuleList | torch.nn.Sequential):
        raise TypeError(
            f"{name} must be a sequence of stages or a torchvision Compose, got"
            f" {get_qualified_name(items)}"
        )
    for index, item in enumerate(items):
        if _get_composed_items(item) is None:
            yield f"{name}[{index}]", item
        else:
            yield from _flatten_items(item, f"{name}[{index}]")


def _convert_item(item: object, label: str) -> tuple[Stage, ...]:
    if isinstance(item, Stage):
        return (item.simplify(),)
    description = f"{label} ({get_qualified_name(item)}) is not supported"
    for library in (torchvision_conversion, timm_conversion):
        try:
            if (stages := library.convert_transform(item)) is not None:
                return tuple(stage.simplify() for stage in stages)
        except (TypeError, ValueError) as error:
            error_class = TypeError if isinstance(error, TypeError) else ValueError
            raise error_class(f"{description}: {error}") from None
    raise TypeError(
        f"{description} at this index: a transform that has no stage in rk.augment must be a"
        " callable instance at the start of the pipeline's list, where it is called on each image"
    )


def convert_stages(items: object, name: str = "stages") -> tuple[Stage, ...]:
    """Converts a sequence or a `Compose`, flattening nested ones. Errors refer to it as `name`."""
    return tuple(
        stage for label, item in _flatten_items(items, name) for stage in _convert_item(item, label)
    )


def convert_pipeline(items: object) -> ConvertedPipeline:
    """Like `convert_stages`, but keeps the callables without a stage that precede every stage."""
    flattened = list(_flatten_items(items, "stages"))
    unfused_count, stages, labels = 0, list[Stage](), list[str]()
    for index, (label, item) in enumerate(flattened):
        try:
            converted = _convert_item(item, label)
        except (TypeError, ValueError):
            if stages or isinstance(item, Stage) or inspect.isclass(item) or not callable(item):
                raise
            # Earlier no-ops such as ToImage are kept too: they determine this item's input type.
            unfused_count = index + 1
        else:
            stages += converted
            labels += [label] * len(converted)
    unfused = tuple(cast(Transform, item) for _, item in flattened[:unfused_count])
    return ConvertedPipeline(unfused, tuple(stages), tuple(labels))
