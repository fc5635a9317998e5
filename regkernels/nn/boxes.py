"""The base class of the layers that erase or paste boxes."""

import torch
from torch import Tensor


class BoxLayer(torch.nn.Module):
    spatial_dims: int | None

    def get_spatial_dims(self, x: Tensor) -> int | None:
        # A layer pickled by 0.1.0 lacks the attribute, and treats all axes after N and C as
        # spatial.
        return getattr(self, "spatial_dims", x.dim() - 2)
