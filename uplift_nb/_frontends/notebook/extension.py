"""Watches every cell while it is on, and provides `%uplift`."""

import argparse
import functools
import sys
from contextlib import ExitStack
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from uplift_nb._api import experimenting, process, public
from uplift_nb._api.recording import Recording
from uplift_nb._core import source
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.targets import KINDS, Aim, Targets, spell_bound
from uplift_nb._files.writing import path_of
from uplift_nb._frontends.commands import MAGIC_HELP, magic_parser, parse_targets
from uplift_nb._frontends.exports import HOW_TO_REPLACE, Exports, name_both
from uplift_nb._frontends.notebook import verdict, words
from uplift_nb._frontends.notebook.cell import CellWatcher
from uplift_nb._frontends.notebook.cell_numbers import cell_number
from uplift_nb._frontends.notebook.outputs import bundle
from uplift_nb._frontends.wizard import wizard
from uplift_nb._views.comparison import Comparison, Tuning
from uplift_nb._views.report import Report

_loaded: dict[Any, "_Extension"] = {}


def load(shell: Any) -> None:
    if shell not in _loaded:
        _loaded[shell] = extension = _Extension(shell)
        shell.register_magic_function(extension.uplift, "line", "uplift")
        source.cell_number = functools.partial(cell_number, shell)
    _loaded[shell].turn_on()


def unload(shell: Any) -> None:
    if shell in _loaded:
        _loaded.pop(shell).turn_off()
        shell.magics_manager.magics["line"].pop("uplift", None)
        vars(shell.magics_manager.user_magics).pop("uplift", None)
        source.cell_number = None


def _running_cells() -> list[bool]:
    """For each cell on this thread's stack, outermost last, whether it is a silent one."""
    frames = source.frames_from(sys._getframe())
    return [f.f_locals["silent"] for f in frames if f.f_code.co_name == "run_cell_async"]


def _with_help(typed: list[str]) -> list[str]:
    """No command asks for the list of them, and `help tune` for that command's options."""
    return [*typed[1:], "--help"] if typed[1:] and typed[0] == "help" else typed or ["help"]


def _in_words(targets: Targets) -> list[str]:
    return [f"{KINDS[name].label} {spell_bound(name, value)}" for name, value in targets._set()]


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._on: ExitStack | None = None
        self._cell: CellWatcher | None = None
        self._aim = Aim()
        self._depth = 0  # `%%capture` and `%run` of a notebook run cells inside a cell
        self._is_in_script = False

    def uplift(self, line: str) -> Comparison | Tuning | Report | None:
        """Shows what uplift_nb found, tests it, or turns it on or off. See `%uplift help`."""
        try:
            return self._do(magic_parser().parse_args(_with_help(words.split(line))))
        except UpliftError as error:
            raise UsageError(str(error)) from None
        except SystemExit:
            return None  # argparse has printed the help

    def _do(self, options: argparse.Namespace) -> Comparison | Tuning | Report | None:
        """An experiment's result is returned, so that it can be assigned."""
        if options.command == "experiment":
            return public.experiment(options.name, values=options.values, budget_s=options.budget)
        if options.command == "tune":
            return experimenting.tune(None, None, options.budget, self._shell.user_ns, options.pure)
        if options.command == "profile":
            return public.profile(logdir=options.logdir)
        if options.command == "compare":
            return self._compare(options)
        if options.command == "help":
            print(MAGIC_HELP)
        elif options.command == "save":
            public.current()._save(options.file, options.overwrite, HOW_TO_REPLACE)
            print(f"Saved to {path_of(options.file)}")
        elif options.command == "cluster":
            from uplift_nb._frontends.notebook.cluster import watch

            watch(options.address, options.label, options.seconds)
        elif options.command == "wizard":
            if (box := wizard()) is not None:
                display(box)
        elif options.command == "on":
            wanted = parse_targets(options.target)
            self._aim = Aim(wanted, process.latest_rate()) if wanted else Aim()
            self.turn_on()
            if self._cell:
                self._cell.aim_at(self._aim if wanted else Aim(None, process.latest_rate()))
            targets = f" Targets: {', '.join(_in_words(wanted))}." if wanted else ""
            print(f"uplift_nb is on, and watches every cell that trains.{targets}")
        elif options.command == "off":
            self.turn_off()
            print("uplift_nb is off. To turn it on again, run: %uplift on")
        elif options.command == "show":
            display(bundle(public.current()._page()), raw=True)
        else:
            self._report(options)
        return None

    def _report(self, options: argparse.Namespace) -> None:
        exports = Exports(options.json, options.html, options.tables, overwrite=options.overwrite)
        recording = public.current() if options.path is None else self._recording(options.path)
        report = public.diagnose(recording, targets=parse_targets(options.target))
        written = exports.write(recording, report)
        if options.path is None and process.latest:
            verdict.show(process.latest, report)
        else:
            display(bundle(report._page()), raw=True)
        for line in written:
            print(line)

    def _compare(self, options: argparse.Namespace) -> Comparison:
        exports = Exports(None, options.html, None, overwrite=options.overwrite)
        before, after = self._recording(options.before), self._recording(options.after)
        comparison = public.compared(before, after, parse_targets(options.target))
        comparison = comparison._between(*name_both(options.before, options.after))
        for line in exports.write_comparison(comparison):
            print(line)
        return comparison

    def _recording(self, word: str) -> Recording:
        """A variable that holds one, or else a path."""
        named = self._shell.user_ns.get(word)
        return named if isinstance(named, Recording) else public.load(word)

    def turn_on(self) -> None:
        if self._on is not None:
            return
        self._on = ExitStack()
        self._on.enter_context(process.hooks())
        for event, handler in (
            ("pre_run_cell", self._began),
            ("post_run_cell", self._ended),
            ("post_execute", self._executed),
        ):
            self._shell.events.register(event, handler)
            self._on.callback(self._shell.events.unregister, event, handler)
        # The rest of this very cell may train. At the kernel's start there is no such cell.
        silent = _running_cells()
        self._is_in_script = any(silent[-1:])
        self._depth = silent.count(False) + self._is_in_script
        if self._depth:
            self._cell = CellWatcher(self._shell, self._aim)

    def turn_off(self) -> None:
        on, self._on = self._on, None
        with on or ExitStack():
            self._finish(None)
        verdict.withdraw_buttons()
        process.session.last_job = None

    def _began(self, info: Any) -> None:
        self._depth += 1
        self._cell = self._cell or CellWatcher(self._shell, self._aim)

    def _ended(self, result: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            self._finish(getattr(result, "error_in_exec", None))

    def _executed(self) -> None:
        """IPython runs a script as a silent cell, and announces the end of one only by this."""
        if self._is_in_script and not _running_cells():
            self._is_in_script = False
            self._ended(None)

    def _finish(self, error: BaseException | None) -> None:
        cell, self._cell = self._cell, None
        if cell:
            process.session.faults.guard("closing the panel", cell.finish, error)
