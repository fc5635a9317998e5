"""Private PyTorch API: base classes for layers that opt out of a `torch.nn.Module` default."""

from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
from torch import Tensor


def require_forward_call(module: torch.nn.Module, inputs: object) -> None:
    """A forward pre-hook that does nothing. Pickles reference it by name."""


class NoTransformerFastPath(torch.nn.Module):
    """Base class for a layer whose eval output differs from that of its PyTorch base class.

    In inference, `torch.nn.TransformerEncoderLayer` passes its children's weights to a fused kernel
    without calling their `forward`, unless one of them has a forward hook. This class adds one.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_forward_pre_hook(require_forward_call)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if require_forward_call not in self._forward_pre_hooks.values():  # pickled before 0.3.0
            self.register_forward_pre_hook(require_forward_call)


class FullPrecisionParameter(torch.nn.Module):
    """Base class for a layer with one parameter that casts to a 16-bit dtype leave in float32."""

    full_precision_parameter: ClassVar[str]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        parameter = cast(Tensor, getattr(self, self.full_precision_parameter))
        grad = parameter.grad if parameter.is_leaf else None

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_narrowed = result.dtype != tensor.dtype and result.element_size() < 4
            if is_narrowed and (tensor is parameter or tensor is grad):
                return tensor.to(result.device, torch.float32)
            return result

        return super()._apply(convert, recurse)
