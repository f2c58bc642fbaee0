"""The verdict on a folder of workers' files."""

import math
from dataclasses import replace
from typing import Any

from uplift_nb._core.measurements import Run
from uplift_nb._core.targets import Aim
from uplift_nb._core.workers import ClusterDiagnosis, slowest_first
from uplift_nb._views.report import Report
from uplift_nb._views.view import Page
from uplift_nb._views.workers import WorkerTable

_FIGURES = ("step_s", "local_s", "input_wait_s", "compute_s", "host_s", "sync_s")


class ClusterReport(Report):
    def __init__(self, _diagnosis: ClusterDiagnosis, _aim: Aim | None = None) -> None:
        super().__init__(_diagnosis, _aim)
        self._workers = WorkerTable(_diagnosis.workers, _diagnosis.notes)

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
        own = f"Figures and charts are of {whose}. Examples a second count all workers."
        return [own, *super()._notes(shown)]

    def _page(self) -> Page:
        page = super()._page()
        return replace(page, sections=(self._workers, *page.sections))
