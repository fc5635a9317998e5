"""The plan of a recorded call, and its compilation for csrc/python/replay.h.

A plan is a list of steps. Each value that differs between calls (a tensor, a key, a rate, a stream
or an autograd context) is in a register, which is written once. All other values are constants.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._signature import compile_plan

# A kind ("constant", "register", "tuple" or "list"), a value, and the items.
Expression = tuple[str, object, tuple["Expression", ...]]
WHOLE_RESULT = -1


@dataclasses.dataclass(frozen=True)
class Register:
    index: int


class CallStep(NamedTuple):
    """Calls `function`. `args` and `kwargs` may contain registers in nested tuples and lists."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    # Pairs of a register's index and the index of its value in the result, or WHOLE_RESULT.
    outputs: Sequence[tuple[int, int]]
    is_pure: bool  # If True, the step is omitted unless an output is read.


class LaunchStep(NamedTuple):
    """Launches a `CUfunction`, of which `kernel` is the owner."""

    kernel: object
    function: int
    grid: tuple[int, ...]
    thread_count: int
    shared_bytes: int
    stream: int  # a register's index
    # A kind ("constant", "pointer", "key_word", "float64" or "float32"), a register's index, and
    # the constant's bits, the pointer's offset in bytes, or the index of the key's word.
    parameters: Sequence[tuple[str, int, int]]


Step = CallStep | LaunchStep


@dataclasses.dataclass(frozen=True)
class ForwardPlan:
    """The steps inside an autograd Function. It is the last argument of the call of `apply`."""

    steps: Sequence[Step]
    result: object
    context: Register


class _NativeCall(NamedTuple):
    function: Callable[..., object]
    arguments: Sequence[Expression]
    keywords: tuple[str, ...]
    outputs: Sequence[tuple[int, int]]


def find_registers(value: object) -> Iterator[int]:
    if type(value) is Register:
        yield value.index
    elif isinstance(value, tuple | list):
        for item in value:
            yield from find_registers(item)


def _to_expression(value: Any) -> Expression:
    if type(value) is Register:
        return "register", value.index, ()
    if isinstance(value, tuple | list):
        items = tuple(map(_to_expression, value))
        if isinstance(value, list):
            return "list", None, items
        if any(kind != "constant" for kind, _, _ in items):
            return "tuple", type(value), items
    return "constant", value, ()


class _Compiler:
    """Visits steps in reverse, to omit unused steps and to release each register after its last
    use. A temporary tensor is then freed no later than in Python."""

    def __init__(self, register_count: int) -> None:
        self.register_count = register_count
        self.live: set[int] = set()

    def compile_steps(
        self, steps: Sequence[Step], result: object, context_index: int = 0
    ) -> object:
        self.live.update(find_registers(result))
        native_steps: list[tuple[object, list[int]]] = []
        for step in reversed(steps):
            live_after = set(self.live)
            if isinstance(step, LaunchStep):
                self.live.add(step.stream)
                self.live.update(index for kind, index, _ in step.parameters if kind != "constant")
                native_steps.append((step, list(self.live - live_after)))
                continue
            outputs = [output for output in step.outputs if output[0] in live_after]
            if outputs or not step.is_pure:
                native_call, released = self._compile_call(step, outputs)
                native_steps.append((native_call, list((self.live | released) - live_after)))
                self.live.difference_update(index for index, _ in outputs)
        return compile_plan(
            native_steps[::-1], _to_expression(result), self.register_count, context_index
        )

    def _compile_call(
        self, step: CallStep, outputs: Sequence[tuple[int, int]]
    ) -> tuple[_NativeCall, set[int]]:
        """Also returns the registers that a nested plan leaves set."""
        values = (*step.args, *step.kwargs.values())
        items, released = list(map(_to_expression, values)), set()
        if values and isinstance(forward := values[-1], ForwardPlan):
            context = forward.context.index
            items[-1] = _to_expression(self.compile_steps(forward.steps, forward.result, context))
            released = {context, *find_registers(forward.result)}
            self.live.discard(context)
        self.live.update(find_registers(values))
        return _NativeCall(step.function, items, tuple(step.kwargs), outputs), released


def compile_steps(steps: Sequence[Step], result: object, register_count: int) -> object:
    """Returns the native plan."""
    return _Compiler(register_count).compile_steps(steps, result)
