"""Gradient noise across processes. dtensor_checks.py calls this under torchrun."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import regkernels as rk


def make_noisy_optimizer():
    model = torch.nn.ParameterDict({"weight": torch.zeros(9)})
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    rk.regularize(optimizer, noise=1.0)
    return model, optimizer


def sample_step_noise(model, optimizer):
    model.weight.grad = noise = torch.zeros(9)
    optimizer.step()
    optimizer.zero_grad()
    return noise


def sample_regularize_noise():
    return sample_step_noise(*make_noisy_optimizer())


def sample_functional_noise():
    weight = torch.zeros(9, requires_grad=True)
    weight.grad = torch.zeros(9)
    rk.gradient_noise_(weight, step=0)
    return weight.grad


def check_noise_follows_first_rank(sample_noise):
    def sample_twice(first_seed, other_seed):
        torch.manual_seed(other_seed + dist.get_rank() if dist.get_rank() else first_seed)
        return torch.stack([sample_noise(), sample_noise()])

    noise = sample_twice(0, 10)
    first_rank_noise = noise.clone()
    dist.broadcast(first_rank_noise, src=0)
    assert torch.equal(noise, first_rank_noise) and not torch.equal(*noise)
    assert torch.equal(noise, sample_twice(0, 20))
    assert not torch.equal(noise, sample_twice(1, 10))


def check_noise_resumes_exactly():
    model, optimizer = make_noisy_optimizer()
    first = sample_step_noise(model, optimizer)
    plain_state = copy.deepcopy(optimizer.state_dict())
    distributed_state = get_optimizer_state_dict(model, optimizer)
    expected = sample_step_noise(model, optimizer)
    assert not torch.equal(first, expected)

    model, optimizer = make_noisy_optimizer()
    optimizer.load_state_dict(plain_state)
    assert torch.equal(sample_step_noise(model, optimizer), expected)

    model, optimizer = make_noisy_optimizer()
    template = get_optimizer_state_dict(model, optimizer)
    assert template["param_groups"][0].keys() == distributed_state["param_groups"][0].keys()
    set_optimizer_state_dict(model, optimizer, distributed_state)
    assert torch.equal(sample_step_noise(model, optimizer), expected)


def check_gradient_noise():
    check_noise_follows_first_rank(sample_regularize_noise)
    check_noise_follows_first_rank(sample_functional_noise)
    check_noise_resumes_exactly()
    # With uneven inputs, ranks take different numbers of steps. A collective here would hang.
    model, optimizer = make_noisy_optimizer()
    for _ in range(dist.get_rank()):
        sample_step_noise(model, optimizer)
