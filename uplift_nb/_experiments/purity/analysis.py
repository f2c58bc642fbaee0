"""Follows a function, and all that it calls, statement by statement."""

import ast
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FunctionType, MethodType, ModuleType
from typing import Any

from uplift_nb._core.risks import CHANGING, RANDOM, STATE, UNKNOWN, Risk
from uplift_nb._core.source import is_users_code
from uplift_nb._experiments.purity import libraries, syntax
from uplift_nb._experiments.purity.constants import can_change
from uplift_nb._experiments.purity.index import TooMuchCode
from uplift_nb._experiments.purity.outside import TOO_MUCH, UNREADABLE, Outside, name_of, unwrap
from uplift_nb._experiments.purity.values import (
    Frame,
    InnerFunction,
    Value,
    join,
    name_in,
    of_object,
)

# More code than this is given up on, so that no analysis takes long.
MOST_NODES, DEEPEST_CALLS = 20_000, 12

Keywords = Mapping[str, Value]
# Stands among the keywords for arguments that may go to any parameter.
ANY = "*"
_ARGUMENT = frozenset(["its argument"])
_GENERATOR_MAKERS = ("default_rng", "RandomState", ".Random")
_ABOUT_AN_ARRAY = ("shape", "dtype", "size", "ndim")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_HARMLESS = (ast.Pass, ast.Break, ast.Continue, ast.Global, ast.Nonlocal, ast.Expr, ast.Assert)
_BRANCHING = (ast.If, ast.While, ast.For, ast.Try, ast.ExceptHandler)


@dataclass(frozen=True)
class Purity:
    risks: tuple[Risk, ...] = ()
    reads_files: bool = False
    constants: tuple[str, ...] = ()  # the outside values that it reads, and that nothing changes
    reuses_buffer: bool = False  # it gives out an array that it later writes to again
    writes_argument: bool = False  # NumPy's view of a tensor then changes that tensor


def analyse(function: Any, pure: Sequence[Any] = ()) -> Purity:
    """`pure` holds the functions that the user vouches for."""
    return Analysis(Outside(list(pure))).run(unwrap(function))


def risk_of_threads(function: Any) -> Risk | None:
    """Of calling it from several threads at once. What it only reads may change between epochs."""
    risks = Analysis(Outside([])).run(unwrap(function), checks_reads=False).risks
    return min(
        (r for r in risks if r.kind != CHANGING), key=lambda r: r.kind != RANDOM, default=None
    )


