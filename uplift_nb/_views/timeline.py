"""The steps, the accelerators and the host, one row each on one time axis."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from uplift_nb._core import units, usage
from uplift_nb._core.hardware import ACCELERATORS, CLOUD, Device, Floats
from uplift_nb._core.measurements import Flags, Run
from uplift_nb._core.resampling import resample
from uplift_nb._views import view
from uplift_nb._views.charts import step_parts
from uplift_nb._views.view import Lane, Series, Timeline

COLUMNS = 80
MOST_BANDS, MOST_DISKS, MOST_NETWORKS = 16, 3, 2
BUSY_CORE = 0.8
# Less than this is the machine's own housekeeping, and gets no row.
QUIET_BYTES_PER_S = 5e6
# Nor does the host's memory, while less than this part of it is in use.
NOTABLE_MEMORY = 0.5
# A quota that holds the cores back in this part of its periods is marked.
MARKED_QUOTA = 0.2
_CLOUD_TITLES = {"tpu": "TPU", "gpu": "GPU", "cpu": "CPU", "net": "network"}


def timeline(run: Run) -> Timeline | None:
    start, end = usage.steady_span(run)
    if not (np.isfinite(start) and end > start and run.devices):
        return None
    rows = _Rows(run, np.linspace(start, end, COLUMNS + 1))
    lanes = (
        rows.steps(),
        *rows.accelerators(),
        *rows.processors(),
        *rows.memory(),
        *rows.traffic(),
        *rows.cloud(),
    )
    return Timeline(start, end, lanes) if len(lanes) > 1 else None


def _joined(*parts: str) -> str:
    return " · ".join(part for part in parts if part and units.MISSING not in part)


def _held(used: float, limit: float) -> str:
    return f"{units.number(round(used / 1e9, 1))} of {units.size(limit)}"


class _Rows:
    def __init__(self, run: Run, edges: Floats) -> None:
        self._run = run
        self._edges = edges[:-1], edges[1:]
        self._mean = partial(usage.mean, run)

    def _over_time(self, device: Device, values: Floats | Flags) -> Floats:
        return resample(device.time_s, device.span_s, values.astype(float), *self._edges)

    def _area(self, device: Device, values: Floats, colour: str) -> tuple[Series, ...]:
        return (Series("", colour, self._over_time(device, values)),)

    def steps(self) -> Lane:
        steps = self._run.steps.where(~self._run.steps.warmup)
        parts = step_parts(self._run)
        ends = steps.start_s + steps.duration_s
        seconds = np.array([part.values for part in parts])
        heights = resample(ends, steps.duration_s, seconds, *self._edges)
        top = float(np.nansum(heights, axis=0).max())
        series = (Series("", p.colour, h / top) for p, h in zip(parts, heights, strict=True))
        return Lane("Step time", f"up to {units.seconds(top)}", tuple(series), height_px=48)

    def accelerators(self) -> Iterator[Lane]:
        run = self._run
        for device in usage.accelerators(run):
            use, metric, word = self._mean(device, "utilization"), "utilization", "busy"
            if np.isnan(use) and self._mean(device, "sm_activity") >= 0:
                use, metric, word = (
                    self._mean(device, "sm_activity"),
                    "sm_activity",
                    "of its cores active",
                )
            held = usage.throttled(device)
            marks = self._over_time(device, held.brake | held.heat | held.power) >= 0.5
            reasons = {
                "power fault": held.brake,
                "too hot": held.heat,
                "at its power limit": held.power,
            }
            reason = max(reasons, key=lambda name: reasons[name].sum())
            figure = _joined(
                f"{units.percent(use)} {word}" if use >= 0 else "use unknown",
                _held(device.latest("memory_bytes"), device.latest("memory_limit_bytes")),
                f"{units.number(self._mean(device, 'temperature_c'))} °C",
                f"{units.number(self._mean(device, 'power_w'))} W",
            )
            colour = view.GREEN if usage.is_in_use(run, device) else view.GREY
            yield Lane(
                _joined(device.title, _model(device)),
                figure,
                self._area(device, device[metric], colour),
                marks=marks,
                warning=reason if marks.any() else "",
            )

    def processors(self) -> Iterator[Lane]:
        run = self._run
        for cpu in run.devices_of("cpu"):
            quota, own = cpu.latest("quota_cores"), usage.mean_of(run, "process", "utilization")
            has_quota = quota < run.cores
            metric = "quota_utilization" if has_quota else "utilization"
            marks = self._over_time(cpu, cpu["throttled_quota"]) >= MARKED_QUOTA
            yield Lane(
                f"CPU · quota {units.cores(quota)}"
                if has_quota
                else f"CPU · {units.cores(run.cores)}",
                _joined(
                    f"{units.percent(self._mean(cpu, metric))} busy",
                    f"this process uses {units.cores(own * run.cores)}",
                ),
                self._area(cpu, cpu[metric], view.SKY),
                marks=marks,
                warning="at its quota" if marks.any() else "",
            )
        yield from self._cores()
        for children in run.devices_of("children"):
            most, use = (
                np.nanmax(children["processes"], initial=0),
                self._mean(children, "utilization"),
            )
            if most and use * run.cores >= 0.05:
                figure = _joined(
                    units.cores(use * run.cores), units.size(children.latest("memory_bytes"))
                )
                area = self._area(children, children["utilization"], view.SKY)
                yield Lane(f"Child processes · {most:.0f}", figure, area)

    def _cores(self) -> Iterator[Lane]:
        """Busiest first. A band shows the busiest of its cores, so that a pinned one stands out."""
        cores = self._run.devices_of("core")
        count = min((len(core.time_s) for core in cores), default=0)
        if len(cores) < 2 or not count:
            return
        samples = np.array([core["utilization"][:count] for core in cores])
        first = cores[0]
        uses = resample(first.time_s[:count], first.span_s[:count], samples, *self._edges)
        known = (~np.isnan(uses)).sum(axis=1)
        if not known.all():
            return
        means = np.nansum(uses, axis=1) / known
        if means.max() < BUSY_CORE:  # then the CPU's own row says it all
            return
        bands = np.arange(0, len(cores), -(-len(cores) // MOST_BANDS))
        figure = _joined(
            f"busiest {units.percent(means.max())}",
            f"{(means >= BUSY_CORE).sum()} of {len(cores)} above {BUSY_CORE:.0%}",
        )
        shades = np.fmax.reduceat(uses[np.argsort(-means)], bands)
        yield Lane("Cores, busiest first", figure, bands=shades, height_px=max(18, 2 * len(bands)))

    def memory(self) -> Iterator[Lane]:
        for memory in self._run.devices_of("memory"):
            limit = memory.latest("memory_limit_bytes")
            if ((used := memory["memory_bytes"] / limit) >= NOTABLE_MEMORY).any():
                figure = _held(memory.latest("memory_bytes"), limit)
                yield Lane("Host memory", figure, self._area(memory, used, view.GREY))

    def traffic(self) -> Iterator[Lane]:
        for disk in self._busiest("disk", MOST_DISKS):
            latency = self._mean(disk, disk["latency_s"] * disk["operations_per_s"])
            operations = self._mean(disk, "operations_per_s")
            figure = self._rates(disk, "read", "write")
            if operations >= 20:
                figure = _joined(figure, f"{units.seconds(latency / operations)} each")
            yield Lane(f"Disk · {disk.name.partition(':')[2]}", figure, self._flow(disk))
        for net in self._busiest("net", MOST_NETWORKS):
            label = f"Network · {net.name.partition(':')[2]}"
            yield Lane(label, self._rates(net, "in", "out"), self._flow(net))

    def cloud(self) -> Iterator[Lane]:
        """A stretch with no points is owned up to, since it would read as an idle one."""
        for device in self._run.devices_of(CLOUD):
            _, kind, part = (*device.name.split(":", 2), "")[:3]
            used, limit = (device.latest(f"memory{m}_bytes") for m in ("", "_limit"))
            memory = _held(used, limit) if limit > 0 and used >= 0 else units.size(used)
            if kind in ("disk", "net"):
                ways = np.array([device["read_bytes_per_s"], device["write_bytes_per_s"]])
                values = np.where(np.isnan(ways).all(axis=0), np.nan, np.nansum(ways, axis=0))
                values /= np.nanmax(values, initial=QUIET_BYTES_PER_S)
                words = ("read", "write") if kind == "disk" else ("in", "out")
                latency = units.seconds(self._mean(device, "latency_s"))
                figure = _joined(self._rates(device, *words), f"{latency} each")
            elif kind == "memory":
                most = limit if limit > 0 else np.nanmax(device["memory_bytes"], initial=1)
                values, figure = device["memory_bytes"] / most, _joined(memory)
            else:
                values, busy = device["utilization"], self._mean(device, "utilization")
                tensor = units.percent(self._mean(device, "tensor_activity"))
                figure = _joined(f"{units.percent(busy)} busy", f"tensor {tensor}", memory)
            colour = (
                view.GREEN if kind in ACCELERATORS else view.SKY if kind == "cpu" else view.GREY
            )
            (area,) = self._area(device, values, colour)
            label = f"Cloud · {_CLOUD_TITLES.get(kind, kind)} {part}".rstrip()
            gaps = np.isnan(area.values)
            lacking = f"no points for {units.percent(gaps.mean())}" if gaps.any() else ""
            yield Lane(label, _joined(figure, lacking), (area,), gaps=gaps)

    def _busiest(self, kind: str, most: int) -> list[Device]:
        rates = [
            (self._mean(d, d["read_bytes_per_s"] + d["write_bytes_per_s"]), d)
            for d in self._run.devices_of(kind)
        ]
        busy = [pair for pair in rates if pair[0] >= QUIET_BYTES_PER_S]
        return [device for _, device in sorted(busy, key=lambda pair: -pair[0])[:most]]

    def _rates(self, device: Device, inward: str, outward: str) -> str:
        read, written = (self._mean(device, f"{way}_bytes_per_s") for way in ("read", "write"))
        return _joined(f"{inward} {units.rate(read)}", f"{outward} {units.rate(written)}")

    def _flow(self, device: Device) -> tuple[Series, ...]:
        values = self._over_time(device, device["read_bytes_per_s"] + device["write_bytes_per_s"])
        return (Series("", view.GREY, values / np.nanmax(values, initial=QUIET_BYTES_PER_S)),)


def _model(device: Device) -> str:
    words = device.about.label.split()
    return " ".join(word for word in words if word not in ("NVIDIA", "GeForce", "AMD", "TPU"))
