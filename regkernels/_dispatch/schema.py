"""Derives a torch.library schema from a NamedTuple, and converts values between the two forms.

The fields of a nested record are inlined. An optional record must contain only numbers, and is
passed as a list of floats.
"""

import typing
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.dtypes import as_float64
from .._utils.types import Activation, Key, KeyWords, Order, Rate, Size, Sizes, to_key_tensor

# A NamedTuple class or instance. They have no common base type.
Record = Any

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Key: "Tensor",
    Key | None: "Tensor?",
    Rate: "Tensor",
    Rate | None: "Tensor?",
    bool: "bool",
    int: "int",
    int | None: "int?",
    float: "float",
    float | None: "float?",
    str: "str",
    Activation: "str",
    torch.dtype: "ScalarType",
    Size: "SymInt",
    Sizes: "SymInt[]",
    Order: "int[]",
    tuple[int, ...]: "int[]",
    tuple[float, ...]: "float[]",
}


class Field(NamedTuple):
    name: str
    schema_type: str  # Empty for a nested record, whose `fields` are inlined.
    is_rate: bool = False
    record_type: Record = None
    fields: tuple["Field", ...] = ()


def is_record(value: object) -> bool:
    return hasattr(value, "_fields")


def get_type_arguments(cls: type) -> dict[str, Record]:
    """Maps each type variable of the generic bases of `cls`, by name, to the type bound to it."""
    arguments = {}
    for ancestor in cls.__mro__:
        for base in vars(ancestor).get("__orig_bases__", ()):
            # `Generic[...]` itself has arguments and no parameters.
            variables = getattr(typing.get_origin(base), "__parameters__", ())
            for variable, value in zip(variables, typing.get_args(base), strict=False):
                if not isinstance(value, typing.TypeVar):
                    arguments[variable.__name__] = value
    return arguments


def get_fields(record_type: Record, overrides: Mapping[str, type]) -> tuple[Field, ...]:
    """`overrides` selects, by field name, one type for a field that is annotated with a union."""
    fields = []
    for name, annotation in typing.get_type_hints(record_type, include_extras=True).items():
        field_type = overrides.get(name, annotation)
        if is_record(field_type):
            nested_fields = get_fields(field_type, overrides)
            fields.append(Field(name, "", record_type=field_type, fields=nested_fields))
        elif field_type in _SCHEMA_TYPES:
            is_rate = field_type in (Rate, Rate | None)
            fields.append(Field(name, _SCHEMA_TYPES[field_type], is_rate))
        elif optional_type := next(filter(is_record, typing.get_args(field_type)), None):
            fields.append(Field(name, "float[]?", record_type=optional_type))
        else:
            raise TypeError(
                f"{record_type.__name__}.{name} must have a type that torch.library supports,"
                f" got {field_type}"
            )
    return tuple(fields)


def format_parameters(fields: tuple[Field, ...]) -> str:
    return ", ".join(
        format_parameters(field.fields) if field.fields else f"{field.schema_type} {field.name}"
        for field in fields
    )


def flatten(record: Record, fields: tuple[Field, ...], device: torch.device) -> list[object]:
    """Converts `record` to the registered op's arguments."""
    flat_args: list[object] = []
    for value, field in zip(record, fields, strict=True):
        if field.fields:
            flat_args += flatten(value, field.fields, device)
        elif field.is_rate and value is not None:
            flat_args.append(as_float64(value, device))
        elif isinstance(value, KeyWords):
            flat_args.append(to_key_tensor(value))
        else:
            flat_args.append(list(value) if isinstance(value, tuple) else value)
    return flat_args


def unflatten(
    record_type: Record, fields: tuple[Field, ...], flat_args: Iterator[object]
) -> Record:
    """Builds a record from the registered op's arguments."""
    values = []
    for field in fields:
        if field.fields:
            value = unflatten(field.record_type, field.fields, flat_args)
        elif isinstance(value := next(flat_args), list):
            value = field.record_type(*value) if field.record_type else tuple(value)
        values.append(value)
    return record_type(*values)


def put_tensors(record: Record, tensors: list[Tensor]) -> Record:
    """Inverts `extract_tensors`: replaces each `...` in `record` with the next of `tensors`.

    This is written in Python so that compiled autograd can trace it.
    """
    values = list(record)
    for index, value in enumerate(values):
        if value is ...:
            values[index] = tensors.pop(0)
        elif isinstance(value, tuple) and is_record(value):
            values[index] = put_tensors(value, tensors)
        else:
            continue
        if not tensors:
            break
    return type(record)(*values)
