"""The tasks of a cluster: which one this process is, and which ones left no measurements."""

import json
import os
from collections.abc import Mapping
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


def this_worker() -> Worker | None:
    """From `TF_CONFIG`. None if that is unset or malformed, or the task does not train in step."""
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        task, index = config["task"]["type"], int(config["task"]["index"])
        chiefs, workers = (len(config["cluster"].get(kind, ())) for kind in ("chief", "worker"))
    except (KeyError, TypeError, ValueError, AttributeError):
        return None
    is_listed = task in ("chief", "worker") and 0 <= index < len(config["cluster"].get(task, ()))
    return Worker(index, chiefs + workers, task, bool(chiefs)) if is_listed else None
