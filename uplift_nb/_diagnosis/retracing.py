"""Cause `retracing`: tracing or XLA compilation recurs after a function's first."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from uplift_nb._core import units
from uplift_nb._core.compiles import recurring, seconds_compiling
from uplift_nb._core.findings import Finding
from uplift_nb._core.measurements import Compile
from uplift_nb._core.observations import merge_profiles
from uplift_nb._core.summary import ratio
from uplift_nb._diagnosis.account import FEWEST_REPEATS, Account
from uplift_nb._diagnosis.advice import advice_for
from uplift_nb._diagnosis.evidence import Evidence, as_subject, at, speedup_without
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.lines import split_building

PROBLEM_SHARE = 0.15
ADVICE_SHARE = 0.03
# A short last batch compiles once. This many shapes are no accident.
FEWEST_SHAPES = 4
# What is paid only once in a run has to take more of it.
EARLY_PROBLEM_SHARE, EARLY_ADVICE_SHARE = 0.3, 0.15


def findings(evidence: Evidence) -> Iterator[Finding]:
    run = evidence.run
    again = recurring(run.compiles, run.steps.start_s)
    for source in dict.fromkeys(event.source for event in again):
        events = [event for event in again if event.source == source]
        lost_s = seconds_compiling(run, events)[~run.steps.warmup].sum()
        share = ratio(lost_s, evidence.summary.total_s)
        if share >= ADVICE_SHARE:
            finding = _describe(evidence, events, lost_s, share, PROBLEM_SHARE)
            yield replace(finding, estimated_speedup=speedup_without(share))


def outside_steady_steps(account: Account) -> Iterator[Finding]:
    yield from _early_shapes(account)
    yield from _rebuilds(account)


def _early_shapes(account: Account) -> Iterator[Finding]:
    """Compiles that end once every shape has been seen, which the steps count as warm-up."""
    for run, entry in zip(account.runs, account.entries, strict=True):
        for part in filter(None, (run, run.validation)) if entry.recompile_s else ():
            again = recurring(run.compiles, run.steps.start_s)
            events = [e for e in part.compiles if e.cause != "first" and e not in again]
            if len(events) + 1 < FEWEST_SHAPES:
                continue
            compiling_s = seconds_compiling(run, events).sum() if part is run else 0.0
            # The whole calls are an upper bound: they also do the work that a fix leaves.
            lost_s = float(compiling_s or sum(event.call_s for event in events))
            # Compiles that made the compiler give up cost every later step, however brief.
            has_lasting_cost = any(event.gave_up for event in events)
            share = (
                ratio(lost_s, account.ledger.running_s)
                if has_lasting_cost
                else account.share(lost_s)
            )
            if share >= EARLY_ADVICE_SHARE:
                finding = _describe(Evidence(part), events, lost_s, share, EARLY_PROBLEM_SHARE)
                once = "Each shape compiles once, so a longer run loses no more for these."
                are_shapes = all(event.cause == "shape" for event in events)
                yield replace(
                    finding,
                    evidence=(*finding.evidence, *[once] * are_shapes),
                    experiment=None,
                    estimated_saving_s=lost_s,
                    _bound=finding._bound if compiling_s else "up to",
                )


def _rebuilds(account: Account) -> Iterator[Finding]:
    """A search that makes a model for each trial, or a `compile` before each `fit`."""
    rebuilt = account.rebuilt
    count, lost_s = sum(r.pooled for r, _ in rebuilt), sum(e.recompile_s for _, e in rebuilt)
    if count + 1 < FEWEST_REPEATS or (share := account.share(lost_s)) < EARLY_ADVICE_SHARE:
        return
    run = rebuilt[-1][0]
    advice, profile = Evidence(run).advice, merge_profiles(r.profile_before for r, _ in rebuilt)
    building_s = split_building(profile, advice)[0] * sum(e.between_runs_s for _, e in rebuilt)
    source = run.compiled_at if run.compiled_at.file else run.source
    yield make_finding(
        "rebuilt-models",
        severity="problem" if share >= EARLY_PROBLEM_SHARE else "advice",
        summary=f"Compiling takes {units.percent(share)} of the time. {units.count(count, 'run')} "
        f"after the first had a new or newly compiled model, from {source}.",
        fix=advice.reuse_model,
        evidence=(
            f"Each time cost about {units.seconds(lost_s / count)}, and building the "
            f"model {units.seconds(building_s / count)}.",
        ),
        estimated_saving_s=lost_s + building_s,
        **at(source),
    )


def _describe(
    evidence: Evidence, events: list[Compile], lost_s: float, share: float, problem_share: float
) -> Finding:
    run = evidence.run
    usual = Counter((e.kind, e.cause, e.argument) for e in events).most_common(1)[0][0]
    example = next(e for e in reversed(events) if (e.kind, e.cause, e.argument) == usual)
    is_foreign = example.framework not in ("", evidence.framework)
    advice, source = (
        advice_for(example.framework) if is_foreign else evidence.advice,
        example.source,
    )
    verb = "was traced" if example.kind == "trace" else "was compiled by XLA"
    is_recompiled = example.cause == "recompiled"
    facts = [f"Each time cost about {units.seconds(lost_s / len(events))}."]
    if is_rough := len(events) >= evidence.summary.count:
        facts.append("No step ran without compiling, so what a step alone takes is not known.")
    # Of an op between the steps only XLA's part is timed, and not the tracing before it.
    is_partly_timed = example.kind == "xla" and not (example.trains or example.argument)
    if any(event.suspected for event in events):
        facts.append("Some are inferred from their length: the graph fetches its own batches.")
    return make_finding(
        "retracing" if example.kind == "trace" or is_recompiled else "xla-recompiles",
        severity="problem" if share >= problem_share else "advice",
        summary=f"Compiling takes {units.percent(share)} of the time. "
        f"{'The step' if is_recompiled else as_subject(source)} {verb} "
        f"{units.count(len(events), 'more time')} in {units.count(len(run.steps), 'step')}: "
        f"{f'at {source}, ' * is_recompiled}{example.change}.",
        fix=advice.compile_once if is_recompiled else advice.stop_recompiling(run, example),
        evidence=tuple(facts),
        experiment="xla" if example.kind == "xla" and advice.try_xla else None,
        _bound="at least" if is_rough or is_partly_timed else "up to",
        **at(source),
    )
