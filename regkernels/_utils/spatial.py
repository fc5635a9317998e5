"""Identifies the spatial axes of an input to a box op. An ambiguous shape raises ValueError."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .checks import check_integer, may_overlap

_CHANNEL_COUNTS = (1, 3, 4)


class BatchLayout(NamedTuple):
    """Maps an input to the layout that the kernels require: N, C and `spatial` spatial axes."""

    spatial: int
    is_unbatched: bool  # The input has no batch axis.
    frames: int  # The product of the sizes between N and C. Frames share their sample's boxes.

    def to_batch(self, x: Tensor) -> Tensor:
        """Reshapes `x` to the kernels' layout. The result is a view if the strides allow it."""
        if type(x) is Tensor and x.dim() == self.spatial + 2:
            return x
        x = x.as_subclass(Tensor) if get_tv_tensor_name(x) else x
        x = x.unsqueeze(0) if self.is_unbatched else x
        x = x.unsqueeze(1) if x.dim() == self.spatial + 1 else x  # A mask has no C axis.
        return x if x.dim() == self.spatial + 2 else x.flatten(1, -self.spatial - 1)

    def from_batch(self, out: Tensor, x: Tensor, inplace: bool) -> Tensor:
        """Converts the output for `to_batch(x)` back to the shape and type of `x`."""
        if inplace:
            is_copy = x.dim() + self.is_unbatched > self.spatial + 2 and not may_overlap(x, out)
            return x.copy_(out.reshape(x.shape)) if is_copy else x
        out = out if out.dim() == x.dim() and not self.is_unbatched else out.reshape(x.shape)
        return restore_tv_tensor_type(out, x)


def get_tv_tensor_name(x: Tensor) -> str | None:
    """Returns the name of the `torchvision.tv_tensors` class of `x`, or None."""
    if type(x) is Tensor:
        return None
    for cls in type(x).__mro__:
        if cls.__module__.startswith("torchvision.tv_tensors."):
            return cls.__name__
    return None


def restore_tv_tensor_type(out: Tensor, x: Tensor) -> Tensor:
    return out.as_subclass(type(x)) if get_tv_tensor_name(x) else out


def _is_unbatched(x: Tensor) -> bool:
    type_name = get_tv_tensor_name(x)
    if type_name not in (None, "Image", "Video", "Mask"):
        raise TypeError(f"x must be a tensor, Image, Video or Mask, got {type_name}")
    return (type_name == "Image" and x.dim() == 3) or (type_name == "Video" and x.dim() == 4)


def check_is_batch(x: Tensor) -> None:
    if _is_unbatched(x):
        raise ValueError(
            f"x must be a batch to mix, got one {get_tv_tensor_name(x)}, {tuple(x.shape)}"
        )


def is_likely_nhwc(shape: Sequence[int]) -> bool:
    """Returns whether a 4-D `shape` is more likely to be N, H, W, C than N, C, H, W."""
    _, second, third, last = shape
    return (
        any(last == count for count in _CHANNEL_COUNTS)
        and second > _CHANNEL_COUNTS[-1]
        and third != last
    )


def check_spatial_dims(spatial_dims: int | None) -> int | None:
    return None if spatial_dims is None else check_integer("spatial_dims", spatial_dims, 1, 3)


def get_batch_layout(x: Tensor, spatial_dims: int | None) -> BatchLayout:
    """Treats the last `spatial_dims` axes as spatial. If that is None, `x` must be N, C, H, W or a
    `tv_tensors` type."""
    shape, type_name, spatial = (
        tuple(x.shape),
        get_tv_tensor_name(x),
        check_spatial_dims(spatial_dims),
    )
    if spatial is None:
        if type_name is None and (len(shape) != 4 or is_likely_nhwc(shape)):
            raise ValueError(
                f"x must have shape (N, C, H, W) when spatial_dims is None, got {shape}; set"
                " spatial_dims to the number of trailing spatial axes, add a batch axis to a single"
                " image, or permute an (N, H, W, C) batch"
            )
        spatial = 2
    is_unbatched = _is_unbatched(x)
    if len(shape) + is_unbatched < spatial + 2:
        raise ValueError(f"x must have dimensions N, C and {spatial} spatial axes, got {shape}")
    return BatchLayout(spatial, is_unbatched, math.prod(shape[1 - is_unbatched : -spatial - 1]))
