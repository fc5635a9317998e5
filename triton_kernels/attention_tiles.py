"""What the attention kernels share: their arguments, loop bounds, scores and dropout mask.

Rows are queries and columns are keys. A tile of scores is [BLOCK_M, BLOCK_N], or [BLOCK_N, BLOCK_M]
if TRANSPOSED. Each kernel loops over one axis twice: over dense tiles, which need no bounds check
and no mask, and then over the edge tiles on either side of those. Hidden tiles are skipped.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from regkernels.reference.attention import STRIP_LENGTH, get_padded_length

from .launching import mark_unspecialized
from .stream import get_dropout_scale, get_keep_threshold, load_probability

LOG2_E = tl.constexpr(math.log2(math.e))
STRIP = tl.constexpr(STRIP_LENGTH)
_HAS_PTX = tl.constexpr(not (triton.knobs.runtime.interpret or torch.version.hip))
# Given `tl.where`, LLVM packs a tile's predicates into bits and unpacks them again, or repeats the
# select in 16 bits. That costs up to five more instructions for each score.
_HIDE_PTX = tl.constexpr(
    "{ .reg .pred visible; setp.le.s32 visible, $2, $3; selp.b32 $0, $1, 0xff800000, visible; }"
)
_DROP_PTX = tl.constexpr(
    "{ .reg .pred keep; .reg .u32 product; mul.lo.u32 product, $2, $3;"
    " setp.ge.u32 keep, product, $4; selp.b32 $0, $1, 0, keep; }"
)


def _interpreted_range(start: tl.tensor, end: tl.tensor, step: tl.constexpr) -> range:
    """Triton 3.6's interpreter cannot convert a tensor to a loop bound under NumPy 2.4."""
    bounds = (x.handle.data.item() if isinstance(x, tl.tensor) else x for x in (start, end, step))
    return range(*bounds)


# These loops must be `for` loops: Triton does not pipeline `while`.
pipelined_range = _interpreted_range if triton.knobs.runtime.interpret else tl.range


class Strided(NamedTuple):
    """A 4-D tensor. Broadcast dimensions have stride 0."""

    pointer: Tensor
    batch_stride: int
    head_stride: int
    row_stride: int
    column_stride: int
    column_count: int


class Problem(NamedTuple):
    """One of `factors` and `bits` is None. They must follow the nested tuples: Triton 3.6 records
    a nested tuple's constants in the outer type only when it sets a later constant there."""

    query: Strided
    key: Strided
    value: Strided
    bias: Strided | None
    mask: Strided | None
    ranges: Strided | None
    factors: Tensor | None
    bits: Tensor | None
    diagonal: int | None
    head_count: int
    group_size: int
    row_count: int
    column_count: int
    padded_row_count: int
    padded_column_count: int
    scale: float


