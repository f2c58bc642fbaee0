"""The measurements of one or more runs."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from uplift_nb._core.cluster import Cluster
from uplift_nb._core.measurements import Run
from uplift_nb._core.overview import overview
from uplift_nb._core.targets import Aim
from uplift_nb._render import html, text, units
from uplift_nb._render.view import Card, Measurements, Page

if TYPE_CHECKING:
    import pandas as pd


class Recording:
    """What a `Recorder` had measured at one moment. It never changes.

    A run is one `fit` call or one custom loop. Each table is a fresh pandas frame whose `run`
    column numbers them. Times are seconds since recording began; NaN means "could not be read".
    """

    def __init__(
        self, _runs: Iterable[Run] = (), _aim: Aim | None = None, _cluster: Cluster | None = None
    ) -> None:
        self._cluster = _cluster
        self._runs = tuple(_runs)
        self._aim = _aim or Aim()

    @property
    def steps(self) -> "pd.DataFrame":
        """One row for each training step, warm-up included and flagged, validation left out."""
        from uplift_nb._core import frames  # pandas is slow to import

        return frames.steps(self._runs)

    @property
    def stages(self) -> "pd.DataFrame":
        """One row for each stage of the input pipeline, sources first."""
        from uplift_nb._core import frames

        return frames.stages(self._runs)

    @property
    def devices(self) -> "pd.DataFrame":
        """One row for each sample of an accelerator, a core, a disk, a network or a process."""
        from uplift_nb._core import frames

        return frames.devices(self._runs)

    def to_tensorboard(self, logdir: str | os.PathLike[str]) -> None:
        """Writes the steps and device samples as `tf.summary` scalars, under `logdir`."""
        from uplift_nb._tf import summaries

        summaries.write(self._runs, logdir)

    def with_cloud_monitoring(
        self, project: str, *, metrics: Mapping[str, str] | None = None, client: Any = None
    ) -> "Recording":
        """A copy with Google Cloud Monitoring's TPU and VM series among its devices."""
        from uplift_nb._samplers import cloud

        runs = cloud.overlaid(self._runs, project, metrics, client)
        return Recording(runs, self._aim, self._cluster)

    def _page(self) -> Page:
        if not self._runs:
            return Page("unknown", Card("Recording", "No training was seen."), (), Measurements())
        steps = units.count(sum(run.step_count for run in self._runs), "step")
        summary = f"{steps} in {units.count(len(self._runs), 'run')}."
        summary += " The last run is shown." if len(self._runs) > 1 else ""
        return Page("unknown", Card("Recording", summary), (), overview(self._runs[-1]))

    def __repr__(self) -> str:
        return text.page(self._page())

    def _repr_html_(self) -> str:
        return html.page(self._page())
