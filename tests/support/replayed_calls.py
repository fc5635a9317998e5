"""The calls that must be replayed, and their comparison with the same calls in Python."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

import regkernels as rk
from regkernels._dispatch import operator, replay
from regkernels._utils.call_recorder import REPLAY_BLOCKERS
from regkernels.ops import block_ops, skipping
from regkernels.ops.dropblock import sample_dropblock_mask
from regkernels.ops.dropblock_add import dropblock_add_relu

ROWS, IMAGES, HEADS, WIDTH = (3, 5, 16), (2, 3, 8, 8), (1, 2, 12, 16), (16,)
LINEAR = ROWS, (8, 16), (8,)
# Backward is recorded in its second call after forward was.
WARMUP_CALLS = replay.CALLS_BEFORE_RECORDING + 2


class Call(NamedTuple):
    function: Callable  # of a rate and the tensors
    shapes: tuple
    is_enabled: bool = False
    requires_triton: bool = False  # On a GPU, a small call would otherwise use PyTorch's kernel.

    def make_inputs(self, seed, device="cpu", dtype=torch.float32, requires_grad=True):
        generator = torch.Generator().manual_seed(seed)
        tensors = [torch.randn(shape, generator=generator) for shape in self.shapes]
        return [tensor.to(device, dtype).requires_grad_(requires_grad) for tensor in tensors]

    def activate(self, device="cpu"):
        stack = contextlib.ExitStack()
        if self.requires_triton and torch.device(device).type == "cuda":
            stack.enter_context(rk.use_backend("triton"))
        if self.is_enabled:
            rk.enable()
            stack.callback(rk.disable)
        return stack


def compute_loss(p, logits):
    labels = torch.arange(len(logits), device=logits.device)
    return rk.cross_entropy(logits, labels, perm=labels.flip(0), lam=p, label_smoothing=0.1)


def apply_module(module):
    def call(p, x):
        module.p = p
        return module(x)

    return call


def skip_samples(p, x, scale=None):
    """A batch of four keeps two samples at any rate from 0.5 to 0.75."""
    selection = skipping.choose_samples(x, 0.5 + p / 4, 2, True)
    residual, selected = skipping.fork_samples(x, selection)
    update = selected * skipping.gather_samples(x, selection)
    return skipping.add_samples(residual, update, selection, scale)


def add_dropblocks(p, x, residual):
    masks = [sample_dropblock_mask(x, p, 3, False, False) for _ in range(2)]
    return dropblock_add_relu(x, residual, *masks)


CALLS = {
    "skipping": Call(skip_samples, ((4, 3, 16),)),
    "gaussian_noise": Call(lambda p, x: rk.gaussian_noise(x, p).sin(), (ROWS,)),
    "dropblock_add_relu": Call(add_dropblocks, (IMAGES, IMAGES)),
    "scaled_skipping": Call(skip_samples, ((4, 3, 16), WIDTH)),
    "dropout": Call(lambda p, x: rk.dropout(x, p), (ROWS,)),
    "transposed": Call(lambda p, x: rk.dropout(x.mT, p=p), (ROWS,)),
    "inplace": Call(lambda p, x: rk.dropout(x * 2, p, inplace=True), (ROWS,)),
    "channels": Call(lambda p, x: rk.dropout(x, p, shared_dims=(2, 3)), (IMAGES,)),
    "stochastic_depth": Call(lambda p, x: rk.stochastic_depth(x, p), (ROWS,)),
    "module": Call(apply_module(rk.nn.Dropout()), (ROWS,)),
    "channels_module": Call(apply_module(rk.nn.Dropout2d()), (IMAGES,)),
    "enabled": Call(lambda p, x: F.dropout(x, p), ((64, 32),), True),
    "enabled_alpha": Call(lambda p, x: F.alpha_dropout(x, p, True), ((64, 32),), True),
    "add": Call(lambda p, x, y, bias: rk.dropout_add(x, y, p, bias=bias), (ROWS, ROWS, WIDTH)),
    "activation": Call(lambda p, x, bias: rk.activation_dropout(x, p, bias=bias), (ROWS, WIDTH)),
    "layer_norm": Call(
        lambda p, *tensors: rk.dropout_add_layer_norm(*tensors, p), (ROWS, ROWS, WIDTH, WIDTH)
    ),
    "rms_norm": Call(
        lambda p, x, weight: rk.dropout_add_rms_norm(x, None, weight, p), (ROWS, WIDTH)
    ),
    "block_add": Call(lambda p, x, y: block_ops.dropout_add(x, p, y, True), (ROWS, ROWS)),
    "block_activation": Call(
        lambda p, x: block_ops.activation_dropout(x, p, "relu", True), (ROWS,)
    ),
    "block_norm": Call(
        lambda p, x, y, *affine: block_ops.dropout_add_norm(
            x, p, y, True, *affine, 1e-5, True, False
        )[0],
        (ROWS, ROWS, WIDTH, WIDTH),
    ),
    "dropconnect": Call(lambda p, *tensors: rk.dropconnect(*tensors, 0.25), LINEAR),
    "shared_dropconnect": Call(
        lambda p, *tensors: rk.dropconnect(*tensors, 0.25, per_example=False), LINEAR
    ),
    "attention": Call(
        lambda p, q, k, v: rk.scaled_dot_product_attention(q, k, v, None, p, is_causal=True),
        (HEADS,) * 3,
        requires_triton=True,
    ),
    "attention_bias": Call(
        lambda p, q, k, v, bias: rk.scaled_dot_product_attention(q, k, v, bias, dropout_p=p),
        (HEADS, HEADS, HEADS, (1, 2, 12, 12)),
        requires_triton=True,
    ),
    "enabled_attention": Call(
        lambda p, q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=p),
        ((1, 2, 128, 16),) * 3,
        True,
        requires_triton=True,
    ),
    "loss": Call(compute_loss, ((4, 16),)),
    "fractional_pool2d": Call(lambda p, x: rk.fractional_max_pool2d(x, 2, 5), (IMAGES,)),
    "fractional_pool3d": Call(lambda p, x: rk.fractional_max_pool3d(x, 2, 2), (IMAGES,)),
    "stochastic_pool": Call(lambda p, x: rk.stochastic_pool2d(x, 2), (IMAGES,)),
}


@contextlib.contextmanager
def disable_replay():
    REPLAY_BLOCKERS.append(blocker := lambda: True)
    try:
        yield
    finally:
        REPLAY_BLOCKERS.remove(blocker)


@contextlib.contextmanager
def forbid_python_dispatch():
    """Fails if an op's Python code selects a backend, which it does before any launch."""
    error = AssertionError("the call ran in Python")
    with mock.patch.object(operator, "get_kernels", side_effect=error):
        yield


def run_call(call, seed, p, **options):
    """Returns the outputs, the gradients, and the generator's state after the call."""
    inputs = call.make_inputs(seed, **options)
    torch.manual_seed(seed)
    outputs = call.function(p, *inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    grads = ()
    if outputs[0].requires_grad:
        grads = torch.autograd.grad(outputs, inputs, [torch.randn_like(y) for y in outputs])
    get_state = torch.cuda.get_rng_state if inputs[0].is_cuda else torch.get_rng_state
    return [*outputs, *grads, get_state()]


def warm_up(call, **options):
    for _ in range(WARMUP_CALLS):
        run_call(call, 0, 0.3, **options)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    assert [type(y.grad_fn).__name__ for y in actual] == [
        type(y.grad_fn).__name__ for y in expected
    ]
