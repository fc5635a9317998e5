"""Fused input pipelines: `Compose`, and stages with torchvision's names and arguments."""

from .augmix import AugMix
from .call import Augmented
from .colors import (
    ColorJitter,
    Grayscale,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomChannelPermutation,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPhotometricDistort,
    RandomPosterize,
    RandomSolarize,
)
from .compose import Compose
from .containers import RandomApply, RandomChoice
from .crops import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomQuarterTurns,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from .filters import GaussianBlur, GaussianNoise
from .format_stages import RGB, ClampBoundingBoxes, ConvertBoundingBoxFormat, SanitizeBoundingBoxes
from .policies import AutoAugment, RandAugment, TrivialAugmentWide
from .postprocessing import CutMix, Cutout, MixUp, MixUpOrCutMix, Normalize, RandomErasing, ToDtype
from .random_sizes import (
    RandomIoUCrop,
    RandomResize,
    RandomShortestSize,
    RandomZoomOut,
    ScaleJitter,
)
from .warps import ElasticTransform, RandomAffine, RandomPerspective, RandomRotation

__all__ = [
    "RGB",
    "AugMix",
    "Augmented",
    "AutoAugment",
    "CenterCrop",
    "ClampBoundingBoxes",
    "ColorJitter",
    "Compose",
    "ConvertBoundingBoxFormat",
    "CutMix",
    "Cutout",
    "ElasticTransform",
    "GaussianBlur",
    "GaussianNoise",
    "Grayscale",
    "MixUp",
    "MixUpOrCutMix",
    "Normalize",
    "Pad",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChannelPermutation",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomIoUCrop",
    "RandomPerspective",
    "RandomPhotometricDistort",
    "RandomPosterize",
    "RandomQuarterTurns",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "ToDtype",
    "TrivialAugmentWide",
]
