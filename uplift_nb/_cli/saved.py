"""`uplift-nb report` and `uplift-nb compare`."""

import argparse
import os
import sys
from typing import TextIO

from uplift_nb import _api
from uplift_nb._core import targets
from uplift_nb._core.report import Report
from uplift_nb._experiments.separate import is_regression
from uplift_nb._exports import Exports

GATE_FAILED = 3


def report(options: argparse.Namespace) -> int:
    wanted = targets.parse(options.target)
    exports = Exports(options.json, options.html, options.tables, overwrite=options.overwrite)
    recording = _api.load(options.path)
    verdict = _api.diagnose(recording, targets=wanted)
    exports.write(recording, verdict)
    show(str(verdict), sys.stdout)
    return GATE_FAILED if wanted and misses_a_target(verdict) else 0


def compare(options: argparse.Namespace) -> int:
    wanted = targets.parse(options.target)
    comparison = _api.compared(_api.load(options.before), _api.load(options.after), wanted)
    show(str(comparison), sys.stdout)
    if is_regression(comparison, options.tolerance):
        print(f"uplift-nb: a regression of more than {options.tolerance:.0%}.", file=sys.stderr)
        return GATE_FAILED
    return GATE_FAILED if any(goal.status == "missed" for goal in comparison._goals) else 0


def misses_a_target(verdict: Report) -> bool:
    return any(check.status == "missed" for check in verdict._checks)


def show(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "ascii"
    try:
        print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:  # as under `head`; Python would fail on it again as it ends
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
