"""Fractional max pooling and stochastic pooling.

Each program processes a tile of planes, rows and columns of the tensor that it writes, so index
arithmetic along one dimension is shared by many elements. Forward loops over each output's window.
Backward gathers from every window that covers an input, so it needs no atomics and is
deterministic.
"""

import math
import operator
import struct
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key

from .launching import launch_kernel, mark_unspecialized
from .stream import generate_philox, get_lane_value
from .tiles import (
    ceil_div,
    get_compute_dtype,
    get_index_dtype,
    next_power_of_two,
    store_rounded,
    upcast,
)

_TILE_SIZE = 1024


class PoolGeometry(NamedTuple):
    shape: tuple[int, ...]  # N, C, D, H, W
    output_shape: tuple[int, ...]
    steps: tuple[float, ...]  # distances between fractional windows
    inverse_steps: tuple[float, ...]


@triton.jit
def get_tile_coordinates(
    shape: tl.tuple, tile_counts: tl.tuple, INDEX_DTYPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Returns this program's plane (N * C), depth, row and column indices, and the valid mask.

    TILE is (planes, rows, columns, channels_last).
    """
    # Only a one-dimensional tile guarantees that adjacent threads access adjacent addresses.
    tile_index, program = tl.arange(0, TILE[0] * TILE[1] * TILE[2]), tl.program_id(0)
    if TILE[3]:
        plane, pixel = tile_index % TILE[0], tile_index // TILE[0]
    else:
        plane, pixel = tile_index // (TILE[1] * TILE[2]), tile_index % (TILE[1] * TILE[2])
    column = program % tile_counts[1] * TILE[2] + pixel % TILE[2]
    row = program // tile_counts[1] % tile_counts[0] * TILE[1] + pixel // TILE[2]
    program = program // (tile_counts[0] * tile_counts[1])
    plane = (program // shape[2]).to(INDEX_DTYPE) * TILE[0] + plane
    last_plane = (tl.zeros((), INDEX_DTYPE) + shape[0]) * shape[1] - 1
    valid = (plane <= last_plane) & (row < shape[3]) & (column < shape[4])
    return tl.minimum(plane, last_plane), program % shape[2], row, column, valid


@triton.jit
def get_plane_pointer(
    data_ptr: tl.tensor, strides: tl.tuple, plane: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    sample, channel = (plane // channels).to(tl.int64), (plane % channels).to(tl.int64)
    return data_ptr + (sample * strides[0] + channel * strides[1])


@triton.jit
def get_plane_offset(
    strides: tl.tuple, coordinates: tl.tuple, INDEX_DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns the offset of (depth, row, column) within a strided plane."""
    offset = (
        coordinates[0].to(INDEX_DTYPE) * strides[2] + coordinates[2].to(INDEX_DTYPE) * strides[4]
    )
    return offset + coordinates[1].to(INDEX_DTYPE) * strides[3]


@triton.jit
def get_contiguous_offset(
    shape: tl.tuple, coordinates: tl.tuple, INDEX_DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns the offset of (depth, row, column) within a contiguous plane."""
    return (coordinates[0].to(INDEX_DTYPE) * shape[3] + coordinates[1]) * shape[4] + coordinates[2]


@triton.jit
def get_plane_uniforms(
    key: tl.tensor, offset: tl.tensor, samples_ptr: tl.tensor, plane: tl.tensor
) -> tl.tuple:
    if samples_ptr is None:
        words = generate_philox(key, offset, plane.to(tl.int64))
        scale = 5.960464477539063e-08
        result = (
            (words[0] >> 8).to(tl.float32) * scale,
            (words[1] >> 8).to(tl.float32) * scale,
            (words[2] >> 8).to(tl.float32) * scale,
        )
    else:
        plane_samples_ptr = samples_ptr + plane.to(tl.int64) * 3
        result = (
            tl.load(plane_samples_ptr),
            tl.load(plane_samples_ptr + 1),
            tl.load(plane_samples_ptr + 2),
        )
    return result


@triton.jit
def get_window_start(
    geometry: tl.tuple,
    uniforms: tl.tuple,
    index: tl.tensor,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDES: tl.constexpr,
) -> tl.tensor:
    if STRIDES is not None:
        start = index * STRIDES[DIM]
    else:
        last, step = geometry.shape[2 + DIM] - WINDOW[DIM], geometry.steps[DIM]
        shift = (uniforms[DIM] * step).to(tl.int32)
        start = ((index.to(tl.float32) + uniforms[DIM]) * step).to(tl.int32) - shift
        start = tl.where(index == geometry.output_shape[2 + DIM] - 1, last, tl.minimum(start, last))
    return start


@triton.jit
def load_window_element(
    corner_ptr: tl.tensor,
    strides: tl.tuple,
    window_index: tl.tensor,
    WINDOW: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> tl.tensor:
    coordinates = (
        window_index // (WINDOW[1] * WINDOW[2]),
        window_index // WINDOW[2] % WINDOW[1],
        window_index % WINDOW[2],
    )
    return upcast(tl.load(corner_ptr + get_plane_offset(strides, coordinates, INDEX_DTYPE)))


@triton.jit(do_not_specialize=["key", "offset"])
def pool_kernel(
    out_ptr: tl.tensor,
    out_strides: tl.tuple,
    indices_ptr: tl.tensor,
    x_ptr: tl.tensor,
    strides: tl.tuple,
    tile_counts: tl.tuple,
    geometry: tl.tuple,
    samples_ptr: tl.tensor,
    key: tl.tensor,
    offset: tl.int64,
    WINDOW: tl.constexpr,
    STRIDES: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    WINDOW_SIZE: tl.constexpr = WINDOW[0] * WINDOW[1] * WINDOW[2]
    output_shape = geometry.output_shape
    plane, depth, row, column, valid = get_tile_coordinates(
        output_shape, tile_counts, INDEX_DTYPE, TILE
    )
    uniforms = get_plane_uniforms(key, offset, samples_ptr, plane)
    # Out-of-bounds outputs repeat the last one, so that loads need no mask.
    coordinates = (
        depth,
        tl.minimum(row, output_shape[3] - 1),
        tl.minimum(column, output_shape[4] - 1),
    )
    starts = (
        get_window_start(geometry, uniforms, coordinates[0], 0, WINDOW, STRIDES),
        get_window_start(geometry, uniforms, coordinates[1], 1, WINDOW, STRIDES),
        get_window_start(geometry, uniforms, coordinates[2], 2, WINDOW, STRIDES),
    )
    plane_ptr = get_plane_pointer(x_ptr, strides, plane, output_shape[1])
    window_ptr = plane_ptr + get_plane_offset(strides, starts, INDEX_DTYPE)
    plane_position = plane.to(tl.int64) * output_shape[2] * output_shape[3] * output_shape[4]
    position = plane_position + get_contiguous_offset(output_shape, coordinates, INDEX_DTYPE)

    window_index, selected = tl.zeros((), tl.int32), tl.zeros(valid.shape, tl.int32)
    result = tl.full(valid.shape, -float("inf") if STRIDES is None else 0.0, COMPUTE_DTYPE)
    while window_index < WINDOW_SIZE:
        values = load_window_element(window_ptr, strides, window_index, WINDOW, INDEX_DTYPE)
        if STRIDES is None:
            is_new_max = (values > result) | (values != values)
            result = tl.where(is_new_max, values, result)
            selected = tl.where(is_new_max, window_index, selected)
        else:
            result += tl.where(values < 0, 0.0, values)
        window_index += 1
    if STRIDES is not None:
        random_value = get_lane_value(
            generate_philox(key, offset, position >> 3), (position & 7).to(tl.int32)
        )
        cutoff = (random_value >> 9).to(COMPUTE_DTYPE) * 1.1920928955078125e-07 * result
        cumulative = tl.zeros(valid.shape, COMPUTE_DTYPE)
        selected = selected + WINDOW_SIZE
        window_index = window_index * 0
        while window_index < WINDOW_SIZE:
            weights = load_window_element(window_ptr, strides, window_index, WINDOW, INDEX_DTYPE)
            cumulative += tl.where(weights < 0, 0.0, weights)
            is_selected = (cumulative > cutoff) & (selected == WINDOW_SIZE)
            result = tl.where(is_selected, weights, result)
            selected = tl.where(is_selected, window_index, selected)
            window_index += 1
    out_plane_ptr = get_plane_pointer(out_ptr, out_strides, plane, output_shape[1])
    out_ptrs = out_plane_ptr + get_plane_offset(out_strides, coordinates, INDEX_DTYPE)
    store_rounded(out_ptrs, result, valid)
    tl.store(indices_ptr + position, selected.to(indices_ptr.dtype.element_ty), valid)


@triton.jit
def get_last_window(
    geometry: tl.tuple,
    uniforms: tl.tuple,
    coordinate: tl.tensor,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDES: tl.constexpr,
) -> tl.tensor:
    """Returns the index of the last window that starts at or before `coordinate`."""
    if STRIDES is not None:
        index = tl.minimum(coordinate // STRIDES[DIM], geometry.output_shape[2 + DIM] - 1)
    else:
        # Window i qualifies if i < (coordinate + 1 + shift) / step - u. For extents up to 2^20 the
        # rounding error of that bound is below 0.5, so the nearest integer is the index or one
        # more.
        shifted_end = coordinate + 1 + (uniforms[DIM] * geometry.steps[DIM]).to(tl.int32)
        estimate = shifted_end.to(tl.float32) * geometry.inverse_steps[DIM] + (0.5 - uniforms[DIM])
        index = estimate.to(tl.int32)
        index = tl.minimum(index, geometry.output_shape[2 + DIM] - 1)
        start = get_window_start(geometry, uniforms, index, DIM, WINDOW, STRIDES)
        index -= (start > coordinate).to(tl.int32)
    return index


@triton.jit
def get_covering_window(
    geometry: tl.tuple,
    uniforms: tl.tuple,
    coordinate: tl.tensor,
    steps_back: tl.tensor,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDES: tl.constexpr,
) -> tl.tuple:
    """Returns the window `steps_back` before the last, and the offset of `coordinate` in it.

    If that window does not cover `coordinate`, the offset is too large to match any stored index.
    """
    index = get_last_window(geometry, uniforms, coordinate, DIM, WINDOW, STRIDES) - steps_back
    window_offset = coordinate - get_window_start(geometry, uniforms, index, DIM, WINDOW, STRIDES)
    covers = (index >= 0) & (window_offset < WINDOW[DIM])
    return tl.maximum(index, 0), tl.where(
        covers, window_offset, WINDOW[0] * WINDOW[1] * WINDOW[2] + 1
    )


@triton.jit(do_not_specialize=["key", "offset"])
def pool_backward_kernel(
    out_ptr: tl.tensor,
    out_strides: tl.tuple,
    indices_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    strides: tl.tuple,
    MAX_OVERLAP: tl.constexpr,
    tile_counts: tl.tuple,
    geometry: tl.tuple,
    samples_ptr: tl.tensor,
    key: tl.tensor,
    offset: tl.int64,
    WINDOW: tl.constexpr,
    STRIDES: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """MAX_OVERLAP is the number of windows that can cover one input, along each dimension."""
    output_shape = geometry.output_shape
    plane, depth, row, column, valid = get_tile_coordinates(
        geometry.shape, tile_counts, INDEX_DTYPE, TILE
    )
    uniforms = get_plane_uniforms(key, offset, samples_ptr, plane)
    indices_ptr += plane.to(tl.int64) * output_shape[2] * output_shape[3] * output_shape[4]
    grad_output_ptr = get_plane_pointer(grad_output_ptr, strides, plane, output_shape[1])
    total, candidate = tl.zeros(valid.shape, COMPUTE_DTYPE), tl.zeros((), tl.int32)
    CANDIDATES: tl.constexpr = MAX_OVERLAP[0] * MAX_OVERLAP[1] * MAX_OVERLAP[2]
    while candidate < CANDIDATES:
        # Unrolling lets the candidates share their index arithmetic along each dimension.
        for _ in tl.static_range(CANDIDATES if CANDIDATES <= 9 else 1):
            i, depth_offset = get_covering_window(
                geometry, uniforms, depth, candidate // (MAX_OVERLAP[1] * MAX_OVERLAP[2]), 0,
                WINDOW, STRIDES,
            )  # fmt: skip
            j, row_offset = get_covering_window(
                geometry, uniforms, row, candidate // MAX_OVERLAP[2] % MAX_OVERLAP[1], 1, WINDOW,
                STRIDES,
            )  # fmt: skip
            k, column_offset = get_covering_window(
                geometry, uniforms, column, candidate % MAX_OVERLAP[2], 2, WINDOW, STRIDES
            )
            index_ptrs = indices_ptr + get_contiguous_offset(output_shape, (i, j, k), INDEX_DTYPE)
            selected = tl.load(index_ptrs).to(INDEX_DTYPE)
            window_row = depth_offset.to(INDEX_DTYPE) * WINDOW[1] + row_offset
            is_selected = selected == window_row * WINDOW[2] + column_offset
            grad_ptrs = grad_output_ptr + get_plane_offset(strides, (i, j, k), INDEX_DTYPE)
            total += upcast(tl.load(grad_ptrs, is_selected, 0.0))
            candidate += 1
    out_plane_ptr = get_plane_pointer(out_ptr, out_strides, plane, output_shape[1])
    out_offsets = get_plane_offset(out_strides, (depth, row, column), INDEX_DTYPE)
    store_rounded(out_plane_ptr + out_offsets, total, valid)


def _get_window_steps(
    extents: Sequence[int], output_size: Sequence[int], window: Sequence[int]
) -> tuple[float, ...]:
    """Rounding the float64 quotient to float32 gives the same result as a float32 division."""
    steps = [
        (extent - width) / max(size - 1, 1)
        for extent, size, width in zip(extents, output_size, window, strict=True)
    ]
    return struct.unpack("3f", struct.pack("3f", *steps))


def _get_5d_shape(tensor: Tensor) -> tuple[int, ...]:
    """Returns (N, C, D, H, W), with D = 1 for a 4-D tensor."""
    shape = tuple(tensor.shape)
    return shape if len(shape) == 5 else (*shape[:2], 1, *shape[2:])


def _get_5d_strides(tensor: Tensor) -> tuple[int, ...]:
    strides = tensor.stride()
    return strides if len(strides) == 5 else (*strides[:2], 0, *strides[2:])


def _get_geometry(x: Tensor, output: Tensor, window: Sequence[int]) -> PoolGeometry:
    steps = _get_window_steps(_get_5d_shape(x)[2:], _get_5d_shape(output)[2:], window)
    return PoolGeometry(
        _get_5d_shape(x), _get_5d_shape(output), steps, tuple(1 / max(step, 1) for step in steps)
    )


def _launch_pooling(
    kernel: triton.JITFunction,
    tensors: tuple[Tensor, Tensor, Tensor],
    max_overlap: tuple[tuple[int, ...], ...],
    geometry: PoolGeometry,
    rng_args: tuple[object, ...],
    window: Sequence[int],
    strides: Sequence[int],
) -> None:
    out, indices, source = tensors
    batch_size, channels, depth, height, width = _get_5d_shape(out)
    channels_last = out.stride(1) == 1 and channels > 1
    tile_side = next_power_of_two(max(min(height, width), 8), 32)
    rows, columns = (8, 4) if channels_last else (tile_side, tile_side)
    planes = _TILE_SIZE // (rows * columns)
    tile_counts = ceil_div(height, rows), ceil_div(width, columns)
    max_offsets = [
        sum(map(operator.mul, _get_5d_shape(tensor)[2:], _get_5d_strides(tensor)[2:]))
        for tensor in tensors
    ]
    # This bounds the indices formed from get_covering_window's out-of-range offsets.
    max_window_index = 2 * math.prod(window) * window[1] * window[2]
    index_dtype = get_index_dtype(max(batch_size * channels, max_window_index, *max_offsets))
    # Without overlapping windows, backward has enough registers for 16 elements per thread.
    num_warps = 2 if max_overlap == ((1, 1, 1),) else 4
    launch_kernel(
        kernel,
        (ceil_div(batch_size * channels, planes) * depth * tile_counts[0] * tile_counts[1],),
        *mark_unspecialized((out, _get_5d_strides(out), indices, source, _get_5d_strides(source))),
        *max_overlap, *mark_unspecialized((tile_counts, geometry)), *rng_args,
        tuple(window), tuple(strides) or None, index_dtype, get_compute_dtype(out),
        (planes, rows, columns, channels_last),
        num_warps=num_warps,
    )  # fmt: skip


def pool(
    out: Tensor,
    indices: Tensor,
    x: Tensor,
    key: Key | None,
    samples: Tensor | None,
    window: Sequence[int],
    strides: Sequence[int],
    offset: int,
) -> None:
    geometry, rng_args = _get_geometry(x, out, window), (samples, key, offset)
    _launch_pooling(pool_kernel, (out, indices, x), (), geometry, rng_args, window, strides)


def unpool(
    out: Tensor,
    grad_output: Tensor,
    indices: Tensor,
    key: Key | None,
    samples: Tensor | None,
    window: Sequence[int],
    strides: Sequence[int],
    offset: int,
) -> None:
    geometry, rng_args = _get_geometry(out, grad_output, window), (samples, key, offset)
    # Rounding errors can bring fractional windows closer together than their step.
    dims = zip(geometry.shape[2:], window, geometry.steps, strict=True)
    fractional_overlap = (
        int((size + extent / 2**20) / max(step, 1)) + 1 for extent, size, step in dims
    )
    overlap = map(ceil_div, window, strides) if strides else fractional_overlap
    max_overlap = tuple(map(min, overlap, geometry.output_shape[2:]))
    _launch_pooling(
        pool_backward_kernel, (out, indices, grad_output), (max_overlap,), geometry, rng_args,
        window, strides,
    )  # fmt: skip
