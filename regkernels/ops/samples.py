"""The images or masks of one pipeline call, in the form that the render kernels read."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _image_lists


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a CPU `tensor` to `device` asynchronously, using pinned memory for CUDA."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Samples(NamedTuple):
    """Samples T, C, H, W: one batched tensor, or a list of tensors of any heights and widths.

    A list's tensors are broadcast to `leading_shape`, which avoids creating a view of each.
    """

    items: Tensor | list[Tensor]
    leading_shape: tuple[int, ...] = ()  # (T, C) for a list

    def _broadcast_item(self, item: Tensor) -> Tensor:
        return item.expand(*self.leading_shape, *item.shape[-2:])

    @property
    def first(self) -> Tensor:
        """The batched tensor, or the first sample of the list."""
        return self.items if isinstance(self.items, Tensor) else self._broadcast_item(self.items[0])

    @property
    def base(self) -> Tensor:
        """The kernel's operand. For a list it has one element, so launch plans ignore the sizes."""
        items = self.items
        return items if isinstance(items, Tensor) else items[0].as_strided((1,) * 5, (1,) * 5)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Samples":
        """`function` must preserve shapes."""
        items = self.items
        items = function(items) if isinstance(items, Tensor) else list(map(function, items))
        return Samples(items, self.leading_shape)

    def unbind(self) -> Iterable[Tensor]:
        items = self.items
        return items if isinstance(items, Tensor) else map(self._broadcast_item, items)

    def select(self, indices: range) -> "Samples":
        items = self.items
        if len(indices) == (items.shape[0] if isinstance(items, Tensor) else len(items)):
            return self
        return Samples(items[indices.start : indices.stop], self.leading_shape)

    def build_layout_table(self) -> Tensor | None:
        """For a list, returns each tensor's byte offset from `base`, and its four strides."""
        if isinstance(self.items, Tensor):
            return None
        table = torch.empty(5 * len(self.items), dtype=torch.int64, device="cpu")
        _image_lists.write_layout_table(table, self.items)
        return copy_to_device(table, self.items[0].device)
