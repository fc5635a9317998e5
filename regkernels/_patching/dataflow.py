"""Conservative dataflow queries on the syntax tree of one function."""

import ast
from collections.abc import Container, Iterator, Sequence

_EFFECTS = ast.Call, ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom, ast.comprehension


def has_effects(*nodes: ast.AST) -> bool:
    """Returns whether evaluating `nodes` can modify a tensor or a variable, or use a generator."""
    return any(isinstance(child, _EFFECTS) for node in nodes for child in ast.walk(node))


def find_names(node: ast.AST, names: Container[str]) -> list[ast.Name]:
    """Returns every read, assignment and deletion of one of `names` in `node`."""
    return [child for child in ast.walk(node) if isinstance(child, ast.Name) and child.id in names]


def get_assigned_names(statement: ast.stmt) -> list[str] | None:
    """Returns the targets of `a = ...` or `a, b = ...`, and None for any other statement."""
    if not isinstance(statement, ast.Assign) or len(statement.targets) != 1:
        return None
    target = statement.targets[0]
    elements = target.elts if isinstance(target, ast.Tuple) else [target]
    names = [element.id for element in elements if isinstance(element, ast.Name)]
    return names if len(set(names)) == len(elements) else None


def walk_leading_expressions(node: ast.expr) -> Iterator[ast.expr]:
    """Yields `node` and the subexpressions that always start to run before its first effect."""
    yield node
    operands: Sequence[ast.expr] = ()
    if isinstance(node, ast.Call):
        operands = [node.func, *node.args, *(keyword.value for keyword in node.keywords)]
    elif isinstance(node, ast.BinOp):
        operands = node.left, node.right
    elif isinstance(node, ast.Tuple):
        operands = node.elts
    elif isinstance(node, ast.Attribute | ast.Subscript):
        operands = [node.value]
    for operand in operands:
        yield from walk_leading_expressions(operand)
        if has_effects(operand):
            return


def is_live(name: str, statements: Sequence[ast.stmt | None]) -> bool:
    """Returns whether `statements` may read the current value of `name`. None is unknown code."""
    for index, statement in enumerate(statements):
        if statement is None:
            return True
        if isinstance(statement, ast.If):
            rest = statements[index + 1 :]
            if find_names(statement, [name]):
                return bool(find_names(statement.test, [name])) or any(
                    is_live(name, [*branch, *rest]) for branch in (statement.body, statement.orelse)
                )
        if isinstance(statement, ast.Assign) and name in (get_assigned_names(statement) or ()):
            return bool(find_names(statement.value, [name]))
        has_jump = any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement))
        if find_names(statement, [name]) or (has_jump and None in statements):
            return True
        if isinstance(statement, ast.Return | ast.Raise):
            return False
    return False


def may_reach_add(call: ast.Call, definition: ast.FunctionDef) -> bool:
    """Returns whether `call`, or a variable that it is assigned to, is later an add's operand."""
    nodes = list(ast.walk(definition))
    assignments = [node for node in nodes if isinstance(node, ast.Assign) and node.value is call]
    names = {name for node in assignments for name in get_assigned_names(node) or ()}
    return any(
        operand is call or (getattr(operand, "id", None) in names and node.lineno > call.lineno)
        for node in nodes
        if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Add)
        for operand in ast.iter_child_nodes(node)
    )
