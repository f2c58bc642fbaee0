"""A thread that keeps training from the GIL is named, and one that works without it is not."""

import os
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from naming import is_named

import uplift_nb

pytestmark = pytest.mark.skipif(
    not os.path.exists("/proc/thread-self/schedstat"), reason="needs Linux's scheduler statistics"
)


def poll(done):
    while not done.is_set():
        pass


def compress(done):
    noise = os.urandom(4_000_000)
    while not done.is_set():
        zlib.compress(noise)


def diagnose_beside(work):
    done, until = threading.Event(), time.perf_counter() + 3
    with ThreadPoolExecutor(1) as pool, uplift_nb.record() as recorder:
        pool.submit(work, done)
        while time.perf_counter() < until:
            with uplift_nb.step():
                for _ in range(10):
                    time.sleep(0.0005)
        done.set()
    return uplift_nb.diagnose(recorder.snapshot())


def test_a_thread_that_polls():
    report = diagnose_beside(poll)
    [finding] = [each for each in report.findings if each.id == "rival-thread"]
    assert is_named(finding, poll) and finding.cause == "host"


@pytest.mark.slow
def test_a_thread_that_computes_without_the_gil():
    assert "rival-thread" not in [each.id for each in diagnose_beside(compress).findings]
