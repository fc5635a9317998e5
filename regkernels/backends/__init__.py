"""The kernel contract, and the selection of a backend for each device."""

from .contract import CpuKernels, Kernels, TritonKernels
from .selection import (
    NAMES,
    cpu_kernels,
    get_backend_name,
    get_kernels,
    get_unavailable_reason,
    has_cpu_kernels,
    has_triton_kernels,
    use_backend,
)

__all__ = [
    "NAMES",
    "CpuKernels",
    "Kernels",
    "TritonKernels",
    "cpu_kernels",
    "get_backend_name",
    "get_kernels",
    "get_unavailable_reason",
    "has_cpu_kernels",
    "has_triton_kernels",
    "use_backend",
]
