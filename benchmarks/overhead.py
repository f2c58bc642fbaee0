"""Measures what watching costs in a real kernel, beside the profiler and TensorBoard.

    python benchmarks/overhead.py [--rounds N] [--seconds S] [JOB...]

Each model is first made as wide as it takes for the step time in its job's name, on this machine.
`kernels.py` has the method. It needs the extra `test`, for xprof and tensorboard.
"""

import argparse
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from kernels import WIDTHS, Kernel, against, cross_over, describe_change, find_width, new_kernel

# The step's seconds, unless the input sets them, and the target.
JOBS = {
    "fit-1ms": (1e-3, 0.02),
    "fit-20ms": (20e-3, 0.01),
    "input-bound": (None, 0.01),
    "loop": (1e-3, 0.02),
}
OTHER_TOOLS = ("profiler", "tensorboard")
TOOL_ROUNDS, HOOK_ROUNDS, LOAD_ROUNDS, IDLE_S = 2, 5, 3, 3.0
HOOKS_S, THREADS_SHARE, FIT_CALL_S = 10e-6, 0.01, 2e-3
# The kit samples and repaints most while a run is young.
SETTLED_S, SETTLED_ROUNDS = 10.0, 1
FIT_CALLS, FIT_CALL_ROUNDS = 20, 10

Figures = dict[str, float]


def train(kernel: Kernel, arm: str, job: str, steps: int, **options: object) -> Figures:
    kernel.run(f"jobs.iterators.clear()\n%uplift {'on' if arm == 'kit' else 'off'}")
    code = f"figures = jobs.train({job!r}, {arm!r}, {steps}, **{options})"
    figures: Figures = kernel.run(code, "figures | {'done': time.time()}")
    return figures | {"verdict_at": kernel.verdict_at}


def set_up(kernels: Sequence[Kernel], job: str) -> float:
    """Gives the step's seconds."""

    def time_step(kernel: Kernel, width: int, steps: int) -> float:
        kernel.run(f"jobs.build({width})")
        return train(kernel, "off", job, steps)["step_s"]

    step_s = JOBS[job][0]
    width = find_width(kernels, time_step, step_s) if step_s else WIDTHS[0]
    for kernel in kernels:
        found_s = time_step(kernel, width, round(0.5 / step_s) if step_s else 50)
        train(kernel, "kit", job, 20)
    return found_s


def race(kernels: Sequence[Kernel], job: str, options: argparse.Namespace) -> None:
    def step_times(pairs: list[tuple[Figures, Figures]]) -> list[tuple[float, float]]:
        return [(on["step_s"], off["step_s"]) for on, off in pairs]

    steps, rounds = round(options.seconds / set_up(kernels, job)), options.rounds
    turn = partial(train, job=job, steps=steps)
    pairs = cross_over(kernels, turn, "kit", rounds)
    kit, off = (pd.DataFrame(list(turns)) for turns in zip(*pairs, strict=True))
    step_s = off.step_s.median()
    print(f"\n{job}: {step_s * 1e3:.2f} ms a step, {steps:,} steps a turn, {rounds} rounds")
    print(f"  {'kit':12}{describe_change(step_times(pairs), JOBS[job][1])}", flush=True)
    threads("in the short turns", kit)
    if options.kit_only:
        return
    for arm, count in {
        "off": max(rounds // 3, 2),
        **dict.fromkeys(OTHER_TOOLS, TOOL_ROUNDS),
    }.items():
        print(f"  {arm:12}{describe_change(step_times(cross_over(kernels, turn, arm, count)))}")

    kernel, long_steps = kernels[0], round(SETTLED_S / step_s)
    settled = [train(kernel, "kit", job, long_steps, epochs=2) for _ in range(SETTLED_ROUNDS)]
    threads("once settled", pd.DataFrame(settled))
    hooks(kernel, job, steps, step_s)
    if job != "loop":
        fit_calls(kernel, job)
    first_s, allowed_s = (kit.verdict_at - kit.start).max(skipna=False), max(3.0, 30 * step_s)
    print(
        f"  Provisional verdict: after {first_s:.2f} s at the latest; target {allowed_s:.0f} s: "
        f"{'met' if first_s <= allowed_s else 'MISSED'}"
    )
    final_s = (kit.done - kit.returned).median() - (off.done - off.returned).median()
    xprof_s = train(kernel, "profiler", job, steps, convert=True)["xprof_s"]
    print(
        f"  Final verdict: {final_s:.3f} s against XProf's {xprof_s:.2f} s, "
        f"{final_s / xprof_s:.1%}; target 10%: {'met' if final_s <= xprof_s / 10 else 'MISSED'}",
        flush=True,
    )


def threads(when: str, turns: pd.DataFrame) -> None:
    shares = turns.filter(like="thread ").fillna(0).mean().sort_index()
    parts = ", ".join(f"{name[7:]} {share:.2%}" for name, share in shares.items())
    print(
        f"  The kit's threads {when}: {shares.sum():.2%} of a core; target {THREADS_SHARE:.0%}: "
        f"{against(shares.sum(), shares.sum(), THREADS_SHARE)} ({parts})",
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
        train(kernel, arm, "fit-1ms", 50)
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
    parser.add_argument("--rounds", type=int, default=18)
    parser.add_argument("--seconds", type=float, default=2.5, help="of training in each turn")
    parser.add_argument("--kit-only", action="store_true", help="no other tool, and no parts")
    options = parser.parse_args()
    with new_kernel() as first, new_kernel() as second:
        for kernel in (first, second):
            kernel.run("import overhead_jobs as jobs\n%load_ext uplift_nb")
        for job in options.jobs:
            race([first, second], job, options)
        if options.kit_only:
            return
        idle(first)
    loading()


if __name__ == "__main__":
    main()
