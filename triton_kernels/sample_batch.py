"""Samples all parameters of a batch augmentation in one launch, with one thread per sample.

regkernels/reference/sample_batch.py is the specification. The `*_config` tuples contain float64 bit
patterns.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key, Rate

from .boxes import is_skipped, sample_cutout_box
from .launching import launch_kernel, mark_unspecialized
from .mixup import (
    SAMPLES_PER_PROGRAM,
    get_fixed_mixing_args,
    get_sort_key_or_rank,
    load_fixed_lam,
    sample_symmetric_beta,
)
from .stream import generate_philox, get_keep_threshold, to_bounded_int, to_unit_interval
from .tiles import ceil_div, decode_float, encode_floats


@triton.jit
def sample_bernoulli(word: tl.tensor, prob: tl.tensor) -> tl.tensor:
    """Returns True with probability `prob`, given a random uint32 `word`."""
    success_threshold, can_fail = get_keep_threshold(prob)
    return (word < success_threshold) | ~can_fail


@triton.jit
def get_side_fraction(fraction: tl.tensor, NDIM: tl.constexpr) -> tl.tensor:
    """Returns the side of a cube in NDIM dimensions whose volume is `fraction`."""
    if NDIM == 2:
        fraction = tl.sqrt(fraction)
    elif NDIM == 3:
        fraction = tl.exp(tl.log(tl.maximum(fraction, 1e-30)) / 3)
    return fraction


@triton.jit
def store_mixing_params(
    outputs: tl.tuple,
    fixed_lam: tl.tensor,
    key: tl.tensor,
    offsets: tl.tuple,
    sample: tl.tensor,
    valid: tl.tensor,
    extents: tl.tuple,
    mixing_config: tl.tuple,
    PER_SAMPLE: tl.constexpr,
) -> None:
    lam_ptr, weights_ptr, boxes_ptr = outputs
    mixup_alpha, cutmix_alpha, mix_prob, cutmix_prob = mixing_config
    mixup_offset, cutmix_offset = offsets[0], offsets[1]
    stream_index = sample * (1 if PER_SAMPLE else 0)
    choice_words = generate_philox(key, cutmix_offset, 2 * stream_index + 1)
    center_words = generate_philox(key, cutmix_offset, 2 * stream_index)
    is_mixed = sample_bernoulli(choice_words[0], decode_float(mix_prob))
    is_cutmix = sample_bernoulli(choice_words[1], decode_float(cutmix_prob))
    if fixed_lam is None:
        alpha = tl.where(is_cutmix, decode_float(cutmix_alpha), decode_float(mixup_alpha))
        lam = sample_symmetric_beta(generate_philox(key, mixup_offset, stream_index), alpha)
    else:
        lam = fixed_lam
    side_fraction = get_side_fraction(1 - lam.to(tl.float64), len(extents))
    box_fraction = tl.full(sample.shape, 1, tl.float64)
    box_ptr = boxes_ptr + sample * (2 * len(extents))
    for dim in tl.static_range(len(extents)):
        half_size = tl.where(
            is_mixed & is_cutmix, (side_fraction * extents[dim]).to(tl.int64) // 2, 0
        )
        center = tl.where(is_mixed & is_cutmix, to_bounded_int(center_words[dim], extents[dim]), 0)
        begin, end = tl.maximum(center - half_size, 0), tl.minimum(center + half_size, extents[dim])
        tl.store(box_ptr + dim, begin, valid)
        tl.store(box_ptr + len(extents) + dim, end, valid)
        box_fraction *= (end - begin).to(tl.float64) / tl.maximum(extents[dim], 1)
    weight = tl.where(is_mixed & ~is_cutmix, lam, 1.0)
    tl.store(weights_ptr + sample, weight, valid)
    tl.store(
        lam_ptr + sample, tl.where(is_cutmix, (1 - box_fraction).to(tl.float32), weight), valid
    )


@triton.jit
def store_cutout_boxes(
    boxes_ptr: tl.tensor,
    hole_count: tl.tensor,
    key: tl.tensor,
    offset: tl.tensor,
    sample: tl.tensor,
    valid: tl.tensor,
    extents: tl.tuple,
    hole_size: tl.tuple,
    prob: tl.tensor,
) -> None:
    skipped, hole = is_skipped(generate_philox(key, offset, sample * hole_count), prob), 0
    while hole < hole_count:
        box = sample_cutout_box(
            generate_philox(key, offset, sample * hole_count + hole), extents, hole_size
        )
        box_ptr = boxes_ptr + (sample * hole_count + hole) * len(box)
        for index in tl.static_range(len(box)):
            tl.store(box_ptr + index, tl.where(skipped, 0, box[index]), valid)
        hole += 1


@triton.jit
def get_erase_size(
    side_fraction: tl.tensor, sqrt_ratio: tl.tensor, extents: tl.tuple, DIM: tl.constexpr
) -> tl.tensor:
    """Returns the box's size along DIM plus 0.5, so that truncation rounds it to nearest."""
    if len(extents) == 1 or len(extents) - DIM == 3:
        length = side_fraction * extents[DIM]
    else:
        area = (tl.zeros((), tl.float64) + extents[len(extents) - 2]) * extents[len(extents) - 1]
        length = side_fraction * tl.sqrt(area)
        length = length * sqrt_ratio if len(extents) - DIM == 2 else length / sqrt_ratio
    return length + 0.5


