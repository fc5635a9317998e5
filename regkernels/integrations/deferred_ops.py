"""The functions that a rewritten `forward` calls in place of activations, dropout, adds and norms.

A `defer_*` function returns a record of its operation, which the next function fuses with its own.
`block_rewriter.py` guarantees that no other code receives a record, or runs while one is pending.
Each function examines the actual layer and tensors on every call, and runs the original operation
if it cannot fuse them. So hooks, replaced children and changed rates all take effect.
"""

from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import GELU, LayerNorm, ReLU, RMSNorm, Sequential, SiLU

from .._patching.overrides import get_overridden_method
from .._torch_compat.module_calls import get_direct_forward
from .._torch_compat.modules import get_children
from .._utils.checks import is_supported_tensor
from .._utils.types import Activation, Rate
from ..nn.dropout import Dropout
from ..nn.scheduled_rate import ScheduledRate
from ..ops import block_ops
from ..ops.dropout import dropout

Function = Callable[..., Any]

# These are read at import, so that a later replacement by another library is not fused.
TORCH_DROPOUT = F.dropout
_DROPOUT_FORWARD = Dropout.forward
_LAYER_NORM_FORWARD, _RMS_NORM_FORWARD = LayerNorm.forward, RMSNorm.forward
_TENSOR_TYPES = Tensor, torch.nn.Parameter
_GELU_FORWARD = GELU.forward
_ACTIVATION_FORWARDS: dict[object, Activation] = {ReLU.forward: "relu", SiLU.forward: "silu"}
_ACTIVATION_FUNCTIONS: dict[int, Activation] = {
    id(F.relu): "relu",
    id(torch.relu): "relu",
    id(F.gelu): "gelu",
    id(F.silu): "silu",
}


class DeferredActivation(NamedTuple):
    x: Tensor
    activation: Activation
    function: Function


class DeferredDropout(NamedTuple):
    x: Tensor
    p: Rate


class DeferredSum:
    """`dropout + residual`. More than one variable can refer to it, so the result is stored."""

    __slots__ = "operands", "result"

    def __init__(self, dropout: DeferredDropout, residual: Tensor, is_residual_first: bool) -> None:
        self.operands = *dropout, residual, is_residual_first
        self.result: Tensor | None = None

    def compute_result(self) -> Tensor:
        if (result := block_ops.dropout_add(*self.operands)) is not None:
            return result
        x, p, residual, is_residual_first = self.operands
        return residual + dropout(x, p) if is_residual_first else dropout(x, p) + residual


class RewrittenMethod(NamedTuple):
    """`function` is the method `original`, rewritten to call the functions in this file."""

    original: Function
    function: Function
    undecorated: Function
    code: CodeType  # of `undecorated`, when it was rewritten. IPython's autoreload replaces it.

    def replaces(self, method: object) -> bool:
        return method is self.original and self.undecorated.__code__ is self.code


def get_activation(function: Any, forward: Function | None) -> Activation | None:
    """Returns what `function` computes. `forward` is its class's method, if it is a module."""
    if forward is None:
        return _ACTIVATION_FUNCTIONS.get(id(function))
    if forward is _GELU_FORWARD:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(function.approximate)  # type: ignore[return-value]
    if forward in _ACTIVATION_FORWARDS:
        return None if function.inplace else _ACTIVATION_FORWARDS[forward]
    # A wrapper copies the names of its function, but not the globals.
    if getattr(forward, "__globals__", {}).get("__name__") == "transformers.activations":
        if forward.__qualname__ == "GELUActivation.forward":
            return _ACTIVATION_FUNCTIONS.get(id(function.act))
        if forward.__qualname__ == "SiLUActivation.forward":
            return "silu"
    return None


def is_elementwise_dropout(layer: Any, forward: Function | None) -> bool:
    return (
        forward is _DROPOUT_FORWARD
        and type(layer).get_shared_dims is Dropout.get_shared_dims
        and layer.shared_dims == ()
        and not layer.inplace
    )


def is_last_dim_norm(layer: Any, forward: Function | None) -> bool:
    return (
        (forward is _LAYER_NORM_FORWARD or forward is _RMS_NORM_FORWARD)
        and len(layer.normalized_shape) == 1
        and layer.eps is not None
    )


def materialize(value: Any) -> Any:
    """Computes `value` if it is deferred."""
    value_type = type(value)
    if value_type is DeferredSum:
        if value.result is None:
            value.result = value.compute_result()
        return value.result
    if value_type is DeferredDropout:
        return dropout(value.x, value.p)
    return value.function(value.x) if value_type is DeferredActivation else value


