"""Times what a graph waits for under `tf.distribute`: its batch, and the other workers.

Python sees neither, so a few ops at each fetch and each collective read the clock. They add to
totals that are read once after a call. What was waited for is passed on unchanged, but only once
the clock has been read: the executor could otherwise leave that until the step is over.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

from uplift_nb._frameworks.tensorflow.async_device import own_executor

SCOPE = "uplift_nb_marker"
FETCH, COLLECTIVE = f"{SCOPE}_fetch", f"{SCOPE}_collective"
ARRIVAL = f"{COLLECTIVE}_arrival"

# The table's keys: those of fetches, and then three for each replica in a group of collectives.
_FETCH_S, _BATCHES, _EXAMPLES, _FETCHED_AT, _FIRST_REPLICA = range(5)
_KEYS_EACH = 3

# Graphs keep their markers, and the table its totals, when the hooks are removed.
_replicas: dict[tuple[int, str], int] = {}  # the first key, by group and device
is_used = False


class Totals(NamedTuple):
    fetch_s: float
    batches: float
    examples: float
    sync_s: float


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
def _on_host(name: str, device: str, after: Sequence[Any] = ()) -> Iterator[None]:
    global is_used
    is_used = True
    host = tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0)
    with (
        ops.colocate_with(None, ignore_existing=True),
        tf.device(host.to_string()),
        tf.name_scope(name),
        tf.control_dependencies(after),
    ):
        yield


def _free(made: Any) -> Any:
    """TensorFlow would chain ops with side effects, ours and the user's, in program order."""
    if not tf.executing_eagerly():
        manager = ops.get_default_graph().experimental_acd_manager
        manager.run_independently(getattr(made, "op", made))
    return made


def _now() -> Any:
    return _free(tf.raw_ops.Timestamp())


def _table() -> Any:
    """A table, as a variable would have to be captured, tracked for saving, and initialised."""
    kinds = {"key_dtype": tf.int64, "value_dtype": tf.float64}
    return _free(tf.raw_ops.MutableHashTableV2(**kinds, shared_name=SCOPE))


def _find(table: Any, keys: Any, default: Any) -> Any:
    return _free(tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=default))


def _store(table: Any, keys: Sequence[int], values: Sequence[Any]) -> Any:
    given = {"keys": tf.constant(keys, tf.int64), "values": tf.stack(values)}
    return _free(tf.raw_ops.LookupTableInsertV2(table_handle=table, **given))


def _update(keys: Sequence[int], change: Any) -> Any:
    """`change` takes the values of `keys`, and gives new ones for the first of them."""
    table, graph = _table(), ops.get_default_graph()
    latest = graph._uplift_nb_updates = getattr(graph, "_uplift_nb_updates", {})
    with tf.control_dependencies([latest[keys[0]]] if keys[0] in latest else []):
        found = _find(table, tf.constant(keys, tf.int64), tf.constant(0, tf.float64))
    values = change(*tf.unstack(found, len(keys)))
    latest[keys[0]] = _store(table, keys[: len(values)], values)
    return latest[keys[0]]


def _passed_on(value: Any, device: str, after: Any) -> Any:
    with tf.device(device), tf.name_scope(SCOPE), tf.control_dependencies([after]):
        return tf.nest.map_structure(tf.identity, value, expand_composites=True)


def mark_collective(given: Any, result: Any, group: int, device: str) -> Any:
    """Gives `result` back.

    The wait counts from the last moment at which this replica had anything ready for a collective.
    So work that overlaps one, as a backward pass does, stays the worker's own.
    """
    key = _replicas.setdefault((group, device), _FIRST_REPLICA + _KEYS_EACH * len(_replicas))
    # On an accelerator an op is done once it is queued. Only a copy waits for its value.
    with tf.device(device), tf.name_scope(COLLECTIVE):
        first = tf.reshape(given, [-1])[:1]
    with _on_host(COLLECTIVE, device):
        copied = _free(tf.raw_ops.Assert(condition=True, data=[first]))
    with _on_host(ARRIVAL, device, [copied]):
        arrived = _now()
        stored = _store(_table(), [key + 2], [arrived])
    with _on_host(COLLECTIVE, device, [stored, result]):
        now = _now()

        def add(total: Any, ended: Any, latest: Any) -> list[Any]:
            since = tf.maximum(tf.maximum(arrived, ended), tf.where(latest <= now, latest, ended))
            return [total + tf.maximum(now - since, 0), now]

        updated = _update([key, key + 1, key + 2], add)
    return _passed_on(result, device, updated)


def begin_fetch(host: str) -> Any:
    """The fetch has to run after what this gives."""
    with _on_host(FETCH, host):
        return _now()


def end_fetch(
    began: Any, host: str, batches: Sequence[tuple[str, Any]], counts: Sequence[Any]
) -> list[Any]:
    """Gives back the batch of each device. `counts` are those of batches and of examples."""
    fetched = tf.nest.flatten([batch for _, batch in batches], expand_composites=True)
    with _on_host(FETCH, host, fetched):
        now = _now()

        def add(total: Any, steps: Any, examples: Any, ended: Any) -> list[Any]:
            more_steps, more_examples = (tf.cast(count, tf.float64) for count in counts)
            waited = tf.maximum(now - tf.maximum(began, ended), 0)
            return [total + waited, steps + more_steps, examples + more_examples, now]

        _update([_FETCH_S, _BATCHES, _EXAMPLES, _FETCHED_AT], add)
    return [_passed_on(batch, device, now) for device, batch in batches]


class Reader:
    """Gives what the totals have grown by."""

    def __init__(self) -> None:
        self._before = np.zeros(0)
        self._inputs: tuple[Any, ...] = ()

    def take(self) -> Totals:
        replicas = list(_replicas.items())
        count = _FIRST_REPLICA + _KEYS_EACH * len(replicas)
        with own_executor(), tf.device("CPU:0"):
            if len(self._before) != count:
                self._before = np.append(self._before, np.zeros(count - len(self._before)))
                self._inputs = _table(), tf.range(count, dtype=tf.int64), tf.constant(0, tf.float64)
            now = _find(*self._inputs).numpy()
        grown, self._before = (now - self._before).tolist(), now
        # A worker's slowest replica waits least, and it is the one that the others wait for.
        least: dict[int, float] = {}
        for (group, _), key in replicas:
            least[group] = min(least.get(group, grown[key]), grown[key])
        return Totals(grown[_FETCH_S], grown[_BATCHES], grown[_EXAMPLES], sum(least.values()))
