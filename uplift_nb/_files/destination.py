"""The file, or the folder of a cluster's files, that a recording is written to as it goes."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uplift_nb._core.cluster import Worker
from uplift_nb._core.errors import UpliftError
from uplift_nb._files import SUFFIX, writing


class Destination:
    def __init__(self, path: Any, how_to_replace: str | None, worker: Worker | None) -> None:
        """Raises UpliftError now, so that nothing is raised once training has begun.

        `worker` is None too where the script itself will set up the cluster.
        """
        self.place = writing.path_of(path)
        self.may_replace = how_to_replace is None
        self.is_folder = os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(self.place)
        if not self.is_folder:
            writing.check_writable(self.place, how_to_replace)
            return
        try:
            self.place.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UpliftError(writing.failure(self.place, error)) from None
        writing.check_writable(next(self.paths(worker)), how_to_replace if worker else None)

    def paths(self, worker: Worker | None) -> Iterator[Path]:
        """The usual one, and in a folder then those for when it is taken."""
        if not self.is_folder:
            yield self.place
            return
        stem = stem_of(worker)
        yield self.place / f"{stem}{SUFFIX}"
        yield from (self.place / f"{stem}.{number}{SUFFIX}" for number in itertools.count(2))


def stem_of(worker: Worker | None) -> str:
    return f"{worker.task}-{worker.index}" if worker else "run"
