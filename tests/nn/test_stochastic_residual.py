import pytest
import torch

import regkernels as rk

from ..support.tensors import assert_rate, make_random_tensor


class Branch(torch.nn.Linear):
    def forward(self, x, scale=1):
        self.last_batch_size = len(x)
        return super().forward(x) * scale


@pytest.mark.parametrize(
    "p, batch_size, computed_count",
    [(0.4, 10, 6), (0.0, 10, 10), (0.9, 2, 1), (0.1, 4, 4), (0.7, 10, 3)],
)
def test_branch_batch_size_is_static(device, p, batch_size, computed_count):
    block = rk.nn.StochasticResidual(Branch(4, 4, device=device), p, per_sample=["scale"])
    x, scale = (
        make_random_tensor((batch_size, 4), device=device).requires_grad_(),
        make_random_tensor((batch_size, 1), device=device, seed=1),
    )
    out = block(x, scale=scale)
    is_kept = (out != x).any(dim=1, keepdim=True)
    assert block.branch.last_batch_size == computed_count
    assert computed_count - 1 <= is_kept.sum() <= computed_count
    expected = x + is_kept * block.branch(x, scale) / (1 - p)
    torch.testing.assert_close(out, expected)
    leaves = x, block.branch.weight
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), leaves) for y in (out, expected))
    )
    torch.testing.assert_close(block.eval()(x), x + block.branch(x))


@pytest.mark.parametrize("p, batch_size", [(0.4, 5), (0.1, 4), (0.3, 1), (0.3, 5), (0.9, 3)])
def test_every_sample_is_dropped_at_the_rate(p, batch_size):
    block, trial_count = rk.nn.StochasticResidual(torch.nn.Identity(), p), 2000
    updates = torch.stack([block(torch.ones(batch_size)) - 1 for _ in range(trial_count)])
    assert_rate((updates == 0).double().mean(dim=0), p, trial_count)
    torch.testing.assert_close(updates.unique(), torch.tensor([0, 1 / (1 - p)]))


def test_channels_last_is_preserved():
    x = make_random_tensor((6, 3, 4, 4)).contiguous(memory_format=torch.channels_last)
    block, branch_outputs = rk.nn.StochasticResidual(torch.nn.Identity(), 0.5), []
    block.branch.register_forward_hook(lambda _, inputs, out: branch_outputs.append(out))
    assert all(
        y.is_contiguous(memory_format=torch.channels_last) for y in (block(x), *branch_outputs)
    )


def test_attributes_set_later_take_effect_or_raise():
    block, x = rk.nn.StochasticResidual(Branch(4, 4), 0.0), make_random_tensor((4, 4))
    block.p, block.per_sample = 0.5, "scale"
    block(x, scale=make_random_tensor((4, 1)))
    assert block.branch.last_batch_size == 2
    with pytest.raises(ValueError, match="a row for each of 4"):
        block(x, scale=make_random_tensor((5, 1)))
    block.p = 1.5
    with pytest.raises(ValueError, match="between 0 and 1"):
        block(x)
    depth = rk.nn.StochasticDepth(0.5)
    depth.mode = "rows"
    with pytest.raises(ValueError, match="mode must be"):
        depth(x)


def test_parameters_get_gradients_at_rate_one():
    """DDP would otherwise wait for them."""
    block, x = rk.nn.StochasticResidual(Branch(4, 4), 1.0), make_random_tensor((3, 4))
    out = block(x)
    out.sum().backward()
    assert torch.equal(out, x) and not block.branch.weight.grad.any()


def test_compile_with_autocast():
    torch.compiler.reset()
    block, x = rk.nn.StochasticResidual(torch.nn.Linear(4, 4), 0.5), make_random_tensor((8, 4))
    with torch.autocast("cpu", torch.bfloat16):
        out = torch.compile(block, backend="aot_eager", fullgraph=True)(x)
    assert out.dtype == torch.float32 and (out != x).any(dim=1).sum() == 4


@pytest.mark.oldest_torch
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_module_accepts_any_batch_size(dynamic):
    torch.compiler.reset()
    block = rk.nn.StochasticResidual(torch.nn.Identity(), 0.3)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for batch_size, block.p in (8, 0.3), (13, 0.3), (10, 0.3), (3, 0.3), (8, 0.5):
        x, results = make_random_tensor((batch_size, 2)).requires_grad_(), []
        for call in block, compiled:
            torch.manual_seed(batch_size)
            out = call(x)
            results.append((out, *torch.autograd.grad(out.square().sum(), x)))
        torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore")
def test_traced_module_keeps_its_rate_at_another_batch_size():
    block = rk.nn.StochasticResidual(torch.nn.Identity(), 0.4)
    traced = torch.jit.trace(block, torch.ones(10, 1), check_trace=False)
    for batch_size in 2000, 4000:
        updates = traced(torch.ones(batch_size, 1)) - 1
        assert_rate((updates == 0).double().mean(), 0.4, batch_size)
        assert updates.max().item() == pytest.approx(1 / 0.6)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_forced_cuda_backend_computes_and_masks_all_samples():
    block = rk.nn.StochasticResidual(torch.nn.Identity(), 0.5)
    with rk.use_backend("cuda"):
        assert block(torch.ones(100, 1, device="cuda")).unique().tolist() == [1, 3]
