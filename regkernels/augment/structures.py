"""torchvision's calling convention: finds images and targets by type, and keeps the structure.

A column is the batch or list with one item of every sample, such as the value for "boxes" in each
of a list of dictionaries.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._utils import spatial
from ..ops.cross_entropy import mix_targets
from .annotations import select_rows
from .call import Augmented
from .format_stages import SanitizeBoundingBoxes
from .image_formats import GRAY_MODES, is_numpy_array, is_pil_image
from .postprocessing import CutMix, MixingStage
from .stage import Stage

RunStages = Callable[[Any, dict[str, Any]], Augmented]

_ROLES_BY_CLASS = {
    "Image": "x",
    "Video": "x",
    "Mask": "mask",
    "BoundingBoxes": "boxes",
    "KeyPoints": "keypoints",
}


def _get_class_role(value: object) -> str | None:
    """Returns the field of `Augmented` for a `tv_tensors` instance."""
    type_name = spatial.get_tv_tensor_name(value) if isinstance(value, Tensor) else None
    return _ROLES_BY_CLASS.get(type_name or "")


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) or is_numpy_array(value)


def _can_be_image(value: Any) -> bool:
    if role := _get_class_role(value):
        return role == "x"
    return is_pil_image(value) or (_is_array(value) and value.ndim >= 3 - is_numpy_array(value))


def _is_single_image(value: Any) -> bool:
    if is_pil_image(value):
        return True
    is_video = isinstance(value, Tensor) and spatial.get_tv_tensor_name(value) == "Video"
    return _can_be_image(value) and value.ndim <= 3 + is_video


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _is_sample_tuple(value: Any) -> bool:
    """Returns whether `value` is (image, dictionary), rather than a tuple of images."""
    return _is_list(value) and isinstance(value[-1], Mapping) and _can_be_image(value[0])


def is_structure(value: Any) -> bool:
    """Returns whether a call's only positional argument is not simply a batch or list of images."""
    if isinstance(value, Tensor):
        return False
    if _is_list(value):
        return isinstance(value[0], Mapping | list | tuple) or _is_sample_tuple(value)
    return isinstance(value, Mapping) or _is_single_image(value)


def _iterate_values(node: Any) -> Iterator[Any]:
    if isinstance(node, Mapping):
        for value in node.values():
            yield from _iterate_values(value)
    else:
        yield node


def _rebuild_sequence(like: Any, items: Any) -> Any:
    return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)


def _map_columns(function: Callable[[Any], Any], node: Any) -> Any:
    """Returns `node` with each column replaced by `function(column)`."""
    if isinstance(node, Mapping):
        return {name: _map_columns(function, value) for name, value in node.items()}
    if not _is_list(node):
        return function(node)
    if all(isinstance(row, Mapping) for row in node):
        if other := next(([row] for row in node if row.keys() != node[0].keys()), None):
            if not any(_get_class_role(value) for row in node for value in _iterate_values(row)):
                return node
            raise ValueError(
                f"all samples must have the same keys, got {list(node[0])} and {list(other[0])}"
            )
        columns = {name: _map_columns(function, [row[name] for row in node]) for name in node[0]}
        rows = [{name: columns[name][index] for name in row} for index, row in enumerate(node)]
        return _rebuild_sequence(node, rows)
    if _is_list(node[0]) and any(_has_transformed_value(item) for item in node[0]):
        parts = [_map_columns(function, list(column)) for column in zip(*node, strict=True)]
        return _rebuild_sequence(node, map(_rebuild_sequence, node, zip(*parts, strict=True)))
    return function(node)


def _has_transformed_value(node: Any) -> bool:
    return any(_get_class_role(value) or _can_be_image(value) for value in _iterate_values(node))


def _get_example(column: Any) -> Any:
    return column[0] if _is_list(column) else column


def _find_images(examples: Sequence[Any]) -> int:
    """As in torchvision, an `Image` or `Video` takes precedence over a plain tensor."""
    for predicate in (lambda value: _get_class_role(value) == "x"), _can_be_image:
        for index, example in enumerate(examples):
            if predicate(example):
                return index
    names = [type(example).__name__ for example in examples]
    raise TypeError(f"the inputs must contain an image, got {names}")


def _get_image_size(image: Any) -> tuple[int, ...]:
    if is_pil_image(image):
        return image.height, image.width
    return tuple(
        image.shape[-3:-1] if is_numpy_array(image) and image.ndim > 2 else image.shape[-2:]
    )


def _get_role(example: Any, image: Any) -> str | None:
    """Any other array of the image's size is a mask: left unchanged, it would be misaligned."""
    if role := _get_class_role(example):
        return role
    if is_pil_image(example):
        if example.mode in GRAY_MODES and example.mode == getattr(image, "mode", None):
            raise TypeError(
                f"a second PIL image in mode {example.mode!r} can be a mask or an image: wrap it in"
                " tv_tensors.Mask or tv_tensors.Image"
            )
        return "mask" if example.mode in ("P", *GRAY_MODES) else "x"
    if not _is_array(example):
        return None
    if tuple(example.shape[-2:]) == _get_image_size(image):
        return "mask"
    return (
        "x"
        if _can_be_image(example) and _get_image_size(example) == _get_image_size(image)
        else None
    )


def _get_default_labels(sample: Any) -> Any:
    """Returns the second input, or its value for "labels" or else for a key containing "label"."""
    target = sample[1] if isinstance(sample, list | tuple) and len(sample) > 1 else sample
    if isinstance(target, Mapping):
        names = [name for name in target if "label" in str(name).lower()]
        target = target[min(names, key=lambda name: name.lower() != "labels")] if names else None
    if not _is_array(target) or _get_class_role(target):
        raise ValueError(
            'SanitizeBoundingBoxes found no labels in a sample: add the key "labels", or pass a'
            " function or None as labels_getter"
        )
    return target


