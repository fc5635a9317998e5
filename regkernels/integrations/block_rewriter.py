"""Rewrites one method's syntax tree, so that dropout is fused with the operations next to it.

    h = self.dropout(self.dense(x))     ->    h = defer_dropout(self.dropout, self.dense(x))
    return self.norm(h + residual)            return apply_norm(self.norm, defer_add(h, residual))

The new calls are those of `deferred_ops.py`. Control flow and all other code are unchanged. A
deferred value goes only to the operation that fuses it, and is materialized before any other use
and before any other call. So operations run in their original order, on their original inputs.
"""

import ast
import copy
import enum
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from .._patching.dataflow import (
    find_names,
    get_assigned_names,
    has_effects,
    is_live,
    walk_leading_expressions,
)

RUNTIME_NAME = "_regkernels"  # The closure variable that refers to `deferred_ops`.
_NORM_RESULT_NAME = "_regkernels_normed"


class Operation(str, enum.Enum):
    ACTIVATION, DROPOUT, ADD, NORM, LINEAR = "activation", "dropout", "add", "norm", "linear"


# The operation that each operation can fuse into itself.
_PRODUCERS = {
    Operation.DROPOUT: Operation.ACTIVATION,
    Operation.ADD: Operation.DROPOUT,
    Operation.NORM: Operation.ADD,
}

Site = tuple[int, int, int | None, int | None]  # The source range of an expression.
Continuation = Sequence[ast.stmt | None]  # The statements that run next. None is unknown code.


class DeferringCall(NamedTuple):
    """An equivalent of a call, which returns its final dropout deferred."""

    call: ast.Call
    tuple_length: int  # The dropout is the first element of a tuple, or is alone if this is 0.


class CallResolver(NamedTuple):
    """Identifies the calls in a method. The run-time functions check each answer again."""

    get_operation: Callable[[ast.expr], Operation | None]  # Receives the called expression.
    get_deferring_call: Callable[[ast.Call], DeferringCall | None]


class RewriteResult(NamedTuple):
    definition: ast.FunctionDef
    fused_sites: frozenset[Site]  # The operations that are fused into a later operation.
    tuple_length: int | None  # As in `DeferringCall`, or None if no deferred dropout is returned.


class _Deferral(NamedTuple):
    """A value that may be a deferred `operation`, from one of `sites`."""

    operation: Operation
    sites: frozenset[Site]


_Pending = dict[str, _Deferral]  # By variable name. All are aliases of at most one value.


def get_site(node: ast.expr) -> Site:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def create_runtime_call(name: str, origin: ast.AST, *args: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(RUNTIME_NAME, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(args), []), origin)


def _get_tuple_length(node: ast.expr) -> int:
    return len(node.elts) if isinstance(node, ast.Tuple) else 0


def _create_assignment(name: str, value: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), value)


def _materialize_names(names: Sequence[str], origin: ast.AST) -> list[ast.stmt]:
    return [
        _create_assignment(
            name, create_runtime_call("materialize", origin, ast.Name(name, ast.Load()))
        )
        for name in names
    ]


