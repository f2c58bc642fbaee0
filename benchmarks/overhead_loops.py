"""Measures what watching costs PyTorch and JAX loops in a real kernel, with the live panel on.

    python benchmarks/overhead_loops.py [--traceml FOLDER] [--rounds N] [--seconds S] [JOB...]

Each round trains once with the kit, twice with nothing on, and once under traceml, in shuffled
order. Changes are worked out as in `overhead.py`. traceml cannot be taken off, so it has a kernel
of its own, which is stopped outside its turns. It draws nothing live. See `traceml_peer.py`.
"""

import argparse
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import traceml_peer
from overhead import ARMS, Kernel, against, change, new_kernel

TARGETS = {"torch-1ms": 0.02, "torch-20ms": 0.01, "jax-1ms": 0.02}
WARM_UP_STEPS = 50

Turn = Callable[[int], float]  # trains for so many steps, and gives the seconds for each


def set_up(kernel: Kernel, job: str) -> None:
    kernel.run(f"import overhead_loops_jobs as jobs\nloop = jobs.JOBS[{job!r}]()")


def own_turn(kernel: Kernel, arm: str) -> Turn:
    def turn(steps: int) -> float:
        kernel.run(f"%uplift {'on' if arm == 'kit' else 'off'}")
        step_s = kernel.run(f"step_s = jobs.time_step(loop, {steps})", "step_s")
        if arm == "kit" and (seen := kernel.run("", "len(uplift_nb.current().steps)")) < steps:
            raise RuntimeError(f"The kit recorded {seen} of {steps} steps.")
        return float(step_s)

    return turn


@contextmanager
def traceml_turn(installed_in: Path, job: str) -> Iterator[Turn]:
    def turn(steps: int) -> float:
        kernel.process.resume()
        step_s = kernel.run(f"step_s = jobs.time_step(loop, {steps}, traceml.trace_step)", "step_s")
        kernel.process.suspend()
        return float(step_s)

    with (
        tempfile.TemporaryDirectory() as logs,
        traceml_peer.serve(installed_in, Path(logs)) as connect,
        new_kernel() as kernel,
    ):
        set_up(kernel, job)
        kernel.run(f"{connect}traceml.init()")
        yield turn


def race(job: str, turns: dict[str, Turn], rounds: int, seconds: float) -> None:
    for turn in turns.values():
        turn(WARM_UP_STEPS)
    steps = round(seconds / turns["off"](WARM_UP_STEPS))
    times = {arm: np.empty(rounds) for arm in turns}
    for number in range(rounds):
        for arm in random.Random(number).sample(list(turns), len(turns)):
            times[arm][number] = turns[arm](steps)

    off = times.pop("off")
    print(f"\n{job}: {np.median(off) * 1e3:.2f} ms a step, {steps:,} steps a turn, {rounds} rounds")
    base, target = np.sqrt(off * times["off again"]), TARGETS[job]
    for arm, step_s in times.items():
        show(arm, step_s, off if arm == "off again" else base, target if arm == "kit" else None)
    if "traceml" in times:
        show("kit against traceml", times["kit"], times["traceml"], 0)


def show(name: str, after: np.ndarray, before: np.ndarray, target: float | None) -> None:
    mean, low, high = change(after, before)
    verdict = "" if target is None else f"  target {target:+.0%}: {against(low, high, target)}"
    print(f"  {name:20}{mean:+7.1%} ({low:+.1%} to {high:+.1%}){verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--traceml", type=Path, metavar="FOLDER", help="where it is installed")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=2.5, help="of training in each turn")
    options = parser.parse_args()
    for job in options.jobs:
        with new_kernel() as kernel, ExitStack() as stack:
            kernel.run("%load_ext uplift_nb\nimport uplift_nb")
            set_up(kernel, job)
            turns = {arm: own_turn(kernel, arm) for arm in ARMS}
            if options.traceml and job.startswith("torch"):
                turns["traceml"] = stack.enter_context(traceml_turn(options.traceml, job))
            race(job, turns, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
