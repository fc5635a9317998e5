"""Validates a pipeline's images, masks and paired images, and views each sample as T, C, H, W."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _image_lists
from .._dispatch.operator import can_bypass_dispatcher
from .._signature import get_requires_grad_if_plain
from .._utils import spatial
from .._utils.checks import (
    FLOAT_DTYPES,
    IMAGE_DTYPES,
    INDEX_DTYPES,
    check_integer,
    check_no_grad,
    check_tensor,
)
from ..ops.augment import MAX_CHANNELS, check_not_mask
from ..ops.samples import Samples
from .image_formats import convert_image, convert_labels, is_numpy_array, is_pil_image

MAX_SAMPLES = 2**24
MASK_DTYPES = (*INDEX_DTYPES, torch.uint16, torch.bool, *FLOAT_DTYPES)
_PIXEL_DTYPES = (*IMAGE_DTYPES, torch.uint16)

# The CPU kernel reads all the memory that a row spans, so rows with larger strides are copied.
_MAX_COLUMN_STRIDE = 4

Batch = Any  # a batched tensor or array, or a sequence of tensors, arrays or PIL images
Sizes = list[tuple[int, int]]


class ValidatedBatch(NamedTuple):
    samples: Samples
    sizes: Sizes  # one per sample, or a single size if all are equal
    leading_shapes: list[tuple[int, ...]]  # the distinct shapes before a sample's height and width
    example: Any  # the batch or the first list item, as it was given
    max_column_stride: int
    sample_count: int
    device: torch.device

    def get_size(self, sample: int) -> tuple[int, int]:
        return self.sizes[sample % len(self.sizes)]

    def restore_class(self, out: Tensor) -> Tensor:
        is_tensor = isinstance(self.example, Tensor)
        return spatial.restore_tv_tensor_type(out, self.example) if is_tensor else out


def _get_unwrapper(
    name: str, example: object, convert: Callable[[Any], Tensor]
) -> Callable[[Any], Tensor]:
    """Returns the function that gives a plain tensor for the items of `example`'s class."""
    if is_pil_image(example) or is_numpy_array(example):
        return convert
    if not isinstance(example, Tensor):
        raise TypeError(
            f"{name} must be tensors, NumPy arrays or PIL images, got {type(example).__name__}"
        )
    if name == "images":
        check_not_mask(name, example)
    if (type_name := spatial.get_tv_tensor_name(example)) is None:
        return lambda item: item
    if type_name not in ("Image", "Video", "Mask"):
        raise TypeError(f"{name} must contain pixel data, got tv_tensors.{type_name}")
    return lambda item: item.as_subclass(Tensor)


def _to_plain_tensors(
    name: str, items: list[Any], convert: Callable[[Any], Tensor]
) -> list[Tensor]:
    """Does no work in Python for each item if all are plain tensors already."""
    if set(map(type, items)) != {Tensor}:
        examples = {type(item): item for item in items}
        unwrappers = {cls: _get_unwrapper(name, item, convert) for cls, item in examples.items()}
        items = [unwrappers[type(item)](item) for item in items]
    if get_requires_grad_if_plain(tuple(items)) is False and can_bypass_dispatcher():
        return items
    for item in items:
        check_no_grad(name, item)
    items = [item.resolve_neg() for item in items]
    for item in items:
        if not can_bypass_dispatcher(item):
            raise TypeError(
                f"{name} must be plain tensors with storage, outside any tracer or dispatch mode,"
                f" got {type(item).__name__} on {item.device}"
            )
    return items


def _validate_batch(
    name: str,
    batch: Batch,
    dtypes: Sequence[torch.dtype],
    sample_ranks: range,
    convert: Callable[[Any], Tensor],
    can_differ: Callable[[Tensor, Tensor], bool],
) -> ValidatedBatch:
    """`can_differ` decides whether two list items may have different leading shapes."""
    is_list = isinstance(batch, Sequence)
    if not (originals := list(batch) if is_list else [batch]):
        raise ValueError(f"{name} must not be an empty list")
    items = _to_plain_tensors(name, originals, convert)
    first, batch_dims = check_tensor(name, items[0], dtypes), int(not is_list)
    if first.dim() - batch_dims not in sample_ranks:
        advice = "" if is_list else " in a batch; pass a single sample in a list"
        raise ValueError(
            f"each sample of {name} must have {sample_ranks[0]} to {sample_ranks[-1]} dimensions,"
            f" got {tuple(first.shape[batch_dims:])}{advice}"
        )
    sizes, distinct_indices, max_column_stride = _image_lists.describe_images(items)
    for item in (items[index] for index in distinct_indices[1:]):
        is_similar = (item.dtype, item.device, item.dim()) == (
            first.dtype,
            first.device,
            first.dim(),
        )
        if not (is_similar and can_differ(first, item)):
            is_gray_and_rgb = is_similar and _is_gray_and_rgb(first, item) and name != "mask"
            raise ValueError(
                f"{name} must differ only in height and width, got {tuple(first.shape)} in"
                f" {first.dtype} on {first.device} and {tuple(item.shape)} in {item.dtype} on"
                f" {item.device}{'; add the RGB stage' if is_gray_and_rgb else ''}"
            )
    sample_count = len(items) if is_list else first.shape[0]
    check_integer("the number of samples", sample_count, 0, MAX_SAMPLES)
    leading_shapes = [tuple(items[index].shape)[batch_dims:-2] for index in distinct_indices]
    for _ in range(0 if is_list else 5 - first.dim()):
        first = first.unsqueeze(1)
    return ValidatedBatch(
        samples=Samples(items, (1, 1, *leading_shapes[0])[-2:]) if is_list else Samples(first),
        sizes=sizes[:1] if sizes.count(sizes[0]) == len(sizes) else sizes,
        leading_shapes=leading_shapes,
        example=originals[0],
        max_column_stride=max_column_stride,
        sample_count=sample_count,
        device=first.device,
    )


