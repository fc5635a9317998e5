"""linear(dropout(x)) for few output features, with x masked between its load and `tl.dot`.

Each pass reads x once, in BLOCK_M by BLOCK_K tiles that are loaded as packs. In forward, each
program has a block of rows and reduces over a chunk of columns (split-K). In backward, it has a
block of columns and a chunk of rows, and uses one mask for both gradients. A second kernel sums the
chunks in a fixed order, so the result is deterministic.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key, Rate

from .launching import launch_kernel
from .masks import generate_row_keep_bits
from .stream import (
    RNG_ARGS,
    compute_keep_bits,
    generate_philox,
    get_dropout_scale,
    load_probability,
    split_rate,
)
from .tiles import (
    PACK,
    ceil_div,
    get_compute_dtype,
    hint_pack_multiple,
    is_in_bounds,
    next_power_of_two,
    store_rounded,
    upcast,
)

_MIN_DOT_SIZE = 16  # the smallest dimension that tl.dot accepts
_SUM_BLOCK_SIZE = 32
# Three TF32 products are as accurate as float32. Only NVIDIA tensor cores support TF32.
_FLOAT32_PRECISION = tl.constexpr("ieee" if torch.version.hip else "tf32x3")
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def accumulate_dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # the interpreter multiplies bfloat16 bit patterns as integers
        left, right = upcast(left), upcast(right)
    precision: tl.constexpr = _FLOAT32_PRECISION if left.dtype == tl.float32 else None
    return tl.dot(left, right, acc, input_precision=precision, out_dtype=acc.dtype)


@triton.jit
def accumulate_mixed_dot(masked_x: tl.tensor, other: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """For a bfloat16 `masked_x` and a float32 `other`, splits `other` into three bfloat16 terms."""
    if masked_x.dtype == other.dtype:
        acc = accumulate_dot(masked_x, other, acc)
    else:
        high = other.to(tl.bfloat16)
        remainder = other - upcast(high)
        middle = remainder.to(tl.bfloat16)
        low = (remainder - upcast(middle)).to(tl.bfloat16)
        correction = accumulate_dot(
            masked_x, middle, accumulate_dot(masked_x, low, tl.zeros_like(acc))
        )
        # Only the high term may produce infinity or NaN, because only it has the sign of `other`.
        acc += accumulate_dot(
            masked_x, high, tl.where(tl.abs(correction) < float("inf"), correction, 0.0)
        )
    return acc


@triton.jit
def generate_pack_bits(
    key: tl.tensor, offset: tl.tensor, p: tl.tensor, position: tl.tensor, RAGGED: tl.constexpr
) -> tl.tensor:
    """Returns the keep bits of the packs at `position`. In ragged rows a pack spans two groups."""
    if RAGGED:
        keep_bits = generate_row_keep_bits(key, offset, p, position, 1)
    else:
        keep_bits = compute_keep_bits(generate_philox(key, offset, position >> 3), p)
    return keep_bits


@triton.jit
def unpack_bits(keep_bits: tl.tensor) -> tl.tensor:
    return (keep_bits & (1 << tl.arange(0, 8)[None, :])) != 0


@triton.jit
def apply_mask(values: tl.tensor, keep_bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Masks `values` for a product with `dtype`, unscaled. A dropped infinity becomes NaN."""
    keep_dtype: tl.constexpr = values.dtype == tl.bfloat16 and dtype == tl.float32
    converted = values if keep_dtype else values.to(dtype)
    return (upcast(converted) * tl.where(unpack_bits(keep_bits), 1.0, 0.0)).to(converted.dtype)


@triton.jit
def load_block(
    matrix_ptr: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
) -> tl.tensor:
    row, column = row[:, None], column[None, :]
    ptrs = matrix_ptr + row.to(tl.int64) * column_count + column
    return tl.load(ptrs, (row < row_count) & (column < column_count), 0.0)


