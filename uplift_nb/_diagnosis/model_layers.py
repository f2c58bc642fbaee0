"""Advice under `compute`: a layer that takes most of the step, and loops of many small ops."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.capture import OUTSIDE, Capture, Layer, Op
from uplift_nb._core.findings import Diagnosis, Finding
from uplift_nb._core.measurements import Floats
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.advice import advice_for
from uplift_nb._diagnosis.evidence import at, speedup_without
from uplift_nb._diagnosis.kinds import INSIDE_THE_STEP, make_finding

# Some layer is always the largest: the second convolution of a textbook network takes 70%, and
# the first layer of a perceptron, which meets the whole input, 88%.
WITHOUT_WEIGHTS, WITH_WEIGHTS, FIRST_WITH_WEIGHTS = (0.6, 3.0), (0.8, 8.0), (0.9, 25.0)
FEWEST_LAYERS, SHORTEST_S = 3, 3e-3
LOOP_SHARE, PER_EXAMPLE_SHARE, FEWEST_TURNS, FEWEST_RUNS = 0.3, 0.15, 12, 100
SMALL_OP_S, LARGE_OP_S = 200e-6, 1e-3
# Ops that only look alike, and whose number matches no axis of the input, need to be this many.
FEWEST_UNEXPLAINED_TURNS = 48
# From this size on, a batch is not to blame for a fixed cost that a loop explains.
USUAL_BATCH = 16
_EXPLAIN_A_LAYER = ("dense-embedding", "float16-on-cpu", "python-in-step")


@dataclass(frozen=True)
class _Loop:
    owner: int | str
    ops: list[Op]
    turns: int
    is_certain: bool  # a loop of the graph's, or a layer that is called again and again


def findings(capture: Capture, computing: float, batch: float) -> list[Finding]:
    """`computing` is the model's share of the step, and `batch` its examples; either may be NaN."""
    if not capture.op_s > 0:
        return []
    found, explained = [], set()
    for loop in _loops(capture):
        if finding := _about_loop(capture, loop, computing, batch):
            found.append((_share(capture, loop.ops), finding))
            explained |= {op.owner for op in loop.ops}
    ranked = [finding for _, finding in sorted(found, key=lambda pair: -pair[0])]
    return [*_dominant(capture, computing, explained), *ranked]


def reconsidered(
    verdict: Diagnosis, advice: list[Finding], batch: float
) -> tuple[Diagnosis, list[Finding]]:
    """Holds what the profiler saw against the verdict, so that each fault has one finding."""
    # The graph has said why such a layer is slow. The profiler says only that it is.
    if any(finding.id in _EXPLAIN_A_LAYER for finding in verdict.findings):
        advice = [finding for finding in advice if finding.id != "dominant-layer"]
    # From outside, a loop of small ops looks like the fixed cost of too small a batch.
    has_loop = batch >= USUAL_BATCH and any(finding.id != "dominant-layer" for finding in advice)
    timed = {finding.id for finding in advice}
    found = [
        replace(f, severity="advice") if f.id == "small-batch" and has_loop else f
        for f in verdict.findings
        if f.id not in timed
    ]
    found.sort(key=lambda finding: finding.severity != "problem")
    if found == list(verdict.findings):
        return verdict, advice
    cause, summary, title = verdict.cause, verdict.summary, verdict.title
    if found and found[0].severity == "problem":
        cause, summary = found[0].cause, found[0].summary
    elif verdict.findings[0].severity == "problem":
        cause, summary = "compute", "The step's time goes to a loop inside the model."
        title = INSIDE_THE_STEP
    return replace(verdict, cause=cause, summary=summary, findings=found, title=title), advice


def _seconds(capture: Capture, ops: Sequence[Op]) -> Floats:
    return sum((op.steps_s for op in ops), np.zeros(len(capture.edges_s) - 1))


def _share(capture: Capture, ops: Sequence[Op]) -> float:
    """The lesser of that in all steps and in a usual one, so that one stall blames no layer."""
    part, whole = _seconds(capture, ops), _seconds(capture, capture.ops)
    return float(min(part.sum() / whole.sum(), np.median(part[whole > 0] / whole[whole > 0])))


