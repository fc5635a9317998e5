"""Fractional max pooling (Graham 2014) and stochastic pooling (Zeiler and Fergus 2013).

Tensors are N, C, D, H, W. Empty `strides` selects fractional pooling, and any other stochastic
pooling. A selection is the index of the selected element in its window; an index equal to the
window's element count means that none was selected.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.dtypes import upcast
from . import stream


def compute_window_starts(
    shape: Sequence[int],
    pooled: Sequence[int],
    key: Tensor | None,
    samples: Tensor | None,
    window: Sequence[int],
    strides: Sequence[int],
) -> Tensor:
    """Returns int64[N, C, *pooled]: the index of each window's first element in its flattened
    plane.

    Fractional windows equal PyTorch's float32 windows for every input dtype. A plane's samples are
    the top 24 bits of the first three words of its Philox group.
    """
    plane_count = shape[0] * shape[1]
    if samples is None:
        assert key is not None
        samples = (
            stream.generate_words(key, plane_count, stream.POOLING)[:, :3] >> 8
        ).float() * 2.0**-24
    starts = torch.zeros((plane_count, 1), dtype=torch.int64, device=samples.device)
    for axis, (extent, count) in enumerate(zip(shape[2:], pooled, strict=True)):
        index, last_start = torch.arange(count, device=samples.device), extent - window[axis]
        if strides:
            axis_starts = (index * strides[axis]).expand(plane_count, count)
        else:
            u = samples[:, axis, None]
            step = torch.full_like(u, last_start) / torch.full_like(u, max(count - 1, 1))
            axis_starts = (((index + u) * step).long() - (u * step).long()).clamp(max=last_start)
            axis_starts = torch.where(index == count - 1, last_start, axis_starts)
        starts = (starts[:, :, None] * extent + axis_starts[:, None, :]).flatten(1)
    return starts.view(*shape[:2], *pooled)


def _compute_window_offsets(shape: Sequence[int], window: Sequence[int]) -> list[int]:
    return [(d * shape[3] + h) * shape[4] + w for d, h, w in itertools.product(*map(range, window))]


def compute_input_indices(
    selections: Tensor, starts: Tensor, shape: Sequence[int], window: Sequence[int]
) -> Tensor:
    """Returns each selection's index in its flattened plane, or the window's start if there is
    none."""
    depth, row, column = (torch.arange(side, device=selections.device) for side in window)
    offsets = ((depth[:, None, None] * shape[3] + row[:, None]) * shape[4] + column).flatten()
    table = torch.cat([offsets, offsets[:1]])
    return starts + table.index_select(0, selections.flatten().int()).view(selections.shape)


def _gather(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten(2).gather(2, index.flatten(2)).view(index.shape)


def gather_selected(x: Tensor, selections: Tensor, starts: Tensor, window: Sequence[int]) -> Tensor:
    selected = _gather(x, compute_input_indices(selections, starts, x.shape, window))
    return torch.where(selections < math.prod(window), selected, 0)


def get_selection_dtype(window: Sequence[int]) -> torch.dtype:
    return torch.uint8 if math.prod(window) < 256 else torch.int32


def pool(
    x: Tensor,
    key: Tensor | None,
    samples: Tensor | None,
    pooled: Sequence[int],
    window: Sequence[int],
    strides: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Returns the pooled values and their selections."""
    starts = compute_window_starts(x.shape, pooled, key, samples, window, strides)
    window_values = [
        _gather(upcast(x), starts + offset) for offset in _compute_window_offsets(x.shape, window)
    ]
    if not strides:
        out, selections = window_values[0], torch.zeros_like(starts)
        for window_index, values in enumerate(window_values):
            is_new_max = (values > out) | values.isnan()
            out, selections = (
                torch.where(is_new_max, values, out),
                torch.where(is_new_max, window_index, selections),
            )
        return out.to(x.dtype), selections.to(get_selection_dtype(window))

    # Select the first element at which the cumulative sum of positive values exceeds a uniform
    # fraction of the total. A total that is zero or not finite selects nothing, and is the result.
    assert key is not None
    cumulative_sums = list(itertools.accumulate(values.detach().relu() for values in window_values))
    uniform = (
        stream.generate_uniform_values(key, math.prod(starts.shape), stream.POOLING).view(
            starts.shape
        )
        >> 9
    )
    threshold = uniform.to(cumulative_sums[-1].dtype) * 2.0**-23 * cumulative_sums[-1]
    out, selections = cumulative_sums[-1], torch.full_like(starts, len(window_values))
    for window_index in reversed(range(len(window_values))):
        exceeds = cumulative_sums[window_index] > threshold
        out, selections = (
            torch.where(exceeds, window_values[window_index], out),
            torch.where(exceeds, window_index, selections),
        )
    return out.to(x.dtype), selections.to(get_selection_dtype(window))


def unpool(
    grad_output: Tensor,
    selections: Tensor,
    starts: Tensor,
    shape: Sequence[int],
    window: Sequence[int],
) -> Tensor:
    values = torch.where(selections < math.prod(window), upcast(grad_output), 0).flatten(2)
    index = compute_input_indices(selections, starts, shape, window).flatten(2)
    sums = values.new_zeros((*shape[:2], math.prod(shape[2:]))).scatter_add(2, index, values)
    return sums.view(tuple(shape)).to(grad_output.dtype)
