"""Tells from a stack sample whether a loop is loading its next batch, where no hook sees that.

It is inside a generator or a loader's method then, or at a line whose result reaches the step.
"""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterable, Iterator, Set
from types import CodeType, FrameType
from typing import NamedTuple

from uplift_nb._core.source import Source, Stack, is_user_file, source_of

LOADER_METHODS = {"__getitem__", "__next__"}

_UNNAMED = ("comp>", "<genexpr>", "<lambda>")
_COLLECTING = {"append", "extend", "add"}
# A thread whose innermost frame is in one of these waits for another thread or process.
_WAITING_IN = ("threading", "queue", "selectors", "multiprocessing", "concurrent")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Statement(NamedTuple):
    """Of a compound statement, only its header."""

    lines: range
    reads: frozenset[str]
    writes: frozenset[str]
    calls: tuple[ast.Call, ...]


class _Flow(NamedTuple):
    lines: frozenset[int] = frozenset()  # that come before the step, and make its arguments
    step_lines: range = range(0)
    arguments: tuple[ast.expr, ...] = ()  # of the calls on those lines


class InputLines:
    """Those of one run. One thread adds to it, and any may read."""

    def __init__(self) -> None:
        self.codes: frozenset[CodeType] = frozenset()
        self._flows: dict[tuple[CodeType, int], _Flow] = {}

    def add(self, step: Stack) -> None:
        """`step` is where the loop calls its step."""
        flows = {(code, line): _read_flow(code.co_filename, code, line) for code, line in step}
        self._flows = {**self._flows, **flows}
        self.codes |= {code for code, _ in step}

    def feeds_step(self, stack: Stack) -> bool:
        return any(
            line in flow.lines
            for code, line in stack
            for (step_code, _), flow in self._flows.items()
            if step_code is code
        )

    def find_loader(
        self, stack: list[FrameType], loop: Set[CodeType], others: Iterable[list[FrameType]]
    ) -> Source | None:
        """The function that is loading, if one is. `others` are the stacks of the other threads."""
        own = named_frames(stack, loop)
        called = [frame for frame in own if frame.f_code not in loop]
        if not (any(map(_is_loader, called)) or self._is_at_input_line(own, loop)):
            return None
        if _waits(stack):
            workers = (named_frames(other, loop) for other in others if not _waits(other))
            called = next(filter(None, workers), called)
        if not called:
            return source_of(own[0].f_code, own[0].f_lineno)
        # In a chain of generators, those further out only wait for the innermost.
        generators = (frame for frame in called if frame.f_code.co_flags & inspect.CO_GENERATOR)
        loader = next(generators, None) or next(filter(_is_loader, reversed(called)), called[-1])
        return source_of(loader.f_code)

    def _is_at_input_line(self, own: list[FrameType], loop: Set[CodeType]) -> bool:
        depth = next((n for n, frame in enumerate(own) if frame.f_code in loop), None)
        if depth is None:
            return False
        frame, callee = own[depth], own[depth - 1].f_code.co_name if depth else None
        return any(
            frame.f_lineno in flow.lines
            or (frame.f_lineno in flow.step_lines and _prepares(flow.arguments, callee))
            for (code, _), flow in self._flows.items()
            if code is frame.f_code
        )


def named_frames(stack: list[FrameType], loop: Set[CodeType]) -> list[FrameType]:
    """The user's. A comprehension or a lambda counts as the line that holds it."""
    return [
        frame
        for frame in stack
        if is_user_file(frame.f_code.co_filename)
        and (frame.f_code in loop or not frame.f_code.co_name.endswith(_UNNAMED))
    ]


def _is_loader(frame: FrameType) -> bool:
    code = frame.f_code
    return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name in LOADER_METHODS


def _waits(stack: list[FrameType]) -> bool:
    return not stack or str(stack[0].f_globals.get("__name__")).partition(".")[0] in _WAITING_IN


def _prepares(arguments: tuple[ast.expr, ...], callee: str | None) -> bool:
    """For `step(load(i))` and `step(x[rows])`. `callee` is the user's function that is running."""
    parts = [part for argument in arguments for part in ast.walk(argument)]
    if callee is None:
        return any(isinstance(part, ast.Subscript) for part in parts)
    functions = (part.func for part in parts if isinstance(part, ast.Call))
    return any(callee in (getattr(f, "id", None), getattr(f, "attr", None)) for f in functions)


@functools.lru_cache(maxsize=256)
def _read_flow(filename: str, code: CodeType, line: int) -> _Flow:
    """Follows names back from the statement at `line`. Code objects compare without their file."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return _Flow()  # the file has changed since it ran
    statements = [each for each in _read_scope(tree, line) if each.lines.start <= line]
    if not statements or line not in statements[-1].lines:
        return _Flow()
    step = statements.pop()
    needed, state, lines = set(step.reads), step.writes, set[int]()
    # `loss.backward()` and `optimizer.step()` are one step, which shows no flow between them.
    is_bare = _takes_nothing(step)
    for statement in reversed(statements):
        if (statement.writes - state) & needed:
            needed |= statement.reads
            lines.update(statement.lines)
        elif is_bare and _takes_nothing(statement):
            needed |= statement.reads
    arguments = (a for call in step.calls for a in (*call.args, *(k.value for k in call.keywords)))
    return _Flow(frozenset(lines), step.lines, tuple(arguments))


def _takes_nothing(statement: _Statement) -> bool:
    return bool(statement.calls) and not any(call.args for call in statement.calls)


def _read_scope(scope: ast.AST, line: int) -> list[_Statement]:
    """The statements of the innermost function around the line, in their order."""
    statements = []
    for node in _statements_in(scope):
        if not isinstance(node, _SCOPES):
            statements.append(_read_statement(node))
        elif node.lineno <= line <= (node.end_lineno or 0):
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
