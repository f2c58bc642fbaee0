"""Reads the arguments of a jitted call: which is the batch, and what made it compile again."""

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import nan, prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uplift_nb._core.measurements import CompileCause
from uplift_nb._core.source import module_of
from uplift_nb._recorder.patching import Args


class Batch(NamedTuple):
    """Where a call's examples are."""

    path: tuple[Any, ...] = ()  # from (args, kwargs); empty where an object hides the way
    axes: int = 1  # two under `pmap`, whose first is that of the devices
    first_size: float = nan
    state_size: float = 0.0  # the numbers in the arguments that come back among the results

    def count_examples(self, args: Args, kwargs: dict[str, Any]) -> float:
        part: Any = (args, kwargs)
        try:
            for key in self.path:
                part = part[key]
            shape: tuple[int, ...] = part.shape
            return shape[0] if self.axes == 1 else prod(shape[:2])
        except (LookupError, TypeError, AttributeError):
            return self.first_size


class _Argument(NamedTuple):
    text: str  # an array's type and shape, or a Python value's type. Never the value: it is saved
    kind: str  # "array", "static" or "structure"
    fingerprint: int = 0


Signature = Mapping[str, _Argument]
Arrays = weakref.WeakValueDictionary[int, Any]  # by their ids


def is_float(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.inexact)


def is_data(value: Any) -> bool:
    """An array with an axis, that is no random key."""
    if not (isinstance(value, jax.Array | np.ndarray) and value.ndim):
        return False
    is_raw_key = value.dtype == np.uint32 and value.shape[-1] == 2
    return not (is_raw_key or jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


def refer_to(tree: Any) -> Arrays:
    return Arrays({id(leaf): leaf for leaf in filter(is_data, jax.tree.leaves(tree))})


def find_batch(function: Any, args: Args, kwargs: dict[str, Any], result: Any) -> Batch:
    """Parameters come back, or their gradients. Of the rest, NumPy's and the last are likely."""
    returned = Counter(leaf.shape for leaf in jax.tree.leaves(result) if is_data(leaf))
    inner = getattr(function, "_fun", None)
    axes = (
        2 if type(function).__name__ == "PmapFunction" or module_of(inner) == "jax._src.pmap" else 1
    )
    candidates, state_size = [], 0
    for path, argument in (
        *(((0, n), value) for n, value in enumerate(args)),
        *(((1, name), value) for name, value in kwargs.items()),
    ):
        leaves = [
            (keys, leaf) for keys, leaf in jax.tree.leaves_with_path(argument) if is_data(leaf)
        ]
        shapes = Counter(leaf.shape for _, leaf in leaves)
        is_numpy = any(isinstance(leaf, np.ndarray) for _, leaf in leaves)
        if not leaves:
            continue
        if shapes <= returned and not is_numpy:
            returned -= shapes
            state_size += sum(leaf.size for _, leaf in leaves)
        elif len({shape[:axes] for shape in shapes}) == 1:
            keys, leaf = leaves[0]
            way = (*path, *(getattr(key, "idx", getattr(key, "key", None)) for key in keys))
            is_plain = _has_plain_way(argument, way[2:])
            candidates.append((is_numpy, way if is_plain else (), prod(leaf.shape[:axes])))
    if not candidates:
        return Batch(state_size=state_size)
    _, way, size = max(reversed(candidates), key=lambda candidate: candidate[0])
    return Batch(way, axes, float(size), state_size)


def _has_plain_way(part: Any, keys: tuple[Any, ...]) -> bool:
    """Indexing any other object would run the user's code."""
    for key in keys:
        if type(part) not in (tuple, list, dict):
            return False
        part = part[key]
    return True


def read_signature(function: Any, args: Args, kwargs: dict[str, Any]) -> Signature:
    options = getattr(function, "_jit_info", None)
    parameters = getattr(getattr(options, "fun_signature", None), "parameters", {})
    names = [name for name, each in parameters.items() if each.kind < each.VAR_POSITIONAL]
    names += [f"args[{n}]" for n in range(len(names), len(args))]
    static = (
        {*options.static_argnames, *(names[n] for n in options.static_argnums if n < len(args))}
        if options
        else ()
    )
    signature: dict[str, _Argument] = {}
    for name, value in (*zip(names, args, strict=False), *kwargs.items()):
        if name in static:
            signature[name] = _Argument(type(value).__name__, "static", _fingerprint(value))
        else:
            signature |= _read_tree(name, value)
    return signature


def _read_tree(name: str, value: Any) -> Iterator[tuple[str, _Argument]]:
    leaves, structure = jax.tree.flatten_with_path(value)
    # The hash of a structure leaves out the static fields of its nodes.
    yield f"{name} ", _Argument("", "structure", hash(str(structure)))
    for keys, leaf in leaves:
        text = type(leaf).__name__
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
            text = f"{'weak ' * getattr(leaf, 'weak_type', False)}{leaf.dtype} {leaf.shape}"
        yield name + jax.tree_util.keystr(keys), _Argument(text, "array")


def _fingerprint(value: Any) -> int:
    with suppress(TypeError):  # JAX has told the user so
        return hash(value)
    return 0


def find_change(
    before: Signature, now: Signature, *, is_remade: bool
) -> tuple[CompileCause, str, str | None]:
    """Why a function compiled again: the cause, the same in words, and the argument."""
    if is_remade:
        return "recreated", "it is jitted anew, and JAX knows a function by its identity", None
    for key, new in now.items():
        name, old = key.strip(), before.get(key)
        if old == new:
            continue
        if new.kind == "static":
            return "value", f"the static argument `{name}`, a Python {new.text}, changed", name
        if old is None or new.kind == "structure":
            return "value", f"`{name}` changed in its structure or in a static field", None
        return "shape", f"`{name}` changed from {old.text} to {new.text}", name
    return "shape", "its inputs moved to other devices, or JAX's caches were cleared", None
