"""What to do about a slow stage, in the user's own names.

A change is advised only as far as the stage's `risks` allow. An indented line is a whole call, to
paste in place of the one that the sentence names. Where none can be written, words say what to add.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from uplift_nb._core import units
from uplift_nb._core.measurements import Run, Stage
from uplift_nb._core.risks import (
    ORDER,
    RANDOM,
    UNKNOWN,
    Risk,
    ask_about_workers,
    ask_if_pure,
)
from uplift_nb._diagnosis.blame import Mechanism
from uplift_nb._diagnosis.evidence import Evidence

_PARALLEL = "num_parallel_calls=tf.data.AUTOTUNE"
MOST_FIXES = 3


class _MoreThreads(str):
    """A fix that only does more of the same work at once."""


def fix_for(evidence: Evidence, index: int, mechanism: Mechanism, not_threads: str) -> str:
    """`not_threads` is what to do in place of adding any, where there is no room for more."""
    stage = evidence.run.stages[index]
    if stage.kind in ("pydataset", "loader"):
        return not_threads or _for_loader(stage, mechanism)
    if stage.kind == "arrays":
        return "Pass C-contiguous float32 arrays, so that Keras has less to copy for each batch."
    by_kind = list(_by_kind(evidence, index, mechanism))
    if not_threads:
        by_kind = [fix for fix in by_kind if not isinstance(fix, _MoreThreads)]
    fixes = [*dict.fromkeys([*_misplaced(evidence, index), *by_kind, *_caching(evidence, index)])]
    fixes += [not_threads] if not_threads else []
    if not evidence.run.overlaps_input:
        fixes.insert(1, prefetch_fix(evidence.run))
    return "\n".join(fixes[:MOST_FIXES]) or (
        f"Give {_name(stage)} less to do. `uplift_nb.tune()` tries each change that keeps the data."
    )


def prefetch_fix(run: Run) -> str:
    fix = "the pipeline with a prefetch, so that the next batch loads while this one trains:"
    if not any(stage.risks.prefetch for stage in run.stages if stage.consumer is None):
        return f"End {fix}\n    .prefetch(2)"
    return (
        "Does the pipeline read nothing that a step changes, and give new arrays each time? "
        f"Then end {fix}\n    .prefetch(2)"
    )


def spell_call(stage: Stage, *keywords: str, first: str = "", method: str = "") -> str | None:
    """The user's call with these keywords set, and perhaps another first argument or method."""
    if not stage.arguments:
        return None
    names = {word.partition("=")[0] for word in keywords}
    kept = [word for word in stage.arguments[1:] if word.partition("=")[0] not in names]
    return (
        f".{method or stage.method}({', '.join([first or stage.arguments[0], *kept, *keywords])})"
    )


def shuffle_first_fix(evidence: Evidence, index: int, before: Stage) -> str | None:
    """Moving the shuffle at `index` up the pipeline, if that keeps the data."""
    earlier = list(evidence.upstream(index))
    passed = [*takewhile(lambda stage: stage is not before, earlier), before]
    if any(stage.risks.shuffle_first for stage in passed):
        return None
    return f"Move `{evidence.run.stages[index].label}` before `{before.label}`."


def _name(stage: Stage) -> str:
    return f"`{stage.source.name or stage.label}`"


def _misplaced(evidence: Evidence, index: int) -> Iterator[str]:
    stage, later = evidence.run.stages[index], list(evidence.downstream(index))
    for source, dropper in zip([stage, *later], later, strict=False):
        if source.risks.shuffle_first:  # it is no map, or it depends on what passes through it
            return
        kept = dropper.elements / source.elements if source.elements > 0 else 1.0
        if dropper.kind in ("filter", "shard", "skip") and kept < 0.6:
            yield (
                f"`{dropper.label}` then drops {units.percent(1 - kept)} of this work. Move it "
                f"before `{stage.label}`, with only as much as it needs to decide."
            )


