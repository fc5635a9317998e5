"""Variational dropout prunes most of a network's weights and keeps its accuracy.

python -m examples.pruning
"""

from typing import NamedTuple

import torch
from torch import nn

import regkernels as rk

from .data import compute_accuracy, load_digits

EPOCH_COUNT, BATCH_SIZE = 60, 128


class Result(NamedTuple):
    accuracy: float
    kept: float  # The fraction of the weights that are not pruned.


def train_model(linear_class: type[nn.Linear], seed: int = 0) -> Result:
    torch.manual_seed(seed)
    (images, labels), test = load_digits()
    model = nn.Sequential(nn.Flatten(), linear_class(64, 128), nn.ReLU(), linear_class(128, 10))
    variational_layers = [layer for layer in model if isinstance(layer, rk.nn.VariationalLinear)]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    for epoch in range(EPOCH_COUNT):
        # Warm up the KL term, which would otherwise prune weights before they are trained.
        kl_weight = min(2 * epoch / EPOCH_COUNT, 1.0) / len(labels)
        for batch in torch.randperm(len(labels)).split(BATCH_SIZE):
            loss = rk.cross_entropy(model(images[batch] / 255), labels[batch])
            optimizer.zero_grad()
            (loss + kl_weight * sum(layer.kl() for layer in variational_layers)).backward()
            optimizer.step()
    kept = torch.cat([layer.kept().flatten() for layer in variational_layers] or [torch.ones(1)])
    return Result(compute_accuracy(model, test), kept.float().mean().item())


def main() -> None:
    for linear_class in nn.Linear, rk.nn.VariationalLinear:
        result = train_model(linear_class)
        print(
            f"{linear_class.__name__}: accuracy {result.accuracy:.1%}, unpruned {result.kept:.1%}"
        )


if __name__ == "__main__":
    main()
