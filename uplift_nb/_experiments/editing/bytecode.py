"""Finds a call that has run in a text, by compiling that text again.

A line number would not do: a line may hold several calls, and a file may have been edited since.
"""

import ast
import dis
import functools
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType

from uplift_nb._core.edits import CallSite
from uplift_nb._core.parsing import compile_quietly, parse_or_skip

# Calls are given line numbers from here on, by which their instructions are then known.
_FIRST_MARK = 1_000_000
_WITH_OPERAND = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst}


def calls_in(tree: ast.AST) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def holds(text: str, code: CodeType) -> bool:
    """Whether a file still has this function or module, on whichever line."""
    gist = _gist(code)
    return any(_gist(other) == gist for other, _ in _compiled(text, False))


def find_calls(text: str, site: CallSite, *, is_cell: bool) -> set[int]:
    """The indices, among `calls_in` its tree, of those that the site may be."""
    *before, at = (step for step in dis.get_instructions(site.code) if step.offset <= site.offset)
    if not (_is_call(at) or at.opname == "PRECALL"):
        return set()
    gist, number = _gist(site.code), sum(map(_is_call, before))
    # Colab's IPython renames the code of a cell's top level.
    name = "<module>" if site.code.co_name.startswith("<cell line") else site.code.co_name
    lines = {
        _lines_of_calls(marked)[number]
        for plain, marked in _compiled(text, is_cell)
        if plain.co_name == name and _gist(plain) == gist
    }
    return {line - _FIRST_MARK for line in lines if line >= _FIRST_MARK}


@functools.lru_cache(maxsize=16)
def _compiled(text: str, is_cell: bool) -> list[tuple[CodeType, CodeType]]:
    """Each code object of the text, beside the same with its calls marked."""
    marked = parse_or_skip(text)
    for index, call in enumerate(calls_in(marked)):
        # Python gives a method's call the line of the method's name.
        for node in (call, *[call.func] * isinstance(call.func, ast.Attribute)):
            node.lineno = node.end_lineno = _FIRST_MARK + index
            node.col_offset = node.end_col_offset = 0
    pairs: list[tuple[CodeType, CodeType]] = []
    for units in zip(_units(parse_or_skip(text), is_cell), _units(marked, is_cell), strict=True):
        with suppress(SyntaxError):
            plain, other = (_with_inner(compile_quietly(ast.Module(unit, []))) for unit in units)
            pairs += zip(plain, other, strict=False)
    return pairs


def _units(tree: ast.Module, is_cell: bool) -> list[list[ast.stmt]]:
    """IPython compiles each statement alone, and `%%time` all but a last expression together."""
    return [tree.body, *([tree.body[:-1], *([each] for each in tree.body)] if is_cell else [])]


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _gist(code: CodeType) -> list[object]:
    """The names and constants that it uses, in order. Comments and layout do not change them."""
    values: list[object] = []
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            values.append(_gist(step.argval))
        elif step.opcode in _WITH_OPERAND and step.argval is not None:
            # From Python 3.13 on, one instruction loads two variables if they share a line.
            values += step.argval if isinstance(step.argval, tuple) else [step.argval]
    return values


def _is_call(step: dis.Instruction) -> bool:
    return step.opname.startswith("CALL") and "INTRINSIC" not in step.opname


def _lines_of_calls(code: CodeType) -> list[int]:
    lines = {at: line or 0 for start, end, line in code.co_lines() for at in range(start, end)}
    return [lines[step.offset] for step in dis.get_instructions(code) if _is_call(step)]
