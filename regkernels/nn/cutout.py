"""The Cutout module."""

from collections.abc import Sequence

from torch import Tensor

from .._utils import spatial
from .._utils.checks import check_fraction, check_integer, check_per_axis, to_python_value
from ..ops.cutout import MAX_HOLES, cutout
from .boxes import BoxLayer


class Cutout(BoxLayer):
    """`rk.cutout` in training, and the identity in eval."""

    def __init__(
        self,
        size: int | Sequence[int],
        holes: int = 1,
        fill: float = 0.0,
        inplace: bool = False,
        *,
        prob: float = 1.0,
        spatial_dims: int | None = None,
    ) -> None:
        super().__init__()
        size = to_python_value("size", size)
        check_per_axis("size", size, len(size) if isinstance(size, tuple) else 1)
        self.size = size
        self.holes = check_integer("holes", holes, 0, MAX_HOLES)
        self.fill = to_python_value("fill", fill)
        self.inplace = inplace
        self.prob = check_fraction("prob", prob)
        self.spatial_dims = spatial.check_spatial_dims(spatial_dims)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return cutout(
            x,
            self.size,
            self.holes,
            self.fill,
            self.inplace,
            prob=self.prob,
            spatial_dims=self.get_spatial_dims(x),
        )

    def extra_repr(self) -> str:
        return f"size={self.size}, holes={self.holes}, fill={self.fill}, prob={self.prob}"
