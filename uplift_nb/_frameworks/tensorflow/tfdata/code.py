"""Writes a tuned pipeline as code that runs where `tune` was called."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import nest

from uplift_nb._frameworks.tensorflow.tfdata.describe import origin_of
from uplift_nb._frameworks.tensorflow.tfdata.names import Names
from uplift_nb._frameworks.tensorflow.tfdata.orders import has_seeded_order
from uplift_nb._frameworks.tensorflow.tfdata.reading import class_name
from uplift_nb._frameworks.tensorflow.tfdata.tree import AUTOTUNE, READERS, Node, is_function

_DIGS = "# Parts that have no name here are taken from"
# The first argument of each method, which is written without its name.
_POSITIONAL = (
    *("map_func", "predicate", "batch_size", "buffer_size", "count", "filename", "size"),
    *("key_func", "start"),
)
_MAY_AUTOTUNE = ("buffer_size", "num_parallel_calls", "num_parallel_reads")


class _Unnamed(Exception):
    """Some part has no name in the user's namespace."""


def versions(tree: Node, original: Any, namespace: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The code and the name that it assigns to. A later version takes more from the dataset."""
    for trusts_names in (True, False):
        yield _Writer(tree, original, Names(namespace), trusts_names=trusts_names).statement(tree)


def digs(text: str) -> bool:
    """Whether it takes parts out of the user's dataset, through private attributes."""
    return _DIGS in text


def in_words(changes: Sequence[str]) -> str:
    lines = [
        "No code is given: run here, it would not give the same data, as when a name that one",
        "of your functions reads has changed. Train on `tuning.dataset`, or make these changes",
        "where the pipeline is built:",
        *(f"- {change}" for change in changes),
    ]
    return "".join(f"# {line}\n" for line in lines)


class _Writer:
    def __init__(self, tree: Node, original: Any, names: Names, *, trusts_names: bool) -> None:
        """Without `trusts_names`, no source is made again, from a call or from named data."""
        self._trusts_names = trusts_names
        # A stage that is used by its name goes on from the user's count of passes, and a copy
        # starts anew. Seeded orders may have to stay in step, so of several, all are copied.
        self._must_copy_orders = sum(map(has_seeded_order, tree.walk())) > 1
        self._names = names
        self._original = original
        self._name = names.of(original)
        self._before: list[str] = []
        self._taken: set[str] = set()
        self._digs = False  # some part is taken out of the user's dataset

    def statement(self, tree: Node) -> tuple[str, str]:
        lines = self._chain(tree, may_dig=True)
        head = ["import tensorflow as tf", ""]
        target = self._name or self._names.unused("tuned", self._taken)
        if self._digs:
            # With a name of its own, the code gives the same when it is run twice.
            target = self._names.unused(f"tuned_{self._name or 'dataset'}", self._taken)
            head.append(f"{_DIGS} `{self._root}`.")
            head += [] if self._name else ["# Set that name to the dataset that you trained on."]
        body = [f"{target} = (", *(f"    {line}" for line in lines), ")"]
        return "\n".join([*head, *self._before, *body, ""]), target

    @property
    def _root(self) -> str:
        return self._name or self._names.unused("dataset", set())

    def _chain(self, node: Node, *, may_dig: bool) -> list[str]:
        has_order = any(map(has_seeded_order, node.walk()))
        if node.is_changed:
            return self._call(node, may_dig=may_dig)
        name = self._names.of(node.original)
        if name and not has_order:
            return [name]
        origin = origin_of(node.original)
        is_helper = origin is not None and not hasattr(node.original, origin.entry)
        is_helper |= origin is not None and origin.entry == "list_files"
        if is_helper and self._trusts_names and (text := self._names.call(node.original)):
            return [text]
        if has_order and (self._must_copy_orders or not name):
            return self._call(node, may_dig=may_dig)
        mark = len(self._before)
        try:
            # It is better to show the user's own functions, and dig only for what feeds them.
            is_named = not name and any(self._names.function(f._func) for f in node.functions)
            return self._call(node, may_dig=may_dig and is_named and bool(node.inputs))
        except _Unnamed:
            del self._before[mark:]
            if not (may_dig or name):
                raise
        return [name or self._bound("source", self._dug(node.original))]

    def _call(self, node: Node, *, may_dig: bool) -> list[str]:
        if node.method in ("source", "from_generator", "pinned", "opaque"):
            return [self._source(node)]
        if node.method == "with_options":
            return [
                *self._chain(node.inputs[0], may_dig=may_dig),
                f".with_options({self._options(node)})",
            ]
        words = [
            self._argument(node, key, value, may_dig=may_dig) for key, value in node.args.items()
        ]
        if node.method in READERS and self._trusts_names and (files := self._files(node.inputs[0])):
            return [f"tf.data.{node.method}({', '.join([files, *words])})"]
        inputs = [self._chain(source, may_dig=may_dig) for source in node.inputs]
        flat = ["".join(lines) for lines in inputs]
        if node.method in READERS:
            return [f"tf.data.{node.method}({', '.join([*flat, *words])})"]
        if node.method == "zip":
            packed = nest.pack_sequence_as(node.original._datasets, flat)
            if type(packed) is tuple and all(type(part) is str for part in packed):
                return ["tf.data.Dataset.zip((", *(f"    {part}," for part in packed), "))"]
            return [f"tf.data.Dataset.zip({_nested(packed, str)})"]
        if node.method == "choose_from_datasets":
            words = [f"[{', '.join(flat[1:])}]", flat[0], *words]
        if node.method in ("choose_from_datasets", "random"):
            return [f"tf.data.Dataset.{node.method}({', '.join(words)})"]
        if node.method == "assert_cardinality":
            return [*inputs[0], f".apply(tf.data.experimental.assert_cardinality({words[0]}))"]
        return [*inputs[0], f".{node.method}({', '.join([*flat[1:], *words])})"]

    def _argument(self, node: Node, key: str, value: Any, *, may_dig: bool) -> str:
        if is_function(value):
            text = self._names.function(value._func)
            if text is None and not may_dig:
                raise _Unnamed
            if text is None:
                name = getattr(value._func, "__name__", "")
                path = f"{self._dug(node.original)}._{key}._func"
                text = self._bound(name if name.isidentifier() else key, path)
        else:
            text = spell_argument(key, value)
        is_first = (
            key == next(iter(node.args)) and key in _POSITIONAL and node.method not in READERS
        )
        return text if is_first else f"{key}={text}"

    def _files(self, node: Node) -> str | None:
        is_list = node.method == "source" and class_name(node.original) == "TensorSlice"
        return self._names.data(node.original._tensors[0]) if is_list else None

    def _source(self, node: Node) -> str:
        if not self._trusts_names:
            raise _Unnamed
        dataset, kind = node.original, class_name(node.original)
        specs = nest.flatten(dataset.element_spec)
        is_dense = all(type(spec) is tf.TensorSpec for spec in specs)
        if kind == "Range":
            bounds = [int(dataset._start), int(dataset._stop), int(dataset._step)]
            words = [str(n) for n in (bounds[1:2] if bounds[::2] == [0, 1] else bounds)]
            words += (
                [] if specs[0].dtype == tf.int64 else [f"output_type={_literal(specs[0].dtype)}"]
            )
            return f"tf.data.Dataset.range({', '.join(words)})"
        if kind == "TensorSlice" and is_dense:
            if name := self._names.structure(dataset.element_spec, dataset._tensors):
                return f"tf.data.Dataset.from_tensor_slices({name})"
            parts = [self._names.data(tensor) for tensor in dataset._tensors]
            if None not in parts:
                packed = nest.pack_sequence_as(dataset.element_spec, parts)
                return f"tf.data.Dataset.from_tensor_slices({_nested(packed, str)})"
        if node.method == "from_generator" and is_dense and (name := self._generator(node)):
            signature = _nested(dataset.element_spec, _literal)
            return f"tf.data.Dataset.from_generator({name}, output_signature={signature})"
        if not node.inputs and node.method != "pinned" and (text := self._names.call(dataset)):
            return text
        raise _Unnamed

    def _generator(self, node: Node) -> str | None:
        def closure(function: Any) -> dict[str, Any]:
            cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
            return {name: cell.cell_contents for name, cell in cells}

        with suppress(KeyError, AttributeError):
            starting = closure(closure(node.functions[0]._func)["get_iterator_id_fn"])
            if not starting["args"]:
                return self._names.function(starting["generator_state"]._generator)
        return None

    def _options(self, node: Node) -> str:
        name = self._bound("options", "tf.data.Options()")
        settings = dict(_settings(node.args["options"])) if "options" in node.args else {}
        settings |= {key: value for key, value in node.args.items() if key != "options"}
        self._before += [f"{name}.{path} = {_literal(value)}" for path, value in settings.items()]
        return name

    def _bound(self, wish: str, text: str) -> str:
        """Gives `text` a line and a name of its own, so that the pipeline reads as the user's."""
        name = self._names.unused(wish, self._taken)
        self._taken.add(name)
        self._before.append(f"{name} = {text}")
        return name

    def _dug(self, dataset: Any) -> str:
        self._digs = True
        return self._names.of(dataset) or self._root + next(_paths(self._original, dataset))


def spell_argument(key: str, value: Any) -> str:
    """Any but a function."""
    if key in _MAY_AUTOTUNE and value == AUTOTUNE:
        return "tf.data.AUTOTUNE"
    if key == "padded_shapes":
        return _nested(value, lambda shape: [n if n >= 0 else None for n in shape.numpy().tolist()])
    return _nested(value, _literal)


def _paths(start: Any, goal: Any) -> Iterator[str]:
    if start is goal:
        yield ""
    steps = {
        f".{key}": getattr(start, key, None) for key in ("_input_dataset", "_filenames", "_dataset")
    }
    steps = {path: step for path, step in steps.items() if isinstance(step, tf.data.Dataset)}
    if len(start._inputs()) > 1 or not steps:
        steps = {f"._inputs()[{index}]": step for index, step in enumerate(start._inputs())}
    for path, step in steps.items():
        yield from (path + rest for rest in _paths(step, goal))


def _settings(options: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in options._options.items():
        if hasattr(value, "_options"):
            yield from _settings(value, f"{prefix}{key}.")
        elif value != getattr(type(options)(), key) and key != "framework_type":
            yield prefix + key, value


def _nested(value: Any, leaf: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{k!r}: {_nested(v, leaf)}" for k, v in value.items()) + "}"
    if isinstance(value, tuple):
        if hasattr(value, "_fields"):
            return f"{type(value).__name__}({', '.join(_nested(part, leaf) for part in value)})"
        return f"({', '.join(_nested(part, leaf) for part in value)}{',' * (len(value) == 1)})"
    return str(leaf(value))


def _literal(value: Any) -> str:
    if isinstance(value, tf.DType):
        return f"tf.{value.name}"
    if isinstance(value, tf.TensorSpec):
        shape = None if value.shape.rank is None else tuple(value.shape)
        return f"tf.TensorSpec({shape}, {_literal(value.dtype)})"
    if isinstance(value, tf.Tensor):
        plain = value.numpy()
        text = repr(plain if isinstance(plain, bytes) else plain.tolist())
        if value.dtype.is_floating:
            text = text.replace("inf", 'float("inf")').replace("nan", 'float("nan")')
        return f"tf.constant({text}, {_literal(value.dtype)})"
    if isinstance(value, enum.Enum):
        return f"tf.data.experimental.{type(value).__name__}.{value.name}"
    return repr(value)
