"""The verdict on a folder of workers' files."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from uplift_nb._core.measurements import Run
from uplift_nb._core.report import Finding, Report
from uplift_nb._core.targets import Aim
from uplift_nb._render.view import Page
from uplift_nb._render.workers import Workers, slowest_first

# The key in `Run.unavailable` of a run that has collectives, and no timing of them.
UNTIMED_SYNC = "waiting for other workers"

_FIGURES = ("step_s", "local_s", "input_wait_s", "compute_s", "host_s", "sync_s")


class ClusterReport(Report):
    """Its runs have each step once: one worker's times, with the examples of all."""

    def __init__(
        self,
        _cause: str,
        _summary: str,
        _findings: Sequence[Finding],
        _runs: Sequence[Run],
        _shown: Run | None,
        _aim: Aim,
        _workers: Workers,
    ) -> None:
        super().__init__(_cause, _summary, _findings, _runs, _shown, _aim)
        self._workers = _workers

    def to_dict(self) -> dict[str, Any]:
        def plain(value: float) -> float | None:
            return None if math.isnan(value) else float(value)

        workers = [
            {"name": row.name, "host": row.host or None}
            | {name: plain(getattr(row, name)) for name in _FIGURES}
            | {"utilization": [*map(plain, row.gpus)], "is_straggler": row.is_straggler}
            | {"remark": row.remark or None}
            for row in slowest_first(self._workers.rows)
        ]
        return super().to_dict() | {"workers": workers, "notes": list(self._workers.notes)}

    def _notes(self, shown: Run) -> list[str]:
        whose = shown.worker.name if shown.worker else "one worker"
        own = f"Figures and charts are of {whose}, but examples are those of all workers."
        return [own, *super()._notes(shown)]

    def _page(self) -> Page:
        page = super()._page()
        return replace(page, sections=(self._workers, *page.sections))
