"""What is shown of the measurements, whatever the verdict."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import nan

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.measurements import Run, Stage
from uplift_nb._core.summary import Summary, leads, ratio, summarise_runs
from uplift_nb._core.targets import Targets
from uplift_nb._views.charts import charts, memory, stage_times, whole_parts
from uplift_nb._views.timeline import timeline
from uplift_nb._views.view import GREY, ORANGE, TRAINING, Bar, Measurements, StageRow

_SUBJECTS = {"gpu": "GPU", "tpu": "TPU", "input_wait": "Input wait", "stages": "Stage timings"}
# Of one accelerator, as in "gpu:3 memory".
_PART = re.compile(r"(gpu|tpu):([\d.]+) ?(.*)")
_KINDS = {"evaluate": "Evaluation", "predict": "Prediction"}


def subject_of(run: Run) -> str:
    return _KINDS.get(run.kind, TRAINING)


def overview(
    run: Run,
    culprit: int | None,
    targets: Targets | None,
    subject: str,
) -> Measurements:
    summary, (parts, count) = summarise_runs([run]), whole_parts(run)
    split = tuple(
        Bar(part.label, ratio(np.nansum(part.values * count), summary.total_s), part.colour)
        for part in parts
    )
    return Measurements(
        split=split if summary.total_s > 0 and len(split) > 1 else (),
        figures=tuple(_figures(run, summary)),
        charts=(*charts(run, culprit, targets, subject), memory(run)),
        stages=tuple(_stage_rows(run.stages, culprit)),
        timeline=timeline(run),
        subject=subject,
    )


def missing(unavailable: Mapping[str, str]) -> list[str]:
    """One sentence for each reason, however many GPUs and readings it covers."""
    sentences = []
    accelerators: dict[tuple[str, str], dict[str, list[str]]] = {}
    for key, reason in unavailable.items():
        if part := _PART.fullmatch(key):
            accelerators.setdefault((part[1].upper(), reason), {}).setdefault(part[2], []).append(
                part[3]
            )
        else:
            sentences.append(f"{_SUBJECTS.get(key, key[:1].upper() + key[1:])}: {reason}.")
    for (kind, reason), lacking in accelerators.items():
        alike: dict[str, list[str]] = {}
        for number in sorted(lacking, key=float):
            alike.setdefault(", ".join(sorted(lacking[number], key=str.lower)), []).append(number)
        for what, numbers in alike.items():
            subject = f"{kind} {', '.join(numbers)}" + (f" ({what})" if what else "")
            sentences.append(f"{subject}: {reason}.")
    return sentences


def _figures(run: Run, summary: Summary) -> Iterator[str]:
    if run.first_step and not run.past:
        yield f"Latest {summary.count:,} of {run.step_count:,} steps"
    else:
        yield f"{units.count(summary.count, 'step')} after warm-up"
    if not summary.count:
        return
    yield f"median {units.seconds(summary.median_s)}"
    yield f"95% under {units.seconds(summary.p95_s)}"
    yield f"99% under {units.seconds(summary.p99_s)}"
    if summary.variation >= 1:
        yield "a few take far longer than the rest"
    elif summary.variation >= 0:
        yield f"they vary by about {units.percent(summary.variation)}"
    if summary.examples_per_s > 0:
        yield f"{units.number(summary.examples_per_s)} examples/s"
    if phases := [f"{name} {units.seconds(each_s)}" for name, each_s in run.phases.items()]:
        yield ", ".join(phases)
    if summary.idle_gaps > 0:
        times, longest = int(summary.idle_gaps), units.seconds(summary.longest_idle_gap_s)
        yield f"the model sat idle {units.count(times, 'time')}, for up to {longest}"


def notes_on(run: Run) -> Iterator[str]:
    if run.is_simulated:
        yield "These figures come from a simulation. No hardware was measured."
    if run.is_cut_short:
        yield "The file was cut short, or is still being written. This covers what it holds."
    if run.past:
        yield (
            f"The first {run.first_step:,} steps are summarised. The figures and the step chart "
            f"cover all; the verdict and the timeline are of the latest {len(run.steps):,}."
        )
    if run.ended_by:
        yield f"The run was cut short by {run.ended_by}. This covers the steps until then."
    if run.pooled > 1:
        yield f"{run.pooled:,} short runs are taken together. The input stages are the last one's."
    if not run.trains:
        yield f"This is a call of `{run.kind}`. Its first second is not timed step by step."
    if run.wait_is_lower_bound:
        yield "The input wait counts only the pipeline's Python code, so it may be higher."
    has_tpu = bool(run.devices_of("tpu"))
    yield from missing({k: why for k, why in run.unavailable.items() if k != "gpu" or not has_tpu})


def _stage_rows(stages: Sequence[Stage], culprit: int | None) -> Iterator[StageRow]:
    times = stage_times(stages)
    for index, stage in enumerate(stages):
        share, figures = ratio(times.get(index, nan), sum(times.values())), []
        if stage.fused_with is not None and not leads(stages, index):
            figures.append(f"fused with stage {stage.fused_with + 1}")
        elif index in times:
            where = "" if stage.per_batch_s >= 0 else ", in Python"
            figures.append(f"{units.seconds(times[index])} a batch{where} ({units.percent(share)})")
        if stage.parallelism > 1 and leads(stages, index):
            figures.append(f"{units.number(stage.parallelism)} in parallel")
        if stage.buffer_fill >= 0:
            figures.append(f"buffer {units.percent(stage.buffer_fill)} full")
        place = stage.source if stage.source.file else stage.written_at
        is_named = stage.source.name is None or stage.source.name in stage.label
        code = place.place if is_named or not place.file else f"{stage.source.name}, {place.place}"
        label, colour = f"{index + 1} {stage.label}", ORANGE if index == culprit else GREY
        yield StageRow(label, code, " · ".join(figures) or "not timed", share, colour)
