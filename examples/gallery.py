"""Generates docs/gallery.png and docs/stages.png, which show each op and stage on an image.

The photographs come with scikit-learn. china.jpg is by danielbuechele and flower.jpg by vultilion,
both under CC BY 2.0.
"""

from pathlib import Path

import torch
from matplotlib import pyplot
from sklearn.datasets import load_sample_images
from torch import Tensor

import regkernels as rk
from regkernels import augment as A

IMAGE_SIZE = 96


def load_images() -> Tensor:
    images = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    square = images.permute(0, 3, 1, 2)[..., 100:527] / 255
    return torch.nn.functional.interpolate(square, IMAGE_SIZE, mode="area").contiguous()


def apply_ops(x: Tensor) -> dict[str, Tensor]:
    perm, key = torch.tensor([1, 0]), rk.new_key(3)
    augment = rk.nn.BatchAugment(padding=12, flip=1.0, cutout=24, cutmix_alpha=8.0)
    return {
        "input": x,
        "dropout": rk.dropout(x, 0.2, key=key),
        "dropout, channels shared": rk.dropout(x, 0.2, shared_dims=(1,), key=key),
        "channel dropout": rk.dropout(x, 0.3, shared_dims=(2, 3), key=key),
        "dropblock": rk.dropblock(x, 0.15, 9, key=key),
        "dropblock, channels shared": rk.dropblock(x, 0.15, 9, share_channels=True, key=key),
        "alpha_dropout": rk.alpha_dropout(x, 0.1, key=key),
        "gaussian_dropout": rk.gaussian_dropout(x, 0.05, key=key),
        "gaussian_noise": rk.gaussian_noise(x, 0.15, key=key),
        "cutout, two holes": rk.cutout(x, 28, holes=2, key=key),
        "random_erase, normal fill": rk.random_erase(x, 1.0, fill="normal", key=key),
        "mixup": rk.mixup(x, lam=0.55, perm=perm).x,
        "cutmix": rk.cutmix(x, lam=0.6, perm=perm, key=key).x,
        "BatchAugment": augment(x, key=key).x,
        "fractional_max_pool2d": rk.fractional_max_pool2d(x, 3, output_ratio=0.4, key=key),
        "stochastic_pool2d": rk.stochastic_pool2d(x, 3, key=key),
    }


def apply_stages(x: Tensor) -> dict[str, Tensor]:
    stages = [
        A.RandomResizedCrop(IMAGE_SIZE, scale=(0.2, 0.4)),
        A.RandomCrop(IMAGE_SIZE, padding=30, padding_mode="reflect"),
        A.RandomVerticalFlip(1.0),
        A.RandomQuarterTurns(),
        A.RandomRotation((20, 40), "bilinear"),
        A.RandomAffine(10, (0.1, 0.1), (0.7, 0.8), (15, 25), "bilinear"),
        A.RandomPerspective(0.7, 1.0),
        A.ElasticTransform(120, 4),
        A.ColorJitter(0.4, 0.4, 0.4, (0.2, 0.3)),
        A.Grayscale(3),
        A.TrivialAugmentWide(),
        A.RandAugment(3, 20),
        A.AutoAugment(),
        A.AugMix(8),
        A.RandomPhotometricDistort(p=1.0),
        A.GaussianBlur(9, (2.0, 2.0)),
        A.GaussianNoise(),
    ]
    key, sky_mask = rk.new_key(5), x[:, 2] > 0.8
    outputs = {stage.name: A.Compose([stage])(x, key=key).x for stage in stages}
    pipeline = A.Compose([stages[0], stages[4], A.Cutout(24)], mask_fill=0.5)
    result = pipeline(x, mask=sky_mask.float(), key=key)
    mask = result.mask[:, None].expand_as(x)
    return {"input": x, **outputs, "crop, rotation, Cutout": result.x, "and its mask": mask}


def save_grid(batches: dict[str, Tensor], name: str) -> None:
    row_count = len(batches) // 4
    figure, grid = pyplot.subplots(
        row_count, 4, figsize=(8.4, 2.25 * row_count), layout="constrained"
    )
    for axes, (title, batch) in zip(grid.flat, batches.items(), strict=True):
        axes.imshow(batch[0].clamp(0, 1).permute(1, 2, 0), interpolation="nearest")
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    figure.savefig(Path(__file__).parents[1] / "docs" / name, dpi=96)


def main() -> None:
    x = load_images()
    save_grid(apply_ops(x), "gallery.png")
    save_grid(apply_stages(x), "stages.png")


if __name__ == "__main__":
    main()
