"""The field indices and enum values of the records in regkernels/reference/transform_params.py."""

import triton.language as tl

from regkernels.reference import render, transform_params
from regkernels.reference.transform_params import Border, Filter, Op


def _make_constants(*values: float) -> list[tl.constexpr]:
    return [tl.constexpr(int(value) if isinstance(value, int) else value) for value in values]


CONFIG_SIZE, OPTION_SIZE, INSTRUCTION_SIZE, PASS_PARAMS_SIZE, SLOT_SIZE = _make_constants(
    transform_params.CONFIG_SIZE,
    transform_params.OPTION_SIZE,
    transform_params.INSTRUCTION_SIZE,
    transform_params.PASS_PARAMS_SIZE,
    len(transform_params.Slot._fields),
)
FILL_COUNT, VALUE_COUNT, VALUE_GROUPS, CROP_ATTEMPTS, SIDE_BITS, TIE_BREAK = _make_constants(
    *(transform_params.FILL_COUNT, transform_params.VALUE_COUNT, transform_params.VALUE_GROUPS),
    *(transform_params.CROP_ATTEMPTS, transform_params.SIDE_BITS, render.TIE_BREAK),
)
BLUR_SIGMAS, SEED_BITS, NOISE_PLANES = _make_constants(
    transform_params.BLUR_SIGMAS, transform_params.SEED_BITS, transform_params.NOISE_PLANES
)
STATISTICS_SIZE = tl.constexpr(3 * 256)  # per frame and pass

# OpConfig, which starts both Option and Instruction.
OP, HEIGHT, WIDTH, FILTER, BORDER, FILL = _make_constants(*range(6))
# The remaining fields of Option.
PROBABILITY, SKIP_COUNT, OUT_HEIGHT, OUT_WIDTH, LOW = _make_constants(
    *range(transform_params.CONFIG_SIZE, transform_params.CONFIG_SIZE + 5)
)
HIGH = tl.constexpr(LOW.value + transform_params.VALUE_COUNT)
# Slot.
FIRST_OPTION, OPTION_COUNT, STARTS_PASS, PLACEMENT_OFFSET, CHOICE_OFFSET, VALUES_OFFSET = (
    _make_constants(*range(6))
)
# PassParams, after its matrix.
TOP, LEFT, BOTTOM, RIGHT, RESAMPLED_HEIGHT, RESAMPLED_WIDTH, PASS_FILTER = _make_constants(
    *range(6, 13)
)
WARP_FILTER, SCALE_Y, SCALE_X, PASS_HEIGHT, PASS_WIDTH, FIRST_SLOT, END_SLOT = _make_constants(
    *range(13, 20)
)

IDENTITY, AXIS_ALIGNED, RESIZED_CROP, AFFINE, PERSPECTIVE, ELASTIC = _make_constants(*list(Op)[:6])
BRIGHTNESS, SATURATION, HUE, POSTERIZE, SOLARIZE = _make_constants(*list(Op)[6:11])
CONTRAST, AUTOCONTRAST, EQUALIZE, SHARPNESS, GRAYSCALE = _make_constants(*list(Op)[11:16])
SOLARIZE_ADD, PERMUTE_CHANNELS, BLUR, NOISE = _make_constants(*list(Op)[16:20])
SAVE_IMAGE, END_CHAIN, BLEND_CHAINS = _make_constants(*list(Op)[20:])
NO_FILTER, NEAREST, LINEAR, TENT, CUBIC = _make_constants(*Filter)
BORDER_FILL, EDGE, REFLECT, SYMMETRIC = _make_constants(*Border)
