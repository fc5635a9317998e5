"""Run under torchrun: checks that DDP and FSDP2 average the ranks' gradients after rk.enable()."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import regkernels as rk
from examples.distributed import shut_down

from ..support.graphs import get_backward_node_names


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.TransformerEncoderLayer(32, 4, 64, 0.2, batch_first=True)
        self.residual_block = rk.nn.StochasticResidual(torch.nn.Linear(32, 32), 0.4)

    def forward(self, x):
        return self.residual_block(checkpoint(self.layer, x, use_reentrant=False))


def compute_gradients(model, x):
    torch.manual_seed(dist.get_rank())
    output = model(x)
    assert {"AttentionBackward", "DropoutBackward"} <= set(get_backward_node_names(output))
    output.mul(x).mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def main():
    rk.enable()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, x = Model(), torch.randn(2, 4, 64, 32)[dist.get_rank()]
    expected = compute_gradients(copy.deepcopy(model), x)
    for gradient in expected:
        dist.all_reduce(gradient.div_(2))
    ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    torch.testing.assert_close(compute_gradients(ddp, x), expected)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in model.layer, model:
        fully_shard(module, mesh=mesh)
    actual = [gradient.full_tensor() for gradient in compute_gradients(model, x)]
    torch.testing.assert_close(actual, expected)
    shut_down()


if __name__ == "__main__":
    main()
