"""Finds `residual + self.layer(update)` in a forward, and outlines the code that computes `update`.

The statements from the first use of the residual's value become a function of that value, so that
it can run on fewer samples. It then also reads its batch size from those samples:

    n = x.shape[0]                        def branch(selected, mask):
    y = self.attn(x, mask).view(n, -1)        x = selected; n = x.shape[0]; y = ...; return y, ()
    x = x + self.drop_path(y)             total, () = add(self.drop_path, x, branch, {"mask": mask})
                                          x = total
"""

import ast
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._patching.dataflow import get_assigned_names, is_live, walk_leading_expressions

ADD_FUNCTION_NAME = "_regkernels_add"
_SUM_NAME = "_regkernels_sum"

# These would change their meaning inside a nested function.
_SCOPE_NODES = ast.Return, ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal, ast.Delete
_PER_SAMPLE_NODES = (
    *(ast.Assign, ast.Name, ast.Constant, ast.Tuple, ast.keyword, ast.expr_context),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div),
)


class OutlinedBranch(NamedTuple):
    layer_name: str  # of the child that is applied to the branch's output
    # The attributes that the branch calls, if it only calls attributes of `self` and does
    # elementwise arithmetic. Otherwise None.
    called_names: frozenset[str] | None
    escaping_names: tuple[str, ...]  # variables that the branch assigns, and later code reads


def _find_variables(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> set[str]:
    names = (node for root in nodes for node in ast.walk(root) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, context)}


def _find_reads(node: ast.AST) -> set[str]:
    updated = [child.target for child in ast.walk(node) if isinstance(child, ast.AugAssign)]
    return _find_variables([node], ast.Load) | _find_variables(updated, ast.Store)


@dataclasses.dataclass(frozen=True)
class _Scope:
    """The local variables before a statement."""

    # Aliases have the same value here. It is None for a variable that may be unassigned.
    values: dict[str, object | None]
    derived_names: frozenset[str]  # the variables that may depend on the first argument

    def advance(self, statement: ast.stmt) -> "_Scope":
        values, targets = dict(self.values), get_assigned_names(statement) or ()
        stored_names = _find_variables([statement], ast.Store)
        for name in stored_names:
            is_assigned = name in targets or values.get(name) is not None
            values[name] = object() if is_assigned else None
        match statement:
            case ast.Assign(targets=[ast.Name(id=target)], value=ast.Name(id=source)):
                values[target] = self.values.get(source) or object()
        if _find_reads(statement) & self.derived_names:
            return _Scope(values, self.derived_names | stored_names)
        return _Scope(values, self.derived_names.difference(targets))

    def find_aliases(self, value: object) -> set[str]:
        return {name for name, other in self.values.items() if other is value}


class _ResidualAdd(NamedTuple):
    node: ast.BinOp
    residual_name: str
    layer_name: str
    update: ast.expr


class _ReplaceNode(ast.NodeTransformer):
    def __init__(self, node: ast.AST, replacement: ast.AST) -> None:
        self.node, self.replacement = node, replacement

    def visit(self, node: ast.AST) -> ast.AST:
        return self.replacement if node is self.node else self.generic_visit(node)


