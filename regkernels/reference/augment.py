"""The augmentation of a batch, given its sampled parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.dtypes import downcast, upcast
from .cutmix import paste
from .erase import erase, make_channel_tensor
from .mixup import blend


def move(x: Tensor, moves: Tensor) -> Tensor:
    """Translates each image with zero padding, flips it, and rotates it counterclockwise."""
    sample_count, _, height, width = x.shape
    shift_y, shift_x, flip, turns = moves.view(sample_count, 4, 1, 1).unbind(dim=1)
    row = torch.arange(height, device=x.device)[:, None]
    column = torch.arange(width, device=x.device)[None, :]
    row, column = torch.where(turns % 2 == 1, column, row), torch.where(turns % 2 == 1, row, column)
    row = torch.where(turns >= 2, height - 1 - row, row) + shift_y
    column = (
        torch.where(((turns == 1) | (turns == 2)) ^ (flip == 1), width - 1 - column, column)
        + shift_x
    )
    is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    index = ((row * width + column) * is_inside).flatten(1)[:, None].expand(-1, x.shape[1], -1)
    return torch.where(is_inside[:, None], x.flatten(2).gather(2, index).view(x.shape), 0)


def augment(
    x: Tensor,
    perm: Tensor,
    weights: Tensor,
    mix_boxes: Tensor,
    holes: Tensor,
    moves: Tensor,
    key: Tensor | None,
    scales: Sequence[float],
    shifts: Sequence[float],
    fills: Sequence[float],
    channels_last: bool,
    dtype: torch.dtype,
) -> Tensor:
    """If `x` has more images than `perm` has entries, consecutive images are a video's frames."""
    if (frame_count := x.shape[0] // max(perm.shape[0], 1)) > 1:
        perm = (perm[:, None] * frame_count + torch.arange(frame_count, device=x.device)).flatten()
        weights, mix_boxes, holes, moves = (
            rows.repeat_interleave(frame_count, dim=0)
            for rows in (weights, mix_boxes, holes, moves)
        )
    x = upcast(move(x, moves) if moves.shape[0] else x)
    x = x * make_channel_tensor(scales, x) + make_channel_tensor(shifts, x)
    if holes.shape[1]:
        x = erase(x, holes, fills, key, (0, 2, 3, 1) if channels_last else ())
    if weights.shape[0]:
        blended = torch.where(weights.view(-1, 1, 1, 1) == 1, x, blend(x, perm, weights))
        x = paste(blended, x, perm, mix_boxes)
    return downcast(x, dtype).contiguous(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )
