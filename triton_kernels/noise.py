"""Alpha dropout and Gaussian noise: one read and one write per element."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key, Rate

from .masks import generate_keep_mask, get_philox_calculator, is_scattered
from .normals import generate_normal
from .stream import RNG_ARGS, get_keep_threshold, load_probability, split_rate, to_float64
from .tiles import get_operand, get_tile, launch_elementwise, load_tile, store_tile, upcast


@triton.jit(do_not_specialize=RNG_ARGS)
def alpha_dropout_kernel(
    out: tl.tuple,
    x: tl.tuple,
    SHIFTED: tl.constexpr,
    mask_calculator: tl.tuple,
    key: tl.tensor,
    offset: tl.int64,
    p: tl.float64,
    p_ptr: tl.tensor,
    numel: tl.tensor,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    tile = get_tile(numel, BLOCK_PACKS, RAGGED)
    values, rate = upcast(load_tile(x, tile)), load_probability(p, p_ptr)
    keep = generate_keep_mask(mask_calculator, key, offset, rate, tile)
    saturation, keeps_any = to_float64(1.7580993408473766), get_keep_threshold(rate)[1]
    variance = ((saturation * saturation * rate + 1) * (1 - rate)).to(values.dtype)
    scale = tl.where(keeps_any, 1 / tl.sqrt(tl.where(keeps_any, variance, 1.0)), 0.0)
    values *= tl.where(keep, scale, 0.0)
    if SHIFTED:
        kept_shift = (saturation * rate).to(scale.dtype)
        dropped_shift = (saturation * (rate - 1)).to(scale.dtype)
        values += tl.where(keep, scale * kept_shift, scale * dropped_shift)
    store_tile(out, tile, values)


@triton.jit(do_not_specialize=["key", "offset", "std", "std_ptr"])
def gaussian_kernel(
    out: tl.tuple,
    x: tl.tuple,
    MULTIPLY: tl.constexpr,
    key: tl.tensor,
    offset: tl.int64,
    std: tl.float64,
    std_ptr: tl.tensor,
    numel: tl.tensor,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    tile = get_tile(numel, BLOCK_PACKS, RAGGED)
    values = upcast(load_tile(x, tile))
    noise_std = to_float64(std) if std_ptr is None else tl.load(std_ptr)
    normal = generate_normal(key, offset, tile[0] + tile[1])
    noise = normal.to(values.dtype) * noise_std.to(values.dtype)
    store_tile(out, tile, values * (1 + noise) if MULTIPLY else values + noise)


def alpha_dropout(
    out: Tensor,
    x: Tensor,
    shifted: bool,
    key: Key,
    p: Rate,
    order: Sequence[int],
    mask_strides: Sequence[int],
    offset: int,
) -> None:
    if x.numel() > 0:
        mask_calculator = get_philox_calculator(x, mask_strides, order)
        operands = get_operand(out, order), get_operand(x, order)
        launch_elementwise(
            alpha_dropout_kernel, x, *operands, shifted, mask_calculator, key, offset,
            *split_rate(p),
            register_heavy=is_scattered(mask_calculator),
        )  # fmt: skip


def gaussian(
    out: Tensor,
    x: Tensor,
    key: Key,
    std: Rate,
    multiply: bool,
    order: Sequence[int],
    offset: int,
) -> None:
    if x.numel() > 0:
        operands = get_operand(out, order), get_operand(x, order)
        launch_elementwise(gaussian_kernel, x, *operands, multiply, key, offset, *split_rate(std))
