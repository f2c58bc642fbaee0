"""The verdict on a running cluster, of which only each worker's latest means are known.

It picks stragglers by the same rules as `cluster.py`, which has every step and can name the cause.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import nan
from typing import Literal, NamedTuple

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.workers import Scraped, WorkerRow
from uplift_nb._diagnosis.advice import NO_LAUNCHER
from uplift_nb._diagnosis.stragglers import Straggler, are_inputs_alike, pick, usual

# Two and a half of Prometheus's default intervals.
STALE_SCRAPE_S = 150.0
# A worker has stopped once its last step is this old, and as old as this many of its steps.
STOPPED_S, STOPPED_STEPS = 30.0, 5
FEWEST_STEPS = 10
# Workers that train in step have equally long steps, but are scraped at different moments.
IN_STEP_FACTOR = 1.5

_DOWN, _STALE, _STOPPED, _STARTING = "down", "stale", "stopped", "starting"
_PARTS = {"input_wait_s": "waiting for input", "compute_s": "compute", "host_s": "host work"}

Trouble = Literal["straggler", "absent", "unknown", "none"]


class LiveVerdict(NamedTuple):
    trouble: Trouble
    title: str
    summary: str
    rows: tuple[WorkerRow, ...]  # in the order of the workers


def judge_live(workers: Sequence[Scraped]) -> LiveVerdict:
    rows = [_row(worker) for worker in workers]
    doubt = _doubt(workers, rows)
    suspects = [] if doubt else pick([r.step_s for r in rows], _comparable(rows))
    stragglers = [each for each in suspects if not _only_lags(workers, rows, each.position)]
    for straggler in stragglers:
        rows[straggler.position] = replace(rows[straggler.position], is_straggler=True)
    return _conclude(workers, rows, stragglers, doubt)


def _state(worker: Scraped) -> str:
    if not worker.is_up:
        return _DOWN
    if worker.scrape_age_s > STALE_SCRAPE_S:
        return _STALE
    if worker.step_age_s > max(STOPPED_S, STOPPED_STEPS * worker.step_s):
        return _STOPPED
    return "" if worker.step_s > 0 else _STARTING


def _plain(label: str) -> str:
    """Backticks and line breaks have a meaning in a card."""
    return " ".join(label.replace("`", "'").split())


def _row(worker: Scraped) -> WorkerRow:
    """Old figures are left out, so that they are not taken for present ones."""
    state = _state(worker)
    name = _plain(worker.name or worker.labels.get("instance", "") or worker.host)
    row = WorkerRow(name, _plain(worker.host))
    if state:
        remarks = {
            _DOWN: "down",
            _STALE: f"stale: scraped {_span(worker.scrape_age_s)} ago",
            _STOPPED: f"no step for {_span(worker.step_age_s)}",
            _STARTING: "warming up" if worker.steps > 0 else "no step yet",
        }
        return replace(row, remark=remarks[state])
    return replace(
        row,
        step_s=worker.step_s,
        input_wait_s=worker.parts.get("input_wait", nan),
        compute_s=worker.parts.get("compute", nan),
        host_s=worker.parts.get("host", nan),
        sync_s=worker.parts.get("sync", nan),
    )


def _span(seconds: float) -> str:
    return f"{seconds / 60:,.0f} min" if seconds >= 120 else f"{seconds:.0f} s"


def _are_several_jobs(workers: Sequence[Scraped]) -> bool:
    names = [worker.name for worker in workers if worker.is_up]
    sizes = {worker.cluster_size for worker in workers if worker.is_up}
    return any(sizes) and (len(sizes) > 1 or len(set(names)) < len(names))


def _doubt(workers: Sequence[Scraped], rows: Sequence[WorkerRow]) -> str:
    """Why these workers cannot be held against one another, if they cannot."""
    training = [worker for worker in workers if not _state(worker)]
    if _are_several_jobs(workers):
        return "They belong to several jobs: choose one with `--label NAME=VALUE`."
    if len(training) < 2:
        return "It takes two that train to find a straggler."
    if not training[0].cluster_size:
        return NO_LAUNCHER
    if min(worker.steps for worker in training) < FEWEST_STEPS:
        return "It is too early to compare them."
    lengths = sorted(worker.step_s for worker in training)
    if lengths[-1] > IN_STEP_FACTOR * lengths[0]:
        return (
            f"Their steps take from {units.seconds(lengths[0])} to {units.seconds(lengths[-1])}: "
            "their speed has just changed, or they do not train in step."
        )
    if sum(local_s >= 0 for local_s in _comparable(rows)) < 2:
        return "The parts of their steps could not be measured, so a straggler cannot be seen."
    return ""


def _shared_parts(rows: Sequence[WorkerRow]) -> list[str]:
    """The parts of their own work that all have measured. Compute is own only beside `sync_s`."""
    timed = [row for row in rows if row.step_s > 0]
    parts = [part for part in _PARTS if all(getattr(row, part) >= 0 for row in timed)]
    return [p for p in parts if p != "compute_s" or all(row.sync_s >= 0 for row in timed)]


def _comparable(rows: Sequence[WorkerRow]) -> list[float]:
    parts = _shared_parts(rows)
    return [sum(getattr(row, part) for part in parts) if parts else nan for row in rows]


def _longer_part(rows: Sequence[WorkerRow], position: int) -> tuple[str, int]:
    """That in which this worker exceeds a usual one most, and the position of that one."""
    reference = usual(_comparable(rows)) or 0
    own, other = rows[position], rows[reference]
    return max(_shared_parts(rows), key=lambda p: getattr(own, p) - getattr(other, p)), reference


def _only_lags(workers: Sequence[Scraped], rows: Sequence[WorkerRow], position: int) -> bool:
    part, reference = _longer_part(rows, position)
    stages_s = (workers[each].slowest_stage_s for each in (position, reference))
    return part == "input_wait_s" and are_inputs_alike(rows[position].step_s, *stages_s)


def _absences(workers: Sequence[Scraped], rows: Sequence[WorkerRow]) -> tuple[int, list[str]]:
    """How many do not report, and a sentence for each reason."""
    count, sentences = 0, []
    for state, words in (
        (_DOWN, "Down (ended, dead or out of reach)"),
        (_STALE, "Not scraped lately"),
    ):
        names = [r.name for r, w in zip(rows, workers, strict=True) if _state(w) == state]
        count += len(names)
        sentences += [f"{words}: {units.listed(sorted(names))}."] if names else []
    size = max((worker.cluster_size for worker in workers if worker.is_up), default=0)
    unseen = 0 if _are_several_jobs(workers) else size - len(workers)
    if unseen > 0:
        sentences.append(f"Not listed: {unseen:,} of the job's {size:,} workers.")
    return count, sentences


def _conclude(
    workers: Sequence[Scraped],
    rows: Sequence[WorkerRow],
    stragglers: Sequence[Straggler],
    doubt: str,
) -> LiveVerdict:
    absent, absences = _absences(workers, rows)
    states = [_state(worker) for worker in workers]
    timed = [row for row in rows if row.step_s > 0]

    def say(trouble: Trouble, title: str, *sentences: str) -> LiveVerdict:
        return LiveVerdict(trouble, title, " ".join(filter(None, sentences)), tuple(rows))

    def some(count: int, words: str) -> str:
        verb = "is" if count == 1 else "are"
        return f"{count:,} of {units.count(len(rows), 'worker')} {verb} {words}"

    if stragglers:
        title, summary = _blame(rows, stragglers)
        return say("straggler", title, summary, *absences)
    if absent:
        return say("absent", some(absent, "not reporting"), *absences)
    if _STOPPED in states:
        reason = "They may be validating, saving, finished, or waiting for one that hangs."
        return say("unknown", some(states.count(_STOPPED), "taking no steps"), reason, *absences)
    if not timed:
        return say("unknown", some(len(rows), "starting"), "No step after warm-up yet.", *absences)
    pace = f"A step takes {units.seconds(float(np.median([row.step_s for row in timed])))}."
    if doubt:
        said = pace if len(timed) == 1 else ""
        return say("unknown", some(len(timed), "training"), said, doubt, *absences)
    parts = _shared_parts(rows)
    if len(parts) < len(_PARTS) or absences or len(timed) < len(rows):
        limit = f"Only {units.listed(_PARTS[p] for p in parts)} could be compared."
        sentences = (pace, limit if len(parts) < len(_PARTS) else "", *absences)
        return say("unknown", "No straggler in what can be seen", *sentences)
    waited = float(np.median([row.input_wait_s / row.step_s for row in timed]))
    alike = f"All do about equal work, and wait for input {units.percent(waited)} of the time."
    return say("none", "No straggler", pace, alike)


def _blame(rows: Sequence[WorkerRow], stragglers: Sequence[Straggler]) -> tuple[str, str]:
    part, reference = _longer_part(rows, stragglers[0].position)
    worst, typical = rows[stragglers[0].position], rows[reference]
    names = units.listed(rows[straggler.position].name for straggler in stragglers)
    title = f"{names} {'holds' if len(stragglers) == 1 else 'hold'} the others back"
    summary = (
        f"{worst.name}{f' on {worst.host}' if worst.host else ''} spends "
        f"{units.seconds(getattr(worst, part))} of each {units.seconds(worst.step_s)} step "
        f"{'' if part == 'input_wait_s' else 'on '}{_PARTS[part]}, where a usual worker spends "
        f"{units.seconds(getattr(typical, part))}."
    )
    return title[:1].upper() + title[1:], summary[:1].upper() + summary[1:]
