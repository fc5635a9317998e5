"""Finds the modules in which dropout can be fused with an activation, a residual add or a norm.

A block is recognized by the source of its `forward`, never by its class's name. The rewritten
methods run in eager training only. In eval mode, and under `torch.compile`, whose backend fuses the
same operations, the original methods run.
"""

import ast
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling
from torch.nn import Linear, Module, Sequential

from .._patching.dataflow import may_reach_add
from .._patching.overrides import (
    MethodOverrides,
    get_overridden_method,
    get_patches,
    get_source_class,
    is_converted,
    patch_class,
    unpatch_class,
)
from .._patching.source import (
    SourceError,
    compile_function,
    parse_function,
    reapply_wrappers,
    returns_result_directly,
    split_decorators,
)
from .._patching.transforms import Conversion
from .._torch_compat.modules import get_children
from . import deferred_ops
from .block_rewriter import (
    RUNTIME_NAME,
    CallResolver,
    DeferringCall,
    Operation,
    create_runtime_call,
    rewrite_method,
)
from .deferred_ops import RewrittenMethod
from .functional_wrappers import get_mode_fallback_reason

_APPLY_CHUNKING = "transformers.pytorch_utils", "apply_chunking_to_forward"
_SEQUENTIAL_FORWARD = Sequential.forward

# The role of each attribute that a module's methods call: the value of an `Operation`, or the class
# and roles of a child whose forward ends with dropout. Pickles of converted models contain this.
Roles = tuple[tuple[str, Any], ...]


class _Rewrite(NamedTuple):
    method: RewrittenMethod
    tuple_length: int | None


def _get_method(cls: type, name: str) -> FunctionType | None:
    method = inspect.getattr_static(cls, name, None)
    return get_overridden_method(method) if isinstance(method, FunctionType) else None


def _find_methods(cls: type) -> dict[str, FunctionType]:
    """Returns `forward` and the methods that it refers to, directly or not, without decorators."""
    methods: dict[str, FunctionType] = {}
    names = ["forward"]
    while names:
        name = names.pop()
        if name not in methods and (method := _get_method(cls, name)):
            methods[name] = function = inspect.unwrap(method)
            if isinstance(function, FunctionType):
                names += [name for name in function.__code__.co_names if name not in vars(Module)]
    return {name: method for name, method in methods.items() if isinstance(method, FunctionType)}


class _MethodResolver:
    """Identifies the calls in one method of `cls`, whose instances have `roles`."""

    def __init__(
        self, cls: type, roles: Roles, function: FunctionType, callers: frozenset[str] = frozenset()
    ) -> None:
        self._cls, self._roles, self._function, self._callers = cls, roles, function, callers
        self.closure_values: dict[str, object] = {RUNTIME_NAME: deferred_ops}

    def _get_attribute_name(self, node: ast.expr) -> str:
        """Returns "name" for `self.name`, and "" for any other expression."""
        if not (isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)):
            return ""
        return node.attr if node.value.id in self._function.__code__.co_varnames[:1] else ""

    def get_global(self, node: ast.expr) -> object:
        if isinstance(node, ast.Name):
            return self._function.__globals__.get(node.id)
        if isinstance(node, ast.Attribute):
            owner = self.get_global(node.value)
            return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
        return None

    def get_operation(self, callee: ast.expr) -> Operation | None:
        role = dict(self._roles).get(self._get_attribute_name(callee))
        return Operation(role) if isinstance(role, str) else _classify(self.get_global(callee))

    def _bind_rewrite(self, rewrite: _Rewrite) -> ast.Name:
        name = f"{RUNTIME_NAME}_{id(rewrite.method)}"
        self.closure_values[name] = rewrite.method
        return ast.Name(name, ast.Load())

    def _is_chunked_call(self, call: ast.Call) -> bool:
        function = self.get_global(call.func)
        return (
            isinstance(function, FunctionType)
            and (function.__module__, function.__name__) == _APPLY_CHUNKING
            and len(call.args) > 3
            and not call.keywords
        )

    def get_deferring_call(self, call: ast.Call) -> DeferringCall | None:
        is_chunked = self._is_chunked_call(call)
        name = self._get_attribute_name(call.args[0] if is_chunked else call.func)
        role = dict(self._roles).get(name)
        if isinstance(role, tuple) and not is_chunked:
            child_class, child_roles = role
            rewrite = _rewrite_deferring(child_class, child_roles, "forward")
        elif name and name not in self._callers:
            rewrite = _rewrite_deferring(self._cls, self._roles, name, self._callers)
        else:
            return None
        if rewrite is None or rewrite.tuple_length is None:
            return None
        args = self._bind_rewrite(rewrite), call.func
        if isinstance(role, tuple) or is_chunked:
            function_name = "call_chunked" if is_chunked else "call_module"
            result = create_runtime_call(function_name, call, *args, *call.args)
        else:
            method = create_runtime_call("select_method", call, *args)
            result = ast.copy_location(ast.Call(method, call.args, []), call)
        result.keywords = call.keywords
        return DeferringCall(result, rewrite.tuple_length)


