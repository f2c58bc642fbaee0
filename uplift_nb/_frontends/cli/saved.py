"""`uplift-nb report` and `uplift-nb compare`."""

import argparse
import os
import sys
from typing import TextIO

from uplift_nb._api import public
from uplift_nb._frontends.cli.status import PASSED, of_gate
from uplift_nb._frontends.commands import parse_targets
from uplift_nb._frontends.exports import Exports, name_both
from uplift_nb._views.before_after import regression_status


def report(options: argparse.Namespace) -> int:
    wanted = parse_targets(options.target)
    exports = Exports(options.json, options.html, options.tables, overwrite=options.overwrite)
    recording = public.load(options.path)
    verdict = public.diagnose(recording, targets=wanted)
    written = exports.write(recording, verdict)
    show("\n".join([str(verdict), *written]), sys.stdout)
    return of_gate(check.status for check in verdict._checks) if wanted else PASSED


def compare(options: argparse.Namespace) -> int:
    wanted = parse_targets(options.target)
    exports = Exports(None, options.html, None, overwrite=options.overwrite)
    comparison = public.compared(public.load(options.before), public.load(options.after), wanted)
    comparison = comparison._between(*name_both(options.before, options.after))
    show("\n".join([str(comparison), *exports.write_comparison(comparison)]), sys.stdout)
    status = regression_status(comparison, options.tolerance)
    if status != "met":
        words = "a regression:" if status == "missed" else "these runs cannot settle whether"
        slower = f"the second run is more than {options.tolerance:.0%} slower"
        print(f"uplift-nb: {words} {slower}.", file=sys.stderr)
    return of_gate([status, *(goal.status for goal in comparison._goals)])


def show(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "ascii"
    try:
        print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:  # as under `head`; Python would fail on it again as it ends
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
