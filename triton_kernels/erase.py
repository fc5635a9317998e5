"""Random erasing: fills precomputed boxes with constants or noise."""

from collections.abc import Sequence

from torch import Tensor

from regkernels._utils.types import Key

from .boxes import fill_boxes


def erase_boxes(
    out: Tensor,
    x: Tensor,
    boxes: Tensor,
    fills: Sequence[float],
    key: Key | None,
    order: Sequence[int],
    offset: int,
) -> None:
    fill_boxes(out, x, boxes, boxes.shape[1], fills if key is None else (), key, order, offset)
