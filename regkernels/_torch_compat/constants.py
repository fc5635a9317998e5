"""Private PyTorch API: functions that Dynamo evaluates while it traces."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def mark_constant_result(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
