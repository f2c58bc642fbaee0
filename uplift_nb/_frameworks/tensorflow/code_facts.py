"""What TensorFlow's Python objects hold. Nothing here imports TensorFlow."""

import sys
from typing import Any

from uplift_nb._core.source import is_users_code, module_of
from uplift_nb._experiments.facts import CodeFacts

# Layers keep their lists of weights in the wrappers of these modules.
_HOLDERS = ("data_structures", "object_identity", "autotrackable", "checkpoint")


def is_dataset(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return bool(tf and isinstance(value, tf.data.Dataset))


def is_variable_or_graph(value: Any) -> bool:
    return any(k.__name__.endswith(("Variable", "Tensor", "Function")) for k in type(value).__mro__)


def _is_inert(value: Any) -> bool:
    is_holder = any(word in module_of(kind) for kind in type(value).__mro__ for word in _HOLDERS)
    is_data = "tensorflow.python.data." in module_of(type(value))
    return is_variable_or_graph(value) or is_data or not is_holder


def _unwrap(function: Any) -> Any | None:
    if module_of(type(function)).startswith("tensorflow"):
        return getattr(function, "_python_function", getattr(function, "_func", None))
    code = getattr(function, "__code__", None)
    is_converted = code and "autograph" in code.co_filename and not is_users_code(code)
    return getattr(function, "__wrapped__", None) if is_converted else None


CODE_FACTS = CodeFacts(
    packages=("tensorflow",),
    is_inert=_is_inert,
    wrapper_attributes=("_python_function", "_func", "_generator"),
    unwrap=_unwrap,
    unsaved_classes=("MutableHashTable", "DenseHashTable"),
    callers=("tensorflow.python.ops.script_ops",),
)
