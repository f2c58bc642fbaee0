"""The words that `%uplift` and `uplift-nb` understand."""

import argparse
import difflib
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.targets import KINDS, Targets

# A number, perhaps with commas between its thousands, and its unit.
_QUANTITY = re.compile(r"([1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?|[\d.]+(?:e[-+]?\d+)?)\s*(\S*)")
# By how a target is shown: what each of its units divides the number by, and an example.
_UNITS: dict[Callable[[float], str], tuple[dict[str, float], str]] = {
    units.seconds: ({"s": 1, "ms": 1e3, "us": 1e6, "\u00b5s": 1e6, "\u03bcs": 1e6}, "50ms"),
    units.percent: ({"%": 100}, "80%"),
    units.speedup: ({"x": 1}, "1.5x"),
    units.number: ({"/s": 1}, "2000"),
}


# Each command of `%uplift`: what it does, and an example of what follows it.
_MAGIC_COMMANDS = {
    "report": ("show the verdict on the latest cell that trained", "--html report.html"),
    "experiment": ("change one thing about that run, and measure the gain", "synthetic-input"),
    "tune": ("search for a faster input pipeline, and show the change", ""),
    "wizard": ("find the cause and its fix, one click at a time", ""),
    "profile": ("look inside the step: time by layer and by op", ""),
    "show": ("show the measurements, without a verdict", ""),
    "save": ("save the latest cell that trained to a file", "slow.uplift"),
    "compare": ("show how two saved runs differ", "slow.uplift fixed.uplift"),
    "cluster": ("show a cluster's workers live, from Prometheus", "http://localhost:9090"),
    "on": ("watch every cell from here on", "--target median_s=50ms"),
    "off": ("stop watching", ""),
    "help": ("show this list", ""),
}
MAGIC_HELP = "\n".join(
    [
        "Train as usual, and the verdict appears under the cell. Then:\n",
        *(
            f"  {f'%uplift {command} {example}':<42}{does}"
            for command, (does, example) in _MAGIC_COMMANDS.items()
        ),
        "\nFor a command's options, add --help, as in: %uplift tune --help",
    ]
)


class _Parser(argparse.ArgumentParser):
    commands: Mapping[str, "_Parser"] = {}

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        if words and words[0] not in self.commands and not words[0].startswith("-"):
            self._refuse(words[0], "command", self.commands, self.prog)
        options, unknown = self.parse_known_args(words, namespace)
        command = self.commands[options.command]
        if flag := next((word for word in unknown if word.startswith("-")), None):
            flags = command._option_string_actions
            self._refuse(flag.partition("=")[0], "option", flags, command.prog)
        if unknown:
            command.error(f"unrecognized arguments: {' '.join(unknown)}")
        return options

    def error(self, message: str) -> NoReturn:
        raise UpliftError(f"{_without_password(message)}\n{self.format_usage().strip()}")

    @staticmethod
    def _refuse(word: str, kind: str, known: Iterable[str], prog: str) -> NoReturn:
        hint = _suggest(word, known) or f"`{prog} --help` lists them."
        raise UpliftError(_without_password(f"`{prog}` has no {kind} {word!r}. {hint}"))


def _suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), 1, cutoff=0.6)
    return f"Did you mean `{close[0]}`?" if close else ""


def _without_password(message: str) -> str:
    """An address may hold one."""
    return re.sub(r"(://|[\s'])[^\s:/']+:(?!//)\S*@", r"\1***@", message)


def _parser(name: str, commands: dict[str, str]) -> tuple[_Parser, Mapping[str, _Parser]]:
    parser = _Parser(prog=name, description="Tells you why a training run leaves the GPU idle.")
    group = parser.add_subparsers(dest="command", required=True)
    parser.commands = {
        command: group.add_parser(command, help=text, description=text, allow_abbrev=False)
        for command, text in commands.items()
    }
    return parser, parser.commands


def magic_parser() -> argparse.ArgumentParser:
    from uplift_nb._frameworks import catalogue  # loads NumPy, which `uplift-nb run` must not

    parser, parsers = _parser(
        "%uplift", {name: does for name, (does, _) in _MAGIC_COMMANDS.items()}
    )
    experiment = parsers["experiment"]
    experiment.add_argument("name", metavar="NAME", help=", ".join(catalogue.NAMES))
    experiment.add_argument("--values", nargs="+", type=_value, help="the settings to try")
    for name in ("experiment", "tune"):
        parsers[name].add_argument(
            "--budget", type=float, default=60, metavar="SECONDS", help="60 unless given"
        )
    parsers["tune"].add_argument(
        "--pure",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="a function that gives the same result for the same input, and keeps no state",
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
    text = "such as median_s=50ms or utilization=80%%; give it once for each target"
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
    parser.add_argument("--html", metavar="FILE", help="also write it as a page that opens offline")
    _add_overwrite(parser)
    _add_target(parser)


def parse_targets(settings: Sequence[str]) -> Targets | None:
    """From the NAME=VALUE words of a command line."""
    values = {}
    for setting in settings:
        name, _, typed = (part.strip() for part in setting.partition("="))
        if name not in KINDS:
            hint = _suggest(name, KINDS) or f"The names are: {', '.join(KINDS)}."
            raise UpliftError(f"There is no target {name!r}. {hint}")
        divisors, example = _UNITS[KINDS[name].show]
        value = _quantity(typed, divisors)
        if value is None:
            raise UpliftError(
                f"--target needs {name}=NUMBER, such as {name}={example}, not {setting!r}."
            )
        if "%" in divisors and value > 1 and "%" not in typed:
            raise UpliftError(
                f"{name} is a fraction from 0 to 1. For {typed} percent, type {name}={typed}% or "
                f"{name}={value / 100:g}."
            )
        values[name] = value
    return Targets(**values) if values else None


def _quantity(typed: str, divisors: Mapping[str, float]) -> float | None:
    if found := _QUANTITY.fullmatch(typed.lower()):
        with suppress(ValueError, KeyError):
            return float(found[1].replace(",", "")) / (divisors[found[2]] if found[2] else 1)
    return None


def _fraction(word: str) -> float:
    value = _quantity(word.strip(), {"%": 100})
    if value is None or value >= 1:
        raise argparse.ArgumentTypeError(f"needs a fraction below 1, as 0.1 or 10%, not {word!r}")
    return value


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
