"""The op that implements `mix_targets` for class indices."""

from typing import NamedTuple

from torch import Tensor

from .._dispatch import value_checks
from .._dispatch.operator import Operator
from .._utils.types import Size
from ..backends import Kernels
from ..reference.targets import mix_dense_targets


class DenseTargetsArgs(NamedTuple):
    target: Tensor  # contiguous int64
    perm: Tensor
    lam: Tensor
    num_classes: Size
    smoothing: float
    ignore_index: int


class _DenseTargets(Operator[DenseTargetsArgs, Tensor]):
    name = "mix_dense_targets"

    def allocate(self, args: DenseTargetsArgs) -> Tensor:
        return args.lam.new_empty(args.lam.shape[0], args.num_classes)

    def launch(self, kernels: Kernels, out: Tensor, args: DenseTargetsArgs) -> None:
        kernels.mix_dense_targets(
            out, args.target, args.perm, args.lam, args.smoothing, args.ignore_index
        )

    def compute_reference(self, args: DenseTargetsArgs) -> Tensor:
        target, perm, lam, num_classes, smoothing, ignore_index = args
        target = value_checks.check_labels(target, num_classes, ignore_index)
        return mix_dense_targets(target, perm, lam, num_classes, smoothing, ignore_index)


dense_targets_op = _DenseTargets()
