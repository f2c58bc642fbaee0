"""Notes the `for` loop that trains, so that an experiment can run its body as the step."""

from typing import Any

from uplift_nb._frameworks.recorded_job import RecordedJob
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events


def note_update(session: Session, events: Events, data: Any = None) -> None:
    """Call on the training thread, as weights are updated. `data` is what the batch came from."""
    if events.run is None or events.fit:
        return
    if session.last_job is None or session.last_job.log is not events.run.log:
        session.last_job = RecordedJob(events.run.log, data)
