"""Runs under torchrun with four ranks, on a 2x2 mesh."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import regkernels as rk
from examples.distributed import shut_down

from ..support.cases import CASES
from .gradient_noise_checks import check_gradient_noise
from .learned_rate_checks import check_learned_rate_terms


def count_distinct_shards(x):
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, str(x.to_local().tolist()))
    return len(set(shards))


def check_case(mesh, case):
    def make_inputs(placements):
        return [
            distribute_tensor(torch.ones(64, 4, 6, 8), mesh, placements).requires_grad_()
            for shape in case.shapes
            if len(shape) == 4
        ]

    if not case.takes_dtensor:
        inputs = [
            distribute_tensor(x, mesh, [Replicate()] * 2) for x in case.make_inputs(grad=False)
        ]
        with pytest.raises(TypeError, match="DTensor"):
            case.call(*inputs)
        return
    for placements, mask_count in (
        ([Replicate()] * 2, 1),
        ([Shard(0), Replicate()], 2),
        ([Shard(0)] * 2, 4),
    ):
        inputs = make_inputs(placements)
        out = case.call(*inputs)
        assert list(out.placements) == placements and count_distinct_shards(out) == mask_count, (
            case.name
        )
        out.sum().backward()
        assert count_distinct_shards(inputs[0].grad) in (
            (mask_count, 1) if "noise" in case.name else (mask_count,)
        )


def check_uneven_shards_along_a_shared_dim(mesh):
    x = distribute_tensor(torch.ones(7, 33, 5), mesh, [Shard(0), Shard(2)]).requires_grad_()
    out = rk.dropout(x, 0.5, shared_dims=(2,))
    out.sum().backward()
    full = out.full_tensor()
    assert torch.equal(full, full[..., :1].expand_as(full)) and torch.equal(
        x.grad.full_tensor(), full
    )


def check_dropblock_normalizes_globally(mesh):
    full = rk.dropblock(
        distribute_tensor(torch.ones(6, 4, 9, 9), mesh, [Shard(0), Shard(1)]), 0.3, 3
    ).full_tensor()
    assert len(full.unique()) == 2 and abs(full.mean() - 1) < 1e-5


def check_bias_gradient_is_reduced(mesh):
    x = distribute_tensor(torch.zeros(7, 33), mesh, [Shard(0), Shard(1)])
    bias = distribute_tensor(torch.arange(1.0, 34), mesh, [Replicate()] * 2).requires_grad_()
    out = rk.dropout_add(x, x, 0.5, bias=bias)
    out.sum().backward()
    factors = out.full_tensor() / bias.full_tensor()
    assert factors.unique().tolist() == [0, 2]
    assert torch.equal(bias.grad.full_tensor(), factors.sum(dim=0))


def check_partial_input(mesh):
    partial = DTensor.from_local(torch.ones(99), mesh, [Partial(), Replicate()])
    assert rk.dropout(partial, 0.5).full_tensor().unique().tolist() == [0, 4]


def check_compiled_and_inplace_calls(mesh):
    x = distribute_tensor(torch.ones(8, 99), mesh, [Shard(0), Replicate()])
    key = rk.new_key(0)
    expected = rk.dropout(x, key=key).full_tensor()
    compiled = torch.compile(lambda x: rk.dropout(x, key=key), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x).full_tensor(), expected)
    assert rk.dropout(x, inplace=True, key=key) is x and torch.equal(x.full_tensor(), expected)


def check_collective_counts(mesh):
    def count_collectives(function, placements):
        x = distribute_tensor(torch.ones(8, 6), mesh, placements).requires_grad_()
        with CommDebugMode() as mode:
            function(x).to_local().sum().backward()
        return mode.get_total_counts()

    converted = rk.convert(torch.nn.Sequential(torch.nn.Dropout(0.5)))
    assert count_collectives(rk.dropout, [Shard(0), Shard(1)]) == 0
    assert count_collectives(rk.dropout, [Shard(0), Replicate()]) == 1
    for placements in [Shard(0), Shard(1)], [Shard(0), Replicate()]:
        assert count_collectives(converted.forward, placements) == 0


def check_sharded_logits_error(mesh):
    for dim in 0, 1:
        logits = distribute_tensor(torch.ones(4, 6), mesh, [Shard(dim), Replicate()])
        with pytest.raises(TypeError, match="full_tensor") as error:
            rk.cross_entropy(logits, torch.arange(4))
        assert ("to_local" in str(error.value)) == (dim == 0)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for case in CASES:
        check_case(mesh, case)
    check_uneven_shards_along_a_shared_dim(mesh)
    check_dropblock_normalizes_globally(mesh)
    check_bias_gradient_is_reduced(mesh)
    check_partial_input(mesh)
    check_compiled_and_inplace_calls(mesh)
    check_collective_counts(mesh)
    check_sharded_logits_error(mesh)
    check_gradient_noise()
    check_learned_rate_terms(mesh)
    shut_down()
