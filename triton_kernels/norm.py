"""Dropout, residual add and layer norm or RMS norm. Each program keeps whole rows in registers, so
each tensor is read or written once.

Packs are aligned to the flattened tensor, like the mask's groups, so a row whose width is not a
multiple of eight starts inside a pack. Backward accumulates the weight and bias gradients in the
same kernel if the rows are aligned and enough registers remain, and otherwise in a second kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key, Rate

from .launching import launch_kernel
from .masks import generate_mask_factors
from .stream import RNG_ARGS, divide_rounded, split_rate, to_float64
from .tiles import (
    PACK,
    ceil_div,
    get_operand,
    hint_pack_multiple,
    is_in_bounds,
    load_tile,
    next_power_of_two,
    store_rounded,
    store_tile,
    upcast,
)

_MAX_FUSED_ROW_PACKS = 512
# Packs per tile for narrow rows. When the weight gradient is fused into backward, there is one
# program per chunk of rows. For 4,096 rows they are all resident on an H100, two per
# multiprocessor, and eight warps each are intended to saturate memory bandwidth.
_TILE_PACKS, _FUSED_TILE_PACKS, _FUSED_NUM_WARPS = 128, 256, 8
_MAX_BLOCK_ROWS = 16  # about the number of rows in a chunk
_COLUMN_PACKS = 128


@triton.jit
def get_row_tile(
    first_row: tl.tensor,
    end: tl.tensor,
    width: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """Returns the tile of the rows from `first_row`, each element's column and each pack's row.

    The tile has no row axis, because Triton 3.6 would assign adjacent threads to different rows.
    """
    tile_index, lane = tl.arange(0, BLOCK_ROWS * BLOCK_PACKS)[:, None], tl.arange(0, 8)[None, :]
    row, pack = first_row + tile_index // BLOCK_PACKS, tile_index % BLOCK_PACKS
    start, length = row * width, tl.where(row < end, width, 0)
    if RAGGED:
        column = pack * 8 + lane - (start & 7).to(tl.int32)
        tile = ((start >> 3) + pack) * 8, lane, (column >= 0) & (column < length)
    else:
        column = pack * 8 + lane
        tile = start + pack * 8, lane, pack * 8 < length
    return tile, column, row


@triton.jit
def compute_row_mean(
    values: tl.tensor, width: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_PACKS: tl.constexpr
) -> tl.tensor:
    """Returns each row's mean, broadcast to the row's packs."""
    total = tl.sum(tl.reshape(tl.sum(values, 1), (BLOCK_ROWS, BLOCK_PACKS)), 1, keep_dims=True)
    mean = divide_rounded(total, tl.zeros(total.shape, values.dtype) + width)
    return tl.reshape(
        tl.broadcast_to(mean, (BLOCK_ROWS, BLOCK_PACKS)), (BLOCK_ROWS * BLOCK_PACKS, 1)
    )


@triton.jit(do_not_specialize=[*RNG_ARGS, "row_count", "eps"])
def add_norm_kernel(
    normed: tl.tuple,
    summed: tl.tuple,
    stats_ptr: tl.tensor,
    x: tl.tuple,
    residual: tl.tuple,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    eps: tl.float64,
    key: tl.tensor,
    offset: tl.int64,
    p: tl.float64,
    p_ptr: tl.tensor,
    CENTERED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    width = hint_pack_multiple(width, RAGGED)
    tile, column, row = get_row_tile(
        tl.program_id(0).to(tl.int64) * BLOCK_ROWS, row_count, width, BLOCK_ROWS, BLOCK_PACKS,
        RAGGED,
    )  # fmt: skip
    valid = tile[2]
    values = upcast(load_tile(x, tile))
    if key is not None:
        values *= generate_mask_factors(None, key, offset, p, p_ptr, True, tile, values.dtype)
    # Normalize the rounded sum, because that is what backward reads.
    rounded = (values + upcast(load_tile(residual, tile))).to(summed[0].dtype.element_ty)
    store_tile(summed, tile, rounded)
    values = tl.where(valid, upcast(rounded), 0.0)
    mean = tl.zeros(row.shape, values.dtype)
    if CENTERED:
        mean = compute_row_mean(values, width, BLOCK_ROWS, BLOCK_PACKS)
        values = tl.where(valid, values - mean, 0.0)
    variance = compute_row_mean(values * values, width, BLOCK_ROWS, BLOCK_PACKS)
    variance += to_float64(eps).to(values.dtype)
    rstd = 1 / tl.sqrt(variance)
    is_row_start = (row < row_count) & (
        tl.arange(0, BLOCK_ROWS * BLOCK_PACKS)[:, None] % BLOCK_PACKS == 0
    )
    tl.store(stats_ptr + 2 * row, mean, is_row_start)
    tl.store(stats_ptr + 2 * row + 1, rstd, is_row_start)
    values = values * rstd * tl.load(weight_ptr + column, valid).to(values.dtype)
    if bias_ptr is not None:
        values += tl.load(bias_ptr + column, valid).to(values.dtype)
    store_tile(normed, tile, values)


@triton.jit
def load_grad_and_normalized(
    grad_normed: tl.tuple, summed: tl.tuple, stats_ptr: tl.tensor, row: tl.tensor, tile: tl.tuple
) -> tl.tuple:
    """Both results are zero outside the row."""
    centered = upcast(load_tile(summed, tile)) - tl.load(stats_ptr + 2 * row)
    normalized = centered * tl.load(stats_ptr + 2 * row + 1)
    return tl.where(tile[2], upcast(load_tile(grad_normed, tile)), 0.0), tl.where(
        tile[2], normalized, 0.0
    )


@triton.jit
def store_partials(
    partials_ptr: tl.tensor, chunk: tl.tensor, width: tl.tensor, column: tl.tensor, sums: tl.tuple
) -> None:
    for part in tl.static_range(2):
        ptrs = partials_ptr + (chunk.to(tl.int64) * 2 + part) * width + column
        tl.store(ptrs, sums[part], column < width)


@triton.jit
def compute_row_gradients(
    common_args: tl.tuple,
    grad_normed: tl.tuple,
    grad_summed: tl.tuple,
    summed: tl.tuple,
    key: tl.tensor,
    p_ptr: tl.tensor,
    first_row: tl.tensor,
    end: tl.tensor,
    CENTERED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """Stores both input gradients, and returns the rows' terms of the weight and bias gradients."""
    grad_x_ptr, grad_residual_ptr, stats_ptr, weight_ptr, width, offset, p = common_args
    tile, column, row = get_row_tile(first_row, end, width, BLOCK_ROWS, BLOCK_PACKS, RAGGED)
    row = tl.minimum(row, end - 1)
    pack_start, lane, valid = tile
    grad_output, normalized = load_grad_and_normalized(grad_normed, summed, stats_ptr, row, tile)
    weighted_grad = grad_output * tl.load(weight_ptr + column, valid, 0.0).to(normalized.dtype)
    projection = compute_row_mean(weighted_grad * normalized, width, BLOCK_ROWS, BLOCK_PACKS)
    grad = weighted_grad - normalized * projection
    if CENTERED:
        grad -= compute_row_mean(weighted_grad, width, BLOCK_ROWS, BLOCK_PACKS)
    grad *= tl.load(stats_ptr + 2 * row + 1)
    if grad_summed is not None:
        grad += upcast(load_tile(grad_summed, tile))
    store_rounded(grad_residual_ptr + pack_start + lane, grad, valid)
    if key is not None:
        grad *= generate_mask_factors(None, key, offset, p, p_ptr, True, tile, grad.dtype)
    store_rounded(grad_x_ptr + pack_start + lane, grad, valid)
    return grad_output * normalized, grad_output


