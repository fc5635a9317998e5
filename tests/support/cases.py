"""A table with one row per way of calling an op.

An op that is added here is tested for autograd, in-place use, PyTorch features, GPU streams and
graphs, and Triton compilation.
"""

import dataclasses
from collections.abc import Callable

import pytest
import torch

import regkernels as rk

from .tensors import make_random_tensor

IMAGE_SHAPE = (4, 3, 6, 8)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    call: Callable  # (*inputs, key=, [p=], [inplace=]) -> a tensor
    shapes: tuple = (IMAGE_SHAPE,)
    takes_p: bool = True
    in_place: bool = True
    gpu_kernels: tuple = ("cuda", "triton")
    takes_dtensor: bool = True
    is_product: bool = False
    is_linear: bool = True  # a single-input op then returns its input when p = 0

    def make_inputs(self, dtype=torch.float32, device="cpu", grad=True, shapes=None):
        return [
            make_random_tensor(shape, dtype, device, seed).requires_grad_(grad)
            for seed, shape in enumerate(shapes or self.shapes)
        ]


TRITON_ONLY = {"gpu_kernels": ("triton",)}
NORM_OPTIONS = {**TRITON_ONLY, "in_place": False, "takes_dtensor": False}
NO_RATE_OPTIONS = {**TRITON_ONLY, "takes_p": False, "takes_dtensor": False}
NORM_SHAPE = (4, 6, 16)


def combine_norm_outputs(outputs):
    normed, summed = outputs
    return normed + summed.sin()


def make_feature_rates(x):
    return torch.arange(x.shape[-1], device=x.device) / x.shape[-1]


def compute_mixup_loss(logits, key=None):
    _, perm, lam = rk.mixup(logits.detach()[:, :0], per_sample=True, key=key)
    target = torch.arange(logits.shape[0], device=logits.device) % 3
    return rk.cross_entropy(
        logits, target, perm=perm, lam=lam, label_smoothing=0.1, reduction="none"
    )


def apply_attention(query, keys, value, bias, p=0.3, training=True, key=None):
    p = p if training else 0.0
    return rk.scaled_dot_product_attention(query, keys, value, bias, p, dropout_key=key)


