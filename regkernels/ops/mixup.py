"""Mixup: one op samples the permutation and the weights, and a second blends the samples."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch import value_checks
from .._dispatch.keys import resolve_key
from .._dispatch.operator import (
    Grads,
    InplaceOperator,
    NeedsInputGrad,
    Operator,
    can_bypass_dispatcher,
)
from .._dispatch.replay import replay_calls
from .._dispatch.value_checks import MixingOverrides
from .._utils import spatial
from .._utils.call_recorder import record_call
from .._utils.checks import IMAGE_DTYPES, check_positive, check_tensor, check_writable
from .._utils.layout import empty_in_order, get_memory_order
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Key, KeyWords, Order, Size, to_key_tensor
from ..backends import Kernels, cpu_kernels, has_cpu_kernels
from ..reference import stream
from ..reference.mixup import invert_permutation, rank_sort_keys

# The GPU kernels rank sort keys by comparing all pairs. Larger batches use torch's sort.
MAX_RANKED_IN_KERNEL = 4096


class Mixed(NamedTuple):
    """A mixed batch. The target of sample i is `lam[i] * y[i] + (1 - lam[i]) * y[perm[i]]`."""

    x: Tensor
    perm: Tensor
    lam: Tensor


class SampleMixupArgs(NamedTuple):
    key: Key
    batch_size: Size
    alpha: float
    per_sample: bool
    overrides: MixingOverrides = MixingOverrides()


class MixupParams(NamedTuple):
    perm: Tensor
    lam: Tensor


def can_rank_in_kernel(kernels: Kernels, batch_size: int) -> bool:
    return batch_size <= MAX_RANKED_IN_KERNEL or has_cpu_kernels(kernels)


def check_unranked_perm(overrides: MixingOverrides) -> None:
    """Validates a user's `perm` when the kernel skips ranking, which would have validated it."""
    if overrides.perm is not None:
        value_checks.check_permutation(overrides.perm, len(overrides.perm), overrides.perm.device)


class _SampleMixup(Operator[SampleMixupArgs, MixupParams]):
    name = "sample_mixup"

    def allocate(self, args: SampleMixupArgs) -> MixupParams:
        perm = torch.empty(args.batch_size, dtype=torch.int64, device=args.key.device)
        return MixupParams(perm, torch.empty_like(perm, dtype=torch.float32))

    def launch(self, kernels: Kernels, out: MixupParams, args: SampleMixupArgs) -> None:
        key, batch_size, alpha, per_sample, overrides = args
        is_ranked = can_rank_in_kernel(kernels, batch_size)
        if not is_ranked:
            check_unranked_perm(overrides)
        kernels.sample_mixup(
            out.perm,
            out.lam,
            key,
            overrides.perm,
            overrides.lam,
            alpha,
            per_sample,
            is_ranked,
            stream.MIXUP,
        )
        if not is_ranked and overrides.perm is None:
            out.perm.copy_(rank_sort_keys(out.perm))

    def compute_reference(self, args: SampleMixupArgs) -> MixupParams:
        key, batch_size, alpha, per_sample, overrides = args
        perm, lam = reference.mixup_parameters(to_key_tensor(key), batch_size, alpha, per_sample)
        if overrides.perm is not None:
            perm = value_checks.check_permutation(overrides.perm, batch_size, key.device)
        if overrides.lam is not None:
            lam = value_checks.check_mixing_weights(overrides.lam, batch_size, key.device)
        return MixupParams(perm, lam)


class BlendParams(NamedTuple):
    perm: Tensor
    lam: Tensor
    order: Order
    transposed: bool = False


class BlendArgs(NamedTuple):
    x: Tensor
    params: BlendParams


