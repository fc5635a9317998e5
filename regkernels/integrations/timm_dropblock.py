"""timm's DropBlock, which samples block centers anywhere and clips blocks at the border."""

import torch
from torch import Tensor

from .._utils.checks import is_supported_tensor
from .._utils.dtypes import get_compute_dtype
from ..nn.base import DropLayer
from ..nn.scheduled_rate import ScheduledRate, to_op_rate
from ..ops.dropblock import dropblock_mask
from ..ops.noise import gaussian_noise


class TimmDropBlock(DropLayer):
    """A mixin for `timm.layers.DropBlock2d`, which defines the attributes."""

    drop_prob: float | ScheduledRate
    block_size: int
    gamma_scale: float
    with_noise: bool
    inplace: bool
    couple_channels: bool
    scale_by_keep: bool

    def forward(self, x: Tensor) -> Tensor:
        drop_prob = self.drop_prob
        if not self.training or not drop_prob:
            return x
        if self.should_fall_back(x) or not is_supported_tensor(x) or x.dim() != 4 or x.numel() == 0:
            return self.call_original_forward(x)
        batch_size, channels, height, width = x.shape
        block_height, block_width = min(self.block_size, height), min(self.block_size, width)
        # The positions where a whole block fits in the padded map are timm's block centers.
        padded_height, padded_width = height + block_height - 1, width + block_width - 1
        position_count = (height - block_height + 1) * (width - block_width + 1)
        rate_scale = self.gamma_scale * (height * width) ** 2
        rate_scale /= position_count * padded_height * padded_width
        max_drop_prob = drop_prob.target if isinstance(drop_prob, ScheduledRate) else drop_prob
        if not 0 <= rate_scale * max_drop_prob <= 1:
            return self.call_original_forward(x)
        shape = (batch_size, 1 if self.couple_channels else channels, padded_height, padded_width)
        p = rate_scale * to_op_rate(drop_prob)
        mask = dropblock_mask(shape, p, (block_height, block_width), device=x.device)
        mask = mask.narrow(2, block_height // 2, height).narrow(3, block_width // 2, width)
        mask = mask.contiguous()

        # Autograd saves only the boolean mask.
        out = x.mul_(mask) if self.inplace else x * mask
        if self.with_noise:
            return out.add_(gaussian_noise(x.new_zeros(mask.shape), 1.0).masked_fill_(mask, 0))
        if self.scale_by_keep:
            kept_count = torch.count_nonzero(mask).clamp(min=1).to(get_compute_dtype(x.dtype))
            return out.mul_(mask.numel() / kept_count)
        return out
