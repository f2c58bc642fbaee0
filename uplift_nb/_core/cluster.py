"""The tasks of a cluster: which one this process is, and which ones left no measurements."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Worker:
    """One task of a cluster that trains in step."""

    index: int  # among the tasks of its kind
    count: int  # of all the tasks that train
    task: str = "worker"
    has_chief: bool = False

    @property
    def name(self) -> str:
        return self.task if self.task == "chief" else f"{self.task} {self.index}"

    @property
    def rank(self) -> int:
        """From 0 to `count`, the chief first."""
        return self.index + (self.has_chief and self.task != "chief")


@dataclass(frozen=True)
class Cluster:
    """What a folder of workers' files says beyond their runs."""

    size: int
    absent: Mapping[str, str] = field(default_factory=dict)  # by a worker's name: why it has no run
    notes: tuple[str, ...] = ()


# `_frameworks` adds its ways to read the environment that a cluster's launcher sets.
worker_readers: list[Callable[[], Worker | None]] = []


def this_worker() -> Worker | None:
    return next(filter(None, (read() for read in worker_readers)), None)
