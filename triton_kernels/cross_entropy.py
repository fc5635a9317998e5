"""Cross entropy on logits [N, C, d1...]: one read in forward, one read and write in backward.

Each program processes a tile of positions (indices into [N, d1...]), one block of classes at a time
with an online softmax. A second launch reduces the programs' partial sums, and validates the
labels, `perm` and `lam`.

A wide row rarely starts at a 16-byte boundary, so up to seven classes are peeled from each end, and
the body is loaded with aligned vector loads.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Rate

from .launching import launch_kernel, mark_unspecialized
from .stream import load_probability, split_rate, to_float64
from .tiles import ceil_div, get_compute_dtype, get_index_dtype, next_power_of_two, store_rounded

_TILE_SIZE = 2048  # elements per tile
_WIDE_ROW_BYTES = 8192  # per block in forward, which keeps 64 bytes in flight for each thread


class RowOperand(NamedTuple):
    """A tensor viewed as runs of evenly strided positions. The `outer` strides select a run."""

    data: Tensor
    outer: tuple[int, ...]
    position_stride: int
    class_stride: int


class Extents(NamedTuple):
    outer: tuple[int, ...]  # innermost first
    run_length: int
    class_count: int
    batch_size: int
    spatial_size: int  # positions per sample


class Tiling(NamedTuple):
    block_rows: tl.constexpr
    block_classes: tl.constexpr
    peeled: tl.constexpr
    has_soft_target: tl.constexpr  # whether all classes have a nonzero target
    compute_dtype: tl.constexpr
    index_dtype: tl.constexpr


@triton.jit
def get_position_tile(tile_id: tl.tensor, extents: tl.tuple, tiling: tl.tuple) -> tl.tuple:
    """Returns the tile (run, index in the run, position, valid)."""
    tiles_per_run = (extents.run_length + tiling.block_rows - 1) // tiling.block_rows
    run = (tile_id // tiles_per_run).to(tiling.index_dtype)
    first_row = (tile_id % tiles_per_run).to(tl.int64) * tiling.block_rows
    index_in_run = first_row + tl.arange(0, tiling.block_rows)[:, None]
    position = run.to(tl.int64) * extents.run_length + index_in_run
    return run, index_in_run, position, index_in_run < extents.run_length


@triton.jit
def get_row_offsets(
    operand: tl.tuple, extents: tl.tuple, run: tl.tensor, index_in_run: tl.tensor
) -> tl.tensor:
    offset = tl.zeros((), tl.int64)
    for dim in tl.static_range(len(extents.outer)):
        offset += (run % extents.outer[dim]).to(tl.int64) * operand.outer[dim]
        run = run // extents.outer[dim]
    return offset + index_in_run * operand.position_stride


@triton.jit
def load_class_weights(
    weight_ptr: tl.tensor, label: tl.tensor, valid: tl.tensor, COMPUTE_DTYPE: tl.constexpr
) -> tl.tensor:
    weights = valid if weight_ptr is None else tl.load(weight_ptr + label, valid, 0.0)
    return weights.to(COMPUTE_DTYPE)


@triton.jit
def load_labels(
    target_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    lams: tl.tensor,
    scalars: tl.tuple,
    tile: tl.tuple,
    extents: tl.tuple,
    tiling: tl.tuple,
) -> tl.tuple:
    """Returns the labels of each position and of its partner, their weights and an error flag.

    Each result is [rows, 2]. An ignored or out-of-range label becomes 0 with weight 0, and an
    out-of-range label sets the flag.
    """
    lam, ignore_index = scalars
    _, _, position, valid = tile
    is_partner = tl.arange(0, 2)[None, :] == 1
    if perm_ptr is None:
        label_position = position + tl.zeros((1, 2), tl.int64)
        label_weight = (~is_partner).to(tiling.compute_dtype)
        valid = valid & ~is_partner
    else:
        sample = (position.to(tiling.index_dtype) // extents.spatial_size).to(tl.int64)
        partner = tl.load(perm_ptr + sample, valid, 0)
        partner = tl.minimum(tl.maximum(partner, 0), extents.batch_size - 1)
        label_position = position + tl.where(is_partner, partner - sample, 0) * extents.spatial_size
        sample_lam = lam if lams is None else tl.load(lams[0] + sample * lams[1], valid, 0.0)
        label_weight = tl.where(
            is_partner, 1 - sample_lam.to(tiling.compute_dtype), sample_lam.to(tiling.compute_dtype)
        )
    label = tl.load(target_ptr + label_position, valid, 0)
    is_counted = valid & (label != ignore_index)
    in_range = (label >= 0) & (label < extents.class_count)
    is_usable = is_counted & in_range
    label, label_weight = tl.where(is_usable, label, 0), tl.where(is_usable, label_weight, 0.0)
    return label, label_weight, is_counted & ~in_range


@triton.jit
def get_aligned_body(offsets: tl.tensor, class_count: tl.tensor, PEELED: tl.constexpr) -> tl.tuple:
    """Returns the aligned body's element offset, its first class and its length."""
    if PEELED:
        aligned = (offsets + 7) // 8 * 8
        body = aligned, aligned - offsets, (class_count - (aligned - offsets)) // 8 * 8
    else:
        body = offsets, 0, class_count
    return body


