"""The stages of a DataLoader: worker start-up, sampler, dataset, transforms and `collate_fn`.

Nothing runs for each example. So the dataset and its transforms are timed as one, and stack samples
share that time out.
"""

import threading
from collections import defaultdict
from dataclasses import replace
from math import nan
from time import thread_time
from typing import Any
from weakref import WeakKeyDictionary, ref

from uplift_nb._core.measurements import Stage
from uplift_nb._core.observations import HotLine
from uplift_nb._core.risks import StageRisks
from uplift_nb._core.source import (
    Frames,
    Source,
    Stack,
    is_comprehension,
    is_user_file,
    module_of,
    source_at,
)
from uplift_nb._core.summary import ratio
from uplift_nb._experiments.purity import index
from uplift_nb._experiments.purity.workers import BY_EPOCH, risks_in_workers
from uplift_nb._frameworks.torch.part_timer import PartTimer
from uplift_nb._frameworks.torch.worker import Inbox, Loading, Place, read_loading, read_traced
from uplift_nb._frameworks.user_functions import library_name, user_source
from uplift_nb._recorder.line_timer import LineTimer, share_out
from uplift_nb._recorder.loader import UNTIMED_WORKERS
from uplift_nb._recorder.loop_flow import is_invariant
from uplift_nb._recorder.probes import InputProbe, count_in_step
from uplift_nb._recorder.stacks import SAMPLE_S

MOST_REPORTS, MOST_LINES, KEPT_LINES = 1024, 1024, 32
# The fetches that were timed in parts stand for all if they took this much of the time.
INSPECTED_SHARE = 0.5
_SETTINGS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")
_PLAIN_SAMPLERS = {
    "SequentialSampler",
    "RandomSampler",
    "SubsetRandomSampler",
    "DistributedSampler",
}
READING = ("dataset", "stream")
_DATASET_METHODS = ("__getitems__", "__getitem__", "__iter__", "__next__")
_TRANSFORM_METHODS = ("__call__", "forward", "transform", "apply")

_Line = tuple[str, HotLine]  # with its stage's kind

origins: "WeakKeyDictionary[Any, Source]" = WeakKeyDictionary()  # the line that made each loader
_risks: "WeakKeyDictionary[Any, StageRisks]" = WeakKeyDictionary()


