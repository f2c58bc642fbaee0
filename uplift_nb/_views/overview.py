"""What is shown of the measurements, whatever the verdict."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.measurements import Run, Stage
from uplift_nb._core.summary import Summary, leads, ratio, stage_shares, summarise_runs
from uplift_nb._core.targets import Targets
from uplift_nb._views.charts import charts, whole_parts
from uplift_nb._views.timeline import timeline
from uplift_nb._views.view import Bar, Measurements, Table

_SUBJECTS = {"gpu": "GPU", "tpu": "TPU", "input_wait": "Input wait", "stages": "Stage timings"}
# Of one accelerator, as in "gpu:3 memory".
_PART = re.compile(r"(gpu|tpu):([\d.]+) ?(.*)")
_HEADER = ("Stage", "Per element", "Share", "Threads", "Buffer", "Code")


def overview(
    run: Run, culprit: int | None = None, notes: Sequence[str] = (), targets: Targets | None = None
) -> Measurements:
    summary, (parts, count) = summarise_runs([run]), whole_parts(run)
    split = tuple(
        Bar(part.label, ratio(np.nansum(part.values * count), summary.total_s), part.colour)
        for part in parts
    )
    return Measurements(
        split=split if summary.total_s > 0 and len(split) > 1 else (),
        figures=tuple(_figures(run, summary)),
        charts=charts(run, culprit, targets),
        stages=_stage_table(run.stages) if run.stages else None,
        timeline=timeline(run),
        notes=(*notes, *_notes(run)),
    )


def missing(unavailable: Mapping[str, str]) -> list[str]:
    """One sentence for each reason, however many cards and readings it covers."""
    sentences = []
    cards: dict[tuple[str, str], dict[str, list[str]]] = {}
    for key, reason in unavailable.items():
        if part := _PART.fullmatch(key):
            cards.setdefault((part[1].upper(), reason), {}).setdefault(part[2], []).append(part[3])
        else:
            sentences.append(f"{_SUBJECTS.get(key, key[:1].upper() + key[1:])}: {reason}.")
    for (kind, reason), lacking in cards.items():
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
    yield f"p95 {units.seconds(summary.p95_s)}"
    yield f"p99 {units.seconds(summary.p99_s)}"
    yield f"variation {units.percent(summary.variation)}"
    if summary.examples_per_s > 0:
        yield f"{units.number(summary.examples_per_s)} examples/s"
    if summary.idle_gaps > 0:
        gaps = units.count(int(summary.idle_gaps), "idle gap")
        yield f"{gaps}, up to {units.seconds(summary.longest_idle_gap_s)}"


def _notes(run: Run) -> Iterator[str]:
    if run.is_simulated:
        yield "Simulated: these figures are made up, and no hardware was measured."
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
        yield f"{run.pooled:,} `fit` calls or loops are taken together. Stages are of the last."
    if not run.trains:
        yield f"This is a call of `{run.kind}`. Its steps were watched once it had proved long."
    if run.wait_is_lower_bound:
        yield "The input wait counts only the pipeline's Python code, so it may be higher."
    has_tpu = bool(run.devices_of("tpu"))
    yield from missing({k: why for k, why in run.unavailable.items() if k != "gpu" or not has_tpu})


def _stage_table(stages: Sequence[Stage]) -> Table:
    rows = []
    for index, (stage, share) in enumerate(zip(stages, stage_shares(stages), strict=True)):
        figures = [units.seconds(stage.per_element_s), units.percent(share)]
        figures += [units.number(stage.parallelism), ""]
        if not stage.per_element_s >= 0 and stage.python_per_batch_s >= 0:
            figures[0] = f"{units.seconds(stage.python_per_batch_s)} a batch, in Python"
        if stage.buffer_fill >= 0:
            figures[3] = f"{units.percent(stage.buffer_fill)} full"
        if stage.fused_with is not None and not leads(stages, index):
            figures = [f"fused with {stage.fused_with + 1}", "", "", ""]
        code = str(stage.source).replace("`", "") if stage.source.file else stage.written_at.place
        rows.append((f"{index + 1} {stage.label}", *figures, code))
    return Table(_HEADER, tuple(rows))
