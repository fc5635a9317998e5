"""Replays a module call without side effects, and compares the traces of two replays."""

import collections
import copy
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch_compat.tensors import tree_flatten, tree_unflatten
from .call_inspection import Arguments
from .dropout_calls import DropoutCall, DropoutMode, DropoutSite, call_with_rate
from .enable import override_enabled
from .function_patching import Function
from .module_calls import ModuleCall, ModuleTag, get_running_calls, run_tracked
from .preserve_state import preserve_state
from .rng_state import get_python_rng_states

_ADDITION_NAME = re.compile(r"_*[ir]?add_*")
_RANDOM_OP_NAME = re.compile(r"rand|bernoulli|normal_?$|uniform|multinomial|poisson|gumbel|rrelu")

# The calling module, the function's name, and its Boolean and numeric arguments.
_OpSignature = tuple[ModuleTag, str, str]


class _CloneOnDeepcopy(TorchFunctionMode):
    """Makes `copy.deepcopy` accept tensors that are not leaves of the autograd graph."""

    def __torch_function__(
        self, func: Function, types: object, args: Any = (), kwargs: Arguments | None = None
    ) -> object:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _copy_argument(value: object, memo: dict[int, object]) -> object:
    if callable(value) or (isinstance(value, Tensor) and type(value) is not Tensor):
        return value
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, RuntimeError, copy.Error):  # Locks and open files cannot be copied.
        return value


def copy_arguments(call: ModuleCall) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Copies the arguments of `call`, which may modify them, as it does a key-value cache."""
    leaves, tree_spec = tree_flatten((call.args, call.kwargs))
    memo: dict[int, object] = {id(module): module for module in call.module.modules()}
    with _CloneOnDeepcopy():
        return tree_unflatten([_copy_argument(leaf, memo) for leaf in leaves], tree_spec)


class CallTrace(DropoutMode):
    """The ops and outputs of one replay of `call`, with PyTorch's dropout functions at rate 0."""

    def __init__(self, call: ModuleCall) -> None:
        super().__init__()
        self.dropout_calls: dict[DropoutSite, DropoutCall] = {}
        self.ops = collections.Counter[_OpSignature]()
        self.residual_additions = collections.Counter[_OpSignature]()
        self._dropout_outputs: dict[int, object] = {}
        with torch.no_grad(), override_enabled(False), preserve_state(call.module):
            args, kwargs = copy_arguments(call)
            with self:
                output = run_tracked(call.tag, call.module, call.method, args, kwargs)
            self.python_rng_states = get_python_rng_states()
        self._dropout_outputs.clear()
        leaves, self.output_spec = tree_flatten(output)
        self.output_types = list(map(type, leaves))
        self.outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def handle_call(
        self, func: Function, args: Sequence[object], kwargs: Arguments, dropout: DropoutCall | None
    ) -> object:
        if dropout is None:
            output = func(*args, **kwargs)
            self._record_op(getattr(func, "__name__", ""), [*args, *kwargs.values()], output)
            return output
        if dropout.arguments is None:
            output = func(*args, **kwargs)
        else:
            output = call_with_rate(func, dropout.arguments, 0.0)
        if dropout.is_active or dropout.site not in self.dropout_calls:
            # Discard the arguments' values, so that the trace does not keep the inputs alive.
            self.dropout_calls[dropout.site] = dropout._replace(arguments=dropout.arguments and {})
        self._dropout_outputs[id(output)] = output
        return output

    def _record_op(self, name: str, arguments: list[object], output: object) -> None:
        is_query = not isinstance(output, Tensor | tuple | None) or isinstance(output, torch.Size)
        if is_query:
            return
        scalars = [value for value in arguments if isinstance(value, int | float)]
        signature = get_running_calls()[-1].tag, name, repr(scalars)
        self.ops[signature] += 1
        adds_dropout = any(id(value) in self._dropout_outputs for value in arguments)
        if adds_dropout and _ADDITION_NAME.fullmatch(name):
            self.residual_additions[signature] += 1

    def find_added_dropout(self, baseline: "CallTrace") -> dict[DropoutSite, DropoutCall]:
        """Returns the dropout calls that are active in this trace and not in `baseline`."""
        active_sites = {site for site, call in baseline.dropout_calls.items() if call.is_active}
        return {
            site: call
            for site, call in self.dropout_calls.items()
            if call.is_active and site not in active_sites
        }

    def has_same_output_structure(self, baseline: "CallTrace") -> bool:
        has_same_types = self.output_types == baseline.output_types
        return has_same_types and self.output_spec == baseline.output_spec

    def differs_only_in_dropout(self, baseline: "CallTrace") -> bool:
        """Returns whether this trace computes the same function as `baseline`, except for dropout.

        It does if the only extra ops add a dropout's output to a residual. It also does if other
        deterministic ops of the same modules give the same outputs, as unfused attention would.
        """
        if not self.has_same_output_structure(baseline):
            return False
        if self.python_rng_states != baseline.python_rng_states:
            return False
        added_ops, removed_ops = self.ops - baseline.ops, baseline.ops - self.ops
        if not removed_ops and not added_ops - self.residual_additions:
            return True
        return (
            {tag for tag, _, _ in added_ops} <= baseline._get_module_tags()
            and not any(_RANDOM_OP_NAME.search(name) for _, name, _ in added_ops)
            and bool(self.outputs)
            and all(map(_is_close, self.outputs, baseline.outputs))
        )

    def _get_module_tags(self) -> set[ModuleTag]:
        return {tag for tag, _, _ in self.ops} | {site.tag for site in self.dropout_calls}


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Allows the rounding error of a different order of operations."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    tolerance = 16 * torch.finfo(actual.dtype).eps * expected.float().norm()
    return bool((actual.float() - expected.float()).norm() <= tolerance)
