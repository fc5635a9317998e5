"""Attention's operator on the CPU. It saves only its inputs, and samples the mask again."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch.operator import (
    DifferentiableOperator,
    Grads,
    NeedsInputGrad,
    Operator,
    compute_vjp,
)
from .._utils.dtypes import get_compute_dtype
from .._utils.layout import get_memory_order
from .._utils.types import Key, Rate, to_key_tensor
from ..backends import Kernels, has_cpu_kernels
from ..backends.cpu_attention import Gradients, TiledAttention
from .dropout import DropoutMask


def repeat_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """Returns keys or values with one head for each query head."""
    group = query.shape[-3] // max(tensor.shape[-3], 1)
    return tensor if group == 1 else tensor.repeat_interleave(group, dim=-3)


class AttentionArgs(NamedTuple):
    """Tensors are [batch, heads, length, width]. Keys and values may have fewer heads."""

    query: Tensor
    keys: Tensor
    value: Tensor
    bias: Tensor | None
    p: Rate
    key: Key
    causal: bool
    scale: float | None

    def get_scale(self) -> float:
        """The default is computed here, so that a compiled graph does not depend on the width."""
        return 1 / math.sqrt(self.query.shape[-1]) if self.scale is None else self.scale

    def make_tiles(self, kernels: Kernels) -> TiledAttention:
        if not has_cpu_kernels(kernels):
            raise RuntimeError(
                "attention's backward needs the backend of its forward, 'cpu' or 'reference'"
            )
        return TiledAttention(
            kernels,
            self.query,
            self.keys,
            self.value,
            self.bias,
            self.p,
            self.key,
            self.causal,
            self.get_scale(),
        )

    def compute_gradients(
        self, grad: Tensor, masked: Callable[[Tensor], Tensor] | None = None
    ) -> Grads:
        """Differentiates the reference, so that the result can be differentiated again."""
        rest = self.p, to_key_tensor(self.key), self.causal, self.get_scale(), masked
        return compute_vjp(
            lambda query, keys, value, bias: reference.attention(
                query, repeat_heads(keys, query), repeat_heads(value, query), bias, *rest
            ),
            (self.query, self.keys, self.value, self.bias),
            grad,
        )


class RequiredGradients(NamedTuple):
    for_query: bool
    for_keys: bool
    for_value: bool
    for_bias: bool


class AttentionBackwardArgs(NamedTuple):
    grad: Tensor
    inputs: AttentionArgs
    required: RequiredGradients


def empty_with_order_of(like: Tensor, shape: Sequence[int]) -> Tensor:
    order = get_memory_order(like) or range(like.dim())
    return torch.empty_permuted(shape, tuple(order), dtype=like.dtype, device=like.device)


class _Attention(DifferentiableOperator[AttentionArgs, Tensor, AttentionArgs, Tensor]):
    name, kernel, grad_input_count = "attention", "softmax_dropout", 4

    def allocate(self, args: AttentionArgs) -> Tensor:
        return empty_with_order_of(args.query, (*args.query.shape[:-1], args.value.shape[-1]))

    def launch(self, kernels: Kernels, out: Tensor, args: AttentionArgs) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            args.make_tiles(kernels).forward(out)

    def compute_reference(self, args: AttentionArgs) -> Tensor:
        return reference.attention(
            args.query,
            repeat_heads(args.keys, args.query),
            repeat_heads(args.value, args.query),
            args.bias,
            args.p,
            to_key_tensor(args.key),
            args.causal,
            args.get_scale(),
        )

    def get_saved_state(self, args: AttentionArgs, out: Tensor) -> AttentionArgs:
        return args

    def backward(self, saved: AttentionArgs, grad: Tensor, needs: NeedsInputGrad) -> Grads:
        if torch.is_grad_enabled():  # no kernel has the second derivative
            return saved.compute_gradients(grad, DropoutMask(saved.p, saved.key).apply)
        required = RequiredGradients(*needs[: self.grad_input_count])
        gradients = attention_backward_op(AttentionBackwardArgs(grad, saved, required))
        return tuple(
            gradient if is_required else None
            for gradient, is_required in zip(gradients, required, strict=True)
        )


class _AttentionBackward(Operator[AttentionBackwardArgs, Gradients]):
    name, kernel = "attention_backward", "softmax_dropout"

    def allocate(self, args: AttentionBackwardArgs) -> Gradients:
        grad, inputs, required = args
        query, keys, value = (
            empty_with_order_of(tensor, tensor.shape) if is_required else tensor.new_empty(0)
            for tensor, is_required in zip(inputs[:3], required[:3], strict=True)
        )
        shape = inputs.bias.shape if inputs.bias is not None and required.for_bias else (0,)
        return Gradients(
            query, keys, value, grad.new_empty(shape, dtype=get_compute_dtype(grad.dtype))
        )

    def launch(self, kernels: Kernels, out: Gradients, args: AttentionBackwardArgs) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            args.inputs.make_tiles(kernels).backward(out, args.grad)

    def compute_reference(self, args: AttentionBackwardArgs) -> Gradients:
        gradients = zip(args.inputs.compute_gradients(args.grad), args.required, strict=True)
        return Gradients(
            *(
                gradient if gradient is not None and is_required else args.grad.new_empty(0)
                for gradient, is_required in gradients
            )
        )


attention_op = _Attention()
attention_backward_op = _AttentionBackward()