CASES = [
    Case("dropout", lambda x, p=0.3, **options: rk.dropout(x, p, **options)),
    Case(
        "shared_dropout",
        lambda x, p=0.3, **options: rk.dropout(x, p, shared_dims=(2, 3), **options),
    ),
    Case("stochastic_depth", lambda x, p=0.3, **options: rk.stochastic_depth(x, p, **options)),
    Case("dropblock", lambda x, p=0.3, **options: rk.dropblock(x, p, 3, **options)),
    Case(
        "exact_shared_dropblock",
        lambda x, p=0.3, **options: rk.dropblock(
            x, p, (2, 3), share_channels=True, exact_rate=True, **options
        ),
    ),
    Case(
        "dropconnect",
        lambda x, w, b, p=0.3, **options: rk.dropconnect(x, w, b, p, **options),
        shapes=((4, 16), (5, 16), (5,)),
        in_place=False,
        takes_dtensor=False,
        is_product=True,
    ),
    Case(
        "batch_dropconnect",
        lambda x, w, b, p=0.3, **options: rk.dropconnect(x, w, b, p, per_example=False, **options),
        shapes=((4, 16), (5, 16), (5,)),
        in_place=False,
        takes_dtensor=False,
        is_product=True,
    ),
    Case(
        "cutout",
        lambda x, **options: rk.cutout(x, 3, 2, 0.5, **options),
        takes_p=False,
        takes_dtensor=False,
    ),
    Case(
        "mixup",
        lambda x, **options: rk.mixup(x, per_sample=True, **options).x,
        takes_p=False,
        takes_dtensor=False,
    ),
    Case(
        "dropout_add",
        lambda x, r, b=None, p=0.3, **options: rk.dropout_add(x, r, p, bias=b, **options),
        shapes=(IMAGE_SHAPE, IMAGE_SHAPE, IMAGE_SHAPE[-1:]),
        **TRITON_ONLY,
    ),
    Case(
        "activation_dropout",
        lambda x, b=None, p=0.3, **options: rk.activation_dropout(x, p, bias=b, **options),
        shapes=(IMAGE_SHAPE, IMAGE_SHAPE[-1:]),
        in_place=False,
        **TRITON_ONLY,
    ),
    Case(
        "relu_dropblock",
        lambda x, p=0.3, **options: rk.dropblock(x, p, 3, relu=True, **options),
        is_linear=False,
        **TRITON_ONLY,
    ),
    Case(
        "dropblock_add",
        lambda x, r, p=0.3, **options: rk.dropblock(x, p, 3, residual=r, **options),
        shapes=(IMAGE_SHAPE, IMAGE_SHAPE),
        **TRITON_ONLY,
    ),
    Case(
        "layer_norm",
        lambda x, r, w, b, p=0.3, **options: combine_norm_outputs(
            rk.dropout_add_layer_norm(x, r, w, b, p, **options)
        ),
        shapes=(NORM_SHAPE, NORM_SHAPE, NORM_SHAPE[-1:], NORM_SHAPE[-1:]),
        **NORM_OPTIONS,
    ),
    Case(
        "rms_norm",
        lambda x, r, w, p=0.3, **options: rk.dropout_add_rms_norm(x, r, w, p, **options)[0],
        shapes=(NORM_SHAPE, NORM_SHAPE, NORM_SHAPE[-1:]),
        **NORM_OPTIONS,
    ),
    Case(
        "attention",
        apply_attention,
        shapes=((2, 3, 4, 6), (2, 3, 5, 6), (2, 3, 5, 7), (4, 5)),
        in_place=False,
        gpu_kernels=(),
        takes_dtensor=False,
        is_product=True,
    ),
    Case(
        "cutmix",
        lambda x, **options: rk.cutmix(x, 8.0, per_sample=True, **options).x,
        **NO_RATE_OPTIONS,
    ),
    Case(
        "random_erase",
        lambda x, **options: rk.random_erase(x, 0.9, fill="normal", **options),
        **NO_RATE_OPTIONS,
    ),
    Case("cross_entropy", compute_mixup_loss, shapes=((4, 24),), in_place=False, **NO_RATE_OPTIONS),
    Case(
        "dropout_linear",
        lambda x, w, b, p=0.3, **options: rk.dropout_linear(x, w, b, p, **options),
        shapes=((2, 3, 8), (4, 8), (4,)),
        in_place=False,
        takes_dtensor=False,
        is_product=True,
        **TRITON_ONLY,
    ),
    Case(
        "alpha_dropout",
        lambda x, p=0.3, **options: rk.alpha_dropout(x, p, **options),
        **TRITON_ONLY,
    ),
    Case(
        "gaussian_dropout",
        lambda x, p=0.3, **options: rk.gaussian_dropout(x, p, **options),
        **TRITON_ONLY,
    ),
    Case(
        "gaussian_noise",
        lambda x, p=0.3, **options: rk.gaussian_noise(x, p, **options),
        **TRITON_ONLY,
    ),
    Case(
        "concrete_dropout",
        lambda x, logit, **options: rk.concrete_dropout(x, logit, temperature=0.5, **options),
        shapes=(IMAGE_SHAPE, IMAGE_SHAPE[-1:]),
        in_place=False,
        **NO_RATE_OPTIONS,
    ),
    Case(
        "gaussian_sample",
        lambda x, **options: rk.gaussian_sample(x, x.square() + 1, **options),
        in_place=False,
        **NO_RATE_OPTIONS,
    ),
    Case(
        "spec_augment",
        lambda x, **options: rk.spec_augment(x, time_width=3, freq_width=2, **options),
        **NO_RATE_OPTIONS,
    ),
    Case(
        "rate_dropout",
        lambda x, **options: rk.dropout(x, make_feature_rates(x), **options),
        **NO_RATE_OPTIONS,
    ),
    Case(
        "fractional_pool",
        lambda x, **options: rk.fractional_max_pool2d(x, 2, (4, 5), **options),
        in_place=False,
        **NO_RATE_OPTIONS,
    ),
    Case(
        "stochastic_pool",
        lambda x, **options: rk.stochastic_pool2d(x, 3, 2, **options),
        in_place=False,
        **NO_RATE_OPTIONS,
    ),
]


def parametrize_cases(predicate=lambda case: True):
    selected = [case for case in CASES if predicate(case)]
    return pytest.mark.parametrize("case", selected, ids=[case.name for case in selected])


def compute_output_and_gradients(function, inputs):
    out = function(*inputs)
    grad = make_random_tensor(out.shape, out.dtype, out.device, seed=99)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad)]
