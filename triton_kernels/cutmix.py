"""CutMix: Mixup's traversal, selecting by box instead of blending."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .batch import get_batch_operand, launch_per_sample
from .boxes import get_box_lane_bits, get_box_layout, load_box
from .mixup import IN_PLACE_PACKS, mix_samples
from .tiles import PACK


@triton.jit
def select_by_box(
    values: tl.tensor,
    partner_values: tl.tensor,
    sample_pair: tl.tuple,
    tile: tl.tuple,
    box_args: tl.tuple,
) -> tl.tensor:
    NDIM: tl.constexpr = len(box_args[1].periods)
    pack_start, lane = tile
    inside_bits = get_box_lane_bits(
        load_box(box_args[0] + sample_pair[0] * (2 * NDIM), NDIM), box_args[1], pack_start
    )
    return tl.where(((inside_bits >> lane) & 1) != 0, partner_values, values)


@triton.jit
def cutmix_kernel(
    out: tl.tuple,
    x: tl.tuple,
    batch_size: tl.tensor,
    sample_numel: tl.tensor,
    source: tl.tuple,
    partners_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    layout: tl.tuple,
    IN_PLACE: tl.constexpr,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    mix_samples(
        out, x, source, batch_size, sample_numel, partners_ptr, select_by_box,
        (boxes_ptr, layout), IN_PLACE, BLOCK_PACKS, RAGGED,
    )  # fmt: skip


def paste_boxes(
    out: Tensor, x: Tensor, source: Tensor, partner: Tensor, boxes: Tensor, order: Sequence[int]
) -> None:
    if x.numel() > 0:
        layout = get_box_layout(x, order)
        args = get_batch_operand(source, order), partner, boxes, layout, out is x
        launch_per_sample(
            cutmix_kernel, out, x, order, *args,
            max_packs=IN_PLACE_PACKS * (out is x), is_ragged=layout.periods_per_pack == PACK,
        )  # fmt: skip
