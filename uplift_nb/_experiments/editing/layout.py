"""Takes a chain of method calls apart, and writes it again in the same layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import libcst as cst
from libcst import matchers

# A chain on one line that grows past this column gets a line for each call.
LAST_COLUMN = 100

_Gap = cst.BaseParenthesizableWhitespace
_NO_GAP = cst.SimpleWhitespace("")
_RESTATEMENT = matchers.SimpleStatementLine(
    [matchers.Assign([matchers.AssignTarget()], matchers.Call(matchers.Attribute()))]
)


def text_of(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def is_restatement(statement: Any) -> bool:
    """Whether it has the form `name = name.method(...)`, with nothing around the dot."""
    if not matchers.matches(statement, _RESTATEMENT):
        return False
    target, call = statement.body[0].targets[0].target, statement.body[0].value
    return not call.lpar and text_of(call.func) == f"{text_of(target)}.{call.func.attr.value}"


@dataclass(frozen=True)
class Link:
    """One call, with the comments above it and at the end of its line."""

    call: cst.Call
    gap: _Gap | None = None  # before its dot; None if it is new to its chain
    above: Sequence[cst.EmptyLine] = ()
    ending: cst.TrailingWhitespace | None = None

    @classmethod
    def of_statement(cls, statement: Any) -> "Link":
        above = [line for line in statement.leading_lines if line.comment]
        return cls(statement.body[0].value, _NO_GAP, above, statement.trailing_whitespace)

    def on(self, receiver: cst.BaseExpression | None, gap: _Gap) -> cst.Call:
        func = self.call.func
        if receiver is not None and isinstance(func, cst.Attribute):
            func = func.with_changes(
                value=receiver, dot=func.dot.with_changes(whitespace_before=gap)
            )
        return self.call.with_changes(func=func, lpar=(), rpar=())

    def as_statement(self, model: Any) -> cst.SimpleStatementLine:
        """It assigns to the same name as `model`, and is called on that name."""
        assignment = model.body[0]
        value = self.on(assignment.targets[0].target, _NO_GAP)
        above = [line for line in self.above if line.comment]
        ending = self.ending or cst.TrailingWhitespace()
        return cst.SimpleStatementLine([assignment.with_changes(value=value)], above, ending)


class Chain:
    def __init__(self, last: cst.Call) -> None:
        self._last = last
        self.links: list[Link] = []
        self._closing = last.rpar[0].whitespace_before if last.rpar else _NO_GAP
        # libcst keeps a line's last comment in the gap before whatever comes next.
        ending = getattr(self._closing, "first_line", None)
        node: cst.BaseExpression | None = last
        while isinstance(node, cst.Call) and (node is last or not node.lpar):
            method = node.func if isinstance(node.func, cst.Attribute) else None
            gap = method.dot.whitespace_before if method else _NO_GAP
            self.links.insert(0, Link(node, gap, getattr(gap, "empty_lines", ()), ending))
            ending, node = getattr(gap, "first_line", None), method.value if method else None
        self._root, self._root_ending = node, ending
        self.root_text = node and text_of(node)
        gaps = (link.gap for link in reversed(self.links) if link.gap)
        self.line_break = next((gap for gap in gaps if "\n" in text_of(gap)), None)

    def write(
        self, links: Sequence[Link], column: int | None, indent: str
    ) -> tuple[cst.BaseExpression, list[cst.EmptyLine]]:
        """The chain, and the comments for which it has no room.

        `column` is where it begins, if it may be put in parentheses of its own.
        """
        first, usual = self.links[0], self.line_break or _NO_GAP
        # The first gap belongs to its place, as in `ds.map(...)` with all later calls below it.
        gaps = [usual if link.gap in (None, first.gap) else link.gap or usual for link in links]
        node, comments = self._join(links, [first.gap or _NO_GAP, *gaps[1:]], self._closing)
        text = text_of(node)
        if column is None or len(links) < 2 or self._last.lpar or "\n" in text:
            return node, comments
        if not column + len(text_of(self._last)) <= LAST_COLUMN < column + len(text):
            return node, comments
        inside = cst.ParenthesizedWhitespace(indent=True, last_line=cst.SimpleWhitespace(indent))
        closing = cst.ParenthesizedWhitespace(indent=True)
        node, comments = self._join(links, [_NO_GAP, *[inside] * (len(links) - 1)], _NO_GAP)
        parentheses = {"lpar": [cst.LeftParen(inside)], "rpar": [cst.RightParen(closing)]}
        return node.with_changes(**parentheses), comments

    def _join(
        self, links: Sequence[Link], gaps: Sequence[_Gap], closing: _Gap
    ) -> tuple[cst.BaseExpression, list[cst.EmptyLine]]:
        homeless: list[cst.EmptyLine] = []

        def with_comments(gap: _Gap, ending: Any, above: Sequence[cst.EmptyLine]) -> _Gap:
            if isinstance(gap, cst.ParenthesizedWhitespace):
                return gap.with_changes(
                    first_line=ending or cst.TrailingWhitespace(), empty_lines=above
                )
            lines = (line for line in (ending, *above) if line and line.comment)
            homeless.extend(cst.EmptyLine(comment=line.comment) for line in lines)
            return gap

        node, ending = self._root, self._root_ending
        for link, gap in zip(links, gaps, strict=False):
            node, ending = link.on(node, with_comments(gap, ending, link.above)), link.ending
        assert node is not None
        closing = with_comments(closing, ending, getattr(closing, "empty_lines", ()))
        if self._last.lpar:
            rpar = [
                self._last.rpar[0].with_changes(whitespace_before=closing),
                *self._last.rpar[1:],
            ]
            node = node.with_changes(lpar=[*self._last.lpar, *node.lpar], rpar=[*node.rpar, *rpar])
        return node, homeless
