"""Stages that change the format of images or boxes, or filter boxes, without any kernel."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._utils.checks import check_choice, check_finite
from .stage import PixelFormat, Stage

BOX_FORMATS = ("XYXY", "XYWH", "CXCYWH")


def parse_box_format(name: str, value: object) -> str:
    text = str(value.name if isinstance(value, enum.Enum) else value).upper()
    check_choice(name, text, BOX_FORMATS)
    return text


@dataclass(frozen=True)
class RGB(Stage):
    """Repeats a single channel three times, so that a list may mix gray and RGB images. PIL images
    in other modes, such as CMYK or RGBA, are converted by Pillow."""

    def get_output_format(self, pixel_format: PixelFormat) -> PixelFormat:
        if pixel_format.channel_count != 1:
            return pixel_format
        divisors, shifts = pixel_format.divisors * 3, pixel_format.shifts * 3
        return pixel_format._replace(divisors=divisors, shifts=shifts)


@dataclass(frozen=True)
class ConvertBoundingBoxFormat(Stage):
    """Returns the boxes in `format`: "XYXY", "XYWH" or "CXCYWH"."""

    format: str | enum.Enum

    def _validate_fields(self) -> None:
        self._set_fields(format=parse_box_format("format", self.format))


@dataclass(frozen=True)
class ClampBoundingBoxes(Stage):
    """Clamps the boxes to the image, unless `clamping_mode` is None, or it is "auto" and the
    boxes' own `clamping_mode` is None."""

    clamping_mode: str | None = "auto"

    def _validate_fields(self) -> None:
        check_choice("clamping_mode", self.clamping_mode, ("auto", "soft", "hard", None))


@dataclass(frozen=True)
class SanitizeBoundingBoxes(Stage):
    """Removes the boxes that extend beyond the image, or have a side below `min_size` or an area
    below `min_area`, with their labels, instance masks K, H, W and keypoints K, P, 2.

    The labels are `labels=`. In torchvision's calling convention, `labels_getter` finds them in
    each sample: it is a function, None, or "default" for the key "labels".
    """

    min_size: float = 1.0
    min_area: float = 1.0
    labels_getter: Callable[[Any], Any] | str | None = "default"

    def _validate_fields(self) -> None:
        for name, value in ("min_size", self.min_size), ("min_area", self.min_area):
            if check_finite(name, value) < 1:
                raise ValueError(f"{name} must be at least 1, got {value}")
        if not callable(self.labels_getter):
            check_choice("labels_getter, if not a function,", self.labels_getter, ("default", None))
