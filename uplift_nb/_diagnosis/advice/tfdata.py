"""What to change in a tf.data pipeline, in the user's own names.

A change is advised only as far as the stage's `risks` allow. An indented line is a whole call, to
paste in place of the one that the sentence names. Where none can be written, words say what to add.
"""

from collections.abc import Iterator
from itertools import takewhile

from uplift_nb._core import units
from uplift_nb._core.measurements import Run, Stage
from uplift_nb._core.risks import ORDER, UNKNOWN, Risk, ask_if_pure
from uplift_nb._diagnosis.advice.stages import UNDER_GIL, SlowStage, spell_call

_PARALLEL = "num_parallel_calls=tf.data.AUTOTUNE"
# Without this, tf.data runs one call for each core, however long each of them only waits.
_UNBOUNDED = "use_unbounded_threadpool=True"
MOST_FIXES = 3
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


def fix_stage(slow: SlowStage) -> str:
    if slow.stage.is_debugged:
        return (
            "Remove `tf.data.experimental.enable_debug_mode()`, and restart the kernel. It runs "
            "every stage's function from Python, and turns parallel calls and prefetching off."
        )
    fixes = [*dict.fromkeys([*_drop_earlier(slow), *_fix_by_kind(slow), *_add_cache(slow)])]
    fixes += [slow.instead_of_threads] if slow.instead_of_threads else []
    if not slow.run.overlaps_input:
        fixes.insert(1, add_prefetch(slow.run))
    return "\n".join(fixes[:MOST_FIXES]) or (
        f"Give {slow.name} less to do. `uplift_nb.tune()` tries each change that keeps the data."
    )


def add_prefetch(run: Run) -> str:
    fix = "the pipeline with a prefetch, so that the next batch loads while this one trains:"
    if not any(stage.risks.prefetch for stage in run.stages if stage.consumer is None):
        return f"End {fix}\n    .prefetch(2)"
    return (
        "Does the pipeline read nothing that a step changes, and give new arrays each time? "
        f"Then end {fix}\n    .prefetch(2)"
    )


def add_repeat(run: Run) -> str:
    if run.stages and run.stages[-1].kind in ("arrays", "pydataset", "loader"):
        return "make the data a `tf.data.Dataset` that ends in `.repeat()`"
    return "add `.repeat()`"


def add_buckets(run: Run) -> str | None:
    stage = next((s for s in run.stages if s.method == "padded_batch"), None)
    if stage is None or not stage.arguments:
        return None
    size, *keywords = stage.arguments
    kept = [word for word in keywords if not word.startswith("drop_remainder")]
    code = _BUCKETS.format(size=size, keywords=", ".join([*kept, "pad_to_bucket_boundary=True"]))
    return (
        "Does the model mask its padding, and may examples of similar length share a batch? Then "
        "only "
        "a few shapes occur, and no example is dropped, with this in place of "
        f"`{stage.label}`:\n{code}"
    )


def _drop_earlier(slow: SlowStage) -> Iterator[str]:
    stage, later = slow.stage, list(slow.run.downstream(slow.index))
    for source, dropper in zip([stage, *later], later, strict=False):
        if source.risks.shuffle_first:  # it is no map, or it depends on what passes through it
            return
        kept = dropper.elements / source.elements if source.elements > 0 else 1.0
        if dropper.kind in ("filter", "shard", "skip") and kept < 0.6:
            yield (
                f"`{dropper.label}` then drops {units.percent(1 - kept)} of this work. Move it "
                f"before `{stage.label}`, with only as much as it needs to decide."
            )


def _fix_by_kind(slow: SlowStage) -> Iterator[str]:
    stage, mechanism = slow.stage, slow.mechanism
    batch = next((s for s in slow.run.downstream(slow.index) if s.kind == "batch"), None)
    if stage.kind == "generator":
        yield from _fix_generator(slow, batched_later=batch is not None)
    elif stage.kind == "reader" and not stage.parallel:
        yield from _add_threads(
            slow, "Read several files at once", "num_parallel_reads=tf.data.AUTOTUNE"
        )
    elif stage.kind == "interleave" and not stage.parallel:
        cycle = ["cycle_length=8"] if stage.method == "flat_map" else []
        yield from _add_threads(slow, "Read several of them at once", *cycle, _PARALLEL)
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
        yield from _add_threads(slow, "Copy the examples in parallel", _PARALLEL)
    elif stage.kind == "map":
        yield from _fix_map(slow)
    if mechanism == "storage":
        yield "Copy the files to a local disk, or pack them into a few large TFRecord files."


