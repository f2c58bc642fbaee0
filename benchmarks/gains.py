"""Sets each case's estimated gain beside the gain that its own fix brings.

    python benchmarks/gains.py [--rounds N] [CASE_FILE...]

Each job and its repaired form run in turns, in processes of their own. A gain is the ratio of
their median times after start-up. The default cases are those beside this file, and those of
`../shared` where that folder exists.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
FOLDERS = (HERE / "cases", *sorted((HERE.parents[1] / "shared").glob("cases*")))
TOLERANCE = 1.3

JOB = """
import importlib, json, pathlib, sys, tempfile
import uplift_nb
sys.dont_write_bytecode = True
case = pathlib.Path(sys.argv[1])
sys.path.insert(0, str(case.parent))
with tempfile.TemporaryDirectory() as folder, uplift_nb.record():
    importlib.import_module(case.stem).build(pathlib.Path(folder), fixed=sys.argv[2] == "True")()
report = uplift_nb.diagnose()
print(json.dumps(report.to_dict() | {"text": str(report)}))
"""


def run(case: Path, *, fixed: bool) -> dict[str, Any]:
    command = [sys.executable, "-c", JOB, str(case), str(fixed)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return dict(json.loads(output.splitlines()[-1]))


def measure(case: Path, rounds: int) -> str:
    """A row of a Markdown table."""
    pairs = [(run(case, fixed=False), run(case, fixed=True)) for _ in range(rounds)]
    slow_s, fixed_s = (
        statistics.median(each["time"]["total_s"] - each["time"]["startup_s"] for each in reports)
        for reports in zip(*pairs, strict=True)
    )
    tops = [slow["findings"][0] for slow, _ in pairs if slow["findings"]]
    estimates = [top["estimated_speedup"] for top in tops if top["estimated_speedup"]]
    measured = slow_s / fixed_s
    # The words are those of the round whose estimate is the median.
    texts = [slow["text"] for slow, _ in pairs]
    if len(estimates) < len(pairs):
        return f"| `{case.stem}` | none | none | {measured:.1f}x | |"
    estimate, text = sorted(zip(estimates, texts, strict=True))[len(pairs) // 2]
    said = re.search(r": ((about|up to|at least|from) ([\d.]+)x(?: to ([\d.]+)x)?)", text)
    is_close = 1 / TOLERANCE <= estimate / measured <= TOLERANCE
    if not said:  # the gain is too small to be shown
        result = "within 30%" if is_close else "**miss**"
        return f"| `{case.stem}` | {estimate:.1f}x | none | {measured:.1f}x | {result} |"
    first, last = float(said[3]), float(said[4] or "inf")
    holds = measured <= first if said[2] == "up to" else first <= measured <= last
    result = "within 30%" if is_close else "as said" if holds and said[2] != "about" else "**miss**"
    return f"| `{case.stem}` | {estimate:.1f}x | {said[1]} | {measured:.1f}x | {result} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    every = [case for folder in FOLDERS for case in sorted(folder.glob("[a-z]*.py"))]
    for case in options.cases or [case for case in every if "healthy" not in case.stem]:
        print(measure(case.resolve(), options.rounds), flush=True)


if __name__ == "__main__":
    main()
