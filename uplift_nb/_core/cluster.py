"""The tasks of a cluster: which one this process is, and which ones left no measurements."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from uplift_nb._core.measurements import Worker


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
