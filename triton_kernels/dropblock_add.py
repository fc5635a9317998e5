"""The end of a ResNet block with DropBlock on both paths: relu(mask * x + mask * residual).

Each program processes one tile. Forward takes two reads and one write per element, and backward two
reads and two writes.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .activations import apply_activation
from .masks import get_mask_calculator, load_mask_factors
from .tiles import (
    get_operand,
    get_tile,
    launch_elementwise,
    load_tile,
    make_operand,
    store_tile,
    upcast,
)


@triton.jit(do_not_specialize=["mask_numel"])
def dropblock_add_relu_kernel(
    out: tl.tuple,
    residual_out: tl.tuple,
    x: tl.tuple,
    other: tl.tuple,
    bitmask: tl.tuple,
    drop_counts_ptr: tl.tensor,
    residual_bitmask: tl.tuple,
    residual_drop_counts_ptr: tl.tensor,
    mask_numel: tl.tensor,
    numel: tl.tensor,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    tile = get_tile(numel, BLOCK_PACKS, RAGGED)
    values, others = upcast(load_tile(x, tile)), upcast(load_tile(other, tile))
    factors = load_mask_factors(bitmask, drop_counts_ptr, mask_numel, tile, numel, values.dtype)
    residual_factors = load_mask_factors(
        residual_bitmask, residual_drop_counts_ptr, mask_numel, tile, numel, values.dtype
    )
    if residual_out is None:
        summed = values * factors + others * residual_factors
        store_tile(out, tile, apply_activation(summed, "relu", False))
    else:
        grad = tl.where(others <= 0, 0.0, values)
        store_tile(out, tile, grad * factors)
        store_tile(residual_out, tile, grad * residual_factors)


def dropblock_add_relu(
    out: Tensor,
    residual_out: Tensor | None,
    x: Tensor,
    other: Tensor,
    keep_bits: Tensor,
    drop_counts: Tensor,
    residual_keep_bits: Tensor,
    residual_drop_counts: Tensor,
    count: int,
    order: Sequence[int],
    mask_strides: Sequence[int],
) -> None:
    if x.numel() > 0:
        calculator = get_mask_calculator(x, mask_strides, order)
        launch_elementwise(
            dropblock_add_relu_kernel, x,
            *(get_operand(tensor, order) for tensor in (out, residual_out, x, other)),
            make_operand(keep_bits, calculator), drop_counts,
            make_operand(residual_keep_bits, calculator), residual_drop_counts, count,
            register_heavy=True,
        )  # fmt: skip
