"""Autograd Functions that can be part of a recorded call, and whose backward is replayed too."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._signature import replay_backward, replay_forward
from .._torch_compat.replay import set_eager_backward
from .._torch_compat.tensors import get_eager_apply
from .._utils.call_recorder import thread_state
from .replay import PlanCache

Function = Callable[..., Any]


def make_apply_factory(
    define_function: Callable[..., type[torch.autograd.Function]], compute_grads: Function
) -> Callable[[Function], Function]:
    """Returns a function from a `forward(ctx, *inputs)` to the `apply` of its autograd Function.

    `define_function(forward=...)` creates a Function whose backward is equivalent to
    `compute_grads(ctx, saved_tensors, grads)`. Its forward must set `ctx.has_tensors`.
    """

    def run_backward(cache: PlanCache, ctx: Any, args: tuple[Any, ...], should_record: bool) -> Any:
        _, tensors, grads, _ = args
        if should_record:
            return cache.record(lambda: compute_grads(ctx, tensors, grads), args, {})
        return compute_grads(ctx, tensors, grads)

    def define_replayed_apply(forward: Function) -> Function:
        function = define_function(forward=forward)
        set_eager_backward(function, replay_backward)
        return get_eager_apply(function)

    apply_recorded = define_replayed_apply(lambda ctx, *inputs: inputs[-1](ctx))
    apply_replayed = define_replayed_apply(replay_forward)

    def make_apply(forward: Function) -> Function:
        apply_directly = get_eager_apply(define_function(forward=forward))

        def apply(*inputs: object) -> Any:
            if (recorder := thread_state.recorder) is None:
                return apply_directly(*inputs)
            # Each plan of forward has its own cache, so a signature omits the constants in `ctx`.
            cache = PlanCache(rate_indices=[0], calls_before_recording=1)
            state = cache.native, functools.partial(run_backward, cache)
            return recorder.apply_function(forward, inputs, apply_recorded, apply_replayed, state)

        return apply

    return make_apply


def define_apply(name: str, forward: Function, compute_grads: Function) -> Function:
    """Returns the `apply` of a Function that saves tensors, with the arguments described above."""

    def backward(ctx: Any, *grads: Any) -> Any:
        return compute_grads(ctx, ctx.saved_tensors, grads)

    def create_class(forward: Function) -> type[torch.autograd.Function]:
        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(name, (torch.autograd.Function,), members)

    return make_apply_factory(create_class, compute_grads)(forward)
