"""The CutMix module."""

from torch import Tensor

from .._utils import spatial
from ..ops.cutmix import cutmix
from ..ops.mixup import Mixed
from .boxes import BoxLayer
from .mixup import Mixup, make_identity_mix


class CutMix(Mixup, BoxLayer):
    """`rk.cutmix` in training. In eval it returns `x`, the identity permutation and `lam = 1`."""

    def __init__(
        self,
        alpha: float = 1.0,
        inplace: bool = False,
        *,
        per_sample: bool = False,
        spatial_dims: int | None = None,
    ) -> None:
        super().__init__(alpha, inplace, per_sample=per_sample)
        self.spatial_dims = spatial.check_spatial_dims(spatial_dims)

    def forward(self, x: Tensor) -> Mixed:
        if not self.training:
            return make_identity_mix(x)
        return cutmix(
            x,
            self.alpha,
            self.inplace,
            per_sample=self.per_sample,
            spatial_dims=self.get_spatial_dims(x),
        )
