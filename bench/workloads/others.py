"""Workloads of the noise, pooling and penalty ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import regkernels as rk

from .fused import SEQUENCE_OPTIONS
from .workload import Shape, Workload, import_lazily, sample_image_shapes

models = import_lazily("torchvision.models")

FEATURE_MAP_OPTIONS: dict[str, Any] = {
    "shape": (32, 64, 32, 32),
    "small_shape": (2, 2, 16, 16),
    "sample_shapes": sample_image_shapes,
}


def create_feature_rates(x: Tensor) -> Tensor:
    return torch.linspace(0, 0.5, x.shape[-1], device=x.device)


def apply_per_feature_dropout(x: Tensor) -> Tensor:
    p = create_feature_rates(x)
    return (x * (torch.rand(x.shape, device=x.device) >= p) / (1 - p)).to(x.dtype)


def apply_concrete_dropout(x: Tensor, logit: Tensor) -> Tensor:
    keep_weight = torch.sigmoid((torch.rand_like(x).logit(1e-7) - logit) / 0.1)
    return x * keep_weight / (1 - logit.sigmoid())


def create_mean_and_variance(shape: Shape, create_tensor: Callable[..., Tensor]) -> list[Tensor]:
    mean, variance = create_tensor(shape), create_tensor(shape)
    variance.detach().abs_().add_(0.01)
    return [mean, variance]


def apply_spec_augment(x: Tensor) -> Tensor:
    """Combines the frequency and time masks first, so that x is read once."""
    masks = []
    for extent, max_width in (x.shape[1], 27), (x.shape[2], 100):
        width = torch.randint(min(max_width, extent) + 1, (len(x), 2, 1), device=x.device)
        start = (torch.rand(width.shape, device=x.device) * (extent + 1 - width)).long()
        index = torch.arange(extent, device=x.device)
        masks.append(((index >= start) & (index < start + width)).any(dim=1))
    return x.masked_fill(masks[0][:, :, None] | masks[1][:, None], 0)


def apply_stochastic_pool(x: Tensor) -> Tensor:
    """Samples from cumulative sums, which is several times faster than torch.multinomial."""
    windows = x.relu().unfold(2, 2, 2).unfold(3, 2, 2).flatten(4)
    cumulative = windows.detach().cumsum(dim=4)
    threshold = torch.rand_like(cumulative[..., -1:]) * cumulative[..., -1:]
    index = (cumulative <= threshold).sum(dim=4, keepdim=True).clamp(max=3)
    return windows.gather(4, index)[..., 0]


@functools.cache
def get_resnet50_shapes() -> list[torch.Size]:
    with torch.device("meta"):
        return [parameter.shape for parameter in models.resnet50().parameters()]


def compute_penalty_in_python(*weights: Tensor) -> Any:
    return 1e-5 * sum(w.abs().sum() for w in weights) + 1e-4 / 2 * sum(
        w.square().sum() for w in weights
    )


def bind_gradients(function: Any) -> Any:
    def apply_to_gradients(*weights: Tensor) -> None:
        for weight in weights if weights[0].grad is None else ():
            weight.grad = torch.zeros_like(weight)
        function(weights, [weight.grad for weight in weights])

    return apply_to_gradients


def add_penalty_with_foreach(weights: Any, grads: Any) -> None:
    torch._foreach_add_(grads, weights, alpha=1e-4)
    torch._foreach_add_(grads, torch._foreach_sign(weights), alpha=1e-5)


RESNET_WEIGHT_OPTIONS: dict[str, Any] = {
    "shape": (25_557_032,),
    "small_shape": (),
    "sample_shapes": lambda rng: [],
    "create_inputs": lambda shape, create_tensor: [
        create_tensor(size) for size in get_resnet50_shapes()
    ],
    "eager_only": ("torch",),
    "large_batch_factor": 1,
    "has_other_inputs": False,
}

WORKLOADS = [
    Workload(
        "alpha_dropout",
        function=lambda x: rk.alpha_dropout(x, 0.1),
        baselines={"torch": lambda x: F.alpha_dropout(x, 0.1, True)},
        create_module=lambda x: rk.nn.AlphaDropout(0.1),
        **SEQUENCE_OPTIONS,
    ),
    Workload(
        "gaussian_dropout",
        function=lambda x: rk.gaussian_dropout(x, 0.2),
        baselines={"torch": lambda x: x * (1 + 0.5 * torch.randn_like(x))},
        create_module=lambda x: rk.nn.GaussianDropout(0.2),
        is_memory_bound=False,
        **SEQUENCE_OPTIONS,
    ),
    Workload(
        "gaussian_noise",
        function=lambda x: rk.gaussian_noise(x, 0.1),
        baselines={"torch": lambda x: x + 0.1 * torch.randn_like(x)},
        create_module=lambda x: rk.nn.GaussianNoise(0.1),
        is_memory_bound=False,
        **SEQUENCE_OPTIONS,
    ),
    Workload(
        "concrete_dropout",
        function=rk.concrete_dropout,
        baselines={"torch": apply_concrete_dropout},
        create_inputs=lambda shape, create_tensor: [create_tensor(shape), create_tensor((1,))],
        is_memory_bound=False,
        **SEQUENCE_OPTIONS,
    ),
    Workload(
        "gaussian_sample",
        function=rk.gaussian_sample,
        baselines={"torch": lambda mean, variance: mean + torch.randn_like(mean) * variance.sqrt()},
        create_inputs=create_mean_and_variance,
        memory_bound_baseline=torch.add,
        is_memory_bound=False,
        **SEQUENCE_OPTIONS,
    ),
    Workload(
        "spec_augment",
        (32, 80, 1500),
        (2, 16, 32),
        rk.spec_augment,
        {"torch": apply_spec_augment},
        lambda rng: [(rng.randint(4, 40), 128, rng.randint(300, 3000))],
        create_module=lambda x: rk.nn.SpecAugment(),
        layouts=("strided",),
    ),
    Workload(
        "dropout_at_rates",
        function=lambda x: rk.dropout(x, create_feature_rates(x)),
        baselines={"torch": apply_per_feature_dropout},
        **SEQUENCE_OPTIONS,
    ),
    Workload(
        "fractional_max_pool2d",
        function=lambda x: rk.fractional_max_pool2d(x, 2, output_ratio=0.7),
        baselines={"torch": lambda x: F.fractional_max_pool2d(x, 2, output_ratio=(0.7, 0.7))},
        create_module=lambda x: rk.nn.FractionalMaxPool2d(2, output_ratio=0.7),
        is_memory_bound=False,
        **FEATURE_MAP_OPTIONS,
    ),
    Workload(
        "fractional_max_pool3d",
        (8, 16, 16, 32, 32),
        (1, 2, 8, 8, 8),
        lambda x: rk.fractional_max_pool3d(x, 2, output_ratio=0.7),
        {"torch": lambda x: F.fractional_max_pool3d(x, 2, output_ratio=0.7)},
        lambda rng: [(rng.randint(1, 4), 3, *(rng.randint(20, 45) for _ in range(3)))],
        create_module=lambda x: rk.nn.FractionalMaxPool3d(2, output_ratio=0.7),
        is_memory_bound=False,
    ),
    Workload(
        "stochastic_pool2d",
        function=lambda x: rk.stochastic_pool2d(x, 2),
        baselines={"torch": apply_stochastic_pool},
        create_module=lambda x: rk.nn.StochasticPool2d(2),
        is_memory_bound=False,
        **FEATURE_MAP_OPTIONS,
    ),
    Workload(
        "elastic_net",
        function=lambda *weights: rk.elastic_net(weights, 1e-5, 1e-4),
        baselines={"torch": compute_penalty_in_python},
        memory_bound_baseline=lambda *weights: tuple(torch._foreach_mul(weights, 1.1)),
        supports_compile=False,
        **RESNET_WEIGHT_OPTIONS,
    ),
    Workload(
        "elastic_net_grad",
        function=bind_gradients(lambda weights, _: rk.elastic_net_grad_(weights, 1e-5, 1e-4)),
        baselines={"torch": bind_gradients(add_penalty_with_foreach)},
        memory_bound_baseline=bind_gradients(
            lambda weights, grads: torch._foreach_add_(grads, weights, alpha=1e-4)
        ),
        backward=False,
        supports_compile=False,
        **RESNET_WEIGHT_OPTIONS,
    ),
    Workload(
        "gradient_noise",
        function=bind_gradients(lambda weights, _: rk.gradient_noise_(weights, 0)),
        baselines={
            "torch": bind_gradients(
                lambda _, grads: [grad.add_(torch.randn_like(grad), alpha=0.1) for grad in grads]
            )
        },
        memory_bound_baseline=bind_gradients(lambda _, grads: torch._foreach_add_(grads, 0.1)),
        is_memory_bound=False,
        backward=False,
        supports_compile=False,
        **RESNET_WEIGHT_OPTIONS,
    ),
]
