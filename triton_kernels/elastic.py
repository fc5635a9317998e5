"""Generates an elastic displacement field. A program blurs one tile with two matrix products, on
noise that it generates in registers, so the field is written once and never read."""

import triton
import triton.language as tl

from . import records as r
from .stream import generate_philox, get_lane_value

TILE = tl.constexpr(32)


@triton.jit
def evaluate_gaussian(distance: tl.tensor, sigma: tl.tensor, radius: tl.tensor) -> tl.tensor:
    scaled = distance.to(tl.float32) * (1 / tl.maximum(sigma, 1e-3))
    return tl.where(tl.abs(distance) <= radius, tl.exp(-0.5 * scaled * scaled), 0.0)


@triton.jit
def sum_gaussian(sigma: tl.tensor, radius: tl.tensor) -> tl.tensor:
    return 1 + 2 * tl.sum(evaluate_gaussian(1 + tl.arange(0, 512), sigma, radius))


@triton.jit
def compute_blur_weights(
    output_index: tl.tensor,
    source_index: tl.tensor,
    size: tl.tensor,
    sigma: tl.tensor,
    radius: tl.tensor,
) -> tl.tensor:
    """Returns the weight of `source_index`, summed over its reflections, for `output_index`."""
    period = tl.maximum(2 * size - 2, 1)
    last_period = (radius + size - 1) // period + 1
    weights, period_index = tl.zeros((TILE, TILE), tl.float32), 1 - last_period
    while period_index <= last_period:
        reflected = evaluate_gaussian(
            period_index * period - source_index - output_index, sigma, radius
        )
        weights += evaluate_gaussian(
            period_index * period + source_index - output_index, sigma, radius
        )
        weights += tl.where((source_index > 0) & (source_index < size - 1), reflected, 0.0)
        period_index += 1
    return tl.where(source_index < size, weights, 0.0)


@triton.jit
def write_field_tile(
    out: tl.tensor,
    pitch: tl.tensor,
    option: tl.tensor,
    key: tl.tensor,
    offset: tl.tensor,
    plane: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
) -> None:
    """`plane` is 2 * sample + axis."""
    height = tl.load(option + r.HEIGHT).to(tl.int32)
    width = tl.load(option + r.WIDTH).to(tl.int32)
    low = option + r.LOW
    sigma_x, sigma_y = tl.load(low + 2).to(tl.float32), tl.load(low + 3).to(tl.float32)
    radius_x, radius_y = tl.load(low + 4).to(tl.int32), tl.load(low + 5).to(tl.int32)
    tile_row, tile_column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    field, first_row = tl.zeros((TILE, TILE), tl.float32), tl.maximum(top - radius_y, 0)
    while first_row < tl.minimum(top + TILE + radius_y, height):
        row_groups = ((plane << r.SIDE_BITS) + first_row + tl.arange(0, TILE)) << (r.SIDE_BITS - 3)
        blurred_rows = tl.zeros((TILE, TILE), tl.float32)
        first_column = tl.maximum(left - radius_x, 0) // 8 * 8
        while first_column < tl.minimum(left + TILE + radius_x, width):
            groups = (
                row_groups[:, None, None]
                + (first_column // 8 + tl.arange(0, TILE // 8))[None, :, None]
            )
            values = get_lane_value(
                generate_philox(key, offset, groups), tl.arange(0, 8)[None, None, :]
            )
            noise = ((values >> 16).to(tl.float32) - 32767.5) * (1 / 32768)
            weights = compute_blur_weights(
                left + tile_column, first_column + tile_row, width, sigma_x, radius_x
            )
            blurred_rows = tl.dot(
                tl.reshape(noise, (TILE, TILE)), weights, blurred_rows, input_precision="ieee"
            )
            first_column += TILE
        weights_y = compute_blur_weights(
            top + tile_row, first_row + tile_column, height, sigma_y, radius_y
        )
        field = tl.dot(weights_y, blurred_rows, field, input_precision="ieee")
        first_row += TILE
    total = sum_gaussian(sigma_x, radius_x) * sum_gaussian(sigma_y, radius_y)
    field *= tl.load(low + plane % 2).to(tl.float32) / total
    is_valid = (top + tile_row < height) & (left + tile_column < width)
    tl.store(out + (top + tile_row) * pitch + left + tile_column, field, is_valid)
