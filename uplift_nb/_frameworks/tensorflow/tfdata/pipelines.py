"""Follows the iterators that feed one run."""

import threading
from array import array
from dataclasses import dataclass, replace
from math import nan
from time import perf_counter
from typing import Any

import numpy as np

from uplift_nb._core.measurements import Floats, Stage
from uplift_nb._frameworks.tensorflow import python_calls
from uplift_nb._frameworks.tensorflow.tfdata.align import NESTING_KINDS, Aligner
from uplift_nb._frameworks.tensorflow.tfdata.answers import with_answers
from uplift_nb._frameworks.tensorflow.tfdata.describe import describe, works_ahead
from uplift_nb._frameworks.tensorflow.tfdata.feeds import Feed
from uplift_nb._frameworks.tensorflow.tfdata.stage_timing import IteratorState, StageTimer
from uplift_nb._recorder.devices import History
from uplift_nb._recorder.loader import UNTIMED_WORKERS
from uplift_nb._recorder.probes import InputProbe
from uplift_nb._recorder.tracing import Timings

_AUTOTUNE_OFF = "TensorFlow gives no stage timings for this dataset, as with autotuning off"
# A loop that builds another pipeline for every step must not make us hold them all.
MOST_PIPELINES = 8


@dataclass
class _Followed:
    feed: Feed
    timer: StageTimer
    state: IteratorState
    # Turns the iterator's count into the run's; None if its gaps are not needed.
    offset: int | None


