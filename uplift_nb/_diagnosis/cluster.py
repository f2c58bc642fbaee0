"""The verdict on a cluster: who holds it back, who was lost, and else what ails all alike."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from uplift_nb._core import units, usage
from uplift_nb._core.cluster import Cluster
from uplift_nb._core.findings import Diagnosis, Finding
from uplift_nb._core.measurements import Run
from uplift_nb._core.summary import known_mean, ratio, summarise_runs
from uplift_nb._core.workers import UNTIMED_SYNC, ClusterDiagnosis, WorkerRow
from uplift_nb._diagnosis import device_memory, holding_back, lost_workers, memory, slowdown
from uplift_nb._diagnosis.account import Account, saving_of
from uplift_nb._diagnosis.evidence import Evidence
from uplift_nb._diagnosis.kinds import KINDS
from uplift_nb._diagnosis.lockstep import Lockstep, by_worker, means, rounds
from uplift_nb._diagnosis.lost_workers import Fate, name_of
from uplift_nb._diagnosis.stragglers import Straggler
from uplift_nb._diagnosis.verdict import MOST_RUNS, SHORTEST_RUN_SHARE, judge

MOST_NAMED = 3
# With this part of a step in collectives, the model is not the limit.
MOSTLY_WAITING = 0.5
_WAITING = ("uneven-workers", "slow-exchange")


class _Round(NamedTuple):
    together: Lockstep  # from where it turned slow, if a straggler made it so
    stragglers: list[Straggler]
    findings: list[Finding]
    pacer: int  # the worker that sets the pace
    seconds: float


def judge_cluster(runs: Sequence[Run], cluster: Cluster) -> ClusterDiagnosis:
    workers = by_worker(runs)
    fates = lost_workers.fates(workers, cluster)
    lost = lost_workers.finding(fates, cluster.size)
    if not workers:
        summary = "No worker recorded any training."
        rows = tuple(WorkerRow(fate.name, remark=fate.remark) for fate in fates)
        return ClusterDiagnosis("unknown", summary, workers=rows, notes=cluster.notes)
    judged = _judged(rounds(workers))
    main = max(judged, key=lambda each: (bool(each.stragglers), each.seconds))
    ordinary = judge([holding_back.alone(each.together, each.pacer) for each in judged])

    lost_all = len(fates) == cluster.size and len({fate.blame for fate in fates}) == 1
    findings = _ranked(judged, main, ordinary, workers, lost, lost_all)
    if findings and findings[0].severity == "problem":
        cause, summary = findings[0].cause, findings[0].summary
        summary += f" {lost.summary}" if lost and lost is not findings[0] else ""
    else:
        cause, summary = _without_problem(main.together, ordinary)
    totals = [_totals(each, cluster.size) for each in judged]
    shown = next(run for run, each in zip(totals, judged, strict=True) if each is main)
    account = Account.of(totals)
    findings = [account.with_gain(each, saving_of(each, shown)) for each in findings]
    rows, notes = tuple(_rows(main, fates, workers)), (*cluster.notes, *_notes(main, cluster))
    # Workers that wait much for each other are not healthy, even if nothing is at fault.
    titles = (KINDS[each.id].title for each in findings if each.id in _WAITING)
    title = next(filter(None, titles), "") if cause == "compute" else ""
    return ClusterDiagnosis(
        cause, summary, findings, totals, shown, title, workers=rows, notes=notes
    )


def _judged(all_rounds: list[Lockstep]) -> list[_Round]:
    seconds = [summarise_runs([together.longest]).total_s for together in all_rounds]
    least_s = max(SHORTEST_RUN_SHARE * max(seconds), sorted(seconds)[-MOST_RUNS:][0])
    judged = []
    for together, length_s in zip(all_rounds, seconds, strict=True):
        found: list[Straggler] = []
        findings: list[Finding] = []
        if length_s >= least_s:
            together, found, findings = _with_stragglers(together)
        is_whole = [run.step_count == together.longest.step_count for run in together.runs]
        slowest = np.where(is_whole, np.nan_to_num(together.local_s), -1).argmax()
        pacer = found[0].position if found else int(slowest)
        judged.append(_Round(together, found, findings, pacer, length_s))
    return judged


def _with_stragglers(together: Lockstep) -> tuple[Lockstep, list[Straggler], list[Finding]]:
    """A worker that turned slow is judged from then on, since the steps before dilute it."""
    run = together.longest
    slow = slowdown.find(run) if run.pooled == 1 else None
    if slow and not slow.has_ended:
        later = Lockstep(together.runs, slow.first)
        if found := holding_back.stragglers(later):
            named = holding_back.findings(later, found, MOST_NAMED)
            return later, found, [slow.dated(finding, run) for finding in named]
    found = holding_back.stragglers(together)
    return together, found, list(holding_back.findings(together, found, MOST_NAMED))


def _ranked(
    judged: list[_Round],
    main: _Round,
    ordinary: Diagnosis,
    workers: list[list[Run]],
    lost: Finding | None,
    lost_all: bool,
) -> list[Finding]:
    held: dict[tuple[int | None, str | None], Finding] = {}
    for each in sorted(judged, key=lambda each: -each.seconds):
        for finding in each.findings:
            held.setdefault((finding.worker, finding.host), finding)
    # An experiment needs the model, which a folder of files does not have.
    common = [replace(f, experiment=None) for f in ordinary.findings]
    if held:
        explained = {finding.worker_cause for finding in held.values()}
        common = [f for f in common if f.cause not in explained and f.id != "turned-slow"]
    else:
        common += holding_back.waiting(main.together)
    risks = _memory(workers)
    common = [f for f in common if f.id not in {risk.id for risk in risks}]
    fatal = [risk for risk in risks if KINDS[risk.id].is_fatal]
    others = [risk for risk in risks if risk not in fatal]
    findings = [*fatal, *held.values(), *common, *others]
    if lost:
        # What befell all alike, as files that are still being written do, matters least.
        findings.insert(len(findings) if lost_all else len(fatal) + len(held), lost)
    return sorted(findings, key=lambda finding: finding.severity != "problem")


def _memory(workers: list[list[Run]]) -> list[Finding]:
    """Any one worker that runs out of it ends them all, however quick it is."""
    found: dict[str, list[tuple[Run, Finding]]] = {}
    for *_, run in workers:
        evidence = Evidence(run)
        findings = list(device_memory.after_error(evidence))
        if evidence.summary.count >= holding_back.FEWEST_CALLS:
            findings += [*memory.growth(evidence), *device_memory.findings(evidence)]
        for finding in findings:
            found.setdefault(finding.id, []).append((run, finding))
    risks = []
    for cases in found.values():
        run, finding = min(cases, key=lambda case: case[1].severity != "problem")
        names = units.listed(dict.fromkeys(name_of(run) for run, _ in cases))
        where = {"worker": run.worker and run.worker.index, "host": run.setting.host or None}
        summary = f"In {names}: {finding.summary}"
        risks.append(replace(finding, summary=summary, experiment=None, **where))  # type: ignore[arg-type]
    return risks


def _without_problem(together: Lockstep, ordinary: Diagnosis) -> tuple[str, str]:
    if ordinary.cause == "unknown" or len(together.runs) == 1:
        return ordinary.cause, ordinary.summary
    if not holding_back.can_compare(together):
        return "unknown", "The workers have too few steps in common to be compared."
    if not together.is_timed:
        reasons = (run.unavailable.get(UNTIMED_SYNC) for run in together.runs)
        return "unknown", (
            "No worker is slow in its input or between steps. One that computes slowly cannot be "
            f"told from those that wait for it: {next(filter(None, reasons), 'no wait was timed')}."
        )
    share = ratio(known_mean(means(together.sync)), together.step_s)
    computing = ratio(known_mean(means(together.parts["compute"])), together.step_s)
    summary = (
        f"No worker holds the others back. They compute {units.percent(computing)} of the time, "
        f"and spend {units.percent(share)} in collectives."
    )
    return "unknown" if share >= MOSTLY_WAITING else "compute", summary


def _totals(each: _Round, size: int) -> Run:
    run = each.together.total_examples(each.together.runs[each.pacer], size)
    if len(each.together.runs) >= size:
        return run
    reason = "those of a missing worker are not known, so neither is their sum"
    return replace(run, unavailable={**run.unavailable, "examples": reason})


def _rows(main: _Round, fates: list[Fate], workers: list[list[Run]]) -> Iterator[WorkerRow]:
    together, remarks = main.together, {fate.name: fate.remark for fate in fates}
    slow = {straggler.position for straggler in main.stragglers}
    sync = np.nan_to_num(together.sync) + 0 * together.duration
    columns = [
        together.duration,
        together.steady("input_wait_s"),
        together.steady("compute_s") - (sync if together.is_timed else 0),
        together.steady("host_s"),
        sync if together.is_timed else sync * np.nan,
    ]
    figures = np.column_stack([means(table) for table in columns]).tolist()
    for position, run in enumerate(together.runs):
        step_s, wait_s, compute_s, host_s, sync_s = figures[position]
        yield WorkerRow(
            *(name_of(run), run.setting.host, step_s, wait_s, compute_s, host_s, sync_s),
            gpus=tuple(usage.mean(run, device, "utilization") for device in usage.in_use(run)),
            remark=remarks.pop(name_of(run), ""),
            is_straggler=position in slow,
        )
    hosts = {name_of(runs[0]): runs[0].setting.host for runs in workers}
    yield from (WorkerRow(name, hosts.get(name, ""), remark=why) for name, why in remarks.items())


def _notes(main: _Round, cluster: Cluster) -> Iterator[str]:
    together = main.together
    if together.first and (count := together.longest.step_count - together.first):
        yield f"These are means of the last {units.count(count, 'step')}."
    share = ratio(min(means(together.sync), default=np.nan), together.step_s)
    if cluster.absent and share >= holding_back.PROBLEM_SHARE:
        yield (
            f"All that are here spend at least {units.percent(share)} of a step in collectives, so "
            "a missing worker may be what holds them back."
        )
    hosts = Counter(run.setting.host for run in together.runs if run.setting.host)
    pacer = together.runs[main.pacer]
    if hosts[pacer.setting.host] > 1 and Evidence(pacer).cpu_is_saturated:
        yield f"{hosts[pacer.setting.host]} workers share the busy cores of {pacer.setting.host}."
