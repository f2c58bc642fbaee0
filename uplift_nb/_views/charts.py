"""The four charts of a run."""

import re
from dataclasses import replace
from math import ceil, nan

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.compiles import seconds_compiling
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Floats, Ints, Run
from uplift_nb._core.past import whole
from uplift_nb._core.resampling import resample
from uplift_nb._core.summary import fused_label, leads
from uplift_nb._core.targets import Targets
from uplift_nb._core.usage import accelerators, in_use, mean
from uplift_nb._views import view
from uplift_nb._views.view import Bar, BarChart, Plot, Series

MOST_POINTS = 60
MOST_BARS = 8
MOST_GPUS = 4
LONGEST_LABEL = 24

_GPU_COLOURS = (view.GREEN, view.SKY, view.PINK, view.ORANGE)
_NOTHING = np.empty(0)


def charts(
    run: Run, culprit: int | None, targets: Targets | None
) -> tuple[Plot, Plot, BarChart, Plot]:
    """`culprit` is the index of the stage to highlight."""
    use, step_time = _utilization(run), _step_time(run)
    if targets:
        if accelerators(run):
            use = _with_levels(use, 100, ("target", targets.utilization, view.VERMILLION))
        median, tail = ("median target", targets.median_s), ("p95 target", targets.p95_s)
        step_time = _with_levels(step_time, 1e3, (*median, view.GREEN), (*tail, view.GREY))
    return use, step_time, _stage_latency(run, culprit), _memory(run)


def _with_levels(plot: Plot, scale: float, *wanted: tuple[str, float | None, str]) -> Plot:
    """A target far above the data would flatten it, and is left to the list of targets."""
    levels = tuple(
        Bar(label, value * scale, colour)
        for label, value, colour in wanted
        if value is not None and plot.series and value * scale <= 3 * plot.y_max
    )
    top = max([plot.y_max, *(1.05 * level.value for level in levels)])
    return replace(plot, levels=levels, y_max=top)


def step_parts(run: Run) -> list[Series]:
    """Seconds for each step after warm-up. They add up to its duration."""
    steady = ~run.steps.warmup
    steps = run.steps.where(steady)
    if np.isnan(steps.compute_s).all():
        return [Series("Whole step", view.GREY, steps.duration_s)]
    compiling = seconds_compiling(run, run.compiles)[steady]
    from_compute = np.minimum(compiling, steps.compute_s)
    from_host = np.minimum(compiling - from_compute, steps.host_s)
    syncing = np.minimum(np.nan_to_num(steps.sync_s), steps.compute_s - from_compute)
    parts = [Series("Compute", view.BLUE, steps.compute_s - from_compute - syncing)]
    if not np.isnan(steps.sync_s).all():
        parts.append(Series("Sync", view.GREY, syncing))
    if compiling.any():
        parts.append(Series("Compiling", view.VERMILLION, from_compute + from_host))
    if not np.isnan(steps.input_wait_s).all():
        parts.append(Series("Input wait", view.ORANGE, steps.input_wait_s))
    return [*parts, Series("Host", view.PINK, steps.host_s - from_host)]


def whole_parts(run: Run) -> tuple[list[Series], Ints]:
    """`step_parts` with the summarised steps in front, and how many steps each row is."""
    rows, parts = whole(run), step_parts(run)
    steady = ~rows.means.warmup
    if run.past:
        old = step_parts(replace(run, steps=run.past.stretches.means, compiles=()))
        earlier, zeros = {part.label: part.values for part in old}, 0 * old[0].values
        parts = [
            replace(part, values=np.append(earlier.get(part.label, zeros), part.values))
            for part in parts
        ]
    return parts, rows.count[steady]


def _thin(values: Floats, count: Ints | None = None) -> Floats:
    """Means of at most `MOST_POINTS` equal groups. A value may stand for `count` steps."""
    spans = np.ones(len(values)) if count is None else count.astype(float)
    total = spans.sum()
    starts = np.arange(0, total, ceil(total / MOST_POINTS), dtype=float)
    return resample(np.cumsum(spans), spans, values, starts, np.append(starts[1:], total))


def _top(values: list[Floats]) -> float:
    return 1.08 * float(np.nanmax(np.concatenate([*values, [1e-6]])))


