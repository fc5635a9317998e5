"""Checks `kl()` and `penalty()` under FSDP2. Runs on each rank of a process group."""

import copy
import itertools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import regkernels as rk


def compute_loss(model, x, terms_first):
    def compute_terms():
        dropout, linear, variational = model
        penalty = rk.elastic_net(linear.weight, 0.1, 0.2)
        return dropout.penalty(linear.weight, 0.5) + variational.kl() + penalty

    terms = compute_terms() if terms_first else None
    torch.manual_seed(1)
    return model(x).square().mean() + (terms if terms_first else compute_terms())


def check_learned_rate_terms(hsdp_mesh):
    """The loss and the averaged gradients equal those of the unsharded model on all batches."""
    rank_count = dist.get_world_size()
    # After forward, the root's parameters are plain tensors and a wrapped child's are DTensors.
    cases = list(itertools.product([(), (0, 2), (1,)], [False, True], [{"mesh": hsdp_mesh}]))
    # With an integer reshard_after_forward, they are temporary copies on a smaller mesh.
    partial_reshard = {"mesh": init_device_mesh("cpu", (rank_count,)), "reshard_after_forward": 2}
    cases += [((), False, partial_reshard), ((0, 1, 2), False, partial_reshard)]
    for wrapped_children, terms_first, options in cases:
        torch.manual_seed(0)
        expected_model = torch.nn.Sequential(
            rk.nn.ConcreteDropout(5), torch.nn.Linear(5, 7), rk.nn.VariationalLinear(7, 3)
        )
        batches, model = torch.randn(rank_count, 6, 5), copy.deepcopy(expected_model)
        for module in *(model[index] for index in wrapped_children), model:
            fully_shard(module, **options)
        expected_losses = [compute_loss(expected_model, x, terms_first) for x in batches]
        (sum(expected_losses) / rank_count).backward()
        loss = compute_loss(model, batches[dist.get_rank()], terms_first)
        loss.backward()
        torch.testing.assert_close(loss, expected_losses[dist.get_rank()])
        torch.testing.assert_close(
            [parameter.grad.full_tensor() for parameter in model.parameters()],
            [parameter.grad for parameter in expected_model.parameters()],
        )
