"""Random erasing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch.keys import resolve_key
from .._dispatch.operator import Grads, InplaceOperator, NeedsInputGrad, Operator
from .._dispatch.replay import replay_calls
from .._utils import spatial
from .._utils.checks import (
    IMAGE_DTYPES,
    check_choice,
    check_per_channel,
    check_tensor,
    check_writable,
)
from .._utils.layout import empty_in_order, get_memory_order
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Key, Size, Sizes, to_key_tensor, to_optional_key_tensor
from ..backends import Kernels
from ..reference import stream
from ..reference.erase import generate_erasing_boxes
from .cutout import BoxRegion, check_fill, check_mask_fill
from .sample_batch import ErasingConfig, make_erasing_config

Fill = float | Sequence[float] | str


class EraseBoxesArgs(NamedTuple):
    x: Tensor
    regions: BoxRegion
    fills: tuple[float, ...] = (0.0,)  # one value, one per channel, or none for noise
    key: Key | None = None  # for noise


class _EraseBoxes(InplaceOperator[EraseBoxesArgs, BoxRegion]):
    name = "erase_boxes"

    def allocate(self, args: EraseBoxesArgs) -> Tensor:
        return empty_in_order(args.x, args.regions.order)

    def launch(self, kernels: Kernels, out: Tensor, args: EraseBoxesArgs) -> None:
        x, regions, fills, key = args
        kernels.erase_boxes(out, x, regions.boxes, fills, key, regions.order, stream.ERASING_NOISE)

    def compute_reference(self, args: EraseBoxesArgs) -> Tensor:
        x, regions, fills, key = args
        return reference.erase(x, regions.boxes, fills, to_optional_key_tensor(key), regions.order)

    def get_saved_state(self, args: EraseBoxesArgs, out: Tensor) -> BoxRegion:
        return args.regions

    def backward(
        self, saved: BoxRegion, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        return (self(EraseBoxesArgs(grad_output, saved)),)


class SampleErasingArgs(NamedTuple):
    key: Key
    sample_count: Size
    extents: Sizes
    erasing: ErasingConfig


class _SampleErasing(Operator[SampleErasingArgs, Tensor]):
    name = "sample_erase_regions"

    def allocate(self, args: SampleErasingArgs) -> Tensor:
        shape = args.sample_count, 1, 2, len(args.extents)
        return torch.empty(*shape, dtype=torch.int64, device=args.key.device)

    def launch(self, kernels: Kernels, out: Tensor, args: SampleErasingArgs) -> None:
        kernels.sample_erase_regions(out, args.key, args.extents, args.erasing, stream.ERASING)

    def compute_reference(self, args: SampleErasingArgs) -> Tensor:
        return generate_erasing_boxes(
            to_key_tensor(args.key), args.sample_count, args.extents, args.erasing
        )


erase_boxes = _EraseBoxes()
sample_erase_regions = _SampleErasing()


def check_fills(fill: Fill, channel_count: int | None, dtype: torch.dtype) -> tuple[float, ...]:
    """Returns one value, one per channel, or () for noise."""
    if isinstance(fill, str):
        check_choice("fill", fill, ("normal",))
        if not dtype.is_floating_point:
            raise TypeError(f'fill="normal" requires a floating-point input, got {dtype}')
        return ()
    return tuple(
        check_fill(value, dtype) for value in check_per_channel("fill", fill, channel_count)
    )


class _Plan(NamedTuple):
    axes: spatial.BatchLayout
    erasing: ErasingConfig
    extents: Sizes
    fills: tuple[float, ...]


@cache_by_signature
def _make_plan(
    x: Tensor,
    prob: float,
    scale: Sequence[float],
    ratio: Sequence[float],
    fill: Fill,
    spatial_dims: int | None,
) -> _Plan:
    axes = spatial.get_batch_layout(check_tensor("x", x, IMAGE_DTYPES), spatial_dims)
    check_mask_fill(x, fill)
    erasing, extents = make_erasing_config(prob, scale, ratio), tuple(x.shape[-axes.spatial :])
    fills = check_fills(fill, x.shape[-axes.spatial - 1], x.dtype)
    return _Plan(axes, erasing, extents, fills * axes.frames if len(fills) > 1 else fills)


@replay_calls()
def random_erase(
    x: Tensor,
    prob: float = 0.5,
    scale: tuple[float, float] = (0.02, 1 / 3),
    ratio: tuple[float, float] = (0.3, 3.3),
    fill: Fill = 0.0,
    inplace: bool = False,
    *,
    spatial_dims: int | None = None,
    key: Tensor | None = None,
) -> Tensor:
    """Random erasing (Zhong et al. 2020) on images N, C, H, W, or on the last `spatial_dims` axes.

    With probability `prob`, a box inside the sample is filled. Its fraction of the sample's area is
    uniform in `scale`, and its height / width is log-uniform in `ratio`. `fill` is a number, one
    number per channel, or "normal" for standard normal noise in each element.

    >>> y = rk.random_erase(torch.ones(2, 1, 8, 8), 1.0, scale=(0.25, 0.25), ratio=(1, 1))
    >>> y.mean(dim=(1, 2, 3))
    tensor([0.7500, 0.7500])
    """
    axes, erasing, extents, fills = _make_plan(x, prob, scale, ratio, fill, spatial_dims)
    if inplace:
        check_writable(x)
    batch, resolved_key = axes.to_batch(x), resolve_key(key, x.device)
    regions = BoxRegion(
        sample_erase_regions(SampleErasingArgs(resolved_key, batch.shape[0], extents, erasing)),
        get_memory_order(batch),
    )
    out = erase_boxes.apply(
        EraseBoxesArgs(batch, regions, fills, None if fills else resolved_key), inplace
    )
    return axes.from_batch(out, x, inplace)
