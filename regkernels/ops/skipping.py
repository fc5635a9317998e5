"""Skipped samples: a gather and a scaled add, each of which is the other's backward."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._dispatch.keys import resolve_key
from .._dispatch.operator import (
    Context,
    DifferentiableOperator,
    Grads,
    NeedsInputGrad,
    Operator,
    can_bypass_dispatcher,
    compute_vjp,
)
from .._dispatch.replay import replay_calls
from .._dispatch.replayed_function import define_apply
from .._utils.checks import copy_rate
from .._utils.dtypes import get_compute_dtype
from .._utils.layout import CONTIGUOUS, flatten, get_memory_order
from .._utils.types import Key, Order, Rate, Size, to_key_tensor
from ..backends import Kernels
from ..reference import skipping as reference
from ..reference import stream
from ..reference.skipping import SampleSelection
from .mixup import SampleMixupArgs, sample_mixup

# The scale's gradient is summed in chunks of rows: enough to fill a GPU, and small partial sums.
_MAX_CHUNK_COUNT = 512
_MIN_CHUNK_ROWS = 32


class SampleSelectionArgs(NamedTuple):
    permutation: Tensor
    key: Key
    p: Rate
    selected_count: Size
    rescale: bool
    dtype: torch.dtype  # of the weights


class _SampleSelection(Operator[SampleSelectionArgs, SampleSelection]):
    name = "sample_selection"

    def allocate(self, args: SampleSelectionArgs) -> SampleSelection:
        indices = args.permutation.new_empty(args.selected_count)
        weights = torch.empty_like(indices, dtype=args.dtype)
        return SampleSelection(indices, torch.empty_like(args.permutation), weights)

    def launch(self, kernels: Kernels, out: SampleSelection, args: SampleSelectionArgs) -> None:
        kernels.sample_selection(
            *out, args.permutation, args.key, args.p, args.rescale, stream.DROPOUT
        )

    def compute_reference(self, args: SampleSelectionArgs) -> SampleSelection:
        permutation, key, p, count, rescale, dtype = args
        like = permutation.new_empty(0, dtype=dtype)
        return reference.sample_selection(permutation, to_key_tensor(key), p, count, rescale, like)


class _IndexSamples(torch.autograd.Function):
    """Backward is also an indexing op, which Inductor can fuse, and not an atomic scatter."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, index: Tensor, inverse_index: Tensor) -> Tensor:
        ctx.save_for_backward(inverse_index)
        return reference.index_samples(x, index)

    @staticmethod
    def backward(ctx: Context, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return reference.index_samples(grad_output, *ctx.saved_tensors), None, None


def _allocate_samples(like: Tensor, count: int, order: Order, dtype: torch.dtype) -> Tensor:
    shape = count, *like.shape[1:]
    if order:
        return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)
    return like.new_empty(shape, dtype=dtype)


class SampleMap(NamedTuple):
    selection: SampleSelection
    weighted: bool  # whether the selection's weights are applied
    order: Order  # of the output, with the batch dimension outermost

    def get_weights(self) -> Tensor | None:
        return self.selection.weights if self.weighted else None


class GatherSamplesArgs(NamedTuple):
    x: Tensor
    samples: SampleMap
    dtype: torch.dtype


class _GatherSaved(NamedTuple):
    samples: SampleMap
    dtype: torch.dtype  # of x


