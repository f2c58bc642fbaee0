"""What the analysis knows of an expression's value, and of a call's variables."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from uplift_nb._experiments.purity.syntax import Definition


@dataclass(frozen=True)
class Value:
    """All that it may be. With nothing set, it is data that this call made or was given."""

    objects: tuple[Any, ...] = ()  # modules, functions, and the user's own objects
    is_data: bool = True
    shares: frozenset[str] = frozenset()  # the outside data that a store into it would change
    holds: frozenset[str] = frozenset()  # the outside data that is among its items

    @property
    def part(self) -> "Value":
        return replace(self, shares=self.shares | self.holds)

    @property
    def collected(self) -> "Value":
        """A new container with this in it."""
        return Value(self.objects, True, frozenset(), self.shares | self.holds)


def of_object(value: Any) -> Value:
    return Value((value,), is_data=False)


def join(values: Iterable[Value]) -> Value:
    every = list(values) or [Value()]
    return Value(
        tuple({id(found): found for value in every for found in value.objects}.values()),
        any(value.is_data for value in every),
        frozenset().union(*(value.shares for value in every)),
        frozenset().union(*(value.holds for value in every)),
    )


@dataclass(eq=False)
class Frame:
    """One call. A name that is not among its variables is its parent's, or else from outside."""

    function: FunctionType
    variables: dict[str, Value]
    parent: "Frame | None" = None
    results: list[Value] = field(default_factory=list)

    def owner_of(self, name: str) -> "Frame | None":
        return self if name in self.variables else self.parent and self.parent.owner_of(name)


@dataclass(frozen=True, eq=False)
class InnerFunction:
    """One that the analysed code defines as it runs."""

    node: Definition
    frame: Frame


def name_in(node: ast.AST) -> str:
    """Such as "self.shard". Brackets are left out, since what is in them may be the user's data."""
    if isinstance(node, ast.Attribute):
        return f"{name_in(node.value)}.{node.attr}"
    if isinstance(node, ast.Subscript | ast.Call):
        return name_in(node.value if isinstance(node, ast.Subscript) else node.func)
    return node.id if isinstance(node, ast.Name) else "..."
