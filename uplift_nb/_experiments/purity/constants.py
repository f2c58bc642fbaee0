"""Tells whether what a function reads from outside can change, by the whole program's source.

A value is constant if it is assigned once and nothing assigns it again. An array, a list or a dict
must also be made on the spot, and never be handed to code that could write to it.
"""

import ast
import functools
import linecache
import mmap
import sys
from collections import Counter
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

from uplift_nb._core.source import is_generated, is_user_file
from uplift_nb._experiments.purity import index, libraries, syntax

Where = Literal["global", "closure", "attribute", "own attribute"]
# "alias" defines it as something that exists already, and "index" takes a part of it.
How = Literal["define", "alias", "rebind", "read", "index", "escape"]

_READERS = libraries.words(
    "len print from_tensor_slices from_tensors constant convert_to_tensor array save savez "
    "fit evaluate predict mean std unique"
)
_READ_ATTRIBUTES = libraries.words(
    "shape dtype size ndim nbytes mean std sum min max copy astype tolist keys index count"
)
_VIEWS = libraries.words(
    "asarray asanyarray ascontiguousarray reshape ravel view squeeze expand_dims transpose "
    "to_numpy frombuffer get split"
)
_REFLECTION = ("setattr", "globals", "vars", "locals", "exec", "__dict__", "user_ns")
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


class Read(NamedTuple):
    name: str
    value: Any
    where: Where
    code: CodeType  # that reads it
    scope: dict[str, Any]  # the globals that it is among, or that its reader has
    needs_definition: bool = False  # a library may be what sets it
    owner: Any = None  # of an attribute


class Mention(NamedTuple):
    where: Where
    how: How
    line: int
    scope: tuple[int, int]  # the lines of the function whose variable it is
    statement: str  # of a definition. A cell that is run twice defines nothing anew
    path: tuple[ast.AST, ...] = ()  # from the module down to the name


def can_change(read: Read, analysed: dict[str, list[range]]) -> bool:
    """`analysed` has the lines, by file, whose stores are accounted for already."""
    mentions = list(mentions_of(read))
    hows = {mention.how for _, mention in mentions}
    definitions = {(m.scope, m.statement) for _, m in mentions if m.how in ("define", "alias")}
    is_redefined = any(count > 1 for count in Counter(scope for scope, _ in definitions).values())
    if "rebind" in hows or (is_redefined and read.where != "attribute"):
        return True
    if read.needs_definition and not definitions:
        return True
    if libraries.is_immutable(read.value) or not libraries.is_data(read.value):
        return False  # of an object, each attribute that is read is judged by itself
    if isinstance(read.value, np.memmap):
        return bool(read.value.flags.writeable)
    is_flat = type(read.value) in (list, dict, set) and libraries.are_all(
        libraries.is_immutable, read.value
    )
    risky = {"escape"} if is_flat else {"escape", "index"}
    is_handed_on = any(
        m.how in risky and not any(m.line in lines for lines in analysed.get(file, ()))
        for file, m in mentions
    )
    return is_handed_on or "alias" in hows or "define" not in hows or _is_shared(read.value)


def _is_shared(value: Any) -> bool:
    """With another process."""
    while isinstance(value, np.ndarray):
        value = value.base
    return isinstance(value, memoryview | mmap.mmap) or hasattr(value, "_b_base_")


