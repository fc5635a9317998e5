"""Attention's backward pass: two launches with no atomics, so gradients repeat to the bit.

The first keeps BLOCK_M queries and loops over the keys. It writes the query's gradient, the row
terms that the second needs, and the gradient of a full-size bias. The second keeps BLOCK_N keys and
loops over the queries, on transposed tiles so that no accumulator has to be transposed. For a
broadcast bias it has extra programs; each sums one tile's gradient over the broadcast axes.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Rate
from regkernels.backends.attention_config import Tile

from .attention import get_width_constants, locate_row_block
from .attention_tiles import (
    LOG2_E,
    broadcast_rows,
    describe_problem,
    describe_tensor,
    get_dropout_terms,
    get_loop_bounds,
    get_loop_range,
    get_row_vectors,
    get_score_pointers,
    get_tile_start,
    load_factors,
    load_four_vectors,
    load_rows,
    load_vector,
    mask_scores,
    pipelined_range,
    store_rows,
    zero_dropped,
)
from .dropout_linear import accumulate_dot
from .launching import launch_kernel, mark_unspecialized
from .stream import split_rate


@triton.jit
def load_pair(
    left: tl.tuple,
    right: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTHS: tl.constexpr,
    CHECK: tl.constexpr,
) -> tl.tuple:
    """Loads the same rows of the query and the output's gradient, or of the keys and values."""
    return (
        load_rows(left, batch, head, first, count, BLOCK, WIDTHS[0], WIDTHS[1], CHECK),
        load_rows(right, batch, head, first, count, BLOCK, WIDTHS[2], WIDTHS[3], CHECK),
    )


@triton.jit
def load_row_terms(
    problem: tl.tuple,
    row_terms: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    BLOCK_M: tl.constexpr,
    CHECK: tl.constexpr,
) -> tl.tuple:
    """Returns (row_max, log_normalizer, delta, factors), which the first kernel has written."""
    pointer, count = get_row_vectors(row_terms, problem, batch, head, 4), problem.padded_row_count
    row_max, log_normalizer, delta, factors = load_four_vectors(
        pointer, count, first, count, BLOCK_M, CHECK
    )
    return row_max, log_normalizer, delta, factors.to(tl.uint32, bitcast=True)


