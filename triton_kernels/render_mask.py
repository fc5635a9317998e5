"""Renders segmentation masks. A program maps its pixels back through every pass, for the sample
and, inside CutMix's box, for its partner. It then copies the labels of each channel."""

import triton
import triton.language as tl
from torch import Tensor

from . import records as r
from .augment import is_in_any_box
from .launching import launch_kernel
from .render import BLOCK_PIXELS
from .tiles import ceil_div
from .transform_params import is_any_true
from .warp import apply_inverse_warps, apply_matrix_row, get_frame, to_nearest_index


@triton.jit
def find_source_pixels(
    row: tl.tensor,
    column: tl.tensor,
    instructions: tl.tensor,
    passes: tl.tensor,
    pass_count: tl.tensor,
    field: tl.tuple,
) -> tl.tuple:
    """Returns each pixel's row and column in the input mask, and whether it is not filled."""
    x, y, is_covered = column + 0.5, row + 0.5, row >= 0
    while pass_count > 0:
        pass_count -= 1
        pass_params, zero = passes + pass_count * r.PASS_PARAMS_SIZE, pass_count * 0
        x, y, coverage, _, _, _ = apply_inverse_warps(
            x, y, instructions, pass_params, field, zero > 0, (zero, zero, zero)
        )
        x = to_nearest_index(x, 0.0, tl.load(pass_params + r.RESAMPLED_WIDTH)) + 0.5
        y = to_nearest_index(y, 0.0, tl.load(pass_params + r.RESAMPLED_HEIGHT)) + 0.5
        x, y = apply_matrix_row(pass_params, x, y), apply_matrix_row(pass_params + 3, x, y)
        x = to_nearest_index(x, tl.load(pass_params + r.LEFT), tl.load(pass_params + r.RIGHT)) + 0.5
        y = to_nearest_index(y, tl.load(pass_params + r.TOP), tl.load(pass_params + r.BOTTOM)) + 0.5
        is_covered &= coverage > 0
    return y.to(tl.int64), x.to(tl.int64), is_covered


_UNSPECIALIZED = """channels height width sample_stride channel_stride row_stride column_stride
    slot_count pass_count field_rows field_pitch box_count hole_count fill"""


@triton.jit(do_not_specialize=_UNSPECIALIZED.split())
def render_mask_kernel(
    out: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    mask: tl.tensor,
    layout_table: tl.tensor,
    sample_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    instructions: tl.tensor,
    slot_count: tl.tensor,
    passes: tl.tensor,
    pass_count: tl.tensor,
    fields: tl.tensor,
    field_rows: tl.tensor,
    field_pitch: tl.tensor,
    perm: tl.tensor,
    mix_boxes: tl.tensor,
    box_count: tl.tensor,
    holes: tl.tensor,
    hole_count: tl.tensor,
    fill: tl.int64,
) -> None:
    tiles = tl.cdiv(height * width, BLOCK_PIXELS)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    pixel = tl.program_id(0) % tiles * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    row, column, use_partner = pixel // width, pixel % width, 0
    is_pasted = is_in_any_box(mix_boxes + sample * 4, box_count, row, column)
    while use_partner <= box_count:
        is_active = (pixel < height * width) & (is_pasted == (use_partner == 1))
        if is_any_true(is_active):
            source_sample = tl.where(use_partner == 1, tl.load(perm + sample), sample)
            field = fields + 2 * source_sample * field_rows * field_pitch, field_rows, field_pitch
            sample_instructions = instructions + source_sample * slot_count * r.INSTRUCTION_SIZE
            y, x, is_covered = find_source_pixels(
                row,
                column,
                sample_instructions,
                passes + source_sample * pass_count * r.PASS_PARAMS_SIZE,
                pass_count,
                field,
            )
            is_covered &= is_active & ~is_in_any_box(
                holes + source_sample * hole_count * 4, hole_count, row, column
            )
            strides = sample_stride, sample_stride, channel_stride, row_stride, column_stride
            source, channel = get_frame(mask, layout_table, strides, source_sample, 0), 0
            while channel < channels:
                address = source[0] + channel * source[1] + y * source[2] + x * source[3]
                labels = tl.where(is_covered, tl.load(address, is_covered).to(tl.int64), fill)
                target = out + (sample * channels + channel) * height * width + pixel
                tl.store(target, labels.to(out.dtype.element_ty), is_active)
                channel += 1
        use_partner += 1


def render_mask(
    out: Tensor,
    mask: Tensor,
    layout_table: Tensor | None,
    instructions: Tensor,
    passes: Tensor,
    fields: Tensor,
    perm: Tensor,
    mix_boxes: Tensor,
    holes: Tensor,
    fill: int,
    element_bytes: int,
) -> None:
    sample_count, channels, height, width = out.shape
    if out.numel():
        launch_kernel(
            render_mask_kernel,
            (sample_count * ceil_div(height * width, BLOCK_PIXELS.value),),
            *(
                out,
                channels,
                height,
                width,
                mask,
                layout_table,
                mask.stride(0),
                *mask.stride()[-3:],
            ),
            *(
                instructions,
                instructions.shape[1],
                passes,
                passes.shape[1],
                fields,
                *fields.shape[2:],
            ),
            *(perm, mix_boxes, mix_boxes.shape[1], holes, holes.shape[1], fill),
        )