@triton.jit
def get_peeled_columns(
    head_length: tl.tensor, length: tl.tensor, class_count: tl.tensor
) -> tl.tuple:
    block_index = tl.arange(0, 16)[None, :]
    column = tl.where(block_index < head_length, block_index, block_index + length)
    return column, column < class_count


@triton.jit
def get_soft_target(
    dense_target: tl.tuple,
    weight_ptr: tl.tensor,
    smoothing: tl.tensor,
    tile: tl.tuple,
    columns: tl.tuple,
    extents: tl.tuple,
) -> tl.tensor:
    """Returns the class-weighted dense and smoothed part of the target, for a row weight of 1."""
    column, valid = columns
    soft_target = smoothing / extents.class_count
    if dense_target is not None:
        row_offsets = get_row_offsets(dense_target, extents, tile[0], tile[1])
        offsets = row_offsets + column * dense_target.class_stride
        probabilities = tl.load(dense_target.data + offsets, valid, 0.0)
        soft_target += (1 - smoothing) * probabilities.to(smoothing.dtype)
    labels = column + tl.zeros(valid.shape, tl.int64)
    return soft_target * load_class_weights(weight_ptr, labels, valid, smoothing.dtype)


@triton.jit
def replace_negative_inf(shift: tl.tensor) -> tl.tensor:
    return tl.where(shift == -float("inf"), 0.0, shift)


