"""`uplift-nb run` and `uplift-nb demo`."""

import argparse
import importlib.util
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from uplift_nb import _api, _process
from uplift_nb._cli import script
from uplift_nb._cli.saved import GATE_FAILED, misses_a_target, show
from uplift_nb._commands import command_parser
from uplift_nb._core import targets
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.files import writing
from uplift_nb._core.targets import Aim
from uplift_nb._exports import HOW_TO_REPLACE, Exports
from uplift_nb._live import LiveView
from uplift_nb._recorder.journal import Journal
from uplift_nb._status import open_status

REFUSED = 2


def run(options: argparse.Namespace) -> int:
    command = options.script[options.script[:1] == ["--"] :]
    wanted = targets.parse(options.target)
    if not command:
        raise UpliftError("name the script to run: uplift-nb run [OPTIONS] SCRIPT [ARGS...]")
    text = script.read(command[0])
    _check_outputs({"--json": options.json, "--save": options.save}, command[0])
    exports = Exports(options.json, None, None, overwrite=True)
    how_to_replace = None if options.overwrite else HOW_TO_REPLACE
    journal = None if options.save is None else Journal(options.save, how_to_replace)
    stdout, process, guard = sys.stdout, os.getpid(), _process.hub.faults.guard

    # The file is finished here, and not as Python ends: a worker that prefetches can hang there.
    with ExitStack() as stack:
        stack.enter_context(_process.hooks())
        runs = _watched(stack, Aim(wanted), options.expose)
        stack.enter_context(runs.written(journal))
        error = script.execute(command[0], text, command[1:])
        if os.getpid() != process:  # a child that the script forked has no report to give
            stack.pop_all()
            return script.exit_status(error)
        runs.stop(None if isinstance(error, SystemExit) else error)
    status = script.exit_status(error) or (REFUSED if journal and journal.failure else 0)

    recording = guard("the verdict", runs.recording)
    report = guard("the verdict", lambda: _api.diagnose(recording, targets=wanted))
    if recording is None or report is None:
        return status
    try:
        exports.write(recording, report)
    except UpliftError as failure:
        print(f"uplift-nb: {failure}", file=sys.stderr)
        status = status or REFUSED
    guard("printing the report", lambda: show(f"\n{report}", stdout))
    return status or (GATE_FAILED if wanted and misses_a_target(report) else 0)


def demo() -> int:
    if importlib.util.find_spec("tensorflow") is None:
        raise UpliftError("the demo needs TensorFlow. Install it with: pip install tensorflow")
    return run(
        command_parser().parse_args(["run", str(Path(__file__).parent.with_name("_demo.py"))])
    )


def _watched(stack: ExitStack, aim: Aim, expose: str | None) -> _process.Runs:
    """Starts to record. In a terminal, a status line appears with the first run."""
    status = open_status(sys.stderr)

    def run_began() -> None:
        if status and runs.count == 1:
            stack.callback(_process.hub.faults.guard, "closing the status line", status.close)
            stack.callback(LiveView(runs, status.show).stop)

    runs = _process.Runs(run_began, aim)
    stack.enter_context(runs.exposed(expose))
    runs.start()
    return runs


def _check_outputs(outputs: dict[str, str | None], script_name: str) -> None:
    paths = {flag: writing.path_of(name) for flag, name in outputs.items() if name is not None}
    for flag, path in paths.items():
        is_script = os.path.exists(path) and path.samefile(script_name)
        if is_script or path.suffix in (".py", ".ipynb"):
            raise UpliftError(f"{flag} would write over {path.name}, which looks like your code")
    if len(set(paths.values())) < len(paths):
        raise UpliftError("--json and --save name the same file")
