"""Skipped samples, as specified in regkernels/reference/skipping.py.

In the gather and the add, each program processes one chunk of one sample. Each tensor is read or
written once.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key, Rate

from .batch import get_batch_operand, get_sample_tile
from .launching import launch_kernel, mark_unspecialized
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
    hint_pack_multiple,
    load_tile,
    make_offset_calculator,
    make_operand,
    store_tile,
    upcast,
)

_BLOCK_SAMPLES = 256
_BLOCK_PACKS = 256
_BLOCK_ROWS, _BLOCK_COLUMNS = 16, 128


@triton.jit(do_not_specialize=[*RNG_ARGS, "batch_size", "count"])
def sample_selection_kernel(
    indices_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    permutation_ptr: tl.tensor,
    batch_size: tl.tensor,
    count: tl.tensor,
    key: tl.tensor,
    offset: tl.int64,
    p: tl.float64,
    p_ptr: tl.tensor,
    RESCALE: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
) -> None:
    """One program inverts the permutation into `rows`, and then compacts it with a scan."""
    rate = load_probability(p, p_ptr)
    expected_count = (1 - rate) * batch_size.to(tl.float64)
    last_position = tl.maximum(tl.ceil(expected_count - 1e-9), 1.0) - 1
    excess = tl.minimum(tl.maximum(last_position + 1 - expected_count, 0.0), 1.0)
    keep_bits = compute_keep_bits(generate_philox(key, offset, count * 0), excess)
    kept_count = last_position.to(tl.int64) + (keep_bits & 1)
    scale = get_dropout_scale(rate, weights_ptr.dtype.element_ty, RESCALE)

    start = batch_size * 0
    while start < batch_size:
        position = start + tl.arange(0, BLOCK_SAMPLES)
        is_valid = position < batch_size
        tl.store(rows_ptr + tl.load(permutation_ptr + position, is_valid, 0), position, is_valid)
        start += BLOCK_SAMPLES
    tl.debug_barrier()
    start, first_row = batch_size * 0, batch_size * 0
    while start < batch_size:
        sample = start + tl.arange(0, BLOCK_SAMPLES)
        rank = tl.load(rows_ptr + sample, sample < batch_size, count)
        is_selected = rank < count
        row = first_row + tl.cumsum(is_selected.to(tl.int32), 0) - 1
        tl.debug_barrier()  # a load may be repeated in another thread's layout
        tl.store(rows_ptr + sample, tl.where(is_selected, row, -1), sample < batch_size)
        tl.store(indices_ptr + row, sample, is_selected)
        tl.store(weights_ptr + row, tl.where(rank < kept_count, scale, 0.0), is_selected)
        first_row += tl.sum(is_selected.to(tl.int32))
        start += BLOCK_SAMPLES


@triton.jit
def gather_samples_kernel(
    out: tl.tuple,
    x: tl.tuple,
    indices_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    count: tl.tensor,
    sample_numel: tl.tensor,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    sample_numel = hint_pack_multiple(sample_numel, RAGGED)
    row, pack_start, lane, valid = get_sample_tile(count, sample_numel, BLOCK_PACKS, RAGGED)
    values = load_tile(x, (tl.load(indices_ptr + row) * sample_numel + pack_start, lane, valid))
    if weights_ptr is not None:
        values = upcast(values) * tl.load(weights_ptr + row)
    store_tile(out, (row * sample_numel + pack_start, lane, valid), values)


@triton.jit
def add_samples_kernel(
    out: tl.tuple,
    residual: tl.tuple,
    update: tl.tuple,
    scale: tl.tuple,
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    batch_size: tl.tensor,
    sample_numel: tl.tensor,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    sample_numel = hint_pack_multiple(sample_numel, RAGGED)
    sample, pack_start, lane, valid = get_sample_tile(batch_size, sample_numel, BLOCK_PACKS, RAGGED)
    tile, row = (sample * sample_numel + pack_start, lane, valid), tl.load(rows_ptr + sample)
    is_selected, row = row >= 0, tl.maximum(row, 0)
    values = upcast(load_tile(update, (row * sample_numel + pack_start, lane, valid & is_selected)))
    if scale is not None:
        values *= load_tile(scale, (pack_start, lane, valid))
    if weights_ptr is not None:
        values *= tl.load(weights_ptr + row)
    values = tl.where(is_selected, values, 0.0)
    if residual is not None:
        values += upcast(load_tile(residual, tile))
    store_tile(out, tile, values)


@triton.jit(do_not_specialize=["row_count", "rows_per_sample", "width"])
def add_samples_backward_kernel(
    grad_update_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    update_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    row_count: tl.tensor,
    rows_per_sample: tl.tensor,
    width: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """Each program takes a block of columns in every `chunk_count`-th block of rows."""
    width = hint_pack_multiple(width, RAGGED)
    column_blocks = tl.cdiv(width, BLOCK_COLUMNS)
    chunk, chunk_count = tl.program_id(0) // column_blocks, tl.num_programs(0) // column_blocks
    column = tl.program_id(0) % column_blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    scale = tl.load(scale_ptr + column, column < width, 0.0)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), scale.dtype)
    start = row_count * 0 + chunk * BLOCK_ROWS
    while start < row_count:
        row = start + tl.arange(0, BLOCK_ROWS)[:, None]
        sample, valid = row // rows_per_sample, (row < row_count) & (column < width)
        skipped_count = tl.load(indices_ptr + sample, row < row_count, 0) - sample
        offsets = row.to(tl.int64) * width + column
        grad = tl.load(
            grad_output_ptr + skipped_count * rows_per_sample * width + offsets, valid, 0
        )
        grad = upcast(grad) * tl.load(weights_ptr + sample, row < row_count, 0.0)
        sums += grad * upcast(tl.load(update_ptr + offsets, valid, 0.0))
        tl.store(
            grad_update_ptr + offsets, (grad * scale).to(grad_update_ptr.dtype.element_ty), valid
        )
        start += chunk_count * BLOCK_ROWS
    partial_ptrs = partials_ptr + chunk.to(tl.int64) * width + column
    tl.store(partial_ptrs, tl.sum(sums, 0, keep_dims=True), column < width)


def _launch_over_samples(kernel: triton.JITFunction, out: Tensor, *args: object) -> None:
    """Launches kernel(*args, len(out), sample_numel, BLOCK_PACKS, RAGGED)."""
    sample_numel = out.numel() // len(out)
    launch_kernel(
        kernel,
        (len(out) * ceil_div(sample_numel, _BLOCK_PACKS * PACK),),
        *args, *mark_unspecialized((len(out), sample_numel)), _BLOCK_PACKS,
        sample_numel % PACK != 0,
    )  # fmt: skip


def sample_selection(
    indices: Tensor,
    rows: Tensor,
    weights: Tensor,
    permutation: Tensor,
    key: Key,
    p: Rate,
    rescale: bool,
    offset: int,
) -> None:
    launch_kernel(
        sample_selection_kernel,
        (1,),
        indices, rows, weights, permutation, len(rows), len(indices), key, offset, *split_rate(p),
        rescale, _BLOCK_SAMPLES,
    )  # fmt: skip


def gather_samples(
    out: Tensor, x: Tensor, indices: Tensor, weights: Tensor | None, order: Sequence[int]
) -> None:
    if out.numel() > 0:
        operands = get_batch_operand(out, order), get_batch_operand(x, order)
        _launch_over_samples(gather_samples_kernel, out, *operands, indices, weights)


def add_samples(
    out: Tensor,
    residual: Tensor | None,
    update: Tensor,
    scale: Tensor | None,
    rows: Tensor,
    weights: Tensor | None,
    order: Sequence[int],
) -> None:
    if out.numel() == 0:
        return
    operands = [None if x is None else get_batch_operand(x, order) for x in (out, residual, update)]
    scale_operand = None
    if scale is not None:
        sizes = out.numel() // len(out) // len(scale), len(scale)
        scale_operand = make_operand(scale, make_offset_calculator(sizes, (0, 1), ()))
    _launch_over_samples(add_samples_kernel, out, *operands, scale_operand, rows, weights)


def add_samples_backward(
    grad_update: Tensor,
    partials: Tensor,
    grad_output: Tensor,
    update: Tensor,
    scale: Tensor,
    indices: Tensor,
    weights: Tensor,
) -> None:
    chunk_count, width = partials.shape
    row_count = update.numel() // width
    launch_kernel(
        add_samples_backward_kernel,
        (chunk_count * ceil_div(width, _BLOCK_COLUMNS),),
        grad_update, partials, grad_output, update, scale, indices, weights, row_count,
        row_count // len(indices), width, _BLOCK_ROWS, _BLOCK_COLUMNS, width % PACK != 0,
    )  # fmt: skip
