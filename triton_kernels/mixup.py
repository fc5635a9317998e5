"""Mixup: one read and one write per element.

Out of place, each program blends a chunk of a sample with the same chunk of its partner, which is
read from L2. In place, the program of the lowest sample index in each cycle of the permutation
processes its chunk for the whole cycle.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from regkernels._utils.types import Key, Rate

from .batch import get_sample_tile, launch_per_sample
from .launching import launch_kernel
from .normals import cos_2pi
from .stream import generate_philox, split_rate, to_float64, to_unit_interval
from .tiles import ceil_div, hint_pack_multiple, load_tile, store_tile, upcast

SAMPLES_PER_PROGRAM = 64
# In place, only one program per cycle has work, so smaller chunks give higher occupancy.
IN_PLACE_PACKS = 128


@triton.jit
def sample_symmetric_beta(words: tl.tuple, alpha: tl.tensor) -> tl.tensor:
    """Samples Beta(alpha, alpha) from the first two Philox words."""
    cosine = cos_2pi(to_unit_interval(words[1]))
    # exp(700) is finite, and large enough for `tail` to round to 0.
    power = tl.exp(tl.minimum(-tl.log(to_unit_interval(words[0])) / alpha, 700.0))
    odds = (power - 1) * cosine * cosine
    tail = 0.5 / ((1 + odds) * (1 + tl.sqrt(odds / (1 + odds))))
    return tl.where(cosine < 0, tail, 1 - tail).to(tl.float32)


@triton.jit
def make_sort_key(words: tl.tuple) -> tl.tensor:
    return ((words[2] >> 1).to(tl.int64) << 32) | words[3].to(tl.int64)


@triton.jit
def get_sort_key(
    fixed_perm: tl.tuple,
    key: tl.tensor,
    offset: tl.tensor,
    sample: tl.tensor,
    batch_size: tl.tensor,
) -> tl.tensor:
    """`fixed_perm` is None or (pointer, stride)."""
    if fixed_perm is None:
        sort_key = make_sort_key(generate_philox(key, offset, sample))
    else:
        sort_key = tl.load(
            fixed_perm[0] + sample.to(tl.int64) * fixed_perm[1], sample < batch_size, 0
        )
    return sort_key


@triton.jit
def get_sort_key_or_rank(
    fixed_perm: tl.tuple,
    key: tl.tensor,
    offset: tl.tensor,
    sample: tl.tensor,
    batch_size: tl.tensor,
    COMPUTE_RANKS: tl.constexpr,
) -> tl.tensor:
    """Uses a fixed permutation as the sort keys: it is valid if each key equals its own rank."""
    sort_key = get_sort_key(fixed_perm, key, offset, sample, batch_size)
    result = sort_key
    if COMPUTE_RANKS:
        result = tl.zeros(sample.shape, tl.int64)
        start = 0
        while start < batch_size:
            other_sample = start + tl.arange(0, 32)[None, :]
            other_key = get_sort_key(fixed_perm, key, offset, other_sample, batch_size)
            precedes = (other_key < sort_key[:, None]) | (
                (other_key == sort_key[:, None]) & (other_sample < sample[:, None])
            )
            result += tl.sum((precedes & (other_sample < batch_size)).to(tl.int32), 1)
            start += 32
        if fixed_perm is not None:
            valid = (result == sort_key) | (sample >= batch_size)
            tl.device_assert(valid, "perm must contain each index of the batch exactly once")
    return result


@triton.jit
def load_fixed_lam(
    fixed_lam: tl.tensor, fixed_lam_tensor: tl.tuple, sample: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """`fixed_lam_tensor` is None or (pointer, stride), and overrides the scalar `fixed_lam`."""
    if fixed_lam_tensor is None:
        lam = tl.zeros(sample.shape, tl.float64) + to_float64(fixed_lam)
    else:
        lam = tl.load(fixed_lam_tensor[0] + sample * fixed_lam_tensor[1], valid, 1.0)
        tl.device_assert((lam >= 0) & (lam <= 1), "lam must be between 0 and 1")
    return lam.to(tl.float32)


@triton.jit(do_not_specialize=["batch_size", "key", "offset", "alpha", "fixed_lam"], debug=True)
def sample_mixup_kernel(
    perm_ptr: tl.tensor,
    lam_ptr: tl.tensor,
    batch_size: tl.tensor,
    key: tl.tensor,
    offset: tl.int64,
    fixed_perm: tl.tuple,
    fixed_lam: tl.float64,
    fixed_lam_tensor: tl.tuple,
    HAS_LAM: tl.constexpr,
    alpha: tl.float64,
    PER_SAMPLE: tl.constexpr,
    COMPUTE_RANKS: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64) * BLOCK_SAMPLES + tl.arange(0, BLOCK_SAMPLES)
    valid = sample < batch_size
    tl.store(
        perm_ptr + sample,
        get_sort_key_or_rank(fixed_perm, key, offset, sample, batch_size, COMPUTE_RANKS),
        valid,
    )
    if HAS_LAM:
        lam = load_fixed_lam(fixed_lam, fixed_lam_tensor, sample, valid)
    else:
        lam = sample_symmetric_beta(
            generate_philox(key, offset, sample * (1 if PER_SAMPLE else 0)), to_float64(alpha)
        )
    tl.store(lam_ptr + sample, lam, valid)


@triton.jit
def load_partner(partners_ptr: tl.tensor, sample: tl.tensor, batch_size: tl.tensor) -> tl.tensor:
    """Keeps the index in bounds even if the sampler's permutation assertion is about to fail."""
    partner = tl.load(partners_ptr + sample)
    return tl.where((partner >= 0) & (partner < batch_size), partner, sample)


