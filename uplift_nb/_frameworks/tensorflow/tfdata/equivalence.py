"""Tells whether two pipelines, or two traces of a function, are made of the same things."""

import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from uplift_nb._frameworks.tensorflow.graph_facts import nodes_in
from uplift_nb._frameworks.tensorflow.tfdata.effects import python_functions
from uplift_nb._frameworks.tensorflow.tfdata.elements import are_identical
from uplift_nb._frameworks.tensorflow.tfdata.tree import Node, is_function

# These differ from one trace to the next, or with the size of a batch.
_INCIDENTAL = ("token", "shape", "output_shapes", "metadata")


def is_same_pipeline(ours: Node, theirs: Node) -> bool:
    if ours.original is theirs.original:
        return True
    return (
        (ours.method, len(ours.inputs)) == (theirs.method, len(theirs.inputs))
        and ours.original.element_spec == theirs.original.element_spec
        and _is_same(ours.args, theirs.args)
        and (ours.method not in ("source", "opaque") or _is_same_source(ours, theirs))
        and all(map(is_same_pipeline, ours.inputs, theirs.inputs))
    )


def is_same_function(ours: Any, theirs: Any) -> bool:
    """A new trace takes the values that names have now, which may not be those of the old one."""
    if ours is theirs:
        return True
    captured = [wrapper.function.captured_inputs for wrapper in (ours, theirs)]
    called = [[_identity(f) for f in python_functions(wrapper)] for wrapper in (ours, theirs)]
    return _ops_of(ours) == _ops_of(theirs) and called[0] == called[1] and _is_same(*captured)


def _identity(function: Any) -> Any:
    """One that is defined inside the traced function is made anew by each trace."""
    cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    plain = [value for value in cells if isinstance(value, int | float | str)]
    return getattr(function, "__code__", function), id(getattr(function, "__self__", None)), plain


def _ops_of(wrapper: Any) -> list[Any]:
    def gist(kind: str, node: Any) -> Any:
        attributes = getattr(node, "node_def", node).attr
        settings = {
            key: value.SerializeToString(deterministic=True)
            for key, value in attributes.items()
            if key[0] != "_" and key not in _INCIDENTAL and not (value.func.name or value.list.func)
        }
        # An inner function, and each call of it, has a serial number in its name.
        return re.sub(r"_\d+$", "", kind), settings

    return [gist(kind, node) for kind, _, node in nodes_in(wrapper.function.graph)]


def _is_same_source(ours: Node, theirs: Node) -> bool:
    def settings(node: Node) -> dict[str, Any]:
        own = vars(node.original).items()
        return {k: v for k, v in own if k in ("_tensors", "_start", "_stop", "_step", "_filenames")}

    is_same_kind = type(ours.original) is type(theirs.original)
    return is_same_kind and _is_same(settings(ours), settings(theirs))


def _is_same(ours: Any, theirs: Any) -> bool:
    if ours is theirs:
        return True
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        return ours.keys() == theirs.keys() and all(_is_same(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    if isinstance(ours, tf.Tensor):
        return ours.dtype not in (tf.resource, tf.variant) and are_identical(ours, theirs)
    return is_same_function(ours, theirs) if is_function(ours) else bool(ours == theirs)
