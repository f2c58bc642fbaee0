"""Compares two ways to train, in two real kernels that run at the same time. It needs Linux.

A virtual machine's speed changes by a tenth from one second to the next, which hides a change of
1% between turns that follow each other. So the two kernels train side by side, each on one core,
and swap cores twenty times a second. Whatever a tool does on other threads then takes its time
from training too, as it does on a machine with no core to spare.
"""

import ast
import bisect
import itertools
import os
import random
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
from jupyter_client.manager import start_new_kernel

T = TypeVar("T")

CORES, SWAP_S = sorted(os.sched_getaffinity(0))[:2], 0.05
# glibc otherwise hands a large model's arrays back to the system in some turns and not in others,
# which moves a step's time by a fifth, with or without a tool. Only its first arena can be told to
# keep them, so all threads share that one.
KEEP_HEAP = {
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_ARENA_MAX": "1",
}
WIDTHS = range(16, 4096, 16)


class Kernel:
    def __init__(self, manager: Any, client: Any) -> None:
        self._client = client
        self.process = psutil.Process(manager.provisioner.pid)
        self.helpers: list[int] = []  # the ids of a tool's own processes, which share its core
        self.verdict_at = np.nan  # when the live panel first named a cause

    def run(self, code: str, expression: str = "0") -> Any:
        """The expression is evaluated after the cell has ended, and its verdict is shown."""
        self.verdict_at = np.nan
        answer = self._client.execute(code, user_expressions={"value": expression}, reply=True)
        self._read_outputs(answer["parent_header"]["msg_id"])
        reply = answer["content"]
        if reply["status"] != "ok":
            raise RuntimeError("\n".join(reply["traceback"]))
        return ast.literal_eval(reply["user_expressions"]["value"]["data"]["text/plain"])

    def _read_outputs(self, request: str) -> None:
        """Only once the cell has ended: decoding them meanwhile would take either kernel's core."""
        while message := self._client.get_iopub_msg():
            content, is_ours = message["content"], message["parent_header"].get("msg_id") == request
            if is_ours and content.get("execution_state") == "idle":
                return
            text = str(content) if is_ours and np.isnan(self.verdict_at) else ""
            if "live, provisional" in text and not re.search("Measuring|Cannot tell", text):
                self.verdict_at = message["header"]["date"].timestamp()

    def move_to(self, core: int) -> None:
        for pid in (self.process.pid, *self.helpers):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), {core})


@contextmanager
def new_kernel() -> Iterator[Kernel]:
    manager, client = start_new_kernel(
        cwd=Path(__file__).parent, env=os.environ | KEEP_HEAP, stderr=subprocess.DEVNULL
    )
    try:
        kernel = Kernel(manager, client)
        kernel.move_to(CORES[0])  # before a framework counts the cores
        kernel.run("import time")
        yield kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def run_together(kernels: Sequence[Kernel], turns: Sequence[Callable[[Kernel], T]]) -> list[T]:
    """Gives each of two kernels its turn."""
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(turn, kernel) for kernel, turn in zip(kernels, turns, strict=True)]
        for cores in itertools.cycle([CORES, CORES[::-1]]):
            # The one that moves first waits until the other has left, so neither always does.
            for kernel, core in random.sample(list(zip(kernels, cores, strict=True)), 2):
                kernel.move_to(core)
            if not wait(futures, SWAP_S).not_done:
                break
    return [future.result() for future in futures]


def cross_over(
    kernels: Sequence[Kernel], train: Callable[..., T], arm: str, rounds: int
) -> list[tuple[T, T]]:
    """Pairs of turns, under `arm` and with nothing on. One process may be quicker than its twin,
    so in each round they also swap roles."""
    turns = [partial(train, arm=arm), partial(train, arm="off")]
    orders = [kernels, kernels[::-1]] * rounds
    return [(on, off) for on, off in (run_together(order, turns) for order in orders)]


def find_width(kernels: Sequence[Kernel], time_step: Callable[..., float], step_s: float) -> int:
    """The widest model whose step is no longer than that. `time_step` takes a width and steps."""

    def time_width(width: int) -> float:
        def time_steps(steps: int) -> float:
            return min(run_together(kernels, [partial(time_step, width=width, steps=steps)] * 2))

        first_s = time_steps(5)
        return first_s if first_s > 5 * step_s else time_steps(round(0.5 / step_s))

    return WIDTHS[max(bisect.bisect(WIDTHS, step_s, key=time_width) - 1, 0)]


def describe_change(pairs: Sequence[tuple[float, float]], target: float | None = None) -> str:
    """The geometric mean over the rounds, with its 95% bootstrap interval."""
    logs = np.log([after / before for after, before in pairs]).reshape(-1, 2).mean(axis=1)
    means = np.random.default_rng(0).choice(logs, (5000, len(logs))).mean(axis=1)
    mean, low, high = np.expm1([logs.mean(), *np.quantile(means, [0.025, 0.975])])
    verdict = "" if target is None else f"  target {target:+.0%}: {against(low, high, target)}"
    return f"{mean:+7.1%} ({low:+.1%} to {high:+.1%}){verdict}"


def against(low: float, high: float, target: float) -> str:
    return "met" if high <= target else "MISSED" if low > target else "within the noise"
