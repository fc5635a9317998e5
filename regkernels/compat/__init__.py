"""Drop-in replacements for the batch augmentations of timm and torchvision.

They have the same constructors and pair the same samples. Unlike the originals, the mixing classes
accept uint8 and any batch size, and do not modify their input. All use PyTorch's generator.
"""

from .timm import FastCollateMixup, TimmMixup
from .timm_erasing import RandomErasing
from .torchvision import CutMix, MixUp

__all__ = ["CutMix", "FastCollateMixup", "MixUp", "RandomErasing", "TimmMixup"]
