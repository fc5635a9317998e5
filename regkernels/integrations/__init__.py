"""Everything that depends on another library's modules or functions."""

# Each of these registers its library's transforms. None of them imports that library.
from . import peft, pytorch, timm, torchvision, transformers

__all__ = ["peft", "pytorch", "timm", "torchvision", "transformers"]