class _Outliner:
    def __init__(self, self_name: str) -> None:
        self.self_name = self_name
        self.branches: list[OutlinedBranch] = []

    def get_attribute_name(self, node: ast.AST) -> str | None:
        """Returns `name` for the expression `self.name`."""
        match node:
            case ast.Attribute(value=ast.Name(id=self.self_name), attr=name, ctx=ast.Load()):
                return name
        return None

    def find_add(self, statement: ast.stmt) -> _ResidualAdd | None:
        if not isinstance(statement, ast.Assign | ast.Return) or statement.value is None:
            return None
        for node in walk_leading_expressions(statement.value):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
                for operands in (node.left, node.right), (node.right, node.left):
                    match operands:
                        case ast.Name(id=name), ast.Call(func=layer, args=[update], keywords=[]):
                            layer_name = self.get_attribute_name(layer)
                            if layer_name and not isinstance(update, ast.Starred):
                                return _ResidualAdd(node, name, layer_name, update)
        return None

    def find_called_names(self, roots: Sequence[ast.AST]) -> frozenset[str] | None:
        names = set()
        for node in (node for root in roots for node in ast.walk(root)):
            if isinstance(node, ast.Call) and (name := self.get_attribute_name(node.func)):
                names.add(name)
            elif not (isinstance(node, _PER_SAMPLE_NODES) or self.get_attribute_name(node)):
                return None
        return frozenset(names)

    def outline_statements(
        self, statements: list[ast.stmt], scope: _Scope, following: Sequence[ast.stmt]
    ) -> list[ast.stmt]:
        """`following` are the statements that run after `statements`."""
        result: list[ast.stmt] = []
        pending: list[tuple[ast.stmt, _Scope]] = []  # since the last outlined branch
        for index, statement in enumerate(statements):
            rest, next_scope = [*statements[index + 1 :], *following], scope.advance(statement)
            pending.append((statement, scope))
            branch_count = len(self.branches)
            if isinstance(statement, ast.If):
                statement.body = self.outline_statements(statement.body, scope, rest)
                statement.orelse = self.outline_statements(statement.orelse, scope, rest)
            outlined = (add := self.find_add(statement)) and self.outline_branch(add, pending, rest)
            if len(self.branches) > branch_count:
                result += outlined or [statement for statement, _ in pending]
                pending = []
            scope = next_scope
        return result + [statement for statement, _ in pending]

    def outline_branch(
        self, add: _ResidualAdd, pending: list[tuple[ast.stmt, _Scope]], rest: list[ast.stmt]
    ) -> list[ast.stmt] | None:
        """Returns the replacement of `pending`, whose last statement contains `add`."""
        *statements, add_statement = (statement for statement, _ in pending)
        residual = pending[-1][1].values.get(add.residual_name)
        start = None if residual is None else _find_branch_start(add.update, residual, pending)
        if start is None:
            return None
        body, scope = statements[start:], pending[start][1]
        nodes = [node for root in (*body, add.update) for node in ast.walk(root)]
        if any(isinstance(n, _SCOPE_NODES) or getattr(n, "id", "") == "super" for n in nodes):
            return None
        aliases = sorted(scope.find_aliases(residual))
        total = ast.copy_location(ast.Name(_SUM_NAME, ast.Load()), add.node)
        _ReplaceNode(add.node, total).visit(add_statement)
        stored_names = sorted(_find_variables([*body, add.update], ast.Store))
        escaping_names = tuple(n for n in stored_names if is_live(n, [add_statement, *rest]))
        uses = [*body, *map(ast.Expr, [add.update, *map(ast.Name, escaping_names)])]
        inputs = [name for name in scope.values if name not in aliases and is_live(name, uses)]
        if (
            # A derived input, such as a batch size that was read earlier, describes all samples.
            any(name in scope.derived_names or scope.values[name] is None for name in inputs)
            or any(pending[-1][1].values.get(name) is None for name in escaping_names)
        ):
            _ReplaceNode(total, add.node).visit(add_statement)
            return None

        escaping = f"({''.join(f'{name}, ' for name in escaping_names)})"
        template = ast.parse(
            f"def _regkernels_branch(_regkernels_selected, {', '.join(inputs)}):\n"
            f"    {' = '.join(aliases)} = _regkernels_selected\n"
            f"    return None, {escaping}\n"
            f"{_SUM_NAME}, {escaping} = {ADD_FUNCTION_NAME}("
            f"{self.self_name}.{add.layer_name}, {aliases[0]}, _regkernels_branch,"
            f" {{{', '.join(f'{name!r}: {name}' for name in inputs)}}})"
        )
        for node in ast.walk(template):
            ast.copy_location(node, add_statement)
        function, call = template.body
        function.body[-1].value.elts[0] = add.update  # type: ignore[attr-defined]
        function.body[1:1] = body  # type: ignore[attr-defined]
        called_names = self.find_called_names([*body, add.update])
        self.branches.append(OutlinedBranch(add.layer_name, called_names, escaping_names))
        return [*statements[:start], function, call, add_statement]


def _find_branch_start(
    update: ast.expr, residual: object, pending: list[tuple[ast.stmt, _Scope]]
) -> int | None:
    """Returns the index of the first statement that reads `residual` to compute `update`."""
    needed_names = _find_reads(update)
    start = len(pending) - 1 if needed_names & pending[-1][1].find_aliases(residual) else None
    for index, (statement, scope) in reversed(list(enumerate(pending[:-1]))):
        if needed_names & _find_variables([statement], ast.Store):
            reads = _find_reads(statement)
            needed_names = needed_names.difference(get_assigned_names(statement) or ()) | reads
            start = index if reads & scope.find_aliases(residual) else start
    return start


def outline_branches(definition: ast.FunctionDef) -> list[OutlinedBranch]:
    """Edits the method `definition`, in place, so that it calls `ADD_FUNCTION_NAME` for each add.

    That function receives the layer, the residual, the branch and a dict of the branch's other
    inputs. It returns the sum, and the second result of the branch.
    """
    parameters = [node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
    positional = [node.arg for node in (*definition.args.posonlyargs, *definition.args.args)]
    nested_scopes = ast.FunctionDef, ast.Lambda, ast.ClassDef
    has_closure = any(isinstance(n, nested_scopes) for s in definition.body for n in ast.walk(s))
    if len(positional) < 2 or has_closure:
        return []
    outliner = _Outliner(positional[0])
    values: dict[str, object | None] = {n: object() for n in parameters if n != positional[0]}
    scope = _Scope(values, frozenset(positional[1:2]))
    definition.body = outliner.outline_statements(definition.body, scope, ())
    return outliner.branches
