"""Compares two recordings. They were not taken in turns, so anything may have differed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import exp, isnan, nan, sqrt

import numpy as np

from uplift_nb._core import units, usage
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Floats, Ints, Steps
from uplift_nb._core.outcome import Outcome, Tone
from uplift_nb._core.past import whole
from uplift_nb._core.source import Source
from uplift_nb._core.summary import ratio
from uplift_nb._core.targets import Targets
from uplift_nb._core.windows import span
from uplift_nb._experiments.paired import SAME_WITHIN, Estimate
from uplift_nb._views.comparison import Comparison
from uplift_nb._views.report import Report
from uplift_nb._views.target_checks import check_outcome
from uplift_nb._views.view import Card, Table

BLOCKS, FEWEST_BLOCKS, SHORTEST_BLOCK = 10, 3, 3
# Two runs of one program differ by more than the parts of one run show. This is a floor for that.
BETWEEN_RUNS = 0.01

_CAVEAT = (
    "Two separate runs are not a controlled experiment: the machine, its load or the data may have "
    "differed too, and the interval covers only the noise within each run. To test one change, "
    "use `uplift_nb.experiment`."
)
_AMBIGUOUS = Card(
    "Cannot tell: the batch size may have changed",
    "The run with the slower steps had fewer of them, and ended sooner. Record as many steps in "
    "both, or mark each with `uplift_nb.step(examples=len(batch))`.",
)
_PARTS = {
    "validation_s": "Validation",
    "recompile_s": "Recompiling",
    "between_runs_s": "Between runs",
}
_TONES: dict[str, Tone] = {"faster": "gain", "slower": "problem", "same": "healthy"}


def compare(before: Report, after: Report, targets: Targets | None) -> Comparison:
    """`after` has checked the targets, but for `speedup`, which is over `before`."""
    old, new = _outcome("before", before), _outcome("after", after)
    by_examples = all(_steps_of(each, True)[1].any() for each in (before, after))
    speedup = _rate(after, by_examples) / _rate(before, by_examples)
    by_epochs = any(map(_has_costs_of_epochs, (before, after)))
    found = _estimate(
        speedup, *(_log_rates(each, by_examples, by_epochs) for each in (before, after))
    )
    is_ambiguous = not by_examples and _could_be_batch_size(before, after, found)
    found = Estimate(speedup) if is_ambiguous else found
    new = replace(new, speedup=speedup, low=found.low, high=found.high, verdict=found.verdict)
    old = replace(old, speedup=1.0, low=1.0, high=1.0)

    notes = [] if by_examples else ["A batch size is unknown, so steps a second are compared."]
    for name, report in (("before", before), ("after", after)):
        if any(run.is_cut_short for run in report._runs):
            notes.append(f"`{name}` is from a file that was cut short.")
        if any(run.is_simulated for run in report._runs):
            notes.append(f"`{name}` is simulated.")
    changes = tuple(_changes(before, after))
    title = {
        "faster": f"Faster than before: {new.pace}",
        "slower": f"{new.pace[0].upper()}{new.pace[1:]} than before",
        "same": "As fast as before",
    }.get(new.verdict, "Cannot tell: any difference may be noise")
    table = Table(("What changed", "Before", "After"), changes) if changes else None
    if not changes:
        notes.append("The verdict, the pipeline, the versions and the hardware are the same.")
    goals = [item.goal() for item in after._checks if item.name != "speedup"]
    goals += check_outcome(targets and Targets(speedup=targets.speedup), new)
    tone = _TONES.get(new.verdict, "unknown")
    likely = f"It is likely {units.speedup(new.low)} to {units.speedup(new.high)} as fast. "
    summary = likely * (new.verdict == "inconclusive" and new.low > 0) + _CAVEAT
    headline = _AMBIGUOUS if is_ambiguous else Card(title, summary)
    return Comparison(tone, headline, [old, new], notes, table, goals)


def regression_status(comparison: Comparison, tolerance: float) -> str:
    """As for a target: "missed" if it is slower by more than `tolerance`, and by more than noise.

    It is "unknown" if so large a loss may be noise, or the runs are too short for an interval.
    """
    after = comparison._outcomes[1]
    if after.speedup < 1 - tolerance:
        return "missed" if after.high < 1 else "unknown"
    return "unknown" if isnan(after.high) else "met"


def _could_be_batch_size(before: Report, after: Report, found: Estimate) -> bool:
    """Whether the run with the slower steps would be the faster one, if both did the same work."""
    old_s, new_s = (each._account.ledger.running_s for each in (before, after))
    return found.verdict == ("slower" if new_s < old_s else "faster")


def _outcome(name: str, report: Report) -> Outcome:
    steps = {
        key: nan if value is None else value for key, value in report.to_dict()["steps"].items()
    }
    # Where each call trains on one batch, all steps are warm-up, and the calls are compared.
    has_calls = sum(run.pooled for run in report._runs) > 1
    if report._shown is None or not (steps["total_s"] > 0 or has_calls):
        raise UpliftError(f"The recording `{name}` has no step after warm-up to compare.")
    run = report._shown
    peaks = [np.fmax.reduce([nan, *d["memory_bytes"]]) for d in run.devices_of("process")]
    return Outcome(
        name=name,
        step_s=ratio(steps["total_s"], steps["count"]),
        p95_s=steps["p95_s"],
        variation=steps["variation"],
        utilization=usage.accelerator_use(run),
        examples_per_s=steps["examples_per_s"],
        verdict="baseline",
        rounds=1,
        cpu_utilization=usage.mean_of(run, "cpu", "utilization"),
        peak_memory_bytes=float(peaks[0]) if peaks else nan,
    )


def _rate(report: Report, by_examples: bool) -> float:
    """Over all the time after start-up: with validation, recompiles and the time between runs."""
    _, work, _ = _steps_of(report, by_examples)
    return float(work.sum()) / report._account.ledger.running_s


def _steps_of(report: Report, by_examples: bool) -> tuple[Steps, Floats, Ints]:
    """With each row's work and count. The first call is start-up, and has none."""
    parts = [whole(run) for run in report._runs]
    epochs = np.cumsum([0, *(part.means.epoch.max(initial=-1) + 1 for part in parts)])
    steps = Steps.join(
        [replace(p.means, epoch=p.means.epoch + n) for p, n in zip(parts, epochs, strict=False)]
    )
    count = np.concatenate([part.count for part in parts])
    count[: report._runs[0].batches_per_call] *= ~steps.warmup[: report._runs[0].batches_per_call]
    return steps, np.nan_to_num(steps.examples * count) if by_examples else count * 1.0, count


