"""The one judge of which changes keep a pipeline's data. It reads graphs and code, and runs none.

Each question is answered with a `Risk`, or with None if the change is shown to be safe.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from uplift_nb._core import units
from uplift_nb._core.risks import CHANGING, MIXING, ORDER, OVERWRITING, RANDOM, STATE, UNKNOWN, Risk
from uplift_nb._experiments.borrowing.kinds import comes_from
from uplift_nb._experiments.borrowing.reachable import find_reachable, instructions
from uplift_nb._experiments.purity.analysis import Purity, analyse
from uplift_nb._experiments.purity.outside import is_among, name_of
from uplift_nb._frameworks.modules import KERAS
from uplift_nb._frameworks.tensorflow.tfdata.describe import describe, works_ahead
from uplift_nb._frameworks.tensorflow.tfdata.effects import python_functions
from uplift_nb._frameworks.tensorflow.tfdata.examplewise import mixing_op
from uplift_nb._frameworks.tensorflow.tfdata.orders import has_seeded_order, keeps_seeded_orders
from uplift_nb._frameworks.tensorflow.tfdata.reading import class_name
from uplift_nb._frameworks.tensorflow.tfdata.rewrites import CachePlace, reshuffles
from uplift_nb._frameworks.tensorflow.tfdata.tree import BATCHES, PASSING, READERS, Node

_FIXED_SOURCES = ("TensorSlice", "Tensor", "SparseTensorSlice", "Range")
_FILE_SOURCES = ("Csv", "Load", "MatchingFiles")
_ONE_BY_ONE = ("map", "filter", "prefetch", "with_options", "ignore_errors")
# After one of these, another order of reading would give other elements, or pair them otherwise.
_BY_POSITION = (
    *("take", "skip", "shard", "zip", "enumerate", "take_while", "scan", "window", "opaque"),
    *("choose_from_datasets", "from_generator"),
)
# Python that asks for one of these while it is traced may compute otherwise for a batch.
_SHAPE_WORDS = {"shape", "get_shape", "len", "ndim", "rank"}


class Judge:
    def __init__(self, tree: Node, pure: Sequence[Any] = ()) -> None:
        """`pure` holds the functions that the user vouches for, or their names.

        A name may fit several functions, so it does not cover one that is seen to be random.
        """
        self.tree = tree
        self._pure = list(pure)
        self._pure_functions = [entry for entry in pure if not isinstance(entry, str)]
        self._users = {id(node.original): node for node in tree.walk()}
        self._uses = Counter(id(node.original) for node in tree.walk())
        self._consumers = {source: node for node in tree.walk() for source in node.inputs}
        self._purities: dict[Node, list[Purity]] = {}
        self._order_risks: dict[Node, list[Risk]] = {}
        self._risks: dict[Node, list[Risk]] = {}
        dataset = tree.original
        autotunes = dataset.options().autotune.enabled is not False
        self._works_ahead = works_ahead(dataset, describe(dataset).stages, autotunes=autotunes)

    def vouching_for(self, functions: Iterable[Any]) -> "Judge":
        return Judge(self.tree, [*self._pure, *functions])

    def own(self, node: Node) -> Node:
        """The stage as the user wrote it."""
        return self._users.get(id(node.original), node)

    def risks(self, node: Node) -> list[Risk]:
        """Why its results may differ from pass to pass. Those that are no question come first."""
        node = self.own(node)
        if node not in self._risks:
            self._risks[node] = sorted(self._find_risks(node), key=lambda risk: risk.is_a_question)
        return self._risks[node]

    def is_repeatable(self, node: Node) -> bool:
        return not self.risks(node)

    def threads(self, node: Node) -> Risk | None:
        node = self.own(node)
        may_change = self._works_ahead and not self._impure(other_than=node)
        own = [r for r in self._risks_of_order(node) if r.kind != CHANGING or not may_change]
        return _worst([*own, self._mixes_inputs(node), self._runs_further_ahead(node)])

    def prefetch(self, node: Node) -> Risk | None:
        """What a pipeline that takes turns with the step reads, the step may be changing."""
        if self._works_ahead:
            return None
        earlier = (risk for part in self.own(node).walk() for risk in self.risks(part))
        return _worst(risk for risk in earlier if risk.kind != RANDOM)

    def shuffle_first(self, mapping: Node) -> Risk | None:
        mapping = self.own(mapping)
        return _worst([*self._risks_of_order(mapping), self._runs_further_ahead(mapping)])

    def batch_first(self, mapping: Node) -> Risk | None:
        mapping = self.own(mapping)
        [function], name = mapping.functions, f"`{mapping.label}`"
        if any(risk.kind == RANDOM for risk in self.risks(mapping)):
            return Risk(RANDOM, f"a whole batch would share one random draw of {name}")
        specs = tf.nest.flatten([n.original.element_spec for n in (mapping, *mapping.inputs)])
        obstacle = mixing_op(function.function.graph)
        if not obstacle and not all(type(spec) is tf.TensorSpec for spec in specs):
            obstacle = "ragged or sparse tensors"
        if not obstacle and _asks_for_shapes(function._func):
            obstacle = "code that depends on a shape"
        if obstacle:
            return Risk(MIXING, f"{name} may mix the examples of a batch, through {obstacle}")
        return _worst([*self.risks(mapping), self._runs_further_ahead(mapping)])

    def cache(self, place: CachePlace, tree: Node) -> Risk | None:
        """`tree` is the pipeline before the cache is put in."""
        risks = [risk for node in unpinned(place.stage) for risk in self.risks(node)]
        return _worst([*risks, self.reordering(tree, place.tree)]) or self._spoils_cache(place)

    def reordering(self, before: Node, after: Node) -> Risk | None:
        if keeps_seeded_orders(before, after):
            return None
        return Risk(ORDER, "a seeded `shuffle` would give another order from the second epoch on")

    def assumptions(self, stage: Node) -> str:
        """What a cache after it takes for granted, as a sentence."""
        nodes = [self.own(node) for node in unpinned(stage)]
        names = [name for n in nodes for found in self._purities_of(n) for name in found.constants]
        things = ["the files"] * any(map(self.reads_files, nodes))
        things += [f"`{name}`" for name in dict.fromkeys(names)]
        verb = "does" if len(things) == 1 and names else "do"
        return (
            f"The cache assumes that {units.listed(things, 6)} {verb} not change." if things else ""
        )

    def reads_files(self, node: Node) -> bool:
        node = self.own(node)
        is_reader = node.method in READERS or class_name(node.original) in _FILE_SOURCES
        in_python = any(found.reads_files for found in self._purities_of(node))
        return is_reader or node.effects.reads_files or in_python

    def _find_risks(self, node: Node) -> Iterator[Risk]:
        effects, label = node.effects, f"`{node.label}`"
        if reshuffles(node) or effects.random:
            yield Risk(RANDOM, f"{label} draws random numbers")
        if effects.writes_variables:
            yield Risk(RANDOM, f"{label} changes a variable, as a random layer does")
        is_known_source = class_name(node.original) in (*_FIXED_SOURCES, *_FILE_SOURCES)
        if node.method == "opaque" or (node.method == "source" and not is_known_source):
            yield Risk(UNKNOWN, f"what {label} does is not known")
        doubts = [risk for found in self._purities_of(node) for risk in found.risks]
        if self._writes_its_input(node) and _holds_its_elements(node.inputs[0]):
            doubts.append(Risk(STATE, f"{label} changes its argument, and with it the data"))
        if effects.reads_state:
            doubts.append(Risk(CHANGING, f"{label} reads a variable or a table, which can change"))
        if effects.other_state:
            doubts.append(Risk(UNKNOWN, f"{label} uses an op or a dataset that may keep state"))
        if any(is_among(function, self._pure_functions) for function in _own_functions(node)):
            return
        is_named = not set(names_of(node)).isdisjoint(e for e in self._pure if isinstance(e, str))
        for risk in doubts:
            if risk.kind == RANDOM or not is_named:
                yield replace(risk, function=names_of(node)[0])

    def _purities_of(self, node: Node) -> list[Purity]:
        if node not in self._purities:
            called = (f for wrapper in node.functions for f in python_functions(wrapper))
            self._purities[node] = [analyse(function, self._pure_functions) for function in called]
        return self._purities[node]

    def _writes_its_input(self, node: Node, *, or_may: bool = False) -> bool:
        """`tf.numpy_function` hands Python the tensor's own memory."""
        specs = tf.nest.flatten([source.original.element_spec for source in node.inputs])
        has_arrays = any(
            isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string and spec.shape.rank != 0
            for spec in specs
        )
        return (has_arrays and node.effects.shares_memory) and any(
            found.writes_argument or (or_may and any(r.kind == UNKNOWN for r in found.risks))
            for found in self._purities_of(node)
        )

    def _spoils_cache(self, place: CachePlace) -> Risk | None:
        chain = place.tree.chain()
        later = chain[chain.index(place.stage) + 1 :] if place.stage in chain else []
        later = later or list(self.downstream(self.own(place.stage)))  # it stands in a branch
        uncopied = takewhile(lambda node: node.method not in BATCHES, later)
        for node in map(self.own, uncopied):
            if node.functions and self._writes_its_input(node, or_may=True):
                return Risk(OVERWRITING, f"`{node.label}` may change the cached arrays in place")
        return None

    def _risks_of_order(self, node: Node) -> list[Risk]:
        """Those of calling it on its elements in another order."""
        if node not in self._order_risks:
            effects = node.effects
            has_no_seed = not effects.seeded and (
                not effects.writes_variables or _has_unseeded_layers(node)
            )
            in_python = {risk.reason for found in self._purities_of(node) for risk in found.risks}
            # Without a seed, TensorFlow's random numbers are new in each run: none is to be kept.
            self._order_risks[node] = [
                risk
                for risk in self.risks(node)
                if risk.kind != RANDOM or risk.reason in in_python or not has_no_seed
            ]
        return self._order_risks[node]

    def _impure(self, *, other_than: Node) -> list[Node]:
        """The stages that may store something, or draw from a generator that others share."""
        nodes = (n for n in self._users.values() if n is not other_than and n.functions)
        return [n for n in nodes if any(r.kind != CHANGING for r in self._risks_of_order(n))]

    def _runs_further_ahead(self, node: Node) -> Risk | None:
        """The change makes the stages before `node` work further ahead of all the others."""
        earlier = set(node.walk()) - {node}
        for source in earlier:
            if any(found.reuses_buffer for found in self._purities_of(source)):
                return Risk(ORDER, f"`{source.label}` overwrites the array that it gave before")
            if has_seeded_order(source) and self._uses[id(source.original)] > 1:
                return Risk(ORDER, f"two branches take turns at the seeds of one `{source.label}`")
        sharing = [n for n in self._users.values() if n is not node and self._may_share_state(n)]
        ahead, behind = ([n for n in sharing if (n in earlier) is side] for side in (True, False))
        if not (ahead and behind) or not set(self._impure(other_than=node)) & {*sharing}:
            return None
        reason = f"`{ahead[0].label}` and `{behind[0].label}` may share state or random numbers"
        return replace(self.risks(ahead[0])[0], reason=reason)

    def _may_share_state(self, node: Node) -> bool:
        effects = node.effects
        can_share = effects.python or effects.reads_state or effects.other_state
        return can_share and bool(self._risks_of_order(node))

    def _mixes_inputs(self, node: Node) -> Risk | None:
        """Readers and `flat_map` then take turns among their inputs."""
        if node.method not in ("flat_map", *READERS):
            return None
        later = list(self.downstream(node))
        first = next((n for n in later if n.method not in _ONE_BY_ONE), None)
        is_shuffled = first is not None and reshuffles(first) and "seed" not in first.args
        is_shuffled = is_shuffled and first is not None and first.args["buffer_size"] != 1
        is_picked = any(n.method in _BY_POSITION for n in later) or node.effects.repeats
        if is_shuffled and not is_picked:
            between = later[: later.index(first)] if first else []
            return _worst(risk for part in between for risk in self._risks_of_order(part))
        return Risk(ORDER, f"`{node.label}` would mix its inputs, and so change the order")

    def downstream(self, node: Node) -> Iterator[Node]:
        while node in self._consumers:
            node = self._consumers[node]
            yield node


