"""Trains on a Fashion-MNIST subset with each regularizer, and with its baseline if any.

With a GPU, try --images 60000 --width 64 --blocks 3.
"""

import argparse
import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import regkernels as rk
from examples import data

from . import cli
from .measure import Row, write_results
from .workloads.workload import import_lazily

torchvision_ops, v2 = import_lazily("torchvision.ops"), import_lazily("torchvision.transforms.v2")

BATCH_SIZE = 64
LayerFactory = Callable[[], nn.Module]


def compute_unmixed_loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(x), labels)


def compute_cutout_loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return compute_unmixed_loss(model, rk.cutout(x, 12), labels)


def compute_mixup_loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    x, perm, lam = rk.mixup(x, 0.4)
    return rk.cross_entropy(model(x), labels, perm=perm, lam=lam)


def compute_torchvision_mixup_loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return compute_unmixed_loss(model, *v2.MixUp(alpha=0.4, num_classes=10)(x, labels))


def compute_smoothed_loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return rk.cross_entropy(model(x), labels, label_smoothing=0.1)


@dataclasses.dataclass(frozen=True)
class Method:
    inner: LayerFactory = nn.Identity  # Applied between a block's two convolutions.
    branch: LayerFactory = nn.Identity  # Applied to the branch before the residual add.
    compute_loss: Callable[[nn.Module, Tensor, Tensor], Tensor] = compute_unmixed_loss
    scheduled: bool = False
    linear: Callable[[int, int], nn.Module] | None = None  # If set, the model is an MLP.


METHODS = {
    "none": Method(),
    "dropout": Method(inner=lambda: rk.nn.Dropout(0.3)),
    "dropout, PyTorch's": Method(inner=lambda: nn.Dropout(0.3)),
    "channel dropout": Method(inner=lambda: rk.nn.Dropout2d(0.1)),
    "DropBlock": Method(inner=lambda: rk.nn.DropBlock2d(0.2, 3)),
    "DropBlock, torchvision's": Method(inner=lambda: torchvision_ops.DropBlock2d(0.2, 3)),
    "DropBlock, scheduled": Method(inner=lambda: rk.nn.DropBlock2d(0.2, 3), scheduled=True),
    "stochastic depth": Method(branch=lambda: rk.nn.StochasticDepth(0.2)),
    "Cutout": Method(compute_loss=compute_cutout_loss),
    "Mixup": Method(compute_loss=compute_mixup_loss),
    "Mixup, torchvision's": Method(compute_loss=compute_torchvision_mixup_loss),
    "label smoothing": Method(compute_loss=compute_smoothed_loss),
    "MLP, none": Method(linear=nn.Linear),
    "MLP, DropConnect": Method(linear=rk.nn.DropConnectLinear),
}


def create_conv_bn(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Module:
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels))


class Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, method: Method) -> None:
        super().__init__()
        stride = out_channels // in_channels
        first, second = (
            create_conv_bn(in_channels, out_channels, 3, stride),
            create_conv_bn(out_channels, out_channels),
        )
        self.branch = nn.Sequential(first, nn.ReLU(), method.inner(), second, method.branch())
        self.skip = (
            nn.Identity() if stride == 1 else create_conv_bn(in_channels, out_channels, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.skip(x) + self.branch(x)).relu()


def create_model(method: Method, width: int, blocks: int) -> nn.Module:
    if method.linear:
        hidden = [nn.Sequential(method.linear(n, 16 * width), nn.ReLU()) for n in (784, 16 * width)]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(16 * width, 10))
    widths = [width, *[2 * width] * blocks, *[4 * width] * blocks]
    body = [
        Block(widths[index], out_channels, method) for index, out_channels in enumerate(widths[1:])
    ]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10)
    return nn.Sequential(create_conv_bn(1, width), nn.ReLU(), *body, *head)


def train_model(model: nn.Module, method: Method, split: data.Split, epochs: int) -> float:
    """Returns the median time of an epoch, in seconds."""
    step_count = epochs * math.ceil(len(split.labels) / BATCH_SIZE)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4)
    schedules: list[Any] = [
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=step_count)
    ]
    if method.scheduled:
        schedules.append(rk.nn.DropBlockScheduler(model, step_count))
    seconds = []
    for _ in range(epochs):
        start = time.perf_counter()
        for batch in torch.randperm(len(split.labels), device=split.labels.device).split(
            BATCH_SIZE
        ):
            loss = method.compute_loss(model, split.images[batch] / 255, split.labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            for schedule in schedules:
                schedule.step()
        loss.item()  # Synchronizes with the GPU.
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.study", description=__doc__)
    add = parser.add_argument
    add("--data-directory", "--folder", type=Path, help="has the .gz files; default: download")
    add("--only", choices=METHODS, nargs="+", default=METHODS, metavar="METHOD")
    add("--images", type=int, default=2000, help="how many of the 60,000 to train on")
    add("--epochs", type=int, default=20)
    add("--seeds", type=int, default=3)
    add("--width", type=int, default=16, help="the first convolution's channels")
    add("--blocks", type=int, default=1, help="in each of the two stages")
    add("--json", type=Path, default=Path("build/study.json"))
    options = parser.parse_args()

    device = cli.get_default_device()
    full_split, test = (
        split.to(device) for split in data.load_fashion_mnist(options.data_directory)
    )
    subset = data.Split(full_split.images[: options.images], full_split.labels[: options.images])
    setup = {name: vars(options)[name] for name in ("images", "epochs", "width", "blocks")}
    rows: list[Row] = []
    # Interleave the methods, so that changes in the machine's load affect all of them equally.
    runs = [(seed, name) for seed in range(options.seeds) for name in options.only]
    for seed, name in tqdm(runs, unit="run", disable=None):
        torch.manual_seed(seed)
        model = create_model(METHODS[name], options.width, options.blocks).to(device)
        seconds = train_model(model, METHODS[name], subset, options.epochs)
        scores = {
            "train": data.compute_accuracy(model, subset),
            "test": data.compute_accuracy(model, test),
        }
        results = {"epoch_seconds": seconds, **scores}
        rows.append({"method": name, "seed": seed, **{k: round(v, 4) for k, v in results.items()}})
        tqdm.write(f"{name:26}seed {seed}  test {scores['test']:.2%}  {seconds:.2f} s/epoch")
        write_results(options.json, device, rows, setup=setup)


if __name__ == "__main__":
    main()