@triton.jit
def mix_samples(
    out: tl.tuple,
    x: tl.tuple,
    source: tl.tuple,
    batch_size: tl.tensor,
    sample_numel: tl.tensor,
    partners_ptr: tl.tensor,
    COMBINE: tl.constexpr,
    combine_args: tl.tuple,
    IN_PLACE: tl.constexpr,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """out[n] = COMBINE(x[n], source[partner], (n, partner), (pack_start, lane), combine_args)."""
    sample_numel = hint_pack_multiple(sample_numel, RAGGED)
    sample, pack_start, lane, valid = get_sample_tile(batch_size, sample_numel, BLOCK_PACKS, RAGGED)
    partner = load_partner(partners_ptr, sample, batch_size)
    if IN_PLACE:
        # `remaining` becomes the cycle's length if `sample` is its lowest index, and otherwise 0.
        remaining, cursor = 1, partner
        while (cursor > sample) & (remaining <= batch_size):
            cursor = load_partner(partners_ptr, cursor, batch_size)
            remaining += 1
        remaining = tl.where(cursor == sample, remaining, 0)

        first_values = load_tile(
            x, (sample * sample_numel + pack_start, lane, valid & (remaining > 0))
        )
        values = first_values
        while remaining > 0:
            remaining -= 1
            partner_values = load_tile(
                x, (partner * sample_numel + pack_start, lane, valid & (remaining > 0))
            )
            partner_values = tl.where(remaining > 0, partner_values, first_values)
            mixed = COMBINE(
                values, partner_values, (sample, partner), (pack_start, lane), combine_args
            )
            store_tile(out, (sample * sample_numel + pack_start, lane, valid), mixed)
            values, sample = partner_values, partner
            partner = load_partner(partners_ptr, sample, batch_size)
    else:
        values = load_tile(x, (sample * sample_numel + pack_start, lane, valid))
        partner_values = load_tile(source, (partner * sample_numel + pack_start, lane, valid))
        mixed = COMBINE(values, partner_values, (sample, partner), (pack_start, lane), combine_args)
        store_tile(out, (sample * sample_numel + pack_start, lane, valid), mixed)


@triton.jit
def blend_pair(
    sample_values: tl.tensor,
    partner_values: tl.tensor,
    sample_pair: tl.tuple,
    tile: tl.tuple,
    lam_args: tl.tuple,
) -> tl.tensor:
    """`lam_args` is lam's pointer, and the index into `sample_pair` for the partner's weight."""
    values = upcast(sample_values)
    weight = tl.load(lam_args[0] + sample_pair[0]).to(values.dtype)
    partner_weight = 1 - tl.load(lam_args[0] + sample_pair[lam_args[1]]).to(values.dtype)
    # Terms with weight 0 are omitted, so that an infinity in them does not produce NaN.
    values = tl.where(weight == 0, 0.0, values)
    others = tl.where(partner_weight == 0, 0.0, upcast(partner_values))
    # An explicit FMA makes the in-place and out-of-place variants round identically.
    return tl.fma(values, weight, others * partner_weight)


@triton.jit
def blend_kernel(
    out: tl.tuple,
    x: tl.tuple,
    batch_size: tl.tensor,
    sample_numel: tl.tensor,
    partners_ptr: tl.tensor,
    lam_ptr: tl.tensor,
    TRANSPOSED: tl.constexpr,
    IN_PLACE: tl.constexpr,
    BLOCK_PACKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    mix_samples(
        out, x, x, batch_size, sample_numel, partners_ptr, blend_pair, (lam_ptr, TRANSPOSED),
        IN_PLACE, BLOCK_PACKS, RAGGED,
    )  # fmt: skip


def get_fixed_mixing_args(perm: Tensor | None, lam: Rate | None) -> tuple[object, ...]:
    """Returns a kernel's fixed_perm, fixed_lam, fixed_lam_tensor and HAS_LAM arguments."""

    def attach_stride(tensor: Tensor | None) -> tuple[Tensor, int] | None:
        return None if tensor is None else (tensor, tensor.stride(0) if tensor.dim() else 0)

    scalar_lam, tensor_lam = (0.0, None) if lam is None else split_rate(lam)
    return attach_stride(perm), scalar_lam, attach_stride(tensor_lam), lam is not None


def sample_mixup(
    perm: Tensor,
    lam: Tensor,
    key: Key,
    fixed_perm: Tensor | None,
    fixed_lam: Rate | None,
    alpha: float,
    per_sample: bool,
    compute_ranks: bool,
    offset: int,
) -> None:
    if batch_size := perm.numel():
        launch_kernel(
            sample_mixup_kernel,
            (ceil_div(batch_size, SAMPLES_PER_PROGRAM),),
            perm, lam, batch_size, key, offset, *get_fixed_mixing_args(fixed_perm, fixed_lam),
            alpha, per_sample, compute_ranks, SAMPLES_PER_PROGRAM,
        )  # fmt: skip


def blend(
    out: Tensor, x: Tensor, partner: Tensor, lam: Tensor, transposed: bool, order: Sequence[int]
) -> None:
    if x.numel() > 0:
        args = partner, lam, int(transposed), out is x
        launch_per_sample(
            blend_kernel, out, x, order, *args,
            max_packs=IN_PLACE_PACKS * (out is x), allow_single_warp=True,
        )  # fmt: skip
