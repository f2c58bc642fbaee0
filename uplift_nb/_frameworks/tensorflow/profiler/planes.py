"""Finds a step's events in the profiler's planes: one for the host, and one for each device."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import nan
from typing import Any, NamedTuple

from uplift_nb._frameworks.tensorflow.profiler import names

_DEVICE = re.compile(r"/device:(GPU|TPU):\d+")
_OP = re.compile(r"([\w.][\w./>-]*):([A-Z_]\w*)")
_FETCHES = ("IteratorGetNext", "MultiDeviceIteratorGetNext")
_FETCHING_THREAD = "tf_data_iterator_get_next"  # a fetch inside a graph waits there
# These only run other ops, which have events of their own, or wait for them.
_CALLS = re.compile(
    r"__(inference|forward|backward|wrapped)_.*|(Stateless)?(While|If|Case)|_?Xla(Launch.*|Run)"
    r"|_XlaCompile|(Stateful|TPU)?PartitionedCall|RemoteCall|_Retval|_Arg|_(Host)?(Send|Recv)"
)
# Most of a capture is the executor's own business.
_CHATTER = ("ExecutorPropagate", "ExecutorState::Schedule", "PropagateOutputs", "ThreadpoolList")
_EAGER = "EagerLocalExecute: "
_DIRECTIONS = {"H2D": "host to device", "D2H": "device to host"}


class Event(NamedTuple):
    start_s: float
    end_s: float
    name: str  # with its scopes; empty for an eager op
    kind: str
    hlo: tuple[str, str] | None = None  # the module and the instruction, if XLA compiled it
    launch: int | None = None  # ties a kernel to the call that launched it


class Transfer(NamedTuple):
    start_s: float
    end_s: float
    direction: str
    size_bytes: float


@dataclass
class Host:
    steps: list[tuple[float, float]] = field(default_factory=list)
    spans: list[Event] = field(default_factory=list)  # our marks on the step's thread
    waits: list[tuple[float, float]] = field(default_factory=list)
    ops: list[Event] = field(default_factory=list)
    launches: dict[int, float] = field(default_factory=dict)


@dataclass
class DevicePlane:
    kind: str
    ops: list[Event] = field(default_factory=list)
    copies: list[Transfer] = field(default_factory=list)


class _Plane:
    def __init__(self, plane: Any) -> None:
        self.lines = plane.lines
        self.metadata = plane.event_metadata
        self.names = {key: item.name for key, item in plane.event_metadata.items()}
        self._stats = {key: item.name for key, item in plane.stat_metadata.items()}
        self._chatter = {key for key, name in self.names.items() if name.startswith(_CHATTER)}

    def events(self, line: Any) -> Iterator[tuple[float, float, str, Any]]:
        """In order, an outer event before those inside it."""
        origin_s = line.timestamp_ns * 1e-9
        events = (event for event in line.events if event.metadata_id not in self._chatter)
        for event in sorted(events, key=lambda e: (e.offset_ps, -e.duration_ps)):
            start_s = origin_s + event.offset_ps * 1e-12
            name = self.names.get(event.metadata_id, "")
            yield start_s, start_s + event.duration_ps * 1e-12, name, event

    def stats(self, *holders: Any) -> dict[str, Any]:
        found = {}
        for stat in (stat for holder in holders for stat in holder.stats):
            if kind := stat.WhichOneof("value"):
                value = getattr(stat, kind)
                name = self._stats.get(stat.metadata_id, "")
                found[name] = self._stats.get(value, "") if kind == "ref_value" else value
        return found


def host(space: Any) -> Host:
    found = Host()
    for plane in (_Plane(plane) for plane in space.planes if plane.name == "/host:CPU"):
        threads = _Threads(plane, found)
        for line in plane.lines:
            threads.read(line)
        found.ops += threads.ops()
    return found


class _Threads:
    """The input pipeline's ops look like the step's, and may share its threads.

    The step's are those of the functions that its own thread started.
    """

    def __init__(self, plane: _Plane, found: Host) -> None:
        self._plane, self._found = plane, found
        self._ops = {name: _OP.fullmatch(name) for name in plane.names.values()}
        self._steps = {key for key, name in plane.names.items() if name == names.STEP}
        self._by_function: dict[int | None, list[Event]] = {}
        self._started: set[int | None] = {None}
        self._compiled: list[tuple[Event, int | None]] = []
        self._ends: dict[int, float] = {}
        self._are_plain: set[str] = set()  # names of events that tell nothing

    def ops(self) -> list[Event]:
        ops = [
            op
            for function, ops in self._by_function.items()
            if function in self._started or any(names.is_marked(op.name) for op in ops)
            for op in ops
        ]
        # XLA hands an op to its pool and goes on. Another event says when it was done.
        return ops + [
            op._replace(end_s=max(op.end_s, self._ends.get(key or -1, 0.0)))
            for op, key in self._compiled
        ]

    def read(self, line: Any) -> None:
        found, stats = self._found, self._plane.stats
        is_ours = any(e.metadata_id in self._steps and "_r" in stats(e) for e in line.events)
        function: int | None = None if is_ours else 0
        eager, busy_until = "", -1.0
        for start, end, name, event in self._plane.events(line):
            if name in self._are_plain:
                continue
            match = self._ops.get(name)
            if not match and name.startswith(("cu", "hip", "Memcpy")):
                self._note_launch(start, stats(event))
            elif start < busy_until:
                if not match:  # TensorFlow may name a launch after its kernel
                    self._note_launch(start, stats(event))
            elif match or (eager and name == "EagerKernelExecute"):
                op, kind = match.groups() if match else ("", eager)
                if kind.startswith(_FETCHES) and (is_ours or "tf_data" not in line.name):
                    found.waits.append((start, end))
                    busy_until = end
                elif not _CALLS.fullmatch(kind):
                    self._by_function.setdefault(function, []).append(Event(start, end, op, kind))
                    # An asynchronous op's event lasts while its thread goes on to others.
                    busy_until = end if "PyFunc" in kind or not match else busy_until
            elif name.startswith(_FETCHES) and line.name.startswith(_FETCHING_THREAD):
                found.waits.append((start, end))
                busy_until = end
            elif name == "ExecutorState::Process":
                function = None if is_ours else stats(event).get("id", 0)
            elif name.startswith(_EAGER):
                eager = name.removeprefix(_EAGER) if is_ours else ""
            elif name in ("FunctionRun", names.STEP):
                if is_ours and name == names.STEP and "_r" in stats(event):
                    found.steps.append((start, end))
                elif is_ours:
                    self._started.add(stats(event).get("id"))
            elif name.startswith(names.BACKWARD) or names.is_marked(name):
                found.spans += [Event(start, end, name, "")] * is_ours
            elif name != "EagerKernelExecute":
                self._read_other(start, end, name, stats(event))

    def _note_launch(self, start: float, stats: dict[str, Any]) -> None:
        if "correlation_id" in stats:
            self._found.launches[stats["correlation_id"]] = start

    def _read_other(self, start: float, end: float, name: str, stats: dict[str, Any]) -> None:
        if "correlation_id" in stats:
            self._note_launch(start, stats)
        elif "hlo_op" in stats:
            hlo = stats.get("hlo_module", ""), stats["hlo_op"]
            self._compiled.append((Event(start, end, "", name, hlo), stats.get("_p")))
        elif name.startswith("end: ") and "_c" in stats:
            self._ends[stats["_c"]] = end
        else:
            self._are_plain.add(name)


def devices(space: Any) -> list[DevicePlane]:
    """Those that did something."""
    found = []
    for raw in space.planes:
        if match := _DEVICE.fullmatch(raw.name):
            device, plane = DevicePlane(match[1]), _Plane(raw)
            for line in plane.lines:
                if line.name.startswith("Stream #"):
                    _read_stream(plane, line, device)
                elif line.name == "XLA Ops" and device.kind == "TPU":
                    _read_core(plane, line, device)
            found += [device] * bool(device.ops)
    return found


def _read_stream(plane: _Plane, line: Any, device: DevicePlane) -> None:
    for start, end, name, event in plane.events(line):
        stats = plane.stats(event)
        direction = _DIRECTIONS.get(name.removeprefix("Memcpy"))
        if direction or name == "MemcpyP2P":
            size = re.search(r"\bsize:(\d+)", str(stats.get("memcpy_details", "")))
            size_bytes = float(size[1]) if size else nan
            device.copies.append(Transfer(start, end, direction or "between devices", size_bytes))
        elif "hlo_op" in stats:
            # In a CUDA graph, all kernels share one `hlo_op`, and only their own names differ.
            op = name if stats["hlo_op"].startswith("command_buffer") else stats["hlo_op"]
            hlo = stats.get("hlo_module", ""), op
            device.ops.append(Event(start, end, str(stats.get("name", "")), op, hlo))
        else:
            op, _, kind = str(stats.get("tf_op", "")).rpartition(":")
            launch = stats.get("correlation_id")
            device.ops.append(Event(start, end, op * (op != kind), kind or name, None, launch))


def _read_core(plane: _Plane, line: Any, device: DevicePlane) -> None:
    events = list(plane.events(line))
    for (start, end, name, event), following in zip(events, [*events[1:], None], strict=True):
        if following and following[0] < end - 1e-9:
            continue  # a loop, around its own ops
        metadata = plane.metadata[event.metadata_id]
        op = str(plane.stats(metadata, event).get("tf_op", "")).rpartition(":")[0]
        kind = metadata.display_name or name
        device.ops.append(Event(start, end, op, kind, ("", kind)))


def compiled_modules(space: Any) -> Iterator[bytes]:
    for raw in space.planes:
        if raw.name == "/host:metadata":
            plane = _Plane(raw)
            yield from filter(
                None, (plane.stats(m).get("Hlo Proto") for m in plane.metadata.values())
            )
