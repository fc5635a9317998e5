"""Wrappers that dispatch attention with dropout to `rk.scaled_dot_product_attention`.

The rules in `functional_wrappers.py` apply to these wrappers too.
"""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function, has_torch_function

from .._dispatch.replay import replay_calls
from .._torch_compat.tensors import parse_causal_bias
from .._utils.checks import is_supported_tensor
from ..ops.attention import compute_attention
from ..ops.attention_routing import ATTENTION_STATE, get_pytorch_reason, is_triton_forced
from .function_patching import Function, FunctionProxy, copy_function
from .functional_wrappers import (
    PYTORCH_IS_FASTER,
    UNSUPPORTED_RATE,
    UNSUPPORTED_TENSOR,
    get_mode_fallback_reason,
    is_cpu_tensor,
    is_enabled,
)

ATTENTION = "scaled_dot_product_attention"
ATTENTION_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p"
MULTI_HEAD_ATTENTION = "multi_head_attention_forward"

# Measured on the CPU in eager mode, forward and backward: PyTorch is faster with fewer scores.
MIN_SCORE_COUNT = 2**15

# Positions of `dropout_p` and `training` among the arguments of multi_head_attention_forward.
_RATE_INDEX, _TRAINING_INDEX = 10, 13


def _is_supported_mask(attn_mask: Tensor, query: Tensor) -> bool:
    """Returns whether PyTorch accepts the dtype of `attn_mask`, and the kernels its type."""
    dtypes = [torch.bool, torch.float32, query.dtype]
    if torch.is_autocast_enabled(query.device.type):
        # Autocast converts every floating dtype except float64 to the same dtype.
        is_double = query.dtype == torch.float64
        dtypes = [torch.bool, query.dtype]
        dtypes += [] if is_double else [torch.float32, torch.float16, torch.bfloat16]
    return is_supported_tensor(attn_mask, dtypes) and attn_mask.dim() >= 2


def get_attention_fallback_reason(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: object,
    is_causal: bool = False,
    enable_gqa: bool = False,
) -> str | None:
    """Returns why this call uses PyTorch's implementation, or None if it uses the kernels.

    `explain` prints the reason.
    """
    if not (isinstance(dropout_p, float) and 0.0 < dropout_p < 1.0):
        return UNSUPPORTED_RATE
    if not (is_supported_tensor(query) and is_supported_tensor(key)):
        return UNSUPPORTED_TENSOR
    query_shape, key_shape = query.shape, key.shape
    if len(query_shape) < 3 or len(key_shape) < 3:
        return UNSUPPORTED_TENSOR
    uses_cpu_kernels = query.is_cpu and not is_triton_forced()
    if (
        uses_cpu_kernels
        and not is_compiling()
        and query.numel() * key_shape[-2] < MIN_SCORE_COUNT * query_shape[-1]
    ):
        return PYTORCH_IS_FASTER
    if not (is_supported_tensor(value) and value.dim() >= 3):
        return UNSUPPORTED_TENSOR
    if attn_mask is not None and parse_causal_bias(attn_mask) is not None:
        attn_mask, is_causal = None, True
    if attn_mask is not None and not _is_supported_mask(attn_mask, query):
        return "the kernels do not support attn_mask's type, dtype or shape"
    if query.numel() == 0 or key.numel() == 0:
        return UNSUPPORTED_TENSOR
    if (reason := get_mode_fallback_reason()) or uses_cpu_kernels:
        return reason
    return get_pytorch_reason(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)


def make_attention_wrapper(original: Function) -> Function:
    @replay_calls("dropout_p", state=ATTENTION_STATE)
    def try_kernels(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float | None,
        enable_gqa: bool,
    ) -> Tensor | None:
        args = query, key, value, attn_mask, dropout_p, is_causal
        if get_attention_fallback_reason(*args, enable_gqa):
            return None
        output = compute_attention(*args, scale, enable_gqa, None)
        # The op's output has the query's memory order, as in PyTorch's fused 4-D kernels.
        # Elsewhere PyTorch uses matmul, so callers may view its contiguous output.
        return output if output.is_cuda and output.dim() == 4 else output.contiguous()

    def dispatch_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        args = query, key, value, attn_mask, dropout_p, is_causal
        if not is_enabled():
            return original(*args, scale=scale, enable_gqa=enable_gqa)
        if (
            type(is_causal) is bool
            and type(enable_gqa) is bool
            and not (is_cpu_tensor(query) and get_attention_fallback_reason(*args, enable_gqa))
        ):
            try:
                if (output := try_kernels(*args, scale, enable_gqa)) is not None:
                    return output
            except (TypeError, ValueError):
                pass
        if has_torch_function((query, key, value, attn_mask)) and not (
            is_compiling() or (isinstance(query, Tensor) and query.is_nested)
        ):
            # Handlers may test `func is F.scaled_dot_product_attention`, which is now the proxy.
            # Only nested tensors test for the builtin function.
            return handle_torch_function(proxy, args, *args, scale=scale, enable_gqa=enable_gqa)
        return original(*args, scale=scale, enable_gqa=enable_gqa)

    proxy = FunctionProxy(ATTENTION, dispatch_attention, original)
    return proxy


def make_multi_head_attention_wrapper(original: Function) -> Function:
    """Makes Dynamo inline `original`, which calls the other wrappers, when it applies dropout.

    If Dynamo recorded it as one node, compiled graphs would have no guard on `enable`'s state.
    """
    inlinable_copy = copy_function(original)

    def dispatch_multi_head_attention(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling() and is_enabled():
            p = args[_RATE_INDEX] if len(args) > _RATE_INDEX else kwargs.get("dropout_p")
            has_training = len(args) > _TRAINING_INDEX
            training = args[_TRAINING_INDEX] if has_training else kwargs.get("training", True)
            if training and p:
                return inlinable_copy(*args, **kwargs)
        return original(*args, **kwargs)

    return dispatch_multi_head_attention


@contextlib.contextmanager
def patch_causal_bias(original: Function) -> Iterator[None]:
    """Makes `CausalBias` recognize `original`, which callers may have imported before `enable`.

    Its handler compares `func` with the current function in `torch.nn.functional` by identity. On a
    mismatch, attention would read the bias as a plain tensor of uninitialized memory.
    """
    from torch.nn.attention.bias import CausalBias

    handler = vars(CausalBias)["__torch_function__"]

    def handle_function(cls: type, func: Function, *args: object, **kwargs: object) -> object:
        func = F.scaled_dot_product_attention if func is original else func
        return handler.__func__(cls, func, *args, **kwargs)

    setattr(CausalBias, "__torch_function__", classmethod(handle_function))  # noqa: B010
    try:
        yield
    finally:
        setattr(CausalBias, "__torch_function__", handler)  # noqa: B010
