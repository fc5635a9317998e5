"""Private PyTorch API: dispatch modes, transforms and tracers that are active in this thread.

Every op calls these predicates, so a missing name must not raise. The dispatch predicates then
return True, which selects a dispatch path that is slower but correct in every mode.
"""

import warnings
from typing import Any

import torch
from torch.autograd import forward_ad

from .resolver import find_private, resolve_private

_missing_paths: list[str] = []


def _find_or_record(path: str) -> Any:
    if (value := find_private(path)) is None:
        _missing_paths.append(path)
    return value


def _assume_active() -> bool:
    return True


_has_forward_ad_level = _find_or_record("torch.autograd.forward_ad._current_level") is not None
_has_exporting_flag = find_private("torch.compiler._is_exporting_flag") is not None
_count_dispatch_modes = _find_or_record("torch._C._len_torch_dispatch_stack")
_count_function_modes = _find_or_record("torch._C._len_torch_function_stack")
_is_key_included = _find_or_record("torch._C._dispatch_tls_is_dispatch_key_included")
_get_dispatch_mode = _find_or_record("torch._C._get_dispatch_mode")
_PRE_DISPATCH = _find_or_record("torch._C.DispatchKey.PreDispatch")
_COMPILER_MODES = [
    _find_or_record(f"torch._C._TorchDispatchModeKey.{name}")
    for name in ("PROXY", "FAKE", "FUNCTIONAL")
]
_get_graph_task_id = find_private("torch._C._current_graph_task_id", lambda: -1)

is_transforming = _find_or_record("torch._C._are_functorch_transforms_active") or _assume_active
is_tracing = find_private("torch._C._is_tracing", torch.jit.is_tracing)
disable_torch_function = resolve_private("torch._C.DisableTorchFunction", "explain")


def is_intercepted() -> bool:
    """Returns whether a dispatch mode, a transform or a tracer must observe every op."""
    return bool(
        _count_dispatch_modes()
        or is_transforming()
        or is_tracing()
        or forward_ad._current_level >= 0
        or (_count_function_modes() and _is_key_included(_PRE_DISPATCH))
    )


def is_capturing_graph() -> bool:
    """Returns whether a value read on the host would become a constant in a captured graph."""
    return (
        is_transforming()
        or is_tracing()
        or _is_key_included(_PRE_DISPATCH)
        or any(_get_dispatch_mode(mode) is not None for mode in _COMPILER_MODES)
    )


def is_exporting() -> bool:
    """Returns whether `torch.export` or `torch.jit.trace` is running."""
    if not _has_exporting_flag:
        return torch.compiler.is_exporting() or torch.jit.is_tracing()
    # In torch 2.11, the public is_exporting() returns True under any torch.compile.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def is_forward_ad_enabled() -> bool:
    """Returns whether a forward-mode AD level is active."""
    return not _has_forward_ad_level or forward_ad._current_level >= 0


def is_recomputing_forward() -> bool:
    """Returns whether a backward pass is running with grad mode on, as in checkpoint recomputation.
    This is used only to report misuse, so it returns False if the private name is missing."""
    return torch.is_grad_enabled() and _get_graph_task_id() != -1


if _missing_paths:
    is_intercepted = is_capturing_graph = _assume_active
    warnings.warn(
        f"torch {torch.__version__} does not have {', '.join(_missing_paths)}, so regkernels uses"
        " slower dispatch paths; upgrade regkernels, or install a torch release that it supports",
        RuntimeWarning,
        stacklevel=1,
    )
