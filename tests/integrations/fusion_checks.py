"""Compares a converted model with the unconverted one, and counts the fused operations.

Under `rk.enable()` the unconverted model's dropout calls use the same masks as the fused kernels.
"""

import collections
import copy
import functools

import torch

import regkernels as rk
from regkernels.ops import block_ops

from .seeding import call_seeded


def count_fusions(monkeypatch):
    """Returns a counter of the "activation", "add" and "norm" kernels that blocks call."""
    counts = collections.Counter()
    labels = {"activation_dropout": "activation", "dropout_add": "add", "dropout_add_norm": "norm"}

    def call_and_count(function, *args):
        if (result := function(*args)) is not None:
            counts[labels[function.__name__]] += 1
        return result

    for name in labels:
        monkeypatch.setattr(
            block_ops, name, functools.partial(call_and_count, getattr(block_ops, name))
        )
    return counts


def create_converted_copy(model):
    return rk.convert(copy.deepcopy(model))


def run_step(model, compute_output):
    """Returns the output and the parameters' gradients, for a fixed seed."""
    model.zero_grad()
    output = call_seeded(compute_output, model)
    weights = torch.linspace(-1, 1, output.numel(), device=output.device).mul(1000).sin()
    (output * weights.view(output.shape)).sum().backward()
    parameters = model.named_parameters()
    return output.detach(), {name: p.grad for name, p in parameters if p.grad is not None}


def assert_same_step(actual_model, expected_model, compute_output, tolerance=1e-4):
    """`tolerance` bounds the error's norm, relative to that of the output or of all gradients."""
    actual, actual_grads = run_step(actual_model, compute_output)
    expected, expected_grads = run_step(expected_model, compute_output)
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    assert (actual.double() - expected.double()).norm() <= tolerance * expected.double().norm()
    assert list(actual_grads) == list(expected_grads)
    grad_norm = torch.nn.utils.get_total_norm([grad.double() for grad in expected_grads.values()])
    for name, grad in expected_grads.items():
        assert (actual_grads[name].double() - grad.double()).norm() <= tolerance * grad_norm, name
