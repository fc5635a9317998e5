"""Dropout with an elementwise rate: two reads and one write per element."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key

from .stream import generate_philox, get_lane_value
from .tiles import get_operand, get_tile, launch_elementwise, load_tile, store_tile, upcast


@triton.jit(do_not_specialize=["key", "offset"])
def rate_dropout_kernel(
    out: tl.tuple,
    x: tl.tuple,
    rates: tl.tuple,
    key: tl.tensor,
    offset: tl.int64,
    numel: tl.tensor,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    tile = get_tile(numel, BLOCK_PACKS, RAGGED)
    values, p = upcast(load_tile(x, tile)), load_tile(rates, tile)
    # round(p * 2^32) in float32. Values from 2^23 up are already integers.
    scaled = tl.where(p < 1, p, 0.0) * 4294967296.0
    keep_threshold = tl.where(scaled < 8388608.0, scaled + 0.5, scaled).to(tl.uint32)
    random_value = get_lane_value(generate_philox(key, offset, tile[0] >> 3), tile[1])
    keep = (random_value >= keep_threshold) & (p < 1)
    keep_prob = 1 - p.to(values.dtype)
    scale = tl.where(keep, 1 / keep_prob.to(tl.float32), 0.0).to(values.dtype)
    if values.dtype == tl.float64:  # Newton's method: float64 division is a call that spills
        for _ in tl.static_range(2):
            scale += scale * (1 - scale * keep_prob)
    store_tile(out, tile, values * scale)


def rate_dropout(
    out: Tensor, x: Tensor, rates: Tensor, key: Key, order: Sequence[int], offset: int
) -> None:
    if x.numel() > 0:
        operands = get_operand(out, order), get_operand(x, order), get_operand(rates, order)
        launch_elementwise(rate_dropout_kernel, x, *operands, key, offset, register_heavy=True)
