"""Finds the syntax tree of a function, as it was when Python compiled it."""

import ast
import functools
import linecache
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType

from uplift_nb._core import parsing
from uplift_nb._core.source import is_generated

Definition = ast.FunctionDef | ast.Lambda
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def text_of(filename: str) -> str:
    return "".join(linecache.getlines(filename))


@functools.lru_cache(maxsize=256)
def parse(text: str) -> ast.Module:
    """The tree is shared, so copy what is to be changed."""
    return parsing.parse_or_skip(text)


def definition_of(function: FunctionType) -> Definition | None:
    """None if there is no source, or the file has been edited since."""
    code = function.__code__
    return _find_definition(code, text_of(code.co_filename), is_generated(code.co_filename))


@functools.lru_cache(maxsize=256)
def _find_definition(code: CodeType, text: str, is_autographs: bool) -> Definition | None:
    found = {
        ast.dump(node): node
        for node in ast.walk(parse(text))
        if isinstance(node, Definition) and _begins_like(node, code) and _compiles_to(node, code)
    }
    if len(found) != 1:
        return None
    node = found.popitem()[1]
    if is_autographs:
        plain: Definition = _WithoutAutoGraph().visit(_copy(node))
        return plain
    return node


def local_names(scope: ast.AST) -> set[str]:
    """The names that a function binds for itself."""
    bound, declared = set[str](), set[str]()
    for node in own_nodes(scope):
        if isinstance(node, ast.Global | ast.Nonlocal):
            declared.update(node.names)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.add(node.id)
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.alias):
            bound.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            bound.add(node.name)
    return bound - declared


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Without the insides of the functions in it, and the variables of its comprehensions."""
    for node in ast.iter_child_nodes(scope):
        if not (isinstance(scope, ast.comprehension) and node is scope.target):
            yield node
            yield from () if isinstance(node, SCOPES) else own_nodes(node)


def _begins_like(node: Definition, code: CodeType) -> bool:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return first == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name


def _compiles_to(node: Definition, code: CodeType) -> bool:
    """One line may hold several lambdas."""
    outer = f"def _({', '.join(code.co_freevars)}):"
    body = ast.unparse(node).replace("\n", "\n ")
    with suppress(SyntaxError):
        [enclosing] = _inner(parsing.compile_quietly(f"{outer}\n {body}"))
        return any(_names(inner) == _names(code) for inner in _inner(enclosing))
    return False


def _inner(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _names(code: CodeType) -> set[object]:
    """Its names and numbers. The bytecode itself depends on what else was compiled with it."""
    numbers = [constant for constant in code.co_consts if isinstance(constant, int | float)]
    own = {*code.co_names, *code.co_varnames, *code.co_freevars, *numbers}
    return own.union(*map(_names, _inner(code)))


def _copy(node: Definition) -> ast.AST:
    [statement] = parsing.parse(ast.unparse(node)).body
    return statement.value if isinstance(statement, ast.Expr) else statement


class _WithoutAutoGraph(ast.NodeTransformer):
    """AutoGraph rewrites a Python function that is defined inside a traced one. This undoes it."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [d for d in node.decorator_list if "ag__" not in ast.unparse(d)]
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if name in ("ag__.ld", "ag__.autograph_artifact") or name.startswith("fscope"):
            return node.args[0]
        if name == "ag__.converted_call":
            function, args, keywords = node.args[:3]
            given: list[ast.expr] = getattr(args, "elts", [ast.Starred(args, ast.Load())])
            if isinstance(keywords, ast.Call) and ast.unparse(keywords.func) == "dict":
                return ast.Call(function, given, keywords.keywords)
            return ast.Call(function, given, [])
        if name.startswith("ag__."):
            # The other operators only call the functions that they are given, as `map` does.
            kept = [a for a in node.args if not ast.unparse(a).startswith(("ag__", "set_state"))]
            return ast.Call(ast.Name("map", ast.Load()), kept, [])
        return node
