"""Tries each way to change the user's source, and gives the first that passes the checks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from uplift_nb._core import units
from uplift_nb._core.edits import Fix
from uplift_nb._experiments.editing import flow
from uplift_nb._experiments.editing.editor import Editor, Edits
from uplift_nb._experiments.editing.program import NoDiff, Program, explain
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.places import (
    Places,
    Reading,
    codes_of,
)
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.planning import Planner
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.replaying import (
    Replay,
    keeps_data,
)
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.words import steps_between
from uplift_nb._frameworks.tensorflow.tfdata.building import build
from uplift_nb._frameworks.tensorflow.tfdata.equivalence import is_same_pipeline
from uplift_nb._frameworks.tensorflow.tfdata.judge import Judge
from uplift_nb._frameworks.tensorflow.tfdata.names import Names
from uplift_nb._frameworks.tensorflow.tfdata.reading import read
from uplift_nb._frameworks.tensorflow.tfdata.tree import Node
from uplift_nb._frameworks.tensorflow.tfdata.verifying import Reference

# How long each pass over the samples of another pipeline may take.
SAMPLE_S = 0.3


@dataclass(frozen=True)
class Checks:
    """What the changed source has to pass, beside making the pipeline that was measured."""

    others: Sequence[Any]  # the datasets that must keep their data, if the same lines build them
    matches: Callable[[Node], bool] = lambda tree: True  # on the elements of that pipeline
    fits: Callable[[Sequence[Node]], bool] = lambda stages: True  # on further caches
    pure: Sequence[Any] = ()
    keeps_order: bool = True


def write_fix(old: Node, new: Node, namespace: Mapping[str, Any], checks: Checks) -> Fix:
    """A diff that turns the user's pipeline into the new one, or else the changes in words."""
    program, found = Program(), Reading()
    try:
        places = Places(program, old, namespace)
        found = places.found
        return _Writer(program, places, namespace, checks).write(new)
    except Exception as error:
        return Fix(
            steps=tuple(dict.fromkeys(steps_between(old, new, found))), notes=(explain(error),)
        )


class _Writer:
    def __init__(
        self, program: Program, places: Places, namespace: Mapping[str, Any], checks: Checks
    ) -> None:
        self._program, self._places, self._checks = program, places, checks
        self._names, self._editor = Names(namespace), Editor()
        self._others = [Places(program, read(dataset), namespace) for dataset in checks.others]

    def write(self, tuned: Node) -> Fix:
        for code in (code for node in self._places.tree.walk() for code in codes_of(node)):
            self._program.require_unedited(code)
        expected, refusals = read(build(tuned)), []
        for edits in Planner(self._program, self._places).ways_to(tuned):
            try:
                return self._check(edits, expected)
            except NoDiff as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _check(self, edits: Edits, expected: Node) -> Fix:
        self._require_seen_before_caches(edits)
        sources = self._editor.apply(edits)
        replay = Replay(self._program, self._editor, edits)
        made = read(build(replay.run(self._places.tree, self._places.found)))
        if not (is_same_pipeline(expected, made) and self._checks.matches(made)):
            raise NoDiff("the changed lines would not make the pipeline that was measured")
        names = []
        for tree, places in self._touched(edits):
            name = self._names.of(tree.original)
            names += [f"`{name}`"] if name else []
            if not self._is_harmless(tree, replay.run(tree, places)):
                other = f"`{name}`" if name else "another dataset"
                raise NoDiff(
                    f"the same lines also build {other}, for which the change may not be safe. "
                    "Make it for the training data alone"
                )
        return Fix(sources, notes=tuple(_notes_on(edits, list(dict.fromkeys(names)))))

    def _require_seen_before_caches(self, edits: Edits) -> None:
        """A branch that did not run, such as `if augment:`, could be frozen by a cache after it."""
        seen = {place for each in (self._places, *self._others) for place in each.found.values()}
        for place, calls in edits.items():
            if any(call.text == "cache()" for call in calls):
                feeders = flow.conditional_feeders(self._program, place)
                if unseen := next((other for other in feeders if other not in seen), None):
                    raise NoDiff(
                        f"the cache would also hold what {unseen} makes, which did not run and "
                        "so could not be checked"
                    )

    def _touched(self, edits: Edits) -> Iterator[tuple[Node, Reading]]:
        for other in self._others:
            for places in [other.found | reading for reading in other.readings or [{}]]:
                if not edits.keys().isdisjoint(places.values()):
                    yield other.tree, places

    def _is_harmless(self, before: Node, after: Node) -> bool:
        judge, checks = Judge(before, self._checks.pure), self._checks
        try:
            return keeps_data(judge, after, checks.fits) and Reference(
                judge, SAMPLE_S
            ).is_matched_by(read(build(after)), keeps_order=checks.keeps_order)
        except (tf.errors.OpError, TypeError, ValueError):  # it cannot be built or read that way
            return False


def _notes_on(edits: Edits, others: list[str]) -> Iterator[str]:
    if others:
        yield f"The same lines also build {units.listed(others)}, whose data stays the same too."
    if functions := {f"`{place.function}`": None for place in edits if place.function}:
        yield f"Whatever you build with {units.listed(functions)} later gets the change too."
