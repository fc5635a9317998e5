"""Dropout, a residual add and layer or RMS normalization in one pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch.operator import DifferentiableOperator, Grads, NeedsInputGrad, Operator
from .._dispatch.replay import replay_calls
from .._dispatch.sharding import DropoutOptions
from .._utils.checks import check_nonnegative, check_tensor
from .._utils.dtypes import get_compute_dtype
from .._utils.layout import CONTIGUOUS, empty_in_order, unflatten
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Key, Order, Rate
from ..backends import Kernels
from ..reference import stream
from ..reference.norm import add_norm, compute_norm_grads, compute_statistics, norm
from .dropout import DropoutMask, MaskPlan, get_export_rate, make_mask, plan_mask
from .fused_dropout import check_feature_vector, dropout_add, get_result_dtype, prepare_residual

# A row must fit in one GPU block's registers. Wider rows use dropout_add and PyTorch ops.
MAX_FUSED_WIDTH = 16384 - 8
# Backward reduces the weight and bias gradients in parallel chunks of rows.
_MIN_CHUNK_ROWS, _MAX_CHUNKS = 16, 512


class NormConfig(NamedTuple):
    """`key=None` disables dropout. `order` must have the last dimension innermost."""

    p: Rate
    key: Key | None
    eps: float
    centered: bool
    order: Order
    # Whether both outputs are contiguous and have the sum's dtype, as PyTorch's separate ops give.
    # Otherwise they have the memory `order`, and the norm has the dtype of x.
    matches_unfused: bool = False

    def apply_mask(self, x: Tensor) -> Tensor:
        return x if self.key is None else DropoutMask(self.p, self.key, (), self.order).apply(x)

    def apply_reference_mask(self, x: Tensor) -> Tensor:
        return (
            x
            if self.key is None
            else DropoutMask(self.p, self.key, (), self.order).apply_reference(x)
        )


class AddNormArgs(NamedTuple):
    x: Tensor
    residual: Tensor
    weight: Tensor
    bias: Tensor | None
    config: NormConfig


class AddNormOutput(NamedTuple):
    normed: Tensor
    summed: Tensor
    stats: Tensor  # [rows, 2]: the mean and the reciprocal standard deviation


class AddNormSaved(NamedTuple):
    summed: Tensor
    stats: Tensor
    weight: Tensor
    config: NormConfig
    dtype: torch.dtype  # of x


class _BackwardArgs(NamedTuple):
    grad_normed: Tensor
    grad_summed: Tensor | None
    saved: AddNormSaved


class AddNormGrads(NamedTuple):
    x: Tensor
    residual: Tensor
    partials: Tensor  # [chunks, 2, width]: partial sums of grad_weight and grad_bias


def _compute_grads(
    args: _BackwardArgs, mean: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the sum, the weight and the bias."""
    saved = args.saved
    grad_sum, grad_weight, grad_bias = compute_norm_grads(
        args.grad_normed, saved.summed, mean, rstd, saved.weight, saved.config.centered
    )
    if args.grad_summed is not None:
        grad_sum = grad_sum + args.grad_summed
    return grad_sum, grad_weight, grad_bias


