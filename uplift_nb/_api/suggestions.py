"""Says what the user has to pass to a suggested experiment, so that it is not refused."""

import gc
from contextlib import suppress

from uplift_nb._api import process
from uplift_nb._core.errors import UpliftError
from uplift_nb._experiments.borrowing.reachable import glancing
from uplift_nb._frameworks import borrowing, catalogue
from uplift_nb._frameworks.keras_versions import backend_of
from uplift_nb._frameworks.recorded_job import RecordedJob, trains_by_batch


def arguments_for(name: str) -> str | None:
    """Empty if it runs on the latest run as it is. None if it cannot run on that job at all."""
    last_job: RecordedJob | None = process.session.last_job
    if last_job is None:
        return ""
    arguments = borrowing.find_arguments(last_job, looks_inside=False)
    is_training = any(events.run for events in list(process.session.threads.values()))
    if arguments or is_training or not _can_look_inside(last_job):
        return ", ".join(arguments)
    if name not in last_job.suggestions:
        with glancing():  # the verdict must not wait for a look through a large dataset
            found = process.session.faults.guard("suggestions", _look_inside, name, last_job)
        last_job.suggestions[name] = found
    return last_job.suggestions[name]


def _can_look_inside(last_job: RecordedJob) -> bool:
    """Any other job is one of TensorFlow or Keras, which is read only while it is borrowed."""
    if last_job.model:
        return backend_of(last_job.model()) == "torch" or trains_by_batch(last_job.data)
    return bool(last_job.noted_updates)


def _look_inside(name: str, last_job: RecordedJob) -> str | None:
    if last_job.loop and last_job.loop.variables:
        gc.collect()  # what only a finished function's garbage holds would soon be gone
    with suppress(UpliftError):
        return "" if catalogue.can_run(name, borrowing.choose_job(None, None, last_job)) else None
    return ", ".join(borrowing.find_arguments(last_job, looks_inside=True)) or None
