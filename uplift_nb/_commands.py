"""The words that `%uplift` and `uplift-nb` understand."""

import argparse
import re
from contextlib import suppress
from typing import Any, NoReturn

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.outcome import EXPERIMENTS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # An address may hold a password.
        message = re.sub(r"(://|[\s'])[^\s:/']+:(?!//)\S*@", r"\1***@", message)
        raise UpliftError(f"{message}\n{self.format_usage().strip()}")


def _parser(name: str, commands: dict[str, str]) -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog=name, description="Tells you why a training run leaves the GPU idle.")
    group = parser.add_subparsers(dest="command", required=True)
    return parser, {
        command: group.add_parser(command, help=text, description=text, allow_abbrev=False)
        for command, text in commands.items()
    }


def magic_parser() -> argparse.ArgumentParser:
    commands = {
        "show": "show the measurements of the latest cell that trained",
        "report": "show the verdict on the latest cell that trained",
        "experiment": "change one thing about the latest run, and measure what that does",
        "tune": "search for a faster input pipeline for the latest run",
        "wizard": "find the cause and its fix, one click at a time",
        "profile": "look inside the latest run's step: time by layer and by op",
        "save": "save the latest cell that trained to a file",
        "compare": "show how two saved or named recordings differ",
        "cluster": "show the workers that a Prometheus server knows, live",
        "on": "watch every cell from here on",
        "off": "stop watching, and remove every hook",
    }
    parser, parsers = _parser("%uplift", commands)
    experiment = parsers["experiment"]
    experiment.add_argument("name", metavar="NAME", help=", ".join(EXPERIMENTS))
    experiment.add_argument("--values", nargs="+", type=_value, help="the settings to try")
    for name in ("experiment", "tune"):
        parsers[name].add_argument(
            "--budget", type=float, default=60, metavar="SECONDS", help="60 unless given"
        )
    parsers["profile"].add_argument("--logdir", metavar="DIR", help="keep the capture, for XProf")
    cluster = parsers["cluster"]
    cluster.add_argument("address", metavar="URL", help="such as http://localhost:9090")
    cluster.add_argument(
        "--label", action="append", default=[], metavar="NAME=VALUE", help="only such workers"
    )
    cluster.add_argument(
        "--seconds", type=float, metavar="N", help="stop after this long, not at an interrupt"
    )
    parsers["save"].add_argument("file", metavar="FILE")
    _add_overwrite(parsers["save"])
    _add_report(parsers["report"], nargs="?")
    _add_compare(parsers["compare"])
    _add_target(parsers["on"])
    return parser


def _value(word: str) -> object:
    with suppress(ValueError):
        return int(word)
    return {"true": True, "false": False}.get(word.lower(), word)


def _add_target(parser: _Parser) -> None:
    text = "such as median_s=0.05; give it once for each target"
    parser.add_argument("--target", action="append", default=[], metavar="NAME=VALUE", help=text)


def _add_overwrite(parser: _Parser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace a file that exists")


def _add_report(parser: _Parser, **path: Any) -> None:
    parser.add_argument("path", metavar="PATH", help="a recording, or a folder of workers'", **path)
    parser.add_argument("--json", metavar="FILE", help="also write the report as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write it as a page that opens offline")
    parser.add_argument("--tables", metavar="DIR", help="also write the tables as CSV and JSON")
    _add_overwrite(parser)
    _add_target(parser)


def _add_compare(parser: _Parser) -> None:
    parser.add_argument("before", metavar="A")
    parser.add_argument("after", metavar="B")
    _add_target(parser)


def _fraction(word: str) -> float:
    with suppress(ValueError):
        if 0 <= float(word) < 1:
            return float(word)
    raise argparse.ArgumentTypeError(f"needs a fraction such as 0.1 for 10 percent, not {word!r}")


def command_parser() -> argparse.ArgumentParser:
    parser, commands = _parser(
        "uplift-nb",
        {
            "run": "run a script unchanged, print the verdict, and exit with the script's status",
            "report": "print the verdict on a saved recording",
            "compare": "show how two saved recordings differ; a regression gives status 3",
            "demo": "train a small model on a slow pipeline, and diagnose it",
            "doctor": "list what can be read on this machine, what cannot, and how to fix that",
        },
    )
    _add_report(commands["report"])
    _add_compare(commands["compare"])
    commands["compare"].add_argument(
        "--tolerance", type=_fraction, default=0.05, metavar="FRACTION", help="0.05 unless given"
    )
    run = commands["run"]
    run.add_argument(
        "--save",
        metavar="FILE",
        help="write the recording as it goes; DIR/ for a cluster's workers",
    )
    _add_overwrite(run)
    run.add_argument("--json", metavar="FILE", help="also write the report to FILE, as JSON")
    run.add_argument("--expose", metavar="[HOST:]PORT", help="serve the step figures to Prometheus")
    _add_target(run)
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")
    run.usage = "uplift-nb run [OPTIONS] SCRIPT [ARGS...]"
    return parser
