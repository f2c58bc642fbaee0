"""`uplift-nb run` and `uplift-nb demo`.

Nothing here loads NumPy, which reads such settings as OMP_NUM_THREADS as it loads. Watching begins
when the script imports something that could train.
"""

import argparse
import os
from typing import TYPE_CHECKING

from uplift_nb._core.address import parse_address
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.imports import ImportWatcher
from uplift_nb._files import writing
from uplift_nb._files.destination import Destination
from uplift_nb._frameworks.launchers import read_worker
from uplift_nb._frameworks.modules import MODULES
from uplift_nb._frontends import example
from uplift_nb._frontends.cli.script import Script, exit_status, wait_for_threads
from uplift_nb._frontends.cli.status import NOT_MEASURED, PASSED
from uplift_nb._frontends.commands import command_parser, parse_targets
from uplift_nb._frontends.exports import HOW_TO_REPLACE, Exports
from uplift_nb._recorder.faults import Faults

if TYPE_CHECKING:
    from uplift_nb._frontends.cli.watching import ScriptWatcher

_CAN_TRAIN = (*MODULES, "uplift_nb._api.public")


def run(options: argparse.Namespace) -> int:
    command = options.script[options.script[:1] == ["--"] :]
    targets = parse_targets(options.target)
    if not command:
        raise UpliftError("name the script to run: uplift-nb run [OPTIONS] SCRIPT [ARGS...]")
    script = Script(command[0])
    _check_outputs({"--json": options.json, "--save": options.save}, command[0])
    exports = Exports(options.json, None, None, overwrite=options.overwrite)
    if options.expose is not None:
        parse_address(options.expose)
    how_to_replace = None if options.overwrite else HOW_TO_REPLACE
    destination = (
        None if options.save is None else Destination(options.save, how_to_replace, read_worker())
    )
    process, faults = os.getpid(), Faults()
    watchers: list[ScriptWatcher] = []

    def watch(*_: object) -> None:
        imports.remove()
        if os.getpid() == process:
            with script.standard_library_first():
                faults.guard("watching", start_watcher)

    def start_watcher() -> None:
        from uplift_nb._frontends.cli.watching import ScriptWatcher

        if not watchers:
            watchers.append(ScriptWatcher(targets, destination, options.expose, script.stderr))

    imports = ImportWatcher(_CAN_TRAIN, watch)
    imports.start()
    error = script.execute(command[1:])
    status = exit_status(error)
    if os.getpid() != process:  # a child that the script forked has no report to give
        return status
    if interrupt := wait_for_threads():
        error, status = interrupt, status or exit_status(interrupt)
    watch()
    if not watchers:
        return status or (NOT_MEASURED if targets else PASSED)
    with script.standard_library_first():
        return watchers[0].finish(error, status, exports, script.stdout)


def demo() -> int:
    return run(command_parser().parse_args(["run", str(example.choose().origin)]))


def _check_outputs(outputs: dict[str, str | None], script_name: str) -> None:
    paths = {flag: writing.path_of(name) for flag, name in outputs.items() if name is not None}
    for flag, path in paths.items():
        is_script = os.path.exists(path) and path.samefile(script_name)
        if is_script or path.suffix in (".py", ".ipynb"):
            raise UpliftError(f"{flag} would write over {path.name}, which looks like your code")
    if len({os.path.realpath(path) for path in paths.values()}) < len(paths):
        raise UpliftError("--json and --save name the same file")
