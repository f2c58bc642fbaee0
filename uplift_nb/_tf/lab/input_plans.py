"""Experiments on how batches arrive: synthetic input, prefetch, parallelism, and variants."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import nan
from typing import Any

import numpy as np
import tensorflow as tf

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.outcome import Outcome
from uplift_nb._experiments.arms import BASELINE, Arm, NotRun, Plan
from uplift_nb._experiments.conclusion import as_fast, fastest, named
from uplift_nb._recorder.faults import Faults
from uplift_nb._render import units
from uplift_nb._tf.borrowing.python_state import PythonState
from uplift_nb._tf.feeds import Feed
from uplift_nb._tf.lab import values as checked
from uplift_nb._tf.lab.bench import Bench, other_data
from uplift_nb._tf.lab.choosing import checked_data, is_keras
from uplift_nb._tf.lab.pipeline_data import PipelineData
from uplift_nb._tf.lab.supply import Data, Supply
from uplift_nb._tf.lab.trainers import StepTrainer
from uplift_nb._tf.pipeline import rewrites
from uplift_nb._tf.pipeline.elements import examples_in, in_memory
from uplift_nb._tf.pipeline.tree import AUTOTUNE, READERS, Node

DEPTHS = (0, 1, 4, 16, AUTOTUNE)
# A buffer may take this part of the free memory.
BUFFER_SHARE = 0.5
# Of arms that are about as fast, the cheaper one is recommended.
AS_GOOD = 0.93


def _synthetic_arm(bench: Bench) -> Arm:
    def supply() -> Supply:
        batches = bench.data.batches
        elements = batches.elements[: -1 if batches.is_all and len(batches.elements) > 1 else None]
        dataset = in_memory(elements, batches.spec).repeat()
        sizes = [examples_in(batch) or 1 for batch in elements]
        return Supply(lambda: dataset, sum(sizes) / len(sizes))

    return bench.arm("synthetic", supply, note="your own first batches, repeated from memory.")


def synthetic_input(bench: Bench, values: Any) -> Plan:
    checked.none(values, "synthetic-input")
    no_model = StepTrainer()
    if bench.choice.tree is None:
        from uplift_nb._tf.lab.keras_data import as_dataset

        no_model = StepTrainer(as_dataset=as_dataset)
    alone = bench.arm("pipeline", trainer=no_model, note="the input alone, with no model.")

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        model, pipeline = named(outcomes, "synthetic"), named(outcomes, "pipeline")
        if not model.high > 0:
            return None
        ceilings = (
            f"the model alone could take {units.number(model.examples_per_s)} examples/s, and "
            f"the pipeline alone gives {units.number(pipeline.examples_per_s)}"
        )
        if model.verdict == "faster" and model.speedup >= 1.1:
            return f"Input is the limit: from memory, training is {model.gain} as fast; {ceilings}."
        # A pipeline that needs an eighth of a step cannot cost more than that.
        if model.high < 1.15 or model.verdict == "faster" or pipeline.low > 8:
            return f"Input is not the limit: from memory, it is {model.gain} as fast; {ceilings}."
        return f"Cannot tell: from memory, training is {model.gain} as fast; {ceilings}."

    synthetic = _synthetic_arm(bench)
    arms = [bench.baseline(), synthetic, alone]
    return Plan(arms, conclude, needed=[synthetic], asides=["pipeline"])


def prefetch(bench: Bench, values: Any) -> Plan:
    depths = (
        DEPTHS if values is None else checked.counts(values, "A depth", autotune=True, off=True)
    )
    data = bench.pipeline("`prefetch`")
    baseline = _weighed(bench, data, BASELINE, data.tree)
    arms = []
    for depth in depths:
        if depth:
            name = f"prefetch {checked.spelled(depth)}"
            arms.append(_weighed(bench, data, name, rewrites.prefetching(data.tree, depth)))
            continue
        tree = data.tree.without("prefetch").then("with_options", **rewrites.NOTHING_AHEAD)
        note = "also without the prefetch, fusion and parallel maps that TensorFlow adds itself."
        if any("num_parallel_calls" in node.args for node in tree.walk()):
            note += " Your own parallel stages still work a little ahead."
        arms.append(bench.arm("prefetch off", functools.partial(data.supply, tree), note=note))
        arms[-1].extras["buffer_bytes"] = 0.0

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        off = next((o for o in outcomes if o.name == "prefetch off"), None)
        if best := _cheapest_of_the_fastest(outcomes):
            size = best.extras["buffer_bytes"]
            cost = f", for {units.size(size)} of memory" if size > 0 else ""
            return f"`{best.name}` is {best.gain} as fast as your set-up{cost}."
        if off and off.verdict == "slower":
            return (
                f"Prefetching works already: without it, training is {off.gain} as fast, and no "
                "depth was shown to do better."
            )
        return None

    return Plan([baseline, *arms], conclude)


def _weighed(bench: Bench, data: PipelineData, name: str, tree: Node) -> Arm:
    """An arm that reports the size of its last buffer."""
    batch_bytes = data.batches.mean_bytes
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

    def supply() -> Supply:
        free = bench.track.meter.free_bytes()
        if (
            name != BASELINE
            and min(depth, data.length or depth) * batch_bytes > BUFFER_SHARE * free
        ):
            raise NotRun(f"its buffer would not fit: {units.size(free)} of memory are free.")
        return replace(data.supply(tree), inspect=note_depth if depth == AUTOTUNE else None)

    arm = bench.arm(name, supply)
    # TensorFlow tells the depth that it chose only while its autotuning is on.
    arm.extras["buffer_bytes"] = nan if depth == AUTOTUNE else depth * batch_bytes
    return arm


def _cheapest_of_the_fastest(outcomes: Sequence[Outcome]) -> Outcome | None:
    """Arms come cheapest first."""
    best = fastest(outcomes)
    faster = [outcome for outcome in outcomes if outcome.verdict == "faster"]
    return best and next(o for o in faster if o.speedup >= AS_GOOD * best.speedup)


def parallelism(bench: Bench, values: Any) -> Plan:
    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        best = _cheapest_of_the_fastest(outcomes)
        return as_fast(best) if best else None

    caution = "Code that runs in parallel must be safe to, and draws random numbers in any order."
    if is_keras(bench.choice.data, "utils.PyDataset"):
        workers = (1, 2, 4, 8, 16) if values is None else checked.counts(values, "`workers`")
        loader: Any = bench.data
        arms = [
            bench.arm(f"workers {count}", functools.partial(loader.supply, count))
            for count in workers
            if values is not None or count != loader.workers
        ]
        return Plan([bench.baseline(), *arms], conclude, [caution])

    usual = [1, *sorted({2, min(rewrites.cores(), 16), 8, 32} - {1}), AUTOTUNE]
    counts = usual if values is None else checked.counts(values, "A number of calls", autotune=True)
    data = bench.pipeline("`parallelism`")
    if not data.tree.has("map", "interleave", *READERS):
        raise UpliftError(
            "The pipeline has no `map`, `interleave` or file reader, so nothing in it can run in "
            "parallel. A generator's work can move into a `map`; `variants` compares the two."
        )
    arms = []
    for calls in counts:
        supply = functools.partial(data.supply, _with_calls(data.tree, calls))
        note = "with as many threads in `options.threading.private_threadpool_size`."
        name = f"parallel {checked.spelled(calls)}"
        arms.append(bench.arm(name, supply, note=note if calls > rewrites.cores() else ""))
    return Plan([bench.baseline(), *arms], conclude, [caution])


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


def variants(bench: Bench, values: Any) -> Plan:
    if not isinstance(values, Mapping) or not values:
        raise UpliftError(
            '`variants` compares datasets of yours. Pass them as `values={"name": dataset, ...}`.'
        )
    names = [str(name) for name in values]
    if BASELINE in names or len(set(names)) < len(names):
        raise UpliftError(f"Each variant needs a name of its own, and not {BASELINE!r}.")
    for_fit = is_keras(bench.choice.model, "Model")
    found = {}
    for name, dataset in zip(names, values.values(), strict=True):
        try:
            found[name] = checked_data(dataset, for_fit=for_fit)
        except UpliftError as error:
            raise UpliftError(f"Variant {name!r}: {error}") from None
    for _, _, reached in found.values():
        bench.loan.undo.callback(PythonState(reached, keeps_appended=True).restore)

    def arm(name: str, dataset: Any, tree: Node | None) -> Arm:
        def supply() -> Supply:
            data: Data = (
                PipelineData(tree, bench.track, None, None) if tree else other_data(dataset)
            )
            made = data.supply()
            bench.other_data.append(data)
            if abs(made.examples / bench.data.supply().examples - 1) > 0.2:
                result.note = "its batches are of another size, which changes what is learned."
            return made

        is_alike = tree and bench.choice.tree and _same_spec(dataset, bench.choice.data)
        result = bench.arm(name, supply, None if is_alike else bench.retraced())
        return result

    return Plan([bench.baseline(), *(arm(name, d, tree) for name, (d, tree, _) in found.items())])


def _same_spec(ours: Any, theirs: Any) -> bool:
    return bool(tf.nest.flatten(ours.element_spec) == tf.nest.flatten(theirs.element_spec))