class Analysis:
    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._lines: dict[str, list[range]] = {}
        self._stored: set[str] = set()
        self._reads_files = False
        self._nodes = 0
        self._calls: list[ast.AST] = []

    def run(self, function: Any, *, checks_reads: bool = True) -> Purity:
        outside, result, constants = self._outside, Value(), []
        frame = Frame(stand_in(function), {})
        with self._giving_up(function):
            callee = outside.resolve(name_of(function), function, frame)
            result = self._call(
                callee, [], {ANY: Value(shares=_ARGUMENT)}, frame, name_of(function)
            ).part
        with self._giving_up(function):
            for read in outside.reads.values() if checks_reads else ():
                if can_change(read, self._lines):
                    outside.flag(CHANGING, read.name, function)
                elif libraries.is_data(read.value):
                    constants.append(read.name)
        return Purity(
            tuple(dict.fromkeys(outside.risks)),
            self._reads_files,
            tuple(dict.fromkeys(constants)),
            reuses_buffer=bool(self._stored & result.shares - _ARGUMENT),
            writes_argument=bool(self._stored & _ARGUMENT),
        )

    @contextmanager
    def _giving_up(self, function: Any) -> Iterator[None]:
        try:
            yield
        except (TooMuchCode, RecursionError):
            self._outside.flag(UNKNOWN, TOO_MUCH, function)
        except Exception:  # a `__getattr__` or a proxy may raise anything when it is looked at
            self._outside.flag(UNKNOWN, UNREADABLE, function)

    def _block(self, statements: Iterable[ast.AST], frame: Frame) -> None:
        for statement in statements:
            self._statement(statement, frame)

    def _statement(self, node: Any, frame: Frame) -> None:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            value = self._value(node.value, frame)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, value, frame)
        elif isinstance(node, ast.AugAssign):
            before, added = self._value(node.target, frame), self._value(node.value, frame)
            self._store(before, node.target, frame)  # an array is changed in place
            self._assign(node.target, join([before, Value(holds=added.holds)]), frame)
        elif isinstance(node, ast.Delete):
            for target in node.targets:
                self._assign(target, Value(), frame)
        elif isinstance(node, _BRANCHING):
            self._branches(node, frame)
        elif isinstance(node, ast.With):
            for item in node.items:
                value = self._data(item.context_expr, frame)
                if item.optional_vars:
                    self._assign(item.optional_vars, value, frame)
            self._block(node.body, frame)
        elif isinstance(node, ast.Return):
            frame.results.append(self._value(node.value, frame))
        elif isinstance(node, ast.FunctionDef) and not node.decorator_list:
            frame.variables[node.name] = of_object(InnerFunction(node, frame))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node, frame)
        elif isinstance(node, (*_HARMLESS, ast.Raise)):
            for child in ast.iter_child_nodes(node):
                self._value(child, frame)
        else:
            self._outside.flag(UNKNOWN, type(node).__name__, frame.function)

    def _branches(self, node: Any, frame: Frame) -> None:
        """Each may or may not run. A loop runs twice, since a round sees what the last one left."""
        is_loop = isinstance(node, ast.While | ast.For)
        bodies = [node.body] * (1 + is_loop) + [[part] for part in getattr(node, "handlers", ())]
        for body in (*bodies, getattr(node, "orelse", ()), getattr(node, "finalbody", ())):
            self._value(getattr(node, "test", None), frame)
            before = dict(frame.variables)
            if isinstance(node, ast.For):
                self._assign(node.target, self._items(node.iter, frame), frame)
            self._block(body, frame)
            frame.variables.update({n: join([v, frame.variables[n]]) for n, v in before.items()})

    def _import(self, node: ast.Import | ast.ImportFrom, frame: Frame) -> None:
        for alias in node.names:
            package = alias.name if alias.asname else alias.name.partition(".")[0]
            module = sys.modules.get(getattr(node, "module", None) or package)
            value = of_object(module)
            if module is None or (isinstance(node, ast.ImportFrom) and node.level):
                self._outside.flag(UNKNOWN, alias.name, frame.function)
                value = Value(is_data=False)
            elif isinstance(node, ast.ImportFrom):
                value = self._attribute(value, alias.name, frame)
            frame.variables[alias.asname or package] = value

    def _assign(self, target: Any, value: Value, frame: Frame) -> None:
        if isinstance(target, ast.Tuple | ast.List | ast.Starred):
            for part in [target.value] if isinstance(target, ast.Starred) else target.elts:
                self._assign(part, value.part, frame)
        elif not isinstance(target, ast.Name):
            self._value(getattr(target, "slice", None), frame)
            self._store(self._value(target.value, frame), target, frame, value)
        elif (owner := frame.owner_of(target.id)) is None:
            self._outside.flag(STATE, target.id, frame.function)
        else:
            kept = [] if owner is frame else [owner.variables[target.id]]
            owner.variables[target.id] = join([*kept, value])

    def _store(self, into: Value, node: ast.AST, frame: Frame, value: Value | None = None) -> None:
        name = name_in(node)
        self._stored |= into.shares
        if into.shares - _ARGUMENT or into.objects:
            self._outside.flag(STATE, min(into.shares - _ARGUMENT, default=name), frame.function)
        root = name.partition(".")[0]
        if value and (owner := frame.owner_of(root)):
            owner.variables[root] = join([owner.variables[root], value.collected])

    def _value(self, node: Any, frame: Frame) -> Value:
        self._nodes += 1
        if self._nodes > MOST_NODES:
            raise TooMuchCode
        if node is None or isinstance(node, ast.Constant):
            return Value()
        if isinstance(node, ast.Name):
            owner = frame.owner_of(node.id)
            return owner.variables[node.id] if owner else self._outside.variable(node.id, frame)
        if isinstance(node, ast.Attribute):
            return self._attribute(self._value(node.value, frame), node.attr, frame)
        if isinstance(node, ast.Call):
            return self._call_in(node, frame)
        if isinstance(node, ast.Subscript):
            index = self._value(node.slice, frame)
            return self._special(self._value(node.value, frame), "__getitem__", [index], frame)
        if isinstance(node, ast.Starred | ast.YieldFrom):
            value = self._items(node.value, frame)
            frame.results += [value.collected] * isinstance(node, ast.YieldFrom)
            return value
        if isinstance(node, ast.Lambda):
            return of_object(InnerFunction(node, frame))
        if isinstance(node, _COMPREHENSIONS):
            return self._comprehension(node, frame)
        if isinstance(node, ast.NamedExpr):
            self._assign(node.target, value := self._value(node.value, frame), frame)
            return value
        children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.JoinedStr | ast.FormattedValue):
            return Value(holds=join(self._data(child, frame) for child in children).holds)
        value = join(self._value(child, frame) for child in children)
        if isinstance(node, ast.Yield):
            frame.results.append(value.collected)
        if isinstance(node, ast.IfExp | ast.BoolOp):
            return value
        return Value() if isinstance(node, ast.Compare) else value.collected

    def _data(self, node: ast.expr, frame: Frame) -> Value:
        """For an operand. An object of the user's would bring code of its own."""
        value = self._value(node, frame)
        if not all(isinstance(found, type) for found in value.objects):
            self._outside.flag(UNKNOWN, name_in(node), frame.function)
        return value

    def _items(self, node: ast.expr, frame: Frame) -> Value:
        return self._special(self._value(node, frame), "__iter__", [], frame).part

    def _special(self, value: Value, method: str, args: list[Value], frame: Frame) -> Value:
        """Indexing, iterating or `len`, which on an object of the user's is a call."""
        if value.is_data:
            return value.part
        return self._call(self._attribute(value, method, frame), args, {}, frame, method)

    def _comprehension(self, node: Any, frame: Frame) -> Value:
        inner = Frame(frame.function, {}, frame, frame.results)
        for part in node.generators:
            items = self._items(part.iter, inner)
            names = (n.id for n in ast.walk(part.target) if isinstance(n, ast.Name))
            inner.variables.update(dict.fromkeys(names, items))
            for condition in part.ifs:
                self._value(condition, inner)
        parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        return join(self._value(part, inner) for part in parts).collected

    def _attribute(self, value: Value, name: str, frame: Frame) -> Value:
        found = [replace(value.part, objects=())] if value.is_data or not value.objects else []
        found = [Value()] if found and name in _ABOUT_AN_ARRAY else found
        for owner in value.objects:
            attribute = self._outside.attribute(owner, name, frame)
            if attribute.objects and isinstance(attribute.objects[0], property):
                getter = self._outside.resolve(name, attribute.objects[0].fget, frame)
                attribute = self._call(getter, [of_object(owner)], {}, frame, name)
            found.append(attribute)
        return join(found)

    def _call_in(self, node: ast.Call, frame: Frame) -> Value:
        args = [self._value(arg, frame) for arg in node.args]
        keywords = {word.arg or ANY: self._value(word.value, frame) for word in node.keywords}
        if any(isinstance(arg, ast.Starred) for arg in node.args):
            keywords[ANY] = join([*args, keywords.get(ANY, Value())])
        if self._makes_seeded_generator(node):
            # Whether that seed follows from the input alone is for the user to say.
            self._outside.flag(UNKNOWN, name_in(node.func), frame.function)
            return Value(is_data=False)
        if args and name_in(node.func).endswith("shuffle"):
            self._stored |= args[0].shares
        if isinstance(node.func, ast.Attribute):
            owner, name = self._value(node.func.value, frame), node.func.attr
            if owner.is_data:
                self._check_mode(node, name, 0, frame)
                return self._call_method(owner, node.func, args, keywords, frame)
            callee = self._attribute(owner, name, frame)
        else:
            callee = self._value(node.func, frame)
        for function in callee.objects:
            self._check_mode(node, name_of(function), 1, frame)
        return self._call(callee, args, keywords, frame, name_in(node.func))

    def _makes_seeded_generator(self, node: ast.Call) -> bool:
        is_seeded = bool(node.args) and ast.unparse(node.args[0]) != "None"
        return is_seeded and name_in(node.func).endswith(_GENERATOR_MAKERS)

    def _check_mode(self, node: ast.Call, name: str, position: int, frame: Frame) -> None:
        modes = [w.value for w in node.keywords if w.arg in ("mode", "mmap_mode")]
        modes += node.args[position : position + 1] if name in libraries.OPENING else []
        for mode in modes if name in (*libraries.OPENING, "load") else ():
            if not (isinstance(mode, ast.Constant) and mode.value in (None, "r", "rb", "rt")):
                self._outside.flag(STATE, name, frame.function)

    def _call_method(
        self, owner: Value, node: ast.Attribute, args: list[Value], keywords: Keywords, frame: Frame
    ) -> Value:
        """Of plain data."""
        kind = UNKNOWN if owner.objects else libraries.risk_of_method(node.attr)
        if kind:
            self._outside.flag(kind, name_in(node), frame.function)
        if node.attr in libraries.CHANGING_IN_PLACE or "inplace" in keywords:
            self._store(owner, node.value, frame, join(args))
        return self._call_library(node.attr, [owner, *args], keywords, frame)

    def _call(
        self, callee: Value, args: list[Value], keywords: Keywords, frame: Frame, name: str
    ) -> Value:
        if callee.is_data:
            self._outside.flag(UNKNOWN, name, frame.function)
        results = [self._call_one(one, args, keywords, frame) for one in callee.objects]
        return join(results or [Value(is_data=False)])

    def _call_one(self, callee: Any, args: list[Value], keywords: Keywords, frame: Frame) -> Value:
        outside, name = self._outside, name_of(callee)
        if isinstance(callee, InnerFunction):
            inner = Frame(callee.frame.function, {}, callee.frame)
            return self._enter(callee.node, inner, args, keywords)
        if outside.is_vouched_for(callee):
            return Value()
        if isinstance(callee, functools.partial):
            given = [self._argument(name, value, frame) for value in callee.args]
            named = {key: self._argument(key, v, frame) for key, v in callee.keywords.items()}
            function = outside.resolve(name, callee.func, frame)
            return self._call(function, [*given, *args], {**named, **keywords}, frame, name)
        if isinstance(callee, MethodType) and isinstance(callee.__func__, FunctionType):
            return self._call_one(
                callee.__func__, [of_object(callee.__self__), *args], keywords, frame
            )
        if isinstance(callee, FunctionType) and is_users_code(callee.__code__):
            return self._call_users(callee, args, keywords)
        if not hasattr(callee, "__name__"):  # an object of the user's
            return self._call(
                self._attribute(of_object(callee), "__call__", frame), args, keywords, frame, name
            )
        if isinstance(callee, ModuleType) or libraries.risk_of(callee):
            outside.flag(UNKNOWN, name, frame.function)  # a class of the user's, as it is made
            return Value(is_data=False)
        if callee is len and args and not args[0].is_data:
            return self._special(args[0], "__len__", [], frame)
        outputs = args[getattr(callee, "nin", len(args)) :]  # those of a ufunc
        outputs += args[:1] if name in libraries.CHANGING_IN_PLACE - {"resize", "add"} else []
        for output in outputs:
            self._store(output, ast.Name(name), frame)
        return self._call_library(name, args, keywords, frame)

    def _call_library(
        self, name: str, args: list[Value], keywords: Keywords, frame: Frame
    ) -> Value:
        self._reads_files |= bool(libraries.READING.search(name))
        for key, value in keywords.items():
            if key in libraries.OUTPUT_KEYWORDS:
                self._store(value, ast.Name(key), frame)
        given = join([*args, *keywords.values()])
        results = [replace(given.part, objects=(), is_data=True)]
        # It may call any function that it is given, with any of its other arguments.
        for function in given.objects if name != "isinstance" else ():
            results.append(self._call_one(function, [], {ANY: results[0]}, frame))
        result = replace(join(results), is_data=True)
        if name in libraries.COPYING:
            return Value(holds=result.holds if name == "copy" else frozenset())
        return result.collected if name in libraries.COLLECTING else result

    def _call_users(self, function: FunctionType, args: list[Value], keywords: Keywords) -> Value:
        node, code = syntax.definition_of(function), function.__code__
        if node is None:
            self._outside.flag(UNKNOWN, "code whose source is not at hand", function)
            return Value(is_data=False)
        lines = range(node.lineno, (node.end_lineno or 0) + 1)
        self._lines.setdefault(code.co_filename, []).append(lines)
        frame = Frame(function, {})
        names = code.co_varnames[: code.co_argcount][::-1]
        defaults = dict(zip(names, (function.__defaults__ or ())[::-1], strict=False))
        for key, value in (defaults | (function.__kwdefaults__ or {})).items():
            frame.variables[key] = self._argument(key, value, frame)
        return self._enter(node, frame, args, keywords)

    def _argument(self, name: str, value: Any, frame: Frame) -> Value:
        """One that was bound beforehand. Whoever gave it may still hold it."""
        found = self._outside.resolve(name, value, frame)
        if found.shares:
            self._outside.flag(CHANGING, name, frame.function)
        return found

    def _enter(
        self, node: syntax.Definition, frame: Frame, args: list[Value], keywords: Keywords
    ) -> Value:
        if node in self._calls:
            return join(args).part  # it calls itself, and is being followed already
        if len(self._calls) > DEEPEST_CALLS:
            raise TooMuchCode
        spec = node.args
        ordered = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
        given = {**keywords, **dict(zip(ordered, args, strict=False))}
        defaults = [*spec.defaults, *spec.kw_defaults] if frame.parent else []
        others = [self._value(default, frame) for default in defaults]
        others += [keywords[ANY].part] if ANY in keywords else []
        for name in syntax.local_names(node):
            frame.variables.setdefault(name, Value(is_data=False))
        for name in (*ordered, *(arg.arg for arg in spec.kwonlyargs)):
            frame.variables[name] = given.get(name) or join([frame.variables[name], *others])
        for rest in filter(None, (spec.vararg, spec.kwarg)):
            frame.variables[rest.arg] = join([*args[len(ordered) :], *keywords.values()]).collected
        self._calls.append(node)
        if isinstance(node, ast.Lambda):
            frame.results.append(self._value(node.body, frame))
        else:
            self._block(node.body, frame)
        self._calls.pop()
        return join(frame.results)


def stand_in(function: Any) -> Any:
    """Makes the first call, and takes the blame under the name of what it calls."""

    def caller() -> None: ...

    caller.__name__ = caller.__qualname__ = name_of(function)
    return caller