def list_cells() -> list[str]:
    """The file names of a notebook's cells."""
    return [
        name
        for name, entry in list(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None and is_user_file(name)
    ]


def mentions_of(read: Read, *, in_any_scope: bool = False) -> Iterator[tuple[str, Mention]]:
    code, scope, cells = read.code, read.scope, list_cells()
    home = {code.co_filename, scope.get("__file__") or "", *(() if "__file__" in scope else cells)}
    for file in {*home, *cells, *_users_files(len(sys.modules))}:
        text = syntax.text_of(file) if file and not is_generated(file) else ""
        for mention in _mentions_in(text, read.name) if index.may_mention(text, read.name) else ():
            if read.where == "closure":
                first, last = mention.scope
                is_around = file == code.co_filename and first <= code.co_firstlineno <= last
                is_near = is_around or (file in home and is_generated(code.co_filename))
                is_it = mention.where == "closure" and is_near
            elif read.where == "attribute":
                is_it = mention.where.endswith("attribute")
            elif mention.where == "attribute":  # another module sets a global as an attribute
                is_it = mention.how not in ("define", "alias")
            else:
                is_it = mention.where == "global" and file in home
            if is_it or in_any_scope:
                yield file, mention


@functools.lru_cache(maxsize=1)
def _users_files(module_count: int) -> list[str]:
    """Looked for anew when more has been imported. Thousands are a framework's."""
    modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    files = (str(vars(module).get("__file__")) for module in modules)
    return [f for f in files if f.endswith(".py") and "-packages" not in f and is_user_file(f)]


@functools.lru_cache(maxsize=1024)
def _mentions_in(text: str, name: str) -> tuple[Mention, ...]:
    return tuple(
        found._replace(path=path)
        for path in index.find_paths(text, name)
        for found in _mentions_at(path[-1], list(path[:-1]), name)
    )


def _mentions_at(node: ast.AST, parents: list[ast.AST], name: str) -> Iterator[Mention]:
    line = getattr(node, "lineno", 0)
    if isinstance(node, ast.Attribute) and node.attr == name:
        functions = [p.name for p in parents if isinstance(p, ast.FunctionDef)]
        is_made = functions[-1:] in (["__init__"], ["__post_init__"])
        where: Where = "own attribute" if _last_name(node.value) in ("self", "cls") else "attribute"
        yield Mention(where, _how(node, parents, is_home=is_made), line, (0, 0), "")
    elif (isinstance(node, ast.Name) and node.id == name) or getattr(node, "arg", None) == name:
        yield from _of_variable(node, parents, name)
    elif isinstance(node, ast.alias) and node.name == name:  # another module imports it
        yield Mention("attribute", "escape", line, (0, 0), "")
    if _names_by_reflection(node, parents, name):
        yield Mention("attribute", "rebind", line, (0, 0), "")


def _of_variable(node: Any, parents: list[ast.AST], name: str) -> Iterator[Mention]:
    scopes = [parent for parent in parents if isinstance(parent, (*syntax.SCOPES, ast.ClassDef))]
    if isinstance(node, ast.keyword) or any(_binds(parent, name) for parent in parents):
        return
    owner = None
    for scope in reversed(scopes):
        own, declared_global = _read_scope(scope)
        if name in declared_global:
            break
        is_seen = scope is scopes[-1] or not isinstance(scope, ast.ClassDef)
        if is_seen and name in own:
            owner = scope
            break
    is_home = owner is (scopes[-1] if scopes else None)
    how = "alias" if isinstance(node, ast.arg) else _how(node, parents, is_home=is_home)
    statements = (p for p in reversed(parents) if isinstance(p, ast.stmt))
    statement = _dump(next(statements)) if how in ("define", "alias") else ""
    if owner is None:
        yield Mention("global", how, node.lineno, (0, 0), statement)
    else:
        where: Where = "own attribute" if isinstance(owner, ast.ClassDef) else "closure"
        yield Mention(where, how, node.lineno, (owner.lineno, owner.end_lineno or 0), statement)


_dump = functools.lru_cache(maxsize=256)(ast.dump)


@functools.lru_cache(maxsize=256)
def _read_scope(scope: ast.AST) -> tuple[set[str], set[str]]:
    """Its own variables, and the names that it declares global."""
    declarations = (node for node in syntax.own_nodes(scope) if isinstance(node, ast.Global))
    return syntax.local_names(scope), {name for node in declarations for name in node.names}


def _binds(node: ast.AST, name: str) -> bool:
    """Whether it is a comprehension with a variable of that name."""
    targets = (n for part in getattr(node, "generators", ()) for n in ast.walk(part.target))
    return any(isinstance(target, ast.Name) and target.id == name for target in targets)


def _how(node: Any, parents: list[ast.AST], *, is_home: bool) -> How:
    """`is_home` says that it stands where its first assignment belongs."""
    if isinstance(node.ctx, ast.Load):
        return _use(node, parents)
    statement = next(parent for parent in reversed(parents) if isinstance(parent, ast.stmt))
    scope = max((i for i, p in enumerate(parents) if isinstance(p, syntax.SCOPES)), default=0)
    is_once = is_home and not any(isinstance(parent, _LOOPS) for parent in parents[scope:])
    if not (is_once and isinstance(statement, ast.Assign | ast.AnnAssign)):
        return "rebind"
    has_one_name = len(getattr(statement, "targets", [node])) == 1
    return "define" if has_one_name and _is_fresh(statement.value) else "alias"


def _is_fresh(value: ast.expr | None) -> bool:
    if isinstance(value, ast.Call):
        return _last_name(value.func) not in _VIEWS or all(map(_is_fresh, _viewed(value)))
    if isinstance(value, ast.Tuple | ast.List | ast.Set):
        return all(map(_is_fresh, value.elts))
    if isinstance(value, ast.Dict):
        return all(map(_is_fresh, value.values))
    return isinstance(value, ast.Constant | ast.BinOp | ast.UnaryOp | ast.ListComp | ast.DictComp)


def _viewed(call: ast.Call) -> list[ast.expr]:
    is_method = isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) != "np"
    return [call.func.value] if is_method else call.args[:1]  # type: ignore[attr-defined]


def _use(node: ast.AST, parents: list[ast.AST]) -> How:
    parent = parents[-1]
    if isinstance(parent, ast.Tuple | ast.List):
        return _use(parent, parents[:-1])
    if isinstance(parent, ast.Subscript) and parent.value is node:
        if not isinstance(parent.ctx, ast.Load):
            return "escape"
        return "read" if _use(parent, parents[:-1]) == "read" else "index"
    if isinstance(parent, ast.For | ast.comprehension):
        return "index"
    if isinstance(parent, ast.Attribute):
        return "read" if parent.attr in _READ_ATTRIBUTES else "escape"
    if isinstance(parent, ast.Call):
        return "read" if _last_name(parent.func) in _READERS else "escape"
    reading = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.FormattedValue, ast.Subscript, ast.Expr)
    return "read" if isinstance(parent, reading) else "escape"


def _names_by_reflection(node: ast.AST, parents: list[ast.AST], name: str) -> bool:
    """As in `globals()["NAME"] = 1`, or in a `setattr` whose name is not spelled out."""
    if isinstance(node, ast.Call) and _last_name(node.func) == "setattr" and len(node.args) == 3:
        return not isinstance(node.args[1], ast.Constant) or node.args[1].value == name
    is_text = isinstance(node, ast.Constant) and name in str(node.value).replace("=", " ").split()
    if not (is_text or (isinstance(node, ast.keyword) and node.arg == name)):
        return False
    statement = next(parent for parent in reversed(parents) if isinstance(parent, ast.stmt))
    return any(_last_name(part) in _REFLECTION for part in ast.walk(statement))


def _last_name(node: ast.AST) -> str:
    return str(getattr(node, "attr", getattr(node, "id", "")))
