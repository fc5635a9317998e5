"""Concrete dropout: one read and one write per element, and a second read in backward.

The input is viewed as rows of len(logits) elements. Each program processes a block of columns in a
chunk of rows, and accumulates the gradient of `logits` in registers.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from regkernels._utils.types import Key

from .activations import fast_exp, fast_reciprocal
from .launching import launch_kernel
from .stream import generate_philox, get_lane_value, to_float64
from .tiles import PACK, ceil_div, get_operand, is_in_bounds, load_tile, store_tile, upcast

_BLOCK_PACKS, _FORWARD_CHUNK_ROWS = 128, 4
# One instruction instead of twenty. Its error near 1 is below 2^-22, comparable to that of `odds`.
_HAS_FAST_LOG = tl.constexpr(not triton.knobs.runtime.interpret and not torch.version.hip)


@triton.jit
def compute_logit(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    odds = numerator * fast_reciprocal(denominator)
    if _HAS_FAST_LOG and odds.dtype == tl.float32:
        result = libdevice.fast_log2f(odds) * 0.6931471805599453
    else:
        result = tl.log(odds)
    return result


@triton.jit(do_not_specialize=["key", "offset", "inverse_temperature", "chunk_rows", "numel"])
def concrete_dropout_kernel(
    out: tl.tuple,
    partials_ptr: tl.tensor,
    x: tl.tuple,
    grad_output: tl.tuple,
    logits_ptr: tl.tensor,
    logit_stride: tl.tensor,
    packs_per_row: tl.tensor,
    key: tl.tensor,
    offset: tl.int64,
    inverse_temperature: tl.float64,
    chunk_rows: tl.int64,
    numel: tl.tensor,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    blocks_per_row = (packs_per_row + BLOCK_PACKS - 1) // BLOCK_PACKS
    chunk = (tl.program_id(0) // blocks_per_row).to(tl.int64)
    first_pack = (tl.program_id(0) % blocks_per_row).to(tl.int64) * BLOCK_PACKS
    pack = first_pack + tl.arange(0, BLOCK_PACKS)[:, None]
    lane, in_row = tl.arange(0, 8)[None, :], pack < packs_per_row
    logit = tl.load(logits_ptr + (pack * 8 + lane) * logit_stride, in_row, 0.0)
    inverse_temp, scale = to_float64(inverse_temperature).to(logit.dtype), 1 + fast_exp(logit, 1.0)
    rate, sums = tl.sigmoid(logit), tl.zeros((BLOCK_PACKS, 8), logit.dtype)
    row = chunk * chunk_rows
    while row < (chunk + 1) * chunk_rows:
        group = row * packs_per_row + pack
        tile = group * 8, lane, is_in_bounds(group * 8, lane, numel, RAGGED) & in_row
        values = upcast(load_tile(x, tile))
        random_value = get_lane_value(generate_philox(key, offset, group), lane)
        uniform = (random_value >> 9).to(logit.dtype) + 0.5
        z = (compute_logit(uniform, 8388608.0 - uniform) - logit) * inverse_temp
        odds = fast_exp(tl.abs(z), -1.0)
        sigmoid_abs = fast_reciprocal(1 + odds)
        factor = tl.where(z > 0, sigmoid_abs, odds * sigmoid_abs) * scale
        if grad_output is None:
            store_tile(out, tile, values * factor)
        else:
            grad_x = upcast(load_tile(grad_output, tile)) * factor
            log_derivative = rate - tl.where(z > 0, odds * sigmoid_abs, sigmoid_abs) * inverse_temp
            sums += tl.where(tile[2], grad_x * values * log_derivative, 0.0)
            store_tile(out, tile, grad_x)
        row += 1
    if partials_ptr is not None:
        tl.store(partials_ptr + (chunk * packs_per_row + pack) * 8 + lane, sums, in_row)


def concrete_dropout(
    out: Tensor,
    partials: Tensor | None,
    x: Tensor,
    grad_output: Tensor | None,
    logits: Tensor,
    key: Key,
    temperature: float,
    order: Sequence[int],
    offset: int,
) -> None:
    numel, width = x.numel(), logits.shape[0]
    row_count = ceil_div(numel, width)
    chunk_count = (
        ceil_div(row_count, _FORWARD_CHUNK_ROWS) if partials is None else partials.shape[0]
    )
    if chunk_count:
        launch_kernel(
            concrete_dropout_kernel,
            (chunk_count * ceil_div(width, _BLOCK_PACKS * PACK),),
            get_operand(out, order), partials, get_operand(x, order),
            get_operand(grad_output, order), logits, logits.stride(0), width // PACK, key,
            offset, 1 / temperature, ceil_div(row_count, chunk_count), numel, _BLOCK_PACKS,
            numel % PACK != 0,
        )  # fmt: skip