class _Rewriter(ast.NodeTransformer):
    """One pass over a method, in which only the operations at `enabled_sites` are deferred."""

    def __init__(
        self,
        resolver: CallResolver,
        local_names: Container[str],
        defers_result: bool,
        enabled_sites: Container[Site] | None,
    ) -> None:
        self._resolver, self._local_names = resolver, local_names
        self._defers_result, self._enabled_sites = defers_result, enabled_sites
        self.fused_sites: set[Site] = set()
        self.tuple_length: int | None = None
        # The one read of a pending variable that the current statement fuses.
        self._operands: dict[ast.AST, _Deferral] = {}
        self._replacements: dict[ast.AST, ast.expr] = {}
        self._read_only_results: set[ast.AST] = set()

    def _get_operation(self, node: ast.expr) -> Operation | None:
        if isinstance(node, ast.BinOp):
            return Operation.ADD if isinstance(node.op, ast.Add) else None
        if not (isinstance(node, ast.Call) and node.args) or isinstance(node.args[0], ast.Starred):
            return None
        operation, options = self._resolver.get_operation(node.func), node.args[1:] + node.keywords
        if operation is Operation.DROPOUT:
            return None if has_effects(*options) else operation
        return None if options else operation

    def _get_fusible_operands(self, node: ast.expr) -> list[ast.expr]:
        """Returns the operands after which nothing else runs before the operation `node`."""
        if isinstance(node, ast.BinOp):
            return [node.right] if has_effects(node.right) else [node.right, node.left]
        assert isinstance(node, ast.Call)
        return node.args[:1]

    def _defer(self, node: ast.expr, operation: Operation) -> _Deferral | None:
        site = get_site(node)
        is_enabled = self._enabled_sites is None or site in self._enabled_sites
        return _Deferral(operation, frozenset([site])) if is_enabled else None

    def visit(self, node: ast.AST) -> ast.AST:
        """Rewrites a node whose value must not be deferred."""
        if isinstance(node, ast.expr):
            return self._rewrite_expression(node, ())[0]
        return self.generic_visit(node)

    def _rewrite_expression(
        self, node: ast.expr, accepted: Container[Operation]
    ) -> tuple[ast.expr, _Deferral | None]:
        """Returns the new expression and, if it is one of `accepted`, its deferred operation."""
        if node in self._replacements:
            return self._replacements[node], None
        if node in self._operands:
            return node, self._operands[node]
        operation = self._get_operation(node)
        if operation is not None and operation is not Operation.LINEAR:
            deferral = self._defer(node, operation) if operation in accepted else None
            return self._rewrite_operation(node, operation, deferral)
        if operation is Operation.LINEAR:
            self._read_only_results.update(self._get_fusible_operands(node))
        if Operation.DROPOUT in accepted:
            return self._rewrite_call(node, 0)
        self.generic_visit(node)
        return node, None

    def _rewrite_call(self, node: ast.expr, tuple_length: int) -> tuple[ast.expr, _Deferral | None]:
        """If `node` calls a child or a method that ends with dropout, defers that dropout."""
        self.generic_visit(node)
        if isinstance(node, ast.Call) and (deferral := self._defer(node, Operation.DROPOUT)):
            deferring = self._resolver.get_deferring_call(node)
            if deferring is not None and deferring.tuple_length == tuple_length:
                return deferring.call, deferral
        return node, None

    def _rewrite_operand(self, operand: ast.expr, operation: Operation) -> tuple[ast.expr, bool]:
        """Returns the new operand of `operation`, and whether the two are fused."""
        accepted = [_PRODUCERS[operation]] if operation in _PRODUCERS else []
        operand, deferral = self._rewrite_expression(operand, accepted)
        if deferral is not None:
            self.fused_sites |= deferral.sites
        return operand, deferral is not None

    def _rewrite_operation(
        self, node: ast.expr, operation: Operation, deferral: _Deferral | None
    ) -> tuple[ast.expr, _Deferral | None]:
        if isinstance(node, ast.BinOp):
            is_left_fusible = not has_effects(node.right)
            node.right, is_fused = self._rewrite_operand(node.right, operation)
            if is_left_fusible and not is_fused:
                node.left, is_fused = self._rewrite_operand(node.left, operation)
            else:
                node.left = self._rewrite_expression(node.left, ())[0]
            if not is_fused:
                return node, None
            call = create_runtime_call("defer_add", node, node.left, node.right)
        else:
            assert isinstance(node, ast.Call)
            node.args[0], is_fused = self._rewrite_operand(node.args[0], operation)
            node.args[1:] = [self._rewrite_expression(arg, ())[0] for arg in node.args[1:]]
            for keyword in node.keywords:
                self.generic_visit(keyword)
            args = [node.func, *node.args]
            if operation is Operation.NORM:
                call = create_runtime_call("apply_norm", node, *args, ast.Constant(False))
                return call if is_fused else node, None
            if operation is Operation.DROPOUT:
                args.insert(0, ast.Constant(node in self._read_only_results))
            call = create_runtime_call(f"defer_{operation.value}", node, *args)
            call.keywords = node.keywords
        if deferral is not None:
            return call, deferral
        return create_runtime_call("materialize", node, call) if is_fused else node, None

    def _find_consumer(
        self, value: ast.expr, pending: _Pending
    ) -> tuple[ast.expr, ast.Name] | None:
        """Returns the operation in `value` that can fuse a pending variable, and that variable."""
        for node in walk_leading_expressions(value):
            operation = self._get_operation(node)
            if operation not in _PRODUCERS:
                continue
            # A call's function expression and an add's left operand run before the last operand.
            if has_effects(node.left if isinstance(node, ast.BinOp) else node.func):  # type: ignore[attr-defined]
                continue
            for operand in self._get_fusible_operands(node):
                if (
                    isinstance(operand, ast.Name)
                    and operand.id in pending
                    and pending[operand.id].operation is _PRODUCERS[operation]
                ):
                    return node, operand
        return None

    def _consume_pending(
        self, statement: ast.Assign | ast.Return, pending: _Pending, rest: Continuation
    ) -> list[ast.stmt]:
        """Fuses or materializes the pending value. Returns the statements to insert before."""
        value = statement.value
        assert value is not None
        overwritten = get_assigned_names(statement) or []
        is_return = isinstance(statement, ast.Return)
        reads = find_names(value, pending)
        is_only_use = len(reads) == 1 and (
            is_return or all(name in overwritten or not is_live(name, rest) for name in pending)
        )
        if consumer := self._find_consumer(value, pending):
            node, operand = consumer
            deferral = pending[operand.id]
            if is_only_use:
                self._operands[operand] = deferral
                return []
            if deferral.operation is Operation.ADD and isinstance(node, ast.Call):
                # In a pre-norm block the sum is used too. The norm runs first, and stores the sum.
                self.fused_sites |= deferral.sites
                call = create_runtime_call(
                    "apply_norm", node, node.func, operand, ast.Constant(True)
                )
                self._replacements[node] = ast.Name(_NORM_RESULT_NAME, ast.Load())
                norm = _create_assignment(_NORM_RESULT_NAME, call)
                return [norm, *_materialize_names(list(pending), statement)]
        is_returned = is_return and is_only_use and self._get_deferrable_result(value) is reads[0]
        if is_returned and pending[reads[0].id].operation is Operation.DROPOUT:
            self._operands[reads[0]] = pending[reads[0].id]
            return []
        return _materialize_names(list(pending), statement)

    def _get_deferrable_result(self, value: ast.expr) -> ast.expr | None:
        """Returns the part of a returned `value` that may be a deferred dropout."""
        if not self._defers_result or self.tuple_length not in (None, _get_tuple_length(value)):
            return None
        if not isinstance(value, ast.Tuple):
            return value
        if not value.elts or any(isinstance(element, ast.Starred) for element in value.elts):
            return None
        return None if has_effects(*value.elts[1:]) else value.elts[0]

    def _rewrite_return(self, statement: ast.Return) -> None:
        value = statement.value
        assert value is not None
        if (element := self._get_deferrable_result(value)) is None:
            self.generic_visit(statement)
            return
        element, deferral = self._rewrite_expression(element, [Operation.DROPOUT])
        if isinstance(value, ast.Tuple):
            others = [self._rewrite_expression(other, ())[0] for other in value.elts[1:]]
            value.elts = [element, *others]
        else:
            statement.value = element
        if deferral is not None:
            self.fused_sites |= deferral.sites
            self.tuple_length = _get_tuple_length(value)

    def _is_only_read(self, name: str, statements: Continuation) -> bool:
        """Returns whether `name` only goes to a linear layer, possibly after a cast."""
        for statement in statements:
            if statement is None or not isinstance(statement, ast.Assign | ast.Return):
                if statement is None or not _only_casts(statement, name):
                    return False
                continue
            nodes = list(ast.walk(statement))
            inputs = [
                node.args[0]
                for node in nodes
                if isinstance(node, ast.Call) and self._get_operation(node) is Operation.LINEAR
            ]
            reads = [node for node in find_names(statement, [name]) if type(node.ctx) is ast.Load]
            if any(node not in inputs for node in reads):
                return False
            if isinstance(statement, ast.Return) or name in (get_assigned_names(statement) or ()):
                return True
        return True

    def _rewrite_assignment(self, statement: ast.Assign, rest: Continuation) -> _Pending:
        names = get_assigned_names(statement)
        if not names or names[0] not in self._local_names:
            self.generic_visit(statement)
            return {}
        value = statement.value
        if isinstance(statement.targets[0], ast.Tuple):
            if self._get_operation(value) is not None or value in self._replacements:
                self.generic_visit(statement)
                return {}
            statement.value, deferral = self._rewrite_call(value, len(names))
        else:
            if self._is_only_read(names[0], rest):
                self._read_only_results.add(value)
            statement.value, deferral = self._rewrite_expression(value, _PRODUCERS.values())
        return {} if deferral is None else {names[0]: deferral}

    def _rewrite_branches(
        self, statement: ast.If, pending: _Pending, rest: Continuation
    ) -> _Pending:
        """Returns the variables that are pending after both branches, and materializes others."""
        statement.body, first = self.rewrite_statements(statement.body, pending, rest)
        statement.orelse, second = self.rewrite_statements(statement.orelse, pending, rest)
        operations = [{name: d.operation for name, d in state.items()} for state in (first, second)]
        if operations[0] == operations[1]:
            return {
                name: d._replace(sites=d.sites | second[name].sites) for name, d in first.items()
            }
        # One branch may leave variables pending if they are bound after the other branch. A dead
        # variable is excluded, because the other branch may have fused its value already.
        merged = first | second
        if (
            not (first and second)
            and all(name in pending and is_live(name, rest) for name in merged)
            and not any(isinstance(node, ast.Delete) for node in ast.walk(statement))
        ):
            return merged
        statement.body += _materialize_names(list(first), statement)
        statement.orelse += _materialize_names(list(second), statement)
        return {}

    def _skip_statement(self, statement: ast.stmt, pending: _Pending) -> _Pending | None:
        """Returns the new pending variables if `statement` is an assignment that can run first."""
        names = get_assigned_names(statement)
        if not isinstance(statement, ast.Assign) or not names or has_effects(statement):
            return None
        if not find_names(statement, pending):
            return pending
        value, target = statement.value, statement.targets[0]
        is_alias = (
            isinstance(value, ast.Name) and isinstance(target, ast.Name) and value.id in pending
        )
        # Only a sum stores its result, so that materializing each alias gives the same tensor.
        if is_alias and names[0] in self._local_names:
            deferral = pending[value.id]  # type: ignore[attr-defined]
            if deferral.operation is Operation.ADD:
                return {**pending, names[0]: deferral}
        return None

    def rewrite_statements(
        self, statements: list[ast.stmt], pending: _Pending, continuation: Continuation
    ) -> tuple[list[ast.stmt], _Pending]:
        result: list[ast.stmt] = []
        for index, statement in enumerate(statements):
            rest = [*statements[index + 1 :], *continuation]
            if (skipped := self._skip_statement(statement, pending)) is not None:
                pending = skipped
            elif isinstance(statement, ast.If):
                if has_effects(statement.test) or find_names(statement.test, pending):
                    result += _materialize_names(list(pending), statement)
                    pending = {}
                pending = self._rewrite_branches(statement, pending, rest)
            elif isinstance(statement, ast.Return) and statement.value is not None:
                result += self._consume_pending(statement, pending, rest)
                self._rewrite_return(statement)
                pending = {}
            elif isinstance(statement, ast.Assign) and get_assigned_names(statement):
                result += self._consume_pending(statement, pending, rest)
                pending = self._rewrite_assignment(statement, rest)
            else:
                result += _materialize_names(list(pending), statement)
                pending = {}
                if isinstance(statement, ast.For | ast.While):
                    body, remaining = self.rewrite_statements(statement.body, {}, [None])
                    statement.body = body + _materialize_names(list(remaining), statement)
                else:
                    self.generic_visit(statement)
            result.append(statement)
        return result, pending


