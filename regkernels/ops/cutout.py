"""Cutout. The kernel samples the boxes that it fills, and backward regenerates them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch.keys import resolve_key
from .._dispatch.operator import Grads, InplaceOperator, NeedsInputGrad
from .._dispatch.replay import replay_calls
from .._utils import spatial
from .._utils.checks import (
    IMAGE_DTYPES,
    check_fraction,
    check_integer,
    check_number,
    check_per_axis,
    check_tensor,
    check_writable,
    to_python_value,
)
from .._utils.layout import empty_in_order, get_memory_order
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Key, Order, Size, Sizes, to_key_tensor
from ..backends import Kernels
from ..reference import stream
from .dropout import make_expanded_ones

MAX_HOLES = 1024


class CutoutConfig(NamedTuple):
    per_sample_count: Size  # boxes per sample
    box_size: Sizes
    prob: float


class BoxRegion(NamedTuple):
    boxes: Tensor
    order: Order


class CutoutMask(NamedTuple):
    key: Key
    holes: CutoutConfig
    order: Order


class CutoutArgs(NamedTuple):
    x: Tensor
    mask: CutoutMask
    fill: float


class _Cutout(InplaceOperator[CutoutArgs, CutoutMask]):
    name = "cutout"
    # Inductor's select on a uint8 mask is three times slower on the CPU.
    fuses_on_cpu = False

    def allocate(self, args: CutoutArgs) -> Tensor:
        return empty_in_order(args.x, args.mask.order)

    def launch(self, kernels: Kernels, out: Tensor, args: CutoutArgs) -> None:
        x, (key, holes, order), fill = args
        kernels.cutout(
            out,
            x,
            key,
            holes.box_size,
            holes.per_sample_count,
            holes.prob,
            fill,
            order,
            stream.CUTOUT,
        )

    def compute_reference(self, args: CutoutArgs) -> Tensor:
        x, (key, holes, _), fill = args
        return reference.cutout(
            x, holes.box_size, to_key_tensor(key), holes.per_sample_count, fill, holes.prob
        )

    def compute_fusible(self, args: CutoutArgs) -> Tensor:
        """Runs the kernel on one uint8 channel, and broadcasts that mask over the channels."""
        x, mask, fill = args
        ones = make_expanded_ones((x.shape[0], 1, *x.shape[2:]), x.device)
        keep_mask = self._dispatch(CutoutArgs(ones, mask, 0.0))
        return torch.where(keep_mask != 0, x, x.new_full((), fill))

    def get_saved_state(self, args: CutoutArgs, out: Tensor) -> CutoutMask:
        return args.mask

    def backward(
        self, saved: CutoutMask, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        return (self(CutoutArgs(grad_output, saved, 0.0)),)


cutout_op = _Cutout()


def check_fill(fill: object, dtype: torch.dtype) -> float:
    value = check_number("fill", fill)
    if not dtype.is_floating_point:
        max_value, name = torch.iinfo(dtype).max, str(dtype).removeprefix("torch.")
        if not 0 <= value <= max_value or value != int(value):
            raise ValueError(
                f"fill must be an integer from 0 to {max_value} for {name}, got {fill}"
            )
    elif torch.finfo(dtype).max < abs(value) < math.inf:
        raise ValueError(f"fill must fit {dtype}, got {fill}")
    return value


def check_mask_fill(x: Tensor, fill: object) -> None:
    """Rejects the default `fill=0.0` and computed fills, which would write unintended classes."""
    is_unintended = isinstance(fill, str) or (isinstance(fill, float) and fill == 0)
    if is_unintended and spatial.get_tv_tensor_name(x) == "Mask":
        raise TypeError(
            f"fill must be an integer class index when x is a tv_tensors.Mask, got {fill!r}, which"
            " would relabel the boxes; pass the ignored index, such as fill=255"
        )


class _Plan(NamedTuple):
    axes: spatial.BatchLayout
    holes: CutoutConfig
    fill: float


@cache_by_signature
def _make_plan(
    x: Tensor,
    size: int | Sequence[int],
    holes: int,
    fill: float,
    prob: float,
    spatial_dims: int | None,
) -> _Plan:
    check_tensor("x", x, IMAGE_DTYPES)
    check_mask_fill(x, fill)
    size = to_python_value("size", size)
    if spatial_dims is None and isinstance(size, tuple) and len(size) == x.dim() - 2:
        spatial_dims = len(size)
    axes = spatial.get_batch_layout(x, spatial_dims)
    config = CutoutConfig(
        per_sample_count=check_integer("holes", holes, 0, MAX_HOLES),
        box_size=check_per_axis("size", size, axes.spatial),
        prob=check_fraction("prob", prob),
    )
    return _Plan(axes, config, check_fill(fill, x.dtype))


@replay_calls()
def cutout(
    x: Tensor,
    size: int | Sequence[int],
    holes: int = 1,
    fill: float = 0.0,
    inplace: bool = False,
    *,
    prob: float = 1.0,
    spatial_dims: int | None = None,
    key: Tensor | None = None,
) -> Tensor:
    """Cutout (DeVries and Taylor 2017) on images N, C, H, W, or on the last `spatial_dims` axes.

    With probability `prob`, a sample gets `holes` boxes with side length `size`, each centered on a
    uniformly sampled pixel and clipped at the border. All channels inside a box are set to `fill`.

    >>> y = rk.cutout(torch.ones(8, 3, 32, 32), size=1, holes=1)
    >>> (y == 0).sum(dim=(1, 2, 3)).tolist()
    [3, 3, 3, 3, 3, 3, 3, 3]
    """
    plan = _make_plan(x, size, holes, fill, prob, spatial_dims)
    if inplace:
        check_writable(x)
    batch = plan.axes.to_batch(x)
    mask = CutoutMask(resolve_key(key, x.device), plan.holes, get_memory_order(batch))
    out = cutout_op.apply(CutoutArgs(batch, mask, plan.fill), inplace)
    return plan.axes.from_batch(out, x, inplace)
