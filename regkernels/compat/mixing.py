"""The mixing code that the timm and torchvision replacements share."""

from typing import NamedTuple

from torch import Tensor

from .._utils import spatial
from .._utils.checks import IMAGE_DTYPES, check_tensor
from .._utils.layout import get_memory_order
from ..ops.augment import check_not_mask
from ..ops.cutmix import PasteBoxesArgs, PasteParams, paste_boxes
from ..ops.cutout import BoxRegion
from ..ops.mixup import BlendArgs, BlendParams, blend
from ..ops.sample_batch import MixingConfig


class MixParams(NamedTuple):
    """Each tensor has one row per sample."""

    lam: Tensor  # the weight of the sample's own label
    weights: Tensor  # the weight of its own pixels
    boxes: Tensor


def uses_cutmix(mixing: MixingConfig) -> bool:
    return mixing.cutmix_prob > 0


def get_sampling_shape(x: Tensor, mixing: MixingConfig) -> tuple[int, ...]:
    """Validates the batch `x`, and returns the shape to sample boxes for: its last two axes."""
    spatial.check_is_batch(check_tensor("x", x, IMAGE_DTYPES))
    check_not_mask("x", x)
    if x.dim() < (4 if uses_cutmix(mixing) else 1):
        raise ValueError(
            f"x must be a batch N, C, ..., H, W, got {tuple(x.shape)};"
            " use rk.cutmix(spatial_dims=...) for other layouts"
        )
    return (x.shape[0], 1, *(x.shape[-2:] if uses_cutmix(mixing) else (1, 1)))


def mix_images(x: Tensor, perm: Tensor, mixing: MixingConfig, params: MixParams) -> Tensor:
    axes = spatial.get_batch_layout(x, 2) if uses_cutmix(mixing) else None
    plain = x.as_subclass(Tensor) if spatial.get_tv_tensor_name(x) else x
    out = batch = axes.to_batch(plain) if axes else plain
    order = get_memory_order(batch)
    if mixing.cutmix_prob < 1:
        out = blend(BlendArgs(batch, BlendParams(perm, params.weights, order)))
    if axes is None:
        return spatial.restore_tv_tensor_type(out, x)
    out = paste_boxes(PasteBoxesArgs(out, batch, PasteParams(perm, BoxRegion(params.boxes, order))))
    return axes.from_batch(out, x, inplace=False)
