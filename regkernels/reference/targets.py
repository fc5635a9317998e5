"""Dense targets for a mixed batch."""

import torch
from torch import Tensor


def mix_dense_targets(
    target: Tensor, perm: Tensor, lam: Tensor, classes: int, smoothing: float, ignore_index: int
) -> Tensor:
    """Returns `lam * t + (1 - lam) * t[perm]`, where t is the smoothed one-hot `target`."""
    labels = torch.stack([target, target[perm]], dim=1)
    is_valid = labels != ignore_index
    label_weights = torch.stack([lam, 1 - lam], dim=1) * is_valid
    uniform = label_weights.sum(dim=1, keepdim=True) * (smoothing / classes)
    return uniform.expand(-1, classes).scatter_add(
        1, labels * is_valid, label_weights * (1 - smoothing)
    )
