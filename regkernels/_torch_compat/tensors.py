"""Private PyTorch API: tensors, devices, autograd and pytrees."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .resolver import find_private, resolve_private

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload

_PENALTIES = "a multi-tensor penalty (elastic_net, elastic_net_grad_, regularize)"
_NESTED_INPUTS = "passing nested containers of tensors"

storages_overlap = resolve_private("torch._C._overlaps", "inplace=True")
get_view_base = resolve_private("torch.Tensor._base.__get__", "inplace=True")
assert_async = resolve_private("torch._assert_async", "checking tensor values on a GPU")
foreach_add_ = resolve_private("torch._foreach_add_", _PENALTIES)
foreach_mul = resolve_private("torch._foreach_mul", _PENALTIES)
foreach_mul_ = resolve_private("torch._foreach_mul_", _PENALTIES)
foreach_norm = resolve_private("torch._foreach_norm", _PENALTIES)
foreach_sign = resolve_private("torch._foreach_sign", _PENALTIES)
tree_flatten = resolve_private("torch.utils._pytree.tree_flatten", _NESTED_INPUTS)
tree_unflatten = resolve_private("torch.utils._pytree.tree_unflatten", _NESTED_INPUTS)
get_current_device_index = find_private("torch._C._cuda_getDevice", torch.cuda.current_device)

_DEFAULT_TORCH_FUNCTION = find_private("torch.Tensor.__torch_function__.__func__")
_DISABLED_TORCH_FUNCTION = find_private("torch._C._disabled_torch_function_impl")


def get_eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns `function.apply` without its `torch.func` support, which doubles the call's cost."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def overrides_torch_function(tensor: Tensor) -> bool:
    """Returns whether the class of `tensor` defines its own `__torch_function__`."""
    method = type(tensor).__torch_function__
    function = getattr(method, "__func__", method)
    return function is not _DEFAULT_TORCH_FUNCTION and function is not _DISABLED_TORCH_FUNCTION


class CausalSpec(NamedTuple):
    """A causal mask of `queries` rows and `keys` columns: query i attends to keys 0 to
    i + `diagonal`."""

    queries: int
    keys: int
    diagonal: int


def parse_causal_bias(mask: object) -> CausalSpec | None:
    """Returns the mask that a `CausalBias` represents, or None for any other object."""
    # The class is matched by name because importing it imports torch._dynamo.
    if not (isinstance(mask, Tensor) and type(mask).__name__ == "CausalBias"):
        return None
    if not hasattr(mask, "variant"):
        raise TypeError(
            "got the result of a tensor op on a CausalBias, which has no values;"
            " pass the CausalBias to attention unmodified"
        )
    bias: Any = mask
    is_lower_right = bias.variant.name == "LOWER_RIGHT"
    return CausalSpec(
        bias.seq_len_q, bias.seq_len_kv, (bias.seq_len_kv - bias.seq_len_q) * is_lower_right
    )