class _GatherSamples(DifferentiableOperator[GatherSamplesArgs, Tensor, _GatherSaved, Tensor]):
    name = "gather_samples"

    def allocate(self, args: GatherSamplesArgs) -> Tensor:
        x, samples, dtype = args
        return _allocate_samples(x, samples.selection.indices.shape[0], samples.order, dtype)

    def launch(self, kernels: Kernels, out: Tensor, args: GatherSamplesArgs) -> None:
        x, samples, _ = args
        indices = samples.selection.indices
        kernels.gather_samples(out, x, indices, samples.get_weights(), samples.order)

    def compute_reference(self, args: GatherSamplesArgs) -> Tensor:
        x, (selection, weighted, _), dtype = args
        return reference.gather_samples(x, selection, weighted, dtype)

    def compute_fusible(self, args: GatherSamplesArgs) -> Tensor:
        x, (selection, weighted, _), dtype = args
        return reference.gather_samples(x, selection, weighted, dtype, _IndexSamples.apply)

    def get_saved_state(self, args: GatherSamplesArgs, out: Tensor) -> _GatherSaved:
        return _GatherSaved(args.samples, args.x.dtype)

    def backward(
        self, saved: _GatherSaved, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        return (add_samples_op(AddSamplesArgs(grad_output, None, None, *saved)),)


class AddSamplesArgs(NamedTuple):
    update: Tensor  # in `dtype`, or a 16-bit type if that is float32
    residual: Tensor | None  # in `dtype`; None stands for zeros
    scale: Tensor | None  # a dense vector in the compute dtype, along the innermost dimension
    samples: SampleMap
    dtype: torch.dtype

    def evaluate(self, index: reference.IndexSamples = reference.index_samples) -> Tensor:
        update, residual, scale, (selection, weighted, order), dtype = self
        if scale is not None and order:
            scale = view_along(scale, order[-1], update.dim())
        return reference.add_samples(update, residual, scale, selection, weighted, dtype, index)


class _AddSaved(NamedTuple):
    update: Tensor | None  # saved only for the gradient of `scale`
    scale: Tensor | None
    samples: SampleMap
    update_dtype: torch.dtype


class _AddSamples(DifferentiableOperator[AddSamplesArgs, Tensor, _AddSaved, Tensor]):
    name = "add_samples"
    grad_input_count = 3

    def allocate(self, args: AddSamplesArgs) -> Tensor:
        selection, _, order = args.samples
        return _allocate_samples(args.update, selection.rows.shape[0], order, args.dtype)

    def launch(self, kernels: Kernels, out: Tensor, args: AddSamplesArgs) -> None:
        update, residual, scale, samples, _ = args
        rows, weights = samples.selection.rows, samples.get_weights()
        kernels.add_samples(out, residual, update, scale, rows, weights, samples.order)

    def compute_reference(self, args: AddSamplesArgs) -> Tensor:
        return args.evaluate()

    def compute_fusible(self, args: AddSamplesArgs) -> Tensor:
        return args.evaluate(_IndexSamples.apply)

    def get_saved_state(self, args: AddSamplesArgs, out: Tensor) -> _AddSaved:
        update, _, scale, samples, _ = args
        return _AddSaved(None if scale is None else update, scale, samples, update.dtype)

    def backward(
        self, saved: _AddSaved, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        update, scale, samples, update_dtype = saved
        needs_update_grad, needs_residual_grad, needs_scale_grad = needs_input_grad[:3]
        grad_residual = grad_output if needs_residual_grad else None
        if not (needs_update_grad or needs_scale_grad):
            return None, grad_residual
        if update is None or scale is None:
            grad_update = gather_samples_op(GatherSamplesArgs(grad_output, samples, update_dtype))
            return grad_update, grad_residual
        args = ScaledAddBackwardArgs(grad_output, update, scale, samples)
        # There is no kernel for double backward.
        op = _scaled_add_backward
        grad_update, partials = op.compute_reference(args) if torch.is_grad_enabled() else op(args)
        return grad_update, grad_residual, partials.sum(0) if needs_scale_grad else None


class ScaledAddBackwardArgs(NamedTuple):
    grad_output: Tensor
    update: Tensor
    scale: Tensor
    samples: SampleMap


class _ScaledAddGrads(NamedTuple):
    grad_update: Tensor
    partials: Tensor  # [chunks, len(scale)], which sum to the gradient of `scale`


def _count_chunks(update: Tensor, scale: Tensor) -> int:
    row_count = update.numel() // scale.shape[0]
    return cast(int, torch.sym_min(row_count // _MIN_CHUNK_ROWS + 1, _MAX_CHUNK_COUNT))


class _ScaledAddBackward(Operator[ScaledAddBackwardArgs, _ScaledAddGrads]):
    """The gather for an add that has a `scale`. The same pass sums the gradient of that."""

    name = "add_samples_backward"

    def allocate(self, args: ScaledAddBackwardArgs) -> _ScaledAddGrads:
        _, update, scale, samples = args
        return _ScaledAddGrads(
            _allocate_samples(update, update.shape[0], samples.order, update.dtype),
            scale.new_empty((_count_chunks(update, scale), scale.shape[0])),
        )

    def launch(self, kernels: Kernels, out: _ScaledAddGrads, args: ScaledAddBackwardArgs) -> None:
        grad_output, update, scale, (selection, _, order) = args
        grad_output, update = (flatten(x, order).contiguous() for x in (grad_output, update))
        kernels.add_samples_backward(
            *out, grad_output, update, scale, selection.indices, selection.weights
        )

    def compute_reference(self, args: ScaledAddBackwardArgs) -> _ScaledAddGrads:
        grad_output, update, scale, samples = args

        def add_samples(update: Tensor, scale: Tensor) -> Tensor:
            return AddSamplesArgs(update, None, scale, samples, grad_output.dtype).evaluate()

        grad_update, grad_scale = compute_vjp(add_samples, (update, scale), grad_output)
        assert grad_update is not None and grad_scale is not None
        padding = 0, 0, 0, _count_chunks(update, scale) - 1
        return _ScaledAddGrads(grad_update, torch.nn.functional.pad(grad_scale[None], padding))


_sample_selection = _SampleSelection()
gather_samples_op = _GatherSamples()
add_samples_op = _AddSamples()
_scaled_add_backward = _ScaledAddBackward()


def _fork_forward(ctx: Context, x: Tensor, samples: SampleMap) -> tuple[Tensor, Tensor]:
    """Returns `x` and its selected samples, so that backward adds their gradients in one pass."""
    # Save what the gather op saves, because a checkpoint may recompute this with that op.
    ctx.save_for_backward(*samples.selection)
    ctx.order, ctx.has_tensors = samples.order, True
    return x.view(x.shape), gather_samples_op.run(GatherSamplesArgs(x, samples, x.dtype))


def _fork_backward(ctx: Context, selection: Sequence[Tensor], grads: Sequence[Tensor]) -> Grads:
    grad_x, grad_selected = grads
    samples = SampleMap(SampleSelection(*selection), False, ctx.order)
    return add_samples_op(AddSamplesArgs(grad_selected, grad_x, None, samples, grad_x.dtype)), None


_apply_fork = define_apply("ForkSamples", _fork_forward, _fork_backward)


def view_along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """Returns a view of `vector` that broadcasts along dimension `dim` of a tensor of `rank`."""
    return vector.view(-1, *[1] * (rank - 1 - dim % rank))


def _get_batch_order(x: Tensor) -> Order:
    order = get_memory_order(x)
    return Order((0, *(dim for dim in order if dim != 0))) if order else CONTIGUOUS


def _map_samples(x: Tensor, selection: SampleSelection, weighted: bool) -> SampleMap:
    return SampleMap(selection, weighted, _get_batch_order(x))


@replay_calls("p")
def choose_samples(
    x: Tensor, p: Rate, count: int, rescale: bool, key: Key | None = None
) -> SampleSelection:
    """Selects `count` samples of `x` uniformly, as reference/skipping.py specifies."""
    # The permutation and the last sample's weight use disjoint parts of the key's random stream.
    key, dtype = resolve_key(key, x.device), get_compute_dtype(x.dtype)
    permutation = sample_mixup(SampleMixupArgs(key, x.shape[0], 1.0, False)).perm
    rate = copy_rate(p, x.device)
    return _sample_selection(SampleSelectionArgs(permutation, key, rate, count, rescale, dtype))


@replay_calls()
def gather_samples(x: Tensor, selection: SampleSelection) -> Tensor:
    """Returns `x[selection.indices]`, in the memory format of `x`."""
    return gather_samples_op(GatherSamplesArgs(x, _map_samples(x, selection, False), x.dtype))


@replay_calls()
def fork_samples(x: Tensor, selection: SampleSelection) -> tuple[Tensor, Tensor]:
    """Returns an alias of `x`, to be used as the residual, and `gather_samples(x, selection)`."""
    if x.requires_grad and torch.is_grad_enabled() and can_bypass_dispatcher(x):
        return _apply_fork(x, _map_samples(x, selection, False))
    return x, gather_samples(x, selection)


@replay_calls()
def add_samples(
    residual: Tensor,
    update: Tensor,
    selection: SampleSelection,
    scale: Tensor | None = None,
    scale_dim: int = -1,
) -> Tensor:
    """Returns `residual`, with `weights[i] * scale * update[i]` added to sample `indices[i]`.

    `scale` is a vector along `scale_dim`. Dtypes are promoted as by PyTorch's operators.
    """
    samples, rank = _map_samples(residual, selection, True), residual.dim()
    dtype = torch.promote_types(residual.dtype, update.dtype)
    if scale is not None:
        dtype, scale_dim = torch.promote_types(dtype, scale.dtype), scale_dim % rank
        is_innermost = scale_dim == (samples.order[-1] if samples.order else rank - 1) != 0
        if is_innermost and scale.shape == (residual.shape[scale_dim],) and residual.numel() > 0:
            scale = scale.to(get_compute_dtype(dtype)).contiguous()
        else:
            update, scale = update * view_along(scale, scale_dim, rank), None
    if dtype != torch.float32 or not update.is_floating_point():
        update = update.to(dtype)
    if dtype == torch.float64:
        selection = selection._replace(weights=selection.weights.double())
        samples = samples._replace(selection=selection)
    shape = selection.indices.shape[0], *residual.shape[1:]
    update = update if update.shape == shape else update.expand(shape)
    return add_samples_op(AddSamplesArgs(update, residual.to(dtype), scale, samples, dtype))
