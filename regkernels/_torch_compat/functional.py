"""Private PyTorch API: how TorchScript, Dynamo and checkpointing look up the functions they run."""

import types
from collections.abc import Callable, Iterable, Mapping

import torch

from .resolver import uses_private_api

# The unpatched functions of torch.nn.functional, which Dynamo's trace rules resolve by name.
_originals = types.SimpleNamespace()


@uses_private_api("enable")
def register_script_alias(wrapper: Callable[..., object], original: Callable[..., object]) -> None:
    """Makes TorchScript compile `original` wherever the source refers to `wrapper`."""
    if op := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, op)
    else:
        vars(wrapper)["__prepare_scriptable__"] = lambda: original


@uses_private_api("enable")
def redirect_dynamo_trace_rules(originals: Mapping[str, object]) -> Callable[[], None]:
    """Makes Dynamo inline the wrappers, and record each of `originals` as one graph node.

    Dynamo lists such functions by name, and resolves the names again when a process group is
    initialized, so the names must change. Returns a function that restores the rules.
    """
    from torch._dynamo import trace_rules

    rules = trace_rules.torch_non_c_binding_in_graph_functions
    clear_rule_cache = trace_rules.get_torch_obj_rule_map.cache_clear
    vars(_originals).update(originals)
    new_names = {
        old_name: f"{__name__}._originals#{name}"
        for name in originals
        if (old_name := f"torch.nn.functional.{name}") in rules
    }

    def rename_rules(name_pairs: Iterable[tuple[str, str]]) -> None:
        for old_name, new_name in name_pairs:
            rules[new_name] = rules.pop(old_name)
        clear_rule_cache()

    rename_rules(new_names.items())
    return lambda: rename_rules(zip(new_names.values(), new_names, strict=True))


@uses_private_api("enable")
def get_recompute_attributes() -> list[tuple[type, str]]:
    """Returns the classes and attributes in which checkpoints store the function to recompute.

    The first is the reentrant checkpoint's `ctx.run_function`, and the second is non-reentrant.
    """
    from torch.utils.checkpoint import _CheckpointFrame

    return [
        (torch.autograd.function.BackwardCFunction, "run_function"),
        (_CheckpointFrame, "recompute_fn"),
    ]