def unpinned(tree: Node) -> Iterator[Node]:
    """Every stage, also those inside a pinned one."""
    for node in tree.walk():
        yield from node.args["tree"].walk() if node.method == "pinned" else [node]


def _worst(risks: Iterable[Risk | None]) -> Risk | None:
    """One that no answer of the user's would lift, if there is one."""
    return min(filter(None, risks), key=lambda risk: risk.is_a_question, default=None)


def _holds_its_elements(node: Node) -> bool:
    """Whether what it gives is the very memory of a source or a cache."""
    if node.method in ("source", "cache"):
        return True
    return node.method in (*PASSING, "zip", "filter") and any(map(_holds_its_elements, node.inputs))


def _own_functions(node: Node) -> list[Any]:
    if node.method == "from_generator":
        return python_functions(node.functions[0])
    return [wrapper._func for wrapper in node.functions]


def names_of(node: Node) -> list[str]:
    """Those under which the user can vouch for a stage's function. A lambda's comes last."""
    called = [f for wrapper in node.functions for f in python_functions(wrapper)]
    names = map(name_of, [*_own_functions(node), *(called if len(called) == 1 else ())])
    return sorted(names, key=lambda name: name == "<lambda>")


def _asks_for_shapes(function: Any) -> bool:
    steps = (step for code in find_reachable([function]).codes for step in instructions(code))
    return any(step.opname != "LOAD_CONST" and step.argval in _SHAPE_WORDS for step in steps)


def _has_unseeded_layers(node: Node) -> bool:
    """Keras's random layers keep state, but with no seed set there is no result to keep."""
    written = [v for wrapper in node.functions for v in wrapper.function.graph.variables]
    if context.global_seed() is not None or not all("seed" in v.name for v in written):
        return False
    reached = find_reachable(function._func for function in node.functions)
    seeds = [
        v.seed for _, v in reached if comes_from(v, *KERAS) and "seed" in getattr(v, "__dict__", ())
    ]
    return bool(seeds) and all(seed is None for seed in seeds)
