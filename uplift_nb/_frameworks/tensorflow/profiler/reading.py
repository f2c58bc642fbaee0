"""Adds a capture's events up, by op and by step."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any

import numpy as np

from uplift_nb._core.capture import (
    COLLECTIVES,
    COPIES,
    CPU_OPS,
    WAIT,
    Capture,
    Copy,
    Layer,
    Op,
    Role,
)
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Floats
from uplift_nb._frameworks.tensorflow.profiler import names, planes
from uplift_nb._frameworks.tensorflow.profiler.fusion import Modules
from uplift_nb._frameworks.tensorflow.profiler.planes import Event, Host

# Beside an accelerator, an op that launches nothing and is quicker than this only keeps books,
# as a reshape does. The capture does not say where it was placed.
BOOKKEEPING_S = 50e-6
# A pause this long between the ops of an eager layer is its own work, and not their dispatch.
PYTHON_WORK_S = 3e-3

Key = tuple[str, str, tuple[str, str] | None]  # an event's name, kind and `hlo`


def read(space: Any, layers: Sequence[Layer], batches_per_call: int = 1) -> Capture:
    host, devices = planes.host(space), planes.devices(space)
    if not host.steps:
        raise UpliftError("The capture holds no step. It may have been too large for the profiler.")
    edges = np.array([*(start for start, _ in host.steps), host.steps[-1][1]])
    accelerator = devices[0].kind if devices else None
    kernels = [op for device in devices for op in device.ops]
    events = {"CPU": _beside(host, kernels) if devices else host.ops}
    events["CPU"] = [*events["CPU"], *_python_work(host)]
    events |= {accelerator: kernels} if accelerator else {}
    ran = {op.hlo for ops in events.values() for op in ops if op.hlo}
    modules = Modules(planes.compiled_modules(space) if ran else (), ran)

    ops, stretches = [], {WAIT: [np.array(host.waits).reshape(-1, 2)]}
    for device, found in events.items():
        is_beside = device != (accelerator or device)
        # Each of several accelerators does the same, so the figures are those of one.
        batches = batches_per_call * (len(devices) if device == accelerator else 1)
        for key, rows in _grouped(found, host, edges).items():
            op = _op(key, rows, device, modules, edges, batches)
            if op and not (is_beside and op.median_s < BOOKKEEPING_S):
                ops.append(op)
                stretches.setdefault(CPU_OPS if is_beside else op.phase, []).append(rows)
    transfers = [c for device in devices for c in device.copies if edges[0] <= c[0] < edges[-1]]
    stretches[COPIES] = [np.array([copy[:2] for copy in transfers]).reshape(-1, 2)]
    return Capture(
        edges_s=edges,
        layers=tuple(layers),
        ops=tuple(sorted(ops, key=lambda op: -op.seconds)),
        stretches={kind: np.concatenate(parts) for kind, parts in stretches.items()},
        copies=tuple(_copies(transfers, len(host.steps) * batches_per_call)),
        accelerator=accelerator,
        batches_per_call=batches_per_call,
        framework="TensorFlow",
    )


def _beside(host: Host, kernels: list[Event]) -> list[Event]:
    """The host has an event for each op of the accelerator too, which times only its launch."""
    launched, times = {op.name for op in kernels}, sorted(host.launches.values())

    def launches(op: Event) -> bool:
        if op.name:
            return op.name in launched
        return bool(op.hlo) or bisect_right(times, op.end_s) > bisect_left(times, op.start_s)

    return [op for op in host.ops if not (launches(op) or op.kind == "SyncDevice")]


def _python_work(host: Host) -> Iterator[Event]:
    """In an eager step, a layer's NumPy is no op."""
    if not host.spans:
        return
    times, scopes = _innermost(host.spans)
    busy = [*((op.start_s, op.end_s) for op in host.ops), *((t, t) for t in times[1:-1])]
    until = -inf
    for start, end in sorted([*busy, *host.waits]):
        if start - until >= PYTHON_WORK_S and names.is_marked(
            scopes[bisect_right(times, until) - 1]
        ):
            yield Event(until, start, "", "Python")
        until = max(until, end)


def _grouped(events: list[Event], host: Host, edges: Floats) -> dict[Key, Floats]:
    """An op with no mark in its name is of the span in which it was started."""
    times, scopes = _innermost(host.spans)
    marked = {name: names.is_marked(name) for name in {event.name for event in events}}
    first, last = float(edges[0]), float(edges[-1])
    groups: dict[Key, list[tuple[float, float]]] = {}
    for start, end, name, kind, hlo, launch in events:
        if not first <= start < last:
            continue
        if not (marked[name] or hlo):
            started = start if launch is None else host.launches.get(launch, -inf)
            scope = scopes[bisect_right(times, started) - 1].rstrip("/")
            name = "/".join(filter(None, [scope, name or kind]))
        groups.setdefault((name, kind, hlo), []).append((start, end))
    return {key: np.array(rows) for key, rows in groups.items()}


def _innermost(spans: list[Event]) -> tuple[list[float], list[str]]:
    """The times at which the innermost span changes, and its name from each on."""
    times, scopes, around = [-inf], [""], [Event(-inf, inf, "", "")]
    for span in [*spans, Event(inf, inf, "", "")]:
        while len(around) > 1 and around[-1].end_s <= span.start_s:
            times.append(around.pop().end_s)
            scopes.append(around[-1].name)
        around.append(span)
        times.append(span.start_s)
        scopes.append(span.name)
    return times, scopes


def _op(
    key: Key, rows: Floats, device: str, modules: Modules, edges: Floats, batches: int
) -> Op | None:
    name, kind, hlo = key
    origin = names.origin(name)
    if hlo:
        if not (explained := modules.explain(*hlo, name)):
            return None
        scope, origin = explained
        name, kind = f"{scope}/{kind}".lstrip("/"), re.sub(r"([._]\d+|\.clone)+$", "", kind)
    seconds, calls = rows[:, 1] - rows[:, 0], len(edges) - 1
    steps = np.searchsorted(edges, rows[:, 0], "right") - 1
    return Op(
        name=names.unmarked(name),
        kind=kind,
        device=device,
        owner=COLLECTIVES if kind.startswith(("Collective", "Nccl")) else origin.owner,
        phase=origin.phase,
        steps_s=np.bincount(steps, seconds, calls) / batches,
        runs=len(rows) / calls / batches,
        median_s=float(np.median(seconds)),
        loop=origin.loop,
        is_xla=bool(hlo),
        role=_role_of(kind),
    )


def _role_of(kind: str) -> Role:
    if kind in ("Merge", "Switch", "LoopCond", "NextIteration", "Identity", "Const"):
        return "control"
    if kind.startswith("TensorList"):
        return "loop state"
    return "python" if kind.endswith(("PyFunc", "PyFuncStateless")) else "work"


def _copies(transfers: list[planes.Transfer], steps: int) -> Iterator[Copy]:
    for direction in sorted({copy.direction for copy in transfers}, reverse=True):
        alike = [copy for copy in transfers if copy.direction == direction]
        seconds = sum(copy.end_s - copy.start_s for copy in alike)
        size_bytes = sum(copy.size_bytes for copy in alike)
        yield Copy(direction, len(alike) / steps, seconds / steps, size_bytes / steps)