class _Blend(InplaceOperator[BlendArgs, BlendParams]):
    name = "blend"
    fuses_on_cpu = False  # the CPU kernel reads each sample once; Inductor's reads it twice

    def allocate(self, args: BlendArgs) -> Tensor:
        return empty_in_order(args.x, args.params.order)

    def launch(self, kernels: Kernels, out: Tensor, args: BlendArgs) -> None:
        x, params = args
        kernels.blend(out, x, params.perm, params.lam, params.transposed, params.order)

    def compute_reference(self, args: BlendArgs) -> Tensor:
        x, params = args
        return reference.blend(x, params.perm, params.lam, params.transposed)

    def compute_fusible(self, args: BlendArgs) -> Tensor | None:
        # The backward of a gather is a zero fill and atomic adds, which move more bytes than the
        # kernel.
        return (
            None
            if args.x.requires_grad and torch.is_grad_enabled()
            else self.compute_reference(args)
        )

    def get_saved_state(self, args: BlendArgs, out: Tensor) -> BlendParams:
        return args.params

    def backward(
        self, saved: BlendParams, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        inverse_params = BlendParams(
            invert_permutation(saved.perm), saved.lam, saved.order, not saved.transposed
        )
        return (self(BlendArgs(grad_output, inverse_params)),)


sample_mixup = _SampleMixup()
blend = _Blend()


def resolve_mixing_key(
    overrides: MixingOverrides, key: Tensor | None, batch_size: int, device: torch.device
) -> Key:
    """Resolves `key`. On the CPU it first validates the values of a user's `perm` and `lam`, so
    that a ValueError leaves the generator's state unchanged."""
    has_tensors = overrides.perm is not None or isinstance(overrides.lam, Tensor)
    if has_tensors and key is None and device.type == "cpu" and can_bypass_dispatcher(overrides):
        validation_args = SampleMixupArgs(KeyWords(0, 0, device), batch_size, 1.0, False, overrides)
        outputs = sample_mixup.allocate(validation_args)
        record_call(functools.partial(sample_mixup.launch, cpu_kernels), outputs, validation_args)
    return resolve_key(key, device)


def check_mixup_params(
    perm: Tensor, lam: float | Tensor, batch_size: int, device: torch.device
) -> MixupParams:
    """Validates `perm` and `lam` and converts them to the kernels' dtypes, in one launch."""
    if perm is None or lam is None:
        raise TypeError("perm and lam must both be given, got None")
    overrides = value_checks.check_mixing_overrides(perm, lam, batch_size, device)
    return sample_mixup(SampleMixupArgs(KeyWords(0, 0, device), batch_size, 1.0, False, overrides))


class _Plan(NamedTuple):
    batch_size: int
    alpha: float
    order: Order


@cache_by_signature
def _make_plan(x: Tensor, alpha: float) -> _Plan:
    if check_tensor("x", x, IMAGE_DTYPES).dim() == 0:
        raise ValueError("x must have a batch dimension, got a scalar")
    spatial.check_is_batch(x)
    if spatial.get_tv_tensor_name(x) == "Mask":
        raise TypeError(
            "x must not be a tv_tensors.Mask: interpolating class indices creates wrong labels. Mix"
            " the images and weight the losses of mask and mask[perm] by lam, or use"
            " cutmix(images, mask=mask)"
        )
    return _Plan(x.shape[0], check_positive("alpha", alpha), get_memory_order(x))


@replay_calls()
def mixup(
    x: Tensor,
    alpha: float = 1.0,
    inplace: bool = False,
    *,
    per_sample: bool = False,
    lam: float | Tensor | None = None,
    perm: Tensor | None = None,
    key: Tensor | None = None,
) -> Mixed:
    """Mixup (Zhang et al. 2018): `lam * x + (1 - lam) * x[perm]`, over the first dimension.

    Unless they are passed, `perm` is a uniform permutation and `lam` is sampled from Beta(alpha,
    alpha), once per batch or `per_sample`. Returns the mixed batch, `perm` (int64[N]) and `lam`
    (float32[N]).

    >>> rk.mixup(torch.tensor([0.0, 8.0]), lam=0.75, perm=torch.tensor([1, 0])).x
    tensor([2., 6.])
    """
    (batch_size, alpha, order), device = _make_plan(x, alpha), x.device
    if inplace:
        check_writable(x)
    if perm is None or lam is None:
        overrides = value_checks.check_mixing_overrides(perm, lam, batch_size, device)
        resolved_key = resolve_mixing_key(overrides, key, batch_size, device)
        perm, lam = sample_mixup(
            SampleMixupArgs(resolved_key, batch_size, alpha, bool(per_sample), overrides)
        )
    else:
        perm, lam = check_mixup_params(perm, lam, batch_size, device)
    out = blend.apply(BlendArgs(x, BlendParams(perm, lam, order)), inplace)
    return Mixed(out if inplace else spatial.restore_tv_tensor_type(out, x), perm, lam)
