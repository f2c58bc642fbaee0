"""Measures what watching costs in a real kernel, beside the profiler and TensorBoard.

    python benchmarks/overhead.py [--rounds N] [--seconds S] [JOB...]

Each round trains once with the kit and twice with nothing on, in shuffled order. The first rounds
also train under the profiler and with TensorBoard. A change is the geometric mean over the rounds
against the two turns with nothing on, with its 95% bootstrap interval. It needs the extra `test`,
for xprof and tensorboard.
"""

import argparse
import ast
import random
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from jupyter_client.manager import start_new_kernel

JOBS = {"fit-1ms": 0.02, "fit-20ms": 0.01, "input-bound": 0.01, "loop": 0.02}  # with their targets
ARMS, OTHER_TOOLS = ("off", "off again", "kit"), ("profiler", "tensorboard")
TOOL_ROUNDS, HOOK_ROUNDS, LOAD_ROUNDS, IDLE_S = 3, 5, 3, 3.0
HOOKS_S, THREADS_SHARE, FIT_CALL_S = 10e-6, 0.01, 2e-3
# The kit samples and repaints most while a run is young.
SETTLED_S, SETTLED_ROUNDS = 10.0, 2
FIT_CALLS, FIT_CALL_ROUNDS = 20, 10

Figures = dict[str, float]


class Kernel:
    def __init__(self, manager: Any, client: Any) -> None:
        self._client = client
        self.process = psutil.Process(manager.provisioner.pid)
        self.verdict_at = np.nan  # when the live panel first named a cause

    def run(self, code: str, expression: str = "0") -> Any:
        """The expression is evaluated after the cell has ended, and its verdict is shown."""
        self.verdict_at = np.nan
        options = {"user_expressions": {"value": expression}, "output_hook": self._notice}
        reply = self._client.execute_interactive(code, **options)["content"]
        if reply["status"] != "ok":
            raise RuntimeError("\n".join(reply["traceback"]))
        return ast.literal_eval(reply["user_expressions"]["value"]["data"]["text/plain"])

    def _notice(self, message: dict[str, Any]) -> None:
        text = str(message["content"]) if np.isnan(self.verdict_at) else ""
        if "live, provisional" in text and not re.search("Measuring|Cannot tell", text):
            self.verdict_at = message["header"]["date"].timestamp()

    def train(self, job: str, arm: str, steps: int, **options: object) -> Figures:
        self.run(f"jobs.iterators.clear()\n%uplift {'on' if arm == 'kit' else 'off'}")
        code = f"figures = jobs.train({job!r}, {arm!r}, {steps}, **{options})"
        figures: Figures = self.run(code, "figures | {'done': time.time()}")
        return figures | {"verdict_at": self.verdict_at}


@contextmanager
def new_kernel() -> Iterator[Kernel]:
    manager, client = start_new_kernel(cwd=Path(__file__).parent, stderr=subprocess.DEVNULL)
    try:
        kernel = Kernel(manager, client)
        kernel.run("import time")
        yield kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def change(after: Any, before: Any) -> tuple[float, float, float]:
    logs = np.log(after / before)
    means = np.random.default_rng(0).choice(logs, (5000, len(logs))).mean(axis=1)
    return tuple(np.expm1([logs.mean(), *np.quantile(means, [0.025, 0.975])]))


def against(low: float, high: float, target: float) -> str:
    return "met" if high <= target else "MISSED" if low > target else "within the noise"


def race(kernel: Kernel, job: str, rounds: int, seconds: float) -> None:
    for arm in ("kit", *OTHER_TOOLS):
        kernel.train(job, arm, 20, convert=True)
    steps = round(seconds / kernel.train(job, "off", 200)["step_s"])
    results: dict[str, list[Figures]] = {arm: [] for arm in ARMS + OTHER_TOOLS}
    for number in range(rounds):
        arms = ARMS + OTHER_TOOLS * (number < TOOL_ROUNDS)
        for arm in random.Random(number).sample(arms, len(arms)):
            results[arm].append(kernel.train(job, arm, steps, convert=True))

    def column(arm: str, name: str) -> Any:
        return np.array([figures.get(name, np.nan) for figures in results[arm]])

    off, again = column("off", "step_s"), column("off again", "step_s")
    step_s = float(np.median(off))
    print(f"\n{job}: {step_s * 1e3:.2f} ms a step, {steps:,} steps a turn, {rounds} rounds")
    for arm in ARMS[1:] + OTHER_TOOLS:
        turns, base = column(arm, "step_s"), off if arm == "off again" else np.sqrt(off * again)
        mean, low, high = change(turns, base[: len(turns)])
        verdict = f"  target {JOBS[job]:+.0%}: {against(low, high, JOBS[job])}" * (arm == "kit")
        print(f"  {arm:12} {mean:+7.1%} ({low:+.1%} to {high:+.1%}){verdict}")

    long_steps = round(SETTLED_S / step_s)
    settled = [kernel.train(job, "kit", long_steps, epochs=2) for _ in range(SETTLED_ROUNDS)]
    for when, turns in (("in the short turns", results["kit"]), ("once settled", settled)):
        names = sorted({name for figures in turns for name in figures if "thread" in name})
        shares = {name[7:]: np.mean([each.get(name, 0) for each in turns]) for name in names}
        parts = ", ".join(f"{name} {share:.2%}" for name, share in shares.items())
        share = sum(shares.values())
        print(
            f"  The kit's threads {when}: {share:.2%} of a core; target {THREADS_SHARE:.0%}: "
            f"{against(share, share, THREADS_SHARE)} ({parts})"
        )
    hooks(kernel, job, steps, step_s)
    if job != "loop":
        fit_calls(kernel, job)
    first_s = np.max(column("kit", "verdict_at") - column("kit", "start"))
    allowed_s = max(3.0, 30 * step_s)
    print(
        f"  Provisional verdict: after {first_s:.2f} s at the latest; target {allowed_s:.0f} s: "
        f"{'met' if first_s <= allowed_s else 'MISSED'}"
    )
    after_s = {arm: np.median(column(arm, "done") - column(arm, "end")) for arm in ("off", "kit")}
    final_s, xprof_s = after_s["kit"] - after_s["off"], np.nanmedian(column("profiler", "xprof_s"))
    print(
        f"  Final verdict: {final_s:.3f} s against XProf's {xprof_s:.2f} s, "
        f"{final_s / xprof_s:.1%}; target 10%: {'met' if final_s <= xprof_s / 10 else 'MISSED'}",
        flush=True,
    )


