"""The verdict on a recording."""

import math
from dataclasses import asdict, fields, replace
from typing import TYPE_CHECKING, Any

from uplift_nb._core.findings import Diagnosis
from uplift_nb._core.measurements import Run
from uplift_nb._core.outcome import Tone
from uplift_nb._core.past import whole
from uplift_nb._core.summary import summarise_runs
from uplift_nb._core.targets import Aim
from uplift_nb._diagnosis.account import Account
from uplift_nb._diagnosis.kinds import CAUSES
from uplift_nb._views import elapsed, html, text
from uplift_nb._views.finding import Finding, card_of
from uplift_nb._views.overview import missing, overview
from uplift_nb._views.target_checks import check
from uplift_nb._views.view import Card, Measurements, Page

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1

_FINDING_KEYS = [item.name for item in fields(Finding) if not item.name.startswith("_")]


class Report:
    """What `diagnose` returns. It never changes."""

    def __init__(self, _diagnosis: Diagnosis, _aim: Aim | None = None) -> None:
        aim = _aim or Aim()
        self._diagnosis = _diagnosis
        self._cause = _diagnosis.cause
        self._summary = _diagnosis.summary
        self._findings = tuple(Finding(**vars(finding)) for finding in _diagnosis.findings)
        self._runs = tuple(_diagnosis.runs)
        self._shown = _diagnosis.shown
        self._account = Account(_diagnosis.calls or self._runs)
        self._targets = aim.targets
        self._checks = tuple(check(aim, self._runs))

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
            "time": elapsed.to_dict(self._account.ledger, self._runs),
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
        cards = [card_of(finding) for finding in self._findings]
        top, title = next(iter(self._findings), None), self._diagnosis.title
        tone: Tone = "unknown" if top and top.id == "idle-device" else "problem"
        if not (top and top.severity == "problem" and top.cause == self._cause):
            tone = "healthy" if self._cause == "compute" and not title else "unknown"
            cards.insert(0, Card(title or CAUSES[self._cause], self._summary))
        goals = tuple(item.goal() for item in self._checks)
        if self._shown is None:
            return Page(tone, cards[0], (), Measurements(goals=goals))
        if self._shown.is_simulated:
            cards[0] = replace(cards[0], title=f"Simulated. {cards[0].title}", proof="")
        culprit = self._findings[0]._stage_index if tone == "problem" else None
        measured = overview(self._shown, culprit, self._notes(self._shown), self._targets)
        account = self._account
        is_search = any(finding.id == "rebuilt-models" for finding in self._findings)
        return Page(
            tone,
            cards[0],
            tuple(cards[1:]),
            replace(measured, goals=goals),
            elapsed=elapsed.bars(account.ledger),
            is_simulated=self._shown.is_simulated,
            trials=elapsed.trials(account.runs, account.entries) if is_search else None,
        )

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