class _AddNorm(DifferentiableOperator[AddNormArgs, AddNormOutput, AddNormSaved, Grads]):
    name, grad_input_count = "add_norm", 4

    def allocate(self, args: AddNormArgs) -> AddNormOutput:
        x, order = args.x, args.config.order
        stats = x.new_empty((x.numel() // x.shape[-1], 2), dtype=get_compute_dtype(x.dtype))
        if args.config.matches_unfused:
            summed = empty_in_order(args.residual, CONTIGUOUS)
            return AddNormOutput(torch.empty_like(summed), summed, stats)
        return AddNormOutput(empty_in_order(x, order), empty_in_order(args.residual, order), stats)

    def launch(self, kernels: Kernels, out: AddNormOutput, args: AddNormArgs) -> None:
        x, residual, weight, bias, config = args
        kernels.add_norm(
            out.normed,
            out.summed,
            out.stats,
            x,
            residual,
            weight.contiguous(),
            None if bias is None else bias.contiguous(),
            config.key,
            config.p,
            config.eps,
            config.centered,
            config.order,
            stream.DROPOUT,
        )

    def compute_reference(self, args: AddNormArgs) -> AddNormOutput:
        x, residual, weight, bias, config = args
        normed, summed, stats = add_norm(
            x.to(residual.dtype) if config.matches_unfused else x,
            residual,
            weight,
            bias,
            config.eps,
            config.centered,
            config.order,
            config.apply_reference_mask,
        )
        if config.matches_unfused:
            normed, summed = normed.contiguous(), summed.contiguous()
        return AddNormOutput(normed, summed, stats)

    def get_saved_state(self, args: AddNormArgs, out: AddNormOutput) -> AddNormSaved:
        return AddNormSaved(out.summed, out.stats, args.weight, args.config, args.x.dtype)

    def backward(
        self, saved: AddNormSaved, grad_outputs: Grads, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        grad_normed, config = grad_outputs[0], saved.config
        grad_summed = grad_outputs[1] if len(grad_outputs) > 1 else None
        if grad_normed is None:
            grad_normed = saved.summed.new_zeros((), dtype=saved.dtype).expand(saved.summed.shape)
        backward_args = _BackwardArgs(grad_normed, grad_summed, saved)
        if torch.is_grad_enabled():  # double backward, for which there is no kernel
            differentiable_stats = compute_statistics(saved.summed, config.eps, config.centered)
            grad_sum, grad_weight, grad_bias = _compute_grads(backward_args, *differentiable_stats)
            grad_x = config.apply_mask(grad_sum)
        else:
            grad_x, grad_sum, partials = add_norm_backward(backward_args)
            grad_weight, grad_bias = partials.sum(dim=0).unbind()
        *_, needs_bias_grad = needs_input_grad[: self.grad_input_count]
        return grad_x, grad_sum, grad_weight, grad_bias if needs_bias_grad else None


class _AddNormBackward(Operator[_BackwardArgs, AddNormGrads]):
    name = "add_norm_backward"

    def allocate(self, args: _BackwardArgs) -> AddNormGrads:
        summed, stats, order = args.saved.summed, args.saved.stats, args.saved.config.order
        chunk_count = torch.sym_min(stats.shape[0] // _MIN_CHUNK_ROWS + 1, _MAX_CHUNKS)
        partials = stats.new_empty((chunk_count, 2, summed.shape[-1]))
        grad_x = empty_in_order(summed, order, args.saved.dtype)
        return AddNormGrads(grad_x, empty_in_order(summed, order), partials)

    def launch(self, kernels: Kernels, out: AddNormGrads, args: _BackwardArgs) -> None:
        saved, config = args.saved, args.saved.config
        kernels.add_norm_backward(
            out.x,
            out.residual,
            out.partials,
            args.grad_normed,
            args.grad_summed,
            saved.summed,
            saved.stats,
            saved.weight.contiguous(),
            config.key,
            config.p,
            config.centered,
            config.order,
            stream.DROPOUT,
        )

    def compute_reference(self, args: _BackwardArgs) -> AddNormGrads:
        summed, config = args.saved.summed, args.saved.config
        mean, rstd = (
            unflatten(stat.contiguous(), (*summed.shape[:-1], 1), config.order)
            for stat in args.saved.stats.t()
        )
        grad_sum, *affine_grads = _compute_grads(args, mean, rstd)
        unused_chunk_count = self.allocate(args).partials.shape[0] - 1
        partials = torch.nn.functional.pad(
            torch.stack(affine_grads)[None], (0, 0, 0, 0, 0, unused_chunk_count)
        )
        grad_x = config.apply_reference_mask(grad_sum).to(args.saved.dtype)
        return AddNormGrads(grad_x, grad_sum.to(summed.dtype), partials)


add_norm_op = _AddNorm()
add_norm_backward = _AddNormBackward()


class _Plan(NamedTuple):
    mask: MaskPlan
    dtype: torch.dtype  # of the sum
    eps: float
    is_fused: bool


@cache_by_signature
def _make_plan(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> _Plan:
    mask = plan_mask(x, ())
    if x.dim() == 0:
        raise ValueError("x must have a last dimension to normalize, got a scalar")
    dtype = get_result_dtype(x, residual, allow_promotion=True)
    check_feature_vector("weight", x, weight)
    check_feature_vector("bias", x, bias)
    is_last_dim_innermost = not mask.order or mask.order[-1] == x.dim() - 1
    is_fused = x.numel() > 0 and x.shape[-1] <= MAX_FUSED_WIDTH and is_last_dim_innermost
    return _Plan(mask, dtype, check_nonnegative("eps", eps), is_fused)


def _dropout_add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    p: Rate,
    training: bool,
    eps: float,
    key: Tensor | None,
    centered: bool,
) -> tuple[Tensor, Tensor]:
    if residual is None:  # an expanded scalar adds no memory traffic
        residual = check_tensor("x", x).new_zeros(()).expand(x.shape)
    plan, request = (
        _make_plan(x, residual, weight, bias, eps),
        DropoutOptions(p, training, False, (), key),
    )
    weight = x.new_ones(x.shape[-1]) if weight is None else weight
    if not plan.is_fused or get_export_rate(request) is not None:
        summed = dropout_add(x, residual, p, training, key=key)
        return norm(summed, weight, bias, plan.eps, centered).to(x.dtype), summed
    mask = make_mask(x, request, plan.mask)
    rate, resolved_key = (0.0, None) if mask is None else (mask.p, mask.key)
    config = NormConfig(rate, resolved_key, plan.eps, centered, plan.mask.order)
    out = add_norm_op(
        AddNormArgs(x, prepare_residual(residual, x, plan.dtype, False), weight, bias, config)
    )
    return out.normed, out.summed


@replay_calls("p")
def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float | Tensor,
    training: bool = True,
    *,
    eps: float = 1e-5,
    key: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`summed = residual + dropout(x)` and its layer norm over the last dimension, in one pass.

    Returns `(normed, summed)`. A pre-norm block uses both, and a post-norm block only `normed`.
    `normed` has the dtype of `x`; `summed` is float32 if `residual` is. `residual` may be None, as
    in a model's first block.

    >>> x, weight = torch.randn(4, 8), torch.ones(8)
    >>> normed, summed = rk.dropout_add_layer_norm(x, x, weight, None, 0.1)
    >>> torch.allclose(normed, torch.nn.functional.layer_norm(summed, [8]), atol=1e-5)
    True
    """
    return _dropout_add_norm(x, residual, weight, bias, p, training, eps, key, centered=True)


@replay_calls("p")
def dropout_add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    p: float | Tensor,
    training: bool = True,
    *,
    eps: float = 1e-6,
    key: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `dropout_add_layer_norm`, with `summed / sqrt(mean(summed^2) + eps) * weight`.

    >>> normed, _ = rk.dropout_add_rms_norm(torch.ones(4), torch.ones(4), torch.ones(4), 0.0)
    >>> normed.round(decimals=4)
    tensor([1., 1., 1., 1.])
    """
    return _dropout_add_norm(x, residual, weight, None, p, training, eps, key, centered=False)
