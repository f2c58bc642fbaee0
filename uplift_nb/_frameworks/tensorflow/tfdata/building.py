"""Makes a dataset from a tree. It shares no shuffle order and no cache with the user's."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import structured_function
from tensorflow.python.data.util import nest

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.source import module_of
from uplift_nb._frameworks.tensorflow.tfdata.tree import READERS, Node, is_function
from uplift_nb._recorder.patching import Function, Patches

_STATEFUL = ("shuffle", "cache", "random")
INSTEAD = (
    "Pass a dataset without it, such as `tf.data.Dataset.load` of a saved copy, or one whose "
    "`shuffle` and `cache` come after it."
)

# For a map's function: its traces for other inputs. What was checked is then what is used.
_retraced: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()
_ours: "weakref.WeakSet[Any]" = weakref.WeakSet()


def build(node: Node) -> Any:
    with _traces_reused():
        dataset = _build(node)
    if dataset is not node.original:
        _ours.add(dataset)
    return dataset


def is_ours(dataset: Any) -> bool:
    """Whether `build` made it, and not the user's code."""
    return dataset in _ours


def needs_building(node: Node) -> bool:
    return any(part.is_changed or part.method in _STATEFUL for part in node.walk())


def _build(node: Node) -> Any:
    if not (node.is_changed or needs_building(node)):
        return node.original
    if node.method == "opaque":
        raise UpliftError(f"The pipeline cannot be rebuilt around its `{node.label}`. {INSTEAD}")
    inputs = [_build(source) for source in node.inputs]
    args = {key: _fitted(value, node, inputs) for key, value in node.args.items()}
    args.pop("warm", None)  # says only how a cache is to be measured
    if node.method in READERS:
        return getattr(tf.data, node.method)(inputs[0], **args)
    if node.method == "zip":
        return tf.data.Dataset.zip(nest.pack_sequence_as(node.original._datasets, inputs))
    if node.method == "choose_from_datasets":
        return tf.data.Dataset.choose_from_datasets(inputs[1:], inputs[0], **args)
    if node.method == "random":
        return tf.data.Dataset.random(**args)
    if node.method == "assert_cardinality":
        return inputs[0].apply(tf.data.experimental.assert_cardinality(*args.values()))
    if node.method == "with_options":
        return inputs[0].with_options(_options(inputs[0], args))
    dataset = getattr(inputs[0], node.method)(*inputs[1:], **args)
    if (
        node.method == "map"
        and is_function(node.args["map_func"])
        and not is_function(args["map_func"])
    ):
        _retraced.setdefault(node.args["map_func"], {})[_key(inputs[0])] = dataset._map_func
    return dataset


def _key(dataset: Any) -> str:
    return repr(dataset.element_spec)


def _options(dataset: Any, args: dict[str, Any]) -> Any:
    """Beside `options`, the keys are paths such as "threading.private_threadpool_size"."""
    options = tf.data.Options().merge(args.pop("options", tf.data.Options()))
    for path, value in args.items():
        group, _, name = path.rpartition(".")
        owner = copy.copy(getattr(options, group)) if group else options
        owner._set_mutable(True)
        setattr(owner, name, value)
        if group:
            setattr(options, group, owner)
    return options


def _fitted(value: Any, node: Node, inputs: list[Any]) -> Any:
    """Tracing again would pick up names that have changed since, so it is a last resort."""
    if not is_function(value):
        return value
    before, now = (nest.flatten(d.element_spec) for d in (node.original._inputs()[0], inputs[0]))
    fits = all(new.is_subtype_of(old) for old, new in zip(before, now, strict=True))
    return value if fits else _retraced.get(value, {}).get(_key(inputs[0]), value._func)


@contextmanager
def _traces_reused() -> Iterator[None]:
    """Lets tf.data's methods take a function that it has traced already."""

    def reusing(trace: Function) -> Callable[..., Any]:
        def wrapper(func: Any, *args: Any, **kwargs: Any) -> Any:
            traced = func if is_function(func) else _wrapped_by(func)
            return traced or trace(func, *args, **kwargs)

        return wrapper

    with Patches() as patches:
        patches.wrap(structured_function, "StructuredFunctionWrapper", reusing)
        yield


def _wrapped_by(func: Any) -> Any:
    """`group_by_window` puts an adapter around two of its functions. The traces hold theirs."""
    cells = getattr(func, "__closure__", None) or ()
    is_adapter = module_of(func).endswith("group_by_window_op")
    found = (c.cell_contents for c in cells if is_adapter and is_function(c.cell_contents))
    return next(found, None)
