"""Private PyTorch API: what `torch.nn.Module.__call__` does in addition to calling `forward`."""

from collections.abc import Callable
from typing import Any

from .resolver import find_private

_DEFAULT_CALL = find_private("torch.nn.Module._wrapped_call_impl")
# If the name is missing, no call is known to be direct, so `__call__` is never bypassed.
_has_global_hooks = find_private("torch.nn.modules.module._has_any_global_hook", lambda: True)


def get_direct_forward(module: object) -> Callable[..., Any] | None:
    """Returns the `forward` of the module's class if calling `module` runs nothing else.

    Returns None if there is a hook, a `forward` on the instance, a compiled or overridden
    `__call__` (`torch.fx` replaces it while tracing), or if `module` is not a module.
    """
    cls: Any = type(module)
    if cls.__call__ is not _DEFAULT_CALL or _has_global_hooks():
        return None
    attributes = module.__dict__
    if (
        attributes["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or "forward" in attributes
        or attributes.get("_compiled_call_impl") is not None
    ):
        return None
    return getattr(cls, "forward", None)  # The class of a ScriptModule raises AttributeError.