def _has_costs_of_epochs(report: Report) -> bool:
    """Whether enough time passes once an epoch to make blocks of steps unlike each other."""
    ledger, (steps, _, count) = report._account.ledger, _steps_of(report, False)
    is_last = np.append(np.diff(steps.epoch) > 0, True)
    ending_s = np.nansum((steps.host_s + steps.closing_s)[is_last & (count == 1)])
    apart_s = ledger.validation_s + ledger.between_runs_s + ledger.setup_s + ending_s
    return bool(apart_s >= SAME_WITHIN * ledger.running_s)


def _log_rates(report: Report, by_examples: bool, by_epochs: bool) -> Floats:
    """Of whole epochs, or of blocks of steps, since neighbours are alike."""
    steps, work, count = _steps_of(report, by_examples)
    if by_epochs and len(np.unique(steps.epoch[work > 0])) >= FEWEST_BLOCKS:
        _, firsts, epoch = np.unique(steps.epoch[work > 0], return_index=True, return_inverse=True)
        edges = np.append(steps.start_s[work > 0][firsts], span(report._runs[-1])[1])
        taken_s = np.diff(edges)
        taken_s[0] -= min(_late_startup_s(report, edges[0]), 0.9 * taken_s[0])
        rates = np.bincount(epoch, work[work > 0]) / taken_s
        return np.asarray(np.log(rates[rates > 0]))
    # With too few epochs, only the steps show the noise, and an epoch's end would drown that.
    is_last = np.append(np.diff(steps.epoch) > 0, True) & (count == 1) & by_epochs
    work, seconds = work * ~(steps.warmup | is_last), steps.duration_s
    known = work > 0
    blocks = min(BLOCKS, int(count[known].sum()) // SHORTEST_BLOCK)
    if not blocks:
        return np.empty(0)
    ends = np.cumsum(count[known])
    block = (ends - 1) * blocks // ends[-1]
    done, taken_s = np.bincount(block, work[known]), np.bincount(block, (seconds * count)[known])
    return np.asarray(np.log(done[taken_s > 0] / taken_s[taken_s > 0]))


def _late_startup_s(report: Report, first_step_s: float) -> float:
    """The start-up that came after training had begun, such as compiling for validation."""
    before_s = first_step_s - span(report._runs[0])[0]
    return max(report._account.ledger.startup_s - before_s, 0.0)


def _estimate(speedup: float, before: Floats, after: Floats) -> Estimate:
    from scipy import stats  # slow to import

    blocks = min(len(before), len(after))
    if blocks < FEWEST_BLOCKS:
        return Estimate(speedup)
    variance = sum(rates.var(ddof=1) / len(rates) for rates in (before, after))
    if len(before) == len(after):  # what sets one epoch apart in both runs is no noise
        variance = min(variance, (after - before).var(ddof=1) / blocks)
    error = sqrt(variance + BETWEEN_RUNS**2)
    margin = exp(min(stats.t.ppf(0.975, blocks - 1) * error, 50))
    return Estimate(speedup, speedup / margin, speedup * margin)


def _changes(before: Report, after: Report) -> Iterator[tuple[str, str, str]]:
    old, new = _facts(before), _facts(after)
    for name in old | new:
        if old.get(name) != new.get(name):
            yield name, old.get(name, "none"), new.get(name, "none")
    figures: tuple[tuple[str, str, Callable[[float], str]], ...] = (
        ("median_s", "Median step", units.seconds),
        ("input_wait_fraction", "Input wait", units.percent),
        ("host_fraction", "Between steps", units.percent),
    )
    steps = [report.to_dict()["steps"] for report in (before, after)]
    for key, name, show in figures:
        first, second = (nan if each[key] is None else each[key] for each in steps)
        gap = abs(ratio(second, first) - 1 if key == "median_s" else second - first)
        if gap >= SAME_WITHIN or isnan(first) != isnan(second):
            yield name, show(first), show(second)
    ledgers = [report._account.ledger for report in (before, after)]
    for key, name in _PARTS.items():
        seconds = [getattr(ledger, key) for ledger in ledgers]
        if np.ptp(seconds) >= SAME_WITHIN * min(ledger.running_s for ledger in ledgers):
            yield name, units.duration(seconds[0]), units.duration(seconds[1])


def _facts(report: Report) -> dict[str, str]:
    run = report._shown
    assert run is not None
    top = next((finding for finding in report.findings if finding.severity == "problem"), None)
    sizes = run.steps.examples[run.steps.examples > 0]
    gpus = [d.about.label or d.kind.upper() for d in usage.in_use(run) or usage.accelerators(run)]
    memory = [
        units.size(device.latest("memory_limit_bytes")) for device in run.devices_of("memory")
    ]
    facts = {
        "Verdict": f"{report.cause} ({Source(top.function).name or top.stage or top.id})"
        if top
        else report.cause,
        "Pipeline": " → ".join(
            stage.label + " in parallel" * stage.parallel for stage in run.stages
        ),
        "Batch size": units.number(float(np.median(sizes))) if len(sizes) else "unknown",
        "Steps a call": str(run.batches_per_call),
        "Workers": str(run.worker.count) if run.worker else "1",
        "Model on": f"{run.placement.kind.upper()} ({run.placement.framework})"
        if run.placement
        else "",
        "Accelerators": ", ".join(f"{gpus.count(gpu)} x {gpu}" for gpu in dict.fromkeys(gpus)),
        "Processor": run.setting.processor,
        "Cores": units.number(run.cores) if run.cores > 0 else "",
        "Host memory": "".join(memory),
        "Host": run.setting.host,
        **run.setting.versions,
    }
    return {name: value for name, value in facts.items() if value}
