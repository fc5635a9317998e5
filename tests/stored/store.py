"""Stores pickles and state dicts that later releases must load. Run it once for each release, with
that release installed:  python tests/stored/store.py

Each layer is pickled, with its state dict, an input, and its outputs in eval and in training.
"""

import copy
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn

import regkernels as rk


def create_small_resnet():
    block = timm.models.resnet.BasicBlock
    model = timm.models.ResNet(block, (1, 1, 1, 2), num_classes=2, channels=(2, 2, 4, 4))
    model.conv1 = nn.Conv2d(3, 64, 1, bias=False)
    return model


def ignore_inputs(module, inputs):
    """A hook that fixtures refer to by name."""


def create_scheduled_model():
    model = nn.Sequential(rk.nn.DropBlock2d(0.4, 3))
    scheduler = rk.nn.DropBlockScheduler(model, steps=4)
    scheduler.step()
    return model, scheduler


def create_pipeline():
    stages = rk.augment
    return stages.Compose(
        [
            stages.RandomResizedCrop(6),
            stages.RandomApply([stages.RandomAffine(20, interpolation="bilinear")]),
            stages.ColorJitter(0.3, 0.3, 0.3, 0.1),
            stages.Normalize(0.5, 0.25),
            stages.RandomErasing(),
            stages.MixUpOrCutMix(),
        ]
    )


def create_layers():
    images, rows, labels = torch.rand(4, 3, 8, 8), torch.rand(4, 5, 8), torch.tensor([0, 2, 1, 2])
    foreign_layers = nn.Sequential(
        nn.Dropout(0.2),
        nn.Dropout2d(0.2),
        nn.AlphaDropout(0.2),
        nn.FeatureAlphaDropout(0.2),
        torchvision.ops.DropBlock2d(0.2, 3),
        torchvision.ops.StochasticDepth(0.2, "row"),
        timm.layers.DropPath(0.2),
    )
    mixing = {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "mix_prob": 0.9, "switch_prob": 0.4}
    geometry = {"padding": 2, "flip": 0.5, "quarter_turns": True}
    erasing = {"erase_prob": 0.8, "erase_scale": (0.1, 0.3), "fill": "normal"}
    channels_last = {"memory_format": torch.channels_last, "dtype": torch.bfloat16}
    return [
        (rk.nn.ActivationDropout(0.2, "silu"), rows),
        (rk.nn.AlphaDropout(0.2), rows),
        (rk.nn.BatchAugment(0.5, 0.25, cutout=3, holes=2, **geometry, **mixing), images),
        (rk.nn.BatchAugment((0.5, 0.4, 0.3), cutmix_alpha=1.0, **erasing, **channels_last), images),
        (rk.nn.BatchAugment(mixup_alpha=0.4, per_sample=True), images),
        (rk.nn.CrossEntropyLoss(torch.rand(8), label_smoothing=0.1), rows[:, 0], labels),
        (rk.nn.CutMix(2.0, per_sample=True), images),
        (rk.nn.Cutout(3, 2, 0.5, prob=0.9), images),
        (rk.nn.Cutout(2, spatial_dims=3), images[:, :, None]),
        (rk.nn.DropBlock1d(0.2, 2), rows),
        (rk.nn.DropBlock2d(0.2, 3, share_channels=True, exact_rate=True), images),
        (rk.nn.DropBlock3d(0.2, 2), images[None]),
        (rk.nn.DropConnectLinear(8, 3, p=0.2, activation=torch.relu), rows),
        (rk.nn.DropPath(0.4), rows),
        (rk.nn.Dropout(0.2, shared_dims=(1,)), rows),
        (rk.nn.Dropout1d(0.2), rows),
        (rk.nn.Dropout2d(0.2), images),
        (rk.nn.Dropout3d(0.2), images),
        (rk.nn.DropoutAdd(0.2), rows, rows),
        (rk.nn.DropoutAddLayerNorm(8, 0.2), rows, rows),
        (rk.nn.DropoutAddRMSNorm(8, 0.2), rows, rows),
        (rk.nn.FeatureAlphaDropout(0.2), rows),
        (rk.nn.FractionalMaxPool2d(2, 5), images),
        (rk.nn.FractionalMaxPool3d(2, 2), images),
        (rk.nn.GaussianDropout(0.2), rows),
        (rk.nn.GaussianNoise(0.2), rows),
        (rk.nn.LockedDropout(0.2, batch_first=True), rows),
        (rk.nn.Mixup(0.4), images),
        (rk.nn.RandomErasing(0.9, fill=(1, 2, 3)), images),
        (rk.nn.StochasticDepth(0.4), rows),
        (rk.nn.StochasticPool2d(2), images),
        (rk.nn.StochasticResidual(nn.Linear(8, 8), 0.5), rows),
        (rk.nn.WeightDrop(nn.GRU(8, 3), p=0.3), rows),
        (rk.nn.WeightDrop(nn.Linear(8, 3), p=0.3), rows),
        (rk.nn.add_dropblock(create_small_resnet(), 0.3, 2), torch.rand(2, 3, 24, 24)),
        (rk.convert(foreign_layers), images),
        (rk.compat.MixUp(alpha=0.4, num_classes=3), images, labels),
        (rk.compat.CutMix(num_classes=3), images, labels),
        (rk.compat.TimmMixup(0.8, 1.0, mode="elem", num_classes=3), images, labels),
        (create_scheduled_model()[0], images),
        # Since 0.2.0.
        (rk.nn.ConcreteDropout(8), rows),
        (rk.nn.DropoutLinear(8, 3, p=0.2), rows),
        (rk.nn.FastDropoutLinear(8, 3), rows),
        (rk.nn.SpecAugment(time_width=3, freq_width=2), rows),
        (rk.nn.VariationalConv2d(3, 2, 3), images),
        (rk.nn.VariationalLinear(8, 3), rows),
        (rk.nn.WeightNoise(nn.Linear(8, 3), 0.1), rows),
        (create_pipeline(), images),
    ]


def compute_outputs(layer, inputs):
    results = []
    for training in False, True:
        if isinstance(layer, nn.Module):
            layer.train(training)
        torch.manual_seed(1)
        with torch.no_grad():
            results.append(layer(*inputs))
    return results


def main():
    torch.manual_seed(0)
    entries = [
        {
            "layer": layer,
            "inputs": inputs,
            "outputs": compute_outputs(copy.deepcopy(layer), inputs),
            "state_dict": layer.state_dict() if isinstance(layer, nn.Module) else None,
        }
        for layer, *inputs in create_layers()
    ]
    images, report, (model, scheduler) = torch.rand(2, 1, 4, 4), [], create_scheduled_model()
    rk.convert(nn.Dropout(), report=report.append)
    other_objects = {
        "mixed": rk.mixup(images),
        "mixed_with_mask": rk.cutmix(images, mask=images.long()),
        "conversion": report[0],
        "scheduled": (model, scheduler),
        "scheduler_state": scheduler.state_dict(),
    }
    path = Path(__file__).with_name(f"{rk.__version__}.pt")
    torch.save({"layers": entries, **other_objects}, path)
    print(path)


if __name__ == "__main__":
    main()
