"""Lets a layer choose a composition of ops that the selected backend supports."""

import torch

from .selection import get_kernels


def can_run_kernel(device: torch.device, kernel: str) -> bool:
    """Returns False if the user has forced a backend, such as "cuda", that lacks `kernel`."""
    try:
        get_kernels(device, kernel)
    except RuntimeError:
        return False
    return True