def _dominant(capture: Capture, computing: float, explained: set[int | str]) -> Iterator[Finding]:
    by_layer: dict[int, list[Op]] = {}
    for op in capture.ops:
        if isinstance(op.owner, int):
            by_layer.setdefault(op.owner, []).append(op)
    ranked = sorted(by_layer, key=lambda index: -_seconds(capture, by_layer[index]).sum())
    if len(ranked) < 2 or ranked[0] in explained:
        return
    first, ops = ranked[0], by_layer[ranked[0]]
    share, seconds = _share(capture, ops), sum(op.seconds for op in ops)
    next_s = sum(op.seconds for op in by_layer[ranked[1]])
    least_share, factor = _bar(capture, first)
    if share < least_share or seconds < max(factor * next_s, SHORTEST_S):
        return
    kinds: dict[str, float] = {}
    for op in ops:
        kinds[op.kind] = kinds.get(op.kind, 0.0) + op.seconds
    top = max(kinds, key=kinds.__getitem__)
    if any(op.role == "python" for op in ops if op.kind == top):
        native = advice_for(capture.framework).native_ops
        fix = f"It calls Python. Write that part with {native}, or move it to the pipeline."
    elif capture.layers[first].has_weights:
        fix = "Make it smaller, or give it a smaller input: pool before it, or use fewer channels."
    else:
        fix = (
            "Look for a cheaper way to compute it. If no layer before it has weights, move it "
            "into the input pipeline."
        )
    yield make_finding(
        "dominant-layer",
        summary=f"{_named(capture, first)} takes {_part(capture, ops)} of the ops' time.",
        fix=fix,
        evidence=(
            f"It takes {units.seconds(seconds)} a step, and the next, "
            f"`{capture.name_of(ranked[1])}`, {units.seconds(next_s)}.",
            f"{units.percent(kinds[top] / seconds)} of its time is in `{top}`.",
        ),
        **_advice(capture, first, share, computing),
    )


def _bar(capture: Capture, index: int) -> tuple[float, float]:
    """The share, and the factor over the next layer, from which this one dominates."""
    if not capture.layers[index].has_weights:
        return WITHOUT_WEIGHTS
    around = {layer.parent for layer in capture.layers}
    learning = [
        n for n, layer in enumerate(capture.layers) if layer.has_weights and n not in around
    ]
    if index not in learning or capture.layers[index].source.file:
        return WITH_WEIGHTS
    if len(learning) < FEWEST_LAYERS:
        return inf, inf  # one is the head, and the other is the model
    return FIRST_WITH_WEIGHTS if index == learning[0] else WITH_WEIGHTS


def _loops(capture: Capture) -> Iterator[_Loop]:
    """A loop that Python ran while tracing has left copies of its ops, numbered apart."""
    stems = [(op.owner, op.kind, re.sub(r"_\d+(?=/|_grad|$)", "", op.name)) for op in capture.ops]
    copies: dict[object, float] = {}
    for stem, op in zip(stems, capture.ops, strict=True):
        # One op may launch hundreds of kernels, as a fused RNN does.
        copies[stem] = copies.get(stem, 0.0) + (op.runs if op.device == "CPU" else min(op.runs, 1))
    ops: dict[int | str, list[Op]] = {}
    certain: dict[int | str, Counter[int]] = {}
    likely: dict[int | str, dict[object, int]] = {}
    for stem, op in zip(stems, capture.ops, strict=True):
        lineage = [capture.layers[index] for index in capture.lineage(op.owner)]
        repeated = [layer for layer in lineage if layer.calls >= FEWEST_TURNS]
        owner, turns = op.owner, 0
        if op.loop is not None and op.runs >= FEWEST_TURNS:
            owner, turns = op.loop, round(op.runs)
        elif repeated:
            parent = repeated[-1].parent
            owner, turns = OUTSIDE if parent is None else parent, repeated[-1].calls
        elif copies[stem] < FEWEST_TURNS and op.role != "loop state":
            continue
        if op.phase == "optimizer" or not (isinstance(owner, int) or owner == OUTSIDE):
            continue
        ops.setdefault(owner, []).append(op)
        if op.role == "control":
            continue
        if turns:
            certain.setdefault(owner, Counter())[turns] += 1
        elif op.phase == "forward" and copies[stem] >= FEWEST_TURNS:
            likely.setdefault(owner, {})[stem] = round(copies[stem])
    for owner, inside in ops.items():
        if counts := certain.get(owner) or Counter(likely.get(owner, {}).values()):
            turns = min(counts, key=lambda turns: (-counts[turns], turns))
            yield _Loop(owner, inside, turns, owner in certain)