@functools.cache
def _rewrite(
    cls: type, roles: Roles, method: FunctionType, defers_result: bool, callers: frozenset[str]
) -> _Rewrite | None:
    """Returns None if nothing in `method` can be fused. `callers` prevents infinite recursion."""
    *wrappers, function = split_decorators(method)
    if defers_result and not all(map(returns_result_directly, wrappers)):
        return None
    code, resolver = function.__code__, _MethodResolver(cls, roles, function, callers)
    definition, fused_sites, tuple_length = rewrite_method(
        parse_function(function),
        CallResolver(resolver.get_operation, resolver.get_deferring_call),
        set(code.co_varnames) - set(code.co_cellvars),
        defers_result,
    )
    if not fused_sites:
        return None
    rewritten = reapply_wrappers(
        wrappers, compile_function(function, definition, resolver.closure_values)
    )
    return _Rewrite(RewrittenMethod(method, rewritten, function, code), tuple_length)


def _rewrite_deferring(
    cls: type, roles: Roles, name: str, callers: frozenset[str] = frozenset()
) -> _Rewrite | None:
    """Returns a copy of the method `name` that defers the dropout that it ends with, if any."""
    if (name in vars(Module) and name != "forward") or (method := _get_method(cls, name)) is None:
        return None
    try:
        rewrite = _rewrite(cls, roles, method, True, callers | {name})
    except SourceError:
        return None
    return rewrite if rewrite and rewrite.tuple_length is not None else None


def _is_sequential(cls: type) -> bool:
    return _get_method(cls, "forward") is _SEQUENTIAL_FORWARD


def _get_fused_indices(roles: Roles) -> dict[int, bool]:
    """Returns the index of each activation in a `Sequential` that dropout follows, and whether a
    linear layer follows the dropout."""
    operations = {int(index): Operation(role) for index, role in roles}
    return {
        index: operations.get(index + 2) is Operation.LINEAR
        for index, operation in operations.items()
        if operation is Operation.ACTIVATION and operations.get(index + 1) is Operation.DROPOUT
    }


def _get_sequential_roles(module: Module) -> Roles | None:
    operations = enumerate(map(_classify, get_children(module).values()))
    roles = tuple((str(index), operation.value) for index, operation in operations if operation)
    return roles if _get_fused_indices(roles) else None


def _rewrite_methods(cls: type, roles: Roles) -> tuple[dict[str, RewrittenMethod], str | None]:
    """Returns the methods in which something is fused, and why a method could not be parsed."""
    if _is_sequential(cls):
        function = functools.partial(deferred_ops.run_sequential, _get_fused_indices(roles))
        original = _SEQUENTIAL_FORWARD
        return {"forward": RewrittenMethod(original, function, original, original.__code__)}, None
    methods, error_message = {}, None
    for name in _find_methods(cls):
        try:
            rewrite = _rewrite(cls, roles, _get_method(cls, name), False, frozenset([name]))
        except SourceError as error:
            rewrite, error_message = None, error_message or str(error)
        if rewrite is not None:
            methods[name] = rewrite.method
    return methods, error_message


def _create_dispatcher(cls: type, name: str, rewritten: RewrittenMethod) -> Callable[..., Any]:
    def dispatch(self: Module, /, *args: object, **kwargs: object) -> Any:
        method = getattr(cls, name)
        if (
            not is_dynamo_compiling()
            and self.__dict__["training"]
            and rewritten.replaces(method)
            and get_mode_fallback_reason() is None
        ):
            method = rewritten.function
        return method(self, *args, **kwargs)

    # Dynamo limits the number of compilations per code object, so each class needs its own.
    dispatch.__code__ = dispatch.__code__.replace(co_name=name)
    return functools.wraps(rewritten.original)(dispatch)


