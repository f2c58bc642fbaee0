"""The public functions."""

import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from numbers import Integral
from time import perf_counter
from types import TracebackType
from typing import Any

from uplift_nb._api import experimenting, process
from uplift_nb._api.recording import Recording
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.targets import Aim, Targets
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._files import writing
from uplift_nb._files.destination import Destination
from uplift_nb._files.folders import read_folder
from uplift_nb._files.reading import read
from uplift_nb._frameworks.launchers import read_worker
from uplift_nb._recorder.journal import Journal
from uplift_nb._recorder.stream import Events
from uplift_nb._views import before_after
from uplift_nb._views.comparison import Comparison, Tuning
from uplift_nb._views.report import Report


class Recorder:
    """Records the training that happens inside its `with` block. `record()` makes one."""

    def __init__(
        self,
        _targets: Targets | None = None,
        _journal: Journal | None = None,
        _expose: int | str | None = None,
    ) -> None:
        self._runs = process.Runs(aim=Aim(_targets))
        self._journal = _journal
        self._expose = _expose
        self._hooks: ExitStack | None = None

    def __enter__(self) -> "Recorder":
        if self._hooks is not None:
            raise UpliftError("This recorder is already recording. Call record() for another.")
        with ExitStack() as stack:
            stack.enter_context(process.hooks())
            stack.enter_context(self._runs.exposed(self._expose))
            self._runs.start()
            stack.enter_context(self._runs.written(self._journal))
            self._hooks = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        hooks, self._hooks = self._hooks, None
        if self._journal:
            self._journal.may_be_empty = error is None
        with hooks or ExitStack():
            self._runs.stop(error)

    def snapshot(self) -> Recording:
        """All that has been recorded so far. It can be taken at any time, from any thread."""
        return self._runs.recording()

    def __repr__(self) -> str:
        state = "recording" if self._hooks else "not recording"
        return f"<Recorder, {state}, runs: {self._runs.count}>"


class _Step:
    def __init__(self, examples: int | None) -> None:
        self._examples = examples
        self._marked: list[Events | None] = []  # one for each `with` that it is in

    def __enter__(self) -> None:
        session, marked = process.session, None
        if session.recorders:
            events = session.events()
            if session.faults.guard("step timing", events.begin_mark, self._examples):
                marked = events
        self._marked.append(marked)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if events := self._marked.pop():
            process.session.faults.guard("step timing", events.end_mark, perf_counter(), bool(kind))


def record(
    *,
    path: str | os.PathLike[str] | None = None,
    targets: Targets | None = None,
    expose: int | str | None = None,
) -> Recorder:
    """Returns a context manager that records all training inside it.

    with record() as recorder:
        model.fit(dataset)
    recording = recorder.snapshot()

    Its live panel and its reports show whether `targets` are met. With `path`, a new file or a
    folder for a cluster's workers, it writes as it goes. With `expose`, a port or "HOST:PORT", it
    serves its step figures to Prometheus.
    """
    _checked(targets)
    how_to_replace = "Choose another name, or remove it."
    journal = None if path is None else Journal(Destination(path, how_to_replace, read_worker()))
    return Recorder(targets, journal, expose)


def step(*, examples: int | None = None) -> AbstractContextManager[None]:
    """Marks one training step of a loop that is not seen by itself. `examples` is its batch size.

    It does nothing while nothing records.
    """
    is_count = isinstance(examples, Integral) and not isinstance(examples, bool)
    if examples is not None and not (is_count and examples >= 0):
        raise UpliftError(f"examples must be a whole number from 0 up, or None, not {examples!r}.")
    return _Step(None if examples is None else int(examples))


def current() -> Recording:
    """The latest recording that holds any training: that of a cell, or of a `record()` block."""
    if process.latest is None:
        raise UpliftError(
            "No training has been recorded yet. Train after `%load_ext uplift_nb`, or inside "
            "`with uplift_nb.record():`."
        )
    return process.latest.recording()


