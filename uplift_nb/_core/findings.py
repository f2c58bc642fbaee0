"""What the rules conclude about a recording."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from uplift_nb._core.ledger import Ledger
from uplift_nb._core.measurements import Run

Severity = Literal["problem", "advice"]


def _needs_nothing(experiment: str) -> str | None:
    return ""


# Set by the API: what has to be passed to an experiment for it to run on the latest run, such as
# "model=step". Empty if nothing has to be, and None if it cannot run on that job.
arguments_for: Callable[[str], str | None] = _needs_nothing


@dataclass(frozen=True, kw_only=True, repr=False)
class Finding:
    """One thing that slows a run or endangers it. A field that does not apply is None."""

    id: str
    cause: str
    severity: Severity
    summary: str
    fix: str
    evidence: tuple[str, ...] = ()
    experiment: str | None = None
    stage: str | None = None
    function: str | None = None
    file: str | None = None
    line: int | None = None
    worker: int | None = None
    estimated_speedup: float | None = None
    estimated_saving_s: float | None = None
    outcome: Literal["confirmed", "refuted"] | None = None
    layer: str | None = None
    host: str | None = None
    worker_cause: str | None = None
    since_step: int | None = None
    since_s: float | None = None
    _stage_index: int | None = field(default=None, compare=False)
    _bound: Literal["about", "up to", "at least"] = field(default="up to", compare=False)
    _best_case: float = field(default=1.0, compare=False)  # a factor on the gain, for a range
    # Of parts of the ledger, the share that was timed as that part but belongs to this cause.
    _hidden_in: Mapping[str, float] = field(default_factory=dict, compare=False)
    _proof: str = field(default="", compare=False)


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    summary: str
    findings: Sequence[Finding] = ()  # worst first
    runs: Sequence[Run] = ()
    shown: Run | None = None  # the run that the verdict is about
    title: str = ""  # in place of the headline of its cause
    calls: Sequence[Run] = ()  # the runs before short ones were pooled, if that is known
    entries: Sequence[Ledger] = ()  # one for each of those
