"""Records what a call does, while the call runs as usual: its allocations, keys, kernel launches,
PyTorch ops and autograd Functions.

A function mode observes PyTorch calls. Everything else that has an effect reports itself, through
`record_call`, `Recorder.wrap_kernels` or `Recorder.apply_function`. A call is not replayable if it
reads anything about a tensor that is not in the call's signature, or uses a tensor from elsewhere.
"""

import contextlib
import functools
import struct
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch_compat.modes import is_intercepted
from .._torch_compat.replay import get_allocator, get_mode_predicates
from .._torch_compat.tensors import get_current_device_index
from .call_plan import (
    WHOLE_RESULT,
    CallStep,
    ForwardPlan,
    LaunchStep,
    Register,
    Step,
    compile_steps,
    find_registers,
)
from .types import KeyWords

Result = TypeVar("Result")

# No call is recorded or replayed while one of these returns a true value. Backends may append.
REPLAY_BLOCKERS = get_mode_predicates()
# A call with more values than this loops over chunks, so its host time does not matter.
MAX_REGISTERS = 256

# Functions and tensor attributes that need no step: their results follow from the signature.
_METADATA = frozenset(
    name
    for names in (
        "shape size stride dim ndim numel __len__ is_contiguous layout is_nested is_sparse is_neg",
        "dtype element_size itemsize nbytes is_floating_point is_complex requires_grad",
        "device get_device is_cpu is_cuda is_meta is_mps is_quantized promote_types result_type",
        # A step that runs in a changed grad mode is rejected when it is appended.
        "sym_min sym_max sym_not sym_ite _set_grad_enabled",
    )
    for name in names.split()
)
_ALLOCATORS = frozenset(("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"))
# These return their input if it needs no conversion.
_CONVERSIONS = frozenset(("contiguous", "to", "float", "long", "double", "flatten"))
_CONSTANT_TYPES = (
    *(bool, int, float, str, types.NoneType, types.EllipsisType),
    *(torch.dtype, torch.device, torch.memory_format, torch.layout),
)
_FLOAT_FORMATS = {"float64": "<d", "float32": "<f"}


class KernelParameter(NamedTuple):
    kind: str  # "pointer", "key_word", "float64", "float32" or "integer"
    value: Any  # a tensor, a key or a number
    word_index: int = 0  # of a key


class DriverLaunch(NamedTuple):
    """A launch that a kernel's `get_driver_launches` reports, so that a replay can bypass it."""

    kernel: object
    function: int
    grid: tuple[int, ...]
    thread_count: int
    shared_bytes: int
    get_stream: Callable[[int], int]
    device_index: int
    parameters: list[KernelParameter]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.recorder: Recorder | None = None


thread_state = _ThreadState()


def record_call(function: Callable[..., Result], *args: object) -> Result:
    """Returns `function(*args)`. If a call is being recorded, each replay repeats this call.

    The result must be None, a key, or a tensor whose metadata follows from that of `args`.
    """
    recorder = thread_state.recorder
    return function(*args) if recorder is None else recorder.call(function, *args)


def prevent_replay(reason: str) -> None:
    """Makes the call that is being recorded, if any, always run in Python."""
    if (recorder := thread_state.recorder) is not None:
        recorder.reject(reason)


def _get_name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


@functools.cache
def _has_dynamic_output_shape(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None)
    overloads = op.overloads() if hasattr(op, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.dynamic_output_shape in getattr(op, each).tags for each in overloads)


def is_current_device(device: torch.device) -> bool:
    if device.type == "cuda":
        return device.index == get_current_device_index()
    return device.type == "cpu"


class _RecordedKernels:
    def __init__(self, recorder: "Recorder", kernels: object) -> None:
        self._recorder, self._kernels = recorder, kernels

    def __getattr__(self, name: str) -> Callable[..., object]:
        return functools.partial(self._recorder.launch, getattr(self._kernels, name))


class _RecordedContext:
    """Wraps an autograd context, whose methods for use in forward only assign attributes."""

    _recorder: "Recorder"
    _context: object

    def __init__(self, recorder: "Recorder", context: object) -> None:
        vars(self).update(_recorder=recorder, _context=context)

    def __setattr__(self, name: str, value: object) -> None:
        self._recorder.call(setattr, self._context, name, value)

    def __getattr__(self, name: str) -> object:
        method = getattr(type(self._context), name, None)
        if isinstance(method, types.FunctionType):
            return types.MethodType(method, self)
        self._recorder.reject(f"it reads ctx.{name}")
        return getattr(self._context, name)


