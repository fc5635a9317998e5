"""Cutout: fills boxes that each program samples from the key."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key

from .boxes import CutoutParams, fill_boxes
from .launching import encode_float64


def cutout(
    out: Tensor,
    x: Tensor,
    key: Key,
    hole_size: Sequence[int],
    hole_count: int,
    prob: float,
    fill: float,
    order: Sequence[int],
    offset: int,
) -> None:
    cutout_params = CutoutParams(
        tuple(x.shape[2:]), tuple(hole_size), encode_float64(prob), tl.constexpr(prob < 1)
    )
    fill_boxes(out, x, cutout_params, hole_count, [fill], key, order, offset)
