"""Executes the Triton code that Inductor generates for every op that has a fusible form."""

import pytest
import torch

import regkernels as rk
from regkernels._dispatch.operator import Operator
from regkernels.backends import loading
from regkernels.ops import skipping
from regkernels.reference import stream

from ..support.inductor_interpreter import interpret_inductor_kernels
from ..support.tensors import make_random_tensor, parametrize

pytestmark = pytest.mark.oldest_torch


def select_samples(x, key):
    return skipping.choose_samples(x, 0.4, x.shape[0] - 2, True, key)


# The keys are the operators' names.
FUSIBLE_OPS = {
    "dropout": lambda x, key: rk.dropout(x, 0.3, key=key),
    "apply_fused_dropout": lambda x, key: rk.dropout_add(x, x, 0.3, shared_dims=(2, 3), key=key),
    "alpha_dropout": lambda x, key: rk.alpha_dropout(x, 0.3, key=key),
    "apply_block_mask": lambda x, key: rk.dropblock(x, 0.3, 2, key=key),
    "apply_fused_block_mask": lambda x, key: rk.dropblock(
        x, 0.3, 2, share_channels=True, relu=True, key=key
    ),
    "cutout": lambda x, key: rk.cutout(x, 3, key=key),
    "blend": lambda x, key: rk.mixup(x.detach(), per_sample=True, key=key).x,
    "gather_samples": lambda x, key: skipping.gather_samples(x, select_samples(x, key)),
    "add_samples": lambda x, key: skipping.add_samples(x, x[2:], select_samples(x, key)),
}


def find_subclasses(base):
    return {cls for child in base.__subclasses__() for cls in {child} | find_subclasses(child)}


def test_table_lists_every_fusible_op():
    operators = [cls for cls in find_subclasses(Operator) if hasattr(cls, "name")]
    assert {
        cls.name for cls in operators if cls.compute_fusible is not Operator.compute_fusible
    } == {*FUSIBLE_OPS}


@pytest.fixture
def triton_device(device, tmp_path):
    """Yields a device on which Inductor generates Triton code, with a reset compiler."""
    torch.compiler.reset()
    if device != "cpu":
        yield device
        return
    pytest.importorskip("triton")
    if not loading.is_triton_interpreted():
        pytest.skip("Triton's interpreter is disabled when a GPU is present")
    with interpret_inductor_kernels(tmp_path) as sources:
        yield device
    assert sources


def apply_fusible_ops(x, key):
    return {name: op(x, key) for name, op in FUSIBLE_OPS.items()}


def compute_outputs_and_grad(function, x, key):
    outputs = function(x, key)
    loss = sum(out.square().sum() for out in outputs.values())
    return outputs, torch.autograd.grad(loss, x)


@parametrize("dynamic", [False, True])
def test_generated_triton_code_matches_eager(triton_device, dynamic):
    compiled = torch.compile(apply_fusible_ops, fullgraph=True, dynamic=dynamic)
    key = rk.new_key(5, device=triton_device)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(5, 3, 7, 9), (8, 4, 6, 16)][: 1 + dynamic]:
            x = make_random_tensor(shape, device=triton_device).requires_grad_()
            actual = compute_outputs_and_grad(compiled, x, key)
            torch.testing.assert_close(actual, compute_outputs_and_grad(apply_fusible_ops, x, key))


def test_reference_stream_compiles_at_a_large_offset(triton_device):
    """Inductor compiles the reference under `torch.func`, forward-mode AD and export."""

    def generate_mask(key):
        return rk.reference.dropout_mask((50,), 0.3, key, offset=stream.BLOCK_SEEDS)

    key = torch.tensor([5 - 2**62, -(3**39)], device=triton_device)
    assert torch.equal(torch.compile(generate_mask, fullgraph=True)(key), generate_mask(key))
