"""Cross entropy with label smoothing and mixed labels."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.dtypes import upcast


class PositionLosses(NamedTuple):
    """Tensors of shape (N, d1...). The gradient is `exp(logits - shifts) * factors - target`."""

    losses: Tensor
    counts: Tensor  # Each position's contribution to the mean's denominator.
    shifts: Tensor
    factors: Tensor


def _compute_weighted_sum(coefficients: Tensor, neg_log_probs: Tensor) -> Tensor:
    """Sums over classes. A logit of -inf with a coefficient of 0 contributes 0, and not NaN."""
    is_masked = (coefficients == 0) & neg_log_probs.isinf()
    return (coefficients * torch.where(is_masked, 0, neg_log_probs)).sum(dim=-1)


def cross_entropy_rows(
    logits: Tensor,
    target: Tensor,
    perm: Tensor | None,
    lam: Tensor | None,
    weight: Tensor | None,
    smoothing: float,
    ignore_index: int,
) -> PositionLosses:
    """Returns the unreduced loss for `logits` of shape (N, C, d1...). `lam` has 1 or N elements.
    Every result is 0 at an ignored position."""
    logits = upcast(logits).movedim(1, -1)
    num_classes = logits.shape[-1]
    weights = logits.new_ones(num_classes) if weight is None else weight.to(logits.dtype)
    if target.is_floating_point():
        class_coefficients = weights * (
            (1 - smoothing) * target.movedim(1, -1).to(logits.dtype) + smoothing / num_classes
        )
        losses = _compute_weighted_sum(class_coefficients, -logits.log_softmax(dim=-1))
        coefficient_sum = class_coefficients.sum(dim=-1)
        counts = torch.ones_like(losses)
    else:
        labels, coefficients = target[..., None], torch.ones_like(logits[..., :1])
        if perm is not None and lam is not None:
            sample_lam = coefficients * lam.to(logits).reshape(lam.numel(), *[1] * target.dim())
            labels = torch.stack([target, target[perm]], dim=-1)
            coefficients = torch.cat([sample_lam, 1 - sample_lam], dim=-1)
        coefficients = coefficients * (labels != ignore_index)
        labels, valid_fraction = labels * (coefficients > 0), coefficients.sum(dim=-1, keepdim=True)
        logits = torch.where(valid_fraction > 0, logits, 0)
        neg_log_probs = -logits.log_softmax(dim=-1)
        label_coefficients = coefficients * weights[labels]
        counts = label_coefficients.sum(dim=-1)
        losses = _compute_weighted_sum(
            (1 - smoothing) * label_coefficients, neg_log_probs.gather(-1, labels)
        )
        coefficient_sum = (1 - smoothing) * counts
        if smoothing:
            class_coefficients = valid_fraction * weights * (smoothing / num_classes)
            losses = losses + _compute_weighted_sum(class_coefficients, neg_log_probs)
            coefficient_sum = coefficient_sum + class_coefficients.sum(dim=-1)
    shifts = logits.detach().amax(dim=-1, keepdim=True)
    exp_sums = (logits.detach() - shifts).exp().sum(dim=-1)
    return PositionLosses(losses, counts, shifts[..., 0], coefficient_sum.detach() / exp_sums)
