"""Gives every sample the same dropout masks, by running each alone from one generator state.

Broadcasting masks along the batch dimension would require knowing that dimension in every
intermediate tensor, and models transpose, merge and split it.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from .._torch_compat.tensors import tree_flatten, tree_unflatten
from .rng_state import get_initialized_devices


@contextlib.contextmanager
def _fork_seeded_rng(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices := get_initialized_devices()):
        torch.default_generator.manual_seed(seed)
        if devices:
            device_module = torch.get_device_module()
            getattr(device_module, "manual_seed_all", device_module.manual_seed)(seed)
        yield


def _concatenate_outputs(outputs: Sequence[object], batch_dim: int) -> object:
    first = outputs[0]
    if first is None or len(outputs) == 1:
        return first
    if not isinstance(first, Tensor) or first.dim() <= batch_dim or first.shape[batch_dim] != 1:
        actual = tuple(first.shape) if isinstance(first, Tensor) else type(first).__name__
        raise ValueError(
            f"with hold=True, each output must be a tensor with the batch in batch_dim={batch_dim},"
            f" got {actual} for one sample"
        )
    return torch.cat([output for output in outputs if isinstance(output, Tensor)], batch_dim)


@contextlib.contextmanager
def fix_masks(model: Module, batch_dim: int) -> Iterator[None]:
    """Makes `model.forward` run one sample at a time, with one seed for the whole block."""
    seed, original_forward = int(torch.randint(2**62, (), device="cpu")), model.forward

    def forward(*args: object, **kwargs: object) -> object:
        leaves, input_spec = tree_flatten((args, kwargs))
        sizes = [
            leaf.shape[batch_dim] if isinstance(leaf, Tensor) and leaf.dim() > batch_dim else 0
            for leaf in leaves
        ]
        batch_size = next(filter(None, sizes), 0)
        if not batch_size:
            raise ValueError(
                f"with hold=True, an input must be a tensor with a batch in batch_dim={batch_dim},"
                " got none"
            )

        def run_sample(index: int) -> object:
            sample_leaves = [
                leaf.narrow(batch_dim, index, 1) if size == batch_size else leaf
                for leaf, size in zip(leaves, sizes, strict=True)
            ]
            sample_args, sample_kwargs = tree_unflatten(sample_leaves, input_spec)
            with _fork_seeded_rng(seed):
                return original_forward(*sample_args, **sample_kwargs)

        flat_outputs = [tree_flatten(run_sample(index)) for index in range(batch_size)]
        output_leaves, output_specs = zip(*flat_outputs, strict=True)
        batched_leaves = [
            _concatenate_outputs(outputs, batch_dim) for outputs in zip(*output_leaves, strict=True)
        ]
        return tree_unflatten(batched_leaves, output_specs[0])

    had_instance_forward = "forward" in vars(model)
    vars(model)["forward"] = forward
    try:
        yield
    finally:
        del vars(model)["forward"]
        if had_instance_forward:
            vars(model)["forward"] = original_forward
