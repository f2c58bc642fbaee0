"""Tells whether a job is still the one that earlier results were measured on."""

import weakref
from typing import Any

from uplift_nb._experiments.borrowing.reachable import Reachable
from uplift_nb._experiments.job import Job, JobData
from uplift_nb._frameworks.keras_versions import is_model
from uplift_nb._frameworks.recorded_job import Arrays

_COMPILED_WITH = ("jit_compile", "run_eagerly", "steps_per_execution")


class Identity:
    """Training changes none of it. It holds no model, so that `del` still frees one."""

    def __init__(self, job: Job) -> None:
        self._kind, self._data = job.data.kind, job.data.value
        self._data_code = _code_in(job.data.reachable)
        self._model = _describe_model(job)

    def is_of(self, job: Job) -> bool:
        return self._model == _describe_model(job) and self._has_data(job.data)

    def _has_data(self, data: JobData) -> bool:
        ours, theirs = self._data, data.value
        if ours is theirs or self._kind != data.kind:
            return ours is theirs
        if data.kind == "pipeline":  # as from `fit(train_ds.repeat())`, which makes a new one
            from uplift_nb._frameworks.tensorflow.tfdata.equivalence import is_same_pipeline
            from uplift_nb._frameworks.tensorflow.tfdata.reading import read

            return is_same_pipeline(read(ours), read(theirs))
        is_alike = type(ours) is type(theirs) and self._data_code == _code_in(data.reachable)
        return is_alike and _parts_of(ours) == _parts_of(theirs)


def _describe_model(job: Job) -> list[Any]:
    model = job.model.value
    if job.model.kind == "fit":
        return [weakref.ref(model), *(getattr(model, name, None) for name in _COMPILED_WITH)]
    # The step of a recorded loop is made anew for each run, from the same code.
    reached = (value for _, value in job.model.reachable)
    networks = {weakref.ref(v) for v in reached if is_model(v) or hasattr(type(v), "state_dict")}
    return [_code_in(job.model.reachable), networks]


def _code_in(reachable: Reachable) -> set[tuple[Any, ...]]:
    return {(code.co_code, code.co_names) for code in reachable.codes}


def _parts_of(data: Any) -> Any:
    """A recording keeps arrays in a wrapper, and a copy of a DataLoader without its workers."""
    if isinstance(data, Arrays):
        return [*map(id, data.parts), data.batch_size]
    if isinstance(data, list | tuple):
        return [*map(id, data)]
    own = getattr(data, "__dict__", {})
    return {name: id(value) for name, value in own.items() if name != "_iterator"}
