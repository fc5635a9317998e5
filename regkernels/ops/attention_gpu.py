"""Attention's operator for the Triton kernels. It saves its output and three words a row."""

import functools
import math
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
from .._utils.layout import get_memory_order
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Key, Rate, to_key_tensor
from ..backends import Kernels, TritonKernels, has_triton_kernels
from ..backends.attention_config import MaskType, Tiles, select_tiles
from ..backends.cpu_attention import Gradients
from ..reference import stream
from ..reference.attention import (
    FACTORS_OFFSET,
    STRIP_LENGTH,
    apply_factor_mask,
    compute_mask_ranges,
    compute_scores,
    compute_softmax_statistics,
    get_padded_length,
    sample_attention_factors,
)
from .attention_cpu import repeat_heads

# Offsets are 32-bit within a head of up to 256 columns, and within 256 rows of a bias or a mask.
MAX_LENGTH = 2**23
_MAX_OFFSET = 2**31


def get_mask_type(mask: Tensor | None, is_causal: bool) -> MaskType:
    if mask is None:
        return "causal" if is_causal else "none"
    return "boolean" if mask.dtype == torch.bool else "bias"


@functools.cache
def get_architecture(device: torch.device) -> int:
    """Returns 90 for compute capability 9.0, and 0 for a device that is not an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


class GpuAttentionArgs(NamedTuple):
    """Tensors are [batch, heads, length, width]; keys and values may have fewer heads. At most one
    of `bias`, `mask` and `causal` is given. `causal` is "", "upper_left" or "lower_right"."""

    query: Tensor
    keys: Tensor
    value: Tensor
    bias: Tensor | None
    mask: Tensor | None
    p: Rate
    key: Key
    uses_factor_mask: bool
    causal: str
    scale: float | None

    def get_scale(self) -> float:
        return 1 / math.sqrt(self.query.shape[-1]) if self.scale is None else self.scale

    def get_weights_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:3], self.keys.shape[2]

    def get_diagonal(self) -> int | None:
        if self.causal == "lower_right":
            return self.keys.shape[2] - self.query.shape[2]
        return 0 if self.causal else None

    def get_additive_mask(self) -> Tensor | None:
        visible, diagonal = self.mask, self.get_diagonal()
        if diagonal is not None:
            shape = 1, 1, *self.get_weights_shape()[2:]
            visible = self.query.new_ones(shape, dtype=torch.bool).tril(diagonal)
        if visible is None:
            return self.bias
        return torch.where(visible, self.query.new_zeros(()), -math.inf)

    def compute_reference(self) -> Tensor:
        key, apply_mask = to_key_tensor(self.key), None
        if self.uses_factor_mask:
            factors = sample_attention_factors(key, self.get_weights_shape())
            apply_mask = functools.partial(apply_factor_mask, factors=factors, p=self.p)
        keys, value = repeat_heads(self.keys, self.query), repeat_heads(self.value, self.query)
        bias, scale = self.get_additive_mask(), self.get_scale()
        return reference.attention(
            self.query, keys, value, bias, self.p, key, False, scale, apply_mask
        )

    def compute_gradients(self, grad_output: Tensor) -> Grads:
        """Differentiates the reference, so that the result can be differentiated again."""

        def attend(query: Tensor, keys: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
            return self._replace(query=query, keys=keys, value=value, bias=bias).compute_reference()

        return compute_vjp(attend, self[:4], grad_output)


class GpuAttentionOutputs(NamedTuple):
    """reference/attention.py specifies the last three. Those that a call does not use are empty."""

    out: Tensor
    statistics: Tensor
    factors: Tensor
    ranges: Tensor


class GpuAttentionSaved(NamedTuple):
    inputs: GpuAttentionArgs
    outputs: GpuAttentionOutputs


class GpuAttentionBackwardArgs(NamedTuple):
    grad_output: Tensor
    saved: GpuAttentionSaved
    needs_bias_grad: bool


def _has_loadable_rows(tensor: Tensor) -> bool:
    return tensor.stride(3) == 1 and tensor.stride(2) * max(tensor.shape[2], 256) < _MAX_OFFSET


def _make_loadable(tensor: Tensor) -> Tensor:
    return tensor if _has_loadable_rows(tensor) else tensor.contiguous()


def _allocate_aligned(bias: Tensor) -> Tensor:
    """Rows of a bias and of its gradient are padded, so that the kernels use 16-byte vectors."""
    return bias.new_empty((*bias.shape[:3], get_padded_length(bias.shape[3])))


def _align_bias(bias: Tensor) -> Tensor:
    column_count = bias.shape[3]
    if column_count == get_padded_length(column_count) and _has_loadable_rows(bias):
        return bias
    aligned = _allocate_aligned(bias)
    aligned[..., :column_count] = bias
    aligned[..., column_count:] = 0
    return aligned


def _include_padding(grad_bias: Tensor) -> Tensor:
    shape = *grad_bias.shape[:3], get_padded_length(grad_bias.shape[3])
    return grad_bias.as_strided(shape, grad_bias.stride())


@cache_by_signature
def _plan_rows(like: Tensor, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns a shape and a memory order that follow `like`, so that the model's transpose and
    reshape copy nothing."""
    shape, order = (*like.shape[:3], width), tuple(get_memory_order(like))
    is_loadable = order and order[3] == 3 and math.prod(shape) < _MAX_OFFSET
    return shape, order if is_loadable else (0, 1, 2, 3)


