"""Tracks the module methods that are running in each thread, for `mc_dropout`.

Methods are wrapped on their classes, and modules are identified by a tag in their attributes.
Unlike hooks, this also covers direct calls such as `model.encode(x)`. The tag follows a module into
`nn.DataParallel`'s replicas, but not into copies or pickles.
"""

import contextlib
import dataclasses
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from .call_inspection import walk_stack
from .function_patching import Function
from .shared_context import SharedContext

_TAG_ATTRIBUTE = "_mc_dropout_tag"


@dataclasses.dataclass
class ModuleCall:
    """A running call of `method` on `module`."""

    tag: "ModuleTag"
    module: Module
    method: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    exit_stack: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    modes: list[TorchFunctionMode] = dataclasses.field(default_factory=list)

    def enter_mode(self, mode: TorchFunctionMode) -> None:
        """Activates `mode` until the call returns, unless the call has already activated it."""
        if mode not in self.modes:
            self.modes.append(mode)
            self.exit_stack.enter_context(mode)


@dataclasses.dataclass(eq=False)
class ModuleTag:
    """Identifies a tracked module, and contains the callbacks for its calls and flag reads."""

    is_drop_layer: bool
    on_call: Callable[[ModuleCall], None]
    on_flag_read: Callable[["ModuleTag", FrameType], bool]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def get_tag(module: object) -> ModuleTag | None:
    return vars(module).get(_TAG_ATTRIBUTE) if isinstance(module, Module) else None


class _CallStack(threading.local):
    def __init__(self) -> None:
        self.calls: list[ModuleCall] = []


_call_stack = _CallStack()


def get_running_calls() -> list[ModuleCall]:
    """Returns this thread's tracked calls, outermost first."""
    return _call_stack.calls


def run_tracked(
    tag: ModuleTag, module: Module, method: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    call, calls = ModuleCall(tag, module, method, args, kwargs), get_running_calls()
    calls.append(call)
    try:
        with call.exit_stack:
            tag.on_call(call)
            return method(module, *args, **kwargs)
    finally:
        calls.pop()


def walk_innermost_call() -> Iterator[FrameType]:
    """Yields the frames of the innermost tracked call, innermost first."""
    for frame in walk_stack():
        if frame.f_code is run_tracked.__code__:
            return
        yield frame


@contextlib.contextmanager
def _wrap_method(module_class: type, name: str) -> Iterator[None]:
    method = vars(module_class)[name]

    @functools.wraps(method)
    def track_call(module: Module, /, *args: object, **kwargs: object) -> object:
        if (tag := get_tag(module)) is None:
            return method(module, *args, **kwargs)
        return run_tracked(tag, module, method, args, kwargs)

    setattr(module_class, name, track_call)
    try:
        yield
    finally:
        setattr(module_class, name, method)


class _TrainingFlag:
    """A descriptor for `Module.training` that calls `on_flag_read` of a tagged module in eval."""

    def __get__(self, module: Module | None, owner: type) -> bool:
        if module is None or "training" not in vars(module):
            raise AttributeError("training")  # ScriptModule.__getattr__ provides its flag.
        training, tag = vars(module)["training"], get_tag(module)
        if training or tag is None:
            return training
        frame: Any = inspect.currentframe()
        return tag.on_flag_read(tag, frame.f_back)

    def __set__(self, module: Module, training: bool) -> None:
        vars(module)["training"] = training

    def __delete__(self, module: Module) -> None:
        del vars(module)["training"]


@contextlib.contextmanager
def _intercept_flag_reads() -> Iterator[None]:
    # Compiled code calls neither the descriptor nor the wrapped methods.
    with torch.compiler.set_stance("force_eager"):
        setattr(Module, "training", _TrainingFlag())  # noqa: B010
        try:
            yield
        finally:
            delattr(Module, "training")


_flag_interception = SharedContext(_intercept_flag_reads)
_method_wrappers = weakref.WeakValueDictionary[tuple[type, str], SharedContext]()


def _should_track(name: str, member: object) -> bool:
    """Selects `forward`, and any other method that refers to an attribute named `training`."""
    if not isinstance(member, FunctionType) or name.startswith("__"):
        return False
    code = getattr(inspect.unwrap(member), "__code__", member.__code__)
    return name == "forward" or "training" in code.co_names


@contextlib.contextmanager
def track_modules(tags: dict[Module, ModuleTag]) -> Iterator[None]:
    """Reports the calls and flag reads of each module to its tag."""
    classes = {base for module in tags for base in type(module).__mro__} - {Module}
    methods = [
        (module_class, name)
        for module_class in classes
        for name, member in vars(module_class).items()
        if _should_track(name, member)
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(_flag_interception)
        for method in methods:
            wrapper = SharedContext(functools.partial(_wrap_method, *method))
            stack.enter_context(_method_wrappers.setdefault(method, wrapper))
        for module, tag in tags.items():
            if (outer_tag := get_tag(module)) is None:
                stack.callback(vars(module).pop, _TAG_ATTRIBUTE, None)
            else:
                stack.callback(vars(module).update, {_TAG_ATTRIBUTE: outer_tag})
            vars(module)[_TAG_ATTRIBUTE] = tag
        yield
