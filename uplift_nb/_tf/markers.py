"""Times what a graph waits for under `tf.distribute`: its batch, and the other workers.

Python sees neither, so a few ops beside each fetch and each collective read the clock. They add to
totals that are read once after a call. None of the user's ops depends on them.

The time before a wait's end counts from the last moment at which anything became ready. So work
that overlaps a collective, as a backward pass does, stays the worker's own.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

from uplift_nb._tf.async_device import own_executor

SCOPE = "uplift_nb_marker"
FETCH, COLLECTIVE = f"{SCOPE}_fetch", f"{SCOPE}_collective"
ARRIVAL = f"{COLLECTIVE}_arrival"


class Totals(NamedTuple):
    sync_s: float = 0.0
    fetch_s: float = 0.0
    batches: float = 0.0
    examples: float = 0.0


_SYNC, _FETCH, _BATCHES, _EXAMPLES, _LATEST = range(5)


def _table() -> Any:
    """A table, as a variable would have to be captured, tracked for saving, and initialised."""
    return tf.raw_ops.MutableHashTableV2(
        key_dtype=tf.int64, value_dtype=tf.float64, shared_name=SCOPE
    )


def _keys(*keys: int) -> Any:
    return tf.constant(keys, tf.int64)


def _find(table: Any, keys: Any, default: Any) -> Any:
    return tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=default)


def _store(table: Any, keys: Any, values: Sequence[Any]) -> Any:
    return tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys, values=tf.stack(values))


def can_mark() -> bool:
    if not tf.inside_function() or not ops.executing_eagerly_outside_functions():
        return False
    graph = ops.get_default_graph()
    return (
        getattr(graph, "experimental_acd_manager", None) is not None
        and not control_flow_util.GraphOrParentsInXlaContext(graph)
        and not save_context.in_save_context()
    )


@contextmanager
def _beside(name: str, device: str, after: Sequence[Any]) -> Iterator[None]:
    """For ops on the host of `device` that run after `after`, and hold up nothing else."""
    host = tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0)
    with (
        ops.colocate_with(None, ignore_existing=True),
        tf.device(host.to_string()),
        tf.name_scope(name),
        tf.control_dependencies(after),
    ):
        yield


def _free(*made: Any) -> Any:
    """TensorFlow would chain ops with side effects, ours and the user's, in program order."""
    for each in made:
        ops.get_default_graph().experimental_acd_manager.run_independently(
            getattr(each, "op", each)
        )
    return made[-1]


def _ready(name: str, device: str, after: Sequence[Any] = ()) -> Any:
    with _beside(name, device, after):
        table, now = _free(_table()), _free(tf.raw_ops.Timestamp())
        return _free(_store(table, _keys(_LATEST), [now]))


def _waited(key: int, counts: Sequence[Any] = ()) -> None:
    table, now = _free(_table()), _free(tf.raw_ops.Timestamp())
    keys = _keys(_LATEST, key, *(_BATCHES, _EXAMPLES)[: len(counts)])
    found = _free(_find(table, keys, tf.constant(0, tf.float64)))
    latest, total, *before = tf.unstack(found, 2 + len(counts))
    added = [old + tf.cast(new, tf.float64) for old, new in zip(before, counts, strict=True)]
    _free(_store(table, keys, [now, total + tf.maximum(now - latest, 0), *added]))


def _on_host(tensor: Any, device: str) -> Any:
    """An op that runs once `tensor` has its value.

    On an accelerator an op is done when it is queued. Only a copy waits for its result.
    """
    with tf.device(device), tf.name_scope(COLLECTIVE):
        first = tf.reshape(tensor, [-1])[:1]
    with _beside(COLLECTIVE, device, ()):
        return _free(tf.raw_ops.Assert(condition=True, data=[first]))


def mark_collective(given: Any, result: Any, device: str, *, leads: bool) -> None:
    """All of a worker's replicas end a collective together, so only one that `leads` counts it."""
    began = _ready(ARRIVAL, device, [_on_host(given, device)])
    if leads:
        with _beside(COLLECTIVE, device, [began, _on_host(result, device)]):
            _waited(_SYNC)


def mark_fetch(device: str, fetched: Sequence[Any], batches: Any, examples: Any) -> None:
    began = _ready(FETCH, device)
    with _beside(FETCH, device, [began, *fetched]):
        _waited(_FETCH, [batches, examples])


class Reader:
    """Gives what the totals have grown by."""

    def __init__(self) -> None:
        self._before = Totals()
        self._inputs: tuple[Any, ...] | None = None

    def take(self) -> Totals:
        with own_executor(), tf.device("CPU:0"):
            if self._inputs is None:
                self._inputs = _table(), _keys(*range(_LATEST)), tf.constant(0, tf.float64)
            now = Totals(*_find(*self._inputs).numpy().tolist())
        before, self._before = self._before, now
        return Totals(*(new - old for new, old in zip(now, before, strict=True)))
