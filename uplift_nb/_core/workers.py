"""What is concluded about each worker of a cluster."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from uplift_nb._core.findings import Diagnosis

# The key in `Run.unavailable` of a run that has collectives, and no timing of them.
UNTIMED_SYNC = "waiting for other workers"


@dataclass(frozen=True)
class Scraped:
    """One worker's latest figures, from Prometheus. A figure that it does not serve is NaN."""

    labels: Mapping[str, str]  # that Prometheus gave its target
    host: str
    name: str = ""  # in its cluster, if it has one
    cluster_size: int = 0
    is_up: bool = True
    scrape_age_s: float = math.nan
    step_age_s: float = math.nan  # at that scrape
    steps: float = math.nan
    step_s: float = math.nan
    parts: Mapping[str, float] = field(default_factory=dict)
    slowest_stage_s: float = math.nan


@dataclass(frozen=True)
class WorkerRow:
    """Mean seconds of one step, NaN where unknown. The four parts add up to `step_s`.

    Where `sync_s`, the wait for the others, is unknown, `compute_s` includes it.
    """

    name: str
    host: str = ""
    step_s: float = math.nan
    input_wait_s: float = math.nan
    compute_s: float = math.nan
    host_s: float = math.nan
    sync_s: float = math.nan
    gpus: tuple[float, ...] = ()  # the use of each, from 0 to 1
    remark: str = ""  # such as "dead after step 40"
    is_straggler: bool = False
    extras: Mapping[str, str] = field(default_factory=dict)  # further cells, by their heading

    @property
    def local_s(self) -> float:
        """What is known to be its own work. All workers' steps are equally long."""
        own = [self.input_wait_s, self.host_s, self.compute_s if self.sync_s >= 0 else math.nan]
        known = [part for part in own if part >= 0]
        return sum(known) if known else math.nan


@dataclass(frozen=True)
class ClusterDiagnosis(Diagnosis):
    """Its runs have each step once: one worker's times, with the examples of all."""

    workers: tuple[WorkerRow, ...] = ()
    notes: tuple[str, ...] = ()


def slowest_first(rows: Sequence[WorkerRow]) -> list[WorkerRow]:
    """By local work. Those with no figures come last."""
    return sorted(
        rows, key=lambda row: (not row.is_straggler, -row.local_s if row.local_s >= 0 else math.inf)
    )
