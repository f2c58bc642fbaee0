"""Finds text that, in the user's namespace, stands for a given object. None if there is none."""

import ast
import builtins
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.util import nest

from uplift_nb._experiments.borrowing.reachable import instructions
from uplift_nb._experiments.purity import syntax
from uplift_nb._frameworks.tensorflow.tfdata.describe import origin_of

LONGEST_LITERAL = 200


class Names:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.namespace = namespace

    def of(self, value: Any) -> str | None:
        return next((name for name, other in self._visible() if other is value), None)

    def function(self, function: Any) -> str | None:
        if name := self.of(function):
            return name
        if isinstance(function, MethodType):
            owner = self.of(function.__self__)
            return owner and f"{owner}.{function.__name__}"
        if type(function) is functools.partial and "functools" in self.namespace:
            parts = [self.function(function.func), *map(self._plain, function.args)]
            keywords = {key: self._plain(value) for key, value in function.keywords.items()}
            if None not in (*parts, *keywords.values()):
                words = [*map(str, parts), *(f"{key}={text}" for key, text in keywords.items())]
                return f"functools.partial({', '.join(words)})"
        if isinstance(function, FunctionType) and function.__name__ == "<lambda>":
            return self._lambda(function)
        name = getattr(function, "__name__", "")
        for path in (f"tf.data.{name}", f"tf.io.{name}"):
            if (
                functools.reduce(lambda m, k: getattr(m, k, None), path.split(".")[1:], tf)
                is function
            ):
                return path
        return None

    def data(self, tensor: Any) -> str | None:
        """A name that holds these very values, or else the values if they are few."""
        if name := next((k for k, value in self._visible() if _holds(value, tensor)), None):
            return name
        if tensor.dtype == tf.string and tensor.shape.rank == 1 and len(tensor) <= 16:
            with suppress(UnicodeDecodeError):
                texts = [item.decode() for item in tensor.numpy()]
                words = [self._holding(text) or repr(text) for text in texts]
                if sum(map(len, words)) <= LONGEST_LITERAL:
                    return f"[{', '.join(words)}]"
        return None

    def structure(self, spec: Any, tensors: Sequence[Any]) -> str | None:
        """A name for a whole tuple or dict of such data."""
        for name, value in self._visible():
            if (
                type(value) in (tuple, dict)
                and type(value) is type(spec)
                and len(value) == len(spec)
            ):
                with suppress(TypeError, ValueError):
                    if all(map(_holds, nest.flatten_up_to(spec, value), tensors)):
                        return name
        return None

    def call(self, dataset: Any) -> str | None:
        """The call that made a source, as it was written, if its names still mean the same."""
        origin = origin_of(dataset)
        if origin is None:
            return None
        calls = calls_at(origin)
        if len(calls) != 1:
            return None
        inner = [n for n in ast.walk(calls[0]) if isinstance(n, ast.Call) and n is not calls[0]]
        # Another call inside it may give something else this time. Those that join paths do not.
        if any(ast.unparse(n.func) not in ("str", "os.path.join") for n in inner):
            return None
        names = {n.id for n in ast.walk(calls[0]) if isinstance(n, ast.Name)} - {"str"}
        is_same = all(
            n in self.namespace and id(self.namespace[n]) == origin.ids.get(n) for n in names
        )
        return ast.unparse(calls[0]) if is_same else None

    def unused(self, name: str, taken: set[str]) -> str:
        numbered = (name if n == 1 else f"{name}_{n}" for n in range(1, 10_000))
        used = {*self.namespace, *taken, *vars(builtins)}
        return next(n for n in numbered if n not in used)

    def _visible(self) -> Iterator[tuple[str, Any]]:
        return ((k, v) for k, v in self.namespace.items() if k.isidentifier() and k[0] != "_")

    def _holding(self, text: str) -> str | None:
        return next((k for k, v in self._visible() if type(v) is str and v == text), None)

    def _plain(self, value: Any) -> str | None:
        return repr(value) if type(value) in (int, str, bool) or value is None else self.of(value)

    def _lambda(self, function: FunctionType) -> str | None:
        code = function.__code__
        needed = dict(inspect.getclosurevars(function).nonlocals)
        for step in instructions(code):
            if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                needed[step.argval] = function.__globals__[step.argval]
            elif step.opname == "LOAD_GLOBAL" and not hasattr(builtins, step.argval):
                return None
        # The code begins by importing `tf`.
        scope = {**self.namespace, "tf": tf}
        if function.__defaults__ or any(
            k not in scope or scope[k] is not v for k, v in needed.items()
        ):
            return None
        written = syntax.definition_of(function)
        return ast.unparse(written) if written else None


def calls_at(origin: Any) -> list[ast.Call]:
    """Those in the source that may have made a dataset."""
    return [
        node
        for node in _nodes(origin.site.code.co_filename)
        if isinstance(node, ast.Call)
        and node.lineno <= (origin.written_at.line or 0) <= (node.end_lineno or 0)
        and getattr(node.func, "attr", getattr(node.func, "id", "")) == origin.entry
    ]


def _holds(value: Any, tensor: Any) -> bool:
    if type(value).__name__ in ("ndarray", "list", "EagerTensor", "Series", "DataFrame"):
        with suppress(Exception):  # a list may hold anything
            if len(value) == len(tensor):
                other = tf.convert_to_tensor(value)
                return bool(other.dtype == tensor.dtype and np.array_equal(other, tensor))
    return False


def _nodes(filename: str) -> Iterator[ast.AST]:
    return ast.walk(syntax.parse(syntax.text_of(filename)))
