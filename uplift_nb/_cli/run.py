"""`uplift-nb run` and `uplift-nb demo`."""

import importlib.util
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from uplift_nb import _process
from uplift_nb._cli import script
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.report import Report
from uplift_nb._core.targets import Aim, Targets
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._live import LiveView
from uplift_nb._status import open_status

TARGET_MISSED = 3


def run(
    command: list[str],
    json_file: str | None,
    targets: Targets | None = None,
    expose: str | None = None,
) -> int:
    command = command[command[:1] == ["--"] :]
    if not command:
        raise UpliftError("name the script to run: uplift-nb run [--json FILE] SCRIPT [ARGS...]")
    text = script.read(command[0])
    target = None if json_file is None else _writable(json_file, command[0])
    stdout, process = sys.stdout, os.getpid()

    with ExitStack() as stack:
        stack.enter_context(_process.hooks())
        runs = _watched(stack, Aim(targets), expose)
        error = script.execute(command[0], text, command[1:])
        if os.getpid() != process:  # a child that the script forked has no report to give
            stack.pop_all()
            return script.exit_status(error)
        runs.stop(None if isinstance(error, SystemExit) else error)
    status = script.exit_status(error)

    aim = Aim(targets, runs.aim.baseline_per_s) if targets else runs.aim
    report = _process.hub.faults.guard("the verdict", lambda: judge(runs.snapshot(), aim))
    if report is None:
        return status
    try:
        if target:
            _write(report, target)
    except OSError as failure:
        print(f"uplift-nb: cannot write {target}: {failure.strerror}", file=sys.stderr)
        status = status or 2
    _process.hub.faults.guard("printing the report", _print, report, stdout)
    is_missed = targets and any(check.status == "missed" for check in report._checks)
    return status or (TARGET_MISSED if is_missed else 0)


def demo() -> int:
    if importlib.util.find_spec("tensorflow") is None:
        raise UpliftError("the demo needs TensorFlow. Install it with: pip install tensorflow")
    return run([str(Path(__file__).parent.with_name("_demo.py"))], None)


def _watched(stack: ExitStack, aim: Aim, expose: str | None) -> _process.Runs:
    """Starts to record. In a terminal, a status line appears with the first run."""
    status = open_status(sys.stderr)

    def run_began() -> None:
        if status and len(runs.logs) == 1:
            stack.callback(_process.hub.faults.guard, "closing the status line", status.close)
            stack.callback(LiveView(runs, status.show).stop)

    runs = _process.Runs(run_began, aim)
    stack.enter_context(runs.exposed(expose))
    runs.start()
    return runs


def _writable(name: str, script_name: str) -> Path:
    """Refuses before the training, not after it. The script may change directory meanwhile."""
    target = Path(name).absolute()
    if target.is_dir():
        raise UpliftError(f"--json needs a file, and {name!r} is a folder")
    if not target.parent.is_dir():
        raise UpliftError(f"cannot write {name}: there is no folder {target.parent}")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise UpliftError(f"cannot write {name}: permission denied")
    if target.suffix in (".py", ".ipynb") or (target.exists() and target.samefile(script_name)):
        raise UpliftError(f"--json would write the report over {name}, which looks like your code")
    return target


def _write(report: Report, target: Path) -> None:
    content = json.dumps(report.to_dict(), indent=2, allow_nan=False) + "\n"
    if target.exists() and not target.is_file():  # a pipe, or /dev/stdout
        target.write_text(content)
        return
    target = target.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _print(report: Report, stream: TextIO) -> None:
    encoding = stream.encoding or "ascii"
    print(f"\n{report}".encode(encoding, "replace").decode(encoding), file=stream, flush=True)
