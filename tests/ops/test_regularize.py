import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import regkernels as rk

from ..support.tensors import make_random_tensor, parametrize

pytestmark = pytest.mark.oldest_torch

L1, L2 = 0.25, 0.5


class SubclassedSGD(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class SGDWithScalerArgument(torch.optim.SGD):
    _step_supports_amp_scaling = True

    def step(self, closure=None, grad_scaler=None):
        return super().step(closure)


OPTIMIZERS = {
    "plain": lambda params: torch.optim.SGD(params, 0.1),
    "fused": lambda params: torch.optim.SGD(params, 0.1, fused=True),
    "subclass": lambda params: SubclassedSGD(params, 0.1),
    "scaler_argument": lambda params: SGDWithScalerArgument(params, 0.1),
}


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@parametrize("optimizer_name", OPTIMIZERS)
@parametrize("unscaled", [False, True])
def test_matches_penalty_in_loss_under_grad_scaler(device, optimizer_name, unscaled):
    model = torch.nn.Linear(4, 3, device=device)
    reference_model, batches = copy.deepcopy(model), make_random_tensor((3, 2, 5, 4), device=device)
    reference_optimizer, optimizer = (
        OPTIMIZERS["plain"](reference_model.parameters()),
        OPTIMIZERS[optimizer_name](model.parameters()),
    )
    scaler = torch.amp.GradScaler(device)
    rk.regularize(optimizer, l1=L1, l2=L2)
    for micro_batches in batches:
        optimizer.zero_grad(), reference_optimizer.zero_grad()
        for micro_batch in micro_batches:
            scaler.scale(model(micro_batch).square().mean()).backward()
            reference_model(micro_batch).square().mean().backward()
        if unscaled:
            scaler.unscale_(optimizer)
        scaler.step(optimizer), scaler.update()
        rk.elastic_net(reference_model.parameters(), L1, L2).backward()
        reference_optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


@parametrize("optimizer_name", ["plain", "fused"])
def test_noise_std_and_skipped_step_under_grad_scaler(device, optimizer_name):
    weight = torch.zeros(2**16, device=device, requires_grad=True)
    optimizer, scaler = OPTIMIZERS[optimizer_name]([weight]), torch.amp.GradScaler(device)
    rk.regularize(optimizer, noise=2.0)
    for factor, expected_std in (torch.inf, 0), (0, 0.2):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer), scaler.update()
        assert weight.std().item() == pytest.approx(expected_std, rel=5 / 2**8.5)


def test_line_search_finds_penalized_minimum():
    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], line_search_fn="strong_wolfe")
    rk.regularize(optimizer, l2=2.0)

    def closure():
        optimizer.zero_grad()
        (loss := (weight - 3).square().sum()).backward()
        return loss

    optimizer.step(closure)
    assert optimizer.step(closure=closure).item() == pytest.approx(4.5)
    assert weight.item() == pytest.approx(1.5)


def test_max_norm_on_selected_params_and_handle_updates():
    weight, other = (torch.tensor([[3.0, 4], [0.3, 0.4], [0, 0]]).requires_grad_() for _ in "ab")
    before, optimizer = other.detach().clone(), torch.optim.SGD([weight, other], 1.0)
    handle = rk.regularize(optimizer, max_norm=1.0, params=iter([weight]))
    (0 * weight + 0 * other).sum().backward()
    optimizer.step()
    expected = torch.tensor([[0.6, 0.8], [0.3, 0.4], [0, 0]])
    torch.testing.assert_close([weight, other], [expected, before])
    handle.l2 = 0.5
    optimizer.step()
    torch.testing.assert_close(weight, expected / 2)
    handle.remove(), optimizer.zero_grad(set_to_none=False), optimizer.step()
    torch.testing.assert_close(weight, expected / 2)


def test_optimizer_wrapped_by_accelerate():
    accelerate = pytest.importorskip("accelerate")
    weight = torch.ones(1, requires_grad=True)
    optimizer = accelerate.Accelerator(cpu=True).prepare(torch.optim.SGD([weight], 1.0))
    rk.regularize(optimizer, l2=0.25)
    weight.grad = torch.zeros(1)
    optimizer.step()
    assert weight.item() == 0.75


def test_invalid_or_ineffective_arguments_raise():
    model = torch.nn.Linear(2, 2)
    exhausted, optimizer = model.parameters(), torch.optim.SGD([model.bias], 1.0)
    list(exhausted)
    for call, message in [
        (lambda: rk.elastic_net_grad_(exhausted, 0.1), "only once"),
        (lambda: rk.gradient_noise_(exhausted, 0), "only once"),
        (lambda: rk.regularize(optimizer, params=exhausted), "only once"),
        (lambda: rk.regularize(optimizer, params=[model.weight]), "among the optimizer's"),
        (lambda: rk.regularize(optimizer, max_norm=1.0), "two or more dimensions"),
        (lambda: rk.regularize(optimizer, l1=-1), "l1 must be at least 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
@parametrize("lr", [0.1, torch.tensor(0.1)])
def test_dummy_step_of_distributed_checkpoint_changes_nothing(optimizer_class, lr):
    model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False), rk.nn.Dropout(0.5))
    weight = model[0].weight
    weight.data = torch.tensor([[3.0, 4.0]])
    optimizer = optimizer_class([weight], lr=lr)
    rk.regularize(optimizer, l1=L1, l2=L2, noise=1.0, max_norm=1.0)
    rk.nn.RateScheduler(model, steps=4, optimizer=optimizer)
    rate, rng_state = float(model[1].p), torch.get_rng_state()
    get_optimizer_state_dict(model, optimizer)
    assert weight.tolist() == [[3, 4]] and float(model[1].p) == rate
    assert not any(v.any() for name, v in optimizer.state[weight].items() if name != "step")
    assert torch.equal(torch.get_rng_state(), rng_state)

    # A real step with a learning rate of 0, as at the start of a warmup, runs the hooks.
    optimizer.param_groups[0]["lr"], weight.grad = lr * 0, torch.zeros(1, 2)
    optimizer.step()
    assert weight.tolist() == [pytest.approx([0.6, 0.8])] and float(model[1].p) > rate
