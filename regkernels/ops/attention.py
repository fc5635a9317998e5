"""Attention with dropout: the public function, its checks, and the choice of an implementation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch.keys import resolve_key
from .._dispatch.replay import replay_calls
from .._torch_compat.modes import is_exporting
from .._torch_compat.tensors import CausalSpec, overrides_torch_function, parse_causal_bias
from .._utils.checks import (
    FLOAT_DTYPES,
    cast_for_autocast,
    check_number,
    check_probability,
    check_shape_and_device,
    check_tensor,
    copy_rate,
    is_zero_rate,
)
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Rate
from .attention_cpu import AttentionArgs, attention_op, repeat_heads
from .attention_gpu import GpuAttentionArgs, gpu_attention_op
from .attention_routing import (
    ATTENTION_STATE,
    get_pytorch_reason,
    get_unsupported_reason,
    is_triton_forced,
)


class AttentionPlan(NamedTuple):
    leading_shape: tuple[int, ...]
    is_canonical: bool  # all tensors are already [batch, heads, length, width]
    is_empty: bool


def _broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    rank = max(len(shape) for shape in shapes)
    result = [1] * rank
    for shape in shapes:
        for dim, size in enumerate(shape, start=rank - len(shape)):
            if size != 1 and result[dim] != 1 and size != result[dim]:
                raise ValueError(f"query, key, value and attn_mask must broadcast, got {shapes}")
            result[dim] = result[dim] if size == 1 else size
    return tuple(result)


def _get_leading_shape(name: str, tensor: Tensor, query: Tensor, is_grouped: bool) -> Sequence[int]:
    """Grouped keys or values count as having one head for each query head."""
    if not is_grouped:
        return tensor.shape[:-2]
    if min(tensor.dim(), query.dim()) < 3 or query.shape[-3] % max(tensor.shape[-3], 1):
        raise ValueError(f"{name}'s heads must divide query's, got {tuple(tensor.shape)}")
    return (*tensor.shape[:-3], query.shape[-3] if tensor.shape[-3] else 0)


@cache_by_signature
def _plan_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    is_grouped: bool,
) -> AttentionPlan:
    for name, tensor in ("query", query), ("key", key), ("value", value):
        check_tensor(name, tensor)
        check_shape_and_device(name, tensor, tensor.shape, query.device, (query.dtype,))
        if tensor.dim() < 2:
            raise ValueError(f"{name} must have a length and a width, got {tuple(tensor.shape)}")
    if key.shape[-1] != query.shape[-1] or key.shape[-2] != value.shape[-2]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
        raise ValueError(f"key must have query's width and value's length, got {shapes}")
    key_shape = _get_leading_shape("key", key, query, is_grouped)
    value_shape = _get_leading_shape("value", value, query, is_grouped)
    leading = _broadcast_shapes(query.shape[:-2], key_shape, value_shape)
    if mask is not None:
        check_tensor("attn_mask", mask, (torch.bool, *FLOAT_DTYPES))
        check_shape_and_device("attn_mask", mask, mask.shape, query.device, (mask.dtype,))
        if is_causal:
            raise ValueError("attn_mask must be None when is_causal is True")
        weights_shape = (*leading, query.shape[-2], key.shape[-2])
        if _broadcast_shapes(weights_shape, mask.shape) != weights_shape:
            raise ValueError(
                f"attn_mask must broadcast to {weights_shape}, got {tuple(mask.shape)}"
            )
    is_canonical = (
        len(leading) == 2
        and query.shape[:-2] == tuple(key_shape) == tuple(value_shape)
        and (mask is None or mask.dim() == 4)
    )
    is_empty = query.numel() == 0 or key.numel() == 0 or value.numel() == 0
    return AttentionPlan(leading, is_canonical, is_empty)


def _reshape_to_4d(tensor: Tensor, leading: Sequence[int]) -> Tensor:
    """Returns [batch, heads, ...], keeping sizes of 1 wherever that needs no copy."""
    if missing := max(len(leading), 2) + 2 - tensor.dim():
        tensor = tensor[(None,) * missing]
    if len(leading) <= 2:
        return tensor
    return tensor.expand(*leading[:-1], -1, -1, -1).flatten(0, -4)


def _expand_to_4d(tensor: Tensor, leading: Sequence[int], keeps_heads: bool) -> Tensor:
    shape = (*leading[:-1], tensor.shape[-3]) if keeps_heads else tuple(leading)
    if tensor.shape[:-2] != shape:
        tensor = tensor.expand(*shape, -1, -1)
    return _reshape_to_4d(tensor, leading)


def _get_causal_alignment(causal: CausalSpec, query: Tensor, key: Tensor) -> str:
    lengths = query.shape[-2], key.shape[-2]
    if (causal.queries, causal.keys) != lengths:
        raise ValueError(
            f"attn_mask must be for lengths {lengths}, got {(causal.queries, causal.keys)}"
        )
    return "upper_left" if causal.diagonal == 0 else "lower_right"


def _run_cpu_operator(args: GpuAttentionArgs) -> Tensor:
    is_upper_left = args.causal == "upper_left"
    bias = None if is_upper_left else args.get_additive_mask()
    return attention_op(AttentionArgs(*args[:3], bias, args.p, args.key, is_upper_left, args.scale))


def _run_gpu_operator(args: GpuAttentionArgs) -> Tensor:
    query, keys, value, bias, mask = args[:5]
    scale, column_count = args.scale, keys.shape[2]
    if scale is not None and not scale > 0:  # the kernel takes the maximum before it scales
        query, scale = (-query, -scale) if scale < 0 else (query * scale, 1.0)
    if keys.shape[1] != value.shape[1]:
        keys, value = repeat_heads(keys, query), repeat_heads(value, query)
    if bias is not None and bias.shape[3] != column_count:
        bias = bias.expand(-1, -1, -1, column_count)
    if mask is not None:
        for dim in range(3):  # an expanded mask is scanned once
            if mask.stride(dim) == 0:
                mask = mask.narrow(dim, 0, 1)
        if mask.shape[3] != column_count:
            mask = mask.expand(-1, -1, -1, column_count)
    return gpu_attention_op(GpuAttentionArgs(query, keys, value, bias, mask, *args[5:9], scale)).out


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: Rate,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dropout_key: Tensor | None,
) -> Tensor:
    """`scaled_dot_product_attention` once PyTorch's kernels are ruled out."""
    causal_bias = None if is_causal else parse_causal_bias(mask)
    mask = None if causal_bias is not None or mask is None else cast_for_autocast(mask)
    query, key, value = cast_for_autocast(query), cast_for_autocast(key), cast_for_autocast(value)
    plan = _plan_attention(query, key, value, mask, is_causal, enable_gqa)
    scale = None if scale is None else check_number("scale", scale)
    causal = "upper_left" if is_causal else ""
    if causal_bias is not None:
        causal = _get_causal_alignment(causal_bias, query, key)
    leading = plan.leading_shape
    if not plan.is_canonical:
        query = _expand_to_4d(query, leading, False)
        key = _expand_to_4d(key, leading, enable_gqa)
        value = _expand_to_4d(value, leading, enable_gqa)
        mask = None if mask is None else _reshape_to_4d(mask, leading)

    is_boolean = mask is not None and mask.dtype == torch.bool
    is_cpu = (query.is_cpu and not is_triton_forced()) or query.is_meta
    args = GpuAttentionArgs(
        query,
        key,
        value,
        None if is_boolean else mask,
        mask if is_boolean else None,
        copy_rate(p, query.device),
        resolve_key(dropout_key, query.device),
        dropout_key is None and not is_cpu,
        causal,
        1.0 if plan.is_empty else scale,
    )
    if plan.is_empty or (not is_cpu and get_unsupported_reason(query, key, value)):
        out = args.compute_reference()
    else:
        out = _run_cpu_operator(args) if is_cpu else _run_gpu_operator(args)
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])


