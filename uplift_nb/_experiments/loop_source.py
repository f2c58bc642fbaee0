"""Reads a training loop from the user's source, and makes a step function from its body.

for index, (x, y) in enumerate(tqdm(loader)):   # the data is `loader`
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()                            # all up to the update is kept,
    optimizer.zero_grad()                       # and so is what the next step depends on,
    losses.append(loss.item())                  # but not the rest
"""

import ast
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from uplift_nb._core import parsing
from uplift_nb._experiments.purity import syntax

# These give the items of their first argument, or some of them.
_PASSING = ("tqdm", "track", "progress_bar", "iter", "islice", "cycle")
_RANGES = ("range", "trange", "count")
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp)
_LEAVING = (ast.Return, ast.Yield, ast.YieldFrom, ast.Await)
_NOT_RUN = (ast.Global, ast.Nonlocal)
_ITEM = "_uplift_item"


@dataclass(frozen=True, eq=False)
class Loop:
    target: ast.expr
    source: ast.expr  # of the batches
    # For each `enumerate` or `zip` around the source, innermost first: where the count stands.
    counts: tuple[int, ...]
    body: Sequence[ast.stmt]
    to_numpy: bool  # the source is a tf.data dataset, which is read by `as_numpy_iterator`

    @property
    def counts_only(self) -> bool:
        return _called_name(self.source) in _RANGES

    @functools.cached_property
    def inputs(self) -> set[str]:
        """The names that its body reads, and does not set first."""
        return read_first([self.target, *self.body])


@functools.lru_cache(maxsize=64)
def find_loops(text: str, line: int, function: str) -> tuple[Loop | None, ...]:
    """The loops of that function around the line, innermost first. None stands for a `while`."""
    found: list[Loop | None] = []
    node: ast.AST | None = syntax.parse(text)
    while node:
        if isinstance(node, syntax.SCOPES) and getattr(node, "name", "<lambda>") == function:
            found = []
        elif isinstance(node, ast.While):
            found.append(None)
        elif isinstance(node, ast.For) and line >= node.body[0].lineno:
            found.append(_read_loop(node.target, node.iter, node.body))
        elif isinstance(node, _COMPREHENSIONS):
            last, body = node.generators[-1], ast.copy_location(ast.Expr(node.elt), node.elt)
            found.append(_read_loop(last.target, last.iter, [body]))
        node = next((child for child in ast.iter_child_nodes(node) if _spans(child, line)), None)
    return tuple(reversed(found))


def _spans(node: Any, line: int) -> bool:
    """Of the expressions on one line, only that which holds a comprehension can matter."""
    if not getattr(node, "lineno", line + 1) <= line <= node.end_lineno:
        return False
    inner = ast.walk(node)
    return isinstance(node, ast.stmt) or any(isinstance(part, _COMPREHENSIONS) for part in inner)


def _read_loop(target: ast.expr, source: ast.expr, body: Sequence[ast.stmt]) -> Loop:
    counts: list[int] = []
    while isinstance(source, ast.Call) and source.args:
        name = _called_name(source)
        ranges = [_called_name(argument) in _RANGES for argument in source.args]
        if name == "zip" and sorted(ranges) == [False, True]:
            counts.append(ranges.index(True))
            source = source.args[ranges.index(False)]
        elif name in (*_PASSING, "enumerate"):
            counts += [0] * (name == "enumerate")
            source = source.args[0]
        else:
            break
    to_numpy = _called_name(source) == "as_numpy_iterator"
    source = source.func.value if to_numpy else source  # type: ignore[attr-defined]
    return Loop(target, source, tuple(reversed(counts)), body, to_numpy)


def _called_name(node: ast.AST | None) -> str:
    function = getattr(node, "func", None)
    return str(getattr(function, "attr", getattr(function, "id", "")))


def names_in(*nodes: ast.AST) -> set[str]:
    return {name.id for node in nodes for name in _in_order(node)}


def stored_in(*nodes: ast.AST) -> set[str]:
    names = (name for node in nodes for name in _in_order(node))
    return {name.id for name in names if not isinstance(name.ctx, ast.Load)}


def read_first(statements: Iterable[ast.AST]) -> set[str]:
    """The names that have to have a value before these statements run."""
    first: dict[str, bool] = {}
    for name in (name for statement in statements for name in _in_order(statement)):
        first.setdefault(name.id, isinstance(name.ctx, ast.Load))
    return {name for name, is_read in first.items() if is_read}