class LoaderFeed:
    """One pass over a DataLoader. The training thread counts, and its run's probe reads."""

    def __init__(self, loader: Any, key: int, began: float, start_s: float) -> None:
        self.key = key  # the id of its iterator
        self.loader = ref(loader)
        self.began = began
        self.start_s = start_s  # that making its iterator took
        self.priming_s = 0.0  # of that, to draw the first indices for its workers
        self.serial = -1  # until its first use
        self.site: Stack = ()
        self.batch_size = float(loader.batch_size or nan)
        self.full_batches = 0.0  # so many are known to have `batch_size` examples
        self.batch_bytes = nan
        self.stages = describe(loader)
        self.has_workers = loader.num_workers > 0
        # Some of the user's loading code runs on the training thread.
        self.loads_here = not self.has_workers or any(s.kind == "sampler" for s in self.stages)
        self.inbox = Inbox(maxlen=MOST_REPORTS)
        self.batches, self.wall_s = 0, 0.0
        # A first fetch is inspected, and one after a slow one: timed in parts, and sampled.
        self.is_slow = False
        self.cpu_began: float | None = None
        self.inspected_wall_s = self.inspected_cpu_s = 0.0
        self.parts_s: dict[str, float] = {}  # of those fetches. It is replaced, never changed
        self._parts = PartTimer()
        self.lines = LineTimer()  # until its run hands it one that lasts
        self._lines = self.lines  # of the fetch at hand
        self.is_over = False

    def begin_inspection(self, iterator: Any) -> None:
        self._parts.attach(iterator)
        self.cpu_began, self._lines = thread_time(), self.lines
        self._lines.begin()

    def end_inspection(self, wall_s: float | None) -> None:
        """`wall_s` is None for a fetch that gave no batch."""
        began, self.cpu_began = self.cpu_began, None
        if began is None:
            return
        cpu_s = thread_time() - began
        if wall_s is None:
            self._lines.cancel()
        else:
            self._lines.end(wall_s, cpu_s)
        self._parts.detach()
        parts = self._parts.take()
        if wall_s is not None:
            self.inspected_cpu_s += cpu_s
            self.inspected_wall_s += wall_s
            self.parts_s = _added(self.parts_s, parts)

    def taken(self) -> int:
        return self.batches

    def judge_risks(self) -> None:
        """Reads from its code what could differ in more workers, or in ones that persist."""
        if (loader := self.loader()) is None:
            return
        if loader not in _risks:
            parts = loader.dataset, loader.collate_fn
            with index.limited():
                found = [r for part in parts for r in risks_in_workers(part, lambda _: False)]
            by_epoch = next((risk for risk in found if risk.kind == BY_EPOCH), None)
            at_all = next((risk for risk in found if risk.kind != BY_EPOCH), None)
            _risks[loader] = StageRisks(threads=at_all, prefetch=by_epoch)
        self.stages = [replace(stage, risks=_risks[loader]) for stage in self.stages]

    def make_probe(self, stand_in: Stage | None) -> "LoaderStages":
        """Keras wraps any other input in a DataLoader of its own, which is not the user's."""
        is_wrapper = stand_in is not None and stand_in.framework != self.stages[0].framework
        return LoaderStages(stand_in if is_wrapper else None)


def describe(loader: Any) -> list[Stage]:
    """Its stages in order, without timings."""
    workers, collate = loader.num_workers, loader.collate_fn
    common = Stage(
        None,
        "",
        "",
        written_at=origins.get(loader, Source()),
        framework="PyTorch",
        parallel=workers > 0,
        in_processes=True,
        python=True,
        parallelism=max(workers, 1),
        arguments=tuple(f"{name}={getattr(loader, name)!r}" for name in _SETTINGS),
    )
    dataset = loader.dataset
    while module_of(type(dataset)).startswith("torch.") and (inner := _inner_dataset(dataset)):
        dataset = inner[0]
    source = user_source(type(dataset)) or Source(type(dataset).__qualname__)
    kind = "stream" if loader._dataset_kind else "dataset"
    collating = user_source(collate) or Source(library_name(collate))
    stages = [
        replace(common, label=source.name or "", kind=kind, source=source),
        replace(common, label="collate_fn", kind="collate", source=collating),
    ]
    if not module_of(type(dataset)).startswith(("torch.", "builtins")) and source.name != "Tensor":
        stages.insert(1, replace(common, label="transforms", kind="transform"))
    if sampling := _find_sampler(loader):
        sampler = replace(common, label="sampler", kind="sampler", source=sampling)
        stages.insert(0, replace(sampler, parallel=False, parallelism=1))
    if workers:
        starting = user_source(loader.worker_init_fn) or Source()
        stages.insert(0, replace(common, label="worker start-up", kind="start-up", source=starting))
    *feeding, last = stages
    last = replace(last, size=float(loader.batch_size or nan))
    return [*(replace(stage, consumer=n + 1) for n, stage in enumerate(feeding)), last]


def _find_sampler(loader: Any) -> Source | None:
    """The user's, or else a library's that does more than count or shuffle."""
    kind = type(loader.sampler)
    own = user_source(type(loader.batch_sampler)) or user_source(kind)
    bases = {each.__name__ for each in kind.__mro__}
    works = "Sampler" in bases and bases.isdisjoint(_PLAIN_SAMPLERS) and not loader._dataset_kind
    return own or (Source(kind.__qualname__) if works else None)


