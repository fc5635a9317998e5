"""Module attributes, such as `Dropout.p` and `MultiheadAttention.dropout`, that follow a schedule.

In eager mode and during export, a scheduled attribute reads as a Python float, so any code can use
it. A compiled graph would be specialized on that float, and a CUDA graph would record it. While
either is being built, the attribute therefore reads as a `ScheduledRate`, which redirects PyTorch's
dropout functions to ops that read the rate from a tensor on every run.
"""

import numbers
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .._patching.overrides import AttributeOverride, get_patches, patch_class, unpatch_class
from .._torch_compat.modes import is_exporting
from .._torch_compat.modules import has_cuda_context
from .._utils.dtypes import get_float64_device
from ..ops.attention import scaled_dot_product_attention
from ..ops.dropout import dropout
from ..ops.noise import alpha_dropout

# Skipping dropped samples needs a static batch size in a compiled graph. That size is computed from
# the largest of these values that the factor has reached, so there is at most one graph for each.
_FACTOR_LOWER_BOUNDS = 0.0, 0.5, 0.9, 1.0

_STORAGE_PREFIX = "_scheduled_"


def is_capturing_cuda_graph() -> bool:
    return (
        not torch.compiler.is_dynamo_compiling()
        and torch.cuda.is_initialized()
        and torch.cuda.is_current_stream_capturing()
    )


class ScheduleFactor:
    """The current multiplier of a schedule, as a float and as a tensor on each device in use.

    The tensors are not buffers, because `AveragedModel` would average and `half()` round them.
    """

    def __init__(self, value: float, device: torch.device | None = None) -> None:
        self._tensors: dict[torch.device, Tensor] = {}
        self.set_value(value)
        self.set_device(device or torch.device("cpu"))

    def set_value(self, value: float) -> None:
        self.value = value
        self.lower_bound_index = sum(value >= bound for bound in _FACTOR_LOWER_BOUNDS[1:])
        for tensor in self._tensors.values():
            tensor.fill_(value)

    def set_device(self, device: torch.device) -> None:
        """Selects the tensor that compiled graphs read."""
        self.tensor = self._get_or_create_tensor(device)

    def _get_or_create_tensor(self, device: torch.device) -> Tensor:
        device = torch.device("cpu") if device.type == "meta" else get_float64_device(device)
        if device not in self._tensors:
            with torch.inference_mode(False):
                tensor = torch.full((), self.value, dtype=torch.float64, device=device)
            self._tensors[device] = tensor
        return self._tensors[device]

    def prepare_for_capture(self) -> None:
        """Allocates the current GPU's tensor. A graph that did so would reset it on each replay."""
        if torch.cuda.is_initialized() and has_cuda_context(index := torch.cuda.current_device()):
            self._get_or_create_tensor(torch.device("cuda", index))

    def get_tensor(self) -> Tensor:
        if not is_capturing_cuda_graph():
            return self.tensor
        device = torch.device("cuda", torch.cuda.current_device())
        if device not in self._tensors:
            raise RuntimeError(
                f"the scheduled rate is not on {device} yet; run the model once before capturing it"
            )
        return self._tensors[device]

    def __reduce__(self) -> tuple[object, ...]:
        return ScheduleFactor, (self.value,)

    def __deepcopy__(self, memo: dict[int, object]) -> "ScheduleFactor":
        """A copy of the model, such as an `AveragedModel`, follows the same schedule."""
        return self


def _define_comparison(compare: Callable[[float, Any], bool]) -> Callable[..., bool]:
    def method(self: "ScheduledRate", other: Any) -> bool:
        # Tests such as `p > 0` and `p > 1` must select a branch that is valid for every step.
        is_range_check = other == 0 or (other == 1 and self.target < 1)
        return compare(self.target if is_range_check else float(self), other)

    return method


