"""Times input pipelines, from decoded uint8 images of different sizes to a normalized batch.

All implementations read the same channels-last memory. The baselines process one image at a time
and then stack. albumentations does less work: it does not antialias, and keeps channels last.
"""

import functools
import os
import random
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import regkernels as rk

from . import cli, timing
from .measure import Row, write_results
from .workloads.workload import Function, import_lazily

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Disables its version check over the network.
albumentations, cv2, v2 = (
    import_lazily("albumentations"),
    import_lazily("cv2"),
    import_lazily("torchvision.transforms.v2"),
)

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
JITTER = (0.4, 0.4, 0.4, 0.1)
BASELINES, UINT8_VARIANT = ("albumentations", "torchvision"), "regkernels uint8"

Collate = Callable[[Sequence[Tensor]], Tensor]


class Pipeline(NamedTuple):
    """The stages between the resized crop and the normalization."""

    name: str
    torchvision: Callable[[], list[object]]
    albumentations: Callable[[], list[object]] | None
    min_speedup: float  # Over the fastest baseline, on the typical input.


PIPELINES = [
    Pipeline(
        "resized crop, flip",
        lambda: [v2.RandomHorizontalFlip()],
        lambda: [albumentations.HorizontalFlip()],
        2,
    ),
    Pipeline(
        "resized crop, flip, affine, color jitter",
        lambda: [
            v2.RandomHorizontalFlip(),
            v2.RandomAffine(
                15, (0.1, 0.1), (0.9, 1.1), interpolation=v2.InterpolationMode.BILINEAR
            ),
            v2.ColorJitter(*JITTER),
        ],
        lambda: [
            albumentations.HorizontalFlip(),
            albumentations.Affine((0.9, 1.1), (-0.1, 0.1), rotate=(-15, 15), p=1),
            albumentations.ColorJitter(*JITTER, p=1),
        ],
        3,
    ),
    Pipeline(
        "resized crop, elastic",
        lambda: [v2.ElasticTransform(50.0, 5.0)],
        lambda: [albumentations.ElasticTransform(50, 5, p=1)],
        5,
    ),
    Pipeline(
        "resized crop, flip, TrivialAugment",
        lambda: [v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()],
        None,
        3,
    ),
]


class InputSize(NamedTuple):
    batch_size: int
    height: int
    width: int
    output_size: int
    threads: int = 1


INPUTS = {
    "typical": InputSize(32, 375, 500, 224),
    "two threads": InputSize(32, 375, 500, 224, threads=2),
    "small": InputSize(128, 64, 64, 56),
    "large": InputSize(6, 1080, 1440, 513),
}


def load_images(count: int, height: int, width: int) -> list[Tensor]:
    """Returns images whose sizes vary by 10%. Every fourth is in portrait orientation."""
    originals, uniform = (
        import_lazily("sklearn.datasets").load_sample_images().images,
        random.Random(0).uniform,
    )
    images = []
    for index in range(count):
        size = [round(extent * uniform(0.9, 1.1)) for extent in (width, height)]
        resized = cv2.resize(originals[index % 2], size[::-1] if index % 4 == 3 else size)
        images.append(torch.from_numpy(resized).permute(2, 0, 1))
    return images


def create_implementations(pipeline: Pipeline, output_size: int) -> dict[str, Collate]:
    normalization = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    torchvision_pipeline = v2.Compose(
        [v2.RandomResizedCrop(output_size), *pipeline.torchvision(), *normalization]
    )
    rk_pipeline = rk.augment.Compose(torchvision_pipeline)
    calls: dict[str, Collate] = {
        "regkernels": lambda images: rk_pipeline(images).x,
        "torchvision": lambda images: torch.stack(
            [torchvision_pipeline(image) for image in images]
        ),
    }
    if pipeline.albumentations:
        crop, normalize = (
            albumentations.RandomResizedCrop((output_size, output_size)),
            albumentations.Normalize,
        )
        albumentations_pipeline = albumentations.Compose(
            [crop, *pipeline.albumentations(), normalize(MEAN, STD)]
        )
        calls["albumentations"] = lambda images: torch.from_numpy(
            np.stack(
                [
                    albumentations_pipeline(image=image.permute(1, 2, 0).numpy())["image"]
                    for image in images
                ]
            )
        )
    return calls


