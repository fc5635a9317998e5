"""DropConnect with a mask per sample, generated inside the matrix product. Bound by Philox.

A tile is BLOCK_ROWS mask rows by BLOCK_PACKS packs, flattened so that all operands share one
layout. In forward, each program computes a few output features of one sample. In backward, it
computes a block of input features in one row of a gradient.
"""

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key, Rate

from .launching import launch_kernel
from .stream import (
    RNG_ARGS,
    generate_philox,
    get_dropout_scale,
    get_keep_threshold,
    get_lane_value,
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

_TILE_PACKS = 256


@triton.jit(do_not_specialize=[*RNG_ARGS, "bias_offset"])
def dropconnect_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    key: tl.tensor,
    offset: tl.int64,
    bias_offset: tl.int64,
    p: tl.float64,
    p_ptr: tl.tensor,
    COMPUTE_DTYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    in_features = hint_pack_multiple(in_features, RAGGED)
    program = tl.program_id(0).to(tl.int64)
    row_blocks = (out_features + BLOCK_ROWS - 1) // BLOCK_ROWS
    sample, first_output = program // row_blocks, program % row_blocks * BLOCK_ROWS
    tile_index, lane = tl.arange(0, BLOCK_ROWS * BLOCK_PACKS)[:, None], tl.arange(0, 8)[None, :]
    # Out-of-bounds rows repeat the last row, and their results are not stored.
    row = tl.minimum(first_output + tile_index // BLOCK_PACKS, out_features - 1)
    rate = load_probability(p, p_ptr)
    keep_threshold, _ = get_keep_threshold(rate)

    groups_per_row = (in_features + 7) // 8
    acc = tl.zeros((BLOCK_ROWS * BLOCK_PACKS, 8), COMPUTE_DTYPE)
    start = tl.zeros((), tl.int64)
    while start < groups_per_row:
        pack = start + tile_index % BLOCK_PACKS
        column, valid = pack * 8 + lane, is_in_bounds(pack * 8, lane, in_features, RAGGED)
        weights = upcast(tl.load(weight_ptr + row * in_features + column, valid, 0.0))
        values = upcast(tl.load(x_ptr + sample * in_features + column, valid, 0.0))
        words = generate_philox(key, offset, (sample * out_features + row) * groups_per_row + pack)
        acc += weights * values * (get_lane_value(words, lane) >= keep_threshold).to(COMPUTE_DTYPE)
        start += BLOCK_PACKS

    total = tl.sum(tl.reshape(acc, (BLOCK_ROWS, BLOCK_PACKS * 8)), 1)
    output = first_output + tl.arange(0, BLOCK_ROWS)
    out_offsets = sample * out_features + output
    if bias_ptr is not None:
        bias_words = generate_philox(key, bias_offset, out_offsets >> 3)
        keep = get_lane_value(bias_words, out_offsets & 7) >= keep_threshold
        bias = upcast(tl.load(bias_ptr + output, output < out_features, 0.0))
        total += bias * keep.to(COMPUTE_DTYPE)
    out_ptrs = out_ptr + out_offsets
    total *= get_dropout_scale(rate, COMPUTE_DTYPE, True)
    store_rounded(out_ptrs, total, output < out_features)


@triton.jit(do_not_specialize=[*RNG_ARGS, "term_count"])
def dropconnect_backward_kernel(
    out_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    other_ptr: tl.tensor,
    term_count: tl.tensor,
    in_features: tl.tensor,
    row_stride: tl.tensor,
    term_stride: tl.tensor,
    key: tl.tensor,
    offset: tl.int64,
    p: tl.float64,
    p_ptr: tl.tensor,
    COMPUTE_DTYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """out[r] = scale * sum over t of mask[r, t] * grad_output[r, t] * other[t]."""
    in_features = hint_pack_multiple(in_features, RAGGED)
    groups_per_row = (in_features + 7) // 8
    program = tl.program_id(0).to(tl.int64)
    column_blocks = (groups_per_row + BLOCK_PACKS - 1) // BLOCK_PACKS
    row = program // column_blocks
    tile_index, lane = tl.arange(0, BLOCK_ROWS * BLOCK_PACKS)[:, None], tl.arange(0, 8)[None, :]
    first_pack = program % column_blocks * BLOCK_PACKS
    pack = first_pack + tile_index % BLOCK_PACKS
    column, valid = pack * 8 + lane, is_in_bounds(pack * 8, lane, in_features, RAGGED)
    rate = load_probability(p, p_ptr)
    keep_threshold, _ = get_keep_threshold(rate)

    acc = tl.zeros((BLOCK_ROWS * BLOCK_PACKS, 8), COMPUTE_DTYPE)
    start = tl.zeros((), tl.int64)
    while start < term_count:
        term = start + tile_index // BLOCK_PACKS
        grad_offsets = row * row_stride + term * term_stride
        grads = upcast(tl.load(grad_output_ptr + grad_offsets, term < term_count, 0.0))
        others = upcast(
            tl.load(other_ptr + term * in_features + column, valid & (term < term_count), 0.0)
        )
        words = generate_philox(key, offset, grad_offsets * groups_per_row + pack)
        keep = get_lane_value(words, lane) >= keep_threshold
        acc += tl.where(keep, grads, grads * 0) * others
        start += BLOCK_ROWS

    total = tl.sum(tl.reshape(acc, (BLOCK_ROWS, BLOCK_PACKS * 8)), 0)
    total *= get_dropout_scale(rate, COMPUTE_DTYPE, True)
    out_columns = first_pack * 8 + tl.arange(0, BLOCK_PACKS * 8)
    store_rounded(out_ptr + row * in_features + out_columns, total, out_columns < in_features)


def _get_tile_shape(in_features: int) -> tuple[int, int, bool]:
    block_packs = next_power_of_two(ceil_div(in_features, PACK), 16)
    return _TILE_PACKS // block_packs, block_packs, in_features % PACK != 0


def dropconnect(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    key: Key,
    p: Rate,
    offset: int,
    bias_offset: int,
) -> None:
    if out.numel() == 0:
        return
    out_features, in_features = weight.shape
    block_rows, block_packs, ragged = _get_tile_shape(in_features)
    launch_kernel(
        dropconnect_kernel,
        (x.shape[0] * ceil_div(out_features, block_rows),),
        out, x, weight, bias, out_features, in_features, key, offset, bias_offset,
        *split_rate(p), get_compute_dtype(x), block_rows, block_packs, ragged,
    )  # fmt: skip


def dropconnect_backward(
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    key: Key,
    p: Rate,
    offset: int,
) -> None:
    out_features, in_features = weight.shape
    block_rows, block_packs, ragged = _get_tile_shape(in_features)
    for out, other, strides in (
        (grad_x, weight, (out_features, 1)),
        (grad_weight, x, (1, out_features)),
    ):
        if out.numel() > 0:
            launch_kernel(
                dropconnect_backward_kernel,
                (out.shape[0] * ceil_div(in_features, block_packs * PACK),),
                out, grad_output, other, other.shape[0], in_features, *strides, key, offset,
                *split_rate(p), get_compute_dtype(x), block_rows, block_packs, ragged,
            )  # fmt: skip