def _about_loop(capture: Capture, loop: _Loop, computing: float, batch: float) -> Finding | None:
    working = [op for op in loop.ops if op.role != "control"]
    share, runs = _share(capture, loop.ops), sum(op.runs for op in working)
    layer = capture.layers[loop.owner] if isinstance(loop.owner, int) else Layer("", "")
    axis = "time" if layer.unfused_by is not None else _axis(layer.shape, batch, loop.turns)
    is_loop = loop.is_certain or axis or loop.turns >= FEWEST_UNEXPLAINED_TURNS
    if share < (PER_EXAMPLE_SHARE if axis == "batch" else LOOP_SHARE) or not is_loop:
        return None
    usual_s = sum(op.median_s * op.runs for op in working) / runs
    in_large = sum(op.seconds for op in working if op.median_s > LARGE_OP_S)
    is_small = usual_s <= SMALL_OP_S and (
        layer.unfused_by is not None or in_large < sum(op.seconds for op in working) / 2
    )
    if not (axis == "batch" or layer.unfused_by or (is_small and runs >= FEWEST_RUNS)):
        return None
    who, cost = (
        _named(capture, loop.owner),
        f"That takes {_part(capture, loop.ops)} of the ops' time",
    )
    is_compiled = any(op.is_xla for op in loop.ops)
    advice = advice_for(capture.framework)
    experiment = "xla" if advice.try_xla and not is_compiled and axis != "batch" else None
    if layer.unfused_by is not None:
        kind, fix = "unfused-rnn", advice.fuse_rnn(layer, capture.accelerator)
        summary = f"{who} does not use a fused kernel, so it runs one time step at a time. {cost}."
    elif axis == "batch":
        kind, what = "per-example-loop", "image" if len(layer.shape) == 4 else "example"
        summary = f"{who} works on one {what} at a time. {cost}."
        fix = (
            f"{advice.whole_batch}. Augmentation can also move into a `map` of the pipeline, where "
            "it runs beside the model."
        )
    else:
        kind, over = (
            "op-loop",
            f"over {loop.turns:,} time steps" if axis else f"{loop.turns:,} times",
        )
        summary = f"{who} loops {over} with small ops. {cost}."
        fix = (
            "Take out of the loop what does not depend on the iteration before, and apply it to "
            "all "
            f"iterations at once. {advice.loop_remedy}"
        ).rstrip()
    return make_finding(
        kind,
        summary=summary,
        fix=f"{fix} {advice.try_xla}" if experiment else fix,
        evidence=(
            f"The loop runs {units.number(runs)} ops a step, of {units.seconds(usual_s)} each.",
        ),
        experiment=experiment,
        **_advice(capture, loop.owner, share, computing),
    )


def _axis(shape: tuple[int | None, ...], batch: float, turns: int) -> str | None:
    """What a loop of so many turns goes over. An op may stand in it more than once."""
    sizes = {"batch": (shape[0] if shape else None) or batch}
    if len(shape) in (3, 5) or (len(shape) == 2 and shape[1] != sizes["batch"]):
        # A time axis that is as long as the batch is the likelier of the two.
        sizes = {"time": shape[1] or np.nan, **sizes}
    for times in (1, 2, 3, 4):
        for axis, size in sizes.items():
            if size >= FEWEST_TURNS and abs(turns - times * size) <= times:
                return axis
    return None


def _part(capture: Capture, ops: Sequence[Op]) -> str:
    return units.percent(sum(op.seconds for op in ops) / capture.op_s)


def _source(capture: Capture, owner: int | str) -> Source:
    """The user's innermost code that holds it."""
    if isinstance(owner, str):
        return capture.source
    sources = (capture.layers[index].source for index in capture.lineage(owner))
    return next((source for source in sources if source.file), Source())


def _named(capture: Capture, owner: int | str) -> str:
    if isinstance(owner, str):
        return f"The step ({capture.source})" if capture.source.file else "The step"
    layer = capture.layers[owner]
    what = str(layer.source) if layer.source.file else layer.kind
    return f"The {'model' if layer.is_model else 'layer'} `{capture.name_of(owner)}` ({what})"


def _advice(capture: Capture, owner: int | str, share: float, computing: float) -> dict[str, Any]:
    gain = speedup_without(share * computing) if computing >= 0 else None
    fields = {"severity": "advice", "estimated_speedup": gain}
    return fields | at(_source(capture, owner))