def load(path: str | os.PathLike[str]) -> Recording:
    """Reads a saved recording: one file, or a folder with a file for each worker."""
    place = writing.path_of(path)
    contents = read_folder(place) if os.path.isdir(place) else read(place)
    header = contents.header
    if contents.is_cut_short and not any(run.step_count for run in contents.runs):
        raise UpliftError(f"{place} holds nothing readable: it is cut short before its first step.")
    return Recording(contents.runs, header.aim, header.cluster)


def compare(before: Recording, after: Recording) -> Comparison:
    """Shows how two recordings differ: in speed, verdict, pipeline, versions and hardware."""
    return compared(before, after, None)


def compared(before: Recording, after: Recording, targets: Targets | None) -> Comparison:
    old, new = (_recording("compare", recording) for recording in (before, after))
    unaimed = Recording(new._runs, Aim(), new._cluster)
    return before_after.compare(diagnose(old), diagnose(unaimed, targets=targets), targets)


def diagnose(recording: Recording | None = None, *, targets: Targets | None = None) -> Report:
    """Names what slows the training down. `recording` defaults to `current()`.

    `targets` default to those that it was recorded with.
    """
    _checked(targets)
    recording = current() if recording is None else _recording("diagnose", recording)
    aim = replace(recording._aim, targets=targets or recording._aim.targets)
    if recording._cluster:
        from uplift_nb._diagnosis.cluster import judge_cluster
        from uplift_nb._views.cluster_report import ClusterReport

        return ClusterReport(judge_cluster(recording._runs, recording._cluster), aim)
    origin = recording._origin
    return Report(judge(recording._runs, origin.turned_off if origin else None), aim, origin)


def experiment(
    name: str, model: Any = None, dataset: Any = None, *, values: Any = None, budget_s: float = 60
) -> Comparison:
    """Changes one thing at a time, and measures what that does to the speed of training.

    `model` is a compiled Keras model, or a function that is called as `step(batch)`. It and
    `dataset` default to those of the latest run, and are left as they were. `values` are the
    settings to try; for "variants", a mapping from names to datasets.
    """
    return experimenting.experiment(name, model, dataset, values, budget_s)


def tune(
    model: Any = None, dataset: Any = None, *, budget_s: float = 60, pure: Iterable[Any] = ()
) -> Tuning:
    """Searches for a faster tf.data pipeline that gives the same elements.

    The arguments are those of `experiment`. The result's code is in the caller's own names.
    `pure` lists functions, or their names, for which you vouch: each always gives the same result
    for the same input, and keeps no state.
    """
    caller = sys._getframe(1)
    own = dict(caller.f_locals)
    names = own | {name: value for name, value in caller.f_globals.items() if name not in own}
    return experimenting.tune(model, dataset, budget_s, names, pure)


def profile(
    model: Any = None, dataset: Any = None, *, logdir: str | os.PathLike[str] | None = None
) -> Report:
    """Captures a few steps with TensorFlow's profiler, and shows the time by layer and by op.

    `model` and `dataset` are those of `experiment`. With `logdir`, the capture is kept there, for
    XProf and TensorBoard.
    """
    from uplift_nb._api import profiling

    return profiling.profile(model, dataset, logdir)


def _recording(function: str, value: Any) -> Recording:
    if isinstance(value, Recording):
        return value
    hint = " Pass `recorder.snapshot()`." if isinstance(value, Recorder) else ""
    hint = " Pass `uplift_nb.load(path)`." if isinstance(value, str | os.PathLike) else hint
    raise UpliftError(f"{function}() takes a Recording, not {type(value).__name__}.{hint}")


def _checked(targets: Targets | None) -> Targets | None:
    if targets is not None and not isinstance(targets, Targets):
        raise UpliftError(f"targets must be an uplift_nb.Targets, not {type(targets).__name__}.")
    return targets
