"""Gaussian gradient noise that is equal across data-parallel replicas."""

import functools
import itertools

import torch
import torch.distributed as dist
from torch import Tensor

from .._dispatch.keys import new_key, resolve_key
from .._dispatch.sharding import DropoutOptions
from .._utils.checks import check_integer, check_nonnegative, copy_rate, is_zero_rate
from .._utils.parameters import Parameters, check_parameters, get_weight_grad_pairs, list_parameters
from .._utils.types import Key, Rate
from ..reference import stream
from .multi_tensor import get_dense_gradients
from .noise import apply_gaussian_noise


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def broadcast_new_key(device: torch.device) -> Tensor:
    """Returns rank 0's next key on every rank: on `device`, if the process group supports it."""
    # The configuration has the form "cpu:gloo,cuda:nccl".
    device_types = [entry.partition(":")[0] for entry in dist.get_backend_config().split(",")]
    key = new_key(device=device if device.type in device_types else device_types[0])
    dist.broadcast(key, src=0)
    return key


def _count_positions(size: int) -> int:
    """Returns the length of a gradient's range of the random stream. A group gives four normals."""
    return (size + 3) // 4 * stream.GROUP_SIZE


@functools.lru_cache(maxsize=64)
def _compute_offsets(sizes: tuple[int, ...]) -> tuple[int, ...]:
    spans = map(_count_positions, sizes[:-1])
    return tuple(itertools.accumulate(spans, initial=int(stream.GRADIENT_NOISE)))


def _move_key(key: Key, device: torch.device) -> Key:
    return key.to(device) if isinstance(key, Tensor) else key._replace(device=device)


def add_gradient_noise_(params: Parameters, std: Rate, key: Key | None) -> None:
    """Adds noise to each `.grad`. Each gradient uses its own range of the key's random stream."""
    params = list_parameters(params)
    dense = get_dense_gradients(params)
    grads = dense.grads if dense else [grad for _, grad in get_weight_grad_pairs(params)]
    if not grads or is_zero_rate(std):
        return
    key = resolve_key(key, (key if isinstance(key, Tensor) else grads[0]).device)
    if dense:
        torch.autograd.graph.increment_version(grads)
        key, std = _move_key(key, dense.device), copy_rate(std, dense.device)
        dense.kernels.add_gradient_noise(grads, key, std, _compute_offsets(dense.sizes))
        return
    offset = int(stream.GRADIENT_NOISE)
    for grad in grads:
        options = DropoutOptions(std, True, True, (), _move_key(key, grad.device))
        apply_gaussian_noise(grad, options, False, offset)
        offset += _count_positions(grad.numel())


@torch.no_grad()
def gradient_noise_(
    params: Parameters,
    step: int,
    eta: float = 0.01,
    gamma: float = 0.55,
    *,
    key: Tensor | None = None,
) -> None:
    """Adds Gaussian noise of variance `eta / (1 + step)^gamma` to each `.grad` (Neelakantan et al.
    2015).

    Like `clip_grad_norm_`, call it after `GradScaler.unscale_`. Under `torch.distributed`, a call
    without `key` broadcasts rank 0's key so that replicas stay equal, so every rank must make the
    call. Passing the same `key` on every replica avoids the broadcast.

    >>> w = torch.zeros(10**6, requires_grad=True)
    >>> w.grad = torch.zeros(10**6)
    >>> rk.gradient_noise_([w], step=0, eta=0.25)
    >>> round(w.grad.std().item(), 2)
    0.5
    """
    step, gamma = check_integer("step", step, 0), check_nonnegative("gamma", gamma)
    std = (check_nonnegative("eta", eta) / (1 + step) ** gamma) ** 0.5
    weights = list_parameters(params)
    if key is None and std and is_distributed():
        key = broadcast_new_key(check_parameters(weights)[0].device)
    add_gradient_noise_(weights, std, key)