def _step_time(run: Run) -> Plot:
    parts, count = whole_parts(run)
    if not len(count):
        return Plot("Step time", "", "", _NOTHING, (), 1, True, "No step has ended after warm-up.")
    steady = int(count.sum())
    each = ceil(steady / MOST_POINTS)
    series = tuple(replace(part, values=_thin(part.values, count) * 1e3) for part in parts)
    x = run.step_count - steady + (each + 1) / 2 + np.arange(0, steady, each, dtype=float)
    top = _top([np.nansum([part.values for part in series], axis=0)])
    return Plot("Step time", "step", "ms per step", x, series, top, stacked=True)


def _over_time(
    title: str,
    unit: str,
    lines: list[tuple[str, str, Device, Floats]],
    top: float | None,
    note: str,
) -> Plot:
    lines = [line for line in lines if not np.isnan(line[3]).all()]
    if not lines:
        return Plot(title, "", "", _NOTHING, (), 1, note=note)
    times = max((device.time_s for _, _, device, _ in lines), key=len)
    series = tuple(
        Series(label, colour, _thin(np.interp(times, device.time_s, values, nan, nan)))
        for label, colour, device, values in lines
    )
    top = top or 1.1 * _top([line.values for line in series])
    time_unit, scale = units.time_axis(times[-1] - times[0])
    return Plot(title, f"time ({time_unit})", unit, _thin(times - times[0]) / scale, series, top)


def _gpus(run: Run) -> list[tuple[str, str, Device]]:
    """The busiest few of the run's, in their own order."""
    gpus = in_use(run) or accelerators(run)
    shown = sorted(gpus, key=lambda gpu: -np.nan_to_num(mean(run, gpu, "utilization")))[:MOST_GPUS]
    shown = [gpu for gpu in gpus if any(gpu is other for other in shown)]
    return [(g.title, _GPU_COLOURS[i], g) for i, g in enumerate(shown)]


def _utilization(run: Run) -> Plot:
    gpus = _gpus(run)
    lines = [(label, colour, gpu, gpu["utilization"] * 100) for label, colour, gpu in gpus]
    for cpu in run.devices_of("cpu"):
        lines.append(("CPU", view.GREY if gpus else view.GREEN, cpu, cpu["utilization"] * 100))
    title = "CPU use (no GPU found)" if "gpu" in run.unavailable and not gpus else "Device use"
    return _over_time(title, "% busy", lines, 105, "No sample yet.")


def _memory(run: Run) -> Plot:
    lines = [(label, colour, gpu, gpu["memory_bytes"] / 1e9) for label, colour, gpu in _gpus(run)]
    for process in run.devices_of("process"):
        lines.append(("This process", view.GREY, process, process["memory_bytes"] / 1e9))
    return _over_time("Memory", "GB", lines, None, "No sample yet.")


def _stage_latency(run: Run, culprit: int | None) -> BarChart:
    stages, title, unit = run.stages, "Input stages, first to last", "own time (ms per batch)"
    values = {
        index: stage.per_batch_s if stage.per_batch_s >= 0 else stage.python_per_batch_s
        for index, stage in enumerate(stages)
        if leads(stages, index)
    }
    timed = [index for index, value in values.items() if value >= 0]
    if not timed:
        reason = run.unavailable.get("stages", "no tf.data stage has been seen at work")
        return BarChart(title, unit, (), f"Not timed: {reason}.")
    if culprit is not None and not leads(stages, culprit):
        culprit = stages[culprit].fused_with
    if len(values) > MOST_BARS:
        title = "Slowest input stages, first to last"
        slowest = sorted(timed, key=lambda index: (index != culprit, -values[index]))
        values = {index: values[index] for index in sorted(slowest[:MOST_BARS])}
    bars = tuple(
        Bar(
            _shortened(f"{index + 1} {fused_label(stages, index)}"),
            value * 1e3,
            view.ORANGE if index == culprit else view.GREY,
        )
        for index, value in values.items()
    )
    return BarChart(title, unit, bars)


def _shortened(label: str) -> str:
    label = label.replace("()", "")
    if len(label) > LONGEST_LABEL:
        label = re.sub(r"( \+ \w+)\([^)]*\)", r"\1", label)  # the arguments of fused stages
    return label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"
