"""Adds DropBlock to a ResNet at the positions that Ghiasi et al. 2018 use.

Tools such as `convert_sync_batchnorm` and `fuse_modules` replace a block's batch norms, so the
DropBlock layers are not attached to those. The block's forward runs on a proxy that applies them,
unless resnet_fusion.py can fuse them with the block's other operations.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from .._patching.overrides import Model, check_model, patch_class
from .._utils.checks import check_fraction, check_integer
from .dropblock import DropBlock2d
from .resnet_fusion import BlockLayout, can_fuse_block, find_block_layout, run_fused_block


def _call_with_dropblock(child: Module | None, dropblock: Module, x: Tensor) -> Tensor:
    out = x if child is None else child(x)
    if not dropblock.training:
        return out
    # After a norm is fused away, `out` is a ReLU's output, which is saved for backward.
    return dropblock(out.clone() if isinstance(child, torch.nn.Identity) else out)


class BlockProxy:
    """Acts as `block`, with a DropBlock after each child that is named in `block.dropblocks`."""

    block_class: type | None = None

    def __init__(self, block: Module) -> None:
        self.proxied_block, self.block_class = block, type(block)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for a forward that calls super()
        return self.block_class or BlockProxy

    def __getattr__(self, name: str) -> object:
        value, dropblocks = getattr(self.proxied_block, name), self.proxied_block.dropblocks
        if hasattr(dropblocks, name):
            return functools.partial(_call_with_dropblock, value, getattr(dropblocks, name))
        return value


class BlockWithDropBlock(Module):
    """A mixin for a ResNet's residual block."""

    original_forward: ClassVar[Callable[[object, Tensor], Tensor]]
    block_layout: ClassVar[BlockLayout | None]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.original_forward = super().forward  # unbound; Dynamo cannot trace this lookup
        cls.block_layout = find_block_layout(cls.original_forward)

    def forward(self, x: Tensor) -> Tensor:
        if self.block_layout is not None and can_fuse_block(self, x):
            return run_fused_block(self, self.block_layout, x)
        return type(self).original_forward(BlockProxy(self), x)


class QuantizableResNetWithDropBlock(Module):
    """A mixin for torchvision's `QuantizableResNet`, which finds its blocks by exact class."""

    def fuse_model(self, is_qat: bool | None = None) -> None:
        super().fuse_model(is_qat)  # type: ignore[misc]
        blocks: list[Any] = [m for m in self.modules() if isinstance(m, BlockWithDropBlock)]
        for block in blocks:
            block.fuse_model(is_qat)


def _get_blocks(model: Module, group_name: str) -> list[Module]:
    blocks = list(getattr(model, group_name, ()))
    if not blocks or not all(hasattr(b, "bn2") and hasattr(b, "downsample") for b in blocks):
        raise TypeError(f"model must be a torchvision or timm ResNet, got {type(model).__name__}")
    if any(hasattr(block, "dropblocks") or hasattr(block.bn2, "dropblock") for block in blocks):
        raise ValueError("model already has DropBlock layers from add_dropblock")
    if any("forward" in vars(block) for block in blocks):
        raise ValueError(f"model.{group_name} must not have blocks whose forward was replaced")
    return blocks


def add_dropblock(
    model: Model,
    p: float = 0.1,
    block_size: int = 7,
    *,
    layer: Callable[..., Module] = DropBlock2d,
) -> Model:
    """Adds DropBlock to a torchvision or timm ResNet, in place, with no change to its state dict.

    In groups 3 and 4, a layer follows each convolution's batch norm and each skip connection. The
    rate is `p` in group 4 and `p / 4` in group 3. `layer(p, block_size, inplace)` constructs each
    layer. A block stores its layers in `dropblocks`, so they remain when its batch norms are
    replaced or fused. In training, each runs in the pass of the ReLU or residual add next to it.
    """
    check_model(model)
    p, block_size = check_fraction("p", p), check_integer("block_size", block_size, 1)
    for blocks, rate in (_get_blocks(model, "layer3"), p / 4), (_get_blocks(model, "layer4"), p):
        for block in blocks:
            # DropBlock commutes with the following ReLU. It can run in place, because batch norm
            # does not save its output for backward.
            norm_names = [name for name, _ in block.named_children() if re.fullmatch(r"bn\d", name)]
            layers = {name: layer(rate, block_size, True) for name in norm_names}
            layers["downsample"] = layer(rate, block_size, block.downsample is not None)
            block.dropblocks = torch.nn.ModuleDict(layers).train(block.training)
            patch_class(block, BlockWithDropBlock)
    if type(model).__name__ == "QuantizableResNet":
        patch_class(model, QuantizableResNetWithDropBlock)
    return model
