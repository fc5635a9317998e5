"""Converts PIL images and NumPy arrays to tensors, without importing either library."""

import sys
from typing import Any

import torch
from torch import Tensor

_DTYPES_BY_MODE = {"I": torch.int32, "F": torch.float32, "I;16": torch.uint16}
GRAY_MODES = ("1", "L", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")


def is_pil_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def is_numpy_array(value: object) -> bool:
    module = sys.modules.get("numpy")
    return module is not None and isinstance(value, module.ndarray)


def _read_pil_pixels(image: Any) -> Tensor:
    """Returns H, W, C."""
    if image.mode.startswith("I;16") and image.mode != "I;16":  # another byte order
        return _read_pil_pixels(image.convert("I")).to(torch.uint16)
    if not image.width or not image.height:
        raise ValueError(f"a PIL image must not be empty, got size {image.size}")
    dtype = _DTYPES_BY_MODE.get(image.mode, torch.uint8)
    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=dtype)
    return pixels.view(image.height, image.width, -1)


def _wrap_numpy_array(array: Any) -> Tensor:
    """Copies only the arrays that a tensor cannot view."""
    is_viewable = array.flags.writeable and array.flags.aligned and array.dtype.isnative
    if not is_viewable or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def convert_image(image: Any, to_rgb: bool) -> Tensor:
    """Returns ..., C, H, W from a PIL image, or from an array H, W or ..., H, W, C.

    A palette is always applied. With `to_rgb`, so is the conversion of a PIL mode such as CMYK.
    """
    if not is_pil_image(image):
        pixels = _wrap_numpy_array(image)
        pixels = pixels.float() if pixels.dtype == torch.float64 else pixels
        return pixels[None] if pixels.dim() < 3 else pixels.movedim(-1, -3)
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode == "P" or (to_rgb and image.mode not in ("RGB", *GRAY_MODES)):
        image = image.convert("RGB")
    return _read_pil_pixels(image).permute(2, 0, 1)


def convert_labels(labels: Any) -> Tensor:
    """Returns an array's values with its shape, or a PIL mask's, which may be palette indices."""
    if not is_pil_image(labels):
        return _wrap_numpy_array(labels)
    if labels.mode == "1":
        return _read_pil_pixels(labels.convert("L"))[..., 0].clamp(max=1)
    return _read_pil_pixels(labels).permute(2, 0, 1).squeeze(0)
