"""Parses a function's source, and compiles an edited copy in the scope of the original."""

import __future__

import ast
import copy
import functools
import linecache
import types
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType

_ANNOTATIONS_FLAG = __future__.annotations.compiler_flag
# Functions that read a frame's variables, which an edit may change.
_FRAME_INSPECTORS = {"locals", "vars", "eval", "exec"}


class SourceError(Exception):
    """A function cannot be recompiled. The message completes the phrase "because ..."."""


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


@functools.lru_cache(maxsize=4)
def _index_definitions(source: str) -> dict[CodeType, ast.FunctionDef]:
    """Maps the code object of each function in `source` to its definition.

    The whole file is compiled, because a function's bytecode depends on the file's imports.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
            module_code = compile(tree, "<source>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    definitions = {
        (node.name, min([node.lineno, *(line.lineno for line in node.decorator_list)])): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    }
    return {
        code: definition
        for code in _walk_code(module_code)
        if (definition := definitions.get((code.co_name, code.co_firstlineno)))
    }


def parse_function(function: FunctionType) -> ast.FunctionDef:
    """Returns a new syntax tree of `function`, whose source must compile to the loaded bytecode."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not source:
        raise SourceError(f"the source of {code.co_name} is not available")
    if (definition := _index_definitions(source).get(code)) is None:
        raise SourceError(f"the source of {code.co_name} differs from the loaded code")
    for node in ast.walk(definition):
        name = getattr(node, "id", None) or getattr(node, "attr", "")
        is_mangled = name.startswith("__") and not name.endswith("__")
        if is_mangled or (isinstance(node, ast.Name) and name in _FRAME_INSPECTORS):
            raise SourceError(f"{code.co_name} uses {name}, which depends on its scope")
    return copy.deepcopy(definition)


def _copy_function(
    function: FunctionType, code: CodeType, cells: Mapping[str, types.CellType]
) -> FunctionType:
    """Returns `function` with other code, and with `cells` added to or replacing its closure."""
    names, closure = function.__code__.co_freevars, function.__closure__ or ()
    cells = {**dict(zip(names, closure, strict=True)), **cells}
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, closure
    )
    vars(result).update(vars(function))
    result.__kwdefaults__, result.__qualname__ = function.__kwdefaults__, function.__qualname__
    return result


def compile_function(
    function: FunctionType, definition: ast.FunctionDef, closure_values: Mapping[str, object]
) -> FunctionType:
    """Compiles `definition`, an edited result of `parse_function(function)`.

    The result shares the globals, closure, defaults, file name and line numbers of `function`.
    It can also read each name in `closure_values`.
    """
    original = function.__code__
    module = ast.parse(f"def scope({', '.join([*original.co_freevars, *closure_values])}): pass")
    definition.name, definition.decorator_list = "_regkernels_function", []
    module.body[0].body = [definition]  # type: ignore[attr-defined]
    module_code = compile(
        ast.fix_missing_locations(module),
        original.co_filename,
        "exec",
        flags=original.co_flags & _ANNOTATIONS_FLAG,
        dont_inherit=True,
    )
    code = next(code for code in _walk_code(module_code) if code.co_name == definition.name)
    cells = {name: types.CellType(value) for name, value in closure_values.items()}
    return _copy_function(function, code.replace(co_name=original.co_name), cells)


def split_decorators(function: object) -> list[FunctionType]:
    """Returns the wrappers that decorators created, outermost first, and then the function."""
    if not isinstance(function, FunctionType):
        raise SourceError(f"its forward is a {type(function).__name__}, not a Python function")
    wrapped = vars(function).get("__wrapped__")
    return [function] if wrapped is None else [function, *split_decorators(wrapped)]


def _find_wrapped_name(wrapper: FunctionType) -> str:
    """Returns the name of the closure variable through which `wrapper` calls its function."""
    for name, cell in zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True):
        try:
            if cell.cell_contents is vars(wrapper)["__wrapped__"]:
                return name
        except ValueError:  # The cell is empty.
            continue
    raise SourceError(f"{wrapper.__name__} has a decorator that cannot be reapplied")


def reapply_wrappers(wrappers: list[FunctionType], function: FunctionType) -> FunctionType:
    """Returns a copy of the outermost of `wrappers` that calls `function` instead."""
    for wrapper in reversed(wrappers):
        cells = {_find_wrapped_name(wrapper): types.CellType(function)}
        function = _copy_function(wrapper, wrapper.__code__, cells)
    return function


def returns_result_directly(wrapper: FunctionType) -> bool:
    """Returns whether `wrapper` runs nothing after its function, and returns the result as is."""
    name, definition = _find_wrapped_name(wrapper), parse_function(wrapper)
    definition.decorator_list = []
    tail_call = definition.body[-1].value if isinstance(definition.body[-1], ast.Return) else None
    if not isinstance(tail_call, ast.Call):
        return False
    nodes = list(ast.walk(definition))
    attribute_owners = [node.value for node in nodes if isinstance(node, ast.Attribute)]
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    return [node for node in uses if node not in attribute_owners] == [tail_call.func]
