"""Argument validation that several ops share.

Checks on tensor operands read only metadata. Checks on scalar and sequence arguments also accept
NumPy values, tensors and any `Sequence`, and return Python values: callers must use the result.
"""

import math
import numbers
import operator
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar, cast

import torch
from torch import Tensor

from .._torch_compat.tensors import (
    get_view_base,
    overrides_torch_function,
    parse_causal_bias,
    storages_overlap,
)
from .call_recorder import prevent_replay, record_call
from .dtypes import get_float64_device
from .plan_cache import record_data_read
from .types import Rate

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Operand = TypeVar("Operand", Tensor, Tensor | None)

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
IMAGE_DTYPES = (*FLOAT_DTYPES, torch.uint8)
INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

MAX_RANK = 12  # Must equal kMaxRank in csrc/core.


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    """Returns whether `value` is a DTensor, without importing that class, which takes seconds."""
    return type(value) is not Tensor and hasattr(type(value), "device_mesh")


def is_supported_tensor(x: Tensor, dtypes: Container[torch.dtype] = FLOAT_DTYPES) -> bool:
    """Returns whether the kernels accept `x`: a strided tensor that is not a subclass."""
    return (
        (type(x) is Tensor or type(x) is torch.nn.Parameter)
        and x.dtype in dtypes
        and x.layout is torch.strided
        and not x.is_nested
        and x.ndim <= MAX_RANK
    )


