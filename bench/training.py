"""Training steps, as all whole-model benchmarks run them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

import regkernels as rk

from . import timing


class Task(NamedTuple):
    """A model, and the function that computes its loss on one fixed batch."""

    model: nn.Module
    compute_loss: Callable[[nn.Module], Tensor]


@contextlib.contextmanager
def enable_regkernels() -> Iterator[None]:
    rk.enable()
    try:
        yield
    finally:
        rk.disable()


def create_frozen_sgd(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    """A learning rate of 0 keeps the weights, and so the step time, constant between rounds."""
    return torch.optim.SGD(parameters, lr=0.0)


def create_training_step(
    task: Task,
    autocast: bool = False,
    create_optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] = create_frozen_sgd,
) -> Callable[[], Tensor]:
    """Returns a function that runs forward, backward and the optimizer, and returns the loss."""
    parameters = [weight for weight in task.model.train().parameters() if weight.requires_grad]
    optimizer = create_optimizer(parameters)

    def run_step() -> Tensor:
        with torch.autocast(parameters[0].device.type, torch.bfloat16, autocast):
            loss = task.compute_loss(task.model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return run_step


def time_steps(
    steps: Mapping[str, timing.Call],
    device: str,
    rounds: int,
    contexts: timing.Contexts | None = None,
) -> dict[str, int]:
    """Returns each step's median microseconds: the larger of its device time and host time."""
    timings = timing.time_interleaved(steps, device == "cuda", rounds, 0.1, contexts)
    return {name: round(max(result.device, result.host) * 1e6) for name, result in timings.items()}


def print_steps(description: str, us: Mapping[str, int], saved_bytes: Mapping[str, int]) -> None:
    print(description)
    for variant, microseconds in us.items():
        saved_mib = saved_bytes[variant] / 2**20
        print(f"  {variant:10}{microseconds / 1000:9.1f} ms{saved_mib:9.1f} MiB saved for backward")
