"""Samples all random parameters of a batch in one op, which is one launch on a GPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._dispatch import value_checks
from .._dispatch.operator import Operator
from .._dispatch.value_checks import MixingOverrides
from .._utils.checks import check_fraction, check_interval, check_nonnegative, check_positive
from .._utils.types import Key, Size, Sizes, to_key_tensor
from ..backends import Kernels
from ..reference import stream
from ..reference.mixup import rank_sort_keys
from ..reference.sample_batch import BatchParameters, batch_parameters
from .mixup import can_rank_in_kernel, check_unranked_perm

STREAM_OFFSETS = stream.MIXUP, stream.CUTMIX, stream.CUTOUT, stream.ERASING, stream.SHIFT_AND_FLIP


class MixingConfig(NamedTuple):
    mixup_alpha: float
    cutmix_alpha: float
    prob: float
    cutmix_prob: float  # conditional on the sample being mixed


class ErasingConfig(NamedTuple):
    prob: float
    min_area_fraction: float
    max_area_fraction: float
    min_log_ratio: float
    max_log_ratio: float


class MoveConfig(NamedTuple):
    padding: float
    flip_prob: float
    quarter_turns: float  # 0 or 1


class BatchConfig(NamedTuple):
    """Specifies the parameters to sample. With `sides`, the holes are Cutout's, and only the
    probability of `erasing` is used."""

    mixing: MixingConfig | None = None
    per_sample: bool = False
    holes: int = 0
    erasing: ErasingConfig | None = None
    sides: Sizes = ()
    moving: MoveConfig | None = None


class SampleBatchArgs(NamedTuple):
    key: Key
    sample_count: Size
    extents: Sizes
    config: BatchConfig
    given: MixingOverrides


def allocate_parameters(
    key: Key, sample_count: int, spatial_dims: int, config: BatchConfig
) -> BatchParameters:
    perm = torch.empty(sample_count, dtype=torch.int64, device=key.device)
    return BatchParameters(
        perm=perm,
        lam=perm.new_empty(sample_count, dtype=torch.float32),
        weights=perm.new_empty(sample_count if config.mixing else 0, dtype=torch.float32),
        mix_boxes=perm.new_empty((sample_count, 1 if config.mixing else 0, 2, spatial_dims)),
        holes=perm.new_empty((sample_count, config.holes, 2, spatial_dims)),
        moves=perm.new_empty((sample_count if config.moving else 0, 4)),
    )


class _SampleBatch(Operator[SampleBatchArgs, BatchParameters]):
    name = "sample_batch"

    def allocate(self, args: SampleBatchArgs) -> BatchParameters:
        return allocate_parameters(args.key, args.sample_count, len(args.extents), args.config)

    def launch(self, kernels: Kernels, out: BatchParameters, args: SampleBatchArgs) -> None:
        config = args.config
        sorts_in_kernel = can_rank_in_kernel(kernels, args.sample_count) or not config.mixing
        if not sorts_in_kernel:
            check_unranked_perm(args.given)
        kernels.sample_batch(
            *out,
            args.key,
            args.given.perm,
            args.given.lam,
            args.extents,
            config.mixing or (),
            config.per_sample,
            config.erasing or (),
            config.sides,
            config.moving or (),
            sorts_in_kernel,
            STREAM_OFFSETS,
        )
        if not sorts_in_kernel and args.given.perm is None:
            out.perm.copy_(rank_sort_keys(out.perm))

    def compute_reference(self, args: SampleBatchArgs) -> BatchParameters:
        config, (perm, lam), device = args.config, args.given, args.key.device
        params = batch_parameters(
            to_key_tensor(args.key),
            None
            if lam is None
            else value_checks.check_mixing_weights(lam, args.sample_count, device),
            args.sample_count,
            args.extents,
            config.mixing or (),
            config.per_sample,
            config.holes,
            config.erasing or (),
            config.sides,
            config.moving or (),
        )
        if perm is None:
            return params
        return BatchParameters(
            value_checks.check_permutation(perm, args.sample_count, device), *params[1:]
        )


_NO_OVERRIDES = MixingOverrides()
_sample_batch = _SampleBatch()


def sample_batch_parameters(
    key: Key, shape: Sequence[int], config: BatchConfig, given: MixingOverrides = _NO_OVERRIDES
) -> BatchParameters:
    """Samples the parameters for a batch of `shape` N, C, *spatial."""
    return _sample_batch(SampleBatchArgs(key, shape[0], tuple(shape[2:]), config, given))


def make_mixing_config(
    mixup_alpha: float, cutmix_alpha: float, prob: float, switch_prob: float
) -> MixingConfig | None:
    """An alpha of 0 disables its method. Returns None if both are disabled."""
    mixup = check_nonnegative("mixup_alpha", mixup_alpha)
    cutmix = check_nonnegative("cutmix_alpha", cutmix_alpha)
    prob, switch_prob = check_fraction("prob", prob), check_fraction("switch_prob", switch_prob)
    if mixup == 0 and cutmix == 0:
        return None
    # Under torch.compile(dynamic=True) the alphas are symbolic, and float(SymBool) is unsupported.
    if mixup == 0:
        return MixingConfig(1.0, cutmix, prob, 1.0)
    if cutmix == 0:
        return MixingConfig(mixup, 1.0, prob, 0.0)
    return MixingConfig(mixup, cutmix, prob, switch_prob)


def make_erasing_config(
    prob: float, scale: Sequence[float], ratio: Sequence[float]
) -> ErasingConfig:
    area_fractions = check_interval("scale", scale, check_fraction)
    min_ratio, max_ratio = check_interval("ratio", ratio, check_positive)
    return ErasingConfig(
        check_fraction("prob", prob), *area_fractions, math.log(min_ratio), math.log(max_ratio)
    )
