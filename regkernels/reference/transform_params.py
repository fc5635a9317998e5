"""Samples the transform parameters of an input pipeline, separately for each sample.

A pipeline is a list of slots. Each slot has options, of which a sample selects one. Sampling the
option's value ranges gives an instruction. Slots are grouped into passes over the image. Within a
pass, crops, resizes, flips and quarter turns are folded into one separable resampling, until a step
is not axis-aligned or reads outside its input. That step and the later geometric ones remain
instructions, called warps.

A matrix maps (x, y, 1) in a step's output to its input. Pixel (i, j) has its center at (j + 1/2, i
+ 1/2). The kernels read these records as rows of numbers, in field order.
"""

import enum
import math
from collections.abc import Sequence
from typing import Final, NamedTuple, cast

import torch
from torch import Tensor

from . import stream

FILL_COUNT: Final = 4  # later channels use the last fill value
VALUE_COUNT: Final = 8
VALUE_GROUPS: Final = 8  # stream groups per sample and slot
CROP_ATTEMPTS: Final = 10
SIDE_BITS: Final = 14
NOISE_POSITIONS: Final = 2 << 2 * SIDE_BITS  # stream positions per sample's elastic field
BLUR_SIGMAS: Final = 5  # farther taps, below 4e-6 of the center's weight, are omitted
SEED_BITS: Final = 24  # of each value that forms the key of Op.NOISE; a float32 stores them exactly
NOISE_PLANES: Final = 64  # per frame, each of 2^(2 * SIDE_BITS) stream positions

Floats = tuple[float, ...]
_IDENTITY_MATRIX: Final = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)


class Op(enum.IntEnum):
    """The operation of a slot. Each comment lists the meanings of the option's values."""

    IDENTITY = 0
    AXIS_ALIGNED = 1  # two matrix rows, then the numbers of integer offsets along y and x
    RESIZED_CROP = 2  # area, log(width / height), and the height and width if no attempt fits
    AFFINE = 3  # angle, translation (x, y), scale, shear (x, y), center (x, y)
    PERSPECTIVE = 4  # (x, y) of each output corner, clockwise from the top left
    ELASTIC = 5  # amplitude, sigma and blur radius, each (x, y)
    BRIGHTNESS = 6  # a factor
    SATURATION = 7  # a factor
    HUE = 8  # a shift, as a fraction of the hue circle
    POSTERIZE = 9  # scale and shift from value to bin index, bin width, last bin index
    SOLARIZE = 10  # a threshold
    CONTRAST = 11  # a factor, and 1 if the image has one channel
    AUTOCONTRAST = 12  # the value range at or below which a channel is treated as constant
    EQUALIZE = 13  # as for POSTERIZE
    SHARPNESS = 14  # a factor
    GRAYSCALE = 15
    SOLARIZE_ADD = 16  # a threshold, and the addend of the values below it
    PERMUTE_CHANNELS = 17  # the source of each of three channels
    # Sigma, radius and axis. A blur along x (1) follows one along y (0), and uses that one's sigma.
    BLUR = 18
    # Mean, sigma, three flags (clamp the result, truncate the noise, use the same noise in every
    # channel), and three random values that form the noise's key.
    NOISE = 19
    SAVE_IMAGE = 20
    END_CHAIN = 21  # the image's weight in a blend with the chains' mean; restores the saved image
    BLEND_CHAINS = 22  # the image's weight in a blend with the chains' mean, which is the result


class Filter(enum.IntEnum):
    NONE = 0
    NEAREST = 1
    LINEAR = 2
    TENT = 3  # linear with antialiasing
    CUBIC = 4  # with antialiasing in a resize; a cubic warp must be the only geometry of its pass


class Border(enum.IntEnum):
    FILL = 0
    EDGE = 1
    REFLECT = 2
    SYMMETRIC = 3


class Size(NamedTuple):
    height: int
    width: int


