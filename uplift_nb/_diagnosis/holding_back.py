"""Cause `straggler`, and what else makes workers wait for each other.

All workers' steps are equally long, so only their own work tells them apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Floats, Run
from uplift_nb._core.summary import known_mean, ratio, slowest_stage_s
from uplift_nb._core.windows import window
from uplift_nb._diagnosis import contention
from uplift_nb._diagnosis.evidence import Evidence, at, is_one_off, speedup_without
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.lockstep import Lockstep, means
from uplift_nb._diagnosis.lost_workers import name_of
from uplift_nb._diagnosis.stragglers import Straggler, are_inputs_alike, pick, usual
from uplift_nb._diagnosis.verdict import judge

FEWEST_CALLS = 4
# In standard errors. A large cluster needs more, since some worker is always unlucky.
SIGNIFICANT = 2.5
# Workers that fill the same cores do not get equal shares of them.
CROWDED_FACTOR = 1.5
ADVICE_SHARE, PROBLEM_SHARE = 0.25, 0.3

# The causes that make a part of a step longer.
_CAUSES = {
    "input": ("input",),
    "host": ("host", "retracing", "contention"),
    "compute": ("throttling", "contention", "retracing", "eager", "placement", "interconnect"),
}
_WORDS = {"input": "waiting for input", "host": "time between steps", "compute": "compute"}
_FIXES = {
    "input": "Compare its storage and its shard of the data with the others'.",
    "host": "Look for work that only this worker does between steps, such as checkpoints or logs.",
    "compute": "Compare its hardware and its batches with the others'. If it is the machine, "
    "replace it; if its examples are longer, spread them evenly.",
}


def alone(together: Lockstep, position: int) -> Run:
    """A worker's run for the ordinary rules. Other workers on its machine are no strangers."""
    run = together.runs[position]
    if together.since > run.first_step:
        run = window(run, together.since)
    run = replace(run, worker=None)
    others = _neighbours(together, position)
    if not (others and run.devices_of("process")):
        return run
    uses = [Evidence(other).of_family("utilization") * other.cores for other in others]
    more = float(np.nansum(uses)) / run.cores

    def with_neighbours(device: Device) -> Device:
        if device.kind != "process":
            return device
        return replace(device, metrics={"utilization": device["utilization"] + more})

    family = Evidence(replace(run, devices=tuple(map(with_neighbours, run.devices))))
    if any(f.id == "shared-cores" and f.severity == "problem" for f in contention.findings(family)):
        return run
    return replace(run, devices=tuple(d for d in run.devices if d.kind != "scheduler"))


def _neighbours(together: Lockstep, position: int) -> list[Run]:
    own = together.runs[position]
    host = own.setting.host
    return [run for run in together.runs if host and run.setting.host == host and run is not own]


def _comparable_s(together: Lockstep) -> list[float]:
    return list(np.where(together.calls >= FEWEST_CALLS, together.local_s, np.nan))


def can_compare(together: Lockstep) -> bool:
    return usual(_comparable_s(together)) is not None


def stragglers(together: Lockstep) -> list[Straggler]:
    """Those whose excess is no matter of luck."""
    local_s = _comparable_s(together)
    reference = usual(local_s)
    if reference is None:
        return []
    needed = max(SIGNIFICANT, np.sqrt(2 * np.log(len(local_s))) + 0.5)

    def is_sure(position: int) -> bool:
        excess = together.local[position] - together.local[reference]
        excess = excess[~np.isnan(excess)][:: together.longest.batches_per_call]
        if len(excess) < FEWEST_CALLS or is_one_off(np.maximum(excess, 0)):
            return False
        part = _longer_part(together, position, reference)[0]
        stages_s = (slowest_stage_s(together.runs[each].stages) for each in (position, reference))
        if part == "input" and are_inputs_alike(together.step_s, *stages_s):
            return False
        if (
            local_s[position] < CROWDED_FACTOR * local_s[reference]
            and part == "compute"
            and _neighbours(together, position)
            and Evidence(together.runs[position]).cpu_is_saturated
        ):
            return False
        return bool(excess.mean() * np.sqrt(len(excess)) >= needed * excess.std(ddof=1))

    return [s for s in pick([together.step_s] * len(local_s), local_s) if is_sure(s.position)]


def findings(together: Lockstep, found: Sequence[Straggler], most: int) -> Iterator[Finding]:
    local_s = _comparable_s(together)
    reference = usual(local_s)
    if reference is None or not found:
        return
    slow = {straggler.position for straggler in found}
    next_s = np.nanmax([s for position, s in enumerate(local_s) if position not in slow])
    common = {f.id for f in judge([alone(together, reference)]).findings if f.severity == "problem"}
    for straggler in found[:most]:
        finding = _finding(together, straggler.position, reference, common)
        # Where all are noisy, the next in line is hardly quicker than the straggler.
        gained_s = max(local_s[straggler.position] - next_s, 0.0)
        facts = list(finding.evidence)
        if others := [name_of(together.runs[s.position]) for s in found if s is not straggler]:
            facts.append(
                f"Also slow: {units.listed(others, 5)}. The gain comes only once all of them are "
                "fixed."
            )
        speedup = speedup_without(gained_s / together.step_s)
        yield replace(finding, evidence=tuple(facts), estimated_speedup=speedup)