@triton.jit
def store_erase_box(
    boxes_ptr: tl.tensor,
    key: tl.tensor,
    offset: tl.tensor,
    sample: tl.tensor,
    valid: tl.tensor,
    extents: tl.tuple,
    erasing_config: tl.tuple,
) -> None:
    prob_bits, min_area_bits, max_area_bits, min_log_ratio_bits, max_log_ratio_bits = erasing_config
    min_area, min_log_ratio = decode_float(min_area_bits), decode_float(min_log_ratio_bits)
    chosen_side_fraction = tl.zeros(sample.shape, tl.float64)
    chosen_sqrt_ratio, found = chosen_side_fraction + 1, sample < 0
    attempt = 0
    while attempt < 10:
        words = generate_philox(key, offset, sample * 8 + 1 + attempt // 2)
        area_uniform = to_unit_interval(tl.where(attempt % 2 == 0, words[0], words[2]))
        ratio_uniform = to_unit_interval(tl.where(attempt % 2 == 0, words[1], words[3]))
        side_fraction = get_side_fraction(
            min_area + (decode_float(max_area_bits) - min_area) * area_uniform, len(extents)
        )
        sqrt_ratio = tl.exp(
            (min_log_ratio + (decode_float(max_log_ratio_bits) - min_log_ratio) * ratio_uniform) / 2
        )
        fits = ~found
        for dim in tl.static_range(len(extents)):
            fits &= get_erase_size(side_fraction, sqrt_ratio, extents, dim) < tl.maximum(
                extents[dim], 2
            )
        chosen_side_fraction = tl.where(found, chosen_side_fraction, side_fraction)
        chosen_sqrt_ratio = tl.where(found, chosen_sqrt_ratio, sqrt_ratio)
        found |= fits
        attempt += 1
    if len(extents) > 1:
        height, width = extents[len(extents) - 2], extents[len(extents) - 1]
        area = (tl.zeros((), tl.float64) + height) * width
        square_side = tl.maximum(chosen_side_fraction * tl.sqrt(area), 1e-30)
        clamped_sqrt_ratio = tl.maximum(chosen_sqrt_ratio, square_side / tl.maximum(width, 1))
        clamped_sqrt_ratio = tl.minimum(clamped_sqrt_ratio, tl.maximum(height, 1) / square_side)
        chosen_sqrt_ratio = tl.where(found, chosen_sqrt_ratio, clamped_sqrt_ratio)
    position_words = generate_philox(key, offset, sample * 8)
    applied = sample_bernoulli(position_words[3], decode_float(prob_bits))
    box_ptr = boxes_ptr + sample * (2 * len(extents))
    for dim in tl.static_range(len(extents)):
        size = get_erase_size(chosen_side_fraction, chosen_sqrt_ratio, extents, dim)
        length = tl.minimum(size.to(tl.int64), extents[dim])
        begin = to_bounded_int(position_words[dim], extents[dim] - length + 1)
        tl.store(box_ptr + dim, tl.where(applied, begin, 0), valid)
        tl.store(box_ptr + len(extents) + dim, tl.where(applied, begin + length, 0), valid)


@triton.jit
def store_spatial_params(
    params_ptr: tl.tensor, words: tl.tuple, valid: tl.tensor, spatial_config: tl.tuple
) -> None:
    padding_bits, flip_prob, can_rotate = spatial_config
    padding = decode_float(padding_bits).to(tl.int64)
    tl.store(params_ptr, to_bounded_int(words[0], 2 * padding + 1) - padding, valid)
    tl.store(params_ptr + 1, to_bounded_int(words[1], 2 * padding + 1) - padding, valid)
    tl.store(
        params_ptr + 2, sample_bernoulli(words[2], decode_float(flip_prob)).to(tl.int64), valid
    )
    tl.store(
        params_ptr + 3, (words[3] >> 30).to(tl.int64) * decode_float(can_rotate).to(tl.int64), valid
    )


@triton.jit(do_not_specialize=["batch_size", "key", "fixed_lam"], debug=True)
def sample_batch_kernel(
    perm_ptr: tl.tensor,
    lam_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    mix_boxes_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    spatial_params_ptr: tl.tensor,
    batch_size: tl.tensor,
    hole_count: tl.tensor,
    key: tl.tensor,
    fixed_perm: tl.tuple,
    fixed_lam: tl.float64,
    fixed_lam_tensor: tl.tuple,
    HAS_LAM: tl.constexpr,
    extents: tl.tuple,
    mixing_config: tl.tuple,
    erasing_config: tl.tuple,
    hole_size: tl.tuple,
    spatial_config: tl.tuple,
    offsets: tl.tuple,
    PER_SAMPLE: tl.constexpr,
    COMPUTE_RANKS: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64) * BLOCK_SAMPLES + tl.arange(0, BLOCK_SAMPLES)
    valid = sample < batch_size
    if mixing_config is None:
        tl.store(perm_ptr + sample, sample, valid)
        tl.store(lam_ptr + sample, 1.0, valid)
    else:
        tl.store(
            perm_ptr + sample,
            get_sort_key_or_rank(fixed_perm, key, offsets[0], sample, batch_size, COMPUTE_RANKS),
            valid,
        )
        store_mixing_params(
            (lam_ptr, weights_ptr, mix_boxes_ptr),
            load_fixed_lam(fixed_lam, fixed_lam_tensor, sample, valid) if HAS_LAM else None, key,
            offsets, sample, valid, extents, mixing_config, PER_SAMPLE,
        )  # fmt: skip
    if hole_size is not None:
        prob = decode_float(erasing_config[0])
        store_cutout_boxes(
            boxes_ptr, hole_count, key, offsets[2], sample, valid, extents, hole_size, prob
        )
    elif erasing_config is not None:
        store_erase_box(boxes_ptr, key, offsets[3], sample, valid, extents, erasing_config)
    if spatial_config is not None:
        store_spatial_params(
            spatial_params_ptr + 4 * sample,
            generate_philox(key, offsets[4], sample),
            valid,
            spatial_config,
        )


@triton.jit(do_not_specialize=["batch_size", "key", "offset"])
def sample_erasing_kernel(
    boxes_ptr: tl.tensor,
    batch_size: tl.int64,
    key: tl.tensor,
    offset: tl.int64,
    extents: tl.tuple,
    erasing_config: tl.tuple,
    BLOCK_SAMPLES: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64) * BLOCK_SAMPLES + tl.arange(0, BLOCK_SAMPLES)
    store_erase_box(boxes_ptr, key, offset, sample, sample < batch_size, extents, erasing_config)


def sample_erase_regions(
    boxes: Tensor, key: Key, extents: Sequence[int], erasing_config: Sequence[float], offset: int
) -> None:
    if batch_size := len(boxes):
        config = mark_unspecialized(tuple(extents)), encode_floats(erasing_config)
        args = boxes, batch_size, key, offset, *config, SAMPLES_PER_PROGRAM
        launch_kernel(sample_erasing_kernel, (ceil_div(batch_size, SAMPLES_PER_PROGRAM),), *args)


def sample_batch(
    perm: Tensor,
    lam: Tensor,
    weights: Tensor,
    mix_boxes: Tensor,
    holes: Tensor,
    spatial_params: Tensor,
    key: Key,
    fixed_perm: Tensor | None,
    fixed_lam: Rate | None,
    extents: Sequence[int],
    mixing_config: Sequence[float],
    per_sample: bool,
    erasing_config: Sequence[float],
    hole_size: Sequence[int],
    spatial_config: Sequence[float],
    compute_ranks: bool,
    offsets: Sequence[int],
) -> None:
    if batch_size := perm.numel():
        launch_kernel(
            sample_batch_kernel,
            (ceil_div(batch_size, SAMPLES_PER_PROGRAM),),
            perm, lam, weights, mix_boxes, holes, spatial_params, batch_size, holes.shape[1],
            key, *get_fixed_mixing_args(fixed_perm, fixed_lam),
            mark_unspecialized(tuple(extents)), encode_floats(mixing_config),
            encode_floats(erasing_config), tuple(hole_size) or None,
            encode_floats(spatial_config), tuple(offsets), per_sample, compute_ranks,
            SAMPLES_PER_PROGRAM,
            num_warps=SAMPLES_PER_PROGRAM // 32, registers=255,
        )  # fmt: skip