def describe_tensor(tensor: Tensor) -> Strided:
    batch, head, row, column = (
        0 if size == 1 else stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return Strided(tensor, batch, head, row, column, tensor.shape[3])


def describe_problem(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    ranges: Tensor | None,
    factors: Tensor | None,
    bits: Tensor | None,
    diagonal: int | None,
    scale: float,
) -> Problem:
    head_count, row_count, column_count = query.shape[1], query.shape[2], key.shape[2]
    return Problem(
        describe_tensor(query),
        describe_tensor(key),
        describe_tensor(value),
        None if bias is None else describe_tensor(bias),
        None if mask is None else describe_tensor(mask),
        None if ranges is None else describe_tensor(ranges),
        factors,
        bits,
        mark_unspecialized(diagonal),
        mark_unspecialized(head_count),
        head_count // key.shape[1],
        mark_unspecialized(row_count),
        mark_unspecialized(column_count),
        get_padded_length(row_count),
        get_padded_length(column_count),
        scale,
    )


def get_block_width(width: int) -> int:
    """`tl.dot` takes powers of two, from 16."""
    return max(triton.next_power_of_2(width), 16)


@triton.jit
def get_dropout_terms(p: tl.tensor, p_ptr: tl.tensor) -> tl.tuple:
    """Returns the threshold, the scale of a kept weight, and the probability of keeping one."""
    rate = load_probability(p, p_ptr)
    return (
        get_keep_threshold(rate)[0],
        get_dropout_scale(rate, tl.float32, True),
        (1 - rate).to(tl.float32),
    )


@triton.jit
def get_head_pointer(tensor: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    offset = tl.cast(batch, tl.int64) * tensor.batch_stride
    return tensor.pointer + (offset + tl.cast(head, tl.int64) * tensor.head_stride)


@triton.jit
def get_row_pointers(
    tensor: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Offsets within a head are 32-bit: the op copies a tensor whose rows span more."""
    base = get_head_pointer(tensor, batch, head) + first * tensor.row_stride
    return base + (tl.arange(0, BLOCK)[:, None] * tensor.row_stride + tl.arange(0, BLOCK_WIDTH))


@triton.jit
def load_rows(
    tensor: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    CHECK_ROWS: tl.constexpr,
) -> tl.tensor:
    """Loads [BLOCK, BLOCK_WIDTH] from row `first`, with zeros past `count` rows and `WIDTH`."""
    pointers = get_row_pointers(tensor, batch, head, first, BLOCK, BLOCK_WIDTH)
    if CHECK_ROWS or WIDTH != BLOCK_WIDTH:
        in_bounds = tl.arange(0, BLOCK_WIDTH)[None, :] < WIDTH
        if CHECK_ROWS:
            in_bounds &= tl.arange(0, BLOCK)[:, None] < count - first
        values = tl.load(pointers, in_bounds, 0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def store_rows(
    tensor: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = values.shape[0]
    BLOCK_WIDTH: tl.constexpr = values.shape[1]
    pointers = get_row_pointers(tensor, batch, head, first, BLOCK, BLOCK_WIDTH)
    in_bounds = (tl.arange(0, BLOCK)[:, None] < count - first) & (tl.arange(0, BLOCK_WIDTH) < WIDTH)
    tl.store(pointers, values.to(pointers.dtype.element_ty), in_bounds)


@triton.jit
def load_vector(
    pointer: tl.tensor, first: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, CHECK: tl.constexpr
) -> tl.tensor:
    indices = first + tl.arange(0, BLOCK)
    return tl.load(pointer + indices, indices < count, 0) if CHECK else tl.load(pointer + indices)


@triton.jit
def load_four_vectors(
    pointer: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    CHECK: tl.constexpr,
) -> tl.tuple:
    """Loads four vectors, `stride` elements apart, inside a loop.

    Triton copies a tensor with fewer elements than threads to shared memory once for every thread
    that uses it, at eight instructions a vector. As one tensor, all four take one instruction.
    """
    indices = first + tl.arange(0, BLOCK)[:, None, None]
    planes = 2 * tl.arange(0, 2)[None, :, None] + tl.arange(0, 2)[None, None, :]
    pointers = pointer + (indices + planes * stride)
    even, odd = tl.split(tl.load(pointers, indices < count, 0) if CHECK else tl.load(pointers))
    first_vector, third_vector = tl.split(even)
    second_vector, fourth_vector = tl.split(odd)
    return first_vector, second_vector, third_vector, fourth_vector


@triton.jit
def get_head_index(problem: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.cast(batch, tl.int64) * problem.head_count + head


@triton.jit
def get_row_vectors(
    base: tl.tensor, problem: tl.tuple, batch: tl.tensor, head: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Returns a head's pointer into a tensor [batch, heads, COUNT, padded rows]."""
    return base + get_head_index(problem, batch, head) * COUNT * problem.padded_row_count


@triton.jit
def broadcast_rows(vector: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """Gives a vector with an element for each row the rank of a tile."""
    return vector[None, :] if TRANSPOSED else vector[:, None]


@triton.jit
def get_loop_bounds(
    problem: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    """Returns (start, dense_start, dense_end, end) along the columns, for the `BLOCK` rows from
    `first`; or the other way around if TRANSPOSED. All but `end` are multiples of `STEP`."""
    end = problem.row_count if TRANSPOSED else problem.column_count
    start, dense_start, dense_end = 0, 0, end
    if problem.ranges is not None:
        strip = first // STRIP + (tl.cdiv(problem.row_count, STRIP) if TRANSPOSED else 0)
        bounds = get_head_pointer(problem.ranges, batch, head) + 4 * strip
        start, dense_start = tl.load(bounds), tl.load(bounds + 1)
        dense_end, end = tl.load(bounds + 2), tl.load(bounds + 3)
    elif problem.diagonal is not None:
        if TRANSPOSED:
            start = tl.maximum(first - problem.diagonal, 0)
            dense_start = tl.maximum(first + BLOCK - 1 - problem.diagonal, 0)
        else:
            dense_end = tl.minimum(tl.maximum(first + 1 + problem.diagonal, 0), end)
            end = tl.minimum(first + BLOCK + problem.diagonal, end)
    start, dense_start = start // STEP * STEP, (dense_start + STEP - 1) // STEP * STEP
    return start, dense_start, tl.maximum(dense_end // STEP * STEP, dense_start), end


@triton.jit
def get_loop_range(bounds: tl.tuple, EDGE: tl.constexpr, HAS_EDGE: tl.constexpr) -> tl.tuple:
    """One loop covers the edge tiles on both sides: `get_tile_start` skips the dense ones."""
    start, dense_start, dense_end, end = bounds
    if not HAS_EDGE:  # a path around the loop would make ptxas serialize its wgmma instructions
        tl.assume(dense_end > dense_start)
    return (start, end - (dense_end - dense_start)) if EDGE else (dense_start, dense_end)


@triton.jit
def get_tile_start(
    bounds: tl.tuple, index: tl.tensor, STEP: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    if EDGE:
        index += tl.where(index >= bounds[1], bounds[2] - bounds[1], 0)
    return tl.multiple_of(index, STEP)


@triton.jit
def get_score_pointers(
    tensor: tl.tuple, tile: tl.tuple, row_count: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tuple:
    """Returns a tile's pointers into a bias or a mask, and which of them are in bounds.

    `tile` is (batch, head, first row, first column, row offsets, column offsets).
    """
    batch, head, first_row, first_column, row_offsets, column_offsets = tile
    base = get_head_pointer(tensor, batch, head)
    base += tl.cast(first_row, tl.int64) * tensor.row_stride
    base += tl.cast(first_column, tl.int64) * tensor.column_stride
    rows = broadcast_rows(row_offsets, TRANSPOSED)
    columns = broadcast_rows(column_offsets, not TRANSPOSED)
    in_bounds = (first_row + rows < row_count) & (first_column + columns < tensor.column_count)
    return base + (rows * tensor.row_stride + columns * tensor.column_stride), in_bounds


@triton.jit
def load_score_tile(
    tensor: tl.tuple, tile: tl.tuple, row_count: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Loads a tile of a bias or a mask, with zeros out of bounds."""
    pointers, in_bounds = get_score_pointers(tensor, tile, row_count, False)
    values = tl.load(pointers, in_bounds, 0)
    return tl.trans(values) if TRANSPOSED else values


@triton.jit
def hide_scores(scores: tl.tensor, index: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Sets `scores` to -inf where `index` exceeds `limit`."""
    if _HAS_PTX:
        operands = [scores, index, limit]
        scores = tl.inline_asm_elementwise(_HIDE_PTX, "=r,r,r,r", operands, tl.float32, True, 1)
    else:
        scores = tl.where(index <= limit, scores, -float("inf"))
    return scores


@triton.jit
def mask_scores(
    problem: tl.tuple,
    tile: tl.tuple,
    scores: tl.tensor,
    EDGE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Sets hidden scores to -inf. With a bias, it also scales them and adds the bias. Without one
    they stay unscaled, so that the scale joins the subtraction of the maximum in one FMA."""
    if problem.bias is not None:
        bias = load_score_tile(problem.bias, tile, problem.row_count, TRANSPOSED)
        scores = scores * problem.scale + bias.to(tl.float32)
    if EDGE and problem.mask is not None:
        visible = load_score_tile(problem.mask, tile, problem.row_count, TRANSPOSED)
        scores = hide_scores(scores, tl.full((), 1, tl.int32), visible.to(tl.int32))
    elif EDGE:
        rows, last_column = tile[2] + tile[4], problem.column_count - 1
        if problem.diagonal is not None:
            last_column = tl.minimum(rows + problem.diagonal, last_column)
        limits = broadcast_rows(tl.where(rows < problem.row_count, last_column, -1), TRANSPOSED)
        scores = hide_scores(scores, broadcast_rows(tile[3] + tile[5], not TRANSPOSED), limits)
    return scores


@triton.jit
def load_factors(
    problem: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    BLOCK: tl.constexpr,
    OF_COLUMNS: tl.constexpr,
    CHECK: tl.constexpr,
    IN_LOOP: tl.constexpr = False,
) -> tl.tensor:
    """Loads the factor mask's factors of `BLOCK` rows or columns, if the problem has them."""
    factors = 0
    if problem.factors is not None:
        rows, columns = problem.padded_row_count, problem.padded_column_count
        pointer = problem.factors + get_head_index(problem, batch, head) * (rows + columns)
        pointer, count = (pointer + rows, columns) if OF_COLUMNS else (pointer, rows)
        if IN_LOOP:
            factors = load_four_vectors(pointer, 0, first, count, BLOCK, CHECK)[0].to(tl.uint32)
        else:
            factors = load_vector(pointer, first, count, BLOCK, CHECK).to(tl.uint32)
    return factors


@triton.jit
def zero_dropped(
    values: tl.tensor,
    problem: tl.tuple,
    tile: tl.tuple,
    row_factors: tl.tensor,
    column_factors: tl.tensor,
    keep_threshold: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Sets the elements of a float32 tile that the dropout mask drops to 0."""
    if problem.factors is not None:
        left = broadcast_rows(row_factors, TRANSPOSED)
        right = broadcast_rows(column_factors, not TRANSPOSED)
        if _HAS_PTX:
            operands = [values, left, right, keep_threshold]
            values = tl.inline_asm_elementwise(
                _DROP_PTX, "=r,r,r,r,r", operands, tl.float32, True, 1
            )
        else:
            keep = tl.mul(left, right, sanitize_overflow=False) >= keep_threshold
            values = tl.where(keep, values, 0.0)
    else:
        batch, head, first_row, first_column, row_offsets, column_offsets = tile
        word_count = tl.cdiv(problem.column_count, 32)
        columns = broadcast_rows(first_column % 32 + column_offsets, not TRANSPOSED)
        rows = broadcast_rows(first_row + row_offsets, TRANSPOSED)
        words = tl.zeros(rows.shape, tl.int32)
        for index in tl.static_range((column_offsets.shape[0] + 31) // 32):
            word = first_column // 32 + index
            offset = (get_head_index(problem, batch, head) * word_count + word) * problem.row_count
            in_bounds = (rows < problem.row_count) & (word < word_count)
            loaded = tl.load(problem.bits + offset + rows, in_bounds, 0)
            words = tl.where(columns // 32 == index, loaded, words)
        values = tl.where((words & (1 << (columns % 32))) != 0, values, 0.0)
    return values
