"""A benchmark workload for every public op."""

from . import augmentation, dropout_linear, fused, masks, others
from .workload import Shape, Workload

WORKLOADS = (
    masks.WORKLOADS
    + augmentation.WORKLOADS
    + fused.WORKLOADS
    + dropout_linear.WORKLOADS
    + others.WORKLOADS
)
BY_NAME = {workload.name: workload for workload in WORKLOADS}

__all__ = ["BY_NAME", "WORKLOADS", "Shape", "Workload"]
