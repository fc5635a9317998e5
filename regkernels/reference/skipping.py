"""Stochastic depth that computes a branch only for a selection of the batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.dtypes import get_compute_dtype
from . import stream
from .dropout import get_dropout_scale
from .mixup import invert_permutation

COUNT_TOLERANCE = 1e-9  # in floating point, (1 - 0.7) * 10 is slightly more than 3


class SampleSelection(NamedTuple):
    """Maps between a batch and the smaller batch of its selected samples, in the same order."""

    indices: Tensor  # int64[count]: the selected samples, ascending
    rows: Tensor  # int64[batch_size]: each sample's position in `indices`, or -1
    weights: Tensor  # [count]: the factor of each selected sample's branch


def sample_selection(
    permutation: Tensor, key: Tensor, p: float | Tensor, count: int, rescale: bool, like: Tensor
) -> SampleSelection:
    """Selects `permutation[:count]`, of which `(1 - p) * batch_size` on average have a weight.

    That number is rounded up, and the last of those samples gets weight 0 with the probability that
    corrects the rounding. Any surplus samples get weight 0. The weights have the dtype of `like`.
    """
    device = permutation.device
    expected_count = (1 - stream.clamp_probability(p, device)) * permutation.shape[0]
    last_position = (expected_count - COUNT_TOLERANCE).ceil().clamp(min=1) - 1
    excess = last_position + 1 - expected_count
    kept_count = last_position + stream.generate_keep_mask(key, excess, 1, stream.DROPOUT)
    indices, positions = permutation[:count].sort()
    is_selected = invert_permutation(permutation) < count
    rows = torch.where(is_selected, is_selected.cumsum(0) - 1, -1)
    weights = (positions < kept_count.to(device)) * get_dropout_scale(p, like, rescale)
    return SampleSelection(indices, rows, weights)


def index_samples(x: Tensor, index: Tensor, inverse_index: Tensor | None = None) -> Tensor:
    """Returns `x[index]`, with zeros where `index` is -1. `inverse_index` is unused here."""
    return torch.where(_view_per_sample(index, x) >= 0, x[index], 0)


# A function like `index_samples`, which may use the inverse index in backward.
IndexSamples = Callable[[Tensor, Tensor, Tensor], Tensor]


def _view_per_sample(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))


def gather_samples(
    x: Tensor,
    selection: SampleSelection,
    weighted: bool,
    dtype: torch.dtype,
    index: IndexSamples = index_samples,
) -> Tensor:
    """out[i] = x[indices[i]], times weights[i] if `weighted` is set."""
    out = index(x, selection.indices, selection.rows)
    return (out * _view_per_sample(selection.weights, x) if weighted else out).to(dtype)


def add_samples(
    update: Tensor,
    residual: Tensor | None,
    scale: Tensor | None,
    selection: SampleSelection,
    weighted: bool,
    dtype: torch.dtype,
    index: IndexSamples = index_samples,
) -> Tensor:
    """Adds update[i] * scale, times weights[i] if `weighted` is set, to residual[indices[i]]."""
    values = update.to(torch.promote_types(dtype, get_compute_dtype(dtype)))
    if scale is not None:
        values = values * scale
    if weighted:
        values = values * _view_per_sample(selection.weights, update)
    values = index(values, selection.rows, selection.indices)
    return (values if residual is None else residual + values).to(dtype)
