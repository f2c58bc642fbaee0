"""Reads a process's place in a cluster from the environment that its launcher has set.

It stands apart from the adapters, since the command asks before anything may load NumPy.
"""

import json
import os

from uplift_nb._core.cluster import Worker


def read_worker() -> Worker | None:
    return _read_tf_config() or _read_torchrun()


def _read_torchrun() -> Worker | None:
    try:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    except (KeyError, ValueError):
        return None
    return Worker(rank, size) if 0 <= rank < size and size > 1 else None


def _read_tf_config() -> Worker | None:
    """None if `TF_CONFIG` is unset or malformed, or the task does not train in step."""
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        task, index = config["task"]["type"], int(config["task"]["index"])
        counts = {kind: len(config["cluster"].get(kind, ())) for kind in ("chief", "worker")}
        is_listed = 0 <= index < counts[task]
    except (KeyError, TypeError, ValueError, AttributeError):
        return None
    return Worker(index, sum(counts.values()), task, counts["chief"] > 0) if is_listed else None
