"""Masks as int32 words, least significant bit first, padded with ones to a multiple of 64 bits."""

import torch
from torch import Tensor


def count_words(bit_count: int) -> int:
    return (bit_count + 63) // 64 * 2


def pack(flat_mask: Tensor) -> Tensor:
    padding = count_words(flat_mask.numel()) * 32 - flat_mask.numel()
    bits = torch.nn.functional.pad(flat_mask, (0, padding), value=True).view(-1, 32)
    return (bits.long() << torch.arange(32, device=flat_mask.device)).sum(dim=1).to(torch.int32)


def unpack(words: Tensor, bit_count: int) -> Tensor:
    shifts = torch.arange(32, device=words.device, dtype=torch.int32)
    return ((words[:, None] >> shifts) & 1).bool().view(-1)[:bit_count]
