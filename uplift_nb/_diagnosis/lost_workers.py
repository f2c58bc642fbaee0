"""Says which workers died or left nothing, so that they are not averaged away."""

from collections.abc import Sequence
from typing import NamedTuple

from uplift_nb._core import units
from uplift_nb._core.cluster import Cluster
from uplift_nb._core.findings import Finding
from uplift_nb._core.measurements import Run
from uplift_nb._diagnosis.evidence import Evidence
from uplift_nb._diagnosis.kinds import make_finding


class Fate(NamedTuple):
    name: str
    remark: str
    blame: int  # the highest is taken to have ended first
    run: Run | None = None


def name_of(run: Run) -> str:
    return run.worker.name if run.worker else "a process"


def fates(workers: Sequence[Sequence[Run]], cluster: Cluster) -> list[Fate]:
    """Of those that did not train to the end."""
    found = [Fate(name, f"missing: {why}", 2) for name, why in cluster.absent.items()]
    counts = [sum(run.step_count for run in runs) for runs in workers]
    for runs, count in zip(workers, counts, strict=True):
        last, steps = runs[-1], units.count(count, "step")
        if last.ended_by:
            secondary = (*Evidence(last).advice.peer_errors, "KeyboardInterrupt")
            blame = 0 if last.ended_by in secondary else 3
            found.append(Fate(name_of(last), f"{last.ended_by} after {steps}", blame, last))
        elif any(run.is_cut_short for run in runs):
            found.append(Fate(name_of(last), f"dead or unfinished after {steps}", 1, last))
        elif count < max(counts) - last.batches_per_call + 1:
            remark = f"stopped after {count:,} of {max(counts):,} steps"
            found.append(Fate(name_of(last), remark, 3, last))
    return found


def finding(lost: Sequence[Fate], size: int) -> Finding | None:
    """None if all trained to the end, or until they were interrupted."""
    if all(fate.run and fate.run.ended_by == "KeyboardInterrupt" for fate in lost):
        return None
    worst = max(fate.blame for fate in lost)
    first = [fate for fate in lost if fate.blame == worst]
    later = [fate for fate in lost if fate.blame != worst]
    one, run = first[0], first[0].run if len(first) == 1 else None
    host = run.setting.host if run else ""
    fix = "Read its log, and its machine's: a process that ran out of memory leaves no error."
    if len(first) == size > 1 and worst == 1:
        summary = "No worker's file is finished: the job is still running, or all were killed."
        fix = "Report again once it has ended. If it hangs, look at the worker with fewest steps."
    elif len(first) == 1:
        summary = f"{one.name.capitalize()}{f', on {host},' if host else ''} was lost"
        summary += f" ({one.remark})."
    else:
        summary = f"{len(first):,} of {size:,} workers were lost: "
        summary += f"{units.listed(f'{fate.name} ({fate.remark})' for fate in first)}."
    if one.run is None:
        fix = "Copy every worker's file into this folder. If there is none, read that worker's log."
    index = one.name.rpartition(" ")[2]
    return make_finding(
        "lost-worker",
        severity="problem",
        summary=summary,
        fix=fix,
        evidence=(f"Also: {units.listed(f'{f.name} ({f.remark})' for f in later)}.",) * bool(later),
        worker=(int(index) if index.isdigit() else 0) if len(first) == 1 else None,
        host=host or None,
    )
