"""SpecAugment's masks (Park et al. 2019)."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import stream


class SpanConfig(NamedTuple):
    time_masks: int
    time_width: int
    time_billionths: int  # time_share * 10^9, so that rounding cannot turn 0.7 * 10 into 6
    freq_masks: int
    freq_width: int


def generate_span_boxes(key: Tensor, lengths: Tensor, bin_count: int, config: SpanConfig) -> Tensor:
    """Returns int64[N, masks, 2, 2]: the time masks and then the frequency masks, as boxes.

    Each mask uses one Philox group. The top 30 bits of its first word give a uniform width, and
    those of the second a uniform offset at which that width fits.
    """
    batch_size, mask_count, length = (
        lengths.shape[0],
        config.time_masks + config.freq_masks,
        lengths[:, None],
    )
    words = (
        stream.generate_words(key, batch_size * mask_count, stream.CUTOUT).view(
            batch_size, mask_count, 4
        )
        & ~3
    )
    is_time_mask = torch.arange(mask_count, device=key.device) < config.time_masks
    max_time_width = (length * config.time_billionths // 10**9).clamp(max=config.time_width)
    extent = torch.where(is_time_mask, length, bin_count)
    max_width = torch.where(is_time_mask, max_time_width, extent.clamp(max=config.freq_width))
    width = stream.to_bounded_int(words[..., 0], max_width + 1)
    start = stream.to_bounded_int(words[..., 1], extent + 1 - width)
    # Along the other axis, a mask spans every bin or the sample's entire length.
    full_range = torch.where(is_time_mask, bin_count, length)[..., None] * torch.arange(
        2, device=key.device
    )
    boxes = torch.stack([torch.stack([start, start + width], dim=2), full_range], dim=3)
    return torch.where(is_time_mask[:, None, None], boxes.flip(3), boxes)
