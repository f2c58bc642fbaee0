"""Reads from a loop's source which of its lines its step needs."""

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from uplift_nb._core import parsing

_COLLECTING = {"append", "extend", "add"}
# Calls that take next to no time, or wait for the step.
_SLIGHT = {*_COLLECTING, "float", "int", "len", "range", "enumerate", "zip", "item"}
_SLIGHT |= {"block_until_ready", "time", "perf_counter"}
# A line with such a name may give something else each time, though its arguments are the same.
_STATEFUL = re.compile(
    r"rand|rng|sample|choice|shuffle|next|read(line)?$|recv|pop|get$|sleep|wait|step"
)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.While)


class _Statement(NamedTuple):
    """Of a compound statement, only its header."""

    node: ast.stmt
    lines: range
    reads: frozenset[str]
    writes: frozenset[str]
    calls: tuple[ast.Call, ...]


class Flow(NamedTuple):
    """Of one function, to the statement in it that runs the step."""

    lines: frozenset[int] = frozenset()  # that come before the step, and make its arguments
    step_lines: range = range(0)
    # What the step's statement calls to make its arguments. Indexing is `__getitem__`.
    preparing: frozenset[str] = frozenset()

    def prepares(self, line: int, callee: str | None) -> bool:
        """A `callee` that has no name may be any of those."""
        is_called = callee in self.preparing if callee else bool(self.preparing)
        return line in self.lines or (line in self.step_lines and is_called)


@functools.lru_cache(maxsize=256)
def read_flow(filename: str, code: CodeType, line: int) -> Flow:
    """Follows names back from the statement at `line`. Code objects compare without their file."""
    if code.co_name == "<lambda>":
        return Flow()  # the statement around it is not what runs
    before = _read_up_to(filename, line)
    if not before or line not in before[-1].lines:
        return Flow()
    step = before.pop()
    inputs = _find_inputs(before, step)
    loop = next((s.node for s in reversed(before) if _is_loop_around(s.node, line)), None)
    parts = _find_argument_parts(step)
    indexing = {"__getitem__" for part in parts if isinstance(part, ast.Subscript)}
    iterating = {"__next__", "__iter__"} if loop and loop.lineno == line else set()
    return Flow(
        frozenset(n for each in inputs for n in each.lines if n not in step.lines),
        step.lines,
        frozenset(_called_in(parts) | indexing | iterating),
    )


@functools.lru_cache(maxsize=256)
def find_lines_ahead(filename: str, code: CodeType, line: int) -> frozenset[int]:
    """Those before the statement at `line` that make the next turn's input, and not its own."""
    before = _read_up_to(filename, line)
    if not before:
        return frozenset()
    step, lines, taken = before.pop(), set[int](), set[str]()
    inputs = _find_inputs(before, step)
    for each in before:
        if each in inputs:
            taken |= each.reads - each.writes
        elif each.writes & taken and each.reads.isdisjoint(step.reads):
            lines.update(each.lines)
    return frozenset(lines)


@functools.lru_cache(maxsize=256)
def find_side_lines(
    filename: str, code: CodeType, line: int | None, names: re.Pattern[str]
) -> frozenset[int]:
    """The lines before the last one that trains, whose results none of those needs.

    The statement at `line` trains, or else each `return`. So does any with one of `names`.
    """

    def trains(each: _Statement) -> bool:
        is_given = line in each.lines if line else isinstance(each.node, ast.Return)
        return is_given or any(map(names.search, each.reads))

    last_line = max(number or 0 for _, _, number in code.co_lines())
    rest = _read_function(filename, line or last_line)
    needed = list(filter(trains, rest))
    end = max((each.lines.stop for each in needed), default=0)
    containers = {name for each in rest if _makes_container(each.node) for name in each.writes}
    # In a loop any statement may come before any other, so their order is ignored.
    for statement in needed:
        rest = [each for each in rest if each not in needed]
        needed += [each for each in rest if _is_needed_by(each, statement, containers)]
    kept = {number for each in needed for number in each.lines}
    return frozenset(n for each in rest for n in each.lines if n < end and n not in kept)


@functools.lru_cache(maxsize=256)
def is_invariant(filename: str, function: str, line: int) -> bool:
    """Whether a line of a `__getitem__` makes the same calls, whichever example is asked for."""
    if not function.endswith("__getitem__"):
        return False
    tree = _parse(filename)
    # The index, and what is made from it.
    varying = set(_read_parameters(tree, line)[1:])
    for each in _read_scope(tree, line):
        if line in each.lines:
            calls = [call for call in each.calls if not _called_in([call]) <= _SLIGHT]
            names = {_name_of(part) for call in calls for part in ast.walk(call)}
            is_same = not any(map(_STATEFUL.search, _called_in(each.calls) | each.reads))
            return bool(calls) and is_same and varying.isdisjoint(names)
        if not varying.isdisjoint(each.reads):
            varying |= each.writes
    return False