@triton.jit(do_not_specialize=[*RNG_ARGS, "row_count", "steps_per_chunk"])
def dropout_linear_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    steps_per_chunk: tl.int64,
    row_count: tl.int64,
    in_features: tl.tensor,
    out_features: tl.tensor,
    row_stride: tl.tensor,
    key: tl.tensor,
    offset: tl.int64,
    p: tl.float64,
    p_ptr: tl.tensor,
    COMPUTE_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    in_features = hint_pack_multiple(in_features, RAGGED)
    row_stride = hint_pack_multiple(row_stride, RAGGED)
    first_row, output = tl.program_id(0).to(tl.int64) * BLOCK_M, tl.arange(0, BLOCK_N)
    tile_index, lane = tl.arange(0, BLOCK_M * BLOCK_K // 8)[:, None], tl.arange(0, 8)[None, :]
    row, rate = first_row + tile_index // (BLOCK_K // 8), load_probability(p, p_ptr)

    acc = tl.zeros((BLOCK_M, BLOCK_N), COMPUTE_DTYPE)
    chunk = tl.program_id(1).to(tl.int64)
    start = chunk * steps_per_chunk * BLOCK_K
    end = tl.minimum(start + steps_per_chunk * BLOCK_K, in_features)
    while start < end:
        start = tl.multiple_of(start, BLOCK_K)
        column = start + tile_index % (BLOCK_K // 8) * 8
        valid = (row < row_count) & is_in_bounds(column, lane, in_features, RAGGED)
        values = tl.load(x_ptr + row * row_stride + column + lane, valid, 0.0)
        weights = load_block(
            weight_ptr, output, start + tl.arange(0, BLOCK_K), out_features, in_features
        )
        keep_bits = generate_pack_bits(key, offset, rate, row * in_features + column, RAGGED)
        masked_x = tl.reshape(apply_mask(values, keep_bits, weights.dtype), (BLOCK_M, BLOCK_K))
        acc = accumulate_mixed_dot(masked_x, tl.trans(weights), acc)
        start += BLOCK_K

    acc *= get_dropout_scale(rate, COMPUTE_DTYPE, True)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + output, (output < out_features) & (chunk == 0), 0.0)
        acc += upcast(bias)[None, :]
    out_rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    valid = (out_rows < row_count) & (output[None, :] < out_features)
    store_rounded(
        out_ptr + (chunk * row_count + out_rows) * out_features + output[None, :], acc, valid
    )


@triton.jit(do_not_specialize=[*RNG_ARGS, "row_count", "steps_per_chunk"])
def dropout_linear_backward_kernel(
    grad_x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    steps_per_chunk: tl.int64,
    row_count: tl.int64,
    in_features: tl.tensor,
    out_features: tl.tensor,
    row_stride: tl.tensor,
    key: tl.tensor,
    offset: tl.int64,
    p: tl.float64,
    p_ptr: tl.tensor,
    COMPUTE_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    in_features = hint_pack_multiple(in_features, RAGGED)
    row_stride = hint_pack_multiple(row_stride, RAGGED)
    first_column, chunk = tl.program_id(0).to(tl.int64) * BLOCK_K, tl.program_id(1).to(tl.int64)
    output, columns = tl.arange(0, BLOCK_N), first_column + tl.arange(0, BLOCK_K)
    tile_index, lane = tl.arange(0, BLOCK_M * BLOCK_K // 8)[:, None], tl.arange(0, 8)[None, :]
    column, rate = first_column + tile_index % (BLOCK_K // 8) * 8, load_probability(p, p_ptr)
    scale = get_dropout_scale(rate, COMPUTE_DTYPE, True)
    if grad_x_ptr is not None:
        weights = load_block(weight_ptr, output, columns, out_features, in_features)

    acc = tl.zeros((BLOCK_K, BLOCK_N), COMPUTE_DTYPE)
    start = chunk * steps_per_chunk * BLOCK_M
    end = tl.minimum(start + steps_per_chunk * BLOCK_M, row_count)
    row = start + tile_index // (BLOCK_K // 8)
    # The mask is generated one iteration ahead. Otherwise the compiler rematerializes Philox four
    # more times in tl.dot's layout, which it cannot do for a loop-carried value.
    keep_bits = generate_pack_bits(key, offset, rate, row * in_features + column, RAGGED)
    while start < end:
        row = start + tile_index // (BLOCK_K // 8)
        valid = (row < end) & is_in_bounds(column, lane, in_features, RAGGED)
        if partials_ptr is not None:
            values = tl.load(x_ptr + row * row_stride + column + lane, valid, 0.0)
        grads = load_block(
            grad_output_ptr, start + tl.arange(0, BLOCK_M), output, end, out_features
        )
        next_keep_bits = keep_bits
        if start + BLOCK_M < end:
            next_keep_bits = generate_pack_bits(
                key, offset, rate, (row + BLOCK_M) * in_features + column, RAGGED
            )
        if partials_ptr is not None:
            masked_x = tl.reshape(apply_mask(values, keep_bits, grads.dtype), (BLOCK_M, BLOCK_K))
            acc = accumulate_mixed_dot(tl.trans(masked_x), grads, acc)
        if grad_x_ptr is not None:
            unmasked = accumulate_dot(grads, weights, tl.zeros((BLOCK_M, BLOCK_K), COMPUTE_DTYPE))
            grad_x = tl.reshape(unmasked, (BLOCK_M * BLOCK_K // 8, 8))
            grad_x *= tl.where(unpack_bits(keep_bits), scale, 0.0)
            store_rounded(grad_x_ptr + row * in_features + column + lane, grad_x, valid)
        start, keep_bits = start + BLOCK_M, next_keep_bits

    if partials_ptr is not None:
        partial_offsets = (chunk * out_features + output[None, :]) * in_features + columns[:, None]
        valid = (output[None, :] < out_features) & (columns[:, None] < in_features)
        store_rounded(partials_ptr + partial_offsets, acc * scale, valid)


@triton.jit(do_not_specialize=["chunk_count", "numel"])
def sum_partials_kernel(
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    chunk_count: tl.int64,
    numel: tl.int64,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    acc = tl.zeros((BLOCK_SIZE, BLOCK_SIZE), partials_ptr.dtype.element_ty)
    start = tl.zeros((), tl.int64)
    while start < chunk_count:
        acc += load_block(
            partials_ptr, start + tl.arange(0, BLOCK_SIZE), column, chunk_count, numel
        )
        start += BLOCK_SIZE
    store_rounded(out_ptr + column, tl.sum(acc, 0), column < numel)


class Tiling(NamedTuple):
    compute_dtype: tl.dtype
    block_m: int
    block_k: int
    block_n: int
    ragged: bool
    num_warps: int


def _select_tiling(x: Tensor, weight: Tensor, backward: bool) -> Tiling:
    """A BLOCK_M of 64 takes the fewest instructions. Smaller tiles are used to avoid spills."""
    block_n = max(next_power_of_two(len(weight), 64), _MIN_DOT_SIZE)
    ragged = x.shape[1] % PACK != 0 or x.stride(0) % PACK != 0
    weight_bytes = block_n * weight.element_size()  # per column of a tile
    is_register_heavy = weight.dtype == torch.float32 and block_n > _MIN_DOT_SIZE
    block_m, num_warps = (32, 8) if is_register_heavy else (64, 4)
    if backward and (weight_bytes > 64 or x.element_size() > 2):
        block_m //= 2
    if ragged or weight.dtype == torch.float64:
        block_m, num_warps = _MIN_DOT_SIZE, 8
    return Tiling(get_compute_dtype(weight), block_m, 64, block_n, ragged, num_warps)


def _get_destination(out: Tensor, partials: Tensor) -> Tensor | None:
    if out.numel() == 0:
        return None
    return out if len(partials) == 1 else partials


def _sum_partials(out: Tensor, partials: Tensor) -> None:
    if _get_destination(out, partials) is partials:
        grid = (ceil_div(out.numel(), _SUM_BLOCK_SIZE),)
        launch_kernel(sum_partials_kernel, grid, out, partials, *partials.shape, _SUM_BLOCK_SIZE)


def dropout_linear(
    out: Tensor,
    partials: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    key: Key,
    p: Rate,
    offset: int,
) -> None:
    (row_count, in_features) = x.shape
    chunk_count = len(partials)
    tiling = _select_tiling(x, weight, backward=False)
    *constants, num_warps = tiling
    launch_kernel(
        dropout_linear_kernel,
        (ceil_div(row_count, tiling.block_m), chunk_count),
        _get_destination(out, partials), x, weight, bias,
        ceil_div(in_features, chunk_count * tiling.block_k), row_count, in_features, len(weight),
        x.stride(0), key, offset, *split_rate(p), *constants,
        num_warps=num_warps,
    )  # fmt: skip
    _sum_partials(out, partials)


def dropout_linear_backward(
    grad_x: Tensor,
    grad_weight: Tensor,
    partials: Tensor,
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    key: Key,
    p: Rate,
    offset: int,
) -> None:
    (row_count, in_features) = x.shape
    chunk_count = len(partials)
    tiling = _select_tiling(x, weight, backward=True)
    *constants, num_warps = tiling
    launch_kernel(
        dropout_linear_backward_kernel,
        (ceil_div(in_features, tiling.block_k), chunk_count),
        grad_x if grad_x.numel() else None, _get_destination(grad_weight, partials), grad_output,
        x, weight, ceil_div(row_count, chunk_count * tiling.block_m), row_count, in_features,
        len(weight), x.stride(0), key, offset, *split_rate(p), *constants,
        num_warps=num_warps,
    )  # fmt: skip
    _sum_partials(grad_weight, partials)
