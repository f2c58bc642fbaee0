"""The charts of a run."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import nan

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.compiles import StepTimes, take_compiling
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Floats, Ints, Run, Stage
from uplift_nb._core.past import whole
from uplift_nb._core.resampling import resample
from uplift_nb._core.summary import fused_label, leads
from uplift_nb._core.targets import Targets
from uplift_nb._core.usage import accelerators, in_use, mean, steady_span
from uplift_nb._views import svg, view
from uplift_nb._views.view import Bar, BarChart, Plot, Series

MOST_POINTS = 60
MOST_BARS = 4
MOST_GPUS = 4
LONGEST_LABEL = 19
# Memory gets a chart where its peak is this many times its low.
NOTABLE_MEMORY_CHANGE = 1.1

_GPU_COLOURS = (view.GREEN, view.SKY, view.PINK, view.ORANGE)


def charts(
    run: Run, culprit: int | None, targets: Targets | None, subject: str = view.TRAINING
) -> tuple[Plot, Plot, BarChart]:
    """Those of the live panel. `culprit` is the index of the stage to highlight."""
    title = "Step time, ms" if subject == view.TRAINING else f"{subject} step time, ms"
    use, step_time = _utilization(run), _step_time(run, title)
    if targets:
        if accelerators(run):
            use = _with_levels(use, 100, ("target", targets.utilization, view.VERMILLION))
        median, tail = ("median target", targets.median_s), ("p95 target", targets.p95_s)
        step_time = _with_levels(step_time, 1e3, (*median, view.GREEN), (*tail, view.GREY))
    return use, step_time, _stage_latency(run.stages, culprit)


def _with_levels(plot: Plot, scale: float, *wanted: tuple[str, float | None, str]) -> Plot:
    """A target far above the data would flatten it, and is left to the list of targets."""
    levels = tuple(
        Bar(label, value * scale, colour)
        for label, value, colour in wanted
        if value is not None and plot.series and value * scale <= 3 * plot.y_max
    )
    top = max([plot.y_max, *(1.05 * level.value for level in levels)])
    is_new = plot.adds_to_timeline or bool(levels)
    return replace(plot, levels=levels, y_max=top, adds_to_timeline=is_new)


def step_parts(run: Run) -> list[Series]:
    """Seconds for each step after warm-up. They add up to its duration."""
    steady = ~run.steps.warmup
    steps = run.steps.where(steady)
    if np.isnan(steps.compute_s).all():
        return [Series("Steps", view.BLUE, steps.duration_s)]
    times = StepTimes.of(run.steps)
    left = take_compiling(run, run.compiles, times)
    work, host, wait, compiling = (each[steady] for each in (*left, times.total - left.total))
    syncing = np.minimum(np.fmax(steps.sync_s, 0), work)
    parts = [Series("Compute", view.BLUE, work - syncing)]
    if not np.isnan(steps.sync_s).all():
        parts.append(Series("Waiting for other workers", view.GREY, syncing))
    if (compiling > 0).any():
        parts.append(Series("Compiling", view.VERMILLION, compiling))
    if not (is_unknown := np.isnan(steps.input_wait_s)).all():
        parts.append(Series("Input wait", view.ORANGE, np.where(is_unknown, np.nan, wait)))
    return [*parts, Series("Host code", view.PINK, host)]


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
    """The means of `MOST_POINTS` equal stretches. A value may stand for `count` steps."""
    spans = np.ones(values.shape[-1]) if count is None else count.astype(float)
    edges = np.linspace(0, spans.sum(), MOST_POINTS + 1)
    return resample(np.cumsum(spans), spans, values, edges[:-1], edges[1:])


def _top(values: list[Floats]) -> float:
    return 1.08 * float(np.nanmax(np.concatenate([*values, [1e-6]])))


def _step_time(run: Run, title: str) -> Plot:
    parts, count = whole_parts(run)
    if not len(count):
        return Plot(title, stacked=True)
    heights = _thin(np.array([part.values for part in parts]), count) * 1e3
    series = tuple(replace(part, values=row) for part, row in zip(parts, heights, strict=True))
    ticks = svg.axis(run.step_count - int(count.sum()), run.step_count, most=3)
    steps = tuple((place, f"step {label}") for place, label in ticks if "." not in label)
    top = _top([np.nansum(heights, axis=0)])
    return Plot(title, series, top, steps, stacked=True, adds_to_timeline=bool(run.past))


def _over_time(title: str, lines: list[tuple[str, str, Device, Floats]]) -> Plot:
    lines = [line for line in lines if len(line[3]) > 1 and not np.isnan(line[3]).all()]
    if not lines:
        return Plot(title)
    sampled = max((device.time_s for _, _, device, _ in lines), key=len)
    times = np.linspace(sampled[0], sampled[-1], max(len(sampled), MOST_POINTS))
    points = _thin(np.array([np.interp(times, d.time_s, v, nan, nan) for _, _, d, v in lines]))
    series = tuple(Series(*line[:2], row) for line, row in zip(lines, points, strict=True))
    length_s = float(times[-1] - times[0])
    unit, scale = units.time_axis(length_s)
    return Plot(title, series, 1.1 * _top(list(points)), tuple(svg.axis(0, length_s / scale, unit)))


def _gpus(run: Run) -> list[tuple[str, str, Device]]:
    """The busiest few of the run's, in their own order."""
    gpus = in_use(run) or accelerators(run)
    if len(gpus) > MOST_GPUS:
        busiest = sorted(gpus, key=lambda gpu: -np.nan_to_num(mean(run, gpu, "utilization")))
        gpus = [gpu for gpu in gpus if any(gpu is other for other in busiest[:MOST_GPUS])]
    return [(gpu.title, _GPU_COLOURS[number], gpu) for number, gpu in enumerate(gpus)]