def _is_gray_and_rgb(a: Tensor, b: Tensor) -> bool:
    return a.dim() > 2 and a.shape[:-3] == b.shape[:-3] and {a.shape[-3], b.shape[-3]} == {1, 3}


def expand_channels(samples: Samples, channel_count: int) -> Samples:
    """Broadcasts a single channel to `channel_count`."""
    if not isinstance(samples.items, Tensor):
        return Samples(samples.items, (samples.leading_shape[0], channel_count))
    if samples.items.shape[2] == channel_count:
        return samples
    return Samples(samples.items.expand(-1, -1, channel_count, -1, -1))


def _validate_pixels(name: str, batch: Batch, min_rank: int, to_rgb: bool) -> ValidatedBatch:
    convert = functools.partial(convert_image, to_rgb=to_rgb)
    can_differ = _is_gray_and_rgb if to_rgb else lambda *_: False
    images = _validate_batch(name, batch, _PIXEL_DTYPES, range(min_rank, 5), convert, can_differ)
    frame_count, channel_count, *size = shape = images.samples.first.shape[-4:]
    is_plain = isinstance(images.example, Tensor) and not spatial.get_tv_tensor_name(images.example)
    is_interleaved = is_plain and spatial.is_likely_nhwc(shape)
    if not 1 <= channel_count <= MAX_CHANNELS or is_interleaved or not frame_count:
        advice = ". For H, W, C use permute(2, 0, 1), which does not copy"
        raise ValueError(
            f"each sample of {name} must be C, H, W or T, C, H, W with 1 to {MAX_CHANNELS} channels"
            f" and T >= 1, got {(*images.leading_shapes[0], *size)}"
            + (advice if is_plain else ". A NumPy array is read as H, W or H, W, C")
        )
    if to_rgb and channel_count == 1 and (name == "images" or len(images.leading_shapes) > 1):
        return images._replace(samples=expand_channels(images.samples, 3))
    return images


def validate_images(images: Batch, to_rgb: bool) -> ValidatedBatch:
    """With `to_rgb`, a list may mix gray and RGB images, and gray images get three channels."""
    if isinstance(images, Tensor):
        spatial.check_is_batch(images)
    return _validate_pixels("images", images, 3, to_rgb)


def _check_matches_images(name: str, batch: ValidatedBatch, images: ValidatedBatch) -> None:
    if batch.sample_count != images.sample_count:
        raise ValueError(
            f"{name} must have the images' {images.sample_count} samples, got {batch.sample_count}"
        )
    if batch.device != images.device:
        raise ValueError(f"{name} must be on {images.device}, got {batch.device}")


def _find_size_mismatch(batch: ValidatedBatch, images: ValidatedBatch, scale: int) -> str | None:
    expected = images.sizes if scale == 1 else [(h * scale, w * scale) for h, w in images.sizes]
    if batch.sizes == expected:
        return None
    samples = range(max(batch.sample_count, 1))
    index = next(i for i in samples if batch.get_size(i) != expected[i % len(expected)])
    return f"{batch.get_size(index)} for image {index} of size {images.get_size(index)}"


def validate_masks(masks: Batch, images: ValidatedBatch) -> ValidatedBatch:
    """Each sample of the result has one frame: a video's frames become channels.

    Instance masks K, H, W in a list may differ in K.
    """
    batch = _validate_batch(
        "mask", masks, MASK_DTYPES, range(2, 5), convert_labels, lambda first, _: first.dim() == 3
    )
    _check_matches_images("mask", batch, images)
    if mismatch := _find_size_mismatch(batch, images, 1):
        raise ValueError(f"mask must match the images in their sizes, got {mismatch}")
    if len(leading_shape := batch.leading_shapes[0]) < 2:
        return batch
    samples = batch.samples.map(lambda item: item.flatten(-4, -3).unsqueeze(-4))
    return batch._replace(samples=Samples(samples.items, (1, math.prod(leading_shape))))


def validate_paired_images(
    paired_images: Batch, images: ValidatedBatch, to_rgb: bool
) -> tuple[ValidatedBatch, int]:
    """Also returns the ratio of their sides to the images' sides."""
    batch = _validate_pixels("paired_images", paired_images, 2, to_rgb)
    _check_matches_images("paired_images", batch, images)
    scale = max(batch.sizes[0][0] // max(images.sizes[0][0], 1), 1)
    if mismatch := _find_size_mismatch(batch, images, scale):
        raise ValueError(
            f"paired_images must have the images' sizes times one integer, got {mismatch}"
        )
    return batch, scale


def prepare_for_kernels(images: ValidatedBatch, channel_count: int) -> Samples:
    """Expands one channel to `channel_count`, and copies images with a large column stride."""
    samples = images.samples
    if images.max_column_stride > _MAX_COLUMN_STRIDE:

        def compact_item(item: Tensor) -> Tensor:
            max_stride = max(item.shape[-3] if item.dim() > 2 else 1, _MAX_COLUMN_STRIDE)
            return item.contiguous() if item.stride(-1) > max_stride else item

        samples = samples.map(compact_item)
    return expand_channels(samples, channel_count)
