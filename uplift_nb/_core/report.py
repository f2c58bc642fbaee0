"""The verdict on a recording."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from uplift_nb._core import source
from uplift_nb._core.measurements import Run
from uplift_nb._core.overview import missing, overview
from uplift_nb._core.past import whole
from uplift_nb._core.summary import summarise_runs
from uplift_nb._core.target_checks import check
from uplift_nb._core.targets import Aim
from uplift_nb._render import html, text, units
from uplift_nb._render.view import Card, Measurements, Page, Tone

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1

Severity = Literal["problem", "advice"]

_TITLES = {
    "input": "Waiting for input",
    "retracing": "Compiling again and again",
    "eager": "Running op by op",
    "host": "Losing time between steps",
    "small_batch": "Batches too small",
    "memory": "Memory at risk",
    "placement": "Training on the CPU",
    "configuration": "A setting wastes the hardware",
    "interconnect": "Held back by a link",
    "throttling": "Throttled",
    "contention": "Sharing the hardware",
    "straggler": "One worker holds the others back",
    "compute": "Healthy: the model is the limit",
    "unknown": "Cannot tell",
}
_OWN_TITLES = {
    "out-of-memory": "Out of memory",
    "fragmentation": "Out of memory",
    "lost-worker": "A worker was lost",
}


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
    outcome: Literal["confirmed", "refuted"] | None = None
    layer: str | None = None
    host: str | None = None
    worker_cause: str | None = None
    since_step: int | None = None
    since_s: float | None = None
    _stage_index: int | None = field(default=None, compare=False)
    _proof: str = field(default="", compare=False)

    def _card(self) -> Card:
        title = _TITLES[self.cause] if self.severity == "problem" else "Advice"
        title = _OWN_TITLES.get(self.id, title)
        if self.estimated_speedup and self.estimated_speedup >= 1.05:
            title += f": up to {units.factor(self.estimated_speedup)} faster once fixed"
        if self.outcome == "refuted":
            return Card("Refuted by experiment", self.summary, "", self.evidence, self._proof)
        proof = self._proof
        if self.experiment and not proof:
            in_script = f'uplift_nb.experiment("{self.experiment}")'
            how = f"%uplift experiment {self.experiment}" if source.cell_number else in_script
            proof = f"To test this: `{how}`"
        return Card(title, self.summary, self.fix, self.evidence, proof)

    def __repr__(self) -> str:
        return text.card(self._card())

    def _repr_html_(self) -> str:
        return html.finding(self._card())


_FINDING_KEYS = [item.name for item in fields(Finding) if not item.name.startswith("_")]


class Report:
    """What `diagnose` returns. It never changes."""

    def __init__(
        self,
        _cause: str,
        _summary: str,
        _findings: Sequence[Finding],
        _runs: Sequence[Run],
        _shown: Run | None,
        _aim: Aim,
    ) -> None:
        self._cause = _cause
        self._summary = _summary
        self._findings = tuple(_findings)
        self._runs = tuple(_runs)
        self._shown = _shown  # the run that the verdict is about
        self._targets = _aim.targets
        self._checks = tuple(check(_aim, self._runs))

    @property
    def cause(self) -> str:
        """That of the top problem; with none, "compute" (healthy) or "unknown"."""
        return self._cause

    @property
    def findings(self) -> list[Finding]:
        """Worst first: problems, then advice."""
        return list(self._findings)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values that `json.dumps` takes. What is missing is None."""
        summary, rows = summarise_runs(self._runs), [whole(run) for run in self._runs]
        steps = {key: None if math.isnan(value) else value for key, value in vars(summary).items()}
        return {
            "format_version": FORMAT_VERSION,
            "cause": self._cause,
            "summary": self._summary,
            "findings": [
                {key: getattr(finding, key) for key in _FINDING_KEYS}
                | {"evidence": list(filter(None, [*finding.evidence, finding._proof]))}
                for finding in self._findings
            ],
            "steps": steps,
            "warmup_steps": sum(int(part.count[part.means.warmup].sum()) for part in rows),
            "validation_steps": sum(run.validation_steps for run in self._runs),
            "validation_s": sum(run.validation_s for run in self._runs),
            "closing_s": sum(part.total(part.means.closing_s) for part in rows),
            "unavailable": self._unavailable(),
            "targets": [asdict(item) for item in self._checks],
            "is_cut_short": any(run.is_cut_short for run in self._runs),
        }

    def to_frame(self) -> "pd.DataFrame":
        """One row for each finding."""
        import pandas as pd  # slow to import

        return pd.DataFrame(self.to_dict()["findings"], columns=_FINDING_KEYS)

    def _unavailable(self) -> dict[str, str]:
        return {key: reason for run in self._runs for key, reason in run.unavailable.items()}

    def _page(self) -> Page:
        cards = [finding._card() for finding in self._findings]
        tone: Tone = "problem"
        if not self._findings or self._findings[0].severity != "problem":
            tone = "healthy" if self._cause == "compute" else "unknown"
            cards.insert(0, Card(_TITLES[self._cause], self._summary))
        goals = tuple(item.goal() for item in self._checks)
        if self._shown is None:
            return Page(tone, cards[0], (), Measurements(goals=goals))
        if self._shown.is_simulated:
            cards[0] = replace(cards[0], title=f"Simulated. {cards[0].title}", proof="")
        culprit = self._findings[0]._stage_index if tone == "problem" else None
        measured = overview(self._shown, culprit, self._notes(self._shown), self._targets)
        return Page(tone, cards[0], tuple(cards[1:]), replace(measured, goals=goals))

    def _notes(self, shown: Run) -> list[str]:
        if len(self._runs) == 1:
            return []
        number = next(n for n, run in enumerate(self._runs, 1) if run is shown)
        elsewhere = {k: v for k, v in self._unavailable().items() if k not in shown.unavailable}
        return [
            f"Figures and charts are of run {number} of {len(self._runs)} ({shown.source.place}).",
            *(f"In another run: {note}" for note in missing(elsewhere)),
        ]

    def __repr__(self) -> str:
        return text.page(self._page())

    def _repr_html_(self) -> str:
        return html.page(self._page())
