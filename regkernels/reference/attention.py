"""Attention with dropout on its weights, and the factor mask that the GPU kernel uses.

With a `dropout_key`, the mask is dropout's on contiguous weights [..., rows, columns]. Without one,
the GPU kernel uses the factor mask, which needs no random number for each weight: every row and
every column of a head gets an odd 32-bit factor from the stream, and weight (i, j) is kept if

    row_factor[i] * column_factor[j] mod 2^32 >= round(p * 2^32).

Each product is uniform over the odd residues, and any three are independent.
"""

import math
from collections.abc import Callable, Sequence
from typing import Final

import torch
from torch import Tensor

from .._utils.dtypes import upcast
from .._utils.types import Offset
from . import stream
from .dropout import dropout, get_dropout_scale

FACTORS_OFFSET: Final = Offset(12 << 56)
# A boolean mask has one range of visible columns for this many rows, and the other way around.
STRIP_LENGTH: Final = 128


def get_padded_length(length: int) -> int:
    """Vectors with an element for each row or column are padded so that their loads are aligned."""
    return (length + 15) // 16 * 16


def sample_attention_factors(key: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns int32[..., padded rows + padded columns] for weights of `shape`: the stream's words,
    in order, with their lowest bit set."""
    *leading, row_count, column_count = shape
    length = get_padded_length(row_count) + get_padded_length(column_count)
    words = stream.generate_words(key, math.prod(leading) * length // 4, FACTORS_OFFSET)
    return (words | 1).to(torch.int32).view(*leading, length)


def expand_attention_factors(factors: Tensor, shape: Sequence[int], p: float | Tensor) -> Tensor:
    """Returns the factor mask, bool[shape], which is True where a weight is kept."""
    row_count, column_count = shape[-2:]
    rows = factors[..., :row_count, None].long()
    columns = factors[..., None, get_padded_length(row_count) :][..., :column_count].long()
    return (rows * columns) & 0xFFFFFFFF >= stream.get_keep_threshold(p, factors.device)


def apply_factor_mask(weights: Tensor, factors: Tensor, p: float | Tensor) -> Tensor:
    keep = expand_attention_factors(factors, weights.shape, p)
    return weights * (keep * get_dropout_scale(p, weights))


def compute_scores(
    query: Tensor, keys: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> Tensor:
    with torch.autocast(query.device.type, enabled=False):
        scores = upcast(query) @ upcast(keys).mT * scale
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    return scores


def compute_softmax_statistics(scores: Tensor) -> Tensor:
    """Returns [..., 2, padded rows]: each row's maximum, and its sum of exp(score - maximum).
    Both are 0 for a fully masked row and in the padding."""
    row_max = scores.amax(-1).nan_to_num(math.nan, math.inf, 0.0)
    statistics = torch.stack([row_max, (scores - row_max[..., None]).exp().sum(-1)], -2)
    row_count = scores.shape[-2]
    return torch.nn.functional.pad(statistics, (0, get_padded_length(row_count) - row_count))


def _compute_strip_ranges(mask: Tensor) -> Tensor:
    length = mask.shape[-1]
    strips, indices = mask.split(STRIP_LENGTH, -2), torch.arange(length, device=mask.device)
    has_visible = torch.stack([strip.any(-2) for strip in strips], -2)
    is_dense = torch.stack([strip.all(-2) for strip in strips], -2)
    start = indices.where(has_visible, length).amin(-1)
    dense_start = indices.where(is_dense, length).amin(-1)
    dense_end = indices.where(~is_dense & (indices > dense_start[..., None]), length).amin(-1)
    end = (indices + 1).where(has_visible, 0).amax(-1)
    return torch.stack([start, dense_start, dense_end, end], -1).minimum(end[..., None])


def compute_mask_ranges(mask: Tensor, row_count: int, column_count: int) -> Tensor:
    """Returns int32[..., row strips + column strips, 4], of (start, dense_start, dense_end, end).

    A strip of rows sees nothing outside columns [start, end), and everything in its first run of
    fully visible columns, [dense_start, dense_end). Strips of columns have the same for rows.
    """
    mask = mask.expand(*mask.shape[:-2], row_count, column_count)
    return torch.cat([_compute_strip_ranges(mask), _compute_strip_ranges(mask.mT)], -2).int()


def attention(
    query: Tensor,
    keys: Tensor,
    value: Tensor,
    bias: Tensor | None,
    p: float | Tensor,
    key: Tensor,
    causal: bool,
    scale: float,
    masked: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Fully masked rows give 0. `masked`, if given, applies dropout to the weights instead."""
    scores = compute_scores(query, keys, bias, causal, scale)
    with torch.autocast(query.device.type, enabled=False):
        is_hidden = (scores == -math.inf).all(dim=-1, keepdim=True)
        weights = scores.masked_fill(is_hidden, 0).softmax(dim=-1).masked_fill(is_hidden, 0)
        weights = dropout(weights, p, key, order=()) if masked is None else masked(weights)
        return (weights @ upcast(value)).to(query.dtype)
