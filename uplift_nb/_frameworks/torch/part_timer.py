"""Times the parts of a DataLoader's fetch: its sampler, all of the reading, and `collate_fn`.

Stack samples cannot do that. While a dataset holds the GIL, they get it only as `collate_fn` lets
go, and would all land there.
"""

from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

from uplift_nb._core.source import hide_frame


class PartTimer:
    def __init__(self) -> None:
        # By part: "sampler", "collate", or "fetch" for reading and collating together.
        self._seconds = defaultdict[str, float](float)
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []

    def wrap(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            start = perf_counter()
            try:
                return function(*args)
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                self._seconds[part] += perf_counter() - start

        return wrapper

    def attach(self, iterator: Any) -> None:
        """For one fetch. Until `detach`, the iterator refers to itself, and cannot be freed."""
        parts = [(iterator, "_next_index", "sampler")]
        if fetcher := getattr(iterator, "_dataset_fetcher", None):  # it has no workers
            parts += [(fetcher, "fetch", "fetch"), (fetcher, "collate_fn", "collate")]
        for owner, name, part in parts:
            self._replaced.append((vars(owner), name, vars(owner).get(name)))
            setattr(owner, name, self.wrap(part, getattr(owner, name)))

    def detach(self) -> None:
        while self._replaced:
            attributes, name, before = self._replaced.pop()
            del attributes[name]
            if before is not None:
                attributes[name] = before

    def take(self) -> dict[str, float]:
        """The seconds since the last call. Only the thread that fetches may call it."""
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds
