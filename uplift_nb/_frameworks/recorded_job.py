"""What the latest run trained, and on what, so that an experiment can do the same."""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from uplift_nb._core.source import frames_from, is_user_file, read_locals
from uplift_nb._experiments.iterables import is_restartable
from uplift_nb._frameworks.data_loaders import copy_loader, is_data_loader
from uplift_nb._frameworks.keras_versions import is_legacy, is_loader
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

# A loop's step is noted during its second round, when the loop is known to train.
NOTED_STEP = 1
DEFAULT_BATCH = 32  # of `fit`

_batch_sizes: dict[int, int] = {}  # by the id of the first array that `fit` was given
Path = tuple[Any, ...]  # the keys that lead from a batch to one of its parts


@dataclass(frozen=True)
class Arrays:
    """What `fit` was given, if that was data in memory."""

    parts: tuple[Any, ...]  # inputs, targets and weights
    batch_size: int = DEFAULT_BATCH
    shuffle: Any = True
    is_size_assumed: bool = False


@dataclass(frozen=True)
class OneShot:
    """Stands for a generator, which is not kept."""

    name: str


@dataclass(frozen=True)
class LoaderWorkers:
    """Those that call a loader's `__getitem__`."""

    count: int
    are_processes: bool
    queue_size: int


def workers_of(loader: Any, fit_arguments: Mapping[str, Any]) -> LoaderWorkers:
    """Keras 3 has these settings in the loader, and Keras 2 among the arguments of `fit`."""
    usual = {"workers": 1, "use_multiprocessing": False, "max_queue_size": 10}
    own = getattr(loader, "__dict__", {}) if is_loader(loader) and not is_legacy(loader) else {}
    return LoaderWorkers(
        *(own.get(f"_{k}", fit_arguments.get(k, value)) for k, value in usual.items())
    )


@dataclass(frozen=True)
class Call:
    function: Callable[[], Any]  # a weak reference
    paths: tuple[Path, ...]
    keywords: Mapping[str, Path]


@dataclass
class RecordedJob:
    log: RunLog
    data: Any = None
    model: Callable[[], Any] | None = None  # a weak reference
    class_weight: Any = None
    has_whole_epochs: bool = False
    workers: LoaderWorkers | None = None
    has_earlier_data: bool = False  # the run before it read the very same object
    # For a custom loop: its step's calls, or else the step that the user would have to pass.
    calls: list[Call] = field(default_factory=list)
    to_pass: str | None = None
    updates: bool = False
    frame: tuple[int, CodeType] | None = None  # tells the call of an eager step
    # For a loop of PyTorch or JAX: its source, and what gives its data in place of `data`.
    loop: Any = None
    kept_data: Callable[[], Any] | None = None
    noted_updates: int = 0
    suggestions: dict[str, str | None] = field(default_factory=dict)  # arguments, by experiment


def keep_data(data: Any) -> Callable[[], Any]:
    """A DataLoader that the user deletes has to stop its workers, so only a copy is kept."""
    if not is_data_loader(data):
        return lambda: data
    reference, other = weakref.ref(data), copy_loader(data)
    return lambda: other if reference() is None else reference()


def is_arrays(data: Any) -> bool:
    """Whether it is `(x, y)`, perhaps with weights."""
    return isinstance(data, tuple) and 0 < len(data) <= 3


def trains_by_batch(data: Any) -> bool:
    """Over a plain iterable, `fit` is a loop around what `train_on_batch` does."""
    return is_restartable(data) and not (is_loader(data) or is_arrays(data))


def as_trained(parts: tuple[Any, ...]) -> Arrays:
    """Arrays that are passed by name, in batches of the size that `fit` last had them in."""
    size = _batch_sizes.get(id(first_array(parts)))
    return Arrays((*parts, None, None)[:3], size or DEFAULT_BATCH, is_size_assumed=not size)


def has_arrays(job: RecordedJob, data: Any) -> bool:
    if not (isinstance(job.data, Arrays) and isinstance(data, tuple)):
        return False
    return [*map(id, (*data, None, None)[:3])] == [*map(id, job.data.parts)]


def first_array(parts: Any) -> Any:
    while isinstance(parts, Mapping | tuple | list) and parts:
        parts = next(iter(parts.values() if isinstance(parts, Mapping) else parts))
    return parts


def of_fit(log: RunLog, model: Any, arguments: Mapping[str, Any]) -> RecordedJob:
    data = arguments.get("x")
    if log.facts.loader and log.facts.loader.kind == "arrays":
        parts = (data, arguments.get("y"), arguments.get("sample_weight"))
        data = Arrays(parts, int(log.facts.batch_size), arguments.get("shuffle", True))
        with suppress(TypeError):  # a list of numbers has no array
            if id(first := first_array(parts)) not in _batch_sizes:
                weakref.finalize(first, _batch_sizes.pop, id(first), None)
            _batch_sizes[id(first)] = data.batch_size
    elif is_data_loader(data):
        kept = keep_data(data)
        return RecordedJob(log, copy_loader(data), weakref.ref(model), kept_data=kept)
    elif log.facts.loader and log.facts.loader.kind == "loader" and hasattr(data, "__next__"):
        data = OneShot(log.facts.loader.label)
    is_whole = arguments.get("steps_per_epoch") is None
    workers = workers_of(data, arguments) if is_legacy(data) else None
    return RecordedJob(
        log, data, weakref.ref(model), arguments.get("class_weight"), is_whole, workers
    )


