"""What the rules about a whole recording start from, and the gains of all findings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

from uplift_nb._core.findings import Diagnosis, Finding
from uplift_nb._core.ledger import Ledger, add_closing, add_up, entries_of, time_all_closing
from uplift_nb._core.measurements import Run
from uplift_nb._core.past import whole
from uplift_nb._core.summary import ratio
from uplift_nb._diagnosis.evidence import speedup_without
from uplift_nb._diagnosis.kinds import KINDS

# Less than this is not worth a finding, however large a part of a brief run it is.
SHORTEST_LOSS_S = 0.5
# A line that starts this many runs is in a loop.
FEWEST_REPEATS = 3
# From this gain on, so little is left of the run that a small error in it changes the factor much.
# A fix may leave a fifth of what it removes. The rest may run much faster without the cause, with
# warm caches and the cores to itself, so such a gain has no upper bound.
LARGE_GAIN, LEFT_BY_A_FIX = 6.0, 0.2
NOTABLE_RANGE = 1.3
_PARTS = {"input": "input_wait_s", "host": "host_s"}  # of the ledger, by cause


@dataclass(frozen=True)
class Account:
    runs: Sequence[Run]
    entries: Sequence[Ledger]  # one for each run

    @staticmethod
    def of(runs: Sequence[Run]) -> "Account":
        return Account(runs, entries_of(runs))

    @staticmethod
    def behind(verdict: Diagnosis) -> "Account":
        return (
            Account(verdict.calls, verdict.entries) if verdict.calls else Account.of(verdict.runs)
        )

    @cached_property
    def ledger(self) -> Ledger:
        return add_up(self.entries)

    @cached_property
    def repeated(self) -> list[tuple[Run, Ledger]]:
        """The runs that a loop starts again and again."""
        counts = Counter[object]()
        for run in self.runs:
            counts[run.source] += run.pooled
        pairs = zip(self.runs, self.entries, strict=True)
        return [pair for pair in pairs if counts[pair[0].source] >= FEWEST_REPEATS]

    @cached_property
    def rebuilt(self) -> list[tuple[Run, Ledger]]:
        """Those of them that compiled a model again."""
        return [
            (run, entry)
            for run, entry in self.repeated
            if any(event.cause == "first" for event in run.compiles)
            and (run.pooled > 1 or not entry.startup_s)
        ]

    @cached_property
    def closing_s(self) -> float:
        return time_all_closing(self.runs)

    def share(self, seconds: float) -> float:
        """Of the time after start-up. A loss that is too short to matter has none.

        Pauses to close an iterator are left out: they strike at random, and must hide no cause.
        """
        working_s = self.ledger.running_s - self.closing_s
        return min(ratio(seconds, working_s), 1.0) if seconds >= SHORTEST_LOSS_S else 0.0

    def rebook(self, finding: Finding, found_in: Run) -> "Account":
        """With the time that a finding hides in other parts moved to the part of its cause."""
        entries = list(self.entries)
        for part, share in finding._hidden_in.items():
            for index, (run, entry) in enumerate(zip(self.runs, entries, strict=True)):
                if run.source == found_in.source:
                    seconds = share * getattr(entry, part)
                    entries[index] = entry.move(seconds, part, _PARTS[finding.cause])
        return Account(self.runs, entries)

    def with_gain(self, finding: Finding, saving_s: float | None) -> Finding:
        if saving_s is None or finding.outcome == "refuted" or not self.ledger.running_s > 0:
            return replace(finding, estimated_speedup=None, estimated_saving_s=None)
        running_s = self.ledger.running_s
        if not KINDS[finding.id].is_closing:
            saving_s = add_closing(saving_s, running_s, self.closing_s)
        saving_s = min(max(float(saving_s), 0.0), running_s)
        speedup = speedup_without(saving_s / running_s)
        return replace(finding, estimated_speedup=speedup, estimated_saving_s=round(saving_s, 3))


def steady_s(run: Run, since_step: int | None = None) -> float:
    """The time of its steps after warm-up."""
    rows = whole(run)
    counted = ~rows.means.warmup & (rows.first >= (since_step or 0))
    return rows.total(rows.means.duration_s * counted)


def saving_of(finding: Finding, run: Run) -> float | None:
    """A rule about steps gives either the seconds, or how much quicker those steps would be."""
    if finding.estimated_saving_s is not None or not finding.estimated_speedup:
        return finding.estimated_saving_s
    return steady_s(run, finding.since_step) * (1 - 1 / finding.estimated_speedup)


def gain_range(finding: Finding, speedup: float) -> tuple[float, float] | None:
    """For a gain that one figure would state too exactly."""
    best = speedup * finding._best_case
    if finding._bound == "at least" or (best < LARGE_GAIN and best < NOTABLE_RANGE * speedup):
        return None
    if best < LARGE_GAIN:
        return speedup, best
    return speedup_without((1 - LEFT_BY_A_FIX) * (1 - 1 / speedup)), inf
