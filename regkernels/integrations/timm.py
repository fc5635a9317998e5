"""Transforms for timm's layers and residual blocks."""

from torch import Tensor
from torch.nn import Module

from .._utils.checks import is_supported_tensor
from ..nn.depth import DropPath
from ..nn.skipping import ScaledUpdate, SelectSamples
from .blocks import SkippingBlock, add_branch, register_per_sample_classes, register_restated_block
from .layers import register_layers
from .timm_dropblock import TimmDropBlock

# The modules of `timm.models` whose blocks are tested against their unconverted forward.
SKIPPING_MODELS = (
    *("vision_transformer", "vision_transformer_relpos", "vision_transformer_sam", "beit", "eva"),
    *("swin_transformer", "swin_transformer_v2", "swin_transformer_v2_cr"),
    *("convnext", "convit", "gcvit", "mlp_mixer", "nest", "pvt_v2", "twins", "volo"),
)


class SkippingConvNeXtBlock(SkippingBlock):
    """Applies the layer scale in the residual add."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.should_skip_samples() and is_supported_tensor(x)):
            return super().forward(x)

        def compute_branch(select: SelectSamples) -> ScaledUpdate:
            features = self.conv_dw(select(x))
            if self.use_conv_mlp:
                out = self.mlp(self.norm(features))
            else:
                out = self.mlp(self.norm(features.movedim(1, -1))).movedim(-1, 1)
            return ScaledUpdate(out, self.gamma, 1)

        return add_branch(self.shortcut(x), compute_branch, self.drop_path)


def _get_dropblock_skip_reason(layer: Module, base_class: type[Module]) -> str | None:
    if hasattr(layer, "couple_channels"):
        return None
    return "this version of timm samples blocks from a different distribution"


register_layers({"timm.layers.drop.DropPath": DropPath})
register_layers({"timm.layers.drop.DropBlock2d": TimmDropBlock}, _get_dropblock_skip_reason)
register_restated_block(
    "timm.models.convnext.ConvNeXtBlock",
    SkippingConvNeXtBlock,
    "conv_dw drop_path gamma mlp mul norm permute reshape shortcut use_conv_mlp",
)
register_per_sample_classes(
    r"timm\.layers\.(activations(_me)?|norm|mlp|grn|layer_scale|(conv|pool)2d_same)\.\w+",
    r"timm\.layers\.(attention|pos_embed_rel)\.\w+",
    rf"timm\.models\.({'|'.join(SKIPPING_MODELS)})\.\w+",
)
