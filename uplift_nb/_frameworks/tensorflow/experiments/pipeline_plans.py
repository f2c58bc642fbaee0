"""Experiments on how far a tf.data pipeline works ahead, and on how many threads."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from math import nan
from typing import Any

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.outcome import Outcome
from uplift_nb._core.risks import Risk, ask_if_pure
from uplift_nb._experiments import values as checked
from uplift_nb._experiments.arms import BASELINE, Arm, NotRun, Plan
from uplift_nb._experiments.batches import Batches
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.plans.input import cheapest_of_the_fastest, in_parallel
from uplift_nb._frameworks.tensorflow.experiments.pipeline_data import PipelineData, pipeline_of
from uplift_nb._frameworks.tensorflow.tfdata import rewrites
from uplift_nb._frameworks.tensorflow.tfdata.feeds import Feed
from uplift_nb._frameworks.tensorflow.tfdata.judge import Judge
from uplift_nb._frameworks.tensorflow.tfdata.tree import AUTOTUNE, READERS, Node
from uplift_nb._recorder.faults import Faults

DEPTHS = (0, 1, 4, 16, AUTOTUNE)
# A buffer may take this part of the free memory.
BUFFER_SHARE = 0.5


def prefetch(harness: Harness, values: Any) -> Plan:
    depths = (
        DEPTHS if values is None else checked.counts(values, "A depth", autotune=True, off=True)
    )
    data = pipeline_of(harness)
    baseline = _buffered_arm(harness, data, BASELINE, data.tree)
    arms = []
    for depth in depths:
        if depth:
            name = f"prefetch {checked.spelled(depth)}"
            arms.append(_buffered_arm(harness, data, name, rewrites.prefetching(data.tree, depth)))
            continue
        tree = data.tree.without("prefetch").then("with_options", **rewrites.NOTHING_AHEAD)
        note = "also without the prefetch, fusion and parallel maps that TensorFlow adds itself."
        if any("num_parallel_calls" in node.args for node in tree.walk()):
            note += " Your own parallel stages still work a little ahead."
        arms.append(harness.arm("prefetch off", functools.partial(data.batches, tree), note=note))
        arms[-1].extras["buffer_bytes"] = 0.0
        arms[-1].is_reference = True

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        off = next((o for o in outcomes if o.name == "prefetch off"), None)
        if best := cheapest_of_the_fastest(outcomes):
            size = best.extras["buffer_bytes"]
            cost = f", for {units.size(size)} of memory" if size > 0 else ""
            doubt = _doubt(Judge(data.tree).prefetch(data.tree)) or ""
            return f"With `{best.name}`, training is {best.pace}{cost}. {doubt}".rstrip()
        if off and off.verdict == "slower":
            return (
                f"Prefetching works already: without it, training is {off.pace}. Keeping more "
                "batches ready did not help."
            )
        return None

    return Plan([baseline, *arms], conclude, choose=cheapest_of_the_fastest)


def _buffered_arm(harness: Harness, data: PipelineData, name: str, tree: Node) -> Arm:
    """An arm that reports the size of its last buffer."""
    batch_bytes = data.sampled.mean_bytes
    last = rewrites.last_stage(tree)
    depth = last.args["buffer_size"] if last.method == "prefetch" else AUTOTUNE

    def note_depth(iterator: Any) -> None:
        model = Feed(iterator, Faults()).model()
        nodes = [n for _, n in sorted(model.nodes.items()) if n.name == "Prefetch"] if model else []
        for parameter in nodes[0].parameters if nodes else ():
            held = max(parameter.state_value, parameter.value, nodes[0].buffered_elements)
            arm.extras["buffer_bytes"] = float(
                np.fmax(arm.extras["buffer_bytes"], held * batch_bytes)
            )

    def batches() -> Batches:
        free = harness.context.meter.free_bytes()
        if (
            name != BASELINE
            and min(depth, data.length or depth) * batch_bytes > BUFFER_SHARE * free
        ):
            raise NotRun(f"its buffer would not fit: {units.size(free)} of memory are free.")
        return replace(data.batches(tree), inspect=note_depth if depth == AUTOTUNE else None)

    arm = harness.arm(name, batches)
    # TensorFlow tells the depth that it chose only while its autotuning is on.
    arm.extras["buffer_bytes"] = nan if depth == AUTOTUNE else depth * batch_bytes
    return arm


def parallelism(harness: Harness, values: Any) -> Plan:
    usual = [1, *sorted({2, min(rewrites.cores(), 16), 8, 32} - {1}), AUTOTUNE]
    counts = usual if values is None else checked.counts(values, "A number of calls", autotune=True)
    data = pipeline_of(harness)
    if not data.tree.has("map", "interleave", *READERS):
        raise UpliftError(
            "The pipeline has no `map`, `interleave` or file reader, so nothing in it can run in "
            "parallel. A generator's work can move into a `map`; `variants` compares the two."
        )
    arms = []
    for calls in counts:
        batches = functools.partial(data.batches, _with_calls(data.tree, calls))
        note = "with as many threads in `options.threading.private_threadpool_size`."
        name = f"parallel {checked.spelled(calls)}"
        arms.append(harness.arm(name, batches, note=note if calls > rewrites.cores() else ""))
    judge = Judge(data.tree)
    risks = (
        judge.threads(n) for n in data.tree.walk() if n.method in ("map", "interleave", *READERS)
    )
    return in_parallel(harness, arms, _doubt(next(filter(None, risks), None)))


def _doubt(risk: Risk | None) -> str | None:
    if risk is None:
        return None
    way_on = ask_if_pure([risk.function]) if risk.is_a_question else "`tune` changes only the rest."
    return f"But that may change your data, since {risk.reason}. {way_on}"


def _with_calls(tree: Node, calls: int) -> Node:
    def change(node: Node) -> Node:
        if node.method not in ("map", "interleave", *READERS):
            return node
        if calls == 1:
            return rewrites.in_series(node)
        return rewrites.in_parallel(rewrites.in_series(node), calls).with_args(
            deterministic=node.args.get("deterministic")
        )

    tree = rewrites.with_threads(tree.rewritten(change), calls)
    return tree.then("with_options", **rewrites.NO_PARALLEL_MAPS) if calls == 1 else tree