def _by_kind(evidence: Evidence, index: int, mechanism: Mechanism) -> Iterator[str]:
    stage = evidence.run.stages[index]
    batch = next((s for s in evidence.downstream(index) if s.kind == "batch"), None)
    if stage.kind == "generator":
        yield _for_generator(stage, mechanism, batched_later=batch is not None)
    elif stage.kind == "reader" and not stage.parallel:
        yield from _threads(
            stage, "Read several files at once", "num_parallel_reads=tf.data.AUTOTUNE"
        )
    elif stage.kind == "interleave" and not stage.parallel:
        cycle = ["cycle_length=8"] * (stage.method == "flat_map")
        yield from _threads(stage, "Read several of them at once", *cycle, _PARALLEL)
    elif stage.kind == "filter" and batch and not stage.risks.threads:
        yield (
            f"In place of `{stage.label}`, batch first, drop rows with a mask in one `map`, and "
            "`rebatch` to the size that you have."
        )
    elif stage.kind == "shuffle":
        yield f"If a weaker shuffle will do, give `{stage.label}` a smaller buffer."
    elif stage.kind in ("source", "batch") and mechanism == "calls":
        yield (
            "Examples are handled one at a time. Pass the arrays to `fit` as they are, or batch "
            "their indices and take each batch with `tf.gather`."
        )
    elif stage.kind == "batch" and not stage.parallel and stage.method == "batch":
        yield from _threads(stage, "Copy the examples in parallel", _PARALLEL)
    elif stage.kind == "map":
        yield from _for_map(evidence, index, mechanism)
    if mechanism == "storage":
        yield "Copy the files to a local disk, or pack them into a few large TFRecord files."


def _threads(stage: Stage, aim: str, *keywords: str) -> Iterator[str]:
    risk, method = stage.risks.threads, "interleave" if stage.method == "flat_map" else ""
    made = f"make it an `{method}` with" if method else "pass it"
    words = f"{made} `{', '.join(keywords)}`"
    if risk is None and (call := spell_call(stage, *keywords, method=method)):
        yield _MoreThreads(f"{aim}, in place of `{stage.label}`:\n    {call}")
    elif risk is None:
        yield _MoreThreads(f"{aim}: at `{stage.label}`, {words}.")
    elif risk.is_a_question:
        yield _MoreThreads(_ask(stage, risk))
    elif risk.kind == ORDER and stage.kind in ("reader", "interleave"):
        yield _MoreThreads(f"May the elements of `{stage.label}` come in any order? Then {words}.")


def _ask(stage: Stage, risk: Risk) -> str:
    question = ask_if_pure([risk.function], reads_files=stage.reads_files)
    return (
        f'{question} Then `uplift_nb.tune(pure=["{risk.function}"])` can try threads and a cache.'
    )


def _for_map(evidence: Evidence, index: int, mechanism: Mechanism) -> Iterator[str]:
    stage = evidence.run.stages[index]
    needs_cores = evidence.cpu_is_saturated and mechanism not in ("waiting", "storage")
    if mechanism in ("calls", "python calls"):
        yield from _batch_first([stage, *evidence.downstream(index)])
    if mechanism in ("gil", "python calls"):
        yield (
            f"Rewrite {_name(stage)} with TensorFlow ops, without `tf.py_function` or "
            "`tf.numpy_function`. Python runs on one thread at a time, so more parallel calls "
            "help little."
        )
    elif not (stage.parallel or stage.parallelism > 1 or needs_cores):
        yield from _threads(stage, "Run it on several threads", _PARALLEL)
    elif mechanism == "waiting":
        aim = "These calls only wait, and tf.data has one thread for each core. Give it more"
        yield from _threads(stage, aim, "num_parallel_calls=16", "use_unbounded_threadpool=True")
    elif mechanism == "cpu":
        yield (
            f"It already has the threads that help. Give {_name(stage)} less to do: store smaller "
            "inputs, or crop and shrink before its other steps."
        )


