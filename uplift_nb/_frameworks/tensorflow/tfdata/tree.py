"""A pipeline as a tree of the calls that make it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from uplift_nb._frameworks.tensorflow.tfdata.effects import Effects, effects_of, python_functions
from uplift_nb._frameworks.tensorflow.tfdata.stage_functions import read_function

AUTOTUNE = -1
BATCHES = ("batch", "padded_batch", "ragged_batch")
READERS = ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset")
WORKING = ("map", "filter", "interleave", "flat_map", "from_generator", "opaque", *READERS)
# These hand on their input's elements unchanged.
PASSING = ("cache", "prefetch", "repeat", "shuffle", "skip", "take", "shard", "with_options")


@dataclass(frozen=True, eq=False)
class Node:
    """One call. `method` is that of `tf.data.Dataset`, or one of these:

    - "source": a dataset with no inputs, which is used as it is
    - "from_generator": the same, for a generator
    - "opaque": a stage that cannot be made again
    - "pinned": a stage, with all its inputs in the argument `tree`, that is not to be changed
    """

    method: str
    inputs: tuple["Node", ...] = ()
    args: Mapping[str, Any] = field(default_factory=dict)  # functions as tf.data has traced them
    original: Any = None  # the user's dataset that it was read from; None if we added it
    is_changed: bool = False

    def with_args(self, **args: Any) -> "Node":
        """An argument of None is taken away."""
        merged = {key: value for key, value in {**self.args, **args}.items() if value is not None}
        is_same = all(self.args.get(key) == value for key, value in args.items())
        return self if is_same else replace(self, args=merged, is_changed=True)

    def on(self, *inputs: "Node") -> "Node":
        return self if inputs == self.inputs else replace(self, inputs=inputs, is_changed=True)

    def then(self, method: str, **args: Any) -> "Node":
        return Node(method, (self,), args, is_changed=True)

    def walk(self) -> Iterator["Node"]:
        """Itself and all that feeds it, sources first."""
        backward, waiting = [], [self]
        while waiting:
            backward.append(waiting.pop())
            waiting += backward[-1].inputs
        return reversed(backward)

    def all_functions(self) -> Iterator[Any]:
        """Of the whole pipeline, as Python has them, and also those that its graphs call."""
        for node in self.walk():
            hidden = node.original._functions() if node.method == "opaque" else ()
            for wrapper in (*node.functions, *hidden):
                yield from (wrapper._func, *python_functions(wrapper))

    def chain(self) -> list["Node"]:
        """Itself and what feeds it, back to the first source or join, which comes first."""
        return [*self.inputs[0].chain(), self] if len(self.inputs) == 1 else [self]

    def has(self, *methods: str) -> bool:
        return any(node.method in methods for node in self.walk())

    def rewritten(self, change: Callable[["Node"], "Node"]) -> "Node":
        """`change` is given each node once its inputs have been rewritten."""
        return change(self.on(*(source.rewritten(change) for source in self.inputs)))

    def swapped(self, old: "Node", new: "Node") -> "Node":
        return new if self is old else self.on(*(node.swapped(old, new) for node in self.inputs))

    def without(self, method: str) -> "Node":
        return self.rewritten(lambda node: node.inputs[0] if node.method == method else node)

    @property
    def functions(self) -> list[Any]:
        return [value for value in self.args.values() if is_function(value)]

    @cached_property
    def effects(self) -> Effects:
        return effects_of(self.functions)

    @cached_property
    def label(self) -> str:
        if self.method in ("source", "opaque", "pinned"):
            return type(self.original).__name__.strip("_")
        if self.functions:
            return f"{self.method}({read_function(self.functions[0]).name or ''})"
        size = self.args.get("batch_size", self.args.get("buffer_size", ""))
        size = "" if self.method in READERS else size
        return f"{self.method}({'AUTOTUNE' if size == AUTOTUNE else size})"


def is_function(value: Any) -> bool:
    return type(value).__name__ == "StructuredFunctionWrapper"


def linked(chain: list[Node]) -> Node:
    """Feeds each of these from the one before."""
    node = chain[0]
    for following in chain[1:]:
        node = following.on(node)
    return node