def _find_labels(stages: Sequence[Stage], first_sample: Any, columns: Sequence[Any]) -> list[int]:
    """Returns the indices of the columns that the stages' `labels_getter` selects."""
    labels: list[Any] = []
    for stage in stages:
        if isinstance(stage, SanitizeBoundingBoxes) and stage.labels_getter is not None:
            getter = stage.labels_getter if callable(stage.labels_getter) else _get_default_labels
            found = getter(first_sample)
            labels += found if isinstance(found, list | tuple) else [found] * (found is not None)
    return [
        index
        for index, column in enumerate(columns)
        if any(label is _get_example(column) for label in labels)
    ]


def _get_first_sample(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {name: _get_first_sample(value) for name, value in node.items()}
    return _get_example(node)


def _find_mixed_labels(
    stages: Sequence[Stage], roles: Sequence[str | None], columns: Sequence[Any]
) -> tuple[int, int] | None:
    """Returns the index of the column that the mixing stage mixes, and its number of classes."""
    stage = next((stage for stage in stages if isinstance(stage, MixingStage)), None)
    if stage is None or (isinstance(stage, CutMix) and "mask" in roles and None not in roles):
        return None
    if len(roles) == 2 and None in roles:
        labels = columns[index := roles.index(None)]
        if isinstance(labels, Tensor) and labels.dim() in (1, 2):
            if num_classes := stage.num_classes or (labels.dim() == 2 and labels.shape[1]):
                return index, num_classes
            raise ValueError(f"{stage.name} requires num_classes to mix class indices, got None")
    raise ValueError(
        f"{stage.name} in torchvision's calling convention requires the images and one tensor of"
        " labels; for other targets call pipeline(images), which returns perm and lam"
    )


def _match_container(output: Any, column: Any) -> Any:
    if not _is_list(column):
        return output
    if isinstance(output, Tensor):
        output = [item.as_subclass(type(output)) for item in output.as_subclass(Tensor).unbind()]
    return _rebuild_sequence(column, output)


def _transform_columns(
    run_stages: RunStages, stages: Sequence[Stage], columns: list[Any], first_sample: Any
) -> list[Any]:
    examples = list(map(_get_example, columns))
    primary = _find_images(examples)
    roles = [
        "x" if index == primary else _get_role(example, examples[primary])
        for index, example in enumerate(examples)
    ]
    mixed_labels = _find_mixed_labels(stages, roles, columns)
    indices = {
        role: [i for i, other in enumerate(roles) if other == role] for role in roles if role
    }
    if len(indices.get("boxes", ())) > 1:
        raise ValueError(
            f"a sample must have at most one BoundingBoxes, got {len(indices['boxes'])}"
        )
    for index in indices["x"]:
        if (size := _get_image_size(examples[index])) != _get_image_size(examples[primary]):
            raise ValueError(
                f"a sample's images must have one size, got {_get_image_size(examples[primary])}"
                f" and {size}; paired_images= accepts another scale"
            )
    label_indices = _find_labels(stages, first_sample, columns) if "boxes" in indices else []
    plain_labels, outputs = [i for i in label_indices if not roles[i]], list(columns)
    # A second image, mask or set of keypoints takes another run, with the same key.
    for run in range(max(map(len, indices.values()))):
        selected = {role: found[min(run, len(found) - 1)] for role, found in indices.items()}
        targets = {role: columns[index] for role, index in selected.items()}
        if plain_labels:
            targets["labels"] = list(zip(*[columns[index] for index in plain_labels], strict=True))
        result = run_stages(targets.pop("x"), targets)
        for role, index in selected.items():
            outputs[index] = _match_container(getattr(result, role), columns[index])
    if mixed_labels:
        index, num_classes = mixed_labels
        outputs[index] = mix_targets(columns[index], result.perm, result.lam, num_classes)
    for position, index in enumerate(plain_labels):
        labels = [row[position] for row in result.labels or ()]
        outputs[index] = _match_container(labels, columns[index])
    for index in label_indices:
        if roles[index] == "keypoints" and examples[index].ndim == 2:
            outputs[index] = list(map(select_rows, outputs[index], result.box_indices or ()))
    return outputs


def transform_structure(
    run_stages: RunStages, stages: Sequence[Stage], inputs: Sequence[Any]
) -> Any:
    """`inputs` are the positional arguments: one sample, or batches and lists of samples."""
    if len(inputs) == 1 and _is_sample_tuple(inputs[0]):
        return _rebuild_sequence(inputs[0], transform_structure(run_stages, stages, inputs[0]))
    values = list(itertools.chain.from_iterable(map(_iterate_values, inputs)))
    candidates = [value for value in values if _can_be_image(_get_example(value))]
    is_single = bool(candidates) and _is_single_image(
        candidates[_find_images(list(map(_get_example, candidates)))]
    )
    nodes = [[node] for node in inputs] if is_single else inputs
    columns: list[Any] = []

    def record_column(column: Any) -> Any:
        columns.append(column)
        return column

    for node in nodes:
        _map_columns(record_column, node)
    first_sample = tuple(map(_get_first_sample, nodes))
    first_sample = first_sample if len(nodes) > 1 else first_sample[0]
    outputs = iter(_transform_columns(run_stages, stages, columns, first_sample))
    results = [_map_columns(lambda _: next(outputs), node) for node in nodes]
    results = [result[0] for result in results] if is_single else results
    return tuple(results) if len(results) > 1 else results[0]
