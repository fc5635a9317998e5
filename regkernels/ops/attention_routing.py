"""Decides whether attention off the CPU backend runs the Triton kernels or PyTorch's."""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.compiler import is_compiling

from .._torch_compat.constants import mark_constant_result
from .._utils.checks import cast_for_autocast, get_autocast_dtype
from ..backends import get_unavailable_reason, selection
from ..backends.attention_config import MAX_WIDTH, get_min_faster_size
from .attention_gpu import MAX_LENGTH, get_architecture, get_mask_type

_HALF_DTYPES = torch.bfloat16, torch.float16
_MIN_ARCHITECTURE = 80  # below it, Triton uses no tensor cores
_CUDNN_ARCHITECTURES = 90, 100, 103  # where PyTorch prefers cuDNN to its unfused path

# The global state that decides whether PyTorch has a fused kernel for a call, and the CPU's tiles.
ATTENTION_STATE = (
    cuda.flash_sdp_enabled,
    cuda.mem_efficient_sdp_enabled,
    cuda.cudnn_sdp_enabled,
    torch.are_deterministic_algorithms_enabled,
    torch.get_num_threads,
)


def is_triton_forced() -> bool:
    return selection.get_forced_backend() == "triton"


@mark_constant_result
def _get_usable_architecture(device: torch.device) -> int:
    """Returns 0 unless the device is a GPU on which the kernels run by default."""
    architecture = get_architecture(device)
    is_usable = architecture >= _MIN_ARCHITECTURE and not get_unavailable_reason("triton", device)
    return architecture if is_usable else 0


def get_unsupported_reason(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    """Returns why the Triton kernels cannot run a call, or None if they can."""
    if not is_triton_forced():
        if (forced := selection.get_forced_backend()) is not None:
            return f"the {forced} backend is forced"
        if not _get_usable_architecture(query.device):
            return "the kernel needs Triton and an NVIDIA GPU of compute capability 8.0 or more"
    if query.dtype == torch.float64:
        return "the kernel does not support float64"
    if max(query.shape[-1], value.shape[-1]) > MAX_WIDTH:
        return f"the kernel supports head widths up to {MAX_WIDTH}"
    if max(query.shape[-2], key.shape[-2]) >= MAX_LENGTH:
        return f"the kernel supports lengths below {MAX_LENGTH}"
    return None


def _has_fused_pytorch_kernel(
    tensors: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    p: float,
    is_causal: bool,
    enable_gqa: bool,
    architecture: int,
) -> bool:
    query, key, value = tensors
    if get_autocast_dtype(query) != query.dtype or not query.dtype == key.dtype == value.dtype:
        query, key, value = (cast_for_autocast(tensor) for tensor in tensors)
    params = cuda.SDPAParams(query, key, value, mask, p, is_causal, enable_gqa)
    return (
        cuda.can_use_flash_attention(params)
        or cuda.can_use_efficient_attention(params)
        or (architecture in _CUDNN_ARCHITECTURES and cuda.can_use_cudnn_attention(params))
    )


def get_pytorch_reason(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    is_causal: bool,
    enable_gqa: bool,
) -> str | None:
    """Returns why a call with a float rate and no key runs PyTorch's kernel, or None if it runs
    Triton's. Grad mode is not read: a checkpoint's two passes must choose alike."""
    if reason := get_unsupported_reason(query, key, value):
        return reason
    if is_triton_forced():
        return None
    architecture, width = _get_usable_architecture(query.device), query.shape[-1]
    min_size = None
    if get_autocast_dtype(query) in _HALF_DTYPES and value.shape[-1] == width:
        min_size = get_min_faster_size(architecture, get_mask_type(mask, is_causal), int(width))
    # A compiled graph does not depend on the lengths.
    if min_size is not None and (
        is_compiling() or query.numel() * key.shape[-2] >= min_size * width
    ):
        return None
    tensors = query, key, value
    if not _has_fused_pytorch_kernel(tensors, mask, p, is_causal, enable_gqa, architecture):
        return None  # PyTorch would store the weights
    if min_size is None:
        return (
            f"the kernel is not measured faster for this dtype, width and mask on sm_{architecture}"
        )
    return f"PyTorch's kernel is faster below {min_size:,} attention weights"
