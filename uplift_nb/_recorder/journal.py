"""Writes a recording to its file while it goes on, so that a killed process leaves it behind."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path

from uplift_nb._core import cluster
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Run, Steps
from uplift_nb._core.targets import Aim
from uplift_nb._core.windows import cut, cut_off, with_costs
from uplift_nb._files import records, writing
from uplift_nb._files.destination import Destination
from uplift_nb._files.records import Header, Record
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.store import RunStore
from uplift_nb._recorder.ticker import Ticker, slowing

FIRST_INTERVAL_S, INTERVAL_S = 0.5, 2.0
# After this much has been appended the file is written anew, with its old steps summarised.
MOST_APPENDED_BYTES = 24 * 2**20
# New steps are read together with this many earlier ones, which show what is usual.
CONTEXT_CALLS = 200
# A disk that does not answer holds the end of training up for no longer than this.
LAST_WAIT_S = 30.0


@dataclass(frozen=True)
class _Written:
    """How much of a run is in the file. Its latest step is there too, but may yet grow."""

    totals: Run | None = None  # no steps, and the sums over those that are settled
    samples: dict[str, float] = field(default_factory=dict)  # the time of each device's latest
    is_over: bool = False


class Journal:
    """Until a step has been recorded it replaces no file, and a failure leaves none behind."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._place = destination.place
        self.path: Path | None = None
        self.failure: str | None = None  # of the latest attempt to write
        self.may_be_empty = False  # set once the program has ended well, trained or not
        self._has_failed = False
        self._written: dict[int, _Written] = {}
        self._kind = ""  # of the first run in the file
        self._length = self._appended = 0
        self._process = os.getpid()

    def start(self, store: RunStore, aim: Callable[[], Aim], faults: Faults) -> None:
        self._store, self._aim, self._faults = store, aim, faults
        self._ended = threading.Event()
        pace = slowing(FIRST_INTERVAL_S, INTERVAL_S)
        if self.path:
            self._attempt(self._rewrite)

        def tick() -> float:
            if store.count:
                self._attempt(self._update)
            return pace()

        self._ticker = Ticker("journal", tick, FIRST_INTERVAL_S, ended=self._finish, faults=faults)

    def stop(self) -> None:
        if os.getpid() == self._process:
            self._ticker.stop(LAST_WAIT_S)
            if not self._ended.is_set():
                self._say(f"Cannot finish {self.path or self._place}: the disk does not answer.")

    def _finish(self) -> None:
        try:
            self._attempt(lambda: self._rewrite(is_over=True))
            if self.failure and self.path:  # there may be room for the rest, if not for a copy
                self._attempt(lambda: self._append(is_over=True))
        finally:
            self._ended.set()

    def _attempt(self, action: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                action()
                self.failure = None
            except OSError as error:
                self._say(writing.failure(self.path or self._place, error))

        self._faults.guard("saving", attempt)
        self.failure = self._faults.off.get("saving", self.failure)

    def _say(self, failure: str) -> None:
        self.failure = failure
        if not self._has_failed:
            self._has_failed = True
            with suppress(Exception):
                print(f"uplift_nb: {failure} What is written stays readable.", file=sys.stderr)

    def _update(self) -> None:
        if self.path is None or not self.path.exists():
            self._rewrite()
        elif self._appended > MOST_APPENDED_BYTES:
            try:
                self._rewrite()
            except OSError:
                if self._appended > records.MOST_BYTES / 2:
                    raise  # any more, and it could not be read
                self._append()
        else:
            self._append()

    def _rewrite(self, *, is_over: bool = False) -> None:
        entries = [
            (n, _is_over(entry), self._store.run(entry)) for n, entry in self._store.numbered()
        ]
        runs = [run for *_, run in entries]
        worker = next((run.worker for run in runs if run.worker), None) or cluster.this_worker()
        destination = self._destination
        is_wanted = self.may_be_empty or any(run.out_of_memory for run in runs)
        is_wanted = is_wanted and not next(destination.paths(worker)).exists()
        if not (self.path or is_wanted or any(run.step_count for run in runs)):
            return
        every = [*records.of_all(Header(self._aim(), worker), runs), *[records.END] * is_over]
        parts = [records.packed(records.line(record)) for record in every]
        for path in [self.path] if self.path else destination.paths(worker):
            path.parent.mkdir(parents=True, exist_ok=True)  # the script may clear its folder
            try:
                writing.write(path, parts, overwrite=destination.may_replace or path == self.path)
                break
            except FileExistsError:
                if not destination.is_folder:
                    raise
        self.path, self._length, self._appended = path, sum(map(len, parts)), 0
        self._kind = runs[0].kind if runs else ""
        self._written = {
            number: _written(cut_off(run, _settled(run, over)), run, over)
            for number, over, run in entries
        }

    def _append(self, *, is_over: bool = False) -> None:
        written, new = {}, list[Record]()
        if any(entry.kind != self._kind for number, entry in self._store.numbered() if not number):
            return self._rewrite(is_over=is_over)
        for number, entry in self._store.numbered():
            before = self._written.get(number, _Written())
            if before.is_over:
                continue
            over, done = _is_over(entry), before.totals.step_count if before.totals else 0
            calls = (entry.batches - done) if isinstance(entry, RunLog) else 0
            run = self._store.run(entry, 2 * calls + CONTEXT_CALLS)
            if run.first_step > done or run.pooled > 1:  # those steps are summarised by now
                return self._rewrite(is_over=is_over)
            settled = _settled(run, over)
            totals = _after(before.totals, cut(run, done, settled))
            part = _after(totals, cut(run, settled), totals.steps)
            part = replace(
                part,
                compiles=cut(run, done).compiles,
                stage_marks=run.stage_marks[-1:],
                devices=tuple(_new_samples(run.devices, before.samples)),
            )
            new += records.of_run(number, part, grows=False)
            written[number] = _written(totals, run, over)
        lines = [records.line(record) for record in [*new, *[records.END] * is_over]]
        if lines and self.path:
            data = b"".join(map(records.packed, lines))
            with self.path.open("r+b") as stream:
                stream.truncate(self._length)  # what a failed attempt left
                stream.seek(self._length)
                stream.write(data)
            self._length += len(data)
            self._appended += sum(map(len, lines))
            self._written |= written
        return None


def _is_over(entry: Run | RunLog) -> bool:
    return isinstance(entry, Run) or not entry.open


def _settled(run: Run, is_over: bool) -> int:
    return run.step_count if is_over else max(run.step_count - run.batches_per_call, run.first_step)


def _after(totals: Run | None, part: Run, earlier: Steps | None = None) -> Run:
    """The part, with sums that take in all that came before it."""
    if totals is None:
        return part
    steps, costs = with_costs([replace(totals, steps=earlier or Steps.join([])), part])
    return replace(part, steps=steps, host_costs=costs)


def _written(settled: Run, run: Run, is_over: bool) -> _Written:
    if is_over:
        return _Written(is_over=True)
    samples = {
        device.name: float(device.time_s[-1]) for device in run.devices if len(device.time_s)
    }
    return _Written(replace(settled, steps=Steps.join([]), past=None, devices=()), samples)


def _new_samples(devices: Iterable[Device], written: dict[str, float]) -> Iterator[Device]:
    for device in devices:
        if (new := device.time_s > written.get(device.name, -inf)).any():
            metrics = {name: values[new] for name, values in device.metrics.items()}
            yield replace(
                device, time_s=device.time_s[new], span_s=device.span_s[new], metrics=metrics
            )
