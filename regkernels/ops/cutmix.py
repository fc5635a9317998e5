"""CutMix: pastes a box from a partner sample into each sample."""

from typing import NamedTuple, overload

import torch
from torch import Tensor

from .. import reference
from .._dispatch import value_checks
from .._dispatch.operator import Grads, InplaceOperator, NeedsInputGrad
from .._dispatch.replay import replay_calls
from .._utils import spatial
from .._utils.checks import (
    FLOAT_DTYPES,
    IMAGE_DTYPES,
    INDEX_DTYPES,
    check_positive,
    check_shape_and_device,
    check_tensor,
    check_writable,
    may_overlap,
)
from .._utils.layout import empty_in_order, get_memory_order
from .._utils.plan_cache import cache_by_signature
from ..backends import Kernels
from ..reference.mixup import invert_permutation
from .cutout import BoxRegion
from .erase import EraseBoxesArgs, erase_boxes
from .mixup import Mixed, resolve_mixing_key
from .sample_batch import BatchConfig, MixingConfig, sample_batch_parameters

# Pasting only copies bits, so any dtype is viewed as the supported dtype of equal size.
_DTYPE_BY_ELEMENT_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.float32, 8: torch.float64}
_MASK_DTYPES = (*INDEX_DTYPES, torch.bool, *FLOAT_DTYPES)


class MixedWithMask(NamedTuple):
    """The fields of `Mixed`, and the segmentation mask with the same boxes pasted."""

    x: Tensor
    perm: Tensor
    lam: Tensor
    mask: Tensor


class PasteParams(NamedTuple):
    perm: Tensor
    region: BoxRegion


class PasteBoxesArgs(NamedTuple):
    x: Tensor
    source: Tensor  # must be x for an in-place call
    params: PasteParams


class _PasteBoxes(InplaceOperator[PasteBoxesArgs, PasteParams]):
    name, grad_input_count = "paste_boxes", 2

    def allocate(self, args: PasteBoxesArgs) -> Tensor:
        return empty_in_order(args.x, args.params.region.order)

    def launch(self, kernels: Kernels, out: Tensor, args: PasteBoxesArgs) -> None:
        x, source, (perm, region) = args
        if not x.is_floating_point():
            dtype, inplace = _DTYPE_BY_ELEMENT_SIZE[x.element_size()], out is x
            x, source = x.view(dtype), source.view(dtype)
            out = x if inplace else out.view(dtype)
        kernels.paste_boxes(out, x, source, perm, region.boxes, region.order)

    def compute_reference(self, args: PasteBoxesArgs) -> Tensor:
        return reference.paste(args.x, args.source, args.params.perm, args.params.region.boxes)

    def get_saved_state(self, args: PasteBoxesArgs, out: Tensor) -> PasteParams:
        return args.params

    def backward(
        self, saved: PasteParams, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        inverse_perm, zeros = (
            invert_permutation(saved.perm),
            grad_output.new_zeros(()).expand(grad_output.shape),
        )
        inverse_params = PasteParams(
            inverse_perm, BoxRegion(saved.region.boxes[inverse_perm], saved.region.order)
        )
        return erase_boxes(EraseBoxesArgs(grad_output, saved.region)), self(
            PasteBoxesArgs(zeros, grad_output, inverse_params)
        )


paste_boxes = _PasteBoxes()


@cache_by_signature
def _check_and_get_axes(
    x: Tensor, mask: Tensor | None, spatial_dims: int | None
) -> spatial.BatchLayout:
    spatial.check_is_batch(check_tensor("x", x, IMAGE_DTYPES))
    axes = spatial.get_batch_layout(x, spatial_dims)
    if mask is not None:
        if spatial.get_tv_tensor_name(x) == "Mask" and spatial.get_tv_tensor_name(mask) in (
            "Image",
            "Video",
        ):
            raise TypeError("x must be the images and mask= the tv_tensors.Mask, got the reverse")
        mask_channels = check_tensor("mask", mask, _MASK_DTYPES).shape[1 : -axes.spatial]
        shape = (x.shape[0], *mask_channels, *x.shape[-axes.spatial :])
        check_shape_and_device("mask", mask, shape, x.device, _MASK_DTYPES)
    return axes


def _paste_from_partners(
    x: Tensor, axes: spatial.BatchLayout, perm: Tensor, boxes: Tensor, inplace: bool
) -> Tensor:
    batch = axes.to_batch(x)
    out = paste_boxes.apply(
        PasteBoxesArgs(batch, batch, PasteParams(perm, BoxRegion(boxes, get_memory_order(batch)))),
        inplace,
    )
    return axes.from_batch(out, x, inplace)


@overload
def cutmix(
    x: Tensor,
    alpha: float = ...,
    inplace: bool = ...,
    *,
    per_sample: bool = ...,
    lam: float | Tensor | None = ...,
    perm: Tensor | None = ...,
    mask: None = ...,
    spatial_dims: int | None = ...,
    key: Tensor | None = ...,
) -> Mixed: ...
@overload
def cutmix(
    x: Tensor,
    alpha: float = ...,
    inplace: bool = ...,
    *,
    per_sample: bool = ...,
    lam: float | Tensor | None = ...,
    perm: Tensor | None = ...,
    mask: Tensor,
    spatial_dims: int | None = ...,
    key: Tensor | None = ...,
) -> MixedWithMask: ...
@replay_calls()
def cutmix(
    x: Tensor,
    alpha: float = 1.0,
    inplace: bool = False,
    *,
    per_sample: bool = False,
    lam: float | Tensor | None = None,
    perm: Tensor | None = None,
    mask: Tensor | None = None,
    spatial_dims: int | None = None,
    key: Tensor | None = None,
) -> Mixed | MixedWithMask:
    """CutMix (Yun et al. 2019) on images N, C, H, W, or on the last `spatial_dims` axes.

    Each sample gets a box from `x[perm]` with the area fraction `1 - lam`, clipped at the border.
    The returned `lam` is the fraction of the sample that remains after clipping. The other
    arguments are those of `mixup`. A segmentation `mask` (N, spatial... or N, K, spatial...) gets
    the same boxes, keeps its dtype, and is returned as a fourth value.

    >>> x = torch.arange(2.0).view(2, 1, 1, 1).expand(2, 1, 32, 32)
    >>> mixed, _, lam = rk.cutmix(x, perm=torch.tensor([1, 0]))
    >>> torch.isclose(mixed[1].mean(), lam[1]).item()
    True
    """
    axes = _check_and_get_axes(x, mask, spatial_dims)
    stages = BatchConfig(
        MixingConfig(1.0, check_positive("alpha", alpha), 1.0, 1.0), bool(per_sample)
    )
    if inplace:
        check_writable(x)
    if inplace and mask is not None:
        check_writable(mask)
        if may_overlap(x, mask):
            raise ValueError("mask must not share memory with x when inplace=True")
    batch_size, device = x.shape[0], x.device
    overrides = value_checks.check_mixing_overrides(perm, lam, batch_size, device)
    shape = (batch_size, 1, *x.shape[-axes.spatial :])
    params = sample_batch_parameters(
        resolve_mixing_key(overrides, key, batch_size, device), shape, stages, overrides
    )
    perm = params.perm
    out = _paste_from_partners(x, axes, perm, params.mix_boxes, inplace)
    if mask is None:
        return Mixed(out, perm, params.lam)
    return MixedWithMask(
        out, perm, params.lam, _paste_from_partners(mask, axes, perm, params.mix_boxes, inplace)
    )
