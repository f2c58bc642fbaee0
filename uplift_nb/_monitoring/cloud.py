"""Lays Google Cloud Monitoring's series over runs, by the wall clock."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import isfinite
from time import time
from typing import Any

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.hardware import CLOUD, Device
from uplift_nb._core.measurements import Run
from uplift_nb._monitoring import cloud_client, cloud_series
from uplift_nb._monitoring.cloud_client import NotFound, Reader, TimeSeries
from uplift_nb._monitoring.cloud_metrics import DELAY_S, PERIOD_S, VM, Metric, chosen

SUBJECT = "Cloud Monitoring"
# The labels that can name a machine.
_NAMING = ("instance_name", "instance_id", "worker_id", "node_id", "node_name")
_MOST_IN_FILTER = 100
_LOOK_BACK_S = 3600.0


@dataclass
class _Machine:
    name: str  # in Cloud Monitoring
    host: str
    id: str = ""
    figures: cloud_series.Figures = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    other_tpus: list[str] = field(default_factory=list)  # where it has no TPU series itself


def overlaid(
    runs: Sequence[Run], project: object, metrics: object, client: Any, instance: object = None
) -> tuple[Run, ...]:
    """Series from an earlier call are replaced. What is lacking is said under `SUBJECT`."""
    found = isinstance(project, str) and re.fullmatch(r"(?:projects/)?([a-z0-9][\w.:-]*)", project)
    if not found:
        raise UpliftError("project must be a Google Cloud project's ID, such as 'my-project'.")
    wanted = chosen(metrics)
    spans = [_span(run) for run in runs]
    placed = [(run, span) for run, span in zip(runs, spans, strict=True) if span]
    if not placed:
        raise UpliftError("This recording has no steps with a wall-clock time to lay series over.")
    machines = _machines({run.setting.host for run, _ in placed}, instance)
    start_s = min(first for _, (first, _) in placed) - 2 * PERIOD_S
    end_s = max(last for _, (_, last) in placed) + PERIOD_S
    with cloud_client.opened(found[1], client) as reader:
        try:
            _identify(reader, [*machines.values()], start_s - _LOOK_BACK_S, end_s)
        except NotFound:
            raise UpliftError(f"Cloud Monitoring knows no project {found[1]}.") from None
        for metric in wanted:
            is_own = isinstance(metrics, Mapping) and metric.type in metrics.values()
            _fetch(reader, metric, [*machines.values()], start_s, end_s, is_own)
    return tuple(
        _with_series(run, machines[run.setting.host], span) if span else run
        for run, span in zip(runs, spans, strict=True)
    )


def _span(run: Run) -> tuple[float, float] | None:
    """By the wall clock."""
    if not (len(run.steps) and isfinite(run.setting.unix_s)):
        return None
    first_s = min([run.steps.start_s[0], *(run.past.stretches.means.start_s if run.past else ())])
    last_s = run.steps.start_s[-1] + np.nan_to_num(run.steps.duration_s[-1])
    return run.setting.unix_s + float(first_s), run.setting.unix_s + float(last_s)


def _machines(hosts: set[str], instance: object) -> dict[str, _Machine]:
    if isinstance(instance, str) and len(hosts) == 1:
        instance = dict.fromkeys(hosts, instance)
    names = {} if instance is None else instance
    if not (isinstance(names, Mapping) and all(isinstance(n, str) and n for n in names.values())):
        raise UpliftError(
            "instance must be a VM's name or ID as a string; for several hosts, a mapping to those "
            f"from {units.listed(map(repr, sorted(hosts)))}."
        )
    if strangers := [repr(host) for host in names if host not in hosts]:
        raise UpliftError(
            f"instance names {units.listed(strangers)}, but this was recorded on "
            f"{units.listed(map(repr, sorted(hosts)))}."
        )
    return {h: _Machine(names.get(h, h.partition(".")[0].lower()), h) for h in sorted(hosts)}


def _listed(
    reader: Reader, metric: str, label: str, values: set[str], *times: float, **options: bool
) -> Iterator[TimeSeries]:
    ordered = sorted(values)
    for first in range(0, len(ordered), _MOST_IN_FILTER):
        where = cloud_client.one_of(label, ordered[first : first + _MOST_IN_FILTER])
        yield from reader.series(metric, where, *times, **options)


def _identify(reader: Reader, machines: Sequence[_Machine], *times: float) -> None:
    """Every series of a VM has its ID, and only some have its name."""
    names = {machine.name for machine in machines if not machine.name.isdecimal()}
    label, ids = "metric.labels.instance_name", dict[str, set[str]]()
    for series in _listed(reader, f"{VM}cpu/utilization", label, names, *times, has_points=False):
        name = series.labels.get("instance_name", "")
        ids.setdefault(name, set()).add(series.resource.get("instance_id", ""))
    for machine in machines:
        found = {machine.name} if machine.name.isdecimal() else ids.get(machine.name, set())
        if len(found) == 1:
            (machine.id,) = found
        elif found:
            machine.notes.append(
                f"several VMs are named {machine.name}, so pass one's ID as `instance=` "
                f"({units.listed(sorted(found))})"
            )


def _fetch(
    reader: Reader,
    metric: Metric,
    machines: Sequence[_Machine],
    start_s: float,
    end_s: float,
    is_own: bool,
) -> None:
    lacking = [machine for machine in machines if not _has(machine, metric)]
    found: list[TimeSeries] = []
    unit = metric.unit
    with suppress(NotFound):
        if metric.type.startswith(VM):
            label, ids = "resource.labels.instance_id", {m.id for m in lacking if m.id}
            found = [*_listed(reader, metric.type, label, ids, start_s, end_s)]
        elif lacking:  # a filter on a label that the metric lacks would be refused
            found = reader.series(metric.type, "", start_s, end_s)
        if found and unit is None:
            unit = found[0].unit or reader.unit(metric.type)
    index: dict[str, list[TimeSeries]] = {}
    for series in found:
        # Memory and disks have a series for each state, and the sum of all is their size.
        if any(key.endswith("state") and word == "free" for key, word in series.labels.items()):
            continue
        for name in set(_names(series)):
            index.setdefault(name, []).append(series)

    scale = None if unit is None else metric.scale(unit)
    for machine in lacking:
        own = _of_host(index.get(machine.id) or index.get(machine.name, []), machine.host)
        if len({frozenset(series.resource.items()) for series in own}) > 1:
            machine.notes.append(f"{machine.name} names several machines, so those are left out")
        elif own and (unit is None or scale is None):
            figure = f"{metric.device}.{metric.column}"
            machine.notes.append(f"{metric.type} is in {unit or 'no unit'}, unlike {figure}")
        else:
            cloud_series.add(machine.figures, metric, own, unit or "", scale or 1.0)
            if is_own and not _has(machine, metric):
                machine.notes.append(f"{metric.type} has no numbers for {machine.name}")
        if not own and (metric.device, metric.column) == ("tpu", "utilization"):
            machine.other_tpus = sorted({name for s in found for name in _names(s)[:1]})


def _names(series: TimeSeries) -> list[str]:
    labels = {**series.labels, **series.resource}
    return [labels[key] for key in _NAMING if labels.get(key)]


def _of_host(found: list[TimeSeries], host: str) -> list[TimeSeries]:
    """The hosts of a TPU slice share its name, and end in -w- and their number."""
    number = re.search(r"-w-(\d+)(?:\.|$)", host)
    ours = [s for s in found if number and s.resource.get("worker_id") == number[1]]
    return ours or found


def _has(machine: _Machine, metric: Metric) -> bool:
    return any(
        name.split(":")[1] == metric.device and metric.column in columns
        for name, columns in machine.figures.items()
    )


def _with_series(run: Run, machine: _Machine, span: tuple[float, float]) -> Run:
    added = [*cloud_series.devices(machine.figures, run.setting.unix_s, *span)]
    notes = [*_gaps(run, machine, added, span), *dict.fromkeys(machine.notes)]
    is_on_tpu = run.devices_of("tpu") or (run.placement and run.placement.kind == "tpu")
    if machine.other_tpus and (is_on_tpu or not machine.figures):
        notes.append(f"the TPU series there are of {units.listed(machine.other_tpus)}")
    unavailable = {key: why for key, why in run.unavailable.items() if key != SUBJECT}
    return replace(
        run,
        devices=(*(device for device in run.devices if device.kind != CLOUD), *added),
        unavailable=unavailable | ({SUBJECT: "; ".join(notes)} if notes else {}),
    )


def _gaps(
    run: Run, machine: _Machine, added: Sequence[Device], span: tuple[float, float]
) -> Iterator[str]:
    first_s, last_s = span
    wait_s = last_s + PERIOD_S + DELAY_S - time()
    later = f"data is up to {DELAY_S / 60:g} minutes late, so ask again in {_span_of(wait_s)}"
    if not added:
        if machine.figures or machine.id:
            yield f"no points yet for this run: {later}" if wait_s > 0 else "no points for this run"
        else:
            yield f"no series of {machine.name}, so pass its name or ID there as `instance=`"
            yield from [f"if it is new, {later}"] if wait_s > 0 else []
        return
    ends = [run.setting.unix_s + float(device.time_s[-1]) for device in added]
    if min(ends) < last_s:
        lacking = f"the last {_span_of(last_s - min(ends))} of the run"
        lacking += " in some series" if max(ends) > min(ends) + 1 else ""
        yield f"no points yet for {lacking}: {later}" if wait_s > 0 else f"no points for {lacking}"
    longest_s = max(float(device.span_s.max()) for device in added)
    if last_s - first_s < 2 * longest_s:
        yield f"a point covers {longest_s:.0f} s, so much of it is from outside this run"


def _span_of(seconds: float) -> str:
    return f"{np.ceil(seconds / 60):.0f} min" if seconds > 120 else f"{np.ceil(seconds):.0f} s"
