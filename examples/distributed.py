"""DDP, FSDP2 and DTensor, on the CPU or on GPUs:

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m examples.distributed
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import regkernels as rk


def create_model() -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        rk.nn.DropBlock2d(0.1, 3),
        nn.Flatten(),
        rk.nn.Dropout(0.1),
        rk.nn.DropConnectLinear(8 * 6 * 6, 4, p=0.1),
        rk.nn.StochasticResidual(nn.Linear(4, 4), p=0.5),
    )
    torch.manual_seed(1 + dist.get_rank())  # Each rank gets different data and masks.
    return model


def train_model(name: str, model: nn.Module, device: str) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    images, losses = torch.randn(16, 3, 8, 8, device=device), []
    for _ in range(20):
        loss = (model(rk.cutout(images, 2)) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if dist.get_rank() == 0:
        print(f"{name}: loss {losses[0]:.2f} -> {losses[-1]:.2f}")


def compare_masks(mesh: DeviceMesh) -> None:
    for placement in Replicate(), Shard(0):
        x = distribute_tensor(torch.ones(4 * mesh.size(), 64), mesh, [placement])
        local = rk.dropout(x, 0.5).to_local()  # type: ignore[attr-defined]
        gathered = [torch.empty_like(local) for _ in range(mesh.size())]
        dist.all_gather(gathered, local)
        if dist.get_rank() == 0:
            is_equal = all(torch.equal(part, local) for part in gathered)
            print(f"DTensor, {placement!r}: the ranks' masks {'agree' if is_equal else 'differ'}")


def run_examples(device: str) -> None:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    train_model("DDP", nn.parallel.DistributedDataParallel(create_model().to(device)), device)
    sharded = create_model().to(device)
    fully_shard(sharded, mesh=mesh)
    train_model("FSDP2", sharded, device)
    compare_masks(mesh)


def shut_down() -> None:
    """Destroys the process group, and exits without running Python's finalizers."""
    dist.barrier()
    dist.destroy_process_group()
    # DTensor's caches keep gloo's threads alive, and one of them can abort Python's shutdown.
    sys.stdout.flush()
    os._exit(0)


def main() -> None:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    run_examples(device)
    shut_down()


if __name__ == "__main__":
    main()
