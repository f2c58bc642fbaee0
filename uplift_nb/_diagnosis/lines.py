"""Finds the line that takes a function's time, from stack samples and traced calls."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._core.measurements import Run
from uplift_nb._core.observations import CodeProfile, HotLine, ModelCalls
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.advice.neutral import Advice

# A line is named only if this many samples, and this share of them, fell on it.
FEWEST_SAMPLES, SMALLEST_SHARE = 4, 0.3
_USES_OF_A_MODEL = ("predict", "evaluate", "save", "save_weights")
_WORK_OUT_ONCE = (
    "The calls on this line take the same arguments for every example. If they also give the same "
    "result, work it out once in each process, and keep it in the dataset.\nIf not: "
)


def hottest(profile: CodeProfile, owner: Source | None = None) -> tuple[HotLine, float] | None:
    """With its share of the samples. `owner` is a function or a class, with all that it calls."""
    return next(_find_hot_lines(profile, owner), None)


def _find_hot_lines(profile: CodeProfile, owner: Source | None) -> Iterator[tuple[HotLine, float]]:
    lines = [line for line in profile.lines if owner is None or _is_inside(line, owner)]
    samples = Counter[Source]()
    for line in lines:
        samples[line.source] += line.samples
    total = samples.total()
    for source, count in samples.most_common():
        if source.line and count >= max(FEWEST_SAMPLES, SMALLEST_SHARE * total):
            same = (line for line in lines if line.source == source)
            yield max(same, key=lambda line: line.samples), count / total


def _is_inside(line: HotLine, owner: Source) -> bool:
    name = str(owner.function).partition(" #")[0]  # without its number among its like
    return owner.file is not None and any(
        function.file == owner.file
        and (function.line == owner.line or str(function.function).startswith(f"{name}."))
        for function in line.within
    )


def name_loading_function(run: Run, index: int) -> Run:
    """A library's loader gets the name of the user's function that its threads were found in."""
    stage, caller = run.stages[index], (run.source.file, run.source.function)
    if stage.kind != "loader" or stage.source.file:
        return run
    in_threads = tuple(
        line
        for line in run.profile.lines
        if line.within and caller not in [(each.file, each.function) for each in line.within]
    )
    if (found := hottest(replace(run.profile, lines=in_threads))) is None:
        return run
    function = found[0].within[-1]
    stage = replace(stage, label=function.name or stage.label, source=function)
    return replace(run, stages=(*run.stages[:index], stage, *run.stages[index + 1 :]))


def single_predictions(profile: CodeProfile, line: Source | None = None) -> list[ModelCalls]:
    """The calls of `predict` that are nearly all set-up, costliest first."""
    found = [
        calls
        for calls in profile.calls
        if calls.method == "predict" and calls.is_single_batch and line in (None, calls.source)
    ]
    return sorted(found, key=lambda calls: -calls.seconds)


def point_at_line(
    finding: Finding, profile: CodeProfile, owner: Source | None, advice: Advice
) -> Finding:
    """Moves a finding to the line that takes the time, and fits its fix to what that line does."""
    if not (found := list(_find_hot_lines(profile, owner))):
        return finding
    (line, share), *others = found
    inside = f", inside `{line.library}`" if line.library else ""
    fact = f"{units.percent(share)} of its time was spent at {line.source.place}{inside}."
    fix = advice.fix_line(line) or _WORK_OUT_ONCE * line.is_invariant + finding.fix
    for calls in single_predictions(profile, line.source)[:1]:
        fact += f" That line called `predict` {units.count(calls.count, 'time')}."
        fix = advice.predict_together if calls.count > 1 else fix
    for other, other_share in others:
        if (its_fix := advice.fix_line(other)) and its_fix != fix:
            fix += f"\nAnother {units.percent(other_share)} goes to {other.source.place}. {its_fix}"
    return replace(
        finding,
        summary=f"{finding.summary} Its slowest line is {line.source.place}."
        if owner and line.source.line != owner.line
        else finding.summary,
        fix=fix,
        evidence=(*finding.evidence, fact),
        function=finding.function if owner else line.source.function,
        file=line.source.file,
        line=line.source.line,
    )


def split_building(profile: CodeProfile, advice: Advice) -> tuple[float, CodeProfile]:
    """The share of the samples in which a model was being built, and all the others."""
    others = tuple(
        line
        for line in profile.lines
        if line.library not in advice.model_libraries or line.callee in _USES_OF_A_MODEL
    )
    every, other = (sum(line.samples for line in lines) for lines in (profile.lines, others))
    return 1 - other / every if every else 0.0, replace(profile, lines=others)
