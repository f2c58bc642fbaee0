"""Prints a Markdown table of what the kit and traceml say about each PyTorch case.

    python benchmarks/peer_verdicts.py --traceml FOLDER [CASE.py...]

The kit gets each case as it is. For traceml, the whole body of a plain training loop is put inside
`trace_step`; it attaches itself to Lightning and to Hugging Face's Trainer. See `traceml_peer.py`.
"""

import argparse
import ast
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import traceml_peer

CASES = Path(__file__).parent / "cases"
TRAIN = """\
import pathlib
if __name__ == "__main__":
    exec({set_up!r})
    import case
    case.build(pathlib.Path.cwd())()
"""
# The marks need the model, which is the module with the most weights.
MARKS = """\
import builtins, functools, gc, torch
from traceml_ai.runtime import hf_auto, lightning_auto
hf_auto.install(), lightning_auto.install()
@functools.cache
def find_model():
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    return max(modules, key=lambda each: (len([*each.parameters()]), len([*each.modules()])))
builtins.marked_step = lambda: traceml.trace_step(find_model())
"""
TRAINING_CALLS = {"backward", "step", "learn"}


def trains(node: ast.AST) -> bool:
    called = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(ast.unparse(each).rpartition(".")[2] in TRAINING_CALLS for each in called)


def mark_steps(source: str) -> str:
    tree = ast.parse(source)
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For) and trains(node)]
    for loop in loops:
        if not any(inner in loops for inner in ast.walk(loop) if inner is not loop):
            mark = ast.withitem(ast.parse("marked_step()", mode="eval").body)
            loop.body = [ast.With([mark], loop.body, lineno=loop.lineno)]
    return ast.unparse(tree)


def train(case: Path, folder: Path, edit: Callable[[str], str], set_up: str, *watcher: str) -> None:
    for path in (case, *case.parent.glob("_*.py")):
        (folder / ("case.py" if path == case else path.name)).write_text(edit(path.read_text()))
    (folder / "train.py").write_text(TRAIN.format(set_up=set_up))
    command = [sys.executable, *watcher, "train.py"]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{case.name} failed:\n{process.stderr}")


def ask_kit(case: Path, folder: Path) -> str:
    train(case, folder, str, "", "-m", "uplift_nb", "run", "--json", "report.json")
    report = json.loads((folder / "report.json").read_text())
    problems = [each for each in report["findings"] if each["severity"] == "problem"]
    if not problems:
        return str(report["cause"])
    top = problems[0]
    place = [top["function"] and f"`{top['function']}`", top["line"] and f"line {top['line']}"]
    return ", ".join(filter(None, [f"{report['cause']}: {top['id']}", *place]))


def ask_traceml(case: Path, folder: Path, installed_in: Path) -> str:
    # Its Lightning integration needs other settings, so that is left to start itself.
    start = "" if "import lightning" in case.read_text() else "traceml.init()"
    with traceml_peer.serve(installed_in, folder / "logs") as (connect, _):
        train(case, folder, mark_steps, connect + MARKS + start)
    summary = json.loads((folder / "logs" / "run" / "final_summary.json").read_text())
    verdict = summary["primary_diagnosis"]
    return f"{verdict['status']}: {verdict['summary']}"


def read_planted(case: Path) -> str:
    assignments = [n for n in ast.parse(case.read_text()).body if isinstance(n, ast.Assign)]
    labels = {ast.unparse(node.targets[0]): node.value for node in assignments}
    cause, function = (ast.literal_eval(labels[name]) for name in ("CAUSE", "FUNCTION"))
    return f"{cause}, `{function}`" if function else str(cause)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Path, default=sorted(CASES.glob("torch_*.py")))
    parser.add_argument("--traceml", type=Path, metavar="FOLDER", required=True)
    options = parser.parse_args()
    print("| Case | Planted | uplift_nb | traceml |\n|---|---|---|---|")
    for case in options.cases:
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            said = ask_kit(case, Path(ours)), ask_traceml(case, Path(theirs), options.traceml)
        print("|", " | ".join([f"`{case.stem}`", read_planted(case), *said]), "|", flush=True)


if __name__ == "__main__":
    main()
