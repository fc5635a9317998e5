"""Symbolic numbers, which record a stage's arithmetic on an image's size for later evaluation.

As with `torch.SymInt`, a symbol also has its value for one example. Wherever Python needs a
concrete value, such as in a comparison, the trace records a guard: it is valid only for inputs
that give the same value there.
"""

import enum
import math
import operator
from collections.abc import Callable
from typing import Any


class Opcode(enum.IntEnum):
    """The operands of an instruction are indices of earlier instructions, except as noted."""

    INPUT = 0  # the input's index
    CONSTANT = 1  # the value
    GUARD = 2  # an instruction, and its required value
    ADD = 3
    SUBTRACT = 4
    MULTIPLY = 5
    DIVIDE = 6
    LESS = 7
    LESS_EQUAL = 8
    EQUAL = 9
    FLOOR = 10
    TRUNC = 11
    ROUND = 12
    ABS = 13


_FUNCTIONS: dict[Opcode, Callable[..., Any]] = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: operator.truediv,
    Opcode.LESS: operator.lt,
    Opcode.LESS_EQUAL: operator.le,
    Opcode.EQUAL: operator.eq,
    Opcode.FLOOR: math.floor,
    Opcode.TRUNC: math.trunc,
    Opcode.ROUND: round,
    Opcode.ABS: abs,
}


class Tracer:
    """Records each distinct instruction once, in an order in which they can be evaluated."""

    def __init__(self) -> None:
        self.instructions: dict[tuple[Opcode, float, float], int] = {}

    def add_instruction(self, opcode: Opcode, a: float, b: float = 0) -> int:
        return self.instructions.setdefault((opcode, a, b), len(self.instructions))

    def add_input(self, index: int, value: float) -> "Symbol":
        return Symbol(self, self.add_instruction(Opcode.INPUT, index), value)

    def apply_opcode(self, opcode: Opcode, *operands: "Symbol | float") -> "Symbol":
        indices, values = [], []
        for operand in operands:
            if isinstance(operand, Symbol):
                indices.append(operand.index)
                values.append(operand.value)
            else:
                indices.append(self.add_instruction(Opcode.CONSTANT, operand))
                values.append(operand)
        return Symbol(self, self.add_instruction(opcode, *indices), _FUNCTIONS[opcode](*values))


def _make_operator(opcode: Opcode, is_reflected: bool = False) -> Callable[..., Any]:
    is_comparison = opcode in (Opcode.LESS, Opcode.LESS_EQUAL, Opcode.EQUAL)

    def apply_operator(self: "Symbol", *others: Any) -> Any:
        if others and not isinstance(others[0], Symbol | int | float):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        result = self.tracer.apply_opcode(opcode, *operands)
        return result.guard_value() if is_comparison else result

    return apply_operator


class Symbol:
    __slots__ = ("index", "tracer", "value")

    def __init__(self, tracer: Tracer, index: int, value: Any) -> None:
        self.tracer, self.index, self.value = tracer, index, value

    def guard_value(self) -> Any:
        """Returns the example's value, and restricts the trace to inputs that give this value."""
        self.tracer.add_instruction(Opcode.GUARD, self.index, self.value)
        return self.value

    __add__ = __radd__ = _make_operator(Opcode.ADD)
    __mul__ = __rmul__ = _make_operator(Opcode.MULTIPLY)
    __sub__, __rsub__ = _make_operator(Opcode.SUBTRACT), _make_operator(Opcode.SUBTRACT, True)
    __truediv__, __rtruediv__ = _make_operator(Opcode.DIVIDE), _make_operator(Opcode.DIVIDE, True)
    __lt__, __gt__ = _make_operator(Opcode.LESS), _make_operator(Opcode.LESS, True)
    __le__, __ge__ = _make_operator(Opcode.LESS_EQUAL), _make_operator(Opcode.LESS_EQUAL, True)
    __eq__ = _make_operator(Opcode.EQUAL)
    __floor__, __trunc__ = _make_operator(Opcode.FLOOR), _make_operator(Opcode.TRUNC)
    __round__, __abs__ = _make_operator(Opcode.ROUND), _make_operator(Opcode.ABS)

    def __neg__(self) -> Any:
        return 0 - self

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __floordiv__(self, other: Any) -> Any:
        return math.floor(self / other)

    def __rfloordiv__(self, other: Any) -> Any:
        return math.floor(other / self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return int(math.trunc(self).guard_value())

    def __float__(self) -> float:
        return float(self.guard_value())

    def __hash__(self) -> int:
        return hash(self.guard_value())

    def __repr__(self) -> str:
        return repr(self.value)
