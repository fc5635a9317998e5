"""Cross entropy for mixed and smoothed labels, and dense mixed targets for other losses."""

from typing import TYPE_CHECKING, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._dispatch import value_checks
from .._dispatch.operator import (
    DifferentiableOperator,
    Grads,
    NeedsInputGrad,
    Operator,
    compute_vjp,
)
from .._dispatch.replay import replay_calls
from .._utils import spatial
from .._utils.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_choice,
    check_fraction,
    check_integer,
    check_no_grad,
    check_shape_and_device,
    check_tensor,
    is_dtensor,
)
from .._utils.dtypes import as_float64, get_compute_dtype, upcast
from .._utils.layout import CONTIGUOUS, empty_in_order, get_memory_order
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Rate
from ..backends import Kernels, has_cpu_kernels
from ..reference.cross_entropy import cross_entropy_rows
from .mixup import BlendArgs, BlendParams, blend, check_mixup_params
from .targets import DenseTargetsArgs, dense_targets_op

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_MAX_PARTIAL_SUMS = 4096
_TARGET_DTYPES = INDEX_DTYPES + FLOAT_DTYPES


class CrossEntropyArgs(NamedTuple):
    logits: Tensor
    target: Tensor  # contiguous int64 labels, or probabilities
    perm: Tensor | None
    lam: Rate
    sample_lam: Tensor | None  # If not None, this overrides `lam`.
    weight: Tensor | None
    smoothing: float
    ignore_index: int
    reduction: str


class CrossEntropyOutput(NamedTuple):
    loss: Tensor
    stats: Tensor  # The concatenated shifts and factors of PositionLosses, then the denominator.


class CrossEntropySaved(NamedTuple):
    """`CrossEntropyArgs` and `stats`. A flat record is faster to restore than a nested one."""

    logits: Tensor
    target: Tensor
    perm: Tensor | None
    lam: Rate
    sample_lam: Tensor | None
    weight: Tensor | None
    smoothing: float
    ignore_index: int
    reduction: str
    stats: Tensor

    def get_args(self) -> CrossEntropyArgs:
        return CrossEntropyArgs(*self[:-1])


class CrossEntropyBackwardArgs(NamedTuple):
    grad_output: Tensor
    saved: CrossEntropySaved


def _compute_reference(args: CrossEntropyArgs) -> CrossEntropyOutput:
    lam = as_float64(args.lam, args.logits.device) if args.sample_lam is None else args.sample_lam
    rows = cross_entropy_rows(
        args.logits, args.target, args.perm, lam, args.weight, args.smoothing, args.ignore_index
    )
    count = rows.counts.sum() if args.reduction == "mean" else rows.counts.new_ones(())
    stats = torch.cat([rows.shifts.flatten(), rows.factors.flatten(), count.view(1)])
    if args.reduction == "none":
        return CrossEntropyOutput(rows.losses, stats)
    # As in PyTorch, if every target is ignored, the mean is NaN and its gradient is 0.
    mean = rows.losses.sum() / torch.where(count == 0, 1, count)
    return CrossEntropyOutput(torch.where(count == 0, torch.nan, mean), stats)


def _compute_grad_logits(grad_output: Tensor, args: CrossEntropyArgs) -> Grads:
    return compute_vjp(
        lambda x: _compute_reference(args._replace(logits=x)).loss, [args.logits], grad_output
    )