@triton.jit
def compute_grad_scores(
    problem: tl.tuple,
    tile: tl.tuple,
    query_and_grad: tl.tuple,
    key_and_value: tl.tuple,
    terms: tl.tuple,
    column_factors: tl.tensor,
    keep_threshold: tl.tensor,
    EDGE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    """Returns a tile's kept weights, if TRANSPOSED, and the gradient of its scores. Neither has
    the keep scale."""
    row_max, log_normalizer, delta, row_factors = terms
    if TRANSPOSED:
        left, right = key_and_value, query_and_grad
    else:
        left, right = query_and_grad, key_and_value
    zeros = tl.zeros((left[0].shape[0], right[0].shape[0]), tl.float32)
    scores = accumulate_dot(left[0], tl.trans(right[0]), zeros)
    grad_weights = accumulate_dot(left[1], tl.trans(right[1]), zeros)
    scores = mask_scores(problem, tile, scores, EDGE, TRANSPOSED)
    if problem.bias is not None:
        exponents = (scores - broadcast_rows(row_max, TRANSPOSED)) * LOG2_E
    else:
        exponents = scores * (problem.scale * LOG2_E)
    weights = tl.exp2(exponents - broadcast_rows(log_normalizer, TRANSPOSED))
    delta = broadcast_rows(delta, TRANSPOSED)
    # The two forms are equal. Only the transposed kernel needs the kept weights.
    kept = zero_dropped(
        weights if TRANSPOSED else grad_weights,
        problem,
        tile,
        row_factors,
        column_factors,
        keep_threshold,
        TRANSPOSED,
    )
    return kept, kept * grad_weights - weights * delta if TRANSPOSED else weights * (kept - delta)


@triton.jit
def store_grad_bias(
    grad_bias: tl.tuple,
    tile: tl.tuple,
    row_count: tl.tensor,
    values: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> None:
    pointers, in_bounds = get_score_pointers(grad_bias, tile, row_count, TRANSPOSED)
    tl.store(pointers, values.to(pointers.dtype.element_ty), in_bounds)


@triton.jit(do_not_specialize=["p", "p_ptr"])
def attention_grad_query_kernel(
    grad_query: tl.tuple,
    grad_bias: tl.tuple,
    row_terms: tl.tensor,
    grad_output: tl.tuple,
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
    keep_threshold, keep_scale, keep_probability = get_dropout_terms(p, p_ptr)
    query, grad = load_pair(
        problem.query, grad_output, batch, head, first_row, rows, BLOCK_M, WIDTHS, True
    )
    output = load_rows(out, batch, head, first_row, rows, BLOCK_M, WIDTHS[2], WIDTHS[3], True)
    delta = tl.sum(grad.to(tl.float32) * output.to(tl.float32), 1) * keep_probability

    count = problem.padded_row_count
    pointer = get_row_vectors(statistics, problem, batch, head, 2)
    row_max = load_vector(pointer, first_row, count, BLOCK_M, True)
    row_sum = load_vector(pointer + count, first_row, count, BLOCK_M, True)
    log_normalizer = tl.where(row_sum == 0, float("inf"), tl.log2(row_sum))
    if problem.bias is None:  # beside a bias of finfo.min, this sum would lose the logarithm
        log_normalizer += row_max * LOG2_E
    row_factors = load_factors(problem, batch, head, first_row, BLOCK_M, False, True)
    terms = row_max, log_normalizer, delta, row_factors
    indices = first_row + tl.arange(0, BLOCK_M)
    pointers = get_row_vectors(row_terms, problem, batch, head, 4) + indices
    for term in tl.static_range(3 if problem.factors is None else 4):
        tl.store(pointers + term * count, terms[term].to(tl.float32, bitcast=True), indices < count)

    bounds = get_loop_bounds(problem, batch, head, first_row, BLOCK_M, BLOCK_N, False)
    accumulator = tl.zeros(query.shape, tl.float32)
    for EDGE in tl.static_range(1 + HAS_EDGE):
        start, end = get_loop_range(bounds, EDGE, HAS_EDGE)
        for index in pipelined_range(start, end, BLOCK_N):
            first = get_tile_start(bounds, index, BLOCK_N, EDGE)
            tile = batch, head, first_row, first, tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
            key, value = load_pair(
                problem.key, problem.value, batch, key_head, first, columns, BLOCK_N, WIDTHS, EDGE
            )
            factors = load_factors(problem, batch, head, first, BLOCK_N, True, EDGE, True)
            grad_scores = compute_grad_scores(
                problem,
                tile,
                (query, grad),
                (key, value),
                terms,
                factors,
                keep_threshold,
                EDGE,
                False,
            )[1]
            if grad_bias is not None:
                store_grad_bias(grad_bias, tile, rows, grad_scores * keep_scale, False)
            accumulator = accumulate_dot(grad_scores.to(key.dtype), key, accumulator)
    accumulator *= problem.scale * keep_scale
    store_rows(grad_query, batch, head, first_row, rows, accumulator, WIDTHS[0])


@triton.jit
def write_grad_key_value(
    program: tl.tensor,
    grad_key: tl.tuple,
    grad_value: tl.tuple,
    row_terms: tl.tensor,
    grad_output: tl.tuple,
    problem: tl.tuple,
    keep_threshold: tl.tensor,
    keep_scale: tl.tensor,
    WIDTHS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HAS_EDGE: tl.constexpr,
) -> None:
    rows, columns = problem.row_count, problem.column_count
    block_count, key_head_count = (
        tl.cdiv(columns, BLOCK_N),
        problem.head_count // problem.group_size,
    )
    head_index, first_column = program // block_count, program % block_count * BLOCK_N
    batch, key_head = head_index // key_head_count, head_index % key_head_count
    key, value = load_pair(
        problem.key, problem.value, batch, key_head, first_column, columns, BLOCK_N, WIDTHS, True
    )
    key_sum, value_sum = tl.zeros(key.shape, tl.float32), tl.zeros(value.shape, tl.float32)
    for member in pipelined_range(0, problem.group_size, 1):
        head = key_head * problem.group_size + member
        factors = load_factors(problem, batch, head, first_column, BLOCK_N, True, True)
        bounds = get_loop_bounds(problem, batch, head, first_column, BLOCK_N, BLOCK_M, True)
        for EDGE in tl.static_range(1 + HAS_EDGE):
            start, end = get_loop_range(bounds, EDGE, HAS_EDGE)
            for index in pipelined_range(start, end, BLOCK_M):
                first = get_tile_start(bounds, index, BLOCK_M, EDGE)
                query, grad = load_pair(
                    problem.query, grad_output, batch, head, first, rows, BLOCK_M, WIDTHS, EDGE
                )
                weights, grad_scores = compute_grad_scores(
                    problem,
                    (
                        batch,
                        head,
                        first,
                        first_column,
                        tl.arange(0, BLOCK_M),
                        tl.arange(0, BLOCK_N),
                    ),
                    (query, grad),
                    (key, value),
                    load_row_terms(problem, row_terms, batch, head, first, BLOCK_M, EDGE),
                    factors,
                    keep_threshold,
                    EDGE,
                    True,
                )
                value_sum = accumulate_dot(weights.to(grad.dtype), grad, value_sum)
                key_sum = accumulate_dot(grad_scores.to(query.dtype), query, key_sum)
    key_sum *= problem.scale * keep_scale
    store_rows(grad_key, batch, key_head, first_column, columns, key_sum, WIDTHS[0])
    store_rows(
        grad_value, batch, key_head, first_column, columns, value_sum * keep_scale, WIDTHS[2]
    )


@triton.jit
def write_grad_broadcast_bias(
    program: tl.tensor,
    grad_bias: tl.tuple,
    repeats: tl.tuple,
    row_terms: tl.tensor,
    grad_output: tl.tuple,
    problem: tl.tuple,
    keep_threshold: tl.tensor,
    keep_scale: tl.tensor,
    WIDTHS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SUMS_ROWS: tl.constexpr,
) -> None:
    """`repeats` counts the samples, heads and row blocks that share each element of the bias."""
    rows, columns = problem.row_count, problem.column_count
    column_blocks, row_blocks = tl.cdiv(columns, BLOCK_N), tl.cdiv(rows, BLOCK_M) // repeats[2]
    bias_heads = problem.head_count // repeats[1]
    first_column, program = program % column_blocks * BLOCK_N, program // column_blocks
    bias_block, program = program % row_blocks, program // row_blocks
    bias_batch, bias_head = program // bias_heads, program % bias_heads
    row_offsets, column_offsets = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for index in pipelined_range(0, repeats[0] * repeats[1] * repeats[2], 1):
        batch = bias_batch + index // (repeats[1] * repeats[2])
        head = bias_head + index // repeats[2] % repeats[1]
        first, key_head = (bias_block + index % repeats[2]) * BLOCK_M, head // problem.group_size
        total += compute_grad_scores(
            problem,
            (batch, head, first, first_column, row_offsets, column_offsets),
            load_pair(problem.query, grad_output, batch, head, first, rows, BLOCK_M, WIDTHS, True),
            load_pair(
                problem.key,
                problem.value,
                batch,
                key_head,
                first_column,
                columns,
                BLOCK_N,
                WIDTHS,
                True,
            ),
            load_row_terms(problem, row_terms, batch, head, first, BLOCK_M, True),
            load_factors(problem, batch, head, first_column, BLOCK_N, True, True),
            keep_threshold,
            True,
            True,
        )[1]
    total *= keep_scale
    stored_rows = 1 if SUMS_ROWS else rows
    if SUMS_ROWS:
        total = tl.sum(total, 1, keep_dims=True)
    tile = bias_batch, bias_head, bias_block * BLOCK_M, first_column, row_offsets, column_offsets
    store_grad_bias(grad_bias, tile, stored_rows, total, True)


@triton.jit(do_not_specialize=["p", "p_ptr"])
def attention_grad_key_value_kernel(
    grad_key: tl.tuple,
    grad_value: tl.tuple,
    grad_bias: tl.tuple,
    bias_repeats: tl.tuple,
    bias_program_count: tl.tensor,
    row_terms: tl.tensor,
    grad_output: tl.tuple,
    problem: tl.tuple,
    p: tl.float64,
    p_ptr: tl.tensor,
    WIDTHS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HAS_EDGE: tl.constexpr,
    SUMS_BIAS_ROWS: tl.constexpr,
) -> None:
    keep_threshold, keep_scale, _ = get_dropout_terms(p, p_ptr)
    # The bias's programs run longest, so they start first.
    if grad_bias is not None and tl.program_id(0) < bias_program_count:
        write_grad_broadcast_bias(
            tl.program_id(0),
            grad_bias,
            bias_repeats,
            row_terms,
            grad_output,
            problem,
            keep_threshold,
            keep_scale,
            WIDTHS,
            BLOCK_M,
            BLOCK_N,
            SUMS_BIAS_ROWS,
        )
    else:
        write_grad_key_value(
            tl.program_id(0) - bias_program_count,
            grad_key,
            grad_value,
            row_terms,
            grad_output,
            problem,
            keep_threshold,
            keep_scale,
            WIDTHS,
            BLOCK_M,
            BLOCK_N,
            HAS_EDGE,
        )


def attention_backward(
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
    grad_bias: Tensor | None,
    row_terms: Tensor,
    grad_output: Tensor,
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
    query_tile: Sequence[int],
    key_value_tile: Sequence[int],
) -> None:
    problem = describe_problem(
        query, key, value, bias, mask, ranges, factors, bits, diagonal, scale
    )
    batch_size, head_count, row_count, _ = query.shape
    column_count, widths = key.shape[2], get_width_constants(query, value)
    is_masked = mask is not None or diagonal is not None
    is_full_bias = grad_bias is not None and grad_bias.shape[:3] == query.shape[:3]

    config = Tile(*query_tile)
    launch_kernel(
        attention_grad_query_kernel,
        (batch_size * head_count * triton.cdiv(row_count, config.block_m),),
        describe_tensor(grad_query),
        describe_tensor(grad_bias) if grad_bias is not None and is_full_bias else None,
        row_terms,
        describe_tensor(grad_output),
        describe_tensor(out),
        statistics,
        problem,
        *split_rate(p),
        widths,
        config.block_m,
        config.block_n,
        is_masked or column_count % config.block_n != 0,
        **config.get_launch_options(),
    )

    config = Tile(*key_value_tile)
    row_blocks = triton.cdiv(row_count, config.block_m)
    column_blocks = triton.cdiv(column_count, config.block_n)
    broadcast_bias, repeats, bias_program_count = None, (1, 1, 1), 0
    if grad_bias is not None and not is_full_bias:
        broadcast_bias = describe_tensor(grad_bias)
        bias_batch_size, bias_head_count, bias_row_count, _ = grad_bias.shape
        bias_row_blocks = triton.cdiv(bias_row_count, config.block_m)
        repeats = (
            batch_size // bias_batch_size,
            head_count // bias_head_count,
            row_blocks // bias_row_blocks,
        )
        bias_program_count = bias_batch_size * bias_head_count * bias_row_blocks * column_blocks
    launch_kernel(
        attention_grad_key_value_kernel,
        (bias_program_count + batch_size * key.shape[1] * column_blocks,),
        describe_tensor(grad_key),
        describe_tensor(grad_value),
        broadcast_bias,
        tuple(count if count == 1 else mark_unspecialized(count) for count in repeats),
        mark_unspecialized(bias_program_count),
        row_terms,
        describe_tensor(grad_output),
        problem,
        *split_rate(p),
        widths,
        config.block_m,
        config.block_n,
        is_masked or row_count % config.block_m != 0,
        grad_bias is not None and grad_bias.shape[2] == 1,
        **config.get_launch_options(),
    )
