"""Cause `retracing`: tracing or XLA compilation recurs after warm-up."""

from collections import Counter
from collections.abc import Iterator

from uplift_nb._core import units
from uplift_nb._core.compiles import recurring, seconds_compiling
from uplift_nb._core.findings import Finding
from uplift_nb._core.summary import ratio
from uplift_nb._diagnosis.advice import advice_for
from uplift_nb._diagnosis.evidence import Evidence, at, speedup_without
from uplift_nb._diagnosis.kinds import make_finding

PROBLEM_SHARE = 0.15
ADVICE_SHARE = 0.03


def findings(evidence: Evidence) -> Iterator[Finding]:
    run = evidence.run
    again = recurring(run.compiles, run.steps.start_s)
    for source in dict.fromkeys(event.source for event in again):
        events = [event for event in again if event.source == source]
        lost_s = seconds_compiling(run, events)[~run.steps.warmup].sum()
        share = ratio(lost_s, evidence.summary.total_s)
        if not share >= ADVICE_SHARE:
            continue
        usual = Counter((e.kind, e.cause, e.argument) for e in events).most_common(1)[0][0]
        example = next(e for e in reversed(events) if (e.kind, e.cause, e.argument) == usual)
        advice = advice_for(example.framework or evidence.framework)
        verb = "was traced" if example.kind == "trace" else "was compiled by XLA"
        facts = [f"Each time cost about {units.seconds(lost_s / len(events))}."]
        if len(events) >= evidence.summary.count:
            facts.append("No step ran without compiling, so the gain is only a rough estimate.")
        if any(event.suspected for event in events):
            facts.append("Some are inferred from their length: the graph fetches its own batches.")
        yield make_finding(
            "retracing" if example.kind == "trace" else "xla-recompiles",
            severity="problem" if share >= PROBLEM_SHARE else "advice",
            summary=f"Compiling takes {units.percent(share)} of the time. {source or 'The step'}"
            f"{',' if source.place and source.name else ''} {verb} "
            f"{units.count(len(events), 'more time')} in {units.count(len(run.steps), 'step')}: "
            f"{example.change}.",
            fix=advice.stop_recompiling(run, example),
            evidence=tuple(facts),
            experiment="xla" if example.kind == "xla" and advice.try_xla else None,
            estimated_speedup=speedup_without(share),
            **at(source),
        )
