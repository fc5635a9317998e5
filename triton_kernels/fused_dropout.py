"""out = residual + mask * factor * activation(x + bias), with a generated mask or a bitmask.

Each program processes one tile, and reads or writes each tensor once.
"""

from collections.abc import Sequence
from typing import get_args

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Activation, Key, Rate

from .activations import apply_activation
from .masks import (
    generate_mask_factors,
    get_mask_calculator,
    get_philox_calculator,
    is_scattered,
    load_mask_factors,
)
from .stream import RNG_ARGS, split_rate
from .tiles import (
    Operand,
    get_operand,
    get_tile,
    launch_elementwise,
    load_tile,
    make_offset_calculator,
    make_operand,
    store_tile,
    upcast,
)


@triton.jit
def apply_prologue(
    x: tl.tuple,
    bias: tl.tuple,
    factor: tl.tuple,
    tile: tl.tuple,
    ACTIVATION: tl.constexpr,
    DERIVATIVE: tl.constexpr,
) -> tl.tensor:
    values = upcast(load_tile(x, tile))
    if bias is not None:
        values += load_tile(bias, tile).to(values.dtype)
    values = apply_activation(values, ACTIVATION, DERIVATIVE)
    if factor is not None:
        values *= upcast(load_tile(factor, tile))
    return values


@triton.jit
def apply_epilogue(out: tl.tuple, residual: tl.tuple, tile: tl.tuple, values: tl.tensor) -> None:
    if residual is not None:
        values += upcast(load_tile(residual, tile))
    store_tile(out, tile, values)


@triton.jit(do_not_specialize=RNG_ARGS)
def fused_dropout_kernel(
    out: tl.tuple,
    x: tl.tuple,
    bias: tl.tuple,
    factor: tl.tuple,
    residual: tl.tuple,
    ACTIVATION: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    mask_calculator: tl.tuple,
    key: tl.tensor,
    offset: tl.int64,
    p: tl.float64,
    p_ptr: tl.tensor,
    RESCALE: tl.constexpr,
    numel: tl.tensor,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    tile = get_tile(numel, BLOCK_PACKS, RAGGED)
    values = apply_prologue(x, bias, factor, tile, ACTIVATION, DERIVATIVE)
    values *= generate_mask_factors(
        mask_calculator, key, offset, p, p_ptr, RESCALE, tile, values.dtype
    )
    apply_epilogue(out, residual, tile, values)


@triton.jit(do_not_specialize=["mask_numel"])
def fused_bitmask_kernel(
    out: tl.tuple,
    x: tl.tuple,
    bias: tl.tuple,
    factor: tl.tuple,
    residual: tl.tuple,
    ACTIVATION: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    bitmask: tl.tuple,
    drop_counts_ptr: tl.tensor,
    mask_numel: tl.tensor,
    numel: tl.tensor,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    tile = get_tile(numel, BLOCK_PACKS, RAGGED)
    values = apply_prologue(x, bias, factor, tile, ACTIVATION, DERIVATIVE)
    values *= load_mask_factors(bitmask, drop_counts_ptr, mask_numel, tile, numel, values.dtype)
    apply_epilogue(out, residual, tile, values)


def _check_activation(activation: Activation) -> Activation:
    if activation not in get_args(Activation):
        raise ValueError(f"activation must be one of {get_args(Activation)}, got {activation!r}")
    return activation


def _get_operands(
    out: Tensor,
    x: Tensor,
    bias: Tensor | None,
    factor: Tensor | None,
    residual: Tensor | None,
    order: Sequence[int],
) -> tuple[Operand | None, ...]:
    bias_operand = None
    if bias is not None:
        bias_operand = make_operand(
            bias, make_offset_calculator(x.shape, [0] * (x.dim() - 1) + [1], order)
        )
    return (
        get_operand(out, order),
        get_operand(x, order),
        bias_operand,
        get_operand(factor, order),
        get_operand(residual, order),
    )


def apply_fused_dropout(
    out: Tensor,
    x: Tensor,
    bias: Tensor | None,
    factor: Tensor | None,
    residual: Tensor | None,
    activation: Activation,
    derivative: bool,
    key: Key,
    p: Rate,
    order: Sequence[int],
    mask_strides: Sequence[int],
    offset: int,
    rescale: bool,
) -> None:
    if x.numel() > 0:
        mask_calculator = get_philox_calculator(x, mask_strides, order)
        operands = _get_operands(out, x, bias, factor, residual, order)
        launch_elementwise(
            fused_dropout_kernel, x, *operands, _check_activation(activation), derivative,
            mask_calculator, key, offset, *split_rate(p), rescale,
            register_heavy=activation not in ("none", "relu") or is_scattered(mask_calculator),
        )  # fmt: skip


def apply_fused_block_mask(
    out: Tensor,
    x: Tensor,
    bias: Tensor | None,
    factor: Tensor | None,
    residual: Tensor | None,
    activation: Activation,
    derivative: bool,
    keep_bits: Tensor,
    drop_counts: Tensor | None,
    count: int,
    order: Sequence[int],
    mask_strides: Sequence[int],
) -> None:
    if x.numel() > 0:
        bitmask = make_operand(keep_bits, get_mask_calculator(x, mask_strides, order))
        operands = _get_operands(out, x, bias, factor, residual, order)
        launch_elementwise(
            fused_bitmask_kernel, x, *operands, _check_activation(activation), derivative,
            bitmask, drop_counts, count,
        )  # fmt: skip
