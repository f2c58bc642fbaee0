import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, sleep, thread_time

import pytest

from uplift_nb._recorder.scheduler import read_core_wait

pytestmark = pytest.mark.skipif(
    not os.path.exists("/proc/thread-self/schedstat"), reason="needs Linux's scheduler statistics"
)


def test_it_counts_the_time_that_a_rival_has_the_core_and_no_sleep():
    core = {min(os.sched_getaffinity(0))}

    def measure():
        os.sched_setaffinity(0, core)  # of this thread alone
        start, cpu_s, waited_s = perf_counter(), thread_time(), read_core_wait()
        sleep(0.1)
        while thread_time() - cpu_s < 0.1:
            pass
        return read_core_wait() - waited_s, perf_counter() - start

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            os.sched_setaffinity(rival.pid, core)
            with ThreadPoolExecutor(1) as pool:
                waited_s, elapsed_s = pool.submit(measure).result()
        finally:
            rival.kill()
    assert 0.02 < waited_s < elapsed_s - 0.19
