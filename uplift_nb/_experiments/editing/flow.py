"""Reads from the source what names mean at a call, and whether a call can move along its chain."""

import ast
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from uplift_nb._experiments.editing.bytecode import calls_in
from uplift_nb._experiments.editing.program import Document, Place, Program
from uplift_nb._experiments.purity.syntax import SCOPES, local_names, own_nodes

_Position = tuple[int, int, int]  # cell, line and column
# A call inside one of these is not made each time that its statement runs.
_BRANCHING = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.DictComp, ast.GeneratorExp)


class _Mention(NamedTuple):
    name: str  # also a dotted one
    position: _Position
    node: ast.AST
    binds: bool


def meanings_at(program: Program, place: Place) -> dict[str, str | None]:
    """For each name that is bound by then: the module or the dotted name that it stands for."""
    start, found = _start(place.document, place.statement), dict[str, str | None]()
    scopes = [(document, document.tree) for document in program.around(place.document)]
    functions = [node for node in place.ancestors() if isinstance(node, SCOPES)]
    for document, scope in (*scopes, *((place.document, each) for each in reversed(functions))):
        if isinstance(scope, SCOPES):
            found |= dict.fromkeys(local_names(scope))
        for node in own_nodes(scope):
            if (name := _bound_by(node)) and _start(document, node) < start:
                found[name] = _meaning(node, document.parents[node])
    return found


def names_in(program: Program, document: Document) -> set[str]:
    return {
        each.name for other in program.around(document) for each in _mentions(other, other.tree)
    }


def target_of(place: Place) -> ast.expr | None:
    """The one name that the call's result is assigned to."""
    parent = place.document.parents[place.call]
    if isinstance(parent, ast.Assign) and len(parent.targets) == 1:
        return parent.targets[0]
    return parent.target if isinstance(parent, ast.AnnAssign) else None


def feeds(program: Program, first: Place, second: Place) -> bool:
    """Whether the second is called on the result of the first, or on the name that holds that."""
    if second.receiver is first.call:
        return True
    target = target_of(first)
    return (
        target is not None
        and second.receiver is not None
        and ast.unparse(target) == ast.unparse(second.receiver)
        and second.document in program.around(first.document)
        and _scope_of(first) is _scope_of(second)
        and _end(first) < _start(second.document, second.receiver)
    )


def conditional_feeders(program: Program, place: Place) -> Iterator[Place]:
    """The calls under an `if` that assign to the name with which this call's chain begins."""
    first = place
    while isinstance(first.receiver, ast.Call) and isinstance(first.receiver.func, ast.Attribute):
        first = Place(place.document, first.receiver)
    for call in calls_in(_scope_of(place) or place.document.tree):
        other = Place(place.document, call)
        is_conditional = any(isinstance(node, ast.If) for node in other.ancestors())
        if is_conditional and feeds(program, other, first):
            yield other


def can_move(program: Program, path: Sequence[Place], moved: Place, *, runs_code: bool) -> bool:
    """Whether a call can go from one end of `path` to the other, with no other code noticing.

    `runs_code` says that it calls a function of the user's, which may read any name.
    """
    first, last = path[0], path[-1]
    if not all(feeds(program, *pair) for pair in pairwise(path)):
        return False
    if _branch_of(first) != _branch_of(last):
        return False
    handed = [(target_of(a), b.receiver) for a, b in pairwise(path) if b.receiver is not a.call]
    own = {node for pair in handed for node in pair if node}
    carriers = set(map(ast.unparse, own))
    result = _result_of(last)
    used = {each.name for part in _arguments(moved) for each in _mentions(moved.document, part)}
    scope = _scope_of(first)
    documents = [first.document] if scope else program.around(first.document)
    for each in (m for d in documents for m in _mentions(d, scope or d.tree)):
        if each.node in own or each.node is result or each.position < _end(first):
            continue
        if each.position < _end(last):
            if each.name in carriers or (each.binds and (runs_code or each.name in used)):
                return False
        elif each.name in carriers and not (result and each.name == ast.unparse(result)):
            return False  # it would read a half-made pipeline that is no longer the same
    return not used & carriers


def _result_of(place: Place) -> ast.expr | None:
    statement = place.statement
    return statement.targets[0] if isinstance(statement, ast.Assign) else None


def _arguments(place: Place) -> list[ast.expr]:
    return [*place.call.args, *(keyword.value for keyword in place.call.keywords)]


def _scope_of(place: Place) -> ast.AST | None:
    return next((node for node in place.ancestors() if isinstance(node, SCOPES)), None)


def _branch_of(place: Place) -> object:
    """Equal for calls that run under the same conditions."""
    statement = place.statement
    parent = place.document.parents[statement]
    if any(isinstance(node, _BRANCHING) for node in place.ancestors()):
        return place.document.parents[place.call], place.call
    if isinstance(parent, ast.Module):
        return None
    return parent, next(
        k for k, v in ast.iter_fields(parent) if isinstance(v, list) and statement in v
    )


def _mentions(document: Document, scope: ast.AST) -> Iterator[_Mention]:
    for node in ast.walk(scope):
        if name := _bound_by(node):
            yield _Mention(name, _start(document, node), node, True)
        elif isinstance(node, ast.Name | ast.Attribute):
            binds = not isinstance(node.ctx, ast.Load)
            yield _Mention(ast.unparse(node), _start(document, node), node, binds)


def _bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        return node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return node.name if isinstance(node, ast.FunctionDef | ast.ClassDef) else None


def _meaning(node: ast.AST, parent: ast.AST) -> str | None:
    if isinstance(node, ast.alias) and isinstance(parent, ast.ImportFrom):
        return f"{parent.module}.{node.name}"
    if isinstance(node, ast.alias):
        return node.name if node.asname else node.name.partition(".")[0]
    is_alias = isinstance(parent, ast.Assign) and isinstance(parent.value, ast.Attribute)
    return ast.unparse(parent.value) if is_alias else None  # type: ignore[attr-defined]


def _start(document: Document, node: ast.AST) -> _Position:
    return document.cell or 0, getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _end(place: Place) -> _Position:
    return place.document.cell or 0, place.call.end_lineno or 0, place.call.end_col_offset or 0
