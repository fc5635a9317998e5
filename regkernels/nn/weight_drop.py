"""Dropout or noise on another module's weights."""

import functools
import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from .._dispatch.keys import new_key
from .._patching.module_replicas import ModuleReplicas
from .._torch_compat.modules import has_forward_hooks
from .._utils.checks import check_fraction, check_nonnegative, is_dtensor
from ..ops.dropout import dropout
from ..ops.noise import gaussian_noise
from .base import DropLayer, to_name_tuple
from .scheduled_rate import to_op_rate

# What PyTorch's transformer layers read from their children, mostly to select a fused eval kernel.
_DELEGATED_ATTRIBUTES = (
    "weight", "bias", "eps", "in_proj_weight", "in_proj_bias", "out_proj", "batch_first",
    "embed_dim", "num_heads", "merge_masks", "_qkv_same_embed_dim",
)  # fmt: skip


def _get_weight_names(module: Module) -> list[str]:
    """Returns the names of the parameters, and of weights that are computed from parameters."""
    names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    computed_names = [
        re.sub(r"parametrizations\.(\w+)\.original\d*$|(\w+)_(?:v|orig)$", r"\1\2", name)
        for name in names
    ]
    return list(
        dict.fromkeys(
            names + [name for name in computed_names if _is_computed_weight(module, name)]
        )
    )


def _is_computed_weight(module: Module, name: str) -> bool:
    path, _, attribute = name.rpartition(".")
    owner = module.get_submodule(path)
    return parametrize.is_parametrized(owner, attribute) or isinstance(
        vars(owner).get(attribute), Tensor
    )


class _SampledWeights(DropLayer):
    """Calls `module` with a random perturbation of the weights listed in `names`."""

    def __init__(self, module: Module, names: str | Sequence[str]) -> None:
        super().__init__()
        self.names, weight_names = to_name_tuple(names), _get_weight_names(module)
        if not self.names or any(name not in weight_names for name in self.names):
            raise ValueError(f"names must be among {weight_names}, got {self.names}")
        self.module = module
        for name in self.names:
            self._get_owner(name)

    def __getattr__(self, name: str) -> Any:
        if name not in _DELEGATED_ATTRIBUTES:
            return super().__getattr__(name)
        if self.training and name in to_name_tuple(self.names):
            raise AttributeError(
                f"{type(self).__name__} has no attribute '{name}' in training, where each call"
                f" samples it; call the layer, or read module.{name} for the original values"
            )
        return getattr(self.module, name)

    def _get_owner(self, name: str) -> Module:
        owner = self.module.get_submodule(name.rpartition(".")[0])
        if getattr(owner, "sparse", False) or getattr(owner, "max_norm", None) is not None:
            raise ValueError("module must not be an embedding with sparse=True or max_norm")
        return owner

    def _sample_weight(self, weight: Tensor, key: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def _replace_weight(self, attribute: str, is_set_by_hook: bool, replica: Module) -> None:
        if not is_set_by_hook:
            vars(replica)[attribute] = self._sample_weight(getattr(replica, attribute))
            return
        # The hooks of torch.nn.utils.weight_norm and of pruning recompute it before each call.
        key = new_key(device=next(replica.parameters()).device)

        def resample_weight(module: Module, inputs: object) -> None:
            vars(module)[attribute] = self._sample_weight(vars(module)[attribute], key)

        resample_weight(replica, ())
        replica.register_forward_pre_hook(resample_weight)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.training:
            return self.module(*args, **kwargs)
        names = to_name_tuple(self.names)
        owners = [self._get_owner(name) for name in names]
        if torch.compiler.is_dynamo_compiling() and not any(
            _is_computed_weight(self.module, name) or is_dtensor(attrgetter(name)(self.module))
            for name in names
        ):
            # Dynamo substitutes the weights while it traces, so the module is never modified.
            weights = {name: self._sample_weight(attrgetter(name)(self.module)) for name in names}
            return torch.func.functional_call(self.module, weights, args, kwargs, tie_weights=False)
        replicas = ModuleReplicas(self.module, owners)
        attributes = [name.rpartition(".")[2] for name in names]
        for owner, attribute in dict.fromkeys(zip(owners, attributes, strict=True)):
            is_set_by_hook = attribute in vars(owner) and has_forward_hooks(owner)
            replace = functools.partial(self._replace_weight, attribute, is_set_by_hook)
            replicas.run_when_unsharded(owner, replace)
        return replicas.call_root(args, kwargs, local_names=attributes)


class WeightDrop(_SampledWeights):
    """Calls `module` with dropout on some of its weights: one mask per call (Merity et al. 2018).

    `names` defaults to a recurrent layer's hidden-to-hidden weights, and to "weight" otherwise. A
    weight under weight norm or another parametrization is dropped after it is computed.
    `shared_dims=(1,)` on an Embedding drops whole words. Eval mode uses the original weights.

    `module` is not modified: a shallow copy with the dropped weights runs instead, and is passed to
    its hooks. It can therefore use checkpointing, be sharded by FSDP2, or run in several threads.

    >>> lstm = rk.nn.WeightDrop(torch.nn.LSTM(4, 8, num_layers=2), p=0.5)
    >>> lstm.names
    ('weight_hh_l0', 'weight_hh_l1')
    """

    def __init__(
        self,
        module: Module,
        names: str | Sequence[str] | None = None,
        p: float = 0.5,
        *,
        shared_dims: Sequence[int] = (),
    ) -> None:
        if names is None:
            pattern = r"weight_hh(_l\d+)?(_reverse)?"
            names = [n for n in _get_weight_names(module) if re.fullmatch(pattern, n)] or "weight"
        super().__init__(module, names)
        self.p = check_fraction("p", p)
        self.shared_dims = shared_dims

    def _sample_weight(self, weight: Tensor, key: Tensor | None = None) -> Tensor:
        return dropout(weight, to_op_rate(self.p), shared_dims=self.shared_dims, key=key)

    def extra_repr(self) -> str:
        return self.format_attributes("names", "p", shared_dims=())


class WeightNoise(_SampledWeights):
    """Calls `module` with Gaussian noise on its weights: sampled once per call (Graves 2011).

    `names` defaults to every parameter of two or more dimensions. In other respects it is like
    `WeightDrop`.

    >>> rk.nn.WeightNoise(torch.nn.GRU(4, 8), std=0.075).names
    ('weight_ih_l0', 'weight_hh_l0')
    """

    def __init__(
        self, module: Module, std: float, names: str | Sequence[str] | None = None
    ) -> None:
        if names is None:
            parameters = list(module.named_parameters(remove_duplicate=False))
            names = [name for name, weight in parameters if weight.dim() > 1]
            if len(_get_weight_names(module)) > len(parameters):
                raise ValueError(
                    "names must be given if module has a weight norm or parametrization, got None"
                )
        super().__init__(module, names)
        self.std = check_nonnegative("std", std)

    def _sample_weight(self, weight: Tensor, key: Tensor | None = None) -> Tensor:
        return gaussian_noise(weight, self.std, key=key)

    def extra_repr(self) -> str:
        return self.format_attributes("names", "std")
