"""Stores converted models, reports, optimizer hooks and pipeline stages for later releases.

Run it once with each release installed:  python -m tests.stored.store_integrations
"""

import copy
from pathlib import Path

import peft
import timm
import torch
from timm.models import convnext, eva, swin_transformer, vision_transformer
from torch import nn
from torchvision.models import convnext as vision_convnext
from torchvision.models import swin_transformer as vision_swin

import regkernels as rk

from .custom_blocks import CustomBlock
from .store import compute_outputs, ignore_inputs


def make_blocks():
    tokens, maps, grids = torch.rand(6, 4, 8), torch.rand(6, 8, 4, 4), torch.rand(6, 4, 4, 8)
    swin_options = 8, 2, [2, 2], [0, 0], 1.0
    swin_v2 = vision_swin.SwinTransformerBlockV2(*swin_options, stochastic_depth_prob=0.4)
    timm_swin = swin_transformer.SwinTransformerBlock(
        8, (4, 4), num_heads=2, window_size=2, drop_path=0.4
    )
    blocks = {
        "timm_vit": (vision_transformer.Block(8, 2, drop_path=0.4), tokens),
        "timm_convnext": (convnext.ConvNeXtBlock(8, ls_init_value=1.0, drop_path=0.4), maps),
        "timm_swin": (timm_swin, grids),
        "vision_convnext": (vision_convnext.CNBlock(8, 1.0, 0.4), maps),
        "vision_swin": (
            vision_swin.SwinTransformerBlock(*swin_options, stochastic_depth_prob=0.4),
            grids,
        ),
        "vision_swin_v2": (swin_v2, grids),
    }
    return {name: (rk.convert(block, skip_dropped=True), x) for name, (block, x) in blocks.items()}


def make_traced_layer_with_hook():
    model = nn.Sequential(nn.Linear(8, 8), rk.nn.Dropout(0.3))
    model[1].register_forward_pre_hook(ignore_inputs)
    return torch.fx.symbolic_trace(model)


def make_stages():
    stages = rk.augment
    return [
        stages.AutoAugment(),
        stages.CenterCrop(6),
        stages.CutMix(),
        stages.Cutout(3),
        stages.ElasticTransform(10.0, 2.0),
        stages.Grayscale(3),
        stages.MixUp(),
        stages.Pad(2, padding_mode="reflect"),
        stages.RandAugment(),
        stages.RandomAdjustSharpness(2.0),
        stages.RandomAutocontrast(),
        stages.RandomChoice([stages.RandomInvert(), stages.RandomSolarize(0.5)]),
        stages.RandomCrop(6, padding=1),
        stages.RandomEqualize(),
        stages.RandomGrayscale(0.5),
        stages.RandomHorizontalFlip(),
        stages.RandomPerspective(),
        stages.RandomPosterize(4),
        stages.RandomQuarterTurns(),
        stages.RandomRotation(20),
        stages.RandomVerticalFlip(),
        stages.Resize(5),
        stages.ToDtype(torch.bfloat16, scale=True),
        stages.TrivialAugmentWide(),
        # Since 0.3.0.
        stages.AugMix(),
        stages.GaussianBlur(3),
        stages.GaussianNoise(),
        stages.RGB(),
        stages.RandomChannelPermutation(),
        stages.RandomPhotometricDistort(),
        stages.RandomResize(4, 7),
        stages.RandomShortestSize([5, 6]),
        stages.RandomZoomOut(side_range=(1.0, 1.5)),
        stages.ScaleJitter((6, 6), (0.5, 1.5)),
    ]


def make_box_stages():
    stages = rk.augment
    return [
        stages.RandomIoUCrop(),
        stages.ClampBoundingBoxes(),
        stages.ConvertBoundingBoxFormat("XYXY"),
        stages.SanitizeBoundingBoxes(),
    ]


def make_timm_pipeline():
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.5, "re_mode": "pixel"}
    transform = timm.data.create_transform(6, is_training=True, **options)
    return rk.augment.Compose(transform)


def make_fused_blocks():
    tokens = torch.rand(6, 4, 8)
    blocks = {
        "post_norm": nn.TransformerEncoderLayer(8, 2, 8, 0.3, batch_first=True),
        "pre_norm": nn.TransformerEncoderLayer(8, 2, 8, 0.3, "gelu", norm_first=True),
        "sequential": nn.Sequential(nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 8)),
        "timm_eva": eva.EvaBlock(8, 2, drop_path=0.4),
        "custom": CustomBlock(),
    }
    return {name: (rk.convert(one, skip_dropped=True), tokens) for name, one in blocks.items()}


def make_layers():
    rows, images = torch.rand(4, 8), torch.rand(4, 3, 8, 8)
    config = peft.LoraConfig(r=2, lora_dropout=0.3, target_modules=["0"], init_lora_weights=False)
    lora = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(8, 8)))
    return {
        **make_blocks(),
        **make_fused_blocks(),
        "timm_pipeline": (make_timm_pipeline(), (images * 255).byte()),
        "lora": (rk.convert(lora), rows),
        "timm_dropblock": (rk.convert(timm.layers.DropBlock2d(0.2, 3)), images),
        "traced": (make_traced_layer_with_hook(), rows),
        "random_erasing": (rk.compat.RandomErasing(0.9, mode="pixel", device="cpu"), images),
        **{type(stage).__name__: (rk.augment.Compose([stage]), images) for stage in make_stages()},
    }


def make_regularized_optimizer():
    weight = torch.tensor([[3.0, -4.0]], requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1.0)
    return optimizer, rk.regularize(optimizer, l1=0.5, l2=0.25, noise=0.125, max_norm=9.0)


def make_scheduled_model():
    model = rk.convert(nn.Sequential(nn.Dropout(0.4), timm.layers.DropPath(0.2)))
    scheduler = rk.nn.RateScheduler(model, steps=4)
    scheduler.step()
    return model, scheduler


def main():
    torch.manual_seed(0)
    entries = {
        name: {
            "layer": layer,
            "input": x,
            "outputs": compute_outputs(copy.deepcopy(layer), [x.clone()]),
        }
        for name, (layer, x) in make_layers().items()
    }
    explanation = rk.explain(nn.Sequential(nn.Dropout(0.25)), torch.rand(2, 8))
    stored = {
        "layers": entries,
        "explanation": explanation,
        "regularized": make_regularized_optimizer(),
        "scheduled": make_scheduled_model(),
        "box_stages": make_box_stages(),
    }
    path = Path(__file__).with_name(f"integrations-{rk.__version__}.pt")
    torch.save(stored, path)
    print(path)


if __name__ == "__main__":
    main()