class _CrossEntropy(
    DifferentiableOperator[CrossEntropyArgs, CrossEntropyOutput, CrossEntropySaved, Grads]
):
    name, grad_input_count = "cross_entropy", 2

    def allocate(self, args: CrossEntropyArgs) -> CrossEntropyOutput:
        logits = args.logits
        shape = logits.shape
        size = logits.numel() // shape[1] * 2 + 1
        if logits.dtype == torch.float32:
            stats = logits.new_empty(size)  # A dtype argument adds a third to the call's time.
        else:
            stats = logits.new_empty(size, dtype=get_compute_dtype(logits.dtype))
        loss = stats.new_empty((shape[0], *shape[2:]) if args.reduction == "none" else ())
        return CrossEntropyOutput(loss, stats)

    def launch(self, kernels: Kernels, out: CrossEntropyOutput, args: CrossEntropyArgs) -> None:
        loss, stats = out
        logits, target, perm, lam, sample_lam, weight, smoothing, ignore_index, reduction = args
        partials = stats  # The CPU kernel does not use this argument.
        if not has_cpu_kernels(kernels):
            partials = stats.new_empty(min(stats.numel(), 2 * _MAX_PARTIAL_SUMS))
        kernels.cross_entropy(
            loss,
            stats,
            partials,
            logits,
            target,
            perm,
            lam,
            sample_lam,
            weight,
            smoothing,
            ignore_index,
            reduction == "mean",
        )

    def compute_reference(self, args: CrossEntropyArgs) -> CrossEntropyOutput:
        """Also validates the tensors' values, as the kernels do."""
        logits, target, perm, sample_lam = args.logits, args.target, args.perm, args.sample_lam
        if not target.is_floating_point():
            labels = value_checks.check_labels(target.flatten(), logits.shape[1], args.ignore_index)
            target = labels.view(target.shape)
        if perm is not None:
            perm = value_checks.check_permutation(perm, logits.shape[0], logits.device)
        if sample_lam is not None:
            sample_lam = value_checks.check_mixing_weights(
                sample_lam, logits.shape[0], logits.device
            )
        return _compute_reference(args._replace(target=target, perm=perm, sample_lam=sample_lam))

    def get_saved_state(self, args: CrossEntropyArgs, out: CrossEntropyOutput) -> CrossEntropySaved:
        return CrossEntropySaved(*args, out.stats)

    def backward(
        self, saved: CrossEntropySaved, grad_outputs: Grads, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        grad_output = grad_outputs[0]
        if grad_output is None:
            return (None,)
        if needs_input_grad[1]:  # The target probabilities require grad, as in co-distillation.
            args = saved.get_args()
            return compute_vjp(
                lambda x, t: _compute_reference(args._replace(logits=x, target=t)).loss,
                (args.logits, args.target),
                grad_output,
            )
        if torch.is_grad_enabled():  # The kernels do not support double backward.
            return _compute_grad_logits(grad_output, saved.get_args())
        return (cross_entropy_backward_op(CrossEntropyBackwardArgs(grad_output, saved)),)


class _CrossEntropyBackward(Operator[CrossEntropyBackwardArgs, Tensor]):
    name = "cross_entropy_backward"

    def allocate(self, args: CrossEntropyBackwardArgs) -> Tensor:
        logits = args.saved.logits
        if logits.is_contiguous():
            return torch.empty_like(logits)
        return empty_in_order(logits, get_memory_order(logits))

    def launch(self, kernels: Kernels, out: Tensor, args: CrossEntropyBackwardArgs) -> None:
        grad_output, saved = args
        logits, target, perm, lam, sample_lam, weight, smoothing, ignore_index, _, stats = saved
        kernels.cross_entropy_backward(
            out,
            grad_output.contiguous(),
            stats,
            logits,
            target,
            perm,
            lam,
            sample_lam,
            weight,
            smoothing,
            ignore_index,
        )

    def compute_reference(self, args: CrossEntropyBackwardArgs) -> Tensor:
        (grad_logits,) = _compute_grad_logits(args.grad_output, args.saved.get_args())
        assert grad_logits is not None
        return grad_logits


cross_entropy_op = _CrossEntropy()
cross_entropy_backward_op = _CrossEntropyBackward()


class _Plan(NamedTuple):
    smoothing: float
    ignore_index: int
    is_kernel_ready: bool  # The tensors need no conversion.


def _is_dense_int64(indices: Tensor | None) -> bool:
    return indices is None or (indices.dtype == torch.int64 and indices.is_contiguous())


def _reject_dtensor_logits(logits: "DTensor") -> NoReturn:
    class_dim = min(logits.dim() - 1, 1)
    if all(
        placement.is_replicate() or (class_dim == 1 and placement.is_shard(0))
        for placement in logits.placements
    ):
        advice = "logits.full_tensor(), or logits.to_local() for the loss of this rank's samples"
    else:
        advice = (
            "logits.full_tensor(), or use F.cross_entropy under"
            " torch.distributed.tensor.parallel.loss_parallel()"
        )
    raise TypeError(
        f"logits must not be a DTensor, got placements {logits.placements}; pass {advice}"
    )


@cache_by_signature
def _create_plan(
    logits: Tensor,
    target: Tensor,
    perm: Tensor | None,
    sample_lam: Tensor | None,
    weight: Tensor | None,
    smoothing: float,
    ignore_index: int,
    reduction: str,
) -> _Plan:
    if is_dtensor(logits):
        _reject_dtensor_logits(logits)
    shape, device = tuple(check_tensor("logits", logits).shape), logits.device
    class_dim = min(len(shape) - 1, 1)
    if not shape or shape[class_dim] == 0:
        raise ValueError(f"logits must have shape (C,), (N, C) or (N, C, d1...), got {shape}")
    is_soft = check_tensor("target", target, _TARGET_DTYPES).is_floating_point()
    target_shape = shape if is_soft else shape[:class_dim] + shape[class_dim + 1 :]
    if not target_shape and target.shape == (1,):
        target_shape = (1,)
    check_shape_and_device("target", target, target_shape, device, _TARGET_DTYPES)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    ignore_index = check_integer("ignore_index", ignore_index, -(2**62))
    if is_soft and ignore_index >= 0:
        raise ValueError(
            f"ignore_index must be negative when target contains probabilities, got {ignore_index}"
        )
    if weight is not None:
        check_shape_and_device("weight", weight, (shape[class_dim],), device)
        check_no_grad("weight", weight)
    batch_size = shape[0] if class_dim else 1
    if perm is not None:
        check_shape_and_device("perm", perm, (batch_size,), device, INDEX_DTYPES)
    if sample_lam is not None:
        check_shape_and_device("lam", sample_lam, (batch_size,) if sample_lam.dim() else (), device)
        check_no_grad("lam", sample_lam)
    is_kernel_ready = (
        class_dim == 1
        and type(target) is Tensor
        and (perm is None and target.dtype == logits.dtype if is_soft else _is_dense_int64(target))
        and _is_dense_int64(perm)
        and (sample_lam is None or (sample_lam.dim() == 1 and sample_lam.dtype == torch.float32))
        and (weight is None or weight.is_contiguous())
    )
    return _Plan(check_fraction("label_smoothing", smoothing), ignore_index, is_kernel_ready)


def _mix_probabilities(probabilities: Tensor, perm: Tensor, lam: float | Tensor) -> Tensor:
    pairs = check_mixup_params(perm, lam, probabilities.shape[0], probabilities.device)
    return blend(BlendArgs(upcast(probabilities), BlendParams(pairs.perm, pairs.lam, CONTIGUOUS)))


def _convert_for_kernels(args: CrossEntropyArgs) -> CrossEntropyArgs:
    """Converts the tensors to the shapes, dtypes and strides that the kernels require."""
    logits, target, perm, lam, sample_lam, weight = args[:6]
    target = target.as_subclass(Tensor) if spatial.get_tv_tensor_name(target) else target
    if logits.dim() == 1:
        logits = logits[None]
        target = target[None] if target.is_floating_point() else target.view(1)
    if not target.is_floating_point():
        target = target.long().contiguous()
    else:
        if perm is not None:
            target = _mix_probabilities(target, perm, lam if sample_lam is None else sample_lam)
            perm = sample_lam = None
        if get_compute_dtype(target.dtype) != get_compute_dtype(logits.dtype):
            target = target.to(get_compute_dtype(logits.dtype))
    perm = None if perm is None else perm.long().contiguous()
    sample_lam = None if sample_lam is None else sample_lam.float().expand(logits.shape[0])
    weight = None if weight is None else weight.contiguous()
    return CrossEntropyArgs(logits, target, perm, lam, sample_lam, weight, *args[6:])


@replay_calls("lam")
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    perm: Tensor | None = None,
    lam: float | Tensor | None = None,
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Computes `lam * loss(target) + (1 - lam) * loss(target[perm])` in one pass over `logits`.

    Without `perm` and `lam` this equals `F.cross_entropy`: `logits` has shape (C,), (N, C) or
    (N, C, d1...) and any layout, and `target` contains class indices or probabilities. With them,
    targets are mixed along N. For class indices, the mean divides by the sum of the mixed class
    weights, and an ignored label contributes to neither the numerator nor the denominator. The
    result is float32, or float64 for float64 logits.

    >>> logits, target = torch.zeros(2, 4), torch.tensor([0, 3])
    >>> rk.cross_entropy(logits, target, perm=torch.tensor([1, 0]), lam=0.7).exp()
    tensor(4.)
    """
    if (perm is None) != (lam is None):
        raise ValueError(
            f"perm and lam must be given together, got only {'lam' if perm is None else 'perm'}"
        )
    batch_lam, sample_lam = 1.0, None
    if isinstance(lam, Tensor):
        sample_lam = lam
    elif lam is not None:
        batch_lam = check_fraction("lam", lam)
    smoothing, ignore_index, is_kernel_ready = _create_plan(
        logits, target, perm, sample_lam, weight, label_smoothing, ignore_index, reduction
    )
    args = CrossEntropyArgs(
        logits, target, perm, batch_lam, sample_lam, weight, smoothing, ignore_index, reduction
    )
    if is_kernel_ready:
        return cross_entropy_op.compute_first_output(args)
    loss = cross_entropy_op.compute_first_output(_convert_for_kernels(args))
    return loss.view(()) if logits.dim() == 1 else loss


class _TargetsPlan(NamedTuple):
    num_classes: int
    smoothing: float
    ignore_index: int


@cache_by_signature
def _create_targets_plan(
    target: Tensor, num_classes: int, smoothing: float, ignore_index: int
) -> _TargetsPlan:
    check_tensor("target", target, (*_TARGET_DTYPES, torch.bool))
    plan = _TargetsPlan(
        check_integer("num_classes", num_classes, 1),
        check_fraction("label_smoothing", smoothing),
        check_integer("ignore_index", ignore_index, -(2**62)),
    )
    is_soft = target.dim() == 2 and target.shape[1] == plan.num_classes
    if not is_soft and (target.dim() != 1 or target.dtype not in INDEX_DTYPES):
        raise ValueError(
            f"target must be integers of shape (N,) or probabilities of shape (N, {num_classes}),"
            f" got {target.dtype} of shape {tuple(target.shape)}"
        )
    return plan


@replay_calls()
def mix_targets(
    target: Tensor,
    perm: Tensor,
    lam: float | Tensor,
    num_classes: int,
    label_smoothing: float = 0.0,
    *,
    ignore_index: int = -100,
) -> Tensor:
    """Returns dense targets [N, num_classes] for a mixed batch: float32, or float64 for float64.

    `target` contains class indices [N], or probabilities or one-hot rows [N, num_classes]. The
    result is `lam * t + (1 - lam) * t[perm]`, where t is smoothed toward `1 / num_classes` by
    `label_smoothing`, and is all zeros for an ignored label.

    >>> rk.mix_targets(torch.tensor([0, 2]), torch.tensor([1, 0]), 0.75, num_classes=3)
    tensor([[0.7500, 0.0000, 0.2500],
            [0.2500, 0.0000, 0.7500]])
    """
    num_classes, smoothing, ignore_index = _create_targets_plan(
        target, num_classes, label_smoothing, ignore_index
    )
    if target.dim() == 2:
        mixed = _mix_probabilities(target, perm, lam)
        return mixed * (1 - smoothing) + smoothing / num_classes if smoothing else mixed
    perm, lam = check_mixup_params(perm, lam, target.shape[0], target.device)
    labels = target.long().contiguous()
    return dense_targets_op(
        DenseTargetsArgs(labels, perm, lam, num_classes, smoothing, ignore_index)
    )