def _only_casts(statement: ast.stmt, name: str) -> bool:
    """Returns whether `statement` uses `name` only as `name.dtype` and in `name = name.to(...)`."""
    allowed: list[ast.AST] = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute) and node.attr == "dtype":
            allowed.append(node.value)
        elif isinstance(node, ast.Assign) and get_assigned_names(node) == [name]:
            function = node.value.func if isinstance(node.value, ast.Call) else None
            if isinstance(function, ast.Attribute) and function.attr == "to":
                allowed += [node.targets[0], function.value]
    return all(node in allowed for node in find_names(statement, [name]))


def rewrite_method(
    definition: ast.FunctionDef,
    resolver: CallResolver,
    local_names: Container[str],
    defers_result: bool,
) -> RewriteResult:
    """Returns a rewritten copy of `definition`.

    Only the variables in `local_names`, which no closure may capture, can hold a deferred value.
    With `defers_result`, the method may return a deferred dropout. The first pass defers every
    operation to find those that are fused, and the second defers only those.
    """
    enabled_sites: frozenset[Site] | None = None
    for _ in range(2):
        rewriter = _Rewriter(resolver, local_names, defers_result, enabled_sites)
        rewritten = copy.deepcopy(definition)
        body, pending = rewriter.rewrite_statements(rewritten.body, {}, [])
        rewritten.body = body + _materialize_names(list(pending), rewritten)
        enabled_sites = frozenset(rewriter.fused_sites)
    return RewriteResult(rewritten, frozenset(rewriter.fused_sites), rewriter.tuple_length)
