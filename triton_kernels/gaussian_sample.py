"""Samples a Gaussian with an elementwise mean and variance: two reads and one write per element."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key

from .normals import generate_normal
from .tiles import get_operand, get_tile, launch_elementwise, load_tile, store_tile, upcast


@triton.jit(do_not_specialize=["key", "offset"])
def gaussian_sample_kernel(
    out: tl.tuple,
    x: tl.tuple,
    variance: tl.tuple,
    DERIVATIVE: tl.constexpr,
    key: tl.tensor,
    offset: tl.int64,
    numel: tl.tensor,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    tile = get_tile(numel, BLOCK_PACKS, RAGGED)
    values, variances = upcast(load_tile(x, tile)), upcast(load_tile(variance, tile))
    z = tl.where(
        variances <= 0, 0.0, generate_normal(key, offset, tile[0] + tile[1]).to(values.dtype)
    )
    std = tl.sqrt(tl.where(variances <= 0, 1.0, variances))
    store_tile(out, tile, values * z / (2 * std) if DERIVATIVE else values + z * std)


def gaussian_sample(
    out: Tensor,
    x: Tensor,
    variance: Tensor,
    derivative: bool,
    key: Key,
    order: Sequence[int],
    offset: int,
) -> None:
    if x.numel() > 0:
        operands = get_operand(out, order), get_operand(x, order), get_operand(variance, order)
        launch_elementwise(
            gaussian_sample_kernel, x, *operands, derivative, key, offset, register_heavy=True
        )
