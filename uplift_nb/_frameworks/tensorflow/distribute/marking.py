"""With several workers, puts the markers at fetches and collectives while a function is traced."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from uplift_nb._core.cluster import Worker
from uplift_nb._core.source import hide_frame
from uplift_nb._frameworks.tensorflow import markers
from uplift_nb._frameworks.tensorflow.tfdata.feeds import examples_path
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.patching import Args, Function, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

PROBE = "timing under tf.distribute"


def this_worker() -> Worker | None:
    """As the process's `MultiWorkerMirroredStrategy` knows it. None without other workers."""
    server = getattr(context.context(), "_collective_ops_server_def", None)
    if server is None or server.job_name not in ("chief", "worker"):
        return None
    tasks = {job.name: len(job.tasks) for job in server.cluster.job}
    count = tasks.get("chief", 0) + tasks.get("worker", 0)
    return (
        Worker(server.task_index, count, server.job_name, "chief" in tasks) if count > 1 else None
    )


def make_fetch_marker(session: Session) -> Callable[[Function], Function]:
    def begins(events: Events, args: Args, kwargs: Any) -> Patches | None:
        return _await_fetch(session.faults, args[0])

    def ended(events: Events, patches: Patches, *_: Any) -> None:
        patches.undo()

    return observer(session, ended, before=begins, failed=ended, is_inner=True, probe=PROBE)


def captured_iterator(concrete: Any) -> Any:
    """The distributed iterator that a function fetches from, though it is no argument of it."""
    return getattr(concrete.graph, "_uplift_nb_iterator", lambda: None)()


def _note_iterator(reference: Callable[[], Any]) -> None:
    graph = ops.get_default_graph() if tf.inside_function() else None
    while graph is not None and graph.building_function:
        graph._uplift_nb_iterator = reference
        graph = getattr(graph, "outer_graph", None)


def _await_fetch(faults: Faults, iterator: Any) -> Patches | None:
    """The marker belongs on the local fetch, before any collective that comes with it."""
    _note_iterator(weakref.ref(iterator))
    if not (markers.can_mark() and this_worker() and len(iterator._iterators) == 1):
        return None
    _note_iterator(lambda: iterator)  # nothing else holds one that the graph itself has made
    graph, [local] = ops.get_default_graph(), iterator._iterators
    guard = faults.guard

    def marking(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # Another graph is the branch that only raises the end of the data.
            is_fetch = ops.get_default_graph() is graph
            began = guard(PROBE, markers.begin_fetch, local._worker) if is_fetch else None
            if began is None:
                return original(*args, **kwargs)
            with tf.control_dependencies([began]):
                replicas = original(*args, **kwargs)
            return guard(PROBE, _mark_fetch, iterator, began, replicas) or replicas

        return wrapper

    patches = Patches()
    for name in ("get_next_as_list", "get_next_as_optional_list"):
        patches.wrap(local, name, marking)
    return patches


def _mark_fetch(iterator: Any, began: Any, replicas: list[Any]) -> list[Any]:
    [local] = iterator._iterators
    leaf = examples_path(local.element_spec)

    def length(batch: Any) -> Any:
        if leaf is None or leaf[1].shape.rank is None:
            return tf.constant(0)
        part = functools.reduce(operator.getitem, leaf[0], batch)
        is_ragged = isinstance(part, tf.RaggedTensor)
        return part.nrows(tf.int32) if is_ragged else tf.shape(part)[0]

    given, lengths = [], []
    batches = list(zip(local._devices, replicas, strict=True))
    for device, batch in batches:
        with tf.device(device), tf.name_scope(markers.FETCH):
            if isinstance(batch, tf.experimental.Optional):
                given.append(batch.has_value())
                opened = functools.partial(lambda batch: length(batch.get_value()), batch)
                lengths.append(tf.cond(given[-1], opened, lambda: tf.constant(0)))
            else:
                given.append(tf.constant(True))
                lengths.append(length(batch))
    with tf.device(local._worker), tf.name_scope(markers.FETCH):
        counts = tf.reduce_any(given), tf.add_n(lengths)
    return markers.end_fetch(began, local._worker, batches, counts)


def collectives(faults: Faults, original: Function) -> Function:
    def mark(launcher: Any, given: Any, result: Any) -> Any:
        if not (markers.can_mark() and this_worker()):
            return None
        return markers.mark_collective(given, result, launcher._group_key, launcher._device)

    def wrapper(launcher: Any, input_tensor: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(launcher, input_tensor, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        marked = faults.guard(PROBE, mark, launcher, input_tensor, result)
        return result if marked is None else marked

    return wrapper