def set_thread_count(count: int) -> None:
    torch.set_num_threads(count)
    cv2.setNumThreads(count)


def time_pipeline(pipeline: Pipeline, input_size: InputSize, rounds: int) -> dict[str, float]:
    set_thread_count(input_size.threads)
    images = load_images(input_size.batch_size, input_size.height, input_size.width)
    calls = {
        name: functools.partial(call, images)
        for name, call in create_implementations(pipeline, input_size.output_size).items()
    }
    timings = timing.time_interleaved(calls, rounds=rounds, round_seconds=0.05)
    return {name: round(result.wall * 1e3, 2) for name, result in timings.items()}


def measure_loader_throughput(
    images: list[Tensor], collate: Collate, postprocess: Function, seconds: float
) -> float:
    loader: DataLoader[Tensor] = DataLoader(
        images,  # type: ignore[arg-type]
        INPUTS["typical"].batch_size,
        num_workers=2,
        collate_fn=collate,
        multiprocessing_context="fork",
    )
    batches, count = iter(loader), 0
    next(batches), next(batches)  # Skip each worker's first batch.
    start = time.perf_counter()
    while time.perf_counter() - start < seconds:
        count += len(postprocess(next(batches))) + len(postprocess(next(batches)))
    return count / (time.perf_counter() - start)


def measure_loaders(pipeline: Pipeline, rounds: int) -> dict[str, float]:
    """Returns decoded images per second through a DataLoader with two workers.

    "transfer only" sends a constant float batch. UINT8_VARIANT normalizes in the main process.
    """
    input_size = INPUTS["typical"]
    set_thread_count(1)
    images = load_images(4 * input_size.batch_size, input_size.height, input_size.width) * 1000
    uint8_pipeline = rk.augment.Compose(
        [v2.RandomResizedCrop(input_size.output_size), *pipeline.torchvision()]
    )
    normalize, batch = (
        rk.nn.BatchAugment(MEAN, STD),
        torch.ones(input_size.batch_size, 3, *[input_size.output_size] * 2),
    )
    calls = create_implementations(pipeline, input_size.output_size)
    calls |= {
        UINT8_VARIANT: lambda images: uint8_pipeline(images).x,
        "transfer only": lambda images: batch.clone(),
    }
    rates: dict[str, list[float]] = {name: [] for name in calls}
    for name in list(calls) * rounds:
        postprocess: Function = (
            (lambda x: normalize(x).x) if name == UINT8_VARIANT else (lambda x: x)
        )
        rates[name].append(measure_loader_throughput(images, calls[name], postprocess, seconds=0.6))
    return {name: round(statistics.median(values), -1) for name, values in rates.items()}


def main() -> None:
    parser = cli.create_parser("pipelines", __doc__, rounds=5, cpu_only=True)
    cli.add_filter_option(parser)
    parser.add_argument("--inputs", nargs="*", choices=[*INPUTS, "loader"])
    options = parser.parse_args()
    timing.keep_freed_memory()
    rows: list[Row] = []
    for input_name in options.inputs or [*INPUTS, "loader"]:
        for pipeline in (one for one in PIPELINES if re.search(options.filter, one.name)):
            if input_name == "loader":
                unit, values = "images_per_second", measure_loaders(pipeline, options.rounds)
                costs = {name: 1 / rate for name, rate in values.items()}
            else:
                unit, values = "ms", time_pipeline(pipeline, INPUTS[input_name], options.rounds)
                costs = dict(values)
            speedup = round(
                min(costs[name] for name in BASELINES if name in costs) / costs["regkernels"], 1
            )
            rows.append(
                {"op": pipeline.name, "input": input_name, unit: values, "speedup": speedup}
            )
            target = f" (target {pipeline.min_speedup}x)" if input_name == "typical" else ""
            print(
                f"{input_name:12}{pipeline.name:43}{speedup:5}x{target}", unit, values, flush=True
            )
    write_results(options.json, "cpu", rows)
    print(f"Wrote {options.json}")


if __name__ == "__main__":
    main()
