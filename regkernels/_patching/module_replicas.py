"""Shallow copies of a module tree, which run with other weights than the original's."""

import functools
import types
from collections.abc import Callable, Container, Mapping, Sequence

from torch.nn import Module
from torch.nn.utils import parametrize

from .._torch_compat.modules import RNN_WEIGHT_CACHES, get_children, replicate_module
from .overrides import get_unparametrized_class


class ModuleReplicas:
    """A replica of each module in `targets`, and of each of their ancestors up to `root`.

    A replica shares its module's parameters, buffers and hooks. Objects that outlive a call, such
    as a checkpoint's closure, reference the replica, so backward sees the weights that forward saw.
    """

    def __init__(self, root: Module, targets: Sequence[Module]) -> None:
        self._root, self._targets = root, targets
        self._replicas: dict[Module, Module] = {}
        self._fsdp_owners: dict[Module, Module | None] = {}
        self._replicate_tree(root, None)
        for module, replica in self._replicas.items():
            attributes = vars(replica)
            attributes.update({name: self._rebind(value) for name, value in attributes.items()})
            if "forward" in attributes and replica.forward is module.forward:
                raise ValueError(
                    f"the forward of {type(module).__name__} was replaced by a function that would"
                    " bypass the dropped weights; compile or wrap the WeightDrop, not its module"
                )
            if parametrize.is_parametrized(module):
                self.run_when_unsharded(module, _compute_parametrizations)

    def _replicate_tree(self, module: Module, fsdp_owner: Module | None) -> Module:
        if module in self._replicas:
            return self._replicas[module]
        if hasattr(type(module), "unshard"):  # an FSDPModule, whose import is slow
            fsdp_owner = module
        children = {
            name: child for name, child in get_children(module).items() if child is not None
        }
        copies = {name: self._replicate_tree(child, fsdp_owner) for name, child in children.items()}
        if module not in self._targets and copies == children:
            return module
        is_parametrized = parametrize.is_parametrized(module)
        module_class = get_unparametrized_class(module) if is_parametrized else type(module)
        replica = replicate_module(module, module_class)
        get_children(replica).update(copies)
        self._replicas[module], self._fsdp_owners[module] = replica, fsdp_owner
        return replica

    def _rebind(self, value: object) -> object:
        """Returns `value` with each reference to a replicated module replaced by its replica."""
        if isinstance(value, Module):
            return self._replicas.get(value, value)
        if isinstance(value, types.MethodType):
            owner = self._rebind(value.__self__)
            return value if owner is value.__self__ else types.MethodType(value.__func__, owner)
        if isinstance(value, functools.partial):
            parts = [value.func, *value.args, *value.keywords.values()]
            if any(self._rebind(part) is not part for part in parts):
                keywords = {name: self._rebind(part) for name, part in value.keywords.items()}
                function, *args = map(self._rebind, (value.func, *value.args))
                return functools.partial(function, *args, **keywords)  # type: ignore[arg-type, misc, operator]
        return value

    def run_when_unsharded(self, module: Module, update: Callable[[Module], None]) -> None:
        """Calls `update` with the replica of `module` once its full parameters are available.

        That is immediately, unless FSDP2 all-gathers them in a forward pre-hook inside the root.
        """
        replica, fsdp_owner = self._replicas[module], self._fsdp_owners[module]
        if fsdp_owner is None:
            update(replica)
            return

        def update_once(*_: object) -> None:
            handle.remove()  # later calls of the replica, such as a recomputation, reuse the result
            update(replica)

        handle = self._replicas[fsdp_owner].register_forward_pre_hook(update_once)

    def call_root(
        self, args: Sequence[object], kwargs: Mapping[str, object], local_names: Container[str]
    ) -> object:
        """Calls the root's replica. Attributes that the call sets on a replica are copied to its
        module, except for those in `local_names`."""
        before = {module: vars(replica).copy() for module, replica in self._replicas.items()}
        output = self._replicas[self._root](*args, **kwargs)
        for module, replica in self._replicas.items():
            for name, value in vars(replica).items():
                is_changed = name not in before[module] or before[module][name] is not value
                is_local = name in local_names or name in RNN_WEIGHT_CACHES
                if is_changed and not (is_local or parametrize.is_parametrized(module, name)):
                    vars(module)[name] = value
        return output


def _compute_parametrizations(replica: Module) -> None:
    for name, parametrization in replica.get_submodule("parametrizations").named_children():
        vars(replica)[name] = parametrization()
