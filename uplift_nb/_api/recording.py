"""The measurements of one or more runs."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from uplift_nb._core import units
from uplift_nb._core.cluster import Cluster
from uplift_nb._core.measurements import Run
from uplift_nb._core.targets import Aim
from uplift_nb._files import records, writing
from uplift_nb._files.records import Contents, Header
from uplift_nb._views import html, text
from uplift_nb._views.overview import notes_on, overview, subject_of
from uplift_nb._views.report import Origin
from uplift_nb._views.view import Card, Measurements, Page

if TYPE_CHECKING:
    import pandas as pd


class Recording:
    """What a `Recorder` had measured at one moment. It never changes.

    A run is one `fit` call or one custom loop. Each table is a fresh pandas frame whose `run`
    column numbers them. Times are seconds since recording began; NaN means "could not be read".
    """

    def __init__(
        self,
        _runs: Iterable[Run] = (),
        _aim: Aim | None = None,
        _cluster: Cluster | None = None,
        _origin: Origin | None = None,
    ) -> None:
        self._origin = _origin
        self._cluster = _cluster
        self._runs = tuple(_runs)
        self._aim = _aim or Aim()

    @property
    def steps(self) -> "pd.DataFrame":
        """One row for each training step, or for `count` old ones of a long run. No validation."""
        from uplift_nb._views import frames  # pandas is slow to import

        return frames.steps(self._runs)

    @property
    def stages(self) -> "pd.DataFrame":
        """One row for each stage of the input pipeline, sources first."""
        from uplift_nb._views import frames

        return frames.stages(self._runs)

    @property
    def devices(self) -> "pd.DataFrame":
        """One row for each sample of an accelerator, a core, a disk, a network or a process."""
        from uplift_nb._views import frames

        return frames.devices(self._runs)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes it to one file, which `load` reads."""
        self._save(path, overwrite, "Choose another name, or pass overwrite=True.")

    def _save(self, path: str | os.PathLike[str], overwrite: bool, how_to_replace: str) -> None:
        contents = Contents(Header(self._aim, None, self._cluster), self._runs)
        records.save(writing.path_of(path), contents, None if overwrite else how_to_replace)

    def to_tensorboard(self, logdir: str | os.PathLike[str]) -> None:
        """Writes the steps and device samples as `tf.summary` scalars, under `logdir`."""
        from uplift_nb._frameworks.tensorflow import summaries

        summaries.write(self._runs, logdir)

    def with_cloud_monitoring(
        self,
        project: str,
        *,
        instance: str | Mapping[str, str] | None = None,
        metrics: Mapping[str, str] | None = None,
        client: Any = None,
    ) -> "Recording":
        """A copy with Google Cloud Monitoring's TPU and VM series among its devices."""
        from uplift_nb._monitoring import cloud

        runs = cloud.overlaid(self._runs, project, metrics, client, instance)
        return Recording(runs, self._aim, self._cluster, self._origin)

    def _page(self) -> Page:
        if not self._runs:
            return Page("unknown", Card("Recording", "It holds no training."), (), Measurements())
        own = [run for run in self._runs if run.worker == self._runs[0].worker]
        steps = units.count(sum(run.step_count for run in own), "step")
        summary = f"{steps} in {units.count(sum(run.pooled for run in own), 'run')}."
        summary += " The last run is shown." if len(own) > 1 else ""
        if self._cluster and (worker := own[0].worker):
            found = f"{self._cluster.size - len(self._cluster.absent)} of {self._cluster.size}"
            summary = f"Files of {found} workers. This is {worker.name}: {summary}"
        measured = overview(own[-1], None, None, subject_of(own[-1]))
        measured = replace(measured, notes=tuple(notes_on(own[-1])))
        return Page("unknown", Card("Recording", summary), (), measured)

    def __repr__(self) -> str:
        return text.page(self._page())

    def _repr_html_(self) -> str:
        return html.page(self._page())
