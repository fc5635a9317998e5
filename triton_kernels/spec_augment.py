"""Samples SpecAugment's boxes, with one thread and one Philox call per box."""

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key

from .launching import launch_kernel
from .stream import generate_philox, to_bounded_int
from .tiles import ceil_div

_BLOCK_SIZE = 128


@triton.jit(
    do_not_specialize=[
        "box_count",
        "masks_per_sample",
        "key",
        "offset",
        "bins",
        "frames",
        "time_masks",
        "time_width",
        "time_billionths",
        "freq_width",
    ]
)
def sample_spans_kernel(
    boxes_ptr: tl.tensor,
    box_count: tl.int64,
    masks_per_sample: tl.int64,
    key: tl.tensor,
    offset: tl.int64,
    lengths_ptr: tl.tensor,
    bins: tl.int64,
    frames: tl.int64,
    time_masks: tl.int64,
    time_width: tl.int64,
    time_billionths: tl.int64,
    freq_width: tl.int64,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    box = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    valid, is_time_mask = box < box_count, box % masks_per_sample < time_masks
    length = tl.zeros((BLOCK_SIZE,), tl.int64) + frames
    if lengths_ptr is not None:
        length = tl.load(lengths_ptr + box // masks_per_sample, valid, 0)
    max_time_width = tl.minimum(length * time_billionths // 1_000_000_000, time_width)
    words = generate_philox(key, offset, box)
    width = to_bounded_int(
        words[0] >> 2 << 2, tl.where(is_time_mask, max_time_width, tl.minimum(freq_width, bins)) + 1
    )
    start = to_bounded_int(words[1] >> 2 << 2, tl.where(is_time_mask, length, bins) + 1 - width)
    tl.store(boxes_ptr + 4 * box, tl.where(is_time_mask, 0, start), valid)
    tl.store(boxes_ptr + 4 * box + 1, tl.where(is_time_mask, start, 0), valid)
    tl.store(boxes_ptr + 4 * box + 2, tl.where(is_time_mask, bins, start + width), valid)
    tl.store(boxes_ptr + 4 * box + 3, tl.where(is_time_mask, start + width, length), valid)


def sample_spec_augment_boxes(
    boxes: Tensor,
    key: Key,
    lengths: Tensor | None,
    bins: int,
    frames: int,
    time_masks: int,
    time_width: int,
    time_billionths: int,
    freq_width: int,
    offset: int,
) -> None:
    if box_count := boxes.numel() // 4:
        launch_kernel(
            sample_spans_kernel,
            (ceil_div(box_count, _BLOCK_SIZE),),
            boxes, box_count, boxes.shape[1], key, offset, lengths, bins, frames, time_masks,
            time_width, time_billionths, freq_width, _BLOCK_SIZE,
        )  # fmt: skip