def hooks(kernel: Kernel, job: str, steps: int, step_s: float) -> None:
    """The median of several rounds with their range, and then the median of each hook."""
    kernel.run("%uplift off")

    def timed(*, is_empty: bool) -> pd.Series:
        code = f"spent = jobs.hook_time({job!r}, {steps}, is_empty={is_empty})"
        return pd.Series(kernel.run(code, "spent"))

    def net() -> pd.Series:
        """The timer's own cost counts only for the calls that met a hook."""
        real, empty = timed(is_empty=False), timed(is_empty=True)
        calls = {name: f"{name} calls" for name in real.index if empty.get(f"{name} calls")}
        return pd.Series({n: real[n] - empty[n] * real[c] / empty[c] for n, c in calls.items()})

    rounds = pd.DataFrame(net() for _ in range(HOOK_ROUNDS))
    low, hooks_s, high = rounds.sum(axis=1).quantile([0, 0.5, 1])
    each = rounds.median().sort_values(ascending=False) * 1e6
    parts = ", ".join(f"{name} {micros:.0f}" for name, micros in each[each >= 0.5].items())
    print(
        f"  Hooks: {hooks_s * 1e6:.0f} µs a step ({low * 1e6:.0f} to {high * 1e6:.0f}), "
        f"{hooks_s / step_s:.1%} of it; target {HOOKS_S * 1e6:.0f} µs at a 1 ms step: "
        f"{against(low, high, HOOKS_S)} ({parts})"
    )


def fit_calls(kernel: Kernel, job: str) -> None:
    """Cells of many short fits. The first opens the panel, and is left out."""

    def timed(arm: str) -> float:
        kernel.run(f"jobs.iterators.clear()\n%uplift {arm}")
        return float(kernel.run(f"seconds = jobs.time_fit_calls({job!r}, {FIT_CALLS})", "seconds"))

    orders = [("on", "off")[:: (-1) ** number] for number in range(FIT_CALL_ROUNDS)]
    rounds = pd.DataFrame({arm: timed(arm) for arm in order} for order in orders)
    low, added_s, high = (rounds.on - rounds.off).quantile([0.25, 0.5, 0.75])
    print(
        f"  Each call of `fit`: {added_s * 1e3:+.1f} ms (quartiles {low * 1e3:+.1f} and "
        f"{high * 1e3:+.1f}) on {rounds.off.median() * 1e3:.0f} ms; "
        f"target {FIT_CALL_S * 1e3:.0f} ms: {against(low, high, FIT_CALL_S)}"
    )


def idle(kernel: Kernel) -> None:
    used: dict[str, list[float]] = {"off": [], "kit": []}
    for arm in ("off", "kit", "kit", "off"):
        kernel.train("fit-1ms", arm, 50)
        kernel.run("jobs.iterators.clear()")
        time.sleep(1)
        before = sum(kernel.process.cpu_times()[:2])
        time.sleep(IDLE_S)
        used[arm].append((sum(kernel.process.cpu_times()[:2]) - before) / IDLE_S)
        if arm == "kit":
            threads = kernel.run("", "len(jobs.threads_cpu_s())")
    print(
        f"\nOutside training, the kernel takes {np.mean(used['kit']):.2%} of a core with the kit, "
        f"and {np.mean(used['off']):.2%} without. Threads of the kit: {threads}."
    )


def loading() -> None:
    def seconds(line: str) -> float:
        with new_kernel() as kernel:
            return float(kernel.run(f"start = time.time()\n{line}", "time.time() - start"))

    rounds = [
        (seconds("%load_ext uplift_nb"), seconds("import tensorflow")) for _ in range(LOAD_ROUNDS)
    ]
    kit_s, tensorflow_s = np.median(rounds, axis=0)
    print(
        f"%load_ext takes {kit_s:.2f} s and `import tensorflow` {tensorflow_s:.2f} s, each in a "
        f"new kernel: {kit_s / tensorflow_s:.1%}; target 10%: "
        f"{'met' if kit_s <= tensorflow_s / 10 else 'MISSED'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=2.5, help="of training in each turn")
    options = parser.parse_args()
    with new_kernel() as kernel:
        kernel.run("import overhead_jobs as jobs\n%load_ext uplift_nb")
        for job in options.jobs:
            race(kernel, job, options.rounds, options.seconds)
        idle(kernel)
    loading()


if __name__ == "__main__":
    main()