class Recorder(TorchFunctionMode):
    """Records one call. `inputs` are the tensors, keys and rates that are not in its signature."""

    def __init__(self, inputs: Sequence[object]) -> None:
        super().__init__()
        self.rejection: str | None = None  # the first reason why the call cannot be replayed
        # By register. A tensor is referenced weakly, so that recording needs no more memory.
        self._values: list[object] = []
        self._registers: dict[int, Register] = {}  # by the value's id
        self._views: dict[Register, tuple[Register, int]] = {}  # a base and an offset in bytes
        self._steps: list[Step] = []
        self._has_grad_input = any(getattr(value, "requires_grad", False) for value in inputs)
        self._modes = self._get_modes()
        for value in inputs:
            self._bind(value)

    def _get_modes(self) -> tuple[bool, ...]:
        builds_graph = self._has_grad_input and torch.is_grad_enabled()
        return builds_graph, *map(torch.is_autocast_enabled, ("cpu", "cuda")), is_intercepted()

    def reject(self, reason: str) -> None:
        self.rejection = self.rejection or reason

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        previous = thread_state.recorder, self._modes
        thread_state.recorder, self._modes = self, self._get_modes()
        try:
            with self:
                yield
        finally:
            thread_state.recorder, self._modes = previous

    @contextlib.contextmanager
    def _suspend(self) -> Iterator[None]:
        self.__exit__(None, None, None)
        thread_state.recorder = None
        try:
            yield
        finally:
            thread_state.recorder = self
            self.__enter__()

    def _bind(self, value: object) -> int:
        self._registers[id(value)] = Register(len(self._values))
        self._values.append(weakref.ref(value) if isinstance(value, Tensor) else value)
        if isinstance(value, Tensor) and not is_current_device(value.device):
            self.reject(f"a tensor is on {value.device}, which is not the current device")
        if len(self._values) > MAX_REGISTERS:
            self.reject(f"it has more than {MAX_REGISTERS} intermediate values")
        return len(self._values) - 1

    def _bind_outputs(self, result: object) -> list[tuple[int, int]]:
        if isinstance(result, Tensor | KeyWords):
            return [(self._bind(result), WHOLE_RESULT)]
        items = result if isinstance(result, tuple | list) else [result]
        if not all(item is None or isinstance(item, Tensor) for item in items):
            self.reject(f"it uses a {type(result).__name__} that may differ between calls")
        return [(self._bind(item), i) for i, item in enumerate(items) if isinstance(item, Tensor)]

    def _substitute(self, value: Any) -> Any:
        """Replaces each variable in `value` with its register."""
        if (register := self._registers.get(id(value))) is not None:
            bound = self._values[register.index]
            if (bound() if isinstance(bound, weakref.ref) else bound) is value:
                return register
        if isinstance(value, tuple | list) and not isinstance(value, KeyWords | torch.Size):
            return getattr(value, "_make", type(value))(map(self._substitute, value))
        if isinstance(value, KeyWords) and value[:2] == (0, 0):  # for a kernel that samples nothing
            return value
        if isinstance(value, slice):
            if list(find_registers(self._substitute((value.start, value.stop, value.step)))):
                self.reject("it slices with a tensor")
        elif not isinstance(value, (*_CONSTANT_TYPES, torch.Size)):
            self.reject(f"it uses a {type(value).__name__} that is not among its arguments")
        return value

    def _append(self, step: Step) -> None:
        if self._get_modes() != self._modes:
            self.reject("it changes grad mode, autocast or a dispatch mode")
        self._steps.append(step)

    def _append_call(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        result: object,
        is_pure: bool = False,
    ) -> None:
        arg_templates = self._substitute(tuple(args))
        kwarg_templates = {name: self._substitute(value) for name, value in kwargs.items()}
        outputs = self._bind_outputs(result)
        self._append(CallStep(function, arg_templates, kwarg_templates, outputs, is_pure))

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs, name = kwargs or {}, _get_name(func)
        thread_state.recorder = None  # PyTorch has removed this mode for the duration of the call.
        try:
            result = func(*args, **kwargs)
        finally:
            thread_state.recorder = self
        if name not in _METADATA and self.rejection is None:
            self._append_torch_call(name, func, args, kwargs, result)
        return result

    def _append_torch_call(
        self, name: str, function: Any, args: Any, kwargs: Mapping[str, object], result: Any
    ) -> None:
        source = args[0] if args else None
        if name in _CONVERSIONS and result is source:
            return
        if name in _ALLOCATORS and kwargs.keys() <= {"dtype", "device", "memory_format"}:
            metadata = tuple(result.shape), result.stride(), result.dtype
            self._append_call(get_allocator(result.device), metadata, {}, result, is_pure=True)
            return
        has_one_variable = not list(find_registers(self._substitute([args[1:], *kwargs.values()])))
        is_view = (
            isinstance(source, Tensor)
            and isinstance(result, Tensor)
            and result is not source
            and result.numel() > 0
            and result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
        )
        if _has_dynamic_output_shape(name) or (
            (is_view or name == "__getitem__") and not has_one_variable
        ):
            self.reject(f"the result of {name} may depend on a tensor's values")
        elif result is None and name != "__setitem__":
            self.reject(f"it calls {name}, which returns no tensor")
        else:
            self._append_call(function, args, kwargs, result, is_view or name in _CONVERSIONS)
            if is_view and self.rejection is None:
                base, offset = self._find_base(self._substitute(source))
                offset += result.data_ptr() - source.data_ptr()  # type: ignore[union-attr]
                self._views[self._substitute(result)] = base, offset

    def _find_base(self, tensor: Register) -> tuple[Register, int]:
        return self._views.get(tensor, (tensor, 0))

    def call(self, function: Callable[..., Result], *args: object) -> Result:
        with self._suspend():
            result = function(*args)
            self._append_call(function, args, {}, result)
        return result

    def wrap_kernels(self, kernels: Result) -> Result:
        return _RecordedKernels(self, kernels)  # type: ignore[return-value]

    def launch(self, kernel: Callable[..., object], *args: object, **kwargs: object) -> object:
        with self._suspend():
            result = kernel(*args, **kwargs)
            get_launches = getattr(kernel, "get_driver_launches", None)
            launches = get_launches(args) if get_launches and not kwargs else None
            if launches is None:
                self._append_call(kernel, args, kwargs, result)
            for launch in launches or ():
                self._append_launch(launch)
        return result

    def _append_launch(self, launch: DriverLaunch) -> None:
        stream = self._bind(object())
        outputs = [(stream, WHOLE_RESULT)]
        self._append(CallStep(launch.get_stream, (launch.device_index,), {}, outputs, True))
        parameters = [self._encode_parameter(parameter) for parameter in launch.parameters]
        self._append(LaunchStep(*launch[:5], stream, parameters))

    def _encode_parameter(self, parameter: KernelParameter) -> tuple[str, int, int]:
        kind, value, word_index = parameter
        register = self._substitute(value)
        if self.rejection is not None:
            return "constant", 0, 0
        if kind == "pointer":  # A launch needs only the address, so a view need not be created.
            base, offset = self._find_base(register)
            return kind, base.index, offset % 2**64
        if type(register) is Register:
            return kind, register.index, word_index
        if kind == "key_word":
            value = value[word_index]
        elif kind in _FLOAT_FORMATS:
            value = int.from_bytes(struct.pack(_FLOAT_FORMATS[kind], value), "little")
        return "constant", 0, value % 2**64

    def apply_function(
        self,
        forward: Callable[..., Result],
        inputs: Sequence[object],
        apply_recorded: Callable[..., Result],
        apply_replayed: Callable[..., Result],
        backward_state: tuple[object, ...],
    ) -> Result:
        """Applies an autograd Function whose last input is not differentiable.

        The forward of `apply_recorded` must call its last input with the context, and that of
        `apply_replayed` must be `replay_forward`. The context gets the attribute `replay_state`:
        the items of `backward_state`, and a tuple of the call's keys and rates.
        """
        forward_plans = []

        def record_forward(context: Any) -> Result:
            outer_steps, self._steps = self._steps, []
            register = Register(self._bind(context))
            with self.activate():
                result = forward(_RecordedContext(self, context), *inputs)
            variables = tuple(v for v in self._values if type(v) in (KeyWords, float))
            context.replay_state = *backward_state, variables
            state = *backward_state, self._substitute(variables)
            self._steps.append(CallStep(setattr, (register, "replay_state", state), {}, (), False))
            forward_plans.append(ForwardPlan(self._steps, self._substitute(result), register))
            self._steps = outer_steps
            return result

        with self._suspend():
            tensors = self._substitute(tuple(inputs[:-1]))
            result = apply_recorded(*inputs[:-1], record_forward)
            args = (*tensors, *forward_plans)
            self._append(CallStep(apply_replayed, args, {}, self._bind_outputs(result), False))
        return result

    def compile_plan(self, result: object) -> object | None:
        """Returns the native plan of a call that returned `result`, or None if it has none."""
        template = self._substitute(result)
        if self.rejection is not None:
            return None
        return compile_steps(self._steps, template, len(self._values))
