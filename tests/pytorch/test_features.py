"""Compatibility with eager PyTorch features, for every op in `CASES`."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import regkernels as rk

from ..support.cases import CASES, compute_output_and_gradients, parametrize_cases
from ..support.tensors import parametrize, to_layout

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def bind_key(case, device="cpu"):
    return functools.partial(case.call, key=rk.new_key(0, device=device))


@parametrize_cases()
@parametrize("reentrant", [False, True])
def test_checkpointing(device, case, reentrant):
    results = []
    for wrap in lambda f, *x: f(*x), functools.partial(checkpoint, use_reentrant=reentrant):
        torch.manual_seed(1)
        inputs = case.make_inputs(device=device)
        out = wrap(lambda *x: case.call(*x).sin(), *inputs)
        out.sum().backward()
        results.append([out, *(x.grad for x in inputs)])
    assert_equal(*results)


@parametrize_cases()
def test_autocast(device, case):
    """As in PyTorch, matrix multiplications run in bfloat16, and other ops keep their dtype."""
    function, inputs = bind_key(case, device), case.make_inputs(device=device)
    with torch.autocast(device, torch.bfloat16):
        out, *gradients = compute_output_and_gradients(function, inputs)
    dtype = torch.bfloat16 if case.is_product else torch.float32
    assert_equal(out, function(*(x.to(dtype) for x in inputs)))
    assert all(gradient.dtype == torch.float32 for gradient in gradients)


@parametrize_cases()
def test_inference_mode(device, case):
    expected = bind_key(case, device)(*case.make_inputs(device=device))
    with torch.inference_mode():
        inputs = case.make_inputs(device=device, grad=False)
        assert_equal(bind_key(case, device)(*inputs), expected)
        if case.in_place:
            assert_equal(bind_key(case, device)(*inputs, inplace=True), expected)


@parametrize_cases()
def test_deterministic_mode(device, case, monkeypatch):
    """This mode fills new tensors with NaN, which exposes elements that a kernel does not write."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    expected = compute_output_and_gradients(bind_key(case, device), case.make_inputs(device=device))
    torch.use_deterministic_algorithms(True)
    try:
        actual = compute_output_and_gradients(
            bind_key(case, device), case.make_inputs(device=device)
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert_equal(actual, expected)


def test_jacobian_penalty_decreases_in_training():
    model = torch.nn.Sequential(
        rk.nn.DropConnectLinear(8, 32, p=0.1),
        torch.nn.Tanh(),
        rk.nn.Dropout(0.1),
        torch.nn.Linear(32, 1),
    )
    optimizer, penalties = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(60):
        x = torch.randn(64, 8, requires_grad=True)
        (jacobian,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        penalties.append(jacobian.square().sum(dim=1).mean())
        optimizer.zero_grad()
        penalties[-1].backward()
        optimizer.step()
    assert penalties[-1] < penalties[0] / 10


@parametrize_cases()
def test_func_grad_and_jvp(case):
    inputs = case.make_inputs(torch.float64)

    def compute_loss(*inputs):
        return bind_key(case)(*inputs).sin().sum()

    expected = torch.autograd.grad(compute_loss(*inputs), inputs)
    torch.testing.assert_close(
        torch.func.grad(compute_loss, tuple(range(len(inputs))))(*inputs), expected
    )
    _, tangent = torch.func.jvp(compute_loss, tuple(inputs), expected)
    torch.testing.assert_close(tangent, sum(gradient.square().sum() for gradient in expected))


@parametrize_cases()
@parametrize("randomness", ["same", "different"])
@parametrize("layout", ["contiguous", "reversed"])
def test_vmap_of_grad(case, randomness, layout):
    x, *rest = case.make_inputs(torch.float64, grad=False)

    def compute_loss(x, key=None):
        key = rk.new_key() if key is None else key
        return case.call(x, *rest, key=key).sin().sum(), key

    batch = to_layout(torch.stack([x, 2 * x, 3 * x]), layout)
    gradients, keys = torch.vmap(
        torch.func.grad(compute_loss, has_aux=True), randomness=randomness
    )(batch)
    assert len(keys.unique(dim=0)) == (1 if randomness == "same" else 3)
    for x, key, gradient in zip(batch, keys, gradients, strict=True):
        x = x.detach().requires_grad_()
        torch.testing.assert_close(gradient, torch.autograd.grad(compute_loss(x, key)[0], x)[0])


@parametrize_cases()
def test_vmap_randomness_error_mode(case):
    batches = [torch.stack([x, x]) for x in case.make_inputs(grad=False)]
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(case.call)(*batches)
    torch.testing.assert_close(
        torch.vmap(bind_key(case))(*batches)[1], bind_key(case)(*case.make_inputs())
    )


@parametrize_cases()
def test_seed_and_rng_state_reproduce_outputs(device, case):
    inputs, generator = (
        case.make_inputs(device=device),
        getattr(torch, "cuda" if device == "cuda" else "random"),
    )

    def run():
        return torch.stack([case.call(*inputs) for _ in range(4)])

    torch.manual_seed(5)
    first, state, second = run(), generator.get_rng_state(), run()
    assert not torch.equal(first, second)
    generator.set_rng_state(state)
    assert_equal(run(), second)
    torch.manual_seed(5)
    assert_equal(run(), first)


def test_keys_from_seeds_and_generators(device):
    state = torch.get_rng_state()
    keys = [
        rk.new_key(device=device, generator=torch.Generator().manual_seed(s)) for s in (1, 1, 2)
    ]
    assert (
        keys[0].device.type == device and keys[0].tolist() == keys[1].tolist() != keys[2].tolist()
    )
    assert rk.new_key(2**64 - 1, device=device).tolist() == [-1, 0]
    assert torch.equal(torch.get_rng_state(), state)


@parametrize_cases()
def test_threads(case):
    def run(seed):
        inputs = case.make_inputs(shapes=[[size * 4 for size in shape] for shape in case.shapes])
        return compute_output_and_gradients(
            functools.partial(case.call, key=rk.new_key(seed)), inputs
        )

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, range(8))), [run(seed) for seed in range(8)])


def run_every_op(_=None):
    return [
        case.call(
            *case.make_inputs(grad=False, shapes=[[size * 4 for size in s] for s in case.shapes])
        )
        for case in CASES
    ]


@parametrize("context", ["fork", "spawn"])
def test_data_loader_workers(context):
    run_every_op()  # Start the OpenMP thread pool, which a forked worker does not inherit.
    first, second = DataLoader(
        range(2),
        collate_fn=run_every_op,
        num_workers=2,
        multiprocessing_context=context,
        timeout=120,
    )
    assert not any(torch.equal(a, b) for a, b in zip(first, second, strict=True))
