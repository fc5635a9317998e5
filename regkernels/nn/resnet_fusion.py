"""Runs a ResNet's block with each DropBlock in the pass of the ReLU or residual add next to it.

The masks are those that the separate layers would sample. A compiled graph does not use this,
because Inductor fuses the layers itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Identity, Module, ReLU

from .._dispatch.operator import can_bypass_dispatcher
from .._torch_compat.module_calls import get_direct_forward
from .._torch_compat.modules import get_children
from .._utils.checks import is_supported_tensor, is_zero_rate
from ..backends import get_kernels
from ..backends.support import can_run_kernel
from ..ops.dropblock_add import dropblock_add_relu
from .dropblock import DropBlock2d

_KERNEL = "dropblock_add_relu"


class BlockLayout(NamedTuple):
    """The names of the children that a block's forward calls."""

    branch: list[str]  # in order, before the residual add
    activation: str  # after it


# Keyed by the qualified name of the forward method.
_LAYOUTS = {
    "torchvision.models.resnet.BasicBlock": "conv1 bn1 relu conv2 bn2 relu",
    "torchvision.models.resnet.Bottleneck": "conv1 bn1 relu conv2 bn2 relu conv3 bn3 relu",
    "timm.models.resnet.BasicBlock": "conv1 bn1 drop_block act1 aa conv2 bn2 se drop_path act2",
    "timm.models.resnet.Bottleneck": (
        "conv1 bn1 act1 conv2 bn2 drop_block act2 aa conv3 bn3 se drop_path act3"
    ),
}


def find_block_layout(forward: Callable[..., object]) -> BlockLayout | None:
    """Returns None unless `forward` is a known method that names the expected children."""
    class_name = f"{forward.__module__}.{forward.__qualname__}".removesuffix(".forward")
    if class_name not in _LAYOUTS:
        return None
    *branch, activation = _LAYOUTS[class_name].split()
    expected_names = tuple(dict.fromkeys([*branch, "downsample", activation]))
    is_known = forward.__code__.co_names == expected_names
    return BlockLayout(branch, activation) if is_known else None


def _runs_only(module: Module, module_class: type[Module]) -> bool:
    """Returns whether calling `module` runs the forward of `module_class`, and no hook."""
    return get_direct_forward(module) is module_class.forward


def _has_fused_kernels(device: torch.device) -> bool:
    return can_run_kernel(device, _KERNEL) and get_kernels(device, _KERNEL) is not None


def can_fuse_block(block: Any, x: Tensor) -> bool:
    return (
        can_bypass_dispatcher(x)
        and is_supported_tensor(x)
        and x.dim() == 4
        and all(
            layer.training and _runs_only(layer, DropBlock2d) and not is_zero_rate(layer.p)
            for layer in block.dropblocks.values()
        )
        # A norm that was fused into its convolution returns a tensor that is saved for backward.
        and not any(isinstance(getattr(block, name), Identity) for name in block.dropblocks)
        and _has_fused_kernels(x.device)
    )


def _add_shortcut(
    block: Any, activation: Module, out: Tensor, layer: DropBlock2d | None, x: Tensor
) -> Tensor:
    """`layer` is the DropBlock that remains to be applied to `out`, the end of the branch."""
    shortcut_layer = block.dropblocks["downsample"]
    # Sample before the shortcut runs, to use the generator in the same order as separate layers.
    mask = None if layer is None else layer.sample_mask(out)
    shortcut = x if block.downsample is None else block.downsample(x)
    is_alike = (shortcut.shape, shortcut.dtype) == (out.shape, out.dtype)
    if mask is not None:
        is_fusible = is_alike and mask.share_channels == shortcut_layer.share_channels
        if is_fusible and _runs_only(activation, ReLU):
            return dropblock_add_relu(out, shortcut, mask, shortcut_layer.sample_mask(out))
        out = mask.apply(out)
    if is_alike:
        return activation(shortcut_layer.apply_dropblock(shortcut, False, residual=out))
    return activation(out.add_(shortcut_layer(shortcut)))


def run_fused_block(block: Any, layout: BlockLayout, x: Tensor) -> Tensor:
    layers: dict[str, Any] = get_children(block.dropblocks)
    out, pending_layer = x, None
    for name in layout.branch:
        child = getattr(block, name)
        if child is None or _runs_only(child, Identity):
            continue
        if pending_layer is None:
            out = child(out)
        elif _runs_only(child, ReLU):
            out = pending_layer.apply_dropblock(out, pending_layer.inplace, relu=True)
        else:
            out = child(pending_layer(out))
        pending_layer = layers.get(name)
    return _add_shortcut(block, getattr(block, layout.activation), out, pending_layer, x)
