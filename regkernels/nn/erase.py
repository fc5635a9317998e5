"""The random erasing module."""

from torch import Tensor

from .._utils import spatial
from .._utils.checks import to_python_value
from ..ops.erase import Fill, random_erase
from ..ops.sample_batch import make_erasing_config
from .boxes import BoxLayer


class RandomErasing(BoxLayer):
    """Applies `rk.random_erase` in training mode, and returns the input in eval mode."""

    def __init__(
        self,
        prob: float = 0.5,
        scale: tuple[float, float] = (0.02, 1 / 3),
        ratio: tuple[float, float] = (0.3, 3.3),
        fill: Fill = 0.0,
        inplace: bool = False,
        *,
        spatial_dims: int | None = None,
    ) -> None:
        super().__init__()
        self.prob = make_erasing_config(prob, scale, ratio).prob
        self.scale, self.ratio = to_python_value("scale", scale), to_python_value("ratio", ratio)
        self.fill = to_python_value("fill", fill)
        self.inplace = inplace
        self.spatial_dims = spatial.check_spatial_dims(spatial_dims)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return random_erase(
            x,
            self.prob,
            self.scale,
            self.ratio,
            self.fill,
            self.inplace,
            spatial_dims=self.get_spatial_dims(x),
        )

    def extra_repr(self) -> str:
        return f"prob={self.prob}, scale={self.scale}, ratio={self.ratio}, fill={self.fill!r}"