def _longer_part(together: Lockstep, position: int, reference: int) -> tuple[str, Floats]:
    """That in which one worker exceeds the other most, with the mean seconds of each."""
    both = ~np.isnan(together.local[[position, reference]]).any(axis=0)
    seconds = {
        part: means(table[[position, reference]][:, both]) for part, table in together.parts.items()
    }
    part = max(seconds, key=lambda part: np.nan_to_num(-np.diff(seconds[part])[0], nan=-np.inf))
    return part, seconds[part]


def _finding(together: Lockstep, position: int, reference: int, common: set[str]) -> Finding:
    run = together.runs[position]
    part, seconds = _longer_part(together, position, reference)
    if any(other is together.runs[reference] for other in _neighbours(together, position)):
        common = common | {"shared-cores"}
    # What ails the others as well does not explain the difference, but a stage may be slow in all.
    own = next(
        (
            finding
            for finding in judge([alone(together, position)]).findings
            if finding.cause in _CAUSES[part]
            and finding.estimated_speedup
            and (finding.cause == part or finding.id not in common)
        ),
        None,
    )
    slow_s, usual_s = (units.seconds(s) for s in seconds)
    host = run.setting.host
    summary = (
        f"{name_of(run).capitalize()}{f', on {host},' if host else ''} holds the others back, by "
        f"{_WORDS[part]}: {slow_s} a step, against {usual_s} in the others."
    )
    facts = [f"All workers' steps take {units.seconds(together.step_s)}."]
    if together.is_timed:
        own_s, other_s = map(units.seconds, means(together.sync[[position, reference]]))
        other = name_of(together.runs[reference])
        facts[0] += f" Of that it spends {own_s} in collectives, and {other} {other_s}."
    examples = means(together.steady("examples")[[position, reference]])
    if examples[0] > 1.1 * examples[1]:
        sizes = " examples, against ".join(map(units.number, examples))
        facts.append(f"Its batches are larger: {sizes}.")
    finding = make_finding(
        "straggler",
        severity="problem",
        summary=summary,
        fix=_FIXES[part],
        evidence=tuple(facts),
        worker=run.worker.index if run.worker else None,
        host=host or None,
        worker_cause=part,
        **(at(run.step_source) if part == "compute" else {}),
    )
    if own is None:
        return finding
    return replace(
        finding,
        summary=f"{summary} {own.summary}",
        fix=f"{_FIXES[part]} {own.fix}" if own.cause == "input" else own.fix,
        evidence=(*facts, *own.evidence),
        worker_cause=own.cause,
        **{name: getattr(own, name) for name in ("stage", "function", "file", "line", "layer")},
        _stage_index=own._stage_index,
    )


def waiting(together: Lockstep) -> Iterator[Finding]:
    """With no straggler. Whoever comes last to a step's collectives pays only for the exchange."""
    if not (together.is_timed and can_compare(together)):
        return
    steps = (together.sync >= 0).sum(axis=0) >= 2
    if not steps.any():
        return
    sync = together.sync[:, steps]
    exchange = np.nanmin(sync, axis=0)
    lost = means(sync.T) - exchange
    if (share := ratio(exchange.mean(), together.step_s)) >= ADVICE_SHARE:
        yield make_finding(
            "slow-exchange",
            severity="advice",
            summary=f"Collectives take {units.percent(share)} of a step, "
            f"{units.seconds(exchange.mean())}, even in the worker that reaches them last.",
            fix="Do more work for each exchange, with larger batches or by accumulating gradients. "
            "On GPUs use NCCL, and check the network between the machines.",
            estimated_speedup=speedup_without(share),
        )
    if not (share := ratio(lost.mean(), together.step_s)) >= ADVICE_SHARE:
        return
    last = np.nan_to_num(together.local[:, steps], nan=-1).argmax(axis=0)
    excess = {
        part: known_mean(table[last, np.flatnonzero(steps)] - means(table[:, steps].T))
        for part, table in together.parts.items()
    }
    part = max(excess, key=lambda part: np.nan_to_num(excess[part], nan=-np.inf))
    lost_to = np.bincount(last, lost)
    is_problem = part != "compute" and ratio(excess[part], together.step_s) >= PROBLEM_SHARE
    yield make_finding(
        "uneven-workers",
        cause=part,
        severity="problem" if is_problem and not is_one_off(lost) else "advice",
        summary=f"Workers wait for each other {units.percent(share)} of the time, though none is "
        f"steadily slow. What varies from step to step is {_WORDS[part]}.",
        fix={
            "input": "Let each worker prefetch more batches, to cover its slow ones.",
            "host": "Have all workers do their occasional work in the same step.",
            "compute": "Give the workers batches of similar cost, and cores of their own.",
        }[part],
        evidence=(
            f"{units.percent(lost_to.max() / lost_to.sum())} of the wait was for "
            f"{name_of(together.runs[lost_to.argmax()])}.",
        ),
        estimated_speedup=speedup_without(share),
    )
