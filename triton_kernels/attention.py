"""Attention's forward pass, with an online softmax (Dao et al. 2022).

A program keeps BLOCK_M queries of one head and loops over the keys. It is compute-bound: dropout
adds a multiply, a compare and a select for each score, and stores nothing.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Rate
from regkernels.backends.attention_config import Tile

from .attention_tiles import (
    LOG2_E,
    describe_problem,
    describe_tensor,
    get_block_width,
    get_dropout_terms,
    get_loop_bounds,
    get_loop_range,
    get_row_vectors,
    get_tile_start,
    load_factors,
    load_rows,
    mask_scores,
    pipelined_range,
    store_rows,
    zero_dropped,
)
from .dropout_linear import accumulate_dot
from .launching import launch_kernel
from .stream import split_rate


@triton.jit
def locate_row_block(problem: tl.tuple, BLOCK_M: tl.constexpr) -> tl.tuple:
    """Returns this program's batch, head and first row. The longest causal rows start first."""
    block_count = tl.cdiv(problem.row_count, BLOCK_M)
    head_index, block = tl.program_id(0) // block_count, tl.program_id(0) % block_count
    first_row = (block_count - 1 - block) * BLOCK_M
    return head_index // problem.head_count, head_index % problem.head_count, first_row


@triton.jit(do_not_specialize=["p", "p_ptr"])
def attention_forward_kernel(
    out: tl.tuple,
    statistics: tl.tensor,
    problem: tl.tuple,
    p: tl.float64,
    p_ptr: tl.tensor,
    WIDTHS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HAS_EDGE: tl.constexpr,
) -> None:
    batch, head, first_row = locate_row_block(problem, BLOCK_M)
    key_head, rows, columns = head // problem.group_size, problem.row_count, problem.column_count
    query = load_rows(
        problem.query, batch, head, first_row, rows, BLOCK_M, WIDTHS[0], WIDTHS[1], True
    )
    row_factors = load_factors(problem, batch, head, first_row, BLOCK_M, False, True)
    keep_threshold, keep_scale, _ = get_dropout_terms(p, p_ptr)
    bounds = get_loop_bounds(problem, batch, head, first_row, BLOCK_M, BLOCK_N, False)

    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    BLOCK_VALUE_WIDTH: tl.constexpr = WIDTHS[3]
    accumulator = tl.zeros((BLOCK_M, BLOCK_VALUE_WIDTH), tl.float32)
    to_log2 = LOG2_E if problem.bias is not None else problem.scale * LOG2_E
    for EDGE in tl.static_range(1 + HAS_EDGE):
        start, end = get_loop_range(bounds, EDGE, HAS_EDGE)
        for index in pipelined_range(start, end, BLOCK_N):
            first = get_tile_start(bounds, index, BLOCK_N, EDGE)
            tile = batch, head, first_row, first, tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
            key = load_rows(
                problem.key, batch, key_head, first, columns, BLOCK_N, WIDTHS[0], WIDTHS[1], EDGE
            )
            scores = accumulate_dot(query, tl.trans(key), tl.zeros((BLOCK_M, BLOCK_N), tl.float32))
            scores = mask_scores(problem, tile, scores, EDGE, False)
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            shift = new_max
            if EDGE or problem.bias is not None:
                shift = tl.where(new_max == -float("inf"), 0.0, new_max)
            if problem.bias is not None:  # finfo.min would overflow if it were scaled first
                weights = tl.exp2((scores - shift[:, None]) * to_log2)
            else:
                weights = tl.exp2(scores * to_log2 - (shift * to_log2)[:, None])
            correction = tl.exp2((row_max - shift) * to_log2)
            row_max, row_sum = new_max, row_sum * correction + tl.sum(weights, 1)

            column_factors = load_factors(problem, batch, head, first, BLOCK_N, True, EDGE, True)
            weights = zero_dropped(
                weights, problem, tile, row_factors, column_factors, keep_threshold, False
            )
            value = load_rows(
                problem.value, batch, key_head, first, columns, BLOCK_N, WIDTHS[2], WIDTHS[3], EDGE
            )
            accumulator = accumulate_dot(
                weights.to(value.dtype), value, accumulator * correction[:, None]
            )

    accumulator *= tl.where(row_sum == 0, 0.0, keep_scale / row_sum)[:, None]
    store_rows(out, batch, head, first_row, rows, accumulator, WIDTHS[2])
    if problem.bias is None:
        row_max *= problem.scale
    indices = first_row + tl.arange(0, BLOCK_M)
    is_stored, is_visible = indices < problem.padded_row_count, (indices < rows) & (row_sum != 0)
    pointers = get_row_vectors(statistics, problem, batch, head, 2) + indices
    tl.store(pointers, tl.where(is_visible, row_max, 0.0), is_stored)
    tl.store(pointers + problem.padded_row_count, tl.where(is_visible, row_sum, 0.0), is_stored)


def get_width_constants(query: Tensor, value: Tensor) -> tuple[int, int, int, int]:
    """A kernel's WIDTHS: the query's width and its tile's, then the same for the values."""
    width, value_width = query.shape[3], value.shape[3]
    return width, get_block_width(width), value_width, get_block_width(value_width)


def attention_forward(
    out: Tensor,
    statistics: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    ranges: Tensor | None,
    factors: Tensor | None,
    bits: Tensor | None,
    p: Rate,
    diagonal: int | None,
    scale: float,
    tile: Sequence[int],
) -> None:
    problem = describe_problem(
        query, key, value, bias, mask, ranges, factors, bits, diagonal, scale
    )
    batch_size, head_count, row_count, _ = query.shape
    config = Tile(*tile)
    launch_kernel(
        attention_forward_kernel,
        (batch_size * head_count * triton.cdiv(row_count, config.block_m),),
        describe_tensor(out),
        statistics,
        problem,
        *split_rate(p),
        get_width_constants(query, value),
        config.block_m,
        config.block_n,
        mask is not None or diagonal is not None or key.shape[2] % config.block_n != 0,
        **config.get_launch_options(),
    )