def _allocate_rows(like: Tensor, width: int) -> Tensor:
    return torch.empty_permuted(*_plan_rows(like, width), dtype=like.dtype, device=like.device)


def _select_tiles(args: GpuAttentionArgs) -> Tiles:
    query = args.query
    return select_tiles(
        get_architecture(query.device),
        get_mask_type(args.mask if args.bias is None else args.bias, bool(args.causal)),
        max(query.shape[3], args.value.shape[3]),
        args.uses_factor_mask and query.dtype != torch.float32,
    )


def _require_triton(kernels: Kernels) -> TritonKernels:
    if not has_triton_kernels(kernels):
        raise RuntimeError("attention's backward needs the backend of its forward, 'triton'")
    return kernels


def _get_kernel_inputs(
    kernels: TritonKernels, args: GpuAttentionArgs, outputs: GpuAttentionOutputs
) -> tuple[
    Tensor,
    Tensor,
    Tensor,
    Tensor | None,
    Tensor | None,
    Tensor | None,
    Tensor | None,
    Tensor | None,
    Rate,
    int | None,
    float,
]:
    """Returns the arguments that forward and backward share, from `query` to `scale`."""
    query, mask, bits = args.query, args.mask, None
    column_count = args.keys.shape[2]
    if not args.uses_factor_mask:  # sampled again in backward: its size is quadratic in the length
        shape = *query.shape[:2], (column_count + 31) // 32, query.shape[2]
        bits = query.new_empty(shape, dtype=torch.int32)
        kernels.sample_attention_bits(bits, args.key, args.p, column_count, stream.DROPOUT)
    return (
        _make_loadable(query),
        _make_loadable(args.keys),
        _make_loadable(args.value),
        None if args.bias is None else _align_bias(args.bias),
        None if mask is None else _make_loadable(mask).view(torch.uint8),
        None if mask is None else outputs.ranges,
        outputs.factors if bits is None else None,
        bits,
        args.p,
        args.get_diagonal(),
        args.get_scale(),
    )