def _is_strided_float(tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor)
        and tensor.dtype in FLOAT_DTYPES
        and not tensor.is_nested
        and tensor.dim() >= 2
    )


def _overrides_attention(*tensors: Tensor | None) -> bool:
    return any(
        isinstance(tensor, Tensor) and overrides_torch_function(tensor) for tensor in tensors
    )


@replay_calls("dropout_p", state=ATTENTION_STATE)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float | Tensor = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dropout_key: Tensor | None = None,
) -> Tensor:
    """PyTorch's function of this name, with cheaper dropout and memory linear in the length.

    `key` is attention's, so the random key is `dropout_key`, which gives the same mask on every
    device. `dropout_p` may be a tensor. On a GPU, a call with neither runs the Triton kernel where
    that was measured faster or where PyTorch would store the weights, and otherwise PyTorch's
    kernel. With no dropout it always calls PyTorch's.

    >>> q = torch.randn(2, 4, 16, 8)
    >>> rk.scaled_dot_product_attention(q, q, q, dropout_p=0.1, is_causal=True).shape
    torch.Size([2, 4, 16, 8])
    """
    p = check_probability(dropout_p, "dropout_p")
    is_causal, enable_gqa = bool(is_causal), bool(enable_gqa)
    has_causal_bias = not is_zero_rate(p) and parse_causal_bias(attn_mask) is not None
    mask = None if has_causal_bias else attn_mask
    if is_zero_rate(p):
        uses_pytorch = True
    elif _overrides_attention(query, key, value, mask):
        condition = "for a tensor subclass that overrides __torch_function__"
        if isinstance(p, Tensor):
            raise TypeError(f"dropout_p must be a number {condition}, got a tensor")
        if dropout_key is not None:
            raise ValueError(f"dropout_key must be None {condition}, got a key")
        uses_pytorch = True
    elif isinstance(p, Tensor) or dropout_key is not None or not isinstance(query, Tensor):
        uses_pytorch = False
    elif is_exporting():
        uses_pytorch = True
    elif query.is_cpu or query.is_meta:
        uses_pytorch = False
    elif _is_strided_float(query) and _is_strided_float(key) and _is_strided_float(value):
        is_any_causal = is_causal or has_causal_bias
        reason = get_pytorch_reason(query, key, value, mask, p, is_any_causal, enable_gqa)
        uses_pytorch = reason is not None
    else:
        uses_pytorch = True
    if uses_pytorch and not isinstance(p, Tensor):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return compute_attention(
        query, key, value, attn_mask, p, is_causal, scale, enable_gqa, dropout_key
    )
