"""Adds up tf.data's counters for one pipeline, over polls and over epochs."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from math import nan
from typing import Any

from uplift_nb._core.measurements import Stage
from uplift_nb._core.summary import ratio
from uplift_nb._frameworks.tensorflow import python_calls
from uplift_nb._frameworks.tensorflow.python_calls import Clock
from uplift_nb._frameworks.tensorflow.tfdata.align import Aligner, Match
from uplift_nb._frameworks.tensorflow.tfdata.describe import DatasetOp, Pipeline
from uplift_nb._recorder.line_timer import LineTimer
from uplift_nb._recorder.probes import count_in_step

_MAP_NODE = re.compile("(Parallel)?Map")


@dataclass
class _Totals:
    """Of one op, or of ops that were fused."""

    ops: tuple[DatasetOp, ...]
    own_s: float = 0.0
    elements: float = 0.0
    produced_bytes: float = 0.0
    inner_s: float = 0.0
    inner_map_s: float = 0.0
    inner_elements: float = 0.0
    ratio: float = 0.0  # elements taken for each one given, if that is fixed
    parallelism: float = 1.0
    fill_sum: float = 0.0
    fill_polls: int = 0
    buffer_bytes: float = nan
    active_until: float = nan
    books_waiting: bool = False


@dataclass
class IteratorState:
    aligner: Aligner
    counters: dict[int, tuple[int, int, int]] = field(default_factory=dict)  # as last read


class StageTimer:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.clocks: dict[int, Clock] = defaultdict(lambda: Clock(LineTimer()))  # by stage
        self.batches = 0
        self.is_fetched_in_graph = False  # where each batch counts as a step
        self._first_batches: int | None = None  # some of which may have fed an earlier run
        self._totals: dict[DatasetOp, _Totals] = {}
        self.tokens = pipeline.tokens  # of the latest dataset, which may have been built again

    def add(self, state: IteratorState, model: Any, now: float) -> None:
        before, state.counters = state.counters, {}

        def growth(node: Any) -> tuple[float, int, int]:
            """Nodes come and go with their datasets, so each is followed by its id."""
            counters = (node.processing_time, node.num_elements, node.bytes_produced)
            time, elements, produced = before.get(node.id, (0, 0, 0))
            state.counters[node.id] = counters
            return (counters[0] - time) / 1e9, counters[1] - elements, counters[2] - produced

        self.batches += growth(model.nodes[model.output])[1]
        if self._first_batches is None:
            self._first_batches = self.batches
        for match in state.aligner.matches(model):
            totals = self._totals.get(match.ops[0]) or _Totals(match.ops)
            self._totals[match.ops[0]] = totals
            seconds, elements, produced = growth(match.node)
            totals.own_s += seconds
            if not match.counts:
                continue
            totals.elements += elements
            totals.produced_bytes += produced
            if elements:
                totals.active_until = now
            for top in match.inner:
                for node in state.aligner.subtree(top):
                    seconds, elements, _ = growth(node)
                    totals.inner_s += seconds
                    totals.inner_map_s += seconds if _MAP_NODE.match(node.name) else 0.0
                    totals.inner_elements += elements if node is top else 0
            _read_settings(totals, match, running=model.nodes[model.output].num_elements > 1)

    def start_clocks(self) -> None:
        for token, stage in self.tokens.items():
            python_calls.clocks[token] = self.clocks[stage]

    def stages(self, fetches: int) -> list[Stage]:
        stages = list(self.pipeline.stages)
        self._fill(stages, self.pipeline.root, 1.0, 0.0)
        if not self.is_fetched_in_graph:
            in_step = count_in_step(self.batches - (self._first_batches or 0), fetches)
            stages = [replace(stage, per_batch_s=stage.per_batch_s * in_step) for stage in stages]
        for index, clock in self.clocks.items():
            stages[index] = stage = replace(
                stages[index],
                python_per_batch_s=ratio(clock.wall_s, fetches),
                python_cpu_per_batch_s=ratio(clock.cpu_s, fetches),
            )
            if stage.hides_work and stage.python_per_batch_s > stage.per_batch_s:
                stages[index] = replace(
                    stage,
                    per_batch_s=stage.python_per_batch_s,
                    per_element_s=ratio(clock.wall_s, stage.elements),
                )
        return stages

    def _fill(self, stages: list[Stage], op: DatasetOp, scale: float, needed: float) -> None:
        """Walks upstream from `op`, which must have given `needed` elements.

        A node that is replaced between two polls takes its counts with it. `scale` makes up for
        that, wherever the consumer's count shows how much was missed.
        """
        totals = self._totals.get(op)
        if totals is None:
            for source in op.inputs:
                self._fill(stages, source, scale, needed if op.may_vanish else 0.0)
            return
        if totals.elements:
            scale = max(scale, needed / totals.elements)
        own_s = 0.0 if totals.books_waiting else totals.own_s
        if totals.inner_elements:
            own_s += totals.inner_s * max(1.0, totals.elements / totals.inner_elements)
        indices = sorted({other.stage for other in totals.ops})
        for index in indices:
            stages[index] = self._timed(stages[index], totals, own_s * scale, scale, indices)
            if index in self.pipeline.inner_maps and totals.inner_map_s > totals.inner_s / 2:
                stages[index] = replace(stages[index], source=self.pipeline.inner_maps[index])

        last = totals.ops[-1]
        # A cache stops reading its input, and a concatenation reads one input at a time.
        fixed = totals.ratio if last.kind not in ("cache", "branch") else 0.0
        for source in last.inputs:
            # These two read their input at the start, so a late miss says nothing about it.
            inherited = 1.0 if last.kind in ("cache", "skip") else scale
            self._fill(stages, source, inherited, totals.elements * scale * fixed)

    def _timed(
        self, stage: Stage, totals: _Totals, own_s: float, scale: float, fused: list[int]
    ) -> Stage:
        per_batch_s = ratio(own_s, self.batches)
        if stage.elements >= 0:  # a further op of a stage that has several
            return replace(
                stage,
                per_batch_s=stage.per_batch_s + per_batch_s,
                per_element_s=stage.per_element_s + ratio(own_s, stage.elements),
                parallelism=max(stage.parallelism, totals.parallelism),
            )
        # A map that was fused into a batch is counted in examples, not in batches.
        each = totals.ratio or 1.0 if stage.kind == "map" and len(fused) > 1 else 1.0
        elements = totals.elements * scale * each
        return replace(
            stage,
            elements=elements,
            element_bytes=ratio(totals.produced_bytes, totals.elements * each),
            per_element_s=ratio(own_s, elements),
            per_batch_s=per_batch_s,
            parallelism=totals.parallelism,
            buffer_fill=ratio(totals.fill_sum, totals.fill_polls),
            buffer_bytes=totals.buffer_bytes,
            fused_with=fused[0] if len(fused) > 1 else None,
            active_until_s=totals.active_until,
            hides_work=stage.kind in ("interleave", "generator", "reader")
            and totals.inner_elements < min(10.0, totals.elements / 2),
        )


def _read_settings(totals: _Totals, match: Match, *, running: bool) -> None:
    node = match.node
    settings = {parameter.name: parameter.state_value for parameter in node.parameters}
    totals.ratio = node.ratio
    if "Legacy" in node.name:
        settings["parallelism"] = next(p.value for p in node.parameters if p.name == "cycle_length")
    totals.parallelism = max(settings.get("parallelism", 1.0), 1.0)
    # A parallel interleave's workers book the time that they wait for its input as their own.
    totals.books_waiting = "ParallelInterleave" in node.name
    if node.buffered_bytes > 0 and not node.buffered_bytes <= totals.buffer_bytes:
        totals.buffer_bytes = node.buffered_bytes
    capacity = settings.get("buffer_size", 0.0)
    if "Shuffle" in node.name:
        capacity = match.ops[-1].size
    # The first step's tracing lets every buffer fill.
    if running and capacity > 0:
        totals.fill_sum += min(node.buffered_elements / capacity, 1.0)
        totals.fill_polls += 1
