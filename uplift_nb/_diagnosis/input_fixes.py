"""What to do about a slow stage, in the user's own names."""

from collections.abc import Iterator

from uplift_nb._core.measurements import Stage
from uplift_nb._diagnosis.blame import Mechanism
from uplift_nb._diagnosis.evidence import Evidence
from uplift_nb._render import units

PREFETCH = (
    "End the pipeline with a prefetch, so that the next batch loads while this one trains:\n"
    "    .prefetch(2)"
)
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
    fixes = [*_misplaced(evidence, index), *by_kind, *_caching(evidence, index)]
    fixes += [not_threads] if not_threads else []
    if not evidence.run.overlaps_input:
        fixes.insert(1, PREFETCH)
    return "\n".join(fixes[:MOST_FIXES]) or "Do this work once, before training."


def _name(stage: Stage) -> str:
    return f"`{stage.source.name or stage.label}`"


def _call(stage: Stage, *arguments: str) -> str:
    inside = stage.label.partition("(")[2][:-1] or "..."
    inside = "lambda ..." if inside.partition(":")[0] == "lambda" else inside
    return f".{stage.method}({', '.join([inside, *arguments])})"


def _misplaced(evidence: Evidence, index: int) -> Iterator[str]:
    stage, later = evidence.run.stages[index], list(evidence.downstream(index))
    for source, dropper in zip([stage, *later], later, strict=False):
        kept = dropper.elements / source.elements if source.elements > 0 else 1.0
        if stage.kind == "map" and dropper.kind in ("filter", "shard", "skip") and kept < 0.6:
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
        yield _MoreThreads(
            "Read several files at once:\n"
            f"    tf.data.{stage.method}(files, num_parallel_reads=tf.data.AUTOTUNE)"
        )
    elif stage.kind == "interleave" and not stage.parallel:
        call = _call(stage, "cycle_length=8", _PARALLEL).replace(".flat_map(", ".interleave(", 1)
        yield _MoreThreads(f"Read several of them at once (this changes the order):\n    {call}")
    elif stage.kind == "filter" and batch:
        yield f"Batch first, then drop rows with a mask in one `map`, in place of `{stage.label}`."
    elif stage.kind == "shuffle":
        yield f"Give `{stage.label}` a smaller buffer, or shuffle file names or indices instead."
    elif stage.kind in ("source", "batch") and mechanism == "calls":
        yield (
            "Examples are handled one at a time. Pass the arrays to `fit` as they are, or batch "
            "their indices and take each batch with `tf.gather`."
        )
    elif stage.kind == "batch" and not stage.parallel and stage.method == "batch":
        yield _MoreThreads(f"Copy the examples in parallel:\n    {_call(stage, _PARALLEL)}")
    elif stage.kind == "map":
        yield from _for_map(evidence, stage, mechanism, batch)
    if mechanism == "storage":
        yield "Copy the files to a local disk, or pack them into a few large TFRecord files."


def _for_map(
    evidence: Evidence, stage: Stage, mechanism: Mechanism, batch: Stage | None
) -> Iterator[str]:
    needs_cores = evidence.cpu_is_saturated and mechanism not in ("waiting", "storage")
    if batch and mechanism in ("calls", "python calls"):
        yield (
            f"Batch first, and make {_name(stage)} work on a whole batch in one call:\n"
            f"    {_call(batch)}{_call(stage, _PARALLEL)}"
        )
    if mechanism in ("gil", "python calls"):
        yield (
            f"Rewrite {_name(stage)} with TensorFlow ops, without `tf.py_function` or "
            "`tf.numpy_function`. Python runs on one thread at a time, so more parallel calls "
            "help little."
        )
    elif not (stage.parallel or stage.parallelism > 1 or needs_cores):
        yield _MoreThreads(f"Run it on several threads:\n    {_call(stage, _PARALLEL)}")
    elif mechanism == "waiting":
        yield _MoreThreads(
            "tf.data has one thread for each core, and these calls only wait. Give it more:\n"
            "    options = tf.data.Options()\n"
            "    options.threading.private_threadpool_size = 16\n"
            f"    dataset{_call(stage, 'num_parallel_calls=16')}.with_options(options)"
        )
    elif mechanism == "cpu":
        yield (
            f"It already has the threads that help. Give {_name(stage)} less to do: store smaller "
            "inputs, or crop and shrink before its other steps."
        )


def _caching(evidence: Evidence, index: int) -> Iterator[str]:
    stage, earlier = evidence.run.stages[index], list(evidence.upstream(index))
    if stage.random or stage.kind in ("source", "batch", "shuffle"):
        return
    if any(s.kind == "cache" for s in evidence.downstream(index)):
        yield "Its results are being cached, so epochs after one whole pass should be quicker."
        return
    if any(s.random for s in earlier):
        return  # a cache would freeze the augmentation
    condition = (
        "If it gives the same results every epoch and they" if stage.python else "If its results"
    )
    each = f" ({units.size(stage.element_bytes)} each)" if stage.element_bytes > 0 else ""
    action = "move `.cache()` to" if any(s.kind == "cache" for s in earlier) else "add `.cache()`"
    frozen = {f"`{s.method}`" for s in earlier if s.kind in ("shuffle", "repeat")}
    # A helper such as `image_dataset_from_directory` shuffles by itself.
    frozen |= {"`shuffle`" for s in (*earlier, stage) if s.kind == "helper"}
    order = f", with {' and '.join(sorted(frozen))} after the cache" if frozen else ""
    yield f"{condition} fit in memory{each}, {action} just after `{stage.label}`{order}."


def _for_generator(stage: Stage, mechanism: Mechanism, *, batched_later: bool) -> str:
    if mechanism == "waiting":
        return _MoreThreads(
            f"Split the work of {_name(stage)} among several generators, and read them at once "
            f"with `interleave(..., {_PARALLEL})`."
        )
    batches = f"Make {_name(stage)} yield whole batches" if batched_later else None
    return (
        f"{batches or f'Move the work of {_name(stage)} into a `map` of TensorFlow ops'}. If the "
        "data fits in memory, drop the generator:\n"
        "    tf.data.Dataset.from_tensor_slices(arrays)"
    )


def _for_loader(stage: Stage, mechanism: Mechanism) -> str:
    processes = ", use_multiprocessing=True" if mechanism in ("gil", "python calls") else ""
    if stage.written_at.file and not stage.parallel:  # Keras 2, whose `fit` starts the workers
        kind = "" if stage.kind == "pydataset" else ", as a `keras.utils.Sequence`"
        return (
            f"Load several batches of {_name(stage)} at once{kind}:\n"
            f"    model.fit(..., workers=8{processes})"
        )
    if stage.kind == "loader":
        return (
            f"{_name(stage)} makes one batch at a time. Turn it into a `keras.utils.PyDataset` "
            f"with `workers=8{processes}`, or into a tf.data pipeline with a parallel `map` and "
            "a `prefetch`."
        )
    if stage.parallel:
        return (
            f"Give {_name(stage)} more workers, with `use_multiprocessing=True` if `__getitem__` "
            "computes in Python, or prepare the data once before training."
        )
    return (
        "Load several batches at once. Its `__init__` must pass `**kwargs` on to "
        f"`super().__init__`:\n    {stage.label}(..., workers=8{processes})"
    )
