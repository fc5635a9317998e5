"""`regularize(noise=)` with torch.distributed.checkpoint, in a process group of one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import regkernels as rk

from ..support.tensors import parametrize
from .gradient_noise_checks import sample_step_noise

pytestmark = [pytest.mark.oldest_torch, pytest.mark.usefixtures("process_group")]


@pytest.fixture(scope="module")
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def create_optimizer(noise, lr=0.5):
    model = torch.nn.ParameterDict({"weight": torch.zeros(9)})
    optimizer = torch.optim.Adam(model.parameters(), lr)
    rk.regularize(optimizer, noise=noise)
    return model, optimizer


def save_checkpoint(model, optimizer, directory, options=None):
    state = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save({"optimizer": state}, checkpoint_id=directory)


def load_checkpoint(model, optimizer, directory, options=None):
    state = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load({"optimizer": state}, checkpoint_id=directory)
    set_optimizer_state_dict(model, optimizer, state, options=options)


@parametrize("flatten", [False, True])
@parametrize("has_noise_state", [False, True])
def test_strict_load(tmp_path, flatten, has_noise_state):
    """Release 0.2.0 wrote the entries that an optimizer without noise has."""
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, optimizer = create_optimizer(noise=float(has_noise_state))
    model.weight.grad = torch.ones(9)
    optimizer.step()
    save_checkpoint(model, optimizer, tmp_path, options)

    resumed_model, resumed = create_optimizer(noise=1.0, lr=0.25)
    load_checkpoint(resumed_model, resumed, tmp_path, options)
    assert resumed.param_groups[0]["lr"] == 0.5
    torch.testing.assert_close(resumed.state[resumed_model.weight], optimizer.state[model.weight])
    noise = sample_step_noise(resumed_model, resumed)
    assert noise.all()
    assert torch.equal(noise, sample_step_noise(model, optimizer)) == has_noise_state


def test_other_missing_entries_still_raise(tmp_path):
    save_checkpoint(*create_optimizer(noise=0.0), tmp_path)
    model, optimizer = create_optimizer(noise=1.0)
    optimizer.param_groups[0]["extra"] = 1
    with pytest.raises(dcp.CheckpointException, match=r"Missing key .*extra"):
        load_checkpoint(model, optimizer, tmp_path)
