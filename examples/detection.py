"""Trains a small detector on synthetic rectangles, with SSD's augmentation in one call per batch.

python -m examples.detection
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from regkernels import augment as A

SIDE, STRIDE, CLASS_COUNT = 48, 8, 2
Sample = tuple[Tensor, Tensor, Tensor]

PREPROCESS = [A.Resize((SIDE, SIDE)), A.ToDtype(torch.float32, scale=True), A.Normalize(0.5, 0.25)]
TRAIN_PIPELINE = A.Compose(
    [
        A.RandomZoomOut(fill=110, side_range=(1.0, 1.4)),
        A.RandomIoUCrop(min_scale=0.7),
        A.RandomHorizontalFlip(),
        *PREPROCESS,
        A.SanitizeBoundingBoxes(min_size=4),
    ]
)
EVAL_PIPELINE = A.Compose(PREPROCESS)


def generate_sample() -> Sample:
    """Returns a noisy image of random size with up to three red (0) or green (1) rectangles, their
    boxes and their labels."""
    height, width = torch.randint(60, 90, (2,)).tolist()
    image = torch.randint(60, 160, (3, height, width), dtype=torch.uint8)
    labels = torch.randint(CLASS_COUNT, (int(torch.randint(4, ())),))
    sides = torch.randint(16, 28, (len(labels), 2))
    origins = (torch.rand(len(labels), 2) * (torch.tensor([width, height]) - sides)).long()
    boxes = torch.cat([origins, origins + sides], dim=1)
    for label, (left, top, right, bottom) in zip(labels, boxes.tolist(), strict=True):
        image[label, top:bottom, left:right] = 240
    return image, boxes.float(), labels


def collate_samples(samples: list[Sample], pipeline: A.Compose = TRAIN_PIPELINE) -> Sample:
    """Returns the images, and for each grid cell a class and the distances to its box's edges."""
    images, boxes, labels = zip(*samples, strict=True)
    batch = pipeline(images, boxes=boxes, labels=labels)
    classes = torch.full((len(images), SIDE // STRIDE, SIDE // STRIDE), CLASS_COUNT)  # background
    distances = torch.zeros(*classes.shape, 4)
    for sample, sample_boxes in enumerate(batch.boxes):
        for box, label in zip(sample_boxes / STRIDE, batch.labels[sample], strict=True):
            cell = ((box[:2] + box[2:]) / 2).long()
            classes[sample, cell[1], cell[0]] = label
            distances[sample, cell[1], cell[0]] = (box - (cell + 0.5).repeat(2)).abs()
    return batch.x, classes, distances


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    """Each row has the distances from one point to the left, top, right and bottom of a box."""
    area_a, area_b, overlap = ((d[:, :2] + d[:, 2:]).prod(dim=1) for d in (a, b, a.minimum(b)))
    return overlap / (area_a + area_b - overlap)


def predict_cells(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    out = model(x).permute(0, 2, 3, 1)
    return out[..., 4:], F.softplus(out[..., :4])


def main(epochs: int = 20) -> float:
    torch.manual_seed(0)
    samples = [generate_sample() for _ in range(320)]
    layers: list[nn.Module] = []
    for in_channels, out_channels, *shape in (3, 16, 4, 4), (16, 32, 4, 2, 1), (32, 32, 3, 1, 1):
        layers += nn.Conv2d(in_channels, out_channels, *shape), nn.ReLU()  # type: ignore[arg-type]
    model = nn.Sequential(*layers, nn.Conv2d(32, 4 + CLASS_COUNT + 1, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    class_weights = torch.tensor([1.0] * CLASS_COUNT + [0.2])
    loader = DataLoader(samples[64:], 16, shuffle=True, collate_fn=collate_samples)  # type: ignore
    for _ in range(epochs):
        for x, classes, distances in loader:
            (logits, predicted), is_object = predict_cells(model, x), classes < CLASS_COUNT
            loss = F.cross_entropy(logits.flatten(0, 2), classes.flatten(), class_weights)
            optimizer.zero_grad()
            (loss + F.l1_loss(predicted[is_object], distances[is_object])).backward()
            optimizer.step()
    x, classes, distances = collate_samples(samples[:64], EVAL_PIPELINE)
    (logits, predicted), is_object = predict_cells(model, x), classes < CLASS_COUNT
    is_found = (logits.argmax(dim=-1) == classes)[is_object]
    is_found &= compute_iou(predicted[is_object], distances[is_object]) > 0.5
    recall = is_found.float().mean().item()
    false_count = (logits.argmax(dim=-1)[~is_object] < CLASS_COUNT).sum() / len(x)
    print(f"recall at IoU 0.5: {recall:.1%}; false positives per image: {false_count:.2f}")
    return recall


if __name__ == "__main__":
    main()
