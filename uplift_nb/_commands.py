"""The words that `%uplift` and `uplift-nb` understand."""

import argparse
from contextlib import suppress
from typing import NoReturn

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.outcome import EXPERIMENTS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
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
    for name in ("report", "on"):
        _add_target(parsers[name])
    return parser


def _value(word: str) -> object:
    with suppress(ValueError):
        return int(word)
    return {"true": True, "false": False}.get(word.lower(), word)


def _add_target(parser: _Parser) -> None:
    text = "such as median_s=0.05; give it once for each target"
    parser.add_argument("--target", action="append", default=[], metavar="NAME=VALUE", help=text)


def command_parser() -> argparse.ArgumentParser:
    parser, commands = _parser(
        "uplift-nb",
        {
            "run": "run a script unchanged, print the verdict, and exit with the script's status",
            "demo": "train a small model on a slow pipeline, and diagnose it",
            "doctor": "list what can be read on this machine, what cannot, and how to fix that",
        },
    )
    run = commands["run"]
    run.add_argument("--json", metavar="FILE", help="also write the report to FILE, as JSON")
    run.add_argument("--expose", metavar="[HOST:]PORT", help="serve the step figures to Prometheus")
    _add_target(run)
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")
    run.usage = "uplift-nb run [-h] [--json FILE] [--target NAME=VALUE] SCRIPT [ARGS...]"
    return parser
