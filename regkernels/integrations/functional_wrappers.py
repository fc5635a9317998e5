"""Wrappers that dispatch the dropout functions of `torch.nn.functional` to regkernels' ops.

A wrapper selects the implementation from its arguments, never from grad mode or a context manager,
because a checkpoint's recomputation must select the same one. Arguments that an op rejects go to
the original function, so that errors are PyTorch's. The ops validate their arguments before they
advance the generator or modify a tensor.
"""

import math
import threading
from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from .._dispatch.replay import replay_calls
from .._torch_compat.modes import is_exporting, is_forward_ad_enabled, is_transforming
from .._utils.checks import is_supported_tensor
from ..nn.scheduled_rate import ScheduledRate
from ..ops.dropout import dropout
from ..ops.noise import alpha_dropout
from .function_patching import Function


class _ProcessState:
    enabled = False


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # With a class attribute as the default, Dynamo in torch 2.11 ignores the thread's value.
        self.enabled: bool | None = None


process_state, thread_state = _ProcessState(), _ThreadState()


def is_enabled() -> bool:
    """Returns whether the wrappers use the kernels. A thread may override the process's state."""
    override = thread_state.enabled
    return process_state.enabled if override is None else override


class DropoutSpec(NamedTuple):
    """Describes one of PyTorch's dropout functions."""

    default_training: bool
    is_alpha: bool
    # Maps each input rank that PyTorch accepts without a warning to the first dimension whose
    # elements share a mask value. None for elementwise dropout.
    first_shared_dim: dict[int, int] | None


DROPOUT_SPECS = {
    "dropout": DropoutSpec(True, False, None),
    "dropout1d": DropoutSpec(True, False, {2: 1, 3: 2}),
    "dropout2d": DropoutSpec(True, False, {4: 2}),
    "dropout3d": DropoutSpec(True, False, {4: 1, 5: 2}),
    "alpha_dropout": DropoutSpec(False, True, None),
    "feature_alpha_dropout": DropoutSpec(False, True, dict.fromkeys(range(2, 7), 2)),
}

# Measured on the CPU in eager mode, forward and backward. PyTorch's time is dominated by random
# number generation and the ops' by host overhead, so PyTorch is faster outside these limits.
MIN_MASK_SIZE = 2048
MAX_CHANNEL_SIZE = 256

UNSUPPORTED_RATE = "the rate is not a float between 0 and 1"
UNSUPPORTED_TENSOR = "the kernels do not support this tensor's type, dtype, shape or device"
PYTORCH_IS_FASTER = "PyTorch is faster at this size"


def get_mode_fallback_reason() -> str | None:
    """Returns why an active mode requires PyTorch's implementation, or None."""
    if is_exporting() or is_transforming() or is_forward_ad_enabled():
        return "export, torch.func and forward-mode AD use PyTorch's implementation"
    return None


def get_dropout_fallback_reason(spec: DropoutSpec, input: Tensor, p: object) -> str | None:
    """Returns why this call uses PyTorch's implementation, or None if it uses the kernels.

    Sizes are checked early, because the checks' overhead matters most for small inputs.
    """
    if not (isinstance(p, float) and 0.0 < p < 1.0):
        return UNSUPPORTED_RATE
    if not is_supported_tensor(input):
        return UNSUPPORTED_TENSOR
    shape, channel_size = input.shape, 1
    if spec.first_shared_dim is not None:
        if len(shape) not in spec.first_shared_dim:
            return UNSUPPORTED_TENSOR
        channel_size = math.prod(shape[spec.first_shared_dim[len(shape)] :])
    if not is_compiling() and input.is_cpu:
        if channel_size > MAX_CHANNEL_SIZE or input.numel() < MIN_MASK_SIZE * channel_size:
            return PYTORCH_IS_FASTER
    elif not (input.is_cpu or input.is_cuda):
        return UNSUPPORTED_TENSOR
    return get_mode_fallback_reason() if input.numel() > 0 else UNSUPPORTED_TENSOR


def is_cpu_tensor(value: object) -> bool:
    return type(value) is Tensor and value.is_cpu


def _is_small_cpu_input(input: Tensor) -> bool:
    """Such a call goes to PyTorch, and checking its size is faster than finding its plan."""
    return is_cpu_tensor(input) and not is_compiling() and input.numel() < MIN_MASK_SIZE


def make_dropout_wrapper(spec: DropoutSpec, original: Function) -> Function:
    op, first_shared_dim = alpha_dropout if spec.is_alpha else dropout, spec.first_shared_dim

    @replay_calls("p")
    def try_kernels(input: Tensor, p: float, inplace: bool) -> Tensor | None:
        if get_dropout_fallback_reason(spec, input, p):
            return None
        shared_dims: tuple[int, ...] = ()
        if first_shared_dim is not None:
            shared_dims = tuple(range(first_shared_dim[input.dim()], input.dim()))
        return op(input, p, True, bool(inplace), shared_dims=shared_dims)

    def dispatch_dropout(
        input: Tensor, p: float = 0.5, training: bool = spec.default_training, inplace: bool = False
    ) -> Tensor:
        if training is True and is_enabled() and not _is_small_cpu_input(input):
            try:
                if (output := try_kernels(input, p, inplace)) is not None:
                    return output
            except ValueError:
                pass
        if isinstance(p, ScheduledRate):  # Dynamo in torch 2.11 does not dispatch on `original`.
            return p.__torch_function__(original, (), (input, p, training, inplace))
        return original(input, p, training, inplace)

    return dispatch_dropout
