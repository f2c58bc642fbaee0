"""Describes a layer of Keras 3 or of tf-keras."""

import inspect
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from uplift_nb._core.capture import Layer
from uplift_nb._core.source import Source, is_user_file, source_of
from uplift_nb._frameworks.keras_layers import is_a, is_keras, unfused_by
from uplift_nb._frameworks.user_functions import user_source


def described(layer: Any, parent: int | None, inputs: Any) -> Layer:
    shapes = [value.shape for value in tf.nest.flatten(inputs) if tf.is_tensor(value)]
    return Layer(
        name=layer.name,
        kind=type(layer).__name__,
        parent=parent,
        source=_source(layer),
        shape=tuple(shapes[0]) if shapes and shapes[0].rank is not None else (),
        has_weights=bool(layer.weights),
        is_model=is_a(layer, "Model"),
        unfused_by=unfused_by(layer),
    )


def is_part_of(layer: Any, parent: Any) -> bool:
    """Keras builds some layers from others, as attention from projections. Those count as one."""
    return _is_built_in(parent) and _is_built_in(layer) and not is_a(parent, "Model")


def variables_of(layer: Any) -> Iterator[Any]:
    """In each form in which an optimizer may be given them."""
    for weight in layer.weights:
        inner = getattr(weight, "_value", weight)
        yield from (weight, inner, *getattr(inner, "_values", ()))


def _is_built_in(layer: Any) -> bool:
    return is_keras(type(layer)) and not is_a(layer, "Lambda")


def _source(layer: Any) -> Source:
    if is_a(layer, "Lambda"):
        return user_source(layer.function) or Source()
    call = inspect.getattr_static(type(layer), "call")
    code = getattr(inspect.unwrap(getattr(call, "python_function", call)), "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return Source()
    return source_of(code, function=f"{type(layer).__qualname__}.call")