def _add_threads(slow: SlowStage, aim: str, *keywords: str) -> Iterator[str]:
    if slow.instead_of_threads:
        return
    stage = slow.stage
    risk, method = stage.risks.threads, "interleave" if stage.method == "flat_map" else ""
    made = f"make it an `{method}` with" if method else "pass it"
    words = f"{made} `{', '.join(keywords)}`"
    if risk is None and (call := spell_call(stage, *keywords, method=method)):
        yield f"{aim}, in place of `{stage.label}`:\n    {call}"
    elif risk is None:
        passing = f"pass `{', '.join(keywords)}` to `{stage.label}`"
        yield f"{aim}: {f'at `{stage.label}`, {words}' if method else passing}."
    elif risk.is_a_question:
        yield _ask(stage, risk)
    elif risk.kind == ORDER and stage.kind in ("reader", "interleave"):
        yield f"May the elements of `{stage.label}` come in any order? Then {words}."


def _ask(stage: Stage, risk: Risk) -> str:
    question = ask_if_pure([risk.function], reads_files=stage.reads_files)
    return (
        f'{question} Then `uplift_nb.tune(pure=["{risk.function}"])` can try threads and a cache.'
    )


def _fix_map(slow: SlowStage) -> Iterator[str]:
    stage, mechanism = slow.stage, slow.mechanism
    needs_cores = slow.cpu_is_saturated and mechanism != "storage"
    if mechanism in ("calls", "python calls"):
        yield from _batch_first(slow)
    if mechanism in UNDER_GIL:
        yield (
            f"Rewrite {slow.name} with TensorFlow ops, without `tf.py_function` or "
            "`tf.numpy_function`. Python runs on one thread at a time, so more parallel calls "
            "help little."
        )
    elif mechanism == "waiting":
        if not (stage.parallel and _UNBOUNDED in (stage.arguments or ())):
            aim = "Let more calls wait at once than there are cores"
            yield from _add_threads(slow, aim, _PARALLEL, _UNBOUNDED)
    elif not (stage.parallel or stage.parallelism > 1 or needs_cores):
        yield from _add_threads(slow, "Run it on several threads", _PARALLEL)
    elif mechanism == "cpu":
        yield (
            f"It already has the threads that help. Give {slow.name} less to do: store smaller "
            "inputs, or crop and shrink before its other steps."
        )


def _batch_first(slow: SlowStage) -> Iterator[str]:
    stages = [slow.stage, *slow.run.downstream(slow.index)]
    batch = next((stage for stage in stages if stage.kind == "batch"), None)
    passed = list(takewhile(lambda stage: stage is not batch, stages))
    risks = [stage.risks.batch_first for stage in passed]
    if batch is None or any(stage.random for stage in passed):
        return
    calls = [spell_call(stage) for stage in (batch, *passed)]
    labels = units.listed(f"`{stage.label}`" for stage in (*passed, batch))
    if any(risks) or batch.method != "batch":
        yield (
            f"Make {slow.name} work on a whole batch in one call, with each example treated "
            "by itself. Only then move it behind the batch."
        )
    elif None in calls:
        yield f"Batch first: move `{batch.label}` before `{stages[0].label}`."
    else:
        yield f"Batch first, in place of {labels}:\n    {''.join(filter(None, calls))}"


def _add_cache(slow: SlowStage) -> Iterator[str]:
    stage, earlier = slow.stage, list(slow.run.upstream(slow.index))
    risk = stage.risks.cache
    if stage.kind in ("source", "batch", "shuffle"):
        return
    if any(s.kind == "cache" for s in slow.run.downstream(slow.index)):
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


def _fix_generator(slow: SlowStage, *, batched_later: bool) -> Iterator[str]:
    if slow.mechanism != "waiting":
        fix = f"Move the work of {slow.name} into a `map` of TensorFlow ops."
        fix = f"Make {slow.name} yield whole batches." if batched_later else fix
        in_memory = "If the data fits in memory, use `tf.data.Dataset.from_tensor_slices` instead."
        yield fix if slow.stage.risks.cache else f"{fix} {in_memory}"
    elif not slow.instead_of_threads:
        yield (
            f"If its elements may come in another order, split the work of {slow.name} among "
            f"several generators, and read them with an `interleave` that has `{_PARALLEL}`."
        )
