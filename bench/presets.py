"""Common training pipelines as torchvision transforms, for the benchmark and the tests.

The stages and defaults are those of torchvision's reference scripts with `--use-v2`, SimCLR (Chen
et al. 2020) and DINO (Caron et al. 2021). The arguments let tests shrink or fix them.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DETECTION_FILL = (123.0, 117.0, 104.0)
BILINEAR, BICUBIC = v2.InterpolationMode.BILINEAR, v2.InterpolationMode.BICUBIC


class PadIfSmaller(v2.Transform):
    """Has the name, attributes and behavior of the segmentation reference's class."""

    def __init__(self, size: int, fill: dict[object, int]) -> None:
        super().__init__()
        self.size, self.fill = size, fill

    def transform(self, item: Any, params: object) -> Any:
        bottom, right = (max(self.size - side, 0) for side in TF.get_size(item))
        fill = self.fill.get(type(item), self.fill["others"])
        return TF.pad(item, [0, 0, right, bottom], fill) if right or bottom else item


class FixedSizeCrop(v2.Transform):
    """Has the name, attributes and geometry of the detection reference's class."""

    def __init__(self, size: tuple[int, int], fill: Sequence[float]) -> None:
        super().__init__()
        self.crop_height, self.crop_width = size
        self.fill, self.padding_mode = fill, "constant"

    def make_params(self, items: object) -> dict[str, float]:
        return {"position": torch.rand(()).item()}

    def transform(self, item: Any, params: dict[str, float]) -> Any:
        height, width = TF.get_size(item)
        excess_y, excess_x = height - self.crop_height, width - self.crop_width
        top, left = (int(max(excess, 0) * params["position"]) for excess in (excess_y, excess_x))
        item = TF.crop(item, top, left, min(height, self.crop_height), min(width, self.crop_width))
        fill = 0 if isinstance(item, tv_tensors.Mask) else list(self.fill)
        return TF.pad(item, [0, 0, max(-excess_x, 0), max(-excess_y, 0)], fill)


def _create_normalization() -> list[object]:
    return [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def create_classification(
    policy: object, crop: object = None, flip_prob: float = 0.5, erase_prob: float = 0.1
) -> Any:
    augmentation = [crop or v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(flip_prob), policy]
    return v2.Compose(
        [*augmentation, *_create_normalization(), v2.RandomErasing(erase_prob), v2.ToPureTensor()]
    )


def create_segmentation(min_size: int = 260, max_size: int = 1040, crop_size: int = 480) -> Any:
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    return v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResize(min_size, max_size),
            v2.RandomHorizontalFlip(),
            PadIfSmaller(crop_size, {tv_tensors.Mask: 255, "others": 0}),
            v2.RandomCrop(crop_size),
            v2.ToDtype(dtypes, scale=True),
            v2.Normalize(MEAN, STD),
            v2.ToPureTensor(),
        ]
    )


def create_detection(*stages: object) -> Any:
    """With no `stages`, this is the "hflip" preset."""
    return v2.Compose(
        [
            v2.ToImage(),
            *stages,
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.ConvertBoundingBoxFormat(tv_tensors.BoundingBoxFormat.XYXY),
            v2.SanitizeBoundingBoxes(),
            v2.ToPureTensor(),
        ]
    )


def create_lsj(size: int = 1024, scale_range: tuple[float, float] = (0.1, 2.0)) -> Any:
    jitter = v2.ScaleJitter((size, size), scale_range)
    return create_detection(jitter, FixedSizeCrop((size, size), DETECTION_FILL))


def create_multiscale(min_sizes: Sequence[int] = range(480, 801, 32), max_size: int = 1333) -> Any:
    return create_detection(v2.RandomShortestSize(list(min_sizes), max_size))


def create_ssd(
    distortion: object = None, side_range: tuple[float, float] = (1.0, 4.0), crop: object = None
) -> Any:
    fill = defaultdict(lambda: DETECTION_FILL, {tv_tensors.Mask: 0})
    return create_detection(
        distortion or v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(fill, side_range),
        crop or v2.RandomIoUCrop(),
    )


def _create_view(crop: object, jitter: object, *last_stages: object) -> Any:
    colors = [v2.RandomApply([jitter], 0.8), v2.RandomGrayscale(0.2)]
    return v2.Compose(
        [crop, v2.RandomHorizontalFlip(), *colors, *last_stages, *_create_normalization()]
    )


def create_simclr(crop: object = None, jitter: object = None, blur: object = None) -> Any:
    return _create_view(
        crop or v2.RandomResizedCrop(224),
        jitter or v2.ColorJitter(0.8, 0.8, 0.8, 0.2),
        v2.RandomApply([blur or v2.GaussianBlur(23)], 0.5),
    )


def create_dino(view: str, crop: object = None, jitter: object = None, blur: object = None) -> Any:
    """`view` is "first global", "second global" or "local"."""
    size, scale = (96, (0.05, 0.4)) if view == "local" else (224, (0.4, 1.0))
    blur_prob = {"first global": 1.0, "second global": 0.1, "local": 0.5}[view]
    return _create_view(
        crop or v2.RandomResizedCrop(size, scale, interpolation=BICUBIC),
        jitter or v2.ColorJitter(0.4, 0.4, 0.2, 0.1),
        v2.RandomApply([blur or v2.GaussianBlur(13)], blur_prob),
        *[v2.RandomSolarize(128, 0.2)] * (view == "second global"),
    )
