"""Fractional max pooling and stochastic pooling.

Both save one byte per output for backward: the index of the selected element in its window.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._dispatch import value_checks
from .._dispatch.keys import resolve_key
from .._dispatch.operator import DifferentiableOperator, Grads, NeedsInputGrad
from .._dispatch.replay import replay_calls
from .._torch_compat.modes import is_exporting
from .._utils.checks import (
    check_fraction,
    check_per_axis,
    check_shape_and_device,
    check_tensor,
    to_python_value,
)
from .._utils.dtypes import upcast
from .._utils.layout import get_memory_order
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Key, Order, Sizes, to_optional_key_tensor
from ..backends import Kernels
from ..reference import pooling, stream

PerAxis = int | Sequence[int]
Ratios = float | Sequence[float]

_MAX_EXTENT = 2**20  # window offsets are computed in float32, with subpixel precision


class Geometry(NamedTuple):
    """Sizes along depth, height and width. `strides` is empty for fractional pooling."""

    input_size: Sizes
    output_size: Sizes
    window: tuple[int, ...]
    strides: tuple[int, ...]
    order: Order


class Windows(NamedTuple):
    """Fractional windows are computed from `samples` [N * C, 3] or, if None, from `key`."""

    key: Key | None
    samples: Tensor | None
    geometry: Geometry

    def compute_starts(self, batch_and_channels: Sequence[int]) -> Tensor:
        geometry, key = self.geometry, to_optional_key_tensor(self.key)
        return pooling.compute_window_starts(
            (*batch_and_channels, *geometry.input_size),
            geometry.output_size,
            key,
            self.samples,
            geometry.window,
            geometry.strides,
        )


class PoolArgs(NamedTuple):
    x: Tensor
    windows: Windows


class PoolOutput(NamedTuple):
    values: Tensor
    selections: Tensor  # the index of each value in its window


class PoolSaved(NamedTuple):
    selections: Tensor
    windows: Windows


class UnpoolArgs(NamedTuple):
    x: Tensor
    saved: PoolSaved


def _to_5d(x: Tensor) -> Tensor:
    """Views `x` as N, C, D, H, W, which the reference requires."""
    return x if x.dim() == 5 else x.unsqueeze(2)


def _restore_rank(volumes: Tensor, x: Tensor) -> Tensor:
    return volumes if x.dim() == 5 else volumes.squeeze(2)


def _allocate(like: Tensor, spatial_shape: Sequence[int], order: Order) -> Tensor:
    shape = (*like.shape[:2], *spatial_shape[2 - like.dim() :])
    if not order:
        return like.new_empty(shape)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


class _Pool(DifferentiableOperator[PoolArgs, PoolOutput, PoolSaved, Grads]):
    name = "pool"

    def allocate(self, args: PoolArgs) -> PoolOutput:
        geometry = args.windows.geometry
        out = _allocate(args.x, geometry.output_size, geometry.order)
        return PoolOutput(
            out, out.new_empty(out.shape, dtype=pooling.get_selection_dtype(geometry.window))
        )

    def launch(self, kernels: Kernels, out: PoolOutput, args: PoolArgs) -> None:
        x, (key, samples, geometry) = args
        if x.numel() > 0:
            kernels.pool(*out, x, key, samples, geometry.window, geometry.strides, stream.POOLING)

    def compute_reference(self, args: PoolArgs) -> PoolOutput:
        x, (key, samples, geometry) = args
        sizes = geometry.output_size, geometry.window, geometry.strides
        values, selections = pooling.pool(_to_5d(x), to_optional_key_tensor(key), samples, *sizes)
        return PoolOutput(_restore_rank(values, x), _restore_rank(selections, x))

    def get_saved_state(self, args: PoolArgs, out: PoolOutput) -> PoolSaved:
        return PoolSaved(out.selections, args.windows)

    def backward(
        self, saved: PoolSaved, grad_output: Grads, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        grad_values, _ = grad_output
        return (None if grad_values is None else unpool(UnpoolArgs(grad_values, saved)),)


class _Unpool(DifferentiableOperator[UnpoolArgs, Tensor, PoolSaved, Tensor]):
    name = "unpool"

    def allocate(self, args: UnpoolArgs) -> Tensor:
        geometry = args.saved.windows.geometry
        return _allocate(args.x, geometry.input_size, geometry.order)

    def launch(self, kernels: Kernels, out: Tensor, args: UnpoolArgs) -> None:
        x, (selections, (key, samples, geometry)) = args
        if out.numel() > 0:
            kernels.unpool(
                out, x, selections, key, samples, geometry.window, geometry.strides, stream.POOLING
            )

    def compute_reference(self, args: UnpoolArgs) -> Tensor:
        x, (selections, windows) = args
        shape = (*x.shape[:2], *windows.geometry.input_size)
        starts, window = windows.compute_starts(x.shape[:2]), windows.geometry.window
        return _restore_rank(
            pooling.unpool(_to_5d(x), _to_5d(selections), starts, shape, window), x
        )

    def get_saved_state(self, args: UnpoolArgs, out: Tensor) -> PoolSaved:
        return args.saved

    def backward(
        self, saved: PoolSaved, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        selections, windows = saved
        starts, window = windows.compute_starts(grad_output.shape[:2]), windows.geometry.window
        return (
            _restore_rank(
                pooling.gather_selected(_to_5d(grad_output), _to_5d(selections), starts, window),
                grad_output,
            ),
        )


pool = _Pool()
unpool = _Unpool()


def _check_window(x: Tensor, axis_count: int, kernel_size: PerAxis) -> tuple[int, ...]:
    """Validates `x` and `kernel_size`, and returns the window size along each axis."""
    check_tensor("x", x)
    if x.dim() not in (axis_count + 1, axis_count + 2):
        raise ValueError(
            f"x must have dimensions (N,) C and {axis_count} spatial, got {tuple(x.shape)}"
        )
    window = check_per_axis("kernel_size", kernel_size, axis_count)
    if any(
        not side <= extent <= _MAX_EXTENT
        for side, extent in zip(window, x.shape[-axis_count:], strict=True)
    ):
        raise ValueError(
            f"x must be at least kernel_size, {window}, and at most 2^20 along each axis,"
            f" got {tuple(x.shape)}"
        )
    return window


def _add_batch_dim(x: Tensor, axis_count: int) -> Tensor:
    return x if x.dim() == axis_count + 2 else x.unsqueeze(0)


def _restore_batch_dim(batch: Tensor, x: Tensor) -> Tensor:
    return batch if batch.dim() == x.dim() else batch.squeeze(0)


def _make_geometry(
    x: Tensor, output_size: Sequence[int], window: Sequence[int], strides: Sequence[int] = ()
) -> Geometry:
    batch, unit_axes = _add_batch_dim(x, len(window)), (1,) * (3 - len(window))
    return Geometry(
        (*unit_axes, *batch.shape[2:]),
        (*unit_axes, *output_size),
        (*unit_axes, *window),
        (*unit_axes, *strides) if strides else (),
        get_memory_order(batch),
    )


def _compute_output_size(
    input_size: Sequence[int], window: Sequence[int], size: PerAxis | None, ratio: Ratios | None
) -> tuple[int, ...]:
    if (size is None) == (ratio is None):
        raise ValueError(
            f"exactly one of output_size and output_ratio must be given, got {size} and {ratio}"
        )
    if ratio is not None:
        ratios = to_python_value("output_ratio", ratio)
        ratios = ratios if isinstance(ratios, tuple) else (ratios,) * len(input_size)
        if len(ratios) != len(input_size):
            raise ValueError(f"output_ratio must be one number or {len(input_size)}, got {ratio}")
        size = [
            int(extent * check_fraction("output_ratio", fraction))
            for extent, fraction in zip(input_size, ratios, strict=True)
        ]
    sizes = check_per_axis("output_size", size, len(input_size))
    if any(
        count + side - 1 > extent
        for count, side, extent in zip(sizes, window, input_size, strict=True)
    ):
        raise ValueError(
            f"output_size + kernel_size - 1 must fit the input, {tuple(input_size)}, got {sizes}"
        )
    return sizes


@cache_by_signature
def _plan_fractional_pool(
    axis_count: int, x: Tensor, kernel_size: PerAxis, size: PerAxis | None, ratio: Ratios | None
) -> Geometry:
    window = _check_window(x, axis_count, kernel_size)
    return _make_geometry(
        x, _compute_output_size(x.shape[-axis_count:], window, size, ratio), window
    )


@cache_by_signature
def _plan_stochastic_pool(x: Tensor, kernel_size: PerAxis, stride: PerAxis | None) -> Geometry:
    window = _check_window(x, 2, kernel_size)
    strides = window if stride is None else check_per_axis("stride", stride, 2)
    output_size = [(e - w) // s + 1 for e, w, s in zip(x.shape[-2:], window, strides, strict=True)]
    return _make_geometry(x, output_size, window, strides)


def _check_samples(samples: Tensor, batch: Tensor, axis_count: int) -> Tensor:
    check_shape_and_device("_random_samples", samples, (*batch.shape[:2], axis_count), batch.device)
    samples = samples.detach().float().flatten(0, 1)
    if axis_count == 2:  # PyTorch orders 2-D samples as (W, H), and 3-D samples as (D, H, W)
        samples = torch.stack([samples[:, 0], samples[:, 1], samples[:, 0]], dim=1)
    return value_checks.check_values(
        samples, (samples >= 0) & (samples <= 1), "_random_samples must lie in [0, 1]"
    )


def _fractional_max_pool(
    axis_count: int,
    x: Tensor,
    geometry: Geometry,
    return_indices: bool,
    samples: Tensor | None,
    key: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    if key is None and is_exporting():
        torch_pool: Callable[..., Tensor] = (
            F.fractional_max_pool2d if axis_count == 2 else F.fractional_max_pool3d
        )
        sizes = list(geometry.window[-axis_count:]), list(geometry.output_size[-axis_count:])
        return torch_pool(x, *sizes, return_indices=return_indices, _random_samples=samples)
    batch = _add_batch_dim(x, axis_count)
    if samples is None:
        windows = Windows(resolve_key(key, x.device), None, geometry)
    elif key is None:
        windows = Windows(None, _check_samples(samples, batch, axis_count), geometry)
    else:
        raise ValueError("key must be None when _random_samples is given")
    out, selections = pool(PoolArgs(batch, windows))
    if not return_indices:
        return _restore_batch_dim(out, x)
    starts = windows.compute_starts(batch.shape[:2])
    indices = pooling.compute_input_indices(
        _to_5d(selections), starts, _to_5d(batch).shape, geometry.window
    )
    return _restore_batch_dim(out, x), _restore_batch_dim(_restore_rank(indices, batch), x)


@replay_calls()
def fractional_max_pool2d(
    x: Tensor,
    kernel_size: PerAxis,
    output_size: PerAxis | None = None,
    output_ratio: Ratios | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
    *,
    key: Tensor | None = None,
) -> Any:
    """Fractional max pooling (Graham 2014) of (N,) C, H, W, with PyTorch's arguments and windows.

    Window offsets are computed in float32 for every dtype, and backward is deterministic.

    >>> rk.fractional_max_pool2d(torch.ones(2, 3, 10, 10), 2, output_ratio=0.7).shape
    torch.Size([2, 3, 7, 7])
    """
    geometry = _plan_fractional_pool(2, x, kernel_size, output_size, output_ratio)
    return _fractional_max_pool(2, x, geometry, return_indices, _random_samples, key)


@replay_calls()
def fractional_max_pool3d(
    x: Tensor,
    kernel_size: PerAxis,
    output_size: PerAxis | None = None,
    output_ratio: Ratios | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
    *,
    key: Tensor | None = None,
) -> Any:
    """As `fractional_max_pool2d`, for (N,) C, D, H, W.

    >>> rk.fractional_max_pool3d(torch.ones(1, 6, 6, 6), 2, output_size=4).shape
    torch.Size([1, 4, 4, 4])
    """
    geometry = _plan_fractional_pool(3, x, kernel_size, output_size, output_ratio)
    return _fractional_max_pool(3, x, geometry, return_indices, _random_samples, key)


@replay_calls()
def stochastic_pool2d(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    training: bool = True,
    *,
    key: Tensor | None = None,
) -> Tensor:
    """Stochastic pooling (Zeiler and Fergus 2013) of (N,) C, H, W; `stride` defaults to the window.

    In training, one value of each window is sampled with probability proportional to that value. In
    eval the result is the expectation, `sum(a^2) / sum(a)`. Negative values are treated as 0, and a
    window of zeros gives 0.

    >>> rk.stochastic_pool2d(torch.tensor([[[1.0, 3.0], [0.0, 0.0]]]), 2, training=False)
    tensor([[[2.5000]]])
    """
    geometry = _plan_stochastic_pool(x, kernel_size, stride)
    if not training:
        positive = upcast(x).relu()
        squares, total = (
            F.avg_pool2d(t, geometry.window[1:], geometry.strides[1:])
            for t in (positive.square(), positive)
        )
        return (squares / torch.where(total == 0, 1, total)).to(x.dtype)
    out, _ = pool(
        PoolArgs(_add_batch_dim(x, 2), Windows(resolve_key(key, x.device), None, geometry))
    )
    return _restore_batch_dim(out, x)
