"""Maps output pixels through a pass's warps, as regkernels/reference/render.py specifies."""

import triton
import triton.language as tl

from . import records as r


@triton.jit
def load_int(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.int32)


@triton.jit
def clamp_nan_to_low(values: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Maps NaN to `low`, so that the result is always a valid index."""
    return tl.minimum(tl.where(values > low, values, low), high)


@triton.jit
def to_nearest_index(coordinate: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.floor(clamp_nan_to_low(coordinate + r.TIE_BREAK, low, high - 1))


@triton.jit
def find_linear_neighbors(coordinate: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Returns the two indices of a linear interpolation, and the weight of the second."""
    position = clamp_nan_to_low(coordinate - 0.5, 0.0, size - 1)
    return tl.floor(position), tl.ceil(position), position - tl.floor(position)


@triton.jit
def get_frame(
    x: tl.tensor, layout_table: tl.tensor, strides: tl.tuple, sample: tl.tensor, frame: tl.tensor
) -> tl.tuple:
    """Returns a frame's address, and its channel, row and column strides."""
    if layout_table is None:
        start, frame_strides = x + sample * strides[0] + frame * strides[1], strides
    else:
        row = layout_table + 5 * sample
        frame_strides = (
            tl.load(row),
            tl.load(row + 1),
            tl.load(row + 2),
            tl.load(row + 3),
            tl.load(row + 4),
        )
        start = (x.to(tl.pointer_type(tl.int8)) + frame_strides[0]).to(
            x.dtype
        ) + frame * frame_strides[1]
    return start, frame_strides[2], frame_strides[3], frame_strides[4]


@triton.jit
def interpolate_field(
    plane: tl.tensor, pitch: tl.tensor, rows: tl.tuple, columns: tl.tuple
) -> tl.tensor:
    upper = plane + rows[0].to(tl.int32) * pitch
    lower = plane + rows[1].to(tl.int32) * pitch
    left, right, weight = columns[0].to(tl.int32), columns[1].to(tl.int32), columns[2]
    upper_value = tl.load(upper + left) * (1 - weight) + tl.load(upper + right) * weight
    lower_value = tl.load(lower + left) * (1 - weight) + tl.load(lower + right) * weight
    return upper_value * (1 - rows[2]) + lower_value * rows[2]


@triton.jit
def compute_coverage(coordinate: tl.tensor, size: tl.tensor, is_bilinear: tl.tensor) -> tl.tensor:
    is_inside = (coordinate + r.TIE_BREAK >= 0) & (coordinate + r.TIE_BREAK < size)
    return tl.where(
        is_bilinear,
        clamp_nan_to_low(tl.minimum(coordinate, size - coordinate) + 0.5, 0.0, 1.0),
        is_inside * 1.0,
    )


@triton.jit
def reflect(coordinate: tl.tensor, size: tl.tensor, inset: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(coordinate, inset - coordinate), 2 * size - inset - coordinate)


@triton.jit
def apply_matrix_row(m: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Returns the product of the matrix row at `m` with (x, y, 1)."""
    return tl.load(m) * x + tl.load(m + 1) * y + tl.load(m + 2)


@triton.jit
def weight_fill(fills: tl.tensor, channel: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """A fill may be NaN, so a `weight` of 0 is not multiplied."""
    return tl.where(
        weight > 0, weight * tl.load(fills + tl.minimum(channel, r.FILL_COUNT - 1)), 0.0
    )


@triton.jit
def apply_inverse_warps(
    x: tl.tensor,
    y: tl.tensor,
    instructions: tl.tensor,
    pass_params: tl.tensor,
    field: tl.tuple,
    is_bilinear: tl.tensor,
    channels: tl.tuple,
) -> tl.tuple:
    """Returns x and y in the resampled image, the weight of that image, and the weighted fills
    of three `channels`. `field` is the sample's elastic field: (address, rows, pitch)."""
    red, green, blue = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
    coverage, slot = red + 1, load_int(pass_params + r.END_SLOT)
    while slot > load_int(pass_params + r.FIRST_SLOT):
        slot -= 1
        instruction = instructions + slot * r.INSTRUCTION_SIZE
        op = load_int(instruction + r.OP)
        if (op >= r.AXIS_ALIGNED) & (op <= r.ELASTIC):
            height = tl.load(instruction + r.HEIGHT)
            width = tl.load(instruction + r.WIDTH)
            m = instruction + r.CONFIG_SIZE
            if op == r.ELASTIC:
                rows, columns = find_linear_neighbors(y, height), find_linear_neighbors(x, width)
                x += interpolate_field(field[0], field[2], rows, columns)
                y += interpolate_field(field[0] + field[1] * field[2], field[2], rows, columns)
            elif op == r.PERSPECTIVE:
                divisor = apply_matrix_row(m + 6, x, y)
                x, y = apply_matrix_row(m, x, y) / divisor, apply_matrix_row(m + 3, x, y) / divisor
            else:
                x, y = apply_matrix_row(m, x, y), apply_matrix_row(m + 3, x, y)
            border = load_int(instruction + r.BORDER)
            if border == r.BORDER_FILL:
                weight = compute_coverage(x, width, is_bilinear) * compute_coverage(
                    y, height, is_bilinear
                )
                fill_weight, fill = coverage * (1 - weight), instruction + r.FILL
                red += weight_fill(fill, channels[0], fill_weight)
                green += weight_fill(fill, channels[1], fill_weight)
                blue += weight_fill(fill, channels[2], fill_weight)
                coverage *= weight
            elif border != r.EDGE:
                inset = (border == r.REFLECT).to(tl.float32)
                x, y = reflect(x, width, inset), reflect(y, height, inset)
            x, y = clamp_nan_to_low(x, 0.5, width - 0.5), clamp_nan_to_low(y, 0.5, height - 0.5)
    return (
        x * tl.load(pass_params + r.SCALE_X),
        y * tl.load(pass_params + r.SCALE_Y),
        coverage,
        red,
        green,
        blue,
    )