def _define_arithmetic(function: Callable[[float, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: function(float(self), other)


class ScheduledRate:
    """The rate `target * factor`, for code that is being compiled or captured in a CUDA graph.

    Any use other than as the rate of a dropout or attention function converts it to a float. That
    is correct under `torch.compile`, which may recompile, and an error during CUDA graph capture.
    """

    def __init__(self, target: float, factor: ScheduleFactor) -> None:
        self.target, self.factor = target, factor

    def to_rate_tensor(self) -> Tensor:
        return self.factor.get_tensor() * self.target

    def get_lower_bound(self) -> float:
        """Returns a rate that is at most this one whenever the graph being built runs."""
        if is_capturing_cuda_graph():
            return 0.0
        return self.target * _FACTOR_LOWER_BOUNDS[self.factor.lower_bound_index]

    def __float__(self) -> float:
        if is_capturing_cuda_graph():
            raise RuntimeError(
                "a CUDA graph cannot follow a scheduled rate that is used as a Python number; pass"
                " RateScheduler a list of layers that omits this module"
            )
        return self.target * self.factor.value

    def __bool__(self) -> bool:
        return self.target != 0

    __eq__, __ne__ = _define_comparison(operator.eq), _define_comparison(operator.ne)
    __lt__, __le__ = _define_comparison(operator.lt), _define_comparison(operator.le)
    __gt__, __ge__ = _define_comparison(operator.gt), _define_comparison(operator.ge)
    __hash__ = object.__hash__
    __add__ = __radd__ = _define_arithmetic(operator.add)
    __mul__ = __rmul__ = _define_arithmetic(operator.mul)
    __sub__ = _define_arithmetic(operator.sub)
    __rsub__ = _define_arithmetic(lambda rate, other: other - rate)
    __truediv__ = _define_arithmetic(operator.truediv)
    __rtruediv__ = _define_arithmetic(lambda rate, other: other / rate)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        name, kwargs = f"{func.__name__}", dict(kwargs or {})
        if name == "multi_head_attention_forward":
            return _inlinable_multi_head_attention(*args, **kwargs)
        convert: Callable[[ScheduledRate], object] = float
        if name == "scaled_dot_product_attention":
            func, convert = scaled_dot_product_attention, ScheduledRate.to_rate_tensor
        elif name in _DROPOUT_VARIANTS:
            return _DROPOUT_VARIANTS[name].apply(*args, **kwargs)  # type: ignore[arg-type]
        args = [convert(value) if isinstance(value, cls) else value for value in args]
        for key, value in list(kwargs.items()):
            kwargs[key] = convert(value) if isinstance(value, cls) else value
        return func(*args, **kwargs)


numbers.Real.register(ScheduledRate)

# Dynamo records the original as one node. It traces into this copy, which calls dropout or SDPA.
_inlinable_multi_head_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F),
    argdefs=F.multi_head_attention_forward.__defaults__,
)


class _DropoutVariant(NamedTuple):
    op: Callable[..., Tensor]
    # Maps the input's rank to the first of the trailing dimensions that share the mask.
    get_first_shared_dim: Callable[[int], int]
    inplace: bool = False

    def apply(
        self,
        input: Tensor,
        p: ScheduledRate,
        training: bool | None = None,
        inplace: bool = False,
        train: bool | None = None,
    ) -> Tensor:
        if training is None:  # F.alpha_dropout defaults to False; torch.dropout calls it `train`
            training = self.op is dropout if train is None else train
        shared_dims = tuple(range(self.get_first_shared_dim(input.dim()), input.dim()))
        rate = p.to_rate_tensor()
        return self.op(input, rate, training, inplace or self.inplace, shared_dims=shared_dims)


# Dynamo passes `__torch_function__` the functions of torch.nn.functional, and eager mode passes the
# torch.* functions that those call.
_DROPOUT_VARIANTS = {
    "dropout": _DropoutVariant(dropout, lambda rank: rank),
    "dropout1d": _DropoutVariant(dropout, lambda rank: rank - 1),
    "dropout2d": _DropoutVariant(dropout, lambda rank: 2),
    "dropout3d": _DropoutVariant(dropout, lambda rank: 2 if rank == 5 else 1),
    "feature_dropout": _DropoutVariant(dropout, lambda rank: 2),
    "alpha_dropout": _DropoutVariant(alpha_dropout, lambda rank: rank),
    "feature_alpha_dropout": _DropoutVariant(alpha_dropout, lambda rank: 2),
}
_DROPOUT_VARIANTS |= {
    f"{name}_": variant._replace(inplace=True) for name, variant in _DROPOUT_VARIANTS.items()
}


def to_op_rate(p: float | Tensor | ScheduledRate) -> float | Tensor:
    """Converts the value of a rate attribute to a type that every op accepts."""
    return p.to_rate_tensor() if isinstance(p, ScheduledRate) else p


def _read_rate(module: Module, name: str) -> float | ScheduledRate:
    rate: ScheduledRate = getattr(module, _STORAGE_PREFIX + name)
    if rate.target == 0:
        return 0.0
    if not is_exporting():
        if torch.compiler.is_dynamo_compiling() or is_capturing_cuda_graph():
            return rate
        rate.factor.prepare_for_capture()
    return rate.target * rate.factor.value


def _assign_rate(module: Module, name: str, value: object) -> None:
    """An assignment takes effect, and removes the attribute from its schedule."""
    unpatch_class(module, AttributeOverride(name, _read_rate, _assign_rate))
    del vars(module)[_STORAGE_PREFIX + name]
    setattr(module, name, value)


def get_scheduled_rates(module: Module) -> dict[str, ScheduledRate]:
    """Returns the module's scheduled attributes by name."""
    overrides = [patch for patch in get_patches(module) if isinstance(patch, AttributeOverride)]
    names = [patch.name for patch in overrides if patch.getter is _read_rate]
    return {name: vars(module)[_STORAGE_PREFIX + name] for name in names}


def schedule_rate(module: Module, name: str, rate: ScheduledRate) -> None:
    """Makes the attribute `name` of `module` follow `rate`, in place of any earlier schedule."""
    if name not in get_scheduled_rates(module):
        vars(module).pop(name, None)
        patch_class(module, AttributeOverride(name, _read_rate, _assign_rate))
    vars(module)[_STORAGE_PREFIX + name] = rate


def unschedule_rates(module: Module) -> None:
    """Replaces each scheduled attribute of `module` with its target, as a plain float."""
    for name, rate in get_scheduled_rates(module).items():
        setattr(module, name, rate.target)