def _inner_dataset(dataset: Any) -> list[Any]:
    """What a `Subset` or a `ConcatDataset` holds."""
    parts = vars(dataset)
    return [parts["dataset"]] if "dataset" in parts else list(parts.get("datasets", ()))


class LoaderStages(InputProbe):
    """All the loaders that feed a run count as one, which the slowest of them describes."""

    def __init__(self, stand_in: Stage | None) -> None:
        super().__init__()
        self._stand_in = stand_in
        if stand_in and stand_in.parallel:
            self.overlaps, self.unavailable = True, {"stages": UNTIMED_WORKERS}
        self._first: LoaderFeed | None = None
        # By where it was made and what it reads: the time that it took, and its latest pass.
        self._loaders: dict[object, tuple[float, LoaderFeed]] = {}
        self._feeds: dict[LoaderFeed, tuple[int, float, float, float]] = {}  # as last read
        self._batches, self._wall_s, self._start_s = 0, 0.0, 0.0
        self._taken = 0  # from passes that are over, less what others had given before this run
        self._inspected_wall_s = self._inspected_cpu_s = 0.0
        self._parts_s: dict[str, float] = {}  # of the passes that are over, and of workers
        self._starts: dict[LoaderFeed, float] = {}  # how long its slowest worker took so far
        self._samples = defaultdict[_Line, float](float)
        self._line_timer = LineTimer()
        self._traced_by_worker: dict[Loading, float] = {}
        self._lock = threading.RLock()

    @property
    def wants_stack(self) -> bool:  # type: ignore[override]
        return any(feed.cpu_began is not None for feed in list(self._feeds))

    @property
    def needs_samples(self) -> bool:
        return False  # workers sample themselves, and a fetch here is sampled only if it is slow

    def attach(self, feed: LoaderFeed, fetches: int, in_graph: bool) -> None:
        with self._lock:
            self.poll()
            self._first, feed.lines = self._first or feed, self._line_timer
            if feed not in self._feeds:
                self._feeds[feed] = 0, 0.0, 0.0, 0.0
                self._taken -= feed.taken()
                if feed.priming_s and feed is not self._first:  # whose wait is start-up
                    self._parts_s = _added(self._parts_s, {"sampler": feed.priming_s})
            self._add_batches(feed, 0, 0.0, 0.0, 0.0)
            self.overlaps |= feed.has_workers

    def sample(self, stack: Frames, weight_s: float, late_s: float) -> None:
        if found := read_loading(stack, late_s):
            with self._lock:
                self._add_sample(found, weight_s)

    def poll(self) -> None:
        with self._lock:
            for feed, before in list(self._feeds.items()):
                is_over = feed.is_over
                if feed.has_workers:
                    self._read_reports(feed)
                else:
                    now = feed.batches, feed.wall_s, feed.inspected_wall_s, feed.inspected_cpu_s
                    self._feeds[feed] = now
                    self._add_batches(feed, *(a - b for a, b in zip(now, before, strict=True)))
                if is_over:
                    del self._feeds[feed]
                    self._taken += feed.taken()
                    self._parts_s = _added(self._parts_s, feed.parts_s)
                    self._start_s += self._starts.pop(feed, 0.0)

    def _read_reports(self, feed: LoaderFeed) -> None:
        while feed.inbox:
            report = feed.inbox.popleft()
            self._add_batches(feed, report.batches, report.wall_s, report.wall_s, report.cpu_s)
            self._parts_s = _added(self._parts_s, report.parts)
            self._traced_by_worker = report.traced or self._traced_by_worker
            is_warmup = feed is self._first
            if report.ready_at and not is_warmup:
                self._starts[feed] = max(self._starts.get(feed, 0), report.ready_at - feed.began)
            for found, seconds in report.samples.items():
                if not (is_warmup and found.part == "start-up"):
                    self._add_sample(found, seconds)

    def _add_batches(
        self, feed: LoaderFeed, batches: float, wall_s: float, seen_s: float, cpu_s: float
    ) -> None:
        key = tuple((stage.label, stage.written_at) for stage in feed.stages)
        self._loaders[key] = self._loaders.get(key, (0.0,))[0] + wall_s, feed
        self._batches += int(batches)
        self._wall_s += wall_s
        self._inspected_wall_s += seen_s
        self._inspected_cpu_s += cpu_s

    def _add_sample(self, found: Loading, seconds: float) -> None:
        key = _place_sample(found)
        if key in self._samples or len(self._samples) < MOST_LINES:
            self._samples[key] += seconds

    def _read_lines(self) -> dict[_Line, float]:
        """The lines that were traced stand in for the samples of their stages."""
        usual = self._traced_by_worker or read_traced(self._line_timer.usual)
        lines = defaultdict[_Line, float](float)
        for found, seconds in share_out(usual, self._batches, self._wall_s).items():
            lines[_place_sample(found)] += seconds
        kinds = {kind for kind, _ in lines}
        kinds |= {"transform"} if "dataset" in kinds else set()
        return {key: s for key, s in self._samples.items() if key[0] not in kinds} | lines

    def stages(self, fetches: int) -> list[Stage]:
        with self._lock:
            self.poll()
            if not self._loaders:
                return []
            feed = max(self._loaders.values(), key=lambda each: each[0])[1]
            taken = self._taken + sum(each.taken() for each in self._feeds)
            in_step = count_in_step(taken, fetches)
            batch_s = ratio(self._wall_s, self._batches) * in_step
            if stage := self._stand_in:  # with workers, what was timed is only the wait for them
                return [stage if stage.parallel else self._timed(stage, batch_s, feed, in_step)]
            functions = {stage.kind: defaultdict[Source, float](float) for stage in feed.stages}
            reading = next(functions[kind] for kind in READING if kind in functions)
            for (kind, line), seconds in self._read_lines().items():
                functions.get(kind, reading)[line.within[0] if line.within else Source()] += seconds
            sampled = {kind: sum(each.values()) for kind, each in functions.items()}
            start_s = self._start_s + sum(self._starts.values())
            parts_s = _added(self._parts_s, *(each.parts_s for each in self._feeds))

        # Beside workers, these two are no part of the time that a batch was measured to take.
        apart: dict[str, float] = {}
        if feed.has_workers:
            apart["start-up"] = ratio(start_s * feed.stages[0].parallelism, fetches)
            apart["sampler"] = ratio(parts_s.get("sampler", 0.0), fetches)
        kinds = [stage.kind for stage in feed.stages]
        shared = [kind for kind in kinds if kind not in apart]
        is_inspected = self._inspected_wall_s >= INSPECTED_SHARE * self._wall_s
        shares = _share_out(shared, parts_s if is_inspected else {}, sampled)
        timed = []
        for stage in feed.stages:
            group = next((group for group in shares if stage.kind in group), ())
            own_s = batch_s * shares[group] if group else apart[stage.kind]
            stage = self._timed(_with_busiest(stage, functions[stage.kind]), own_s, feed, in_step)
            timed.append(replace(stage, fused_with=kinds.index(group[0]) if group[1:] else None))
        return timed

    def _timed(self, stage: Stage, own_s: float, feed: LoaderFeed, in_step: int) -> Stage:
        is_by_example = stage.kind in (*READING, "transform") and feed.batch_size > 0
        stage = replace(
            stage,
            element_bytes=feed.batch_bytes if stage.consumer is None else nan,
            per_element_s=own_s / in_step / (feed.batch_size if is_by_example else 1),
            per_batch_s=own_s,
        )
        if not stage.python:
            return stage
        cpu_s = own_s * min(ratio(self._inspected_cpu_s, self._inspected_wall_s), 1.0)
        return replace(stage, python_per_batch_s=own_s, python_cpu_per_batch_s=cpu_s)

    def hot_lines(self) -> list[HotLine]:
        with self._lock:
            lines = sorted(self._read_lines().items(), key=lambda pair: -pair[1])[:KEPT_LINES]
        around = (self._stand_in.source,) if self._stand_in else ()
        return [
            replace(line, within=line.within + around, samples=round(seconds / SAMPLE_S))
            for (_, line), seconds in lines
            if line.source.file and round(seconds / SAMPLE_S)
        ]


