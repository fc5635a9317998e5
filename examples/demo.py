"""Trains a small CNN with Cutout, Mixup, DropBlock, dropout and DropConnect, then times each."""

import argparse
import math
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

import regkernels as rk
from bench import timing
from bench.measure import InputConfig, find_fastest_baseline, measure_workload
from bench.workloads import BY_NAME
from regkernels import backends

from . import data

BATCH_SIZE = 64


def create_conv_block(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )


def create_model(image_size: int) -> nn.Module:
    return nn.Sequential(
        rk.nn.Cutout(image_size // 4, prob=0.5),
        create_conv_block(1, 16),
        nn.MaxPool2d(2) if image_size > 8 else nn.Identity(),
        create_conv_block(16, 32),
        rk.nn.DropBlock2d(0.1, block_size=3),
        nn.MaxPool2d(2),
        nn.Flatten(),
        rk.nn.Dropout(0.1),
        rk.nn.DropConnectLinear(32 * (image_size // (4 if image_size > 8 else 2)) ** 2, 128, p=0.2),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def train_model(model: nn.Module, split: data.Split, epochs: int) -> None:
    step_count = epochs * math.ceil(len(split.labels) / BATCH_SIZE)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=step_count)
    with tqdm(total=step_count, desc="training", unit="step") as progress:
        for _ in range(epochs):
            order = torch.randperm(len(split.labels), device=split.labels.device)
            for batch in order.split(BATCH_SIZE):
                images, perm, lam = rk.mixup(split.images[batch] / 255, alpha=0.2)
                targets = rk.mix_targets(split.labels[batch], perm, lam, num_classes=10)
                loss = nn.functional.cross_entropy(model(images), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                progress.update()


def print_timings(device: str) -> None:
    timing.keep_freed_memory()
    print(
        f"\n{'op':13}{'input':16}{'passes':9}{'regkernels':>11}   speedup (fastest eager baseline)"
    )
    for name in "dropout", "dropblock", "dropconnect", "cutout", "mixup":
        workload = BY_NAME[name]
        config = InputConfig(workload.shape, backward=workload.backward, device=device)
        row = measure_workload(workload, config, rounds=3)
        baseline, speedup = find_fastest_baseline(row)
        shape = "x".join(map(str, workload.shape))
        passes = "fwd+bwd" if workload.backward else "fwd"
        milliseconds = row["us"]["rk"] / 1000
        print(f"{name:13}{shape:16}{passes:9}{milliseconds:8.2f} ms   {speedup:.1f}x ({baseline})")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument(
        "--fashion-mnist",
        nargs="?",
        const="",
        metavar="DIRECTORY",
        help="train on Fashion-MNIST, from its four .gz files or else torchvision's download",
    )
    parser.add_argument("--epochs", type=int, help="default: 30 on the digits, 3 on Fashion-MNIST")
    parser.add_argument("--no-speed", action="store_true", help="skip the timings")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.fashion_mnist is None:
        splits, epochs = data.load_digits(), 30
    else:
        directory = Path(options.fashion_mnist) if options.fashion_mnist else None
        splits, epochs = data.load_fashion_mnist(directory), 3
    training, test = (split.to(device) for split in splits)
    model = create_model(training.images.shape[-1]).to(device)
    train_model(model, training, options.epochs or epochs)
    print(f"test accuracy: {data.compute_accuracy(model, test):.1%} on {len(test.labels)} images")
    print(f"backend: {backends.get_backend_name(test.images.device)}, on {device}")
    if not options.no_speed:
        print_timings(device)


if __name__ == "__main__":
    main()
