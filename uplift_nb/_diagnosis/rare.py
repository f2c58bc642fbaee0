"""Pauses that recur too seldom to show in the steps that a long run still holds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._core.measurements import Floats, Run, StepBins
from uplift_nb._core.past import whole
from uplift_nb._core.summary import ratio
from uplift_nb._diagnosis import host, input_wait
from uplift_nb._diagnosis.evidence import at, is_one_off, speedup_without
from uplift_nb._diagnosis.kinds import make_finding

_KINDS = (
    ("input", "input_wait_s", input_wait.PROBLEM_SHARE, "in waiting for input"),
    ("host", "host_s", host.PROBLEM_SHARE, "between steps"),
)
_FIXES = {
    "input": "Look for what the pipeline does now and then, such as filling a shuffle buffer for "
    "each epoch or opening a new shard, and prefetch enough to cover it.",
    "host": "Do that work less often, or hand it to another thread.",
}


def findings(run: Run, known: Sequence[Finding]) -> Iterator[Finding]:
    if run.past is None:
        return
    rows = whole(run)
    # The first third is left out, since filling a cache does not recur.
    later = ~rows.means.warmup & (rows.first >= run.step_count / 3)
    total_s = rows.total(rows.means.duration_s * later)
    for cause, column, problem_share, where in _KINDS:
        seconds = np.nan_to_num(getattr(rows.means, column)) * rows.count * later
        share = ratio(seconds.sum(), total_s)
        is_known = any(
            f.cause == cause and (f.severity == "problem" or f.since_step) for f in known
        )
        if is_known or not share >= problem_share or is_one_off(seconds):
            continue
        function = busiest_function(rows, seconds) if cause == "host" else None
        worst = int(np.argmax(seconds / rows.count))
        yield make_finding(
            "rare-pauses",
            cause=cause,
            severity="problem",
            summary=f"{units.percent(share)} of the time passes {where}, in pauses that the latest "
            "steps do not show." + (f" Most of it goes to `{function}`." if function else ""),
            fix=_FIXES[cause],
            evidence=(
                f"The longest took {units.duration(rows.longest_s[worst])}, near step "
                f"{rows.first[worst]:,}.",
            ),
            estimated_speedup=speedup_without(share),
            **place_of(run, function),
        )


def busiest_function(rows: StepBins, seconds: Floats) -> str | None:
    """The one behind most of these seconds, among the rows that name any."""
    named = rows.means.host_cost >= 0
    totals = np.bincount(rows.means.host_cost[named], seconds[named])
    return rows.host_functions[totals.argmax()] if totals.any() else None


def place_of(run: Run, function: str | None) -> dict[str, Any]:
    sources = [
        cost.source for cost in run.host_costs if function and cost.source.function == function
    ]
    return at(sources[0] if sources else replace(run.source, function=function))
