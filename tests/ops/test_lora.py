"""The LoRA op against the same formula in unfused ops, which generate the same keys."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import regkernels as rk
from regkernels.ops.lora import apply_dropout_lora

from ..support import replayed_calls
from ..support.tensors import make_random_tensor, parametrize, to_layout

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64
SCALING = 0.5


def make_operands(shape=(3, 5, 24), rank=4, dtypes=(FP32, FP32), device="cpu"):
    """Returns x, weight, bias, down and up. Their values are -1, 0 and 1, so sums are exact."""
    shapes = shape, (10, shape[-1]), (10,), (rank, shape[-1]), (10, rank)
    return [
        make_random_tensor(shape, seed=index)
        .round()
        .clamp(-1, 1)
        .to(device, dtypes[index > 2])
        .requires_grad_()
        for index, shape in enumerate(shapes)
    ]


def compute_fused(x, weight, bias, down, up, p=0.5, dense=True):
    torch.manual_seed(0)
    base = (weight, bias) if dense else (None, F.linear(x, weight, bias))
    return apply_dropout_lora(x, *base, down, up, SCALING, p, True)


def compute_unfused(x, weight, bias, down, up, p=0.5):
    torch.manual_seed(0)
    update = F.linear(F.linear(rk.dropout(x, p).to(down.dtype), down), up) * SCALING
    return (F.linear(x, weight, bias) + update).to(x.dtype)


def run_forward_backward(function, operands):
    out = function(*operands)
    grad = make_random_tensor(out.shape, seed=9).sign().to(out)
    leaves = [tensor for tensor in operands if tensor is not None and tensor.requires_grad]
    return out, *torch.autograd.grad(out, leaves, grad)


def assert_equals_unfused(function, operands, p=0.5):
    expected = run_forward_backward(functools.partial(compute_unfused, p=p), operands)
    torch.testing.assert_close(run_forward_backward(function, operands), expected, rtol=0, atol=0)


@parametrize("dense", [True, False])
@parametrize("has_bias", [True, False])
@parametrize("dtypes", [(FP32, FP32), (BF16, BF16), (BF16, FP32)])
@parametrize("p", [0.0, 0.5])
def test_output_and_gradients_are_exact(device, dense, has_bias, dtypes, p):
    operands = make_operands(dtypes=dtypes, device=device)
    operands[2] = operands[2] if has_bias else None
    assert_equals_unfused(functools.partial(compute_fused, p=p, dense=dense), operands, p)


@parametrize("shape", [(24,), (7, 13), (0, 3, 8), (2, 3, 2, 8)])
@parametrize("layout", ["contiguous", "reversed", "padded_rows", "sequence_first"])
@parametrize("rank", [3, 65])
def test_shapes_and_layouts(shape, layout, rank):
    x, *parameters = make_operands(shape, rank)
    if layout == "sequence_first":
        x = x.movedim(0, max(x.dim() - 2, 0))
    elif x.numel():
        x = to_layout(x.detach(), layout).requires_grad_()
    assert_equals_unfused(compute_fused, [x, *parameters])


@parametrize("trainable_indices", [(0,), (1,), (2,), (3,), (4,), (0, 4), (3, 4)])
@parametrize("rank", [3, 65])
def test_frozen_operands(device, trainable_indices, rank):
    operands = make_operands(rank=rank, device=device)
    for index, operand in enumerate(operands):
        operand.requires_grad_(index in trainable_indices)
    assert_equals_unfused(compute_fused, operands)


@parametrize("dense", [True, False])
@parametrize("frozen_indices", [(), (1, 2, 3)])
def test_first_and_second_derivatives(dense, frozen_indices):
    operands = make_operands((2, 2, 3), 2, (FP64, FP64))
    for index in frozen_indices:
        operands[index].requires_grad_(False)
    function = functools.partial(compute_fused, dense=dense)
    assert gradcheck(function, operands, fast_mode=True)
    assert gradgradcheck(function, operands, fast_mode=True)


def test_neither_pass_adds_or_copies_a_full_size_tensor():
    x, weight, _, down, up = make_operands()
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        out = compute_fused(x, weight.detach(), None, down, up)
        torch.autograd.grad(out, (x, down, up), out)
    names = [event.name for event in trace.events()]
    assert names.count("aten::addmm_") == 2
    assert not {"aten::add", "aten::add_", "aten::mul", "aten::clone", "aten::copy_"} & set(names)


@parametrize("dense", [True, False])
@parametrize("policy", [None, CheckpointPolicy.MUST_SAVE])
def test_checkpointing_that_caches_matmuls(dense, policy):
    matmuls = torch.ops.aten.mm.default, torch.ops.aten.addmm.default

    def select_policy(ctx, op, *args, **kwargs):
        return policy if policy and op in matmuls else CheckpointPolicy.PREFER_RECOMPUTE

    def compute_checkpointed(x, weight, bias, down, up):
        return checkpoint(
            functools.partial(compute_fused, dense=dense),
            *(x, weight, bias, down, up),
            use_reentrant=False,
            context_fn=lambda: create_selective_checkpoint_contexts(select_policy),
        )

    assert_equals_unfused(compute_checkpointed, make_operands())


def test_dispatch_mode_around_forward_only():
    operands, flop_counts = make_operands(), []

    def compute_counted(*operands):
        with FlopCounterMode(display=False) as counter:
            out = checkpoint(compute_fused, *operands, use_reentrant=False)
        flop_counts.append(counter.get_total_flops())
        return out

    assert_equals_unfused(compute_counted, operands)
    assert flop_counts == [2 * 15 * 10 * (24 + 4)]  # The base and up projections of 15 rows.


@parametrize("dense", [True, False])
def test_output_can_be_modified_in_place(dense):
    operands = make_operands()
    actual = run_forward_backward(lambda *t: compute_fused(*t, dense=dense).relu_(), operands)
    expected = run_forward_backward(lambda *t: compute_unfused(*t).relu(), operands)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_autocast_around_backward():
    operands = make_operands()
    out, expected = compute_fused(*operands), compute_unfused(*operands)
    with torch.autocast("cpu"):
        actual = torch.autograd.grad(out.sum(), operands)
    torch.testing.assert_close(actual, torch.autograd.grad(expected.sum(), operands))


def test_modifying_a_saved_input_raises():
    x, *parameters = make_operands()
    out = compute_fused(x := x.clone(), *parameters)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


REPLAYED_CALLS = {
    "dense": (lambda p, x, w, d, u: apply_dropout_lora(x, w, None, d, u, 2, p, True)),
    "bias": (lambda p, x, w, d, u: apply_dropout_lora(x, w, w[:, 0], d, u, 2, p, True)),
    "output": (lambda p, x, w, d, u: apply_dropout_lora(x, None, x @ w.t(), d, u, 2, p, True)),
    "frozen": (
        lambda p, x, w, d, u: (
            apply_dropout_lora(x, w.detach(), None, d.detach(), u, 2, p, True) + (w.sum() + d.sum())
        )
    ),
    "dropout_linear": (lambda p, x, w, d, u: rk.dropout_linear(x, d, p=p) @ u.t() + w.sum()),
}


@parametrize("name", REPLAYED_CALLS)
@parametrize("autocast", [False, True])
def test_replay_matches_python(device, name, autocast):
    call = replayed_calls.Call(REPLAYED_CALLS[name], ((3, 5, 16), (8, 16), (4, 16), (8, 4)))
    with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=autocast):
        replayed_calls.warm_up(call, device=device)
        for seed, p in (1, 0.3), (2, 0.7):
            with replayed_calls.disable_replay():
                expected = replayed_calls.run_call(call, seed, p, device=device)
            with replayed_calls.forbid_python_dispatch():
                actual = replayed_calls.run_call(call, seed, p, device=device)
            replayed_calls.assert_identical(actual, expected)
