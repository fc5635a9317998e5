"""Transforms for torchvision's layers and residual blocks."""

from torch import Tensor

from .._utils.checks import is_supported_tensor
from ..nn.depth import StochasticDepth
from ..nn.dropblock import DropBlock2d, DropBlock3d
from ..nn.skipping import ScaledUpdate
from .blocks import SkippingBlock, add_branch, register_per_sample_classes, register_restated_block
from .layers import register_layers


class SkippingCNBlock(SkippingBlock):
    """Applies the layer scale in the residual add."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.should_skip_samples() and is_supported_tensor(input)):
            return super().forward(input)
        return add_branch(
            input,
            lambda select: ScaledUpdate(self.block(select(input)), self.layer_scale.view(-1), 1),
            self.stochastic_depth,
        )


register_layers(
    {
        "torchvision.ops.drop_block.DropBlock2d": DropBlock2d,
        "torchvision.ops.drop_block.DropBlock3d": DropBlock3d,
        "torchvision.ops.stochastic_depth.StochasticDepth": StochasticDepth,
    }
)
register_restated_block(
    "torchvision.models.convnext.CNBlock", SkippingCNBlock, "block layer_scale stochastic_depth"
)
register_per_sample_classes(
    r"torchvision\.ops\.misc\.(MLP|Permute)",
    r"torchvision\.models\.swin_transformer\.(ShiftedWindowAttention|SwinTransformerBlock)(V2)?",
)
