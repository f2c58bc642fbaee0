"""The runs of one recording, in a fixed amount of memory."""

import threading
from collections.abc import Iterator
from time import perf_counter

from uplift_nb._core.measurements import TRAINING, Run
from uplift_nb._core.slimming import fit_into, weight
from uplift_nb._recorder.assemble import assemble
from uplift_nb._recorder.log import RunLog

ROOM_BYTES = 20e6


class RunStore:
    """A log becomes a `Run` when the next one begins. Any thread may read."""

    def __init__(self) -> None:
        self.origin = perf_counter()
        self.count = 0
        self._held: tuple[tuple[Run, ...], tuple[RunLog, ...]] = ((), ())
        self._weight = 0
        self._lock = threading.Lock()

    @property
    def logs(self) -> tuple[RunLog, ...]:
        return self._held[1]

    def add(self, log: RunLog) -> None:
        """An `evaluate` or `predict` is a run only for as long as nothing has trained."""
        with self._lock:
            if log.kind not in TRAINING and self.logs and self.logs[-1].kind in TRAINING:
                return
            if log.kind in TRAINING and self.logs and self.logs[-1].kind not in TRAINING:
                self._held, self.count, self._weight = ((), ()), 0, 0
            self._held = (self._held[0], (*self.logs, log))
            self.count += 1

    def tidy(self) -> None:
        with self._lock:
            while len(self.logs) > 1 and not self.logs[0].open:
                runs = [*self._held[0], assemble(self.logs[0], self.origin)]
                self._weight += weight(runs[-1])
                if self._weight > ROOM_BYTES:
                    runs = fit_into(runs, int(ROOM_BYTES))
                    self._weight = sum(map(weight, runs))
                self._held = (tuple(runs), self.logs[1:])

    def numbered(self) -> Iterator[tuple[int, Run | RunLog]]:
        """A run keeps its number when earlier ones are pooled."""
        runs, logs = self._held
        number = 0
        for run in runs:
            yield number, run
            number += run.pooled
        yield from enumerate(logs, number)

    def run(self, entry: Run | RunLog, last: int | None = None) -> Run:
        return entry if isinstance(entry, Run) else assemble(entry, self.origin, last)

    def runs(self) -> tuple[Run, ...]:
        return tuple(self.run(entry) for _, entry in self.numbered())