@triton.jit(do_not_specialize=[*RNG_ARGS, "row_count", "rows_per_program"])
def add_norm_backward_kernel(
    grad_x_ptr: tl.tensor,
    grad_residual_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    grad_normed: tl.tuple,
    grad_summed: tl.tuple,
    summed: tl.tuple,
    stats_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    row_count: tl.tensor,
    rows_per_program: tl.tensor,
    width: tl.tensor,
    key: tl.tensor,
    offset: tl.int64,
    p: tl.float64,
    p_ptr: tl.tensor,
    CENTERED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    width, row = hint_pack_multiple(width, RAGGED), tl.program_id(0).to(tl.int64) * rows_per_program
    # Triton cannot pass on a nested tuple that contains an OffsetCalculator, so the operands are
    # separate arguments.
    common_args = grad_x_ptr, grad_residual_ptr, stats_ptr, weight_ptr, width, offset, p
    end = tl.minimum(row + rows_per_program, row_count)
    if partials_ptr is None:
        # Without a loop, no invariants are hoisted into registers, which the widest rows all need.
        compute_row_gradients(
            common_args, grad_normed, grad_summed, summed, key, p_ptr, row, end, CENTERED,
            BLOCK_ROWS, BLOCK_PACKS, RAGGED,
        )  # fmt: skip
    else:
        grad_weight = tl.zeros((BLOCK_ROWS * BLOCK_PACKS, 8), stats_ptr.dtype.element_ty)
        grad_bias = grad_weight
        while row < end:
            terms = compute_row_gradients(
                common_args, grad_normed, grad_summed, summed, key, p_ptr, row, end, CENTERED,
                BLOCK_ROWS, BLOCK_PACKS, RAGGED,
            )  # fmt: skip
            grad_weight += terms[0]
            grad_bias += terms[1]
            row += BLOCK_ROWS
        sums = (
            tl.sum(tl.reshape(grad_weight, (BLOCK_ROWS, BLOCK_PACKS * 8)), 0),
            tl.sum(tl.reshape(grad_bias, (BLOCK_ROWS, BLOCK_PACKS * 8)), 0),
        )
        store_partials(partials_ptr, tl.program_id(0), width, tl.arange(0, BLOCK_PACKS * 8), sums)


@triton.jit(do_not_specialize=["row_count", "rows_per_program"])
def affine_grad_kernel(
    partials_ptr: tl.tensor,
    grad_normed: tl.tuple,
    summed: tl.tuple,
    stats_ptr: tl.tensor,
    row_count: tl.tensor,
    rows_per_program: tl.tensor,
    width: tl.tensor,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    width, row = hint_pack_multiple(width, RAGGED), tl.program_id(0).to(tl.int64) * rows_per_program
    end = tl.minimum(row + rows_per_program, row_count)
    start = (tl.program_id(1) * BLOCK_PACKS + tl.arange(0, BLOCK_PACKS)[:, None]) * 8
    lane = tl.arange(0, 8)[None, :]
    valid = is_in_bounds(start, lane, width, RAGGED)
    grad_weight = tl.zeros((BLOCK_PACKS, 8), stats_ptr.dtype.element_ty)
    grad_bias = grad_weight
    while row < end:
        tile = row * width + start, lane, valid
        grad, normalized = load_grad_and_normalized(grad_normed, summed, stats_ptr, row, tile)
        grad_weight += grad * normalized
        grad_bias += grad
        row += 1
    store_partials(partials_ptr, tl.program_id(0), width, start + lane, (grad_weight, grad_bias))


class _TileShape(NamedTuple):
    rows: int
    packs: int


def _get_geometry(width: int, fuse_affine_grad: bool = False) -> tuple[_TileShape, bool, int]:
    """Returns the tile shape, whether rows are ragged, and the number of warps."""
    ragged = width % PACK != 0
    block_packs = next_power_of_two(max(ceil_div(width, PACK) + ragged, 4), 2**11)
    tile_packs = _FUSED_TILE_PACKS if fuse_affine_grad else _TILE_PACKS
    packs_per_warp, max_warps = (32, _FUSED_NUM_WARPS) if fuse_affine_grad else (64, 16)
    block_rows = min(ceil_div(tile_packs, block_packs), _MAX_BLOCK_ROWS)
    num_warps = min(block_rows * block_packs // packs_per_warp, max_warps)
    return _TileShape(block_rows, block_packs), ragged, num_warps


def add_norm(
    normed: Tensor,
    summed: Tensor,
    stats: Tensor,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    key: Key | None,
    p: Rate,
    eps: float,
    centered: bool,
    order: Sequence[int],
    offset: int,
) -> None:
    tile_shape, ragged, num_warps = _get_geometry(len(weight))
    launch_kernel(
        add_norm_kernel,
        (ceil_div(len(stats), tile_shape.rows),),
        get_operand(normed, order), get_operand(summed, order), stats, get_operand(x, order),
        get_operand(residual, order), weight, bias,
        len(stats), len(weight), eps, key, offset, *split_rate(p), centered, *tile_shape, ragged,
        num_warps=num_warps,
    )  # fmt: skip


def add_norm_backward(
    grad_x: Tensor,
    grad_residual: Tensor,
    partials: Tensor,
    grad_normed: Tensor,
    grad_summed: Tensor | None,
    summed: Tensor,
    stats: Tensor,
    weight: Tensor,
    key: Key | None,
    p: Rate,
    centered: bool,
    order: Sequence[int],
    offset: int,
) -> None:
    row_count, width, chunk_count = len(stats), len(weight), len(partials)
    fuse_affine_grad = width % PACK == 0 and width <= _MAX_FUSED_ROW_PACKS * PACK
    tile_shape, ragged, num_warps = _get_geometry(width, fuse_affine_grad)
    rows_per_program = ceil_div(row_count, chunk_count)
    launch_kernel(
        add_norm_backward_kernel,
        (chunk_count if fuse_affine_grad else ceil_div(row_count, tile_shape.rows),),
        grad_x, grad_residual, partials if fuse_affine_grad else None,
        get_operand(grad_normed, order), get_operand(grad_summed, order),
        get_operand(summed, order), stats, weight, row_count,
        rows_per_program if fuse_affine_grad else tile_shape.rows, width, key, offset,
        *split_rate(p), centered, *tile_shape, ragged,
        num_warps=num_warps,
    )  # fmt: skip
    if not fuse_affine_grad:
        launch_kernel(
            affine_grad_kernel,
            (chunk_count, ceil_div(width, _COLUMN_PACKS * PACK)),
            partials, get_operand(grad_normed, order, not ragged),
            get_operand(summed, order, not ragged), stats, row_count, rows_per_program, width,
            _COLUMN_PACKS, ragged,
        )  # fmt: skip
