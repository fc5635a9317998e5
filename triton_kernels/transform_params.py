"""Samples the transform parameters, as regkernels/reference/transform_params.py specifies.

In one launch, the first programs loop over the slots with one sample per lane, and then sample the
holes and mixing. The other programs generate the elastic fields. A matrix is a tuple of float64.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key

from . import records as r
from .elastic import TILE, write_field_tile
from .launching import launch_kernel
from .normals import cos_2pi
from .sample_batch import sample_batch_kernel, sample_bernoulli
from .stream import generate_philox, to_bounded_int, to_unit_interval
from .tiles import ceil_div, encode_floats, make_constant

_LANES = tl.constexpr(32)


@triton.jit
def is_any_true(condition: tl.tensor) -> tl.tensor:
    return tl.max(condition.to(tl.int32)) > 0


@triton.jit
def select_tuple(condition: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    selected: tl.tuple = ()
    for index in tl.static_range(len(a)):
        selected += (tl.where(condition, a[index], b[index]),)
    return selected


@triton.jit
def sample_uniform(option: tl.tensor, index: tl.constexpr, word: tl.tensor) -> tl.tensor:
    low = tl.load(option + r.LOW + index)
    return low + (tl.load(option + r.HIGH + index) - low) * to_unit_interval(word)


@triton.jit
def sample_offset(word: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return to_bounded_int(word, limit.to(tl.int64)).to(tl.float64)


@triton.jit
def sample_resized_crop(
    option: tl.tensor,
    is_active: tl.tensor,
    placement: tl.tuple,
    key: tl.tensor,
    offset: tl.tensor,
    group: tl.tensor,
) -> tl.tuple:
    rows, columns = tl.load(option + r.HEIGHT), tl.load(option + r.WIDTH)
    height, width = tl.load(option + r.LOW + 2), tl.load(option + r.LOW + 3)
    attempt, is_searching = 0, is_active
    while (attempt < r.CROP_ATTEMPTS) & is_any_true(is_searching):
        words = generate_philox(key, offset, group + attempt // 2)
        area = sample_uniform(option, 0, tl.where(attempt % 2 == 0, words[0], words[2]))
        ratio = tl.exp(sample_uniform(option, 1, tl.where(attempt % 2 == 0, words[1], words[3])))
        extent_y = tl.floor(tl.sqrt(area / ratio) + 0.5)
        extent_x = tl.floor(tl.sqrt(area * ratio) + 0.5)
        fits = (
            is_searching
            & (extent_y >= 1)
            & (extent_y <= rows)
            & (extent_x >= 1)
            & (extent_x <= columns)
        )
        height, width = tl.where(fits, extent_y, height), tl.where(fits, extent_x, width)
        is_searching &= ~fits
        attempt += 1
    top = tl.where(
        is_searching, tl.floor((rows - height) / 2), sample_offset(placement[0], rows - height + 1)
    )
    left = tl.where(
        is_searching,
        tl.floor((columns - width) / 2),
        sample_offset(placement[1], columns - width + 1),
    )
    zero = tl.zeros_like(top)
    scale_x = width / tl.load(option + r.OUT_WIDTH)
    scale_y = height / tl.load(option + r.OUT_HEIGHT)
    return scale_x, zero, left, zero, scale_y, top, zero, zero, zero + 1


@triton.jit
def compute_cos_sin(angle: tl.tensor) -> tl.tuple:
    """Returns (cos, sin) of `angle`."""
    revolutions = angle * make_constant(0.15915494309189535, angle)
    sine_phase = revolutions - 0.25
    cosine = cos_2pi(revolutions - tl.floor(revolutions))
    return cosine, cos_2pi(sine_phase - tl.floor(sine_phase))


@triton.jit
def make_affine_matrix(values: tl.tuple) -> tl.tuple:
    angle, shift_x, shift_y, scale, shear_x, shear_y, center_x, center_y = values
    rotation = compute_cos_sin(angle)
    sheared = compute_cos_sin(angle - shear_y)
    shear_x_trig = compute_cos_sin(shear_x)
    shear_y_trig, slope = compute_cos_sin(shear_y), shear_x_trig[1] / shear_x_trig[0]
    a, c = sheared[0] / shear_y_trig[0], sheared[1] / shear_y_trig[0]
    b, d = a * slope + rotation[1], rotation[0] - c * slope
    x, y = center_x + tl.floor(shift_x + 0.5), center_y + tl.floor(shift_y + 0.5)
    a, b, c, d, zero = a / scale, b / scale, c / scale, d / scale, tl.zeros_like(a)
    return d, b, center_x - d * x - b * y, -c, a, center_y - a * y + c * x, zero, zero, zero + 1


@triton.jit
def make_perspective_matrix(option: tl.tensor, values: tl.tuple) -> tl.tuple:
    corners: tl.tuple = ()
    for index in tl.static_range(len(values)):
        corners += (tl.floor(values[index]),)
    x0, y0, x1, y1, x2, y2, x3, y3 = corners
    sum_x, sum_y = x0 - x1 + x2 - x3, y0 - y1 + y2 - y3
    area = (x1 - x2) * (y3 - y2) - (x3 - x2) * (y1 - y2)
    divisor = tl.where(area == 0, 1.0, area)
    g = (sum_x * (y3 - y2) - (x3 - x2) * sum_y) / divisor
    h = ((x1 - x2) * sum_y - sum_x * (y1 - y2)) / divisor
    a, b, d, e = x1 - x0 + g * x1, x3 - x0 + h * x3, y1 - y0 + g * y1, y3 - y0 + h * y3
    extent_x, extent_y = tl.load(option + r.WIDTH) - 1, tl.load(option + r.HEIGHT) - 1
    first = extent_x * (e - y0 * h), extent_x * (x0 * h - b), extent_x * (b * y0 - x0 * e)
    second = extent_y * (y0 * g - d), extent_y * (a - x0 * g), extent_y * (x0 * d - a * y0)
    third = d * h - e * g, b * g - a * h, a * e - b * d
    return first + second + third


@triton.jit
def sample_values(
    option: tl.tensor,
    op: tl.tensor,
    placement: tl.tuple,
    key: tl.tensor,
    offset: tl.tensor,
    sample: tl.tensor,
) -> tl.tuple:
    group = sample * r.VALUE_GROUPS
    sampled: tl.tuple = ()
    for half in tl.static_range(r.VALUE_COUNT // 4):
        words = generate_philox(key, offset, group + half)
        for index in tl.static_range(4):
            sampled += (sample_uniform(option, 4 * half + index, words[index]),)
    a, b, x, c, d, y, rows, columns = sampled
    zero = tl.zeros_like(a)
    one = zero + 1
    left, top = x + sample_offset(placement[1], columns), y + sample_offset(placement[0], rows)
    shifted = a, b, left, c, d, top, zero, zero, one
    values = select_tuple(op == r.AXIS_ALIGNED, shifted, (a, b, x, c, d, y, rows, columns, zero))
    values = select_tuple(
        op == r.ELASTIC, (one, zero, zero, zero, one, zero, zero, zero, one), values
    )
    if is_any_true(op == r.RESIZED_CROP):
        crop = sample_resized_crop(option, op == r.RESIZED_CROP, placement, key, offset, group)
        values = select_tuple(op == r.RESIZED_CROP, crop, values)
    if is_any_true(op == r.AFFINE):
        values = select_tuple(op == r.AFFINE, make_affine_matrix(sampled), values)
    if is_any_true(op == r.PERSPECTIVE):
        values = select_tuple(op == r.PERSPECTIVE, make_perspective_matrix(option, sampled), values)
    return values


@triton.jit
def multiply_affine(m: tl.tuple, n: tl.tuple) -> tl.tuple:
    """Multiplies two affine transforms, each given as its first two rows."""
    first = m[0] * n[0] + m[1] * n[3], m[0] * n[1] + m[1] * n[4], m[0] * n[2] + m[1] * n[5] + m[2]
    second = m[3] * n[0] + m[4] * n[3], m[3] * n[1] + m[4] * n[4], m[3] * n[2] + m[4] * n[5] + m[5]
    return first + second


@triton.jit
def transform_bounds(m: tl.tuple, size: tl.tuple) -> tl.tuple:
    extent_x, extent_y = m[0] * size[1] + m[1] * size[0], m[3] * size[1] + m[4] * size[0]
    top, bottom = m[5] + tl.minimum(extent_y, 0.0), m[5] + tl.maximum(extent_y, 0.0)
    left, right = m[2] + tl.minimum(extent_x, 0.0), m[2] + tl.maximum(extent_x, 0.0)
    return tl.floor(top + 0.5), tl.floor(left + 0.5), tl.floor(bottom + 0.5), tl.floor(right + 0.5)


@triton.jit
def compute_shrink_factor(x: tl.tensor, y: tl.tensor, n: tl.tuple) -> tl.tensor:
    squared = (x * x * n[0] * n[0] + y * y * n[4] * n[4]) / tl.maximum(x * x + y * y, 1e-30)
    return tl.sqrt(tl.maximum(squared / 2, 1.0))


@triton.jit
def store_tuple(target: tl.tensor, values: tl.tuple, is_valid: tl.tensor) -> None:
    for index in tl.static_range(len(values)):
        tl.store(target + index, values[index].to(tl.float32), is_valid)


@triton.jit
def write_instructions(
    instructions: tl.tensor,
    pass_params: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    sample_slots: tl.tensor,
    slot_count: tl.tensor,
    key: tl.tensor,
    sample: tl.tensor,
    is_valid: tl.tensor,
) -> None:
    zero = tl.zeros(sample.shape, tl.float64)
    index, next_active_slot = 0, tl.zeros(sample.shape, tl.int32)
    while index < slot_count:
        first_slot = index
        first_option = table + tl.load(sample_slots + index * r.SLOT_SIZE) * r.OPTION_SIZE
        size = tl.load(first_option + r.HEIGHT), tl.load(first_option + r.WIDTH)
        matrix = zero + 1, zero, zero, zero, zero + 1, zero
        warp_matrix = matrix
        window = transform_bounds(matrix, size)
        shrink = (zero + 1, zero + 1)
        out = size
        filter_type = tl.zeros_like(next_active_slot)
        warp_filter = tl.zeros_like(next_active_slot)
        end = slot_count
        while index < end:
            slot = slots + index * r.SLOT_SIZE
            placement = generate_philox(key, tl.load(slot + r.PLACEMENT_OFFSET), sample)
            choice = generate_philox(key, tl.load(slot + r.CHOICE_OFFSET), sample)[3]
            row = tl.load(sample_slots + index * r.SLOT_SIZE) + to_bounded_int(
                choice, tl.load(slot + r.OPTION_COUNT)
            )
            option = table + row * r.OPTION_SIZE
            is_skipped = (index >= next_active_slot) & ~sample_bernoulli(
                placement[2], tl.load(option + r.PROBABILITY)
            )
            next_active_slot = tl.where(
                is_skipped,
                index + 1 + tl.load(option + r.SKIP_COUNT).to(tl.int32),
                next_active_slot,
            )
            op = tl.where(
                index >= next_active_slot, tl.load(option + r.OP).to(tl.int32), r.IDENTITY
            )
            out = tl.load(option + r.OUT_HEIGHT), tl.load(option + r.OUT_WIDTH)
            instruction = instructions + index * r.INSTRUCTION_SIZE
            for field in tl.static_range(r.CONFIG_SIZE):
                tl.store(instruction + field, tl.load(option + field).to(tl.float32), is_valid)
            if is_any_true(op != r.IDENTITY):
                n = sample_values(
                    option, op, placement, key, tl.load(slot + r.VALUES_OFFSET), sample
                )
                store_tuple(instruction + r.CONFIG_SIZE, n, is_valid)
                step_filter = tl.load(option + r.FILTER).to(tl.int32)
                source_bounds = transform_bounds(n, out)
                is_folded = (
                    (op >= r.AXIS_ALIGNED) & (op <= r.RESIZED_CROP) & (warp_filter == r.NO_FILTER)
                )
                is_folded &= (source_bounds[0] >= 0) & (source_bounds[1] >= 0)
                is_folded &= (source_bounds[2] <= size[0]) & (source_bounds[3] <= size[1])
                matrix = select_tuple(is_folded, multiply_affine(matrix, n), matrix)
                size = select_tuple(is_folded, out, size)
                has_no_filter = is_folded & (filter_type == r.NO_FILTER)
                window = select_tuple(has_no_filter, transform_bounds(matrix, size), window)
                filter_type = tl.where(has_no_filter, step_filter, filter_type)
                op = tl.where(is_folded, r.IDENTITY, op)
                is_warp = (op >= r.AXIS_ALIGNED) & (op <= r.ELASTIC)
                required_filter = tl.where(
                    step_filter == r.TENT, r.LINEAR, tl.maximum(step_filter, r.NEAREST)
                )
                warp_filter = tl.where(
                    is_warp, tl.maximum(warp_filter, required_filter), warp_filter
                )
                shrunk = (
                    compute_shrink_factor(warp_matrix[0], warp_matrix[1], n),
                    compute_shrink_factor(warp_matrix[3], warp_matrix[4], n),
                )
                shrink = select_tuple(is_warp & (step_filter == r.TENT), shrunk, shrink)
                warp_matrix = select_tuple(is_warp, multiply_affine(warp_matrix, n), warp_matrix)
            tl.store(instruction + r.OP, op.to(tl.float32), is_valid)
            index += 1
            if tl.load(slot + r.SLOT_SIZE + r.STARTS_PASS, index < slot_count, 0) != 0:
                end = index
        rows = tl.maximum(tl.floor(size[0] / shrink[1] + 0.5), 1.0)
        columns = tl.maximum(tl.floor(size[1] / shrink[0] + 0.5), 1.0)
        stretch = size[1] / columns, zero, zero, zero, size[0] / rows, zero
        filter_type = tl.where((rows < size[0]) | (columns < size[1]), r.TENT, filter_type)
        resampling = rows, columns, filter_type, warp_filter, rows / size[0], columns / size[1]
        slot_range = zero + first_slot, zero + index
        store_tuple(
            pass_params,
            multiply_affine(matrix, stretch) + window + resampling + out + slot_range,
            is_valid,
        )
        pass_params += r.PASS_PARAMS_SIZE


_UNSPECIALIZED = """sample_count slot_count pass_count slot_rows statistics_size elastic_slot
    field_rows field_pitch hole_count"""


@triton.jit(do_not_specialize=["key", "offset", *_UNSPECIALIZED.split()])
def transform_params_kernel(
    instructions: tl.tensor,
    passes: tl.tensor,
    fields: tl.tensor,
    statistics: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    key: tl.tensor,
    offset: tl.int64,
    sample_count: tl.tensor,
    slot_count: tl.tensor,
    pass_count: tl.tensor,
    slot_rows: tl.tensor,
    statistics_size: tl.int64,
    elastic_slot: tl.tensor,
    field_rows: tl.tensor,
    field_pitch: tl.tensor,
    batch: tl.tuple,
    hole_count: tl.tensor,
    extents: tl.tuple,
    mixing: tl.tuple,
    erasing: tl.tuple,
    sides: tl.tuple,
    offsets: tl.tuple,
    PER_SAMPLE: tl.constexpr,
) -> None:
    program, sampler_programs = tl.program_id(0).to(tl.int64), tl.cdiv(sample_count, _LANES)
    if program < sampler_programs:
        lane = program * _LANES + tl.arange(0, _LANES)
        sample = tl.minimum(lane, sample_count - 1)
        write_instructions(
            instructions + sample * slot_count * r.INSTRUCTION_SIZE,
            passes + sample * pass_count * r.PASS_PARAMS_SIZE,
            table,
            slots,
            slots + sample % slot_rows * slot_count * r.SLOT_SIZE,
            slot_count,
            key,
            sample,
            lane < sample_count,
        )
        if batch is not None:
            perm, lam, weights, mix_boxes, holes = batch
            # fmt: off
            sample_batch_kernel(
                perm, lam, weights, mix_boxes, holes, None, sample_count, hole_count, key, None,
                0.0, None, False, extents, mixing, erasing, sides, None, offsets, PER_SAMPLE, True,
                _LANES,
            )
            # fmt: on
        start = program * 1024
        while start < statistics_size:
            offsets_to_zero = start + tl.arange(0, 1024)
            tl.store(statistics + offsets_to_zero, 0, offsets_to_zero < statistics_size)
            start += sampler_programs * 1024
    else:
        tiles_per_row = tl.cdiv(field_pitch, TILE)
        tiles = tiles_per_row * tl.cdiv(field_rows, TILE)
        plane = (program - sampler_programs) // tiles
        tile = ((program - sampler_programs) % tiles).to(tl.int32)
        row = tl.load(slots + (plane // 2 % slot_rows * slot_count + elastic_slot) * r.SLOT_SIZE)
        out, option = fields + plane * field_rows * field_pitch, table + row * r.OPTION_SIZE
        top, left = tile // tiles_per_row * TILE, tile % tiles_per_row * TILE
        write_field_tile(out, field_pitch, option, key, offset, plane, top, left)


def sample_pipeline_params(
    instructions: Tensor,
    passes: Tensor,
    fields: Tensor,
    statistics: Tensor,
    options: Tensor,
    slots: Tensor,
    key: Key,
    elastic_slot: int,
    offset: int,
    perm: Tensor,
    lam: Tensor,
    weights: Tensor,
    mix_boxes: Tensor,
    holes: Tensor,
    moves: Tensor,
    extents: Sequence[int],
    mixing: Sequence[float],
    per_sample: bool,
    erasing: Sequence[float],
    sides: Sequence[int],
    offsets: Sequence[int],
) -> None:
    sample_count, _, rows, pitch = fields.shape
    tiles = 2 * sample_count * ceil_div(rows, TILE.value) * ceil_div(pitch, TILE.value)
    if sample_count:
        launch_kernel(
            transform_params_kernel,
            (ceil_div(sample_count, _LANES.value) + tiles,),
            *(instructions, passes, fields, statistics, options, slots, key, offset, sample_count),
            *(instructions.shape[1], passes.shape[1], len(slots), statistics.numel()),
            *(elastic_slot, rows, pitch),
            (perm, lam, weights, mix_boxes, holes) if perm.numel() else None,
            *(holes.shape[1], tuple(extents), encode_floats(mixing), encode_floats(erasing)),
            *(tuple(sides) or None, tuple(offsets), per_sample),
            num_warps=8,  # with 4 warps, the elastic field's tile spills registers
        )
