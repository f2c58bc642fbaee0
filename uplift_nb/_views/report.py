"""The verdict on a recording."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from uplift_nb._core.findings import Diagnosis
from uplift_nb._core.ledger import time_closing
from uplift_nb._core.measurements import Run
from uplift_nb._core.outcome import Tone
from uplift_nb._core.past import whole
from uplift_nb._core.source import Source
from uplift_nb._core.summary import leads, summarise_runs
from uplift_nb._core.targets import Aim, Targets
from uplift_nb._diagnosis.account import Account
from uplift_nb._diagnosis.kinds import CAUSES, KINDS
from uplift_nb._views import elapsed, html, text
from uplift_nb._views.charts import charts
from uplift_nb._views.comparison import result_of_trial
from uplift_nb._views.finding import Finding, card_of, headline_of
from uplift_nb._views.overview import missing, notes_on, overview, subject_of
from uplift_nb._views.target_checks import check
from uplift_nb._views.view import VALIDATION, Card, Goal, Measurements, Page, Result, SourceLine

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1

_FINDING_KEYS = [item.name for item in fields(Finding) if not item.name.startswith("_")]
_AGAIN = "Make that change and run it again, for a new verdict."


@dataclass(frozen=True)
class Origin:
    """What only the process that trained knows. A saved file holds none of it."""

    read_line: Callable[[str, int], str] | None = None
    results: tuple[Result, ...] = ()  # of `tune`, and of the wizard's fixes together
    turned_off: Mapping[str, str] = field(default_factory=dict)  # probes, where there is no run


class Report:
    """What `diagnose` returns. It never changes."""

    def __init__(
        self, _diagnosis: Diagnosis, _aim: Aim | None = None, _origin: Origin | None = None
    ) -> None:
        self._origin = _origin or Origin()
        aim = _aim or Aim()
        self._diagnosis = _diagnosis
        self._cause = _diagnosis.cause
        self._summary = _diagnosis.summary
        self._findings = tuple(Finding(**vars(finding)) for finding in _diagnosis.findings)
        self._runs = tuple(_diagnosis.runs)
        self._shown = _diagnosis.shown
        self._account = Account.behind(_diagnosis)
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
            "closing_s": time_closing(self._runs),
            "unavailable": self._unavailable(),
            "targets": [asdict(item) for item in self._checks],
            "is_cut_short": any(run.is_cut_short for run in self._runs),
        }

    def to_frame(self) -> "pd.DataFrame":
        """One row for each finding."""
        import pandas as pd  # slow to import

        return pd.DataFrame(self.to_dict()["findings"], columns=_FINDING_KEYS)

    def _unavailable(self) -> dict[str, str]:
        each = [run.unavailable for run in self._runs] or [self._origin.turned_off]
        return {key: reason for reasons in each for key, reason in reasons.items()}

    @property
    def _problem(self) -> Finding | None:
        """The finding that the headline is about."""
        top = next(iter(self._findings), None)
        return top if top and top.severity == "problem" and top.cause == self._cause else None

    def _page(self) -> Page:
        tone, headline = self._headline(card_of)
        problem, shown = self._problem, self._shown
        if shown is None:
            return Page(tone, headline, (), Measurements(goals=self._goals()))
        if problem and not shown.is_simulated:
            action = headline.action or ("" if tone == "unknown" else _AGAIN)
            headline = replace(headline, line=self._line(problem), action=action)
        others = (f for f in self._findings if f is not problem)
        notes = (*self._notes(shown), *notes_on(shown))
        account = self._account
        is_search = any(finding.id == "rebuilt-models" for finding in self._findings)
        results = [result_of_trial(trial) for each in self._runs for trial in each.trials]
        return Page(
            tone,
            headline,
            tuple(replace(card_of(finding), line=self._line(finding)) for finding in others),
            replace(overview(*self._subject(shown)), goals=self._goals(), notes=notes),
            elapsed=elapsed.bars(account.ledger),
            trials=elapsed.trials(account.runs, account.entries) if is_search else None,
            results=(*results, *self._origin.results),
            is_folded=True,
        )

    def _live_page(self) -> Page:
        """Only what the live panel draws, since each frame takes time from training."""
        drawn = charts(*self._subject(self._shown)) if self._shown else ()
        measured = Measurements(charts=drawn, goals=self._goals())
        tone, headline = self._headline(headline_of)
        return Page(tone, headline, (), measured, elapsed=elapsed.bars(self._account.ledger))

    def _headline(self, describe: Callable[[Finding], Card]) -> tuple[Tone, Card]:
        tone: Tone
        title, shown = self._diagnosis.title, self._shown
        if problem := self._problem:
            tone, card = "unknown" if KINDS[problem.id].is_doubt else "problem", describe(problem)
        else:
            tone = "healthy" if self._cause == "compute" and not title else "unknown"
            card = Card(title or CAUSES[self._cause], self._summary)
        if shown and not shown.trains:
            card = replace(card, badge=f"in {shown.kind}")
        if shown and shown.is_simulated:
            card = replace(card, title=f"Simulated. {card.title}", action="")
        return tone, card

    def _subject(self, run: Run) -> tuple[Run, int | None, Targets | None, str]:
        """The steps that the verdict is about, their stage at fault, their targets and name."""
        culprit = self._problem._stage_index if self._problem else None
        targets, name = self._targets, subject_of(run)
        if self._cause == "validation":
            if not (run.validation and len(run.validation.steps)):
                return run, None, targets, name
            inner = replace(run.validation, unavailable=run.unavailable, placement=run.placement)
            run = replace(inner, devices=run.devices, cores=run.cores)
            targets, name = None, VALIDATION
        if culprit is not None and not leads(run.stages, culprit):
            culprit = run.stages[culprit].fused_with
        return run, culprit, targets, name

    def _goals(self) -> tuple[Goal, ...]:
        return tuple(item.goal() for item in self._checks)

    def _line(self, finding: Finding) -> SourceLine | None:
        file, line, read = finding.file, finding.line, self._origin.read_line
        code = read(file, line) if read and file and line else ""
        return SourceLine(Source(None, file, line).place, code) if code else None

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
