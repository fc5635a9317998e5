"""`relu(dropblock(x) + dropblock(residual))`, the end of a ResNet's block, in one pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch.operator import DifferentiableOperator, Grads, NeedsInputGrad, Operator
from .._dispatch.replay import replay_calls
from .._utils.dtypes import upcast
from .._utils.layout import empty_in_order
from ..backends import Kernels
from .dropblock import BlockMask


class MaskPair(NamedTuple):
    """Two masks that differ only in their bits."""

    mask: BlockMask
    residual_words: Tensor
    residual_dropped_counts: Tensor

    def get_residual_mask(self) -> BlockMask:
        return self.mask._replace(
            words=self.residual_words, dropped_counts=self.residual_dropped_counts
        )

    def launch(
        self, kernels: Kernels, out: Tensor, residual_out: Tensor | None, x: Tensor, other: Tensor
    ) -> None:
        mask, residual_words, residual_dropped_counts = self
        assert mask.dropped_counts is not None
        kernels.dropblock_add_relu(
            out,
            residual_out,
            x,
            other,
            mask.words,
            mask.dropped_counts,
            residual_words,
            residual_dropped_counts,
            mask.position_count,
            mask.order,
            mask.get_strides(x),
        )


class DropBlockAddArgs(NamedTuple):
    x: Tensor
    residual: Tensor
    masks: MaskPair


class _Saved(NamedTuple):
    out: Tensor  # which the next layer saves too
    masks: MaskPair


class _DropBlockAddRelu(DifferentiableOperator[DropBlockAddArgs, Tensor, _Saved, Tensor]):
    name = "dropblock_add_relu"
    grad_input_count = 2

    def allocate(self, args: DropBlockAddArgs) -> Tensor:
        return empty_in_order(args.x, args.masks.mask.order)

    def launch(self, kernels: Kernels, out: Tensor, args: DropBlockAddArgs) -> None:
        args.masks.launch(kernels, out, None, args.x, args.residual)

    def compute_reference(self, args: DropBlockAddArgs) -> Tensor:
        x, residual, masks = args
        out = masks.mask.apply_reference(upcast(x))
        out = out + masks.get_residual_mask().apply_reference(upcast(residual))
        return out.relu().to(x.dtype)

    def get_saved_state(self, args: DropBlockAddArgs, out: Tensor) -> _Saved:
        return _Saved(out, args.masks)

    def backward(self, saved: _Saved, grad: Tensor, needs_input_grad: NeedsInputGrad) -> Grads:
        args = DropBlockAddBackwardArgs(grad, *saved)
        # There is no kernel for double backward.
        grads = _backward.compute_reference(args) if torch.is_grad_enabled() else _backward(args)
        return tuple(grads)


class DropBlockAddBackwardArgs(NamedTuple):
    grad_output: Tensor
    output: Tensor
    masks: MaskPair


class _InputGrads(NamedTuple):
    grad_x: Tensor
    grad_residual: Tensor


class _DropBlockAddReluBackward(Operator[DropBlockAddBackwardArgs, _InputGrads]):
    name = "dropblock_add_relu_backward"
    kernel = "dropblock_add_relu"

    def allocate(self, args: DropBlockAddBackwardArgs) -> _InputGrads:
        grad_x = empty_in_order(args.grad_output, args.masks.mask.order)
        return _InputGrads(grad_x, torch.empty_like(grad_x))

    def launch(self, kernels: Kernels, out: _InputGrads, args: DropBlockAddBackwardArgs) -> None:
        args.masks.launch(kernels, *out, args.grad_output, args.output)

    def compute_reference(self, args: DropBlockAddBackwardArgs) -> _InputGrads:
        grad_output, output, masks = args
        grad = grad_output.masked_fill(output <= 0, 0)
        return _InputGrads(
            masks.mask.apply_reference(grad), masks.get_residual_mask().apply_reference(grad)
        )


_forward = _DropBlockAddRelu()
_backward = _DropBlockAddReluBackward()


@replay_calls()
def dropblock_add_relu(
    x: Tensor, residual: Tensor, mask: BlockMask, residual_mask: BlockMask
) -> Tensor:
    """`residual` has the shape and dtype of `x`. Both masks were sampled for `x`, with the same
    `share_channels`."""
    assert residual_mask.dropped_counts is not None
    masks = MaskPair(mask, residual_mask.words, residual_mask.dropped_counts)
    return _forward(DropBlockAddArgs(x, residual, masks))