class _GpuAttention(
    DifferentiableOperator[GpuAttentionArgs, GpuAttentionOutputs, GpuAttentionSaved, Grads]
):
    name, kernel, grad_input_count = "gpu_attention", "attention_forward", 4

    def allocate(self, args: GpuAttentionArgs) -> GpuAttentionOutputs:
        query, mask = args.query, args.mask
        batch_size, head_count, row_count, column_count = args.get_weights_shape()
        padded_rows = get_padded_length(row_count)
        factors_shape: tuple[int, ...] = (0,)
        ranges_shape: tuple[int, ...] = (0,)
        if args.uses_factor_mask:
            factors_shape = batch_size, head_count, padded_rows + get_padded_length(column_count)
        if mask is not None:
            row_strips = (row_count + STRIP_LENGTH - 1) // STRIP_LENGTH
            column_strips = (column_count + STRIP_LENGTH - 1) // STRIP_LENGTH
            ranges_shape = mask.shape[0], mask.shape[1], row_strips + column_strips, 4
        return GpuAttentionOutputs(
            _allocate_rows(query, args.value.shape[3]),
            query.new_empty((batch_size, head_count, 2, padded_rows), dtype=torch.float32),
            query.new_empty(factors_shape, dtype=torch.int32),
            query.new_empty(ranges_shape, dtype=torch.int32),
        )

    def launch(self, kernels: Kernels, out: GpuAttentionOutputs, args: GpuAttentionArgs) -> None:
        triton = _require_triton(kernels)
        inputs = _get_kernel_inputs(triton, args, out)
        mask, ranges, factors = inputs[4:7]
        if mask is not None or factors is not None:
            lengths = args.query.shape[2], args.keys.shape[2]
            triton.prepare_attention(factors, ranges, mask, args.key, *lengths, FACTORS_OFFSET)
        triton.attention_forward(out.out, out.statistics, *inputs, _select_tiles(args).forward)

    def compute_reference(self, args: GpuAttentionArgs) -> GpuAttentionOutputs:
        query, shape = args.query, args.get_weights_shape()
        factors = ranges = query.new_empty(0, dtype=torch.int32)
        if args.uses_factor_mask:
            factors = sample_attention_factors(to_key_tensor(args.key), shape)
        if args.mask is not None:
            ranges = compute_mask_ranges(args.mask, *shape[2:])
        keys, bias = repeat_heads(args.keys, query), args.get_additive_mask()
        scores = compute_scores(query, keys, bias, False, args.get_scale()).detach()
        statistics = compute_softmax_statistics(scores)
        return GpuAttentionOutputs(args.compute_reference(), statistics, factors, ranges)

    def get_saved_state(
        self, args: GpuAttentionArgs, out: GpuAttentionOutputs
    ) -> GpuAttentionSaved:
        return GpuAttentionSaved(args, out)

    def backward(self, saved: GpuAttentionSaved, grad: Grads, needs: NeedsInputGrad) -> Grads:
        if (grad_output := grad[0]) is None:
            return ()
        if torch.is_grad_enabled():  # no kernel has the second derivative
            return saved.inputs.compute_gradients(grad_output)
        gradients = gpu_attention_backward_op(
            GpuAttentionBackwardArgs(grad_output, saved, needs[3])
        )
        return gradients if needs[3] else gradients[:3]


class _GpuAttentionBackward(Operator[GpuAttentionBackwardArgs, Gradients]):
    name, kernel = "gpu_attention_backward", "attention_backward"

    def allocate(self, args: GpuAttentionBackwardArgs) -> Gradients:
        query, keys, value, bias = args.saved.inputs[:4]
        grad_bias = query.new_empty(0)
        if bias is not None and args.needs_bias_grad:
            grad_bias = _allocate_aligned(bias).narrow(3, 0, bias.shape[3])
        return Gradients(
            _allocate_rows(query, query.shape[3]),
            _allocate_rows(keys, keys.shape[3]),
            _allocate_rows(value, value.shape[3]),
            grad_bias,
        )

    def launch(self, kernels: Kernels, out: Gradients, args: GpuAttentionBackwardArgs) -> None:
        triton, (inputs, outputs) = _require_triton(kernels), args.saved
        tiles, statistics = _select_tiles(inputs), outputs.statistics
        triton.attention_backward(
            out.query,
            out.keys,
            out.value,
            _include_padding(out.bias) if args.needs_bias_grad else None,
            statistics.new_empty((*statistics.shape[:2], 4, statistics.shape[3])),
            _make_loadable(args.grad_output),
            _make_loadable(outputs.out),
            statistics,
            *_get_kernel_inputs(triton, inputs, outputs),
            tiles.grad_query,
            tiles.grad_key_value,
        )

    def compute_reference(self, args: GpuAttentionBackwardArgs) -> Gradients:
        gradients = args.saved.inputs.compute_gradients(args.grad_output)
        if not args.needs_bias_grad:
            gradients = *gradients[:3], args.grad_output.new_empty(0)
        return Gradients._make(gradients)


gpu_attention_op = _GpuAttention()
gpu_attention_backward_op = _GpuAttentionBackward()
