"""Records a script's training, and reports on it when the script has ended."""

import sys
from contextlib import ExitStack
from typing import TextIO

from uplift_nb._api import process, public
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.targets import Aim, Targets
from uplift_nb._files.destination import Destination
from uplift_nb._frontends.cli.saved import show
from uplift_nb._frontends.cli.status import NOT_MEASURED, PASSED, REFUSED, of_gate
from uplift_nb._frontends.exports import Exports
from uplift_nb._frontends.live import LiveView
from uplift_nb._frontends.status_line import open_status
from uplift_nb._recorder.journal import Journal


class ScriptWatcher:
    def __init__(
        self,
        targets: Targets | None,
        destination: Destination | None,
        expose: str | None,
        stderr: TextIO,
    ) -> None:
        self._targets = targets
        self._status_line = open_status(stderr)
        self._journal = Journal(destination) if destination else None
        self._runs = process.Runs(self._run_began, Aim(targets))
        self._stack = ExitStack()
        self._stack.enter_context(process.hooks())
        self._stack.enter_context(self._runs.exposed(expose))
        self._runs.start()
        self._stack.enter_context(self._runs.written(self._journal))

    def finish(
        self, error: BaseException | None, status: int, exports: Exports, stdout: TextIO
    ) -> int:
        """`error` and `status` are the script's. Returns the command's status."""
        if self._journal:
            self._journal.may_be_empty = not status
        # The file is finished here, not as Python ends: a worker that prefetches can hang there.
        with self._stack:
            self._runs.stop(None if isinstance(error, SystemExit) else error)
        has_failed, guard = bool(status), process.session.faults.guard
        status = status or (REFUSED if self._journal and self._journal.failure else PASSED)

        recording = guard("the verdict", self._runs.recording)
        report = guard("the verdict", lambda: public.diagnose(recording, targets=self._targets))
        if recording is None or report is None:
            return status or (NOT_MEASURED if self._targets else PASSED)
        saved = self._journal.path if self._journal and not self._journal.failure else None
        written = [f"Saved the recording to {saved}"] if saved else []
        try:
            if not has_failed or any(
                run.step_count or run.out_of_memory for run in recording._runs
            ):
                written += exports.write(recording, report)
        except UpliftError as failure:
            print(f"uplift-nb: {failure}", file=sys.stderr)
            status = status or REFUSED
        guard("printing the report", lambda: show("\n".join(["", str(report), *written]), stdout))
        return status or of_gate(check.status for check in report._checks)

    def _run_began(self) -> None:
        """In a terminal, a status line appears with the first run."""
        if (line := self._status_line) and self._runs.count == 1:
            self._stack.callback(
                process.session.faults.guard, "closing the status line", line.close
            )
            self._stack.callback(LiveView(self._runs, line.show).stop)
