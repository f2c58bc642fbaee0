"""Serves the latest steps' figures to Prometheus. They are worked out only when it asks."""

import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import isfinite
from time import perf_counter, sleep, time
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import numpy as np
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from uplift_nb._core.address import parse_address
from uplift_nb._core.cluster import this_worker
from uplift_nb._core.measurements import Run, Steps
from uplift_nb._core.summary import known_mean, slowest_stage_s, summarise
from uplift_nb._monitoring import exposed_names as names
from uplift_nb._recorder.faults import Faults

# The figures are means over this long, or over this many steps if those take longer.
WINDOW_S, FEWEST_STEPS = 30.0, 10
# A scrape holds the GIL, so the next one waits this many times as long as it took.
REST_FACTOR, LONGEST_REST_S = 50, 1.0
CLIENT_TIMEOUT_S = 10.0

_servers: set[WSGIServer] = set()


@contextmanager
def exposed(address: object, latest: Callable[[], Run | None], faults: Faults) -> Iterator[None]:
    host, port = parse_address(address)
    try:
        server, thread = _start_server(host, port, _Collector(latest, faults))
    except (OSError, UnicodeError, RuntimeError) as error:
        server, reason = None, getattr(error, "strerror", None) or error
        with suppress(Exception):
            print(
                f"uplift_nb: cannot serve Prometheus on port {port} of {host} ({reason}). "
                "Training goes on.",
                file=sys.stderr,
            )
    try:
        yield
    finally:
        if server in _servers:
            server.shutdown()
            server.server_close()
            thread.join()
            _servers.remove(server)


def _start_server(host: str, port: int, collector: "_Collector") -> tuple[Any, threading.Thread]:
    registry = CollectorRegistry()
    registry.register(collector)
    # IPv4 first: a target of 127.0.0.1 must reach a server on "localhost".
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    server, thread = start_http_server(port, address[0], registry)
    server.RequestHandlerClass, thread.name = _QuietHandler, "uplift-exporter"
    _servers.add(server)
    return server, thread


def _close_servers_in_child() -> None:
    """A loader's forked worker would otherwise hold the port, and answer nobody."""
    while _servers:
        _servers.pop().socket.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_servers_in_child)


class _QuietHandler(WSGIRequestHandler):
    """Hangs up on a silent client, and prints nothing into the user's training."""

    timeout = CLIENT_TIMEOUT_S

    def handle(self) -> None:
        with suppress(Exception):
            super().handle()

    def log_message(self, *_: Any, **__: Any) -> None:
        pass


class _Collector:
    def __init__(self, latest: Callable[[], Run | None], faults: Faults) -> None:
        self._latest = latest
        self._faults = faults
        self._turn = threading.Lock()
        self._due = 0.0

    def collect(self) -> list[Any]:
        with self._turn:
            sleep(max(self._due - perf_counter(), 0))
            began = perf_counter()
            found = self._faults.guard("serving Prometheus", lambda: [*families(self._latest())])
            ended = perf_counter()
            self._due = ended + min(REST_FACTOR * (ended - began), LONGEST_REST_S)
        return found or []


def families(run: Run | None) -> Iterator[Any]:
    """A figure that is unknown is left out."""
    worker = run.worker if run else this_worker()
    identity = {"host": run.setting.host if run else socket.gethostname()}
    if worker:
        identity |= {"worker": worker.name, "workers": str(worker.count)}
    info = GaugeMetricFamily(names.INFO, "Which process this is.", labels=list(identity))
    info.add_metric(list(identity.values()), 1)
    yield info
    yield CounterMetricFamily(names.STEPS, "Steps of the latest run.", run.step_count if run else 0)
    if not (run and len(run.steps)):
        return

    steps = _recent(run.steps)
    ended_s = run.setting.unix_s + run.steps.start_s[-1] + run.steps.duration_s[-1]
    for name, text, value in (
        (names.AGE, "Time since the last step ended.", np.maximum(time() - ended_s, 0)),
        (names.STEP, "Mean length of the latest steps.", known_mean(steps.duration_s)),
        (names.STAGE, "The slowest input stage's time for a batch.", slowest_stage_s(run.stages)),
        (names.RATE, "Throughput of the latest steps.", summarise(steps).examples_per_s),
    ):
        if isfinite(value):
            yield GaugeMetricFamily(name, text, value)

    parts = GaugeMetricFamily(names.PARTS, "Mean parts of the latest steps.", labels=["part"])
    sync_s = known_mean(steps.sync_s)
    for part, value in {
        "input_wait": known_mean(steps.input_wait_s),
        "compute": np.maximum(known_mean(steps.compute_s) - np.nan_to_num(sync_s), 0),
        "host": known_mean(steps.host_s),
        "sync": sync_s,
    }.items():
        if isfinite(value):
            parts.add_metric([part], value)
    yield parts


def _recent(steps: Steps) -> Steps:
    steps = steps.where(~steps.warmup)
    is_recent = steps.start_s >= steps.start_s.max(initial=-np.inf) - WINDOW_S
    is_recent[-FEWEST_STEPS:] = True
    return steps.where(is_recent)