def check_tensor(name: str, value: object, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> Tensor:
    if type(value) is not Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if is_dtensor(value):
            raise TypeError(
                f"{name} must not be a DTensor for this op, got placements {value.placements}; pass"
                " its full_tensor(), or its to_local() if only the batch dimension is sharded"
            )
        if parse_causal_bias(value) is not None:
            raise TypeError(f"{name} must not be a CausalBias, which is valid only as attn_mask")
    if value.dtype not in dtypes:
        allowed = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must have one of the dtypes {allowed}, got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        layout = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense strided tensor, got {layout}")
    if value.ndim > MAX_RANK:
        raise ValueError(f"{name} must have at most {MAX_RANK} dimensions, got {value.ndim}")
    return value


def check_shape_and_device(
    name: str,
    value: object,
    shape: Sequence[int],
    device: torch.device,
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES,
) -> None:
    """Checks a tensor whose `shape` and `device` are determined by the op's main input."""
    value = check_tensor(name, value, dtypes)
    if value.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")
    if value.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, got {value.device}")


def check_broadcastable(name: str, value: object, x: Tensor) -> None:
    """Checks that `value` is a tensor on `x.device` that can be expanded to `x.shape`."""
    value = check_tensor(name, value)
    if value.dim() > x.dim() or any(
        size != 1 and size != x_size
        for size, x_size in zip(value.shape, x.shape[x.dim() - value.dim() :], strict=True)
    ):
        raise ValueError(f"{name} must broadcast to {tuple(x.shape)}, got {tuple(value.shape)}")
    check_shape_and_device(name, value, value.shape, x.device)


def get_autocast_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype that autocast gives `x` as an operand of a matrix multiplication."""
    device_type = "cpu" if x.is_cpu else x.device.type
    is_cast = (
        x.dtype in FLOAT_DTYPES[:3]
        and device_type != "meta"
        and torch.is_autocast_enabled(device_type)
    )
    return torch.get_autocast_dtype(device_type) if is_cast else x.dtype


def cast_for_autocast(value: Operand) -> Operand:
    if isinstance(value, Tensor) and (dtype := get_autocast_dtype(value)) != value.dtype:
        return value.to(dtype)
    return value


def check_plain_weight(name: str, value: Tensor) -> None:
    """Rejects subclasses such as quantized weights, whose storage need not contain their values."""
    if overrides_torch_function(value):
        raise TypeError(
            f"{name} must be a plain tensor, got a {type(value).__name__}, which overrides"
            " __torch_function__; use as_subclass(torch.Tensor) if its storage contains its values"
        )


def check_linear_operands(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES
) -> None:
    """Checks the operands of `F.linear`. `dtypes` applies to `weight`, and not to `x`."""
    check_tensor("x", x)
    check_plain_weight("weight", check_tensor("weight", weight))
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    if weight.dim() != 2:
        raise ValueError(
            f"weight must have shape (out_features, in_features), got {tuple(weight.shape)}"
        )
    check_shape_and_device("weight", weight, (weight.shape[0], x.shape[-1]), x.device, dtypes)
    if bias is not None:
        check_shape_and_device("bias", bias, weight.shape[:1], x.device, (weight.dtype,))


def check_choice(name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def check_no_grad(name: str, value: Tensor) -> None:
    if value.requires_grad:
        raise ValueError(f"{name} must not require grad, as no gradient flows to it; detach it")


def to_python_value(name: str, value: object) -> Any:
    """Converts a NumPy scalar or a 0-d array or tensor to a Python scalar, and any other array,
    tensor or non-string `Sequence` to a tuple, recursively. Returns other values unchanged."""
    if value is None or type(value) in (int, float, bool) or isinstance(value, str | bytes):
        return value
    if isinstance(value, Tensor):
        check_no_grad(name, value)
        record_data_read()
        value = value.tolist()
    elif not isinstance(value, tuple | list) and hasattr(type(value), "tolist"):
        value = cast(Any, value).tolist()
    if isinstance(value, Sequence):
        return tuple([to_python_value(name, item) for item in value])
    return value


def check_number(name: str, value: object) -> float:
    if type(value) is float:
        return value
    number = to_python_value(name, value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(number)


def check_fraction(name: str, value: object) -> float:
    number = check_number(name, value)
    if not 0.0 <= number <= 1.0:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")
    return number


def check_positive(name: str, value: object) -> float:
    number = check_number(name, value)
    if not 0.0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return number


def check_nonnegative(name: str, value: object) -> float:
    number = check_number(name, value)
    if not 0.0 <= number < math.inf:
        raise ValueError(f"{name} must be at least 0 and finite, got {value}")
    return number


def check_finite(name: str, value: object) -> float:
    number = check_number(name, value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return number


def check_interval(
    name: str, value: object, check_bound: Callable[[str, object], float]
) -> tuple[float, float]:
    bounds = to_python_value(name, value)
    if not isinstance(bounds, tuple) or len(bounds) != 2:
        raise TypeError(f"{name} must be a pair (min, max), got {value!r}")
    min_value, max_value = check_bound(name, bounds[0]), check_bound(name, bounds[1])
    if min_value > max_value:
        raise ValueError(f"{name} must be in ascending order, got {value}")
    return min_value, max_value


def check_per_channel(
    name: str, value: object, channel_count: int | None = None
) -> tuple[object, ...]:
    """Returns a tuple with one value, or with one value per channel."""
    values = to_python_value(name, value)
    values = values if isinstance(values, tuple) else (values,)
    # Not `in`: Dynamo on torch 2.11 never finds a number in a tuple that has a symbolic size.
    count = len(values)
    if count == 0 or (count != 1 and channel_count is not None and count != channel_count):
        raise ValueError(
            f"{name} must be one number or one for each of {channel_count or 'the'} channels,"
            f" got {value}"
        )
    return values


def check_probability(p: object, name: str = "p") -> Rate:
    """Accepts a number in [0, 1], or a one-element tensor, which the kernels clamp to [0, 1]."""
    if type(p) is float and 0.0 <= p <= 1.0:
        return p
    if not isinstance(p, Tensor):
        # A scheduled rate provides a tensor during graph capture, so that it is not a constant.
        return p.to_rate_tensor() if hasattr(p, "to_rate_tensor") else check_fraction(name, p)
    check_tensor(name, p)
    check_no_grad(name, p)
    if p.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {tuple(p.shape)}")
    return p


def is_zero_rate(p: Rate) -> bool:
    """Returns whether `p` is the number 0. A tensor is never read, to avoid synchronization."""
    return (type(p) is float or not isinstance(p, Tensor)) and p == 0.0


def copy_rate(p: Rate, device: torch.device) -> Rate:
    """Copies a tensor `p` to a float64 scalar, so that an update before backward has no effect."""
    if type(p) is float or not isinstance(p, Tensor):
        return p
    return p.reshape(()).to(
        get_float64_device(device), torch.float64, non_blocking=p.is_cpu, copy=True
    )


def check_integer(
    name: str, value: object, min_value: int | None = None, max_value: int = 2**62
) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        integer = cast(int, value)
    else:
        number = to_python_value(name, value)
        if isinstance(number, bool) or not isinstance(number, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        integer = operator.index(number)
    if min_value is not None and integer < min_value:
        raise ValueError(f"{name} must be at least {min_value}, got {value}")
    if integer > max_value:
        raise ValueError(f"{name} must be at most {max_value}, got {value}")
    return integer


def check_per_axis(
    name: str, value: object, axis_count: int, min_value: int = 1
) -> tuple[int, ...]:
    """Returns one integer per axis, from one integer or a sequence of `axis_count` integers."""
    values = to_python_value(name, value)
    if not isinstance(values, tuple):
        return (check_integer(name, values, min_value),) * axis_count
    if len(values) != axis_count:
        raise ValueError(
            f"{name} must be one integer or {axis_count}, one for each axis, got {value}"
        )
    return tuple([check_integer(name, item, min_value) for item in values])


def check_shape_argument(value: object) -> tuple[int, ...]:
    sizes = value if isinstance(value, tuple | list) else to_python_value("shape", value)
    if not isinstance(sizes, tuple | list):
        raise TypeError(f"shape must be a sequence of integers, got {value!r}")
    if len(sizes) > MAX_RANK:
        raise ValueError(f"shape must have at most {MAX_RANK} dimensions, got {len(sizes)}")
    return tuple(check_integer("shape", size, 0) for size in sizes)


def check_dims(name: str, value: object, rank: int) -> tuple[int, ...]:
    """Returns distinct dimension indices, with negative indices wrapped to [0, `rank`)."""
    dims = value if isinstance(value, tuple | list) else to_python_value(name, value)
    wrapped: tuple[int, ...] = ()
    for dim in dims if isinstance(dims, tuple | list) else [dims]:
        dim = dim if type(dim) is int else check_integer(name, dim)
        if not -rank <= dim < rank:
            raise ValueError(f"{name} must be dimensions of a {rank}-D input, got {value}")
        if dim % rank in wrapped:
            raise ValueError(f"{name} must not repeat a dimension, got {value}")
        wrapped += (dim % rank,)
    return wrapped


def count_spatial_dims(name: str, sizes: Sequence[int]) -> int:
    if not 3 <= len(sizes) <= 5:
        raise ValueError(
            f"{name} must have dimensions N, C and 1 to 3 spatial axes, got {tuple(sizes)}"
        )
    return len(sizes) - 2


def check_writable(x: Tensor) -> None:
    """Raises ValueError for an in-place write that PyTorch would reject too late, or not at all."""
    if not torch.compiler.is_compiling():
        record_call(_check_writable, x)


def _check_writable(x: Tensor) -> None:
    if x.requires_grad and torch.is_grad_enabled():
        base = get_view_base(x)
        if x.is_leaf or (base is not None and base.is_leaf):
            raise ValueError("inplace=True cannot overwrite a leaf that requires grad, or its view")
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("inplace=True cannot overwrite an inference tensor outside inference mode")
    if x.is_contiguous():
        return
    extent = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < extent:
            raise ValueError(
                "inplace=True requires an input whose elements do not share memory, "
                f"got shape {tuple(x.shape)} with strides {x.stride()}"
            )
        extent += stride * (size - 1)


def may_overlap(x: Tensor, other: Tensor) -> bool:
    """Returns whether an in-place write to `x` could modify `other` before a kernel reads it."""
    if torch.compiler.is_compiling():
        return False
    prevent_replay("it depends on whether two tensors share memory")
    return storages_overlap(x, other)
