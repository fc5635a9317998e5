"""Trains a small segmentation model on synthetic shapes, with one augmentation call per batch.

python -m examples.segmentation
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import regkernels as rk
from regkernels import augment as A

IGNORE_INDEX = 255
Sample = tuple[Tensor, Tensor]

NORMALIZE = [A.ToDtype(torch.float32, scale=True), A.Normalize(0.5, 0.25)]
TRAIN_PIPELINE = A.Compose(
    [
        A.RandomResizedCrop(32, scale=(0.4, 1.0)),
        A.RandomHorizontalFlip(),
        A.RandomRotation(20, "bilinear"),
        A.ElasticTransform(20, 4),
        A.ColorJitter(0.2, 0.2),
        *NORMALIZE,
        A.CutMix(),
    ],
    mask_fill=IGNORE_INDEX,
)
EVAL_PIPELINE = A.Compose([A.Resize((32, 32)), *NORMALIZE])


def generate_sample() -> Sample:
    """Returns a noisy image of random size with a red disk (class 1) and a green one (class 2)."""
    height, width = torch.randint(40, 80, (2,)).tolist()
    rows, columns = torch.arange(height)[:, None], torch.arange(width)
    image = torch.randint(60, 160, (3, height, width), dtype=torch.uint8)
    mask = torch.zeros(height, width, dtype=torch.uint8)
    for label, (y, x) in enumerate(torch.rand(2, 2), start=1):
        mask[(rows - y * height) ** 2 + (columns - x * width) ** 2 < 200] = label
    image[:2] += 50 * torch.stack([mask == 1, mask == 2]).byte()
    return image, mask


def collate_samples(samples: list[Sample]) -> rk.MixedWithMask:
    images, masks = zip(*samples, strict=True)
    return TRAIN_PIPELINE(images, mask=masks)


def main(epochs: int = 10) -> float:
    torch.manual_seed(0)
    samples = [generate_sample() for _ in range(160)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    loader = DataLoader(samples[32:], 16, shuffle=True, collate_fn=collate_samples)  # type: ignore
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(batch.x), batch.mask.long(), ignore_index=IGNORE_INDEX).backward()
            optimizer.step()
    images, masks = zip(*samples[:32], strict=True)
    test = EVAL_PIPELINE(images, mask=masks)
    accuracy = (model(test.x).argmax(dim=1) == test.mask).float().mean().item()
    print(f"pixel accuracy: {accuracy:.1%}; background: {(test.mask == 0).float().mean():.1%}")
    return accuracy


if __name__ == "__main__":
    main()