@functools.lru_cache(maxsize=256)
def is_elementwise(filename: str, code: CodeType, line: int) -> bool:
    """Whether a line only indexes and does arithmetic, by the counters of two loops around it."""
    statements = _read_function(filename, line)
    counters = {name for s in statements if _is_loop_around(s.node, line) for name in s.writes}
    for each in (each for each in statements if line in each.lines and not each.lines[1:]):
        parts = list(ast.walk(each.node.test if isinstance(each.node, ast.If) else each.node))
        indices = (part.slice for part in parts if isinstance(part, ast.Subscript))
        used = {_name_of(part) for index in indices for part in ast.walk(index)}
        is_heavy = any(isinstance(part, ast.MatMult | ast.Slice) for part in parts)
        return len(used & counters) > 1 and not is_heavy and _called_in(each.calls) <= _SLIGHT
    return False


def _makes_container(node: ast.stmt) -> bool:
    value = getattr(node, "value", None)
    is_built = isinstance(value, ast.Call) and ast.unparse(value.func).lower().endswith("dict")
    return is_built or isinstance(value, ast.Dict | ast.List | ast.DictComp | ast.ListComp)


def _is_needed_by(earlier: _Statement, later: _Statement, containers: set[str]) -> bool:
    node, changed = earlier.node, set[str | None](earlier.writes)
    # A call whose result is dropped may change its object, or fill a container.
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        changed.add(_name_of(getattr(node.value.func, "value", node)))
        changed |= containers & earlier.reads
    # Most lines of a method call another. Only one that reads an attribute needs what they left.
    attributes = later.reads - {_name_of(call.func) for call in later.calls}
    if not any(name.startswith("self.") for name in attributes):
        changed.discard("self")
    holds = node.lineno < later.lines.start <= (node.end_lineno or 0)
    return holds or not changed.isdisjoint(later.reads)


def _parse(filename: str) -> ast.Module:
    return parsing.parse_or_skip("".join(linecache.getlines(filename)))


def _read_function(filename: str, line: int) -> list[_Statement]:
    return _read_scope(_parse(filename), line)


def _read_up_to(filename: str, line: int) -> list[_Statement]:
    return [each for each in _read_function(filename, line) if each.lines.start <= line]


def _read_parameters(tree: ast.Module, line: int) -> list[str]:
    """Of the innermost function around the line."""
    around = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and _holds(n, line)]
    return [each.arg for each in around[-1].args.args] if around else []


def _find_inputs(before: list[_Statement], step: _Statement) -> list[_Statement]:
    needed, inputs = set(step.reads), []
    for statement in reversed(before):
        if (statement.writes - step.writes) & needed:  # what the step itself writes is its state
            inputs.append(statement)
            needed |= statement.reads
        elif _takes_nothing(step) and _takes_nothing(statement):
            # `loss.backward()` and `optimizer.step()` are one step, with no name between them.
            needed |= statement.reads
    return inputs


def _find_argument_parts(step: _Statement) -> list[ast.AST]:
    """Of several calls in its statement, the step is the outermost that takes several arguments."""
    calls = [call for call in step.calls if not _called_in([call]) <= _SLIGHT]
    if not calls:
        return []
    call = next(filter(_takes_several, calls), calls[0])
    parts = [part for given in (*call.args, *call.keywords) for part in ast.walk(given)]
    # In `f(g(x, y))`, either may be the step. If `g` is, it is never seen between two steps.
    return [*parts, call] if any(call in outer.args for outer in calls) else parts


def _takes_several(call: ast.Call) -> bool:
    is_unpacking = any(isinstance(given, ast.Starred) for given in call.args)
    return is_unpacking or len(call.args) + len(call.keywords) > 1


def _is_loop_around(node: ast.stmt, line: int) -> bool:
    return isinstance(node, _LOOPS) and _holds(node, line)


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _called_in(parts: "list[ast.AST] | tuple[ast.Call, ...]") -> set[str]:
    functions = (part.func for part in parts if isinstance(part, ast.Call))
    return {getattr(function, "id", "") or getattr(function, "attr", "") for function in functions}


def _takes_nothing(statement: _Statement) -> bool:
    return bool(statement.calls) and not any(call.args for call in statement.calls)


def _read_scope(scope: ast.AST, line: int) -> list[_Statement]:
    """The statements of the innermost function around the line, in their order."""
    statements = []
    for node in _statements_in(scope):
        if not isinstance(node, _SCOPES):
            statements.append(_read_statement(node))
        elif _holds(node, line):
            return _read_scope(node, line)
    return statements


def _statements_in(parent: ast.AST) -> Iterator[ast.stmt]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, (*_SCOPES, ast.expr)):
            yield from _statements_in(node)


def _read_statement(node: ast.stmt) -> _Statement:
    header = (c for c in ast.iter_child_nodes(node) if isinstance(c, ast.expr | ast.withitem))
    parts = [part for child in header for part in ast.walk(child)]
    calls = tuple(part for part in parts if isinstance(part, ast.Call))
    written = [part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store)]
    written += [c.func.value for c in calls if getattr(c.func, "attr", None) in _COLLECTING]  # type: ignore[attr-defined]
    last = max((getattr(part, "end_lineno", 0) for part in parts), default=node.lineno)
    return _Statement(
        node,
        range(node.lineno, last + 1),
        frozenset(filter(None, map(_name_of, parts))),
        frozenset(filter(None, map(_name_of, written))),
        calls,
    )


def _name_of(node: ast.AST) -> str | None:
    """`batch` for `batch[i]`, and `self.batch` for itself."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else None