def _added(*timings: dict[str, float]) -> dict[str, float]:
    parts = {part for each in timings for part in each}
    return {part: sum(each.get(part, 0.0) for each in timings) for part in parts}


def _share_out(
    kinds: list[str], parts_s: dict[str, float], sampled_s: dict[str, float]
) -> dict[tuple[str, ...], float]:
    """The shares of a batch's time. Stages that cannot be told apart have one together."""
    if not parts_s.get("fetch"):
        return {tuple(kinds): 1.0}
    reading = tuple(kind for kind in kinds if kind not in ("sampler", "collate"))
    seconds: dict[tuple[str, ...], float] = {
        (kind,): parts_s.get(kind, 0.0) for kind in kinds if kind not in reading
    }
    reading_s = max(parts_s["fetch"] - seconds["collate",], 0.0)
    if all_sampled_s := sum(sampled_s[kind] for kind in reading):
        seconds |= {(kind,): reading_s * sampled_s[kind] / all_sampled_s for kind in reading}
    else:
        seconds[reading] = reading_s
    return {group: each_s / sum(seconds.values()) for group, each_s in seconds.items()}


def _with_busiest(stage: Stage, functions: dict[Source, float]) -> Stage:
    """Names the function that most of the stage's samples fell in."""
    busiest = max(functions, key=functions.__getitem__, default=Source())
    is_same = replace(busiest, function=stage.source.function) == stage.source
    if not busiest.function or is_same or busiest.function == stage.source.function:
        return stage
    label = (busiest.name or "") if stage.kind in READING else stage.label
    return replace(stage, label=label, source=busiest)


