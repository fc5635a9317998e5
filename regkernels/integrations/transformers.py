"""Transforms for the residual blocks of transformers' vision models."""

from torch.nn import Module

from .._patching.overrides import get_qualified_name, get_source_class
from .._patching.transforms import ModuleTransform, register_transforms
from .blocks import (
    RewrittenBlock,
    get_rewriting_skip_reason,
    has_depth_layer,
    register_per_sample_classes,
)

# The modeling files whose blocks are tested against their unconverted forward.
SKIPPING_MODELS = (
    *("beit", "data2vec_vision", "pixio", "vitdet", "segformer"),
    *("convnext", "convnextv2"),
    *("dinov2", "dinov2_with_registers", "dinov3_vit", "dinov3_convnext"),
    *("swin", "swinv2", "donut_swin", "maskformer_swin"),
)


class SkippingLayer(RewrittenBlock):
    def should_skip_samples(self) -> bool:
        # Attention weights that the model returns must have every sample.
        config = getattr(getattr(self, "attention", None), "config", None)
        return super().should_skip_samples() and not getattr(config, "output_attentions", False)


def _is_transformers_block(module: Module) -> bool:
    return has_depth_layer(module) and (
        get_source_class(module).forward.__module__.startswith("transformers.")
    )


register_per_sample_classes(
    rf"transformers\.models\.\w+\.modeling_({'|'.join(SKIPPING_MODELS)})\.\w+",
    r"transformers\.activations\.\w+",
)
register_transforms(
    {
        get_qualified_name(Module): ModuleTransform(
            SkippingLayer, get_rewriting_skip_reason, _is_transformers_block, True
        )
    }
)