@triton.jit
def sum_rows(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def make_softmax_state(ROWS: tl.constexpr, COLUMNS: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    """Returns each row's running maximum m, and COLUMNS partial sums of each of exp(x - m),
    q * (m - x) and q, where q is the soft target."""
    zeros = tl.zeros((ROWS, COLUMNS), dtype)
    return tl.full((ROWS, 1), -float("inf"), dtype), zeros, zeros, zeros


@triton.jit
def exp_flushed(values: tl.tensor) -> tl.tensor:
    """tl.exp takes three more instructions in float32, to return denormal results."""
    return tl.exp(values) if values.dtype == tl.float64 else tl.exp2(values * 1.4426950408889634)


@triton.jit
def raise_maximum(state: tl.tuple, new_max: tl.tensor, SOFT: tl.constexpr) -> tl.tuple:
    """Returns `state` with its sums relative to `new_max`."""
    old_max, exp_sum, weighted_gap, target_sum = state
    shift = replace_negative_inf(new_max)
    if SOFT:
        weighted_gap += tl.where(target_sum != 0, target_sum * (shift - old_max), 0.0)
    return new_max, exp_sum * exp_flushed(old_max - shift), weighted_gap, target_sum


@triton.jit
def accumulate(sums: tl.tensor, terms: tl.tensor) -> tl.tensor:
    if sums.shape[1] == 1:
        terms = sum_rows(terms)
    return sums + terms


@triton.jit
def update_online_softmax(
    state: tl.tuple, values: tl.tensor, soft_target: tl.tensor, SOFT: tl.constexpr
) -> tl.tuple:
    new_max = tl.maximum(state[0], tl.max(values, 1, keep_dims=True))
    _, exp_sum, weighted_gap, target_sum = raise_maximum(state, new_max, SOFT)
    shifted = values - replace_negative_inf(new_max)
    exp_sum = accumulate(exp_sum, exp_flushed(shifted))
    if SOFT:
        gap = tl.where(soft_target != 0, -soft_target * shifted, 0.0)
        weighted_gap = accumulate(weighted_gap, gap)
        target_sum = accumulate(target_sum, soft_target)
    return new_max, exp_sum, weighted_gap, target_sum


@triton.jit
def scan_rows(
    logits: tl.tuple,
    offsets: tl.tensor,
    is_used: tl.tensor,
    dense_target: tl.tuple,
    weight_ptr: tl.tensor,
    smoothing: tl.tensor,
    tile: tl.tuple,
    extents: tl.tuple,
    tiling: tl.tuple,
) -> tl.tuple:
    """Returns the softmax state of a tile's rows."""
    state = make_softmax_state(tiling.block_rows, tiling.block_classes, tiling.compute_dtype)
    block_index = tl.arange(0, tiling.block_classes)[None, :]
    start, stop = tl.zeros((), tl.int64), tl.max(tl.where(is_used, extents.class_count, 0))
    while start < stop:
        column = start + block_index
        inside = (block_index < extents.class_count - start) & tile[3]
        block_ptrs = logits.data + offsets + column * logits.class_stride
        block = tl.load(block_ptrs, inside, -float("inf")).to(tiling.compute_dtype)
        soft_target = get_soft_target(
            dense_target, weight_ptr, smoothing, tile, (column, inside), extents
        )
        state = update_online_softmax(state, block, soft_target, tiling.has_soft_target)
        start += tiling.block_classes
    return state


@triton.jit
def scan_wide_row(
    logits: tl.tuple,
    offsets: tl.tensor,
    is_used: tl.tensor,
    dense_target: tl.tuple,
    weight_ptr: tl.tensor,
    smoothing: tl.tensor,
    tile: tl.tuple,
    extents: tl.tuple,
    tiling: tl.tuple,
) -> tl.tuple:
    """scan_rows for one contiguous row. Each 16-byte pack has its own running maximum, so the loop
    needs no barrier, and the packs' states are merged after it."""
    LANES: tl.constexpr = 128 // logits.data.dtype.element_ty.primitive_bitwidth
    PACKS: tl.constexpr = tiling.block_classes // LANES
    SOFT: tl.constexpr = tiling.has_soft_target
    offset = tl.sum(offsets)
    aligned, head_length, length = get_aligned_body(offset, extents.class_count, True)
    state = make_softmax_state(PACKS, 1, tiling.compute_dtype)
    pack_start, lane = tl.arange(0, PACKS)[:, None] * LANES, tl.arange(0, LANES)[None, :]
    start, stop = tl.zeros((), tl.int64), tl.max(tl.where(is_used, length, 0))
    while start < stop:
        remaining = tl.minimum(length - start, tiling.block_classes).to(tl.int32)
        inside = tl.broadcast_to(pack_start < remaining, (PACKS, LANES))
        block_ptrs = logits.data + aligned + start + pack_start + lane
        block = tl.load(block_ptrs, inside, -float("inf")).to(tiling.compute_dtype)
        column = head_length + start + pack_start + lane
        soft_target = get_soft_target(
            dense_target, weight_ptr, smoothing, tile, (column, inside), extents
        )
        state = update_online_softmax(state, block, soft_target, SOFT)
        start += tiling.block_classes
    row_max, exp_sum, weighted_gap, target_sum = raise_maximum(state, tl.max(state[0]), SOFT)
    zero = tl.zeros((1, 1), tiling.compute_dtype)
    row_state = (
        zero + row_max,
        zero + tl.sum(exp_sum),
        zero + tl.sum(weighted_gap),
        zero + tl.sum(target_sum),
    )
    edge_columns = get_peeled_columns(head_length, length, extents.class_count)
    edges = tl.load(logits.data + offset + edge_columns[0], edge_columns[1], -float("inf"))
    edge_target = get_soft_target(dense_target, weight_ptr, smoothing, tile, edge_columns, extents)
    return update_online_softmax(row_state, edges.to(tiling.compute_dtype), edge_target, SOFT)


@triton.jit(do_not_specialize=["lam", "lam_ptr", "smoothing", "ignore_index"])
def cross_entropy_kernel(
    losses_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tile_count: tl.tensor,
    logits: tl.tuple,
    dense_target: tl.tuple,
    target_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    lam: tl.float64,
    lam_ptr: tl.tensor,
    lams: tl.tuple,
    weight_ptr: tl.tensor,
    smoothing: tl.float64,
    ignore_index: tl.int64,
    extents: tl.tuple,
    tiling: tl.tuple,
) -> None:
    COMPUTE_DTYPE: tl.constexpr = tiling.compute_dtype
    epsilon = to_float64(smoothing).to(COMPUTE_DTYPE)
    scalars = (load_probability(lam, lam_ptr), ignore_index)
    positions = tl.cast(extents.batch_size, tl.int64) * extents.spatial_size
    loss_sum = tl.zeros((tiling.block_rows, 1), COMPUTE_DTYPE)
    weight_sum = tl.zeros((tiling.block_rows, 1), COMPUTE_DTYPE)
    tile_id = tl.program_id(0).to(tiling.index_dtype)
    while tile_id < tile_count:
        tile = get_position_tile(tile_id, extents, tiling)
        run, index_in_run, position, in_bounds = tile
        offsets = get_row_offsets(logits, extents, run, index_in_run)
        if dense_target is None:
            labels, label_weight, is_invalid = load_labels(
                target_ptr, perm_ptr, lams, scalars, tile, extents, tiling
            )
            row_weight = sum_rows(label_weight)
        else:
            row_weight = in_bounds.to(COMPUTE_DTYPE)
        if tiling.peeled:
            state = scan_wide_row(
                logits,
                offsets,
                row_weight > 0,
                dense_target,
                weight_ptr,
                epsilon,
                tile,
                extents,
                tiling,
            )
        else:
            state = scan_rows(
                logits,
                offsets,
                row_weight > 0,
                dense_target,
                weight_ptr,
                epsilon,
                tile,
                extents,
                tiling,
            )
        shift = replace_negative_inf(state[0])
        exp_sum = tl.where(row_weight > 0, sum_rows(state[1]), 1.0)
        weighted_gap, target_sum = row_weight * sum_rows(state[2]), row_weight * sum_rows(state[3])
        if dense_target is None:
            class_weights = load_class_weights(weight_ptr, labels, label_weight > 0, COMPUTE_DTYPE)
            weighted = label_weight * class_weights
            hard_target = weighted * (1 - epsilon)
            label_logits = tl.load(
                logits.data + offsets + labels * logits.class_stride, hard_target != 0, 0.0
            )
            label_gap = hard_target * (shift - label_logits.to(COMPUTE_DTYPE))
            weighted_gap += sum_rows(tl.where(hard_target != 0, label_gap, 0.0))
            target_sum += sum_rows(hard_target)
            weight_sum += sum_rows(tl.where(is_invalid, -float("inf"), weighted))
        else:
            weight_sum += row_weight
        loss = tl.where(row_weight > 0, weighted_gap + target_sum * tl.log(exp_sum), 0.0)
        loss_sum += loss
        if losses_ptr is not None:
            tl.store(losses_ptr + position, loss, in_bounds)
        tl.store(stats_ptr + position, tl.where(row_weight > 0, shift, 0.0), in_bounds)
        scale_ptrs = stats_ptr + positions + position
        softmax_scale = tl.where(row_weight > 0, target_sum / exp_sum, 0.0)
        tl.store(scale_ptrs, softmax_scale, in_bounds)
        tile_id += tl.num_programs(0)
    tl.store(partials_ptr + tl.program_id(0), tl.sum(loss_sum))
    tl.store(partials_ptr + tl.num_programs(0) + tl.program_id(0), tl.sum(weight_sum))


@triton.jit
def hash_index(index: tl.tensor) -> tl.tensor:
    word = (index.to(tl.uint64) + 1) * 0x5851F42D4C957F2D
    word = (word ^ (word >> 29)) * 0x2545F4914F6CDD1D
    return word ^ (word >> 32)


# debug=True keeps the device assertions.
@triton.jit(debug=True, do_not_specialize=["divisor_index", "program_count", "batch_size"])
def cross_entropy_reduce_kernel(
    loss_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    divisor_index: tl.int64,
    partials_ptr: tl.tensor,
    program_count: tl.int64,
    perm_ptr: tl.tensor,
    lams: tl.tuple,
    batch_size: tl.int64,
    MEAN: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Runs as one program. An out-of-range label has set its partial weight sum to -infinity."""
    block_index = tl.arange(0, BLOCK_SIZE).to(tl.int64)
    loss_sums = tl.zeros((BLOCK_SIZE,), stats_ptr.dtype.element_ty)
    weight_sums, start = loss_sums, tl.zeros((), tl.int64)
    while start < program_count:
        loss_sums += tl.load(
            partials_ptr + start + block_index, start + block_index < program_count, 0.0
        )
        weight_sums += tl.load(
            partials_ptr + program_count + start + block_index,
            start + block_index < program_count,
            0.0,
        )
        start += BLOCK_SIZE
    divisor = tl.sum(weight_sums)
    valid = divisor != -float("inf")
    tl.device_assert(valid, "target must be at least 0 and below the number of classes")
    if perm_ptr is not None:
        # A permutation has the same sum of hashes as the identity.
        hash_difference = tl.zeros((BLOCK_SIZE,), tl.uint64)
        invalid_lams = tl.zeros((BLOCK_SIZE,), tl.int64)
        start = tl.zeros((), tl.int64)
        while start < batch_size:
            sample = start + block_index
            partner = tl.where(
                sample < batch_size, tl.load(perm_ptr + sample, sample < batch_size), sample
            )
            hash_difference += hash_index(partner)
            hash_difference -= hash_index(sample)
            if lams is not None:
                lam = tl.load(lams[0] + sample * lams[1], sample < batch_size, 0.0)
                invalid_lams += tl.where((lam >= 0) & (lam <= 1), 0, 1).to(tl.int64)
            start += BLOCK_SIZE
        is_permutation, in_range = tl.sum(hash_difference) == 0, tl.sum(invalid_lams) == 0
        tl.device_assert(is_permutation, "perm must contain each index of the batch exactly once")
        tl.device_assert(in_range, "lam must be between 0 and 1")
        valid = valid & is_permutation & in_range
    if not MEAN:
        divisor = tl.full((), 1, divisor.dtype)
    tl.store(stats_ptr + divisor_index, divisor)
    if loss_ptr is not None:
        tl.store(loss_ptr, tl.where(valid, tl.sum(loss_sums) / divisor, float("nan")))


@triton.jit
def compute_grad_logits(
    values: tl.tensor,
    soft_target: tl.tensor,
    column: tl.tensor,
    row_state: tl.tuple,
    labels: tl.tuple,
    hard_targets: tl.tuple,
    SOFT: tl.constexpr,
) -> tl.tensor:
    shift, factor, row_weight, grad_output = row_state
    label, partner_label = labels
    hard_target, partner_target = hard_targets
    result = tl.exp(values.to(shift.dtype) - shift) * factor
    if SOFT:
        result -= row_weight * soft_target
    own_term = tl.where(column == label, hard_target, 0.0)
    result -= own_term + tl.where(column == partner_label, partner_target, 0.0)
    return tl.where(row_weight > 0, result * grad_output, 0.0)


@triton.jit(do_not_specialize=["lam", "lam_ptr", "smoothing", "ignore_index"])
def cross_entropy_backward_kernel(
    out: tl.tuple,
    SAME_STRIDES: tl.constexpr,
    grad_output_ptr: tl.tensor,
    REDUCED: tl.constexpr,
    stats_ptr: tl.tensor,
    logits: tl.tuple,
    dense_target: tl.tuple,
    target_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    lam: tl.float64,
    lam_ptr: tl.tensor,
    lams: tl.tuple,
    weight_ptr: tl.tensor,
    smoothing: tl.float64,
    ignore_index: tl.int64,
    extents: tl.tuple,
    tiling: tl.tuple,
) -> None:
    COMPUTE_DTYPE: tl.constexpr = tiling.compute_dtype
    epsilon = to_float64(smoothing).to(COMPUTE_DTYPE)
    scalars = (load_probability(lam, lam_ptr), ignore_index)
    positions = tl.cast(extents.batch_size, tl.int64) * extents.spatial_size
    blocks_per_row = (extents.class_count + tiling.block_classes - 1) // tiling.block_classes
    tile = get_position_tile(tl.program_id(0) // blocks_per_row, extents, tiling)
    run, index_in_run, position, in_bounds = tile
    start = (tl.program_id(0) % blocks_per_row).to(tl.int64) * tiling.block_classes
    if dense_target is None:
        labels, label_weight, _ = load_labels(
            target_ptr, perm_ptr, lams, scalars, tile, extents, tiling
        )
        class_weights = load_class_weights(weight_ptr, labels, label_weight > 0, COMPUTE_DTYPE)
        hard_target = label_weight * class_weights * (1 - epsilon)
    else:
        label_weight = tl.full((tiling.block_rows, 2), 0.5, COMPUTE_DTYPE)
        labels = tl.zeros(label_weight.shape, tl.int64)
        hard_target = tl.zeros(label_weight.shape, COMPUTE_DTYPE)
    if REDUCED:
        grad_output = tl.load(grad_output_ptr) / tl.load(stats_ptr + 2 * positions)
    else:
        grad_output = tl.load(grad_output_ptr + position, in_bounds, 0.0)
    offsets = get_row_offsets(logits, extents, run, index_in_run)
    out_offsets = get_row_offsets(out, extents, run, index_in_run)
    aligned, head_length, length = get_aligned_body(offsets, extents.class_count, tiling.peeled)
    # Relative to this block's first class, labels can be compared in 32 bits.
    block_start = head_length + start
    clamped_labels = tl.minimum(tl.maximum(labels - block_start, -8), tiling.block_classes)
    block_labels = clamped_labels.to(tl.int32)
    is_own, is_partner = tl.arange(0, 2)[None, :] == 0, tl.arange(0, 2)[None, :] == 1
    shift = tl.load(stats_ptr + position, in_bounds, 0.0)
    factor = tl.load(stats_ptr + positions + position, in_bounds, 0.0)
    row_state = shift, factor, sum_rows(label_weight), grad_output
    hard_targets = (
        sum_rows(tl.where(is_own, hard_target, 0.0)),
        sum_rows(tl.where(is_partner, hard_target, 0.0)),
    )
    block_index = tl.arange(0, tiling.block_classes)[None, :]
    body_index, inside = start + block_index, (block_index < length - start) & in_bounds
    values = tl.load(logits.data + aligned + body_index * logits.class_stride, inside, 0.0)
    block_target = get_soft_target(
        dense_target, weight_ptr, epsilon, tile, (head_length + body_index, inside), extents
    )
    label_pair = (
        sum_rows(tl.where(is_own, block_labels, 0)),
        sum_rows(tl.where(is_partner, block_labels, 0)),
    )
    out_start = aligned if SAME_STRIDES else out_offsets + head_length * out.class_stride
    out_ptrs = out.data + out_start + body_index * out.class_stride
    grad_logits = compute_grad_logits(
        values, block_target, block_index, row_state, label_pair, hard_targets,
        tiling.has_soft_target,
    )  # fmt: skip
    store_rounded(out_ptrs, grad_logits, inside)
    if tiling.peeled:  # noqa: SIM102 (the outer condition is a compile-time constant)
        if start == 0:
            column, valid = get_peeled_columns(head_length, length, extents.class_count)
            edge_values = tl.load(logits.data + offsets + column, valid, 0.0)
            edge_target = get_soft_target(
                dense_target, weight_ptr, epsilon, tile, (column, valid), extents
            )
            edge_labels = (
                sum_rows(tl.where(is_own, labels, 0)),
                sum_rows(tl.where(is_partner, labels, 0)),
            )
            result = compute_grad_logits(
                edge_values, edge_target, column, row_state, edge_labels, hard_targets,
                tiling.has_soft_target,
            )  # fmt: skip
            store_rounded(out.data + out_offsets + column * out.class_stride, result, valid)


class _LaunchConfig(NamedTuple):
    operands: list[RowOperand]
    extents: Extents
    tiling: Tiling
    tile_count: int
    num_warps: int


def _prevent_constant_one(stride: int) -> int:
    """Triton specializes a 1 as a constant, and version 3.6 can lose it inside a nested tuple."""
    return mark_unspecialized(stride) if stride == 1 else stride


def _get_launch_config(
    operands: Sequence[Tensor], has_soft_target: bool, max_block_classes: int
) -> _LaunchConfig:
    """`operands[0]` is the logits."""
    logits = operands[0]
    batch_size, class_count, *spatial = logits.shape
    dims = [dim for dim in range(logits.dim()) if dim != 1 and logits.shape[dim] != 1] or [0]
    inner_dim = dims.pop()
    run_length = logits.shape[inner_dim]
    while dims and all(
        tensor.stride(dims[-1]) == run_length * tensor.stride(inner_dim) for tensor in operands
    ):
        run_length *= logits.shape[dims.pop()]
    dims.reverse()
    row_operands = [
        RowOperand(
            tensor,
            tuple(_prevent_constant_one(tensor.stride(dim)) for dim in dims) or (0,),
            tensor.stride(inner_dim),
            tensor.stride(1),
        )
        for tensor in operands
    ]
    elements_per_thread = 16  # a lower bound
    if logits.stride(inner_dim) == 1 and run_length > 1:
        block_rows = 32 if class_count > 64 else 128
        block_classes = next_power_of_two(class_count, _TILE_SIZE // block_rows)
    else:
        block_classes = next_power_of_two(class_count, max_block_classes)
        # Without vector loads, each element of a thread is in a different row and needs its state.
        elements_per_thread = 16 if class_count % 16 == 0 or block_classes >= 512 else 4
        block_rows = (
            1 if block_classes >= 512 else min(128 * elements_per_thread // block_classes, 256)
        )
    outer, spatial_size = tuple(logits.shape[dim] for dim in dims) or (1,), math.prod(spatial)
    peeled = block_rows == 1 and block_classes >= 512 and logits.stride(1) == 1
    if peeled and logits.element_size() == 8:
        elements_per_thread = 8  # With 16, the states of a thread's packs spill.
    dtypes = get_compute_dtype(logits), get_index_dtype(batch_size * spatial_size)
    constants = block_rows, block_classes, peeled, has_soft_target, *dtypes
    tiling = Tiling(*map(tl.constexpr, constants))
    tile_count = math.prod(outer) * ceil_div(run_length, block_rows)
    num_warps = min(max(block_rows * block_classes // (32 * elements_per_thread), 1), 4)
    # For 2-D logits the sizes of 1 stay compile-time constants, which saves two divisions.
    sizes = (
        mark_unspecialized(batch_size),
        spatial_size if spatial_size == 1 else mark_unspecialized(spatial_size),
    )
    extents = Extents(
        outer if outer == (1,) else mark_unspecialized(outer), run_length, class_count, *sizes
    )
    return _LaunchConfig(row_operands, extents, tiling, mark_unspecialized(tile_count), num_warps)


def _attach_stride(lams: Tensor | None) -> tuple[Tensor, int] | None:
    return None if lams is None else (lams, lams.stride(0))


def cross_entropy(
    losses: Tensor,
    stats: Tensor,
    partials: Tensor,
    logits: Tensor,
    target: Tensor,
    perm: Tensor | None,
    lam: Rate,
    lams: Tensor | None,
    weight: Tensor | None,
    smoothing: float,
    ignore_index: int,
    mean: bool,
) -> None:
    is_dense, is_reduced = target.dim() == logits.dim(), losses.dim() == 0
    max_block_classes = _WIDE_ROW_BYTES // logits.element_size()
    if logits.stride(1) != 1 or is_dense or weight is not None:  # These need more registers.
        max_block_classes = min(max_block_classes, _TILE_SIZE)
    config = _get_launch_config(
        [logits, target] if is_dense else [logits], is_dense or smoothing > 0, max_block_classes
    )
    program_count = min(config.tile_count, partials.numel() // 2)
    if program_count:
        launch_kernel(
            cross_entropy_kernel,
            (program_count,),
            None if is_reduced else losses, stats, partials, config.tile_count,
            config.operands[0], *((config.operands[1], None) if is_dense else (None, target)),
            perm, *split_rate(lam), _attach_stride(lams), weight, smoothing, ignore_index,
            config.extents, config.tiling,
            num_warps=config.num_warps, registers=None if config.tiling.peeled else 255,
        )  # fmt: skip
    launch_kernel(
        cross_entropy_reduce_kernel,
        (1,),
        losses if is_reduced else None, stats, stats.numel() - 1, partials, program_count, perm,
        _attach_stride(lams), logits.shape[0], mean, 1024,
    )  # fmt: skip


def cross_entropy_backward(
    out: Tensor,
    grad_output: Tensor,
    stats: Tensor,
    logits: Tensor,
    target: Tensor,
    perm: Tensor | None,
    lam: Rate,
    lams: Tensor | None,
    weight: Tensor | None,
    smoothing: float,
    ignore_index: int,
) -> None:
    if logits.numel() == 0:
        return
    is_dense = target.dim() == logits.dim()
    operands = [logits, out, target] if is_dense else [logits, out]
    # Each program loads its rows' labels, so wider blocks load them less often.
    config = _get_launch_config(operands, is_dense or smoothing > 0, 2 * _TILE_SIZE)
    launch_kernel(
        cross_entropy_backward_kernel,
        (config.tile_count * ceil_div(logits.shape[1], config.tiling.block_classes.value),),
        config.operands[1], out.stride() == logits.stride(), grad_output, grad_output.dim() == 0,
        stats, config.operands[0], *((config.operands[2], None) if is_dense else (None, target)),
        perm, *split_rate(lam), _attach_stride(lams), weight, smoothing, ignore_index,
        config.extents, config.tiling,
        num_warps=config.num_warps,
    )  # fmt: skip