def _utilization(run: Run) -> Plot:
    gpus = _gpus(run)
    lines = [(label, colour, gpu, gpu["utilization"] * 100) for label, colour, gpu in gpus]
    if len(gpus) == 1 and (use := mean(run, gpus[0][2], "utilization")) >= 0:
        lines[0] = (f"{lines[0][0]}: {units.percent(use)}", *lines[0][1:])
    for cpu in run.devices_of("cpu"):
        label = "CPU (no GPU found)" if "gpu" in run.unavailable and not gpus else "CPU"
        lines.append((label, view.GREY if gpus else view.GREEN, cpu, cpu["utilization"] * 100))
    return replace(_over_time("Device use, %", lines), y_max=105)


def memory(run: Run) -> Plot:
    """Only of what grew or shrank after warm-up."""
    devices = [*_gpus(run), *(("This process", view.GREY, p) for p in run.devices_of("process"))]
    lines = []
    for label, colour, device in devices:
        steady = device["memory_bytes"][device.time_s >= steady_span(run)[0]]
        most, least = (pick.reduce(steady, initial=nan) for pick in (np.fmax, np.fmin))
        if most > NOTABLE_MEMORY_CHANGE * least:
            lines.append((label, colour, device, device["memory_bytes"] / 1e9))
    return replace(_over_time("Memory, GB", lines), adds_to_timeline=True)


def stage_times(stages: Sequence[Stage]) -> dict[int, float]:
    """Seconds for each batch, by the stage's index. The first of a fused group stands for it."""
    values = {
        index: stage.per_batch_s if stage.per_batch_s >= 0 else stage.python_per_batch_s
        for index, stage in enumerate(stages)
        if leads(stages, index)
    }
    return {index: value for index, value in values.items() if value >= 0}


def _stage_latency(stages: Sequence[Stage], culprit: int | None) -> BarChart:
    values = stage_times(stages)
    slowest = sorted(values, key=lambda index: (index != culprit, -values[index]))[:MOST_BARS]
    bars = tuple(
        Bar(
            _shortened(f"{index + 1} {fused_label(stages, index)}"),
            values[index] * 1e3,
            view.ORANGE if index == culprit else view.GREY,
        )
        for index in sorted(slowest)
    )
    return BarChart("Input stages, ms a batch", bars)


def _shortened(label: str) -> str:
    label = label.replace("()", "")
    if len(label) > LONGEST_LABEL:
        label = re.sub(r" \+ .*", "", label)  # the stages that are fused with it
    return label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"
