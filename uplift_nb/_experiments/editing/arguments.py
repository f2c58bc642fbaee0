"""Reads and sets the arguments of one call, in the layout that the call has."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import libcst as cst

from uplift_nb._experiments.editing.program import NoDiff

_NO_SPACE, _SPACE = cst.SimpleWhitespace(""), cst.SimpleWhitespace(" ")
_LINE_END = cst.TrailingWhitespace()


def parameters_of(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(name for name in inspect.signature(function).parameters if name != "self")


def read_arguments(call: ast.Call, parameters: Sequence[str]) -> dict[str, str]:
    """The text of each argument that is written out, by the name of its parameter."""
    named = [*zip(parameters, call.args, strict=False), *((k.arg, k.value) for k in call.keywords)]
    return {name: ast.unparse(value) for name, value in named if name}


def set_arguments(
    call: cst.Call, values: Mapping[str, str | None], parameters: Sequence[str]
) -> cst.Call:
    """A value is the text of an expression. None takes the argument away."""
    for name, text in values.items():
        args = list(call.args)
        index = _index_of(name, args, parameters)
        if index is None and text is not None:
            args = _append(call, name, text)
        elif index is not None and (text is not None or args[index].keyword is None):
            args[index] = args[index].with_changes(value=cst.parse_expression(text or "None"))
        elif index is not None:
            gone = args.pop(index)
            if args and index == len(args):
                args[-1] = _end_like(args[-1], gone)
        call = call.with_changes(args=args)
    return call


def _index_of(name: str, args: Sequence[cst.Arg], parameters: Sequence[str]) -> int | None:
    for index, arg in enumerate(args):
        if arg.keyword and arg.keyword.value == name:
            return index
    for index, arg in enumerate(args):
        if arg.star:
            unpacked = f"{arg.star}{cst.Module([]).code_for_node(arg.value)}"
            raise NoDiff(f"the call takes `{unpacked}`, which may hold `{name}`")
        if arg.keyword is None and parameters[index] == name:
            return index
    return None


def _append(call: cst.Call, name: str, text: str) -> list[cst.Arg]:
    """The new argument gets a line of its own if the last one has that."""
    equal = cst.AssignEqual(_NO_SPACE, _NO_SPACE)
    new = cst.Arg(cst.parse_expression(text), cst.Name(name), equal)
    if not call.args:
        return [new]
    *others, last = call.args
    gap = _gap_after(others[-1]) if others else call.whitespace_before_args
    closing, new = _gap_after(last), _end_like(new, last)
    if not isinstance(gap, cst.ParenthesizedWhitespace):
        gap = _SPACE
    elif isinstance(closing, cst.ParenthesizedWhitespace):
        # A comment stays on the line of the argument that it is about.
        gap = gap.with_changes(first_line=closing.first_line, empty_lines=())
        new = cst.ensure_type(new.with_deep_changes(closing, first_line=_LINE_END), cst.Arg)
    else:
        gap = gap.with_changes(first_line=_LINE_END, empty_lines=())
    last = last.with_changes(comma=cst.Comma(whitespace_after=gap), whitespace_after_arg=_NO_SPACE)
    return [*others, last, new]


def _gap_after(arg: cst.Arg) -> cst.BaseParenthesizableWhitespace:
    if isinstance(arg.comma, cst.Comma) and not arg.comma.whitespace_after.empty:
        return arg.comma.whitespace_after
    return arg.whitespace_after_arg


def _end_like(arg: cst.Arg, model: cst.Arg) -> cst.Arg:
    return arg.with_changes(comma=model.comma, whitespace_after_arg=model.whitespace_after_arg)
