"""Validates per-sample boxes, keypoints and labels, and restores their classes and dtypes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils import spatial
from .._utils.checks import FLOAT_DTYPES, INDEX_DTYPES, check_no_grad, check_tensor
from ..ops.samples import copy_to_device
from .format_stages import parse_box_format
from .image_formats import convert_labels, is_numpy_array
from .inputs import ValidatedBatch

_CLASS_NAMES = {"boxes": "BoundingBoxes", "keypoints": "KeyPoints"}
_LAST_SIZES = {"boxes": 4, "keypoints": 2}


class Annotations(NamedTuple):
    """The boxes or keypoints of all samples, concatenated."""

    values: Tensor  # float64[K, 4] in XYXY format, or float64[K, 2]
    samples: Tensor  # int64[K]: the sample index of each row
    items: list[Tensor]  # one plain tensor per sample
    originals: Sequence[Any]
    box_format: str = "XYXY"
    is_clamped: bool = False  # whether crops and warps clamp the boxes

    def restore_sample(
        self, sample: int, values: Tensor, size: Sequence[int], box_format: str | None = None
    ) -> Tensor:
        """Gives `values` the dtype, class and metadata of the input, for an image of `size`."""
        dtype, original = self.items[sample].dtype, self.originals[sample]
        values = (values if dtype.is_floating_point else values.round()).to(dtype)
        if not isinstance(original, Tensor) or not spatial.get_tv_tensor_name(original):
            return values
        out = values.as_subclass(type(original))
        vars(out).update(vars(original), canvas_size=tuple(size))
        if box_format is not None:
            vars(out)["format"] = type(vars(original)["format"])[box_format]
        return out


def convert_to_xyxy(boxes: Tensor, box_format: str) -> Tensor:
    if box_format == "XYXY":
        return boxes
    origin, extent = boxes.chunk(2, dim=1)
    origin = origin if box_format == "XYWH" else origin - extent / 2
    return torch.cat([origin, origin + extent], dim=1)


def convert_from_xyxy(boxes: Tensor, box_format: str) -> Tensor:
    if box_format == "XYXY":
        return boxes
    low, high = boxes.chunk(2, dim=1)
    return torch.cat([low if box_format == "XYWH" else (low + high) / 2, high - low], dim=1)


def _check_per_sample(name: str, value: Any, sample_count: int) -> None:
    is_single = isinstance(value, Tensor) and spatial.get_tv_tensor_name(value) is not None
    if is_single or not (isinstance(value, Sequence | Tensor) or is_numpy_array(value)):
        raise TypeError(
            f"{name} must be a list with one item per image, got {type(value).__name__}"
        )
    if not sample_count:
        raise ValueError(f"{name} requires at least one image, got an empty batch")
    if len(value) != sample_count:
        raise ValueError(f"{name} must have the images' {sample_count} samples, got {len(value)}")


def _unwrap_item(name: str, sample: int, item: Any, size: tuple[int, int]) -> Tensor:
    label, last_size = f"{name}[{sample}]", _LAST_SIZES[name]
    if is_numpy_array(item):
        item = convert_labels(item)
    elif isinstance(item, Tensor) and (type_name := spatial.get_tv_tensor_name(item)):
        if type_name != _CLASS_NAMES[name]:
            raise TypeError(f"{label} must be {_CLASS_NAMES[name]} or a tensor, got {type_name}")
        if (canvas_size := tuple(vars(item)["canvas_size"])) != size:
            raise ValueError(
                f"{label}.canvas_size must be its image's size, {size}, got {canvas_size}"
            )
        item = item.as_subclass(Tensor)
    tensor = check_tensor(label, item, (*FLOAT_DTYPES, *INDEX_DTYPES))
    check_no_grad(label, tensor)
    if tensor.dim() == 1 and not tensor.numel():
        return tensor.view(0, last_size)
    if tensor.dim() < 2 or tensor.shape[-1] != last_size or (name == "boxes" and tensor.dim() > 2):
        expected = "(K, 4)" if name == "boxes" else "(K, ..., 2)"
        raise ValueError(f"{label} must have shape {expected}, got {tuple(tensor.shape)}")
    return tensor


def _get_common_value(description: str, values: set[Any]) -> Any:
    if len(values) > 1:
        raise ValueError(
            f"{description} must be equal in all samples, got {sorted(map(str, values))}"
        )
    return values.pop()


def _concatenate_items(name: str, originals: Any, images: ValidatedBatch) -> Annotations:
    items = [_unwrap_item(name, i, item, images.get_size(i)) for i, item in enumerate(originals)]
    device = _get_common_value(f"the device of {name}", {item.device for item in items})
    rows = [item.flatten(0, -2) for item in items]
    counts = torch.tensor([len(item) for item in rows], device="cpu")
    samples = copy_to_device(torch.repeat_interleave(counts), device)
    if len({item.dtype for item in rows}) > 1:
        rows = [item.double() for item in rows]
    return Annotations(torch.cat(rows).double(), samples, items, originals)


def validate_boxes(boxes: Any, images: ValidatedBatch) -> Annotations:
    """A plain tensor or array is in XYXY format."""
    _check_per_sample("boxes", boxes, images.sample_count)
    formats = {parse_box_format("the format of boxes", getattr(b, "format", "XYXY")) for b in boxes}
    box_format = _get_common_value("the format of boxes", formats)
    modes = {getattr(item, "clamping_mode", "hard") is not None for item in boxes}
    is_clamped = _get_common_value("`clamping_mode is not None` for boxes", modes)
    result = _concatenate_items("boxes", boxes, images)
    values = convert_to_xyxy(result.values, box_format)
    return result._replace(values=values, box_format=box_format, is_clamped=is_clamped)


def validate_keypoints(keypoints: Any, images: ValidatedBatch) -> Annotations:
    _check_per_sample("keypoints", keypoints, images.sample_count)
    return _concatenate_items("keypoints", keypoints, images)


def _list_label_tensors(labels: Any) -> Sequence[Any]:
    if isinstance(labels, Mapping):
        return list(labels.values())
    return labels if isinstance(labels, tuple) else [labels]


def check_labels(labels: Any, boxes: Annotations | None) -> None:
    """A sample's labels are a tensor with one row per box, or a tuple or dictionary of those."""
    if boxes is None:
        raise ValueError("labels requires boxes: it has one row for each box")
    _check_per_sample("labels", labels, len(boxes.items))
    for sample, item in enumerate(boxes.items):
        for tensor in _list_label_tensors(labels[sample]):
            if not (isinstance(tensor, Tensor) or is_numpy_array(tensor)):
                raise TypeError(f"labels[{sample}] must be a tensor, got {type(tensor).__name__}")
            if tensor.shape[:1] != item.shape[:1]:
                raise ValueError(
                    f"labels[{sample}] must have one row for each of its {len(item)} boxes, got"
                    f" shape {tuple(tensor.shape)}"
                )


def select_rows(value: Any, indices: Tensor) -> Any:
    """Indexes a tensor or array, or each one in a tuple or dictionary. Keeps `tv_tensors` types."""
    if isinstance(value, Mapping):
        return {name: select_rows(item, indices) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(select_rows(item, indices) for item in value)
    if not isinstance(value, Tensor):
        return value[indices.tolist()]
    plain = value.as_subclass(Tensor)
    out = plain.index_select(0, indices.to(plain.device)).as_subclass(type(value))
    vars(out).update(vars(value))
    return out
