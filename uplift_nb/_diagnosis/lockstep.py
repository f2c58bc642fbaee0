"""Lays the workers' steps side by side, by their numbers. No clock is compared with another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np

from uplift_nb._core.measurements import Flags, Floats, Run
from uplift_nb._core.summary import known_mean, ratio
from uplift_nb._core.workers import UNTIMED_SYNC
from uplift_nb._diagnosis.handover import discount_handover
from uplift_nb._diagnosis.pooling import pooled

FEWEST_POOLED_STEPS = 10


def by_worker(runs: Sequence[Run]) -> list[list[Run]]:
    """Each worker's runs, in order, without any that it trained by itself."""
    groups: dict[int, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.worker.rank if run.worker else -1, []).append(run)
    return [
        pooled(_in_step(groups[rank]), lambda run: run.step_count <= FEWEST_POOLED_STEPS)
        for rank in sorted(groups)
    ]


def _in_step(runs: list[Run]) -> list[Run]:
    def has_collectives(run: Run) -> bool:
        return UNTIMED_SYNC in run.unavailable or bool((run.steps.sync_s >= 0).any())

    if not any(map(has_collectives, runs)):
        return runs
    return [run for run in runs if has_collectives(run) or not run.step_count]


def rounds(workers: Sequence[Sequence[Run]]) -> list["Lockstep"]:
    return [Lockstep(tuple(run for run in runs if run)) for runs in zip_longest(*workers)]


def means(table: Floats) -> Floats:
    """Of each row's known values."""
    known = (~np.isnan(table)).sum(axis=1)
    return np.asarray(np.nansum(table, axis=1) / np.where(known, known, np.nan))


@dataclass(frozen=True)
class Lockstep:
    """One run of each worker. Tables have a row for each, and NaN for a step that it lacks."""

    runs: tuple[Run, ...]
    since: int = 0

    @cached_property
    def longest(self) -> Run:
        return max(self.runs, key=lambda run: run.step_count)

    @property
    def first(self) -> int:
        return max(self.longest.first_step, self.since)

    def _table(self, column: str, first: int, stop: int) -> Floats:
        table = np.full((len(self.runs), stop - first), np.nan)
        for row, run in zip(table, self.runs, strict=True):
            start, end = max(run.first_step, first), min(run.step_count, stop)
            if start < end:
                values = getattr(run.steps, column)[start - run.first_step : end - run.first_step]
                row[start - first : end - first] = values
        return table

    @cached_property
    def _steady(self) -> Flags:
        """One worker's warm-up holds up the others, in that call and in the next."""
        warmup = np.nansum(self._table("warmup", self.first, self.longest.step_count), axis=0) > 0
        after = np.append(np.zeros(self.longest.batches_per_call, dtype=bool), warmup)
        return np.asarray(~(warmup | after[: len(warmup)]))

    def steady(self, column: str) -> Floats:
        return self._table(column, self.first, self.longest.step_count)[:, self._steady]

    @cached_property
    def duration(self) -> Floats:
        return self.steady("duration_s")

    @cached_property
    def sync(self) -> Floats:
        return self.steady("sync_s")

    @cached_property
    def is_timed(self) -> bool:
        """Whether every worker's wait for the others is known."""
        has_steps = (self.duration >= 0).any(axis=1)
        return bool(has_steps.any() and (self.sync[has_steps] >= 0).any(axis=1).all())

    @cached_property
    def parts(self) -> dict[str, Floats]:
        """Of each worker's own work. Compute is left out where it holds a wait for the others."""
        judged = replace(self, runs=tuple(map(discount_handover, self.runs)))
        parts = {"input": judged.steady("input_wait_s"), "host": judged.steady("host_s")}
        if self.is_timed:
            # A step that was timed without a collective had none.
            parts["compute"] = judged.steady("compute_s") - np.nan_to_num(self.sync)
        return parts

    @cached_property
    def local(self) -> Floats:
        parts = np.stack(list(self.parts.values()))
        return np.where(np.isnan(parts).all(axis=0), np.nan, np.nansum(parts, axis=0))

    @cached_property
    def calls(self) -> Floats:
        """How many each worker has to compare."""
        return np.asarray((self.local >= 0).sum(axis=1) / self.longest.batches_per_call)

    @cached_property
    def local_s(self) -> Floats:
        """Means that can be compared, though a worker may lack the steps in which all were slow."""
        level = means(self.local.T)
        return np.asarray(means(self.local - level) + known_mean(level))

    @cached_property
    def step_s(self) -> float:
        return known_mean(means(self.duration.T))

    def total_examples(self, run: Run, size: int) -> Run:
        """`run` with the examples of all `size` workers. They are unknown where one is missing."""
        first, stop = run.first_step, run.step_count
        examples = self._table("examples", first, stop)
        # A worker whose data ends early goes on with empty batches.
        is_empty = np.isnan(examples) & (self._table("duration_s", first, stop) >= 0)
        is_empty &= (examples >= 0).any(axis=1, keepdims=True) & (examples >= 0).any(axis=0)
        totals = np.where(is_empty, 0, examples).sum(axis=0)
        totals = totals if len(self.runs) >= size else np.full(len(totals), np.nan)
        past = run.past
        if past:
            factor = ratio(known_mean(totals), known_mean(run.steps.examples))
            rows = replace(past.stretches.means, examples=past.stretches.means.examples * factor)
            past = replace(past, stretches=replace(past.stretches, means=rows))
        return replace(run, steps=replace(run.steps, examples=totals), past=past)
