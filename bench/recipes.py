"""Times complete training recipes, wrapped unchanged, on one thread and images of about 375x500.

The baselines process one sample at a time, and stack the results if their sizes are equal. timm and
regkernels both read PIL images in timm's recipes. albumentations does not antialias, keeps channels
last, and is omitted where it has no equivalent.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

import regkernels as rk

from . import cli, presets, timing
from .measure import Row, write_results
from .pipelines import albumentations, cv2, load_images, set_thread_count
from .workloads.workload import import_lazily

timm_data = import_lazily("timm.data")

BOX_COUNT = 7  # COCO's mean per image


class Recipe(NamedTuple):
    name: str
    create_original: Callable[[], Any]
    create_albumentations: Callable[[], list[object]] | None = None
    target: str | None = None  # "mask" or "boxes"
    batch_size: int = 32
    library: str = "torchvision"
    min_speedup: float = 3


def _create_albumentations_view(
    crop: object, jitter: Sequence[float], kernel_size: int, blur_prob: float
) -> list[object]:
    return [
        crop,
        albumentations.HorizontalFlip(),
        albumentations.ColorJitter(*jitter, p=0.8),
        albumentations.ToGray(p=0.2),
        albumentations.GaussianBlur((kernel_size, kernel_size), (0.1, 2.0), p=blur_prob),
        albumentations.Normalize(),
    ]


RECIPES = [
    Recipe(
        "timm, RandAugment and erasing",
        lambda: timm_data.create_transform(
            224,
            is_training=True,
            auto_augment="rand-m9-mstd0.5-inc1",
            interpolation="bicubic",
            re_prob=0.25,
            re_mode="pixel",
        ),
        library="timm",
        min_speedup=4,
    ),
    Recipe(
        "timm, evaluation",
        lambda: timm_data.create_transform(224, interpolation="bicubic"),
        library="timm",
    ),
    Recipe(
        "classification, AugMix",
        lambda: presets.create_classification(v2.AugMix(interpolation=presets.BILINEAR)),
    ),
    Recipe(
        "SimCLR",
        presets.create_simclr,
        lambda: _create_albumentations_view(
            albumentations.RandomResizedCrop((224, 224)), (0.8, 0.8, 0.8, 0.2), 23, 0.5
        ),
    ),
    Recipe(
        "DINO, global view",
        lambda: presets.create_dino("first global"),
        lambda: _create_albumentations_view(
            albumentations.RandomResizedCrop((224, 224), (0.4, 1), interpolation=cv2.INTER_CUBIC),
            (0.4, 0.4, 0.2, 0.1),
            13,
            1.0,
        ),
    ),
    Recipe(
        "resized crop, Gaussian noise",
        lambda: v2.Compose(
            [v2.RandomResizedCrop(224), v2.ToDtype(torch.float32, scale=True), v2.GaussianNoise()]
        ),
        lambda: [
            albumentations.RandomResizedCrop((224, 224)),
            albumentations.GaussNoise((0.1, 0.1), p=1),
            albumentations.ToFloat(),
        ],
    ),
    Recipe(
        "segmentation",
        presets.create_segmentation,
        lambda: [
            albumentations.SmallestMaxSize(list(range(260, 1040))),
            albumentations.HorizontalFlip(),
            albumentations.PadIfNeeded(480, 480, position="top_left", fill_mask=255),
            albumentations.RandomCrop(480, 480),
            albumentations.Normalize(),
        ],
        "mask",
        16,
    ),
    Recipe("detection, ssd", presets.create_ssd, None, "boxes", 16),
    Recipe(
        "detection, multiscale",
        presets.create_multiscale,
        lambda: [
            albumentations.SmallestMaxSize(list(range(480, 801, 32))),
            albumentations.HorizontalFlip(),
            albumentations.ToFloat(),
        ],
        "boxes",
        8,
    ),
    Recipe(
        "detection, lsj",
        presets.create_lsj,
        lambda: [
            albumentations.LongestMaxSize(list(range(102, 2048))),
            albumentations.PadIfNeeded(1024, 1024, position="top_left"),
            albumentations.RandomCrop(1024, 1024),
            albumentations.HorizontalFlip(),
            albumentations.ToFloat(),
        ],
        "boxes",
        8,
    ),
]


def create_target(kind: str, image: Tensor) -> Any:
    height, width = image.shape[-2:]
    if kind == "mask":
        return tv_tensors.Mask(image[0] // 13)
    corners = torch.rand(BOX_COUNT, 4) * 0.45 + torch.tensor([0, 0, 0.55, 0.55])
    boxes = corners * torch.tensor([width, height] * 2)
    return {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(height, width)),
        "labels": torch.arange(BOX_COUNT),
    }


def _stack_if_possible(items: Sequence[Any], stack: Callable[[Any], object]) -> object:
    shapes = {getattr(item, "shape", index) for index, item in enumerate(items)}
    return stack(items) if len(shapes) == 1 else items


def _run_original(transform: Any, *columns: Sequence[object]) -> object:
    outputs = [transform(*sample) for sample in zip(*columns, strict=True)]
    output_columns = zip(*outputs, strict=True) if len(columns) > 1 else [outputs]
    return [_stack_if_possible(column, torch.stack) for column in output_columns]


def _create_albumentations_call(
    stages: list[object], kind: str | None, images: list[Tensor], targets: list[Any]
) -> timing.Call:
    box_params = albumentations.BboxParams("pascal_voc", ["labels"]) if kind == "boxes" else None
    transform = albumentations.Compose(stages, bbox_params=box_params)
    samples = [{"image": image.permute(1, 2, 0).numpy()} for image in images]
    for sample, target in zip(samples, targets, strict=True) if kind else ():
        if kind == "mask":
            sample["mask"] = target.numpy()
        else:
            sample |= {"bboxes": target["boxes"].numpy(), "labels": target["labels"].numpy()}

    def run_albumentations() -> object:
        outputs = [transform(**sample) for sample in samples]
        masks = np.stack([out["mask"] for out in outputs], dtype=int) if kind == "mask" else None
        return _stack_if_possible([out["image"] for out in outputs], np.stack), masks

    return run_albumentations


def create_calls(recipe: Recipe) -> dict[str, timing.Call]:
    tensors, original = load_images(recipe.batch_size, 375, 500), recipe.create_original()
    wrap = v2.functional.to_pil_image if recipe.library == "timm" else tv_tensors.Image
    targets = [create_target(recipe.target, image) for image in tensors] if recipe.target else []
    columns = [[wrap(image) for image in tensors], *[targets] * bool(targets)]
    calls: dict[str, timing.Call] = {
        "regkernels": functools.partial(rk.augment.Compose(original), *columns),
        recipe.library: functools.partial(_run_original, original, *columns),
    }
    if recipe.create_albumentations:
        stages = recipe.create_albumentations()
        calls["albumentations"] = _create_albumentations_call(
            stages, recipe.target, tensors, targets
        )
    return calls


def main() -> None:
    parser = cli.create_parser("recipes", __doc__, rounds=5, cpu_only=True)
    cli.add_filter_option(parser)
    options = parser.parse_args()
    timing.keep_freed_memory()
    set_thread_count(1)
    torch.manual_seed(0)
    rows: list[Row] = []
    for recipe in (one for one in RECIPES if re.search(options.filter, one.name)):
        timings = timing.time_interleaved(
            create_calls(recipe), rounds=options.rounds, round_seconds=0.1
        )
        times = {name: round(result.wall * 1e3, 2) for name, result in timings.items()}
        baseline = min(time for name, time in times.items() if name != "regkernels")
        speedup = round(baseline / times["regkernels"], 1)
        rows.append({"op": recipe.name, "ms": times, "speedup": speedup})
        print(f"{recipe.name:32}{speedup:5}x (target {recipe.min_speedup}x) ms", times, flush=True)
    write_results(options.json, "cpu", rows)
    print(f"Wrote {options.json}")


if __name__ == "__main__":
    main()
