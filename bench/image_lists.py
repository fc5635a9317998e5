"""Measures a pipeline's host time for a list of 256 images, with new random sizes in every call.

With no GPU, the Triton backend runs on the stub driver of bench/recording.py, which omits the
driver's time and the pinned host-to-device copies.
"""

import argparse
import contextlib
import random
import re
import statistics
import time

import timm.data
import torch
from torch import Tensor

from regkernels import augment as A
from regkernels.backends import loading

from . import recording

IMAGE_COUNT, MIN_SIDE, MAX_SIDE = 256, 256, 640
WARMUP_CALLS = 8
TARGET_MILLISECONDS = 2

NORMALIZE = [A.ToDtype(torch.float32, scale=True), A.Normalize(0.45, 0.25)]
CROP_AND_FLIP = [A.RandomResizedCrop(224), A.RandomHorizontalFlip()]
TIMM_OPTIONS = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
PIPELINES = {
    "crop, flip": [*CROP_AND_FLIP, *NORMALIZE],
    "evaluation": [A.Resize(256), A.CenterCrop(224), *NORMALIZE],
    "TrivialAugment, mixing": [*CROP_AND_FLIP, A.TrivialAugmentWide(), *NORMALIZE, A.CutMix()],
    "timm": timm.data.create_transform(224, is_training=True, **TIMM_OPTIONS),
    "TrivialAugment, then resize": [A.TrivialAugmentWide(), A.Resize((224, 224)), *NORMALIZE],
    "segmentation, with masks": [A.RandomResize(260, 520), A.RandomCrop(224), *NORMALIZE],
}


def make_images(storage: Tensor) -> list[Tensor]:
    sides = [random.randint(MIN_SIDE, MAX_SIDE) for _ in range(2 * IMAGE_COUNT)]
    return [storage[:, :h, :w] for h, w in zip(sides[::2], sides[1::2], strict=True)]


def measure_host_milliseconds(name: str, device: str, rounds: int) -> float:
    pipeline, times = A.Compose(PIPELINES[name]), []
    storage = torch.randint(256, (3, MAX_SIDE, MAX_SIDE), dtype=torch.uint8, device=device)
    for _ in range(WARMUP_CALLS + rounds):
        images = make_images(storage)
        masks = [image[0] for image in images] if "masks" in name else None
        if device == "cuda":
            torch.cuda.synchronize()
        clock = time.perf_counter if device == "cuda" else time.thread_time
        start = clock()
        result = pipeline(images, mask=masks)
        times.append(clock() - start)
        del result
    return 1000 * statistics.median(times[WARMUP_CALLS:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.image_lists", description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("-k", "--filter", default="", help="a regular expression for the names")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    random.seed(0)
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        if device == "cpu":
            recording.install_driver()
            stack.enter_context(recording.emulate_gpu_dispatch(loading.load_triton()))
        print("host time on", torch.cuda.get_device_name() if device == "cuda" else "a stub driver")
        for name in filter(re.compile(options.filter).search, PIPELINES):
            milliseconds = measure_host_milliseconds(name, device, options.rounds)
            print(f"{name:30}{milliseconds:6.2f} ms (target {TARGET_MILLISECONDS})", flush=True)


if __name__ == "__main__":
    main()
