"""Measures what watching costs PyTorch and JAX loops in a real kernel, with the live panel on.

    python benchmarks/overhead_loops.py [--traceml FOLDER] [--rounds N] [--seconds S] [JOB...]

Each model is first made as wide as it takes for the step time in its job's name, on this machine.
`kernels.py` has the method. traceml cannot be taken off, so it has a third kernel. Its aggregator
shares that kernel's core, as the kit's threads do, and it draws nothing. See `traceml_peer.py`.
"""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import traceml_peer
from kernels import Kernel, cross_over, describe_change, find_width, new_kernel, run_together

JOBS = ("torch-1ms", "torch-20ms", "jax-1ms", "jax-20ms")
SIZES = {"1ms": (1e-3, 0.02), "20ms": (20e-3, 0.01)}  # the step's seconds, and the target
WARM_UP_STEPS = 50


def build(kernel: Kernel, framework: str, width: int) -> None:
    kernel.run(f"import overhead_loops_jobs as jobs\nloop = jobs.LOOPS[{framework!r}]({width})")


def train(kernel: Kernel, arm: str, steps: int) -> float:
    """Gives the seconds for each step."""
    if arm == "traceml":
        return float(kernel.run(f"s = jobs.time_step(loop, {steps}, traceml.trace_step)", "s"))
    kernel.run(f"%uplift {'on' if arm == 'kit' else 'off'}")
    step_s = kernel.run(f"step_s = jobs.time_step(loop, {steps})", "step_s")
    if arm == "kit" and (seen := kernel.run("", "len(uplift_nb.current().steps)")) < steps:
        raise RuntimeError(f"The kit recorded {seen} of {steps} steps.")
    return float(step_s)


def race(kernels: Sequence[Kernel], job: str, options: argparse.Namespace) -> None:
    framework, size = job.split("-")
    step_s, target = SIZES[size]

    def time_step(kernel: Kernel, width: int, steps: int) -> float:
        build(kernel, framework, width)
        return train(kernel, "off", steps)

    width = find_width(kernels, time_step, step_s)
    for kernel in kernels:
        step_s = time_step(kernel, width, round(0.5 / step_s))
        train(kernel, "kit", WARM_UP_STEPS)
    steps = round(options.seconds / step_s)
    turn = partial(train, steps=steps)
    pairs = cross_over(kernels, turn, "kit", options.rounds)
    step_s = np.median([off for _, off in pairs])
    print(f"\n{job}: {step_s * 1e3:.2f} ms a step, {steps:,} steps a turn, {options.rounds} rounds")
    print(f"  {'kit':20}{describe_change(pairs, target)}", flush=True)
    if fewer := options.rounds // 3:
        print(f"  {'off again':20}{describe_change(cross_over(kernels, turn, 'off', fewer))}")
    if options.traceml and framework == "torch":
        race_traceml(kernels, options.traceml, width, steps, max(fewer, 2))


def race_traceml(
    kernels: Sequence[Kernel], installed_in: Path, width: int, steps: int, rounds: int
) -> None:
    with (
        tempfile.TemporaryDirectory() as logs,
        traceml_peer.serve(installed_in, Path(logs)) as (connect, aggregator),
        new_kernel() as peer,
    ):
        build(peer, "torch", width)
        peer.helpers.append(aggregator)
        peer.run(f"{connect}traceml.init()")
        train(peer, "traceml", WARM_UP_STEPS)

        def time_pairs(arm: str) -> list[list[float]]:
            turns = [partial(train, arm=each, steps=steps) for each in (arm, "traceml")]
            return [run_together([own, peer], turns) for own in list(kernels) * rounds]

        print(f"  {'traceml':20}{describe_change([pair[::-1] for pair in time_pairs('off')])}")
        print(f"  {'kit against traceml':20}{describe_change(time_pairs('kit'), 0)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--traceml", type=Path, metavar="FOLDER", help="where it is installed")
    parser.add_argument("--rounds", type=int, default=18)
    parser.add_argument("--seconds", type=float, default=2.5, help="of training in each turn")
    options = parser.parse_args()
    for job in options.jobs:
        with new_kernel() as first, new_kernel() as second:
            for kernel in (first, second):
                kernel.run("%load_ext uplift_nb\nimport uplift_nb")
            race([first, second], job, options)


if __name__ == "__main__":
    main()