def _batch_first(stages: Sequence[Stage]) -> Iterator[str]:
    """`stages` are the slow map, and all that come after it."""
    batch = next((stage for stage in stages if stage.kind == "batch"), None)
    passed = list(takewhile(lambda stage: stage is not batch, stages))
    risks = [stage.risks.batch_first for stage in passed]
    if batch is None or any(stage.random for stage in passed):
        return
    calls = [spell_call(stage) for stage in (batch, *passed)]
    labels = units.listed(f"`{stage.label}`" for stage in (*passed, batch))
    if any(risks) or batch.method != "batch":
        yield (
            f"Make {_name(stages[0])} work on a whole batch in one call, with each example treated "
            "by itself. Only then move it behind the batch."
        )
    elif None in calls:
        yield f"Batch first: move `{batch.label}` before `{stages[0].label}`."
    else:
        yield f"Batch first, in place of {labels}:\n    {''.join(filter(None, calls))}"


def _caching(evidence: Evidence, index: int) -> Iterator[str]:
    stage, earlier = evidence.run.stages[index], list(evidence.upstream(index))
    risk = stage.risks.cache
    if stage.kind in ("source", "batch", "shuffle"):
        return
    if any(s.kind == "cache" for s in evidence.downstream(index)):
        yield "Its results are being cached, so epochs after one whole pass should be quicker."
    elif risk is None:
        each = f" ({units.size(stage.element_bytes)} each)" if stage.element_bytes > 0 else ""
        action = (
            "move `.cache()` to" if any(s.kind == "cache" for s in earlier) else "add `.cache()`"
        )
        moved = " and ".join(f"`{method}`" for method in stage.risks.behind_cache)
        yield (
            f"If its results fit in memory{each}, {action} "
            f"just after `{stage.label}`{moved and f', with {moved} after the cache'}. "
            f"{stage.risks.assumes}"
        ).rstrip()
    elif risk.is_a_question and risk.kind == UNKNOWN:
        yield _ask(stage, risk)
    elif stage.kind == "helper":
        yield (
            f"A cache after `{stage.label}` would freeze its shuffled batches. `uplift_nb.tune()` "
            "looks for a place for one inside it."
        )


def _for_generator(stage: Stage, mechanism: Mechanism, *, batched_later: bool) -> str:
    if mechanism == "waiting":
        return _MoreThreads(
            f"If its elements may come in another order, split the work of {_name(stage)} among "
            f"several generators, and read them with an `interleave` that has `{_PARALLEL}`."
        )
    fix = f"Move the work of {_name(stage)} into a `map` of TensorFlow ops."
    fix = f"Make {_name(stage)} yield whole batches." if batched_later else fix
    if stage.risks.cache:
        return fix
    return f"{fix} If the data fits in memory, use `tf.data.Dataset.from_tensor_slices` instead."


def _for_loader(stage: Stage, mechanism: Mechanism) -> str:
    risk, name = stage.risks.threads, _name(stage)
    needs_processes = mechanism in ("gil", "python calls")
    setting = f"`workers=8{', use_multiprocessing=True' * needs_processes}`"
    if stage.kind == "loader":
        return (
            f"{name} makes one batch at a time. Turn it into a `keras.utils.PyDataset` whose "
            f"batches do not depend on each other, with {setting}, or into a tf.data pipeline."
        )
    if stage.parallel:
        fix = f"give {name} more workers, and processes if `__getitem__` computes in Python."
    elif stage.fit_starts_workers:
        fix = f"load several batches of {name} at once: pass {setting} to `fit`."
    else:
        fix = (
            f"load several batches at once: pass {setting} to {name}, whose `__init__` must pass "
            "`**kwargs` on to `super().__init__`."
        )
    if risk is None:
        return fix[0].upper() + fix[1:]
    forked = " Processes repeat each other's numbers, unless each batch seeds its own generator."
    return f"{ask_about_workers(stage.label, risk)} Then {fix}{forked * (risk.kind == RANDOM)}"
