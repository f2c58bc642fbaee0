"""Cause `eager`: the step runs op by op from Python."""

from collections.abc import Iterator
from dataclasses import replace

from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._diagnosis.evidence import Evidence, as_subject, at, speedup_without
from uplift_nb._diagnosis.kinds import make_finding

PROBLEM_SHARE = 0.25
ADVICE_SHARE = 0.1


def findings(evidence: Evidence) -> Iterator[Finding]:
    yield from _whole_step(evidence)
    for part in (part for part in evidence.run.step_parts if part.kind == "eager call"):
        share = min(part.wall_s / evidence.mean_step_s, evidence.computing, evidence.idle_share)
        if share >= ADVICE_SHARE:
            yield make_finding(
                "eager-step",
                severity="problem" if share >= PROBLEM_SHARE else "advice",
                summary=f"{as_subject(part.source)} calls a model eagerly. About "
                f"{units.percent(share)} of the time goes to Python starting one op after another.",
                fix=evidence.advice.compile_call,
                evidence=(f"It starts about {units.number(part.ops)} ops for each step.",),
                experiment=None,
                estimated_speedup=speedup_without(share),
                **at(part.source),
            )


def _whole_step(evidence: Evidence) -> Iterator[Finding]:
    run = evidence.run
    if run.eager is None:
        return
    share = run.eager.overhead_fraction * evidence.summary.compute_fraction
    share = min(share, evidence.idle_share)  # Python that runs beside a busy GPU costs nothing
    if not share >= ADVICE_SHARE:
        return
    source = run.step_source
    if run.kind == "fit" and source.line == run.source.line:
        source = replace(source, function=None)
    finding = make_finding(
        "eager-step",
        severity="problem" if share >= PROBLEM_SHARE else "advice",
        summary=f"The step ({source}) runs eagerly. About {units.percent(share)} of the time goes "
        "to Python starting one op after another.",
        fix=evidence.advice.compile_step(run, source),
        evidence=(f"A step starts about {units.number(run.eager.ops)} ops.",)
        if run.eager.ops > 0
        else (),
        estimated_speedup=speedup_without(share),
        **at(source),
    )
    # Not every framework can be told to compile a step that the user has not.
    can_try = (run.kind == "fit" or evidence.advice.try_xla) and not run.uncompilable_layers
    yield finding if can_try else replace(finding, experiment=None)