def _in_order(node: ast.AST) -> Iterator[ast.Name]:
    """As Python evaluates them."""
    if isinstance(node, ast.Name):
        yield node
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield ast.Name(node.target.id, ast.Load())
    if isinstance(node, ast.Lambda | ast.FunctionDef):
        own = syntax.local_names(node)
        inner = (name for child in ast.iter_child_nodes(node) for name in _in_order(child))
        yield from (name for name in inner if name.id not in own)
        return
    early = [getattr(node, "value", None), getattr(node, "iter", None)]
    early += getattr(node, "generators", ())
    for child in sorted(ast.iter_child_nodes(node), key=lambda child: child not in early):
        yield from _in_order(child)


def choose_statements(loop: Loop, update_line: int) -> list[ast.stmt] | None:
    """Those of the body that train. None if they cannot run by themselves."""
    body = [statement for statement in loop.body if not _only_steers(statement, loop)]
    kept = [statement for statement in body if statement.lineno <= update_line]
    while later := [each for each in body if each not in kept and _is_needed(each, kept, loop)]:
        kept = [statement for statement in body if statement in (*kept, *later)]
    nodes = (node for statement in kept for node in (statement, *syntax.own_nodes(statement)))
    return None if any(isinstance(node, _LEAVING) for node in nodes) else kept


def _only_steers(statement: ast.stmt, loop: Loop) -> bool:
    """Whether it ends the loop, or updates a progress bar that the loop runs over."""
    if isinstance(statement, ast.If) and not statement.orelse:
        return isinstance(statement.body[-1], ast.Break | ast.Return | ast.Raise)
    return isinstance(statement, _NOT_RUN) or _receiver(statement) == ast.unparse(loop.source)


def _receiver(statement: ast.stmt) -> str | None:
    """`scaler`, in the statement `scaler.update()`."""
    function = getattr(getattr(statement, "value", None), "func", None)
    is_method = isinstance(statement, ast.Expr) and isinstance(function, ast.Attribute)
    return ast.unparse(function.value) if is_method else None  # type: ignore[union-attr]


def _is_needed(statement: ast.stmt, kept: Sequence[ast.stmt], loop: Loop) -> bool:
    """Of a statement after the update: whether the kept ones read what it sets."""
    call = getattr(statement, "value", None)
    if _receiver(statement) and _called_name(call) in ("zero_grad", "update"):
        mentioned = {ast.unparse(node) for each in kept for node in ast.walk(each)}
        return _receiver(statement) in mentioned
    after = [each for each in kept if each.lineno > statement.lineno]
    targets = getattr(statement, "targets", ())
    places = {ast.unparse(n) for t in targets for n in ast.walk(t) if _is_stored_place(n)}
    read = {ast.unparse(node) for each in kept for node in ast.walk(each)}
    wanted = read_first([loop.target, *kept]) | read_first(after)
    return bool(stored_in(statement) & wanted or places & read)


def _is_stored_place(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)


def compile_step(
    loop: Loop,
    statements: Sequence[ast.stmt],
    filename: str,
    scope: dict[str, Any],
    own: Mapping[str, CellType],
) -> FunctionType:
    """A function of the loop's item. What it assigns goes to the cells `own`, not to `scope`."""
    assigned = ", ".join(sorted(stored_in(loop.target, *statements)))
    # The inner loop gives `continue` and `break` a meaning.
    body = (
        f"nonlocal {assigned}\nfor {_ITEM} in [{_ITEM}]: pass" if assigned else "for _ in [0]: pass"
    )
    function: Any = parsing.parse(f"def step({_ITEM}):\n " + body.replace("\n", "\n ")).body[0]
    function.body[-1].target = copy.deepcopy(loop.target)
    function.body[-1].body = list(statements)
    return _enclose(function, filename, scope, own)


def compile_source(
    loop: Loop, filename: str, scope: dict[str, Any], own: Mapping[str, CellType]
) -> FunctionType:
    """A function that evaluates the loop's source anew."""
    function: Any = parsing.parse("def batches(): return None").body[0]
    function.body[0].value = loop.source
    return _enclose(function, filename, scope, own)


def _enclose(
    function: ast.FunctionDef, filename: str, scope: dict[str, Any], own: Mapping[str, CellType]
) -> FunctionType:
    function.name = f"<{function.name}>"  # so that it hides no name of the user's
    module: Any = parsing.parse(f"def outer({', '.join(own)}): pass")
    module.body[0].body = [function]
    code = parsing.compile_quietly(module, filename)
    for _ in range(2):
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    return FunctionType(code, scope, closure=tuple(own[name] for name in code.co_freevars))