def note_graph_call(
    session: Session,
    events: Events,
    function: Any,
    args: tuple[Any, ...],
    keywords: Any,
    updates: bool,
) -> None:
    last_job = _of_loop(session, events)
    if last_job and last_job.frame is None:
        last_job.updates |= updates
        frame = next(_user_frames(), None)
        name = frame and _name_of(function, frame)
        _add(last_job, events, function, name or getattr(function, "_name", "step"), args, keywords)


def note_eager_work(session: Session, events: Events) -> None:
    if events.tracker.calls == NOTED_STEP:
        session.faults.guard("noting the step", _note_eager_step, session, events)


def _note_eager_step(session: Session, events: Events) -> None:
    """The step is the outermost function that the loop calls, if the work is inside one."""
    last_job = _of_loop(session, events)
    if last_job is None:
        return
    cycle = events.tracker.cycle
    around = {code for feed in cycle.feeds for code, _ in feed.site} if cycle else set()
    frames = [frame for frame in _user_frames() if frame.f_code not in around]
    if frames and (id(frames[-1]), frames[-1].f_code) == last_job.frame:
        return
    function = _function_of(frames[-1]) if frames and around else None
    if function is None or last_job.frame is not None:
        last_job.to_pass = last_job.to_pass or "lambda batch: train_step(*batch)"
        return
    frame, code = frames[-1], frames[-1].f_code
    names = code.co_varnames[isinstance(function, MethodType) : code.co_argcount]
    parameters = inspect.signature(function).parameters
    # Python does not tell which arguments were left out, but they still have their defaults.
    values = {name: frame.f_locals.get(name) for name in names}
    args = [value for name, value in values.items() if value is not parameters[name].default]
    caller = frame.f_back and _name_of(function, frame.f_back)
    last_job.frame, last_job.updates, last_job.calls = (id(frame), code), True, []
    _add(last_job, events, function, caller or code.co_name, tuple(args), {})


def _of_loop(session: Session, events: Events) -> RecordedJob | None:
    if events.run is None or events.fit:
        return None
    log, cycle = events.run.log, events.tracker.cycle
    if session.last_job is None or session.last_job.log is not log:
        feeds: Any = cycle.feeds if cycle else ()
        iterator = feeds[0].iterator() if len(feeds) == 1 else None
        session.last_job = RecordedJob(log, getattr(iterator, "_dataset", None))
    last_job: RecordedJob = session.last_job
    return last_job


def _add(
    last_job: RecordedJob,
    events: Events,
    function: Any,
    name: str,
    args: tuple[Any, ...],
    keywords: Any,
) -> None:
    parts = dict(_parts(events.batch)) if events.batch is not None else {}

    def path(value: Any) -> Path | None:
        found = parts.get(id(value))
        # `step((x, y))` packs the batch anew.
        is_repacked = isinstance(value, tuple) and isinstance(events.batch, tuple)
        if found is None and is_repacked and [*map(id, value)] == [*map(id, events.batch)]:
            return ()
        return found

    paths = [path(value) for value in args]
    named = {key: path(value) for key, value in keywords.items()}
    if None not in (*paths, *named.values()) and (paths or named):
        weakly = weakref.WeakMethod if isinstance(function, MethodType) else weakref.ref
        last_job.calls.append(Call(weakly(function), tuple(paths), named))  # type: ignore[arg-type]
        return

    def text(value: Any) -> str:
        if (found := path(value)) is not None:
            return "batch" + "".join(f"[{key!r}]" for key in found)
        if isinstance(value, bool | int | float | str):
            return repr(value)
        return next(filter(None, (_name_of(value, frame) for frame in _user_frames())), "...")

    words = [*map(text, args), *(f"{key}={text(value)}" for key, value in keywords.items())]
    if not any(word.startswith("batch") or "=batch" in word for word in words):
        words = ["*batch"]
    last_job.to_pass = f"lambda batch: {name}({', '.join(words)})"
    if name.startswith(("one_step_on_", "multi_step_on_")):
        last_job.to_pass = "lambda batch: model.train_on_batch(*batch)"


def _parts(value: Any, path: Path = ()) -> Iterator[tuple[int, Path]]:
    yield id(value), path
    if isinstance(value, Mapping | tuple | list):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _parts(part, (*path, key))


def _user_frames() -> Iterator[FrameType]:
    return (f for f in frames_from(sys._getframe()) if is_user_file(f.f_code.co_filename))


def _name_of(value: Any, frame: FrameType) -> str | None:
    """Its global name, by which the user can pass it."""
    owner = value.__self__ if isinstance(value, MethodType) else value
    for name, candidate in list(frame.f_globals.items()):
        if candidate is owner and not name.startswith("_"):
            return name if owner is value else f"{name}.{value.__name__}"
    return None


def _function_of(frame: FrameType) -> Any:
    code, caller = frame.f_code, frame.f_back or frame
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or code.co_kwonlyargcount:
        return None
    owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    method = inspect.getattr_static(type(owner), code.co_name, None)
    if inspect.isfunction(method) and method.__code__ is code:
        return MethodType(method, owner)
    for scope in (caller.f_globals, frame.f_globals):
        if type(function := scope.get(code.co_name)) is FunctionType and _runs(function, frame):
            return function
    # One that was defined inside another is in a caller's variables. To search the heap for it
    # would hold training up.
    held = (value for each in _user_frames() for value in read_locals(each).values())
    return next((f for f in held if type(f) is FunctionType and _runs(f, frame)), None)


def _runs(function: FunctionType, frame: FrameType) -> bool:
    """Closures share their code, and differ in what they have captured."""
    if function.__code__ is not frame.f_code:
        return False
    cells = zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True)
    return all(
        frame.f_locals[name] is c.cell_contents for name, c in cells if name in frame.f_locals
    )
