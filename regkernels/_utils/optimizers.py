"""Helpers for hooks on an optimizer's `step()`."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType

from torch import Tensor
from torch.optim import Optimizer

_CHECKPOINT_MODULE = "torch.distributed.checkpoint.state_dict"


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Returns the optimizer inside Accelerate's or Lightning's wrapper, or `optimizer` itself."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}"
        )
    return optimizer


def _iterate_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def is_nested_step(optimizer: Optimizer) -> bool:
    """Returns whether a subclass's `step()` has called its parent's, which runs the hooks again."""
    if sum("step" in vars(cls) for cls in type(optimizer).__mro__ if cls is not Optimizer) < 2:
        return False
    # Inspect the stack, because a flag would remain set after a step that raised.
    depth = sum(
        frame.f_code.co_name == "wrapper"
        and frame.f_globals.get("__name__") == Optimizer.__module__
        and frame.f_locals.get("self") is optimizer
        for frame in _iterate_frames()
    )
    return depth > 1


def is_dummy_step(optimizer: Optimizer) -> bool:
    """Returns whether `get_optimizer_state_dict` or a related function called `step()`, with zero
    gradients and learning rates, only to allocate the optimizer's state."""
    if _CHECKPOINT_MODULE not in sys.modules:
        return False
    learning_rate = optimizer.param_groups[0].get("lr")
    if not isinstance(learning_rate, Tensor) and learning_rate:
        return False
    # A learning rate of 0 is not sufficient: a warmup can start there.
    return any(frame.f_globals.get("__name__") == _CHECKPOINT_MODULE for frame in _iterate_frames())


def should_skip_step_hook(optimizer: Optimizer) -> bool:
    """Returns whether a step hook must do nothing, so that it runs once per training step."""
    return is_dummy_step(optimizer) or is_nested_step(optimizer)


def get_loss_scale(optimizer: Optimizer, step_kwargs: Mapping[str, object]) -> Tensor | None:
    """Returns the loss scale by which the gradients are still multiplied, if any.

    `GradScaler` leaves the unscaling to a fused optimizer, through `grad_scale`. If the optimizer
    takes the deprecated `grad_scaler` argument, this function unscales the gradients.
    """
    if unscale := getattr(step_kwargs.get("grad_scaler"), "unscale_", None):
        try:
            unscale(optimizer)
        except RuntimeError as error:
            if "already been called" not in str(error):
                raise
    return getattr(optimizer, "grad_scale", None)