class RunPipelines(InputProbe):
    def __init__(self, stand_in: Stage | None) -> None:
        super().__init__()
        # Set for input that Keras wraps in a pipeline of its own, which then shows as this stage.
        self._stand_in = stand_in
        self._timers: dict[tuple[Any, ...], StageTimer] = {}
        self._followed: dict[int, _Followed] = {}
        self._gaps = (0, array("d"))  # the number of the first one, and all from there on
        self._buffered = History(["memory_bytes"])
        self._polling = threading.Lock()

    @property
    def needs_samples(self) -> bool:
        return self.python_clock() > 0

    @property
    def explains_waits(self) -> bool:
        stages = [stage for timer in [*self._timers.values()] for stage in timer.pipeline.stages]
        is_timed = stages and not self.unavailable
        return bool(is_timed) and not any(s.python or s.kind in NESTING_KINDS for s in stages)

    def attach(self, feed: Feed, fetches: int, in_graph: bool) -> None:
        dataset = getattr(feed.iterator(), "_dataset", None)
        if dataset is None or feed.serial in self._followed:
            return
        pipeline = describe(dataset)
        # A dataset that is built again for each epoch is still the same pipeline.
        key = tuple((stage.label, stage.source, stage.written_at) for stage in pipeline.stages)
        if key not in self._timers and len(self._timers) >= MOST_PIPELINES:
            return
        if key not in self._timers:
            # Not on a thread of ours: Python 3.11 can fail when two threads parse source at once,
            # and AutoGraph parses the user's as a run begins.
            if not self._stand_in:
                stages = feed.faults.guard("pipeline analysis", with_answers, dataset, pipeline)
                pipeline = replace(pipeline, stages=stages or pipeline.stages)
            self._timers[key] = StageTimer(pipeline)
        timer = self._timers[key]
        timer.tokens, timer.is_fetched_in_graph = pipeline.tokens, in_graph
        timer.start_clocks()
        offset = fetches - (feed.first_count or 0) if in_graph else None
        state = IteratorState(Aligner(timer.pipeline.root))
        self._followed[feed.serial] = _Followed(feed, timer, state, offset)
        self._note_timings(feed)
        self.overlaps |= works_ahead(dataset, pipeline.stages, autotunes=feed.has_timings)

    def poll(self) -> None:
        with self._polling:
            buffered = None
            for serial, followed in list(self._followed.items()):
                model = followed.feed.model()
                if model is not None:
                    followed.timer.add(followed.state, model, perf_counter())
                    held = sum(node.buffered_bytes for node in model.nodes.values())
                    buffered = max(buffered or 0, held)
                    if followed.offset is not None:
                        self._add_gaps(model, followed.offset)
                self._note_timings(followed.feed)
                if followed.feed.iterator() is None:
                    self._followed.pop(serial, None)  # `close` does not wait for a slow poll
            if buffered is not None:
                self._buffered.append(perf_counter(), 0.0, {"memory_bytes": buffered})

    def resume(self) -> None:
        """Training and validation may share a Python function, as after `take` and `skip`."""
        for timer in list(self._timers.values()):
            timer.start_clocks()

    def _note_timings(self, feed: Feed) -> None:
        if not feed.has_timings:
            self.unavailable["stages"] = UNTIMED_WORKERS if self._stand_in else _AUTOTUNE_OFF

    def _add_gaps(self, model: Any, offset: int) -> None:
        """tf.data keeps only the latest gaps, and a fetch in progress has added one already."""
        gaps = np.array(model.gap_times[:], dtype=float) / 1e6
        count = model.nodes[model.output].num_elements
        if not len(gaps):
            return
        first = offset + count - 1 - len(gaps)
        if len(gaps) == count or self._agreement(gaps, first + 1) > self._agreement(gaps, first):
            first += 1
        offset, known = self._gaps
        first -= offset
        if first < 0:
            gaps, first = gaps[-first:], 0
        known.fromlist([nan] * (first + len(gaps) - len(known)))
        known[first : first + len(gaps)] = array("d", gaps.tobytes())

    def _agreement(self, gaps: Floats, first: int) -> int:
        return int((self.gaps(first, first + len(gaps)) == gaps).sum()) if first >= 0 else 0

    def gaps(self, first: int, stop: int) -> Floats:
        offset, known = self._gaps
        found, start = np.full(stop - first, nan), max(first, offset)
        part = np.frombuffer(known[start - offset : max(stop - offset, 0)], dtype=np.float64)
        found[start - first : start - first + len(part)] = part
        return found

    def forget_gaps(self, before: int) -> None:
        offset, known = self._gaps
        self._gaps = (before, known[before - offset :])

    def python_clock(self) -> float:
        return sum(c.wall_s for timer in [*self._timers.values()] for c in timer.clocks.values())

    def traced_lines(self) -> list[Timings]:
        clocks = (clock for timer in [*self._timers.values()] for clock in timer.clocks.values())
        return [clock.lines.read() for clock in clocks if clock.lines]

    def stages(self, fetches: int) -> list[Stage]:
        stages: list[Stage] = []
        for timer in list(self._timers.values()):
            first = len(stages)
            stages += [_shifted(stage, first) for stage in timer.stages(fetches)]
        return [_collapsed(self._stand_in, stages)] if self._stand_in and stages else stages

    def buffered_bytes(self) -> tuple[Floats, Floats] | None:
        time_s, _, peaks = self._buffered.rows().T
        return (time_s, peaks) if len(time_s) else None

    def close(self) -> None:
        self._followed = {}
        ours = {id(clock) for timer in self._timers.values() for clock in timer.clocks.values()}
        for token, clock in list(python_calls.clocks.items()):
            if id(clock) in ours:
                python_calls.clocks.pop(token, None)


def _shifted(stage: Stage, by: int) -> Stage:
    if not by:
        return stage
    return replace(
        stage,
        consumer=None if stage.consumer is None else stage.consumer + by,
        fused_with=None if stage.fused_with is None else stage.fused_with + by,
    )


def _collapsed(stand_in: Stage, stages: list[Stage]) -> Stage:
    python = next((stage for stage in stages if stage.python), Stage(None, "", ""))
    timed = [stage.per_batch_s for stage in stages if stage.per_batch_s >= 0]
    per_batch_s = sum(timed) if timed else nan
    return replace(
        stand_in,
        elements=stages[-1].elements,
        element_bytes=stages[-1].element_bytes,
        per_element_s=per_batch_s,
        per_batch_s=per_batch_s,
        buffer_fill=stages[-1].buffer_fill,
        # With workers, what we time is only the wait for them.
        python_per_batch_s=nan if stand_in.parallel else python.python_per_batch_s,
        python_cpu_per_batch_s=nan if stand_in.parallel else python.python_cpu_per_batch_s,
    )