def create_fused_methods(cls: type, roles: Roles) -> dict[str, Callable[..., Any]]:
    """Pickles of converted models refer to this function."""
    methods, _ = _rewrite_methods(cls, roles)
    return {name: _create_dispatcher(cls, name, method) for name, method in methods.items()}


def _classify(value: object) -> Operation | None:
    """Returns the operation that calling `value`, a module or a function, performs."""
    forward = _get_method(type(value), "forward") if isinstance(value, Module) else None
    if value is deferred_ops.TORCH_DROPOUT or deferred_ops.is_elementwise_dropout(value, forward):
        return Operation.DROPOUT
    if deferred_ops.get_activation(value, forward) is not None:
        return Operation.ACTIVATION
    if deferred_ops.is_last_dim_norm(value, forward):
        return Operation.NORM
    return Operation.LINEAR if forward is Linear.forward else None


def _get_fusion_patch(module: Module) -> MethodOverrides | None:
    patches = (patch for patch in get_patches(module) if isinstance(patch, MethodOverrides))
    return next((patch for patch in patches if patch.create_methods is create_fused_methods), None)


class BlockFuser:
    """Converts the blocks of one model, and caches the analysis of their children."""

    def __init__(self) -> None:
        self._roles: dict[int, Roles | None] = {}  # By the module's id.
        self._names: dict[type, set[str]] = {}

    def _get_names(self, cls: type) -> set[str]:
        """Returns the attribute and global names that `forward` and its methods use."""
        if cls not in self._names:
            methods = _find_methods(cls).values()
            self._names[cls] = {name for method in methods for name in method.__code__.co_names}
        return self._names[cls]

    def _get_roles(self, module: Module) -> Roles | None:
        """Returns None if `module` has no dropout that could be fused."""
        if id(module) in self._roles or is_converted(module):
            return self._roles.get(id(module))
        if _is_sequential(get_source_class(module)):
            return _get_sequential_roles(module)
        self._roles[id(module)] = None  # A module can refer to its ancestor.
        names = self._get_names(get_source_class(module))
        attributes = vars(module) | dict(get_children(module).items())
        roles: dict[str, Any] = {}
        for name in sorted(names & attributes.keys()):
            value = attributes[name]
            if (operation := _classify(value)) is not None:
                roles[name] = operation.value
            elif (
                isinstance(value, Module)
                and (child_roles := self._get_roles(value)) is not None
                and _rewrite_deferring(get_source_class(value), child_roles, "forward")
            ):
                roles[name] = get_source_class(value), child_roles
        has_dropout = any(role == "dropout" or isinstance(role, tuple) for role in roles.values())
        if has_dropout or "dropout" in names:
            self._roles[id(module)] = tuple(roles.items())
        return self._roles[id(module)]

    def fuse_module(self, name: str, module: Module) -> Conversion | None:
        """Converts `module`, but not its children. Returns None if it is not a candidate."""
        if _get_fusion_patch(module) or (roles := self._get_roles(module)) is None:
            return None
        cls: type = get_source_class(module)
        methods, skip_reason = _rewrite_methods(cls, roles)
        if not methods:
            skip_reason = skip_reason or _get_unfused_reason(cls, roles)
            if skip_reason is None:
                return None
        elif any(method_name in vars(module) for method_name in ("forward", *methods)):
            skip_reason = "its forward is replaced on the instance"
        else:
            patch_class(module, MethodOverrides(create_fused_methods, roles))
            skip_reason = None
        return Conversion(name, type(module).__name__, skip_reason)


@functools.cache
def _get_unfused_reason(cls: type, roles: Roles) -> str | None:
    """Returns None if `cls` has only dropout layers, which have their own report, and no add."""
    reason = None
    for function in _find_methods(cls).values():
        resolver, definition = _MethodResolver(cls, roles, function), parse_function(function)
        for call in (node for node in ast.walk(definition) if isinstance(node, ast.Call)):
            if resolver.get_operation(call.func) is not Operation.DROPOUT:
                continue
            if may_reach_add(call, definition):
                return (
                    "its dropout's result is added in place, has another use, or is modified first"
                )
            if resolver.get_global(call.func) is deferred_ops.TORCH_DROPOUT:
                reason = "its dropout is a function call, which rk.enable() replaces"
    return reason


def revert_fusion(module: Module) -> None:
    if patch := _get_fusion_patch(module):
        unpatch_class(module, patch)
