"""Cause `retracing`: tracing or XLA compilation recurs after warm-up."""

from collections import Counter
from collections.abc import Iterator

from uplift_nb._core import units
from uplift_nb._core.compiles import recurring, seconds_compiling
from uplift_nb._core.findings import Finding
from uplift_nb._core.measurements import Compile
from uplift_nb._core.summary import ratio
from uplift_nb._diagnosis.evidence import Evidence, at, speedup_without
from uplift_nb._diagnosis.kinds import make_finding

PROBLEM_SHARE = 0.15
ADVICE_SHARE = 0.03

# Lengths up to 8, 16, 32 and so on. It keeps every example: with `drop_remainder`, a bucket that
# never fills, such as that of the longest ones, would be lost.
_BUCKETS = """\
    .bucket_by_sequence_length(
        lambda *parts: tf.reduce_max([
            tf.shape(part)[axis]
            for part in tf.nest.flatten(parts)
            for axis, size in enumerate(part.shape) if size is None
        ]),
        [2**power + 1 for power in range(3, 25)],
        [{size}] * 23,
        {keywords},
    )"""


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
            fix=_fix_on_jax(evidence, example)
            if example.framework == "JAX"
            else _fix(evidence, example),
            evidence=tuple(facts),
            experiment="xla" if example.kind == "xla" and example.framework != "JAX" else None,
            estimated_speedup=speedup_without(share),
            **at(source),
        )


def _fix_on_jax(evidence: Evidence, event: Compile) -> str:
    if event.cause == "recreated":
        return "Call `jax.jit` once, outside the loop, and pass what changes as an array."
    return _padding_fix(evidence)


def _padding_fix(evidence: Evidence) -> str:
    """More padding, and other neighbours in a batch, change the data, so this is a question."""
    stage = next((s for s in evidence.run.stages if s.method == "padded_batch"), None)
    if stage is None or not stage.arguments:
        return (
            "Does the model mask its padding? Then pad each batch to one of a few lengths, such as "
            "powers of two. In tf.data, `bucket_by_sequence_length` does that."
        )
    size, *keywords = stage.arguments
    kept = [word for word in keywords if not word.startswith("drop_remainder")]
    code = _BUCKETS.format(size=size, keywords=", ".join([*kept, "pad_to_bucket_boundary=True"]))
    return (
        "Does the model mask its padding, and may examples of like length share a batch? Then only "
        "a few shapes occur, and no example is dropped, with this in place of "
        f"`{stage.label}`:\n{code}"
    )


def _fix(evidence: Evidence, event: Compile) -> str:
    name = event.source.name or "the function"
    if event.kind == "xla":
        return (
            f"Turn XLA off with `jit_compile=False`, or keep it and pad.\n{_padding_fix(evidence)}"
        )
    if event.cause == "recreated":
        return f"Wrap `{name}` in `tf.function` once, outside the loop, and reuse the result."
    if event.cause == "shape":
        return (
            f"Let one trace of `{name}` serve every shape: pass `reduce_retracing=True` to its "
            "`tf.function`, or an `input_signature` with `None` for what varies."
        )
    if event.argument is None:
        return f"Pass `{name}` only tensors, and objects that stay the same from step to step."
    return (
        f"Every new Python value gets a graph of its own. Pass `{event.argument}` to `{name}` as "
        f"a tensor: `tf.convert_to_tensor({event.argument})`."
    )