class OpConfig(NamedTuple):
    op: Op = Op.IDENTITY
    size: Size = Size(0, 0)  # of the op's input
    filter: Filter = Filter.NONE
    border: Border = Border.FILL
    fill: Floats = (0.0,) * FILL_COUNT


class Option(NamedTuple):
    config: OpConfig
    probability: float
    skip_count: int  # the number of following slots that are skipped whenever this one is
    output_size: Size
    low: Floats  # value i is uniform between low[i] and high[i]
    high: Floats


class Slot(NamedTuple):
    """Sample n uses group n at the first two offsets, and VALUE_GROUPS groups at the last."""

    first_option: int
    option_count: int
    starts_pass: int
    placement_offset: int  # words 0 and 1 position a crop; word 2 decides whether to skip
    choice_offset: int  # word 3 selects the option
    values_offset: int


class Instruction(NamedTuple):
    config: OpConfig = OpConfig()
    values: Floats = (0.0,) * 9  # a warp's 3x3 matrix, or a color op's values


class Window(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int


class PassParams(NamedTuple):
    """A pass resamples its input with a separable filter, and its warps then read the result."""

    matrix: Floats  # two rows, from the resampled image to the input
    window: Window  # the region of the input that the filter may read
    resampled_size: Size
    filter: Filter
    warp_filter: Filter  # NONE if there are no warps
    scale_y: float  # below 1 if the resampled image is shrunk to antialias a resize after a warp
    scale_x: float
    output_size: Size
    first_slot: int
    end_slot: int


class TransformParams(NamedTuple):
    instructions: Tensor  # float32[N, slots, INSTRUCTION_SIZE]
    passes: Tensor  # float32[N, passes, PASS_PARAMS_SIZE]
    fields: Tensor  # float32[N, 2, H, W], zero-size if unused: elastic displacements (x, y)


BORDER_INDEX: Final = 4  # in a packed OpConfig
CONFIG_SIZE: Final = 5 + FILL_COUNT
OPTION_SIZE: Final = CONFIG_SIZE + 4 + 2 * VALUE_COUNT
INSTRUCTION_SIZE: Final = CONFIG_SIZE + 9
PASS_PARAMS_SIZE: Final = 20


def flatten_record(record: tuple[object, ...]) -> list[float]:
    numbers: list[float] = []
    for field in record:
        numbers += flatten_record(field) if isinstance(field, tuple) else [cast(float, field)]
    return numbers


def _unpack_config(row: Sequence[float]) -> OpConfig:
    op, height, width, filter, border = map(int, row[:5])
    return OpConfig(
        Op(op), Size(height, width), Filter(filter), Border(border), tuple(row[5:CONFIG_SIZE])
    )


def _unpack_option(row: Sequence[float]) -> Option:
    probability, skip_count, height, width, *ranges = row[CONFIG_SIZE:]
    low, high = tuple(ranges[:VALUE_COUNT]), tuple(ranges[VALUE_COUNT:])
    return Option(
        _unpack_config(row), probability, int(skip_count), Size(int(height), int(width)), low, high
    )


def unpack_instruction(row: Sequence[float]) -> Instruction:
    return Instruction(_unpack_config(row), tuple(row[CONFIG_SIZE:]))


def unpack_pass_params(row: Sequence[float]) -> PassParams:
    *window, height, width, filter, warp_filter = map(int, row[6:14])
    *output_size, first_slot, end_slot = map(int, row[16:])
    shapes = tuple(row[:6]), Window(*window), Size(height, width)
    scale_y, scale_x = row[14:16]
    return PassParams(
        *shapes,
        Filter(filter),
        Filter(warp_filter),
        scale_y,
        scale_x,
        Size(*output_size),
        first_slot,
        end_slot,
    )


def get_max_value(dtype: torch.dtype) -> int:
    """Returns the pixel value of white."""
    return 1 if dtype.is_floating_point else torch.iinfo(dtype).max


def is_geometric(op: Op) -> bool:
    return Op.AXIS_ALIGNED <= op <= Op.ELASTIC


class _UniformSampler(NamedTuple):
    """The random words of one sample and slot."""

    placement: list[int]
    choice: list[int]
    values: list[int]

    def sample_uniform(self, index: int, low: float, high: float) -> float:
        return low + (high - low) * (self.values[index] + 0.5) * 2.0**-32

    def sample_offset(self, axis: int, count: float) -> int:
        return self.placement[axis] * int(count) >> 32


def _sample_resized_crop(option: Option, sampler: _UniformSampler) -> Floats:
    """Samples the first of ten boxes that fits, or else uses the option's central fallback box."""
    size, (height, width) = option.config.size, option.low[2:4]
    top, left = (size.height - height) // 2, (size.width - width) // 2
    for attempt in range(CROP_ATTEMPTS):
        area = sampler.sample_uniform(2 * attempt, option.low[0], option.high[0])
        ratio = math.exp(sampler.sample_uniform(2 * attempt + 1, option.low[1], option.high[1]))
        rows, columns = int(math.sqrt(area / ratio) + 0.5), int(math.sqrt(area * ratio) + 0.5)
        if 1 <= rows <= size.height and 1 <= columns <= size.width:
            height, width = rows, columns
            top = sampler.sample_offset(0, size.height - rows + 1)
            left = sampler.sample_offset(1, size.width - width + 1)
            break
    scale_x, scale_y = width / option.output_size.width, height / option.output_size.height
    return scale_x, 0, left, 0, scale_y, top, 0, 0, 1


def _make_affine_matrix(values: Sequence[float]) -> Floats:
    """Returns the inverse of: shear, scale, clockwise rotation, and integer translation."""
    angle, shift_x, shift_y, scale, shear_x, shear_y, center_x, center_y = values
    a, c = (function(angle - shear_y) / math.cos(shear_y) for function in (math.cos, math.sin))
    b, d = a * math.tan(shear_x) + math.sin(angle), math.cos(angle) - c * math.tan(shear_x)
    x, y = center_x + math.floor(shift_x + 0.5), center_y + math.floor(shift_y + 0.5)
    return (
        *(d / scale, b / scale, center_x - (d * x + b * y) / scale),
        *(-c / scale, a / scale, center_y - (a * y - c * x) / scale),
        *(0, 0, 1),
    )


def _make_perspective_matrix(size: Size, corners: Sequence[float]) -> Floats:
    """Returns the adjugate of the homography from the unit square to `corners` (Heckbert 1989),
    scaled to the image size."""
    x0, y0, x1, y1, x2, y2, x3, y3 = map(math.floor, corners)
    sum_x, sum_y = x0 - x1 + x2 - x3, y0 - y1 + y2 - y3
    divisor = (x1 - x2) * (y3 - y2) - (x3 - x2) * (y1 - y2) or 1
    g = (sum_x * (y3 - y2) - (x3 - x2) * sum_y) / divisor
    h = ((x1 - x2) * sum_y - sum_x * (y1 - y2)) / divisor
    a, b, d, e = x1 - x0 + g * x1, x3 - x0 + h * x3, y1 - y0 + g * y1, y3 - y0 + h * y3
    max_x, max_y = size.width - 1, size.height - 1
    return (
        *(max_x * (e - y0 * h), max_x * (x0 * h - b), max_x * (b * y0 - x0 * e)),
        *(max_y * (y0 * g - d), max_y * (a - x0 * g), max_y * (x0 * d - a * y0)),
        *(d * h - e * g, b * g - a * h, a * e - b * d),
    )


def _sample_values(option: Option, sampler: _UniformSampler) -> Floats:
    op = option.config.op
    values = [sampler.sample_uniform(i, option.low[i], option.high[i]) for i in range(VALUE_COUNT)]
    if op == Op.AXIS_ALIGNED:
        a, b, x, c, d, y, rows, columns = values
        left, top = x + sampler.sample_offset(1, columns), y + sampler.sample_offset(0, rows)
        return a, b, left, c, d, top, 0, 0, 1
    if op == Op.RESIZED_CROP:
        return _sample_resized_crop(option, sampler)
    if op == Op.AFFINE:
        return _make_affine_matrix(values)
    if op == Op.PERSPECTIVE:
        return _make_perspective_matrix(option.config.size, values)
    return _IDENTITY_MATRIX if op == Op.ELASTIC else (*values, 0)


def _multiply_matrices(m: Floats, n: Floats) -> Floats:
    return tuple(
        sum(m[3 * i + k] * n[3 * k + j] for k in range(3)) for i in range(3) for j in range(3)
    )


def _transform_bounds(m: Floats, size: Size) -> Window:
    """Returns the image of the rectangle `size` under `m`, which preserves or swaps the axes."""
    left, right = sorted([m[2], m[2] + m[0] * size.width + m[1] * size.height])
    top, bottom = sorted([m[5], m[5] + m[3] * size.width + m[4] * size.height])
    return Window(*(math.floor(edge + 0.5) for edge in (top, left, bottom, right)))


class _PassBuilder:
    """Accumulates the geometry of one pass, which contains at most one resize."""

    def __init__(self, size: Size, first_slot: int) -> None:
        self.size, self.first_slot, self.window = size, first_slot, Window(0, 0, *size)
        self.matrix: Floats = _IDENTITY_MATRIX
        self.warp_matrix: Floats = _IDENTITY_MATRIX  # the linear part of the composed warps
        self.filter = self.warp_filter = Filter.NONE
        self.shrink = [1.0, 1.0]  # along x and y

    def try_fold(self, option: Option, n: Floats) -> bool:
        """Folds the step with matrix `n` into the resampling, or returns False if it is a warp."""
        step_filter = option.config.filter
        if self.warp_filter == Filter.NONE and option.config.op <= Op.RESIZED_CROP:
            top, left, bottom, right = _transform_bounds(n, option.output_size)
            if min(top, left, self.size.height - bottom, self.size.width - right) >= 0:
                self.matrix, self.size = _multiply_matrices(self.matrix, n), option.output_size
                if self.filter == Filter.NONE:
                    self.window = _transform_bounds(self.matrix, self.size)
                    self.filter = step_filter
                return True
        self.warp_filter = max(
            self.warp_filter,
            Filter.LINEAR if step_filter == Filter.TENT else max(step_filter, Filter.NEAREST),
        )
        if step_filter == Filter.TENT:
            for axis, (x, y) in enumerate([self.warp_matrix[0:2], self.warp_matrix[3:5]]):
                step_length = math.hypot(x * n[0], y * n[4]) / (math.hypot(x, y) or 1)
                # The warp's interpolation adds equal blur; the two variances sum to the resize's.
                self.shrink[axis] = max(step_length / math.sqrt(2), 1.0)
        self.warp_matrix = _multiply_matrices(
            self.warp_matrix, (n[0], n[1], 0, n[3], n[4], 0, 0, 0, 1)
        )
        return False

    def build(self, output_size: Size, end_slot: int) -> PassParams:
        (height, width), (shrink_x, shrink_y) = self.size, self.shrink
        resampled_size = Size(
            max(int(height / shrink_y + 0.5), 1), max(int(width / shrink_x + 0.5), 1)
        )
        step_x, step_y = width / resampled_size.width, height / resampled_size.height
        stretch = step_x, 0, 0, 0, step_y, 0, 0, 0, 1
        return PassParams(
            matrix=_multiply_matrices(self.matrix, stretch)[:6],
            window=self.window,
            resampled_size=resampled_size,
            filter=self.filter if resampled_size == self.size else Filter.TENT,
            warp_filter=self.warp_filter,
            scale_y=resampled_size.height / height,
            scale_x=resampled_size.width / width,
            output_size=output_size,
            first_slot=self.first_slot,
            end_slot=end_slot,
        )


def _make_blur_matrix(size: int, sigma: float, radius: int) -> Tensor:
    """Returns the matrix of a 1-D Gaussian blur with reflect padding."""
    offsets, period = torch.arange(-radius, radius + 1, device="cpu"), max(2 * size - 2, 1)
    taps = (-0.5 * (offsets.double() / (sigma or 1)) ** 2).softmax(dim=0)
    folded = (torch.arange(size, device="cpu")[:, None] + offsets) % period
    source_indices = torch.minimum(folded, period - folded)
    return taps.new_zeros(size, size).scatter_add_(1, source_indices, taps.expand(size, -1))


def _sample_elastic_field(key: Tensor, option: Option, offset: int) -> Tensor:
    """Returns blurred uniform noise in (-1, 1). Each row uses 2^SIDE_BITS stream positions."""
    height, width = option.config.size
    *amplitudes, sigma_x, sigma_y, radius_x, radius_y = option.low[:6]
    axes, rows = torch.arange(2, device="cpu"), torch.arange(height, device="cpu")
    rows = (axes[:, None] << SIDE_BITS) + rows
    first_groups = (offset + (rows << SIDE_BITS)) // stream.GROUP_SIZE
    groups = first_groups[..., None] + torch.arange(-(-width // stream.GROUP_SIZE), device="cpu")
    values = stream.expand_words(stream.generate_group_words(key, groups)).flatten(2)[..., :width]
    noise = ((values >> 16).double() - 32767.5) * 2.0**-15
    blur_y = _make_blur_matrix(height, sigma_y, int(radius_y))
    blur_x = _make_blur_matrix(width, sigma_x, int(radius_x))
    return blur_y @ noise @ blur_x.T * noise.new_tensor(amplitudes)[:, None, None]


def _make_samplers(key: Tensor, slot: Slot, sample_count: int) -> list[_UniformSampler]:
    placements, choices = (
        stream.generate_words(key, sample_count, offset).tolist()
        for offset in (slot.placement_offset, slot.choice_offset)
    )
    values = stream.generate_words(key, sample_count * VALUE_GROUPS, slot.values_offset)
    return list(map(_UniformSampler, placements, choices, values.view(sample_count, -1).tolist()))


def sample_params(
    out: TransformParams, options: Tensor, slots: Tensor, key: Tensor, noise_offset: int
) -> None:
    """Writes `out`. `slots` has one row per sample or one for all; only `first_option` varies."""
    key, table, sample_count = key.cpu(), options.tolist(), len(out.passes)
    rows = [[Slot(*slot) for slot in row] for row in slots.tolist()]
    samplers = [_make_samplers(key, slot, sample_count) for slot in rows[0]]
    out.fields.zero_()
    for sample in range(sample_count):
        sample_slots, instructions, passes, next_active_slot = rows[sample % len(rows)], [], [], 0
        for index, slot in enumerate(sample_slots):
            sampler = samplers[index][sample]
            option = _unpack_option(
                table[slot.first_option + (sampler.choice[3] * slot.option_count >> 32)]
            )
            if index == 0 or slot.starts_pass:
                builder = _PassBuilder(option.config.size, index)
            is_skipped = sampler.placement[2] >= int(option.probability * 2.0**32 + 0.5)
            if index >= next_active_slot and is_skipped:
                next_active_slot = index + 1 + option.skip_count
            instruction, op = Instruction(), option.config.op
            if index >= next_active_slot and op != Op.IDENTITY:
                values = _sample_values(option, sampler)
                if not (is_geometric(op) and builder.try_fold(option, values)):
                    instruction = Instruction(option.config, values)
                if op == Op.ELASTIC:
                    height, width = option.config.size
                    offset = noise_offset + sample * NOISE_POSITIONS
                    field = _sample_elastic_field(key, option, offset)
                    out.fields[sample, :, :height, :width] = field
            instructions.append(flatten_record(instruction))
            if index + 1 == len(sample_slots) or sample_slots[index + 1].starts_pass:
                passes.append(flatten_record(builder.build(option.output_size, index + 1)))
        out.instructions[sample] = out.instructions.new_tensor(instructions)
        out.passes[sample] = out.passes.new_tensor(passes)
