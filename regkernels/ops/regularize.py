"""Optimizer hooks that apply a penalty, gradient noise and a max-norm constraint in each step."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch_compat.distributed import register_optional_checkpoint_keys
from .._utils.checks import check_nonnegative, check_positive
from .._utils.dtypes import get_compute_dtype
from .._utils.optimizers import get_loss_scale, should_skip_step_hook, unwrap_optimizer
from .._utils.parameters import Parameters, check_parameters
from .._utils.types import KeyWords
from .gradient_noise import add_gradient_noise_, broadcast_new_key, is_distributed
from .penalty import add_penalty_gradient_, elastic_net

# Entries of the optimizer's first parameter group, and therefore of its state dict.
_NOISE_SEED = "regkernels_noise_seed"
_NOISE_STEP = "regkernels_noise_step"


def _initialize_noise_state(group: dict[str, Any], device: torch.device) -> None:
    """Stores rank 0's seed in `group`, so that replicas add equal noise with no collective in each
    step, which would hang on uneven inputs."""
    if _NOISE_SEED not in group and is_distributed():
        # Checkpoints from release 0.2.0, or from a run without noise, have neither entry.
        register_optional_checkpoint_keys(_NOISE_SEED, _NOISE_STEP)
        group[_NOISE_SEED], group[_NOISE_STEP] = int(broadcast_new_key(device)[0]), 0


def _get_next_noise_key(group: dict[str, Any], device: torch.device) -> KeyWords | None:
    """Returns None in a single process, where noise uses the default generator like any op."""
    _initialize_noise_state(group, device)
    if _NOISE_SEED not in group:
        return None
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "noise must be 0 while a distributed optimizer's step is captured in a CUDA graph,"
            " because every replay would add the same noise; call gradient_noise_ instead"
        )
    group[_NOISE_STEP] += 1
    return KeyWords(group[_NOISE_SEED], group[_NOISE_STEP], device)


def _clamp_row_norms_(weights: Iterable[Tensor], max_norm: float) -> None:
    for weight in weights:
        if weight.dim() > 1 and weight.requires_grad:
            dims, dtype = tuple(range(1, weight.dim())), get_compute_dtype(weight.dtype)
            norms = torch.linalg.vector_norm(weight, dim=dims, keepdim=True, dtype=dtype)
            weight.mul_(max_norm / norms.clamp(min=max_norm))


class Regularizer:
    """The handle that `regularize` returns. `l1`, `l2`, `noise` and `max_norm` can be assigned
    between steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        params: Parameters | None,
        l1: float,
        l2: float,
        noise: float,
        max_norm: float | None,
    ) -> None:
        self.l1, self.l2, self.noise, self.max_norm = l1, l2, noise, max_norm
        self._params = None if params is None else check_parameters(params)
        optimized = {weight for group in optimizer.param_groups for weight in group["params"]}
        if not optimized.issuperset(self._params or ()):
            raise ValueError("params must be among the optimizer's parameters")
        weights = self._get_weights(optimizer)
        self._check_options(weights)
        if self.noise:
            # torch.distributed.checkpoint loads only the entries that exist before the load.
            _initialize_noise_state(optimizer.param_groups[0], weights[0].device)
        # Pickles refer to these two methods by name.
        self._hooks = (
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        )

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _get_weights(self, optimizer: Optimizer) -> list[Tensor]:
        return self._params or [w for group in optimizer.param_groups for w in group["params"]]

    def _check_options(self, weights: Sequence[Tensor]) -> None:
        for name in "l1", "l2", "noise":
            setattr(self, name, check_nonnegative(name, getattr(self, name)))
        if self.max_norm is not None:
            self.max_norm = check_positive("max_norm", self.max_norm)
            if all(weight.dim() < 2 for weight in weights):
                raise ValueError("max_norm requires a weight of two or more dimensions, got none")

    def _before_step(
        self, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        if should_skip_step_hook(optimizer):
            return None
        weights = self._get_weights(optimizer)
        self._check_options(weights)
        group = optimizer.param_groups[0]
        key = _get_next_noise_key(group, weights[0].device) if self.noise else None

        @torch.no_grad()
        def update_gradients() -> None:
            scale = get_loss_scale(optimizer, kwargs)
            if self.l1 or self.l2:
                add_penalty_gradient_(weights, self.l1, self.l2, scale)
            if self.noise:
                std = self.noise if scale is None else self.noise * scale
                add_gradient_noise_(weights, std, key)

        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            update_gradients()
            return None

        def run_regularized_closure() -> object:
            """The closure computes the gradients, and a line search also reads the loss."""
            loss = closure()
            update_gradients()
            if loss is None or not (self.l1 or self.l2):
                return loss
            return loss + elastic_net([w.detach() for w in weights], self.l1, self.l2)

        if len(args) > 1:
            return (args[0], run_regularized_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": run_regularized_closure}

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self.max_norm is not None and not should_skip_step_hook(optimizer):
            _clamp_row_norms_(self._get_weights(optimizer), self.max_norm)


def regularize(
    optimizer: Optimizer,
    *,
    l1: float = 0.0,
    l2: float = 0.0,
    noise: float = 0.0,
    max_norm: float | None = None,
    params: Parameters | None = None,
) -> Regularizer:
    """Regularizes `params`, or all of the optimizer's parameters, in each `optimizer.step()`.

    Before the step, the gradient of `elastic_net` and Gaussian noise with standard deviation
    `noise` are added to the gradients: once, after accumulation and clipping, and independently of
    a `GradScaler`'s scale. After the step, each `weight[i]` of a weight with two or more dimensions
    is scaled to an L2 norm of at most `max_norm` (Srivastava et al. 2014). Returns a handle with a
    `remove()` method, and with these four options as writable attributes.

    Under `torch.distributed`, replicas add equal noise. Every rank must enable `noise`: the seed is
    broadcast once from rank 0, and is saved with the step count in the optimizer's state dict.

    >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
    >>> optimizer = torch.optim.SGD([w], lr=1.0)
    >>> handle = rk.regularize(optimizer, l1=0.5)
    >>> (0 * w).sum().backward()
    >>> optimizer.step()
    >>> w.tolist()
    [2.5, -3.5]
    """
    return Regularizer(unwrap_optimizer(optimizer), params, l1, l2, noise, max_norm)