def defer_activation(function: Function, x: Any) -> Any:
    activation = get_activation(function, get_direct_forward(function))
    return function(x) if activation is None else DeferredActivation(x, activation, function)


def _defer_dropout(value: Any, p: Any, saves_output: bool) -> Tensor | DeferredDropout | None:
    """Returns None if the kernels do not support the arguments, or if nothing is dropped."""
    has_activation = type(value) is DeferredActivation
    x = value.x if has_activation else value
    if not (is_supported_tensor(x) and (x.is_cuda or x.is_cpu) and x.numel() > 0):
        return None
    if type(p) is ScheduledRate:
        p = p.to_rate_tensor()
    elif type(p) is not float or not 0.0 < p < 1.0:
        return None
    if has_activation:
        return block_ops.activation_dropout(x, p, value.activation, saves_output)
    return DeferredDropout(x, p)


def defer_dropout(saves_output: bool, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces `function(x, *args, **kwargs)`, where `function` is a layer or `F.dropout`.

    `saves_output` states that the result is never modified in place, so backward may read it.
    """
    if function is TORCH_DROPOUT:
        p = _get_active_rate(*args, **kwargs)
    elif args or kwargs or not is_elementwise_dropout(function, get_direct_forward(function)):
        p = None
    else:
        p = function.p if function.training else 0.0
    if type(p) is float and p == 0.0 and type(x := materialize(x)) is Tensor:
        return x
    result = None if p is None else _defer_dropout(x, p, saves_output)
    return function(materialize(x), *args, **kwargs) if result is None else result


def _get_active_rate(p: object = 0.5, training: bool = True, inplace: bool = False) -> object:
    return p if training is True and not inplace else None


def defer_add(left: Any, right: Any) -> Any:
    """Replaces `left + right`, either of which may be a `DeferredDropout`."""
    if type(right) is DeferredDropout and type(left) in _TENSOR_TYPES:
        return DeferredSum(right, left, True)
    if type(left) is DeferredDropout and type(right) in _TENSOR_TYPES:
        return DeferredSum(left, right, False)
    return materialize(left) + materialize(right)


def apply_norm(layer: Any, value: Any, stores_sum: bool) -> Any:
    """Replaces `layer(value)`. `stores_sum` is required if `value` is materialized afterward."""
    if type(value) is not DeferredSum:
        return layer(value)
    forward = get_direct_forward(layer)
    # Reading a parametrized weight runs code, which must not run twice.
    if is_last_dim_norm(layer, forward) and "parametrizations" not in get_children(layer):
        centered = forward is _LAYER_NORM_FORWARD
        weight, bias, eps = layer.weight, layer.bias if centered else None, float(layer.eps)
        if results := block_ops.dropout_add_norm(
            *value.operands, weight, bias, eps, centered, stores_sum
        ):
            normed, value.result = results
            return normed
    return layer(materialize(value))


def call_module(method: RewrittenMethod, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces `module(*args, **kwargs)` for a child whose `forward` ends with dropout."""
    if method.replaces(get_overridden_method(get_direct_forward(module))):
        return method.function(module, *args, **kwargs)
    return module(*args, **kwargs)


def select_method(method: RewrittenMethod, bound_method: Any) -> Any:
    """Replaces `self.name` in a call of a method that ends with dropout."""
    if method.replaces(get_overridden_method(getattr(bound_method, "__func__", None))):
        return method.function.__get__(bound_method.__self__)
    return bound_method


def call_chunked(
    method: RewrittenMethod, apply_chunking: Function, bound_method: Any, size: int, *args: Any
) -> Any:
    """Replaces transformers' `apply_chunking_to_forward(bound_method, size, dim, *inputs)`."""
    if size == 0:
        return select_method(method, bound_method)(*args[1:])
    return apply_chunking(bound_method, size, *args)


def run_sequential(fused_indices: Mapping[int, bool], sequential: Sequential, input: Any) -> Any:
    """Replaces `Sequential.forward`. `fused_indices` maps the index of each activation that dropout
    follows to `saves_output`."""
    for index, module in enumerate(sequential):
        if type(input) is DeferredActivation:
            input = defer_dropout(fused_indices[index - 1], module, input)
        else:
            input = defer_activation(module, input) if index in fused_indices else module(input)
    return materialize(input)
