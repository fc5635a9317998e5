"""The base class of the layers that apply a random regularizer in training."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._patching.overrides import raise_not_scriptable
from .._torch_compat.modes import is_exporting
from .._utils.checks import is_supported_tensor


def to_name_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


class DropLayer(torch.nn.Module):
    """A layer that is random in training mode, usually with a drop rate `p`.

    `forward` must pass the rate through `to_op_rate`, in case a `RateScheduler` controls it.
    """

    p: float | Tensor
    # Set by rk.convert. Where the original layer interprets an input differently, it is followed.
    converted = False

    __prepare_scriptable__ = raise_not_scriptable

    def should_fall_back(self, x: Tensor) -> bool:
        """Returns whether a converted layer must run the original class's forward on `x`."""
        return self.converted and (is_exporting() or not is_supported_tensor(x))

    def call_original_forward(self, x: Tensor) -> Tensor:
        """The original class follows this one in the MRO of a converted layer."""
        return super().forward(x)

    def format_attributes(self, *names: str, **defaults: object) -> str:
        """Formats `names`, and the attributes that differ from `defaults`, for `extra_repr`."""
        changed_names = [name for name, value in defaults.items() if getattr(self, name) != value]
        return ", ".join(f"{name}={getattr(self, name)}" for name in (*names, *changed_names))