def _place_sample(found: Loading) -> _Line:
    """The kind of stage, and the user's innermost line. `within` is the function to name."""
    calls = [place for place in found.calls if not is_comprehension(place.function)]
    own = [place for place in found.calls if is_user_file(place.file)]
    below = found.calls[found.calls.index(own[-1]) + 1 :] if own else found.calls
    named = [place for place in calls if is_user_file(place.file)]
    kind, owner = found.part, _owner(named[-1]) if named else None
    if kind == "dataset":
        datasets = {_owner(p).function for p in calls if p.function.endswith(_DATASET_METHODS)}
        transforms = [
            place
            for place in below
            if place.function.endswith(tuple(f".{name}" for name in _TRANSFORM_METHODS))
            and not place.module.startswith("torch.")
        ]
        if transforms:
            kind, owner = "transform", Source(transforms[-1].function.rpartition(".")[0])
        elif owner and owner.function not in datasets and len(named) > 1:
            kind = "transform"
        elif named:
            owner = next(o for o in map(_owner, named) if owner and o.function == owner.function)
    line = source_at(own[-1].file, own[-1].line, own[-1].function) if own else Source()
    library = below[0].module.partition(".")[0] if below and own else ""
    callee = below[0].function.rpartition(".")[2] if library else ""
    if found.is_handed_over and not library:
        line = replace(line, line=None)
    is_same = bool(own) and is_invariant(own[-1].file, own[-1].function, own[-1].line)
    return kind, HotLine(line, (owner,) if owner else (), library, callee, is_invariant=is_same)


def _owner(place: Place) -> Source:
    """A function, or the class of a method."""
    home = place.function.rpartition(".")[0]
    is_method = home and not home.endswith("<locals>")
    return source_at(place.file, place.first_line, home if is_method else place.function)
