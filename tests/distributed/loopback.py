"""Starts workers on this machine, and leaves none behind."""

import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

JOBS = str(Path(__file__).with_name("strategy_jobs.py"))
TIMEOUT_S = 300


class Result(NamedTuple):
    runs: list  # of all workers
    digests: tuple  # of each one's weights
    answers: dict  # of the first one's experiments


def _addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


@contextlib.contextmanager
def started(count, arguments, logs):
    """A `count` of 1 is a process with no `TF_CONFIG`."""
    cluster, workers = {"worker": _addresses(count)}, []
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    try:
        for index in range(count):
            if count > 1:
                task = {"type": "worker", "index": index}
                environment["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
            with open(logs / f"worker-{index}.log", "w") as log:
                command = [sys.executable, *map(str, arguments)]
                workers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def trained(count, jobs, folder):
    """The `Result` of each job."""
    with started(count, [JOBS, folder, json.dumps(jobs)], folder) as workers:
        for index, worker in enumerate(workers):
            worker.wait(TIMEOUT_S)
            log = (folder / f"worker-{index}.log").read_text()
            assert (folder / f"{[*jobs][-1]}-{index}.pickle").exists(), log[-4000:]
            assert "internal error" not in log, log[-4000:]
    results = {}
    for name in jobs:
        saved = [pickle.loads((folder / f"{name}-{i}.pickle").read_bytes()) for i in range(count)]
        runs, digests, answers = zip(*saved, strict=True)
        results[name] = Result([run for own in runs for run in own], digests, answers[0])
    return results


def wait_for(log, words):
    deadline = time.monotonic() + TIMEOUT_S
    while words not in log.read_text():
        assert time.monotonic() < deadline, log.read_text()[-4000:]
        time.sleep(0.2)
