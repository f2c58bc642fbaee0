import gc
import os
import signal
import sys
import threading
from collections import OrderedDict
from itertools import filterfalse

import pytest
from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the jobs' timings are planned for a CPU

# A background shell ignores SIGINT, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

SLOW_TIMEOUT_S = 1200

# With three frameworks loaded, a full collection takes most of a second out of whichever job
# happens to run. So there is one only where `gc.collect()` asks for it.
gc.set_threshold(*gc.get_threshold()[:2], 10**9)

# The collector's latest phase stands last. A callback written in Python would be sampled as a line
# of the user's code.
gc_phases = OrderedDict.fromkeys(["start", "stop"])
gc.callbacks.append(gc_phases.move_to_end)


@pytest.fixture(autouse=True)
def overlooks_other_work_on_the_cores(request, monkeypatch):
    """On a busy machine that is a true finding, and would displace the one that a test plants.

    Recordings, and tests that expect no alarm or this one, are judged by all the shipped rules.
    """
    from uplift_nb._diagnosis import contention

    if not any(map(request.node.get_closest_marker, ("replayed", "all_rules"))):
        monkeypatch.setattr(contention, "FOREIGN_CORES", float("inf"))


@pytest.fixture(autouse=True)
def is_a_program_of_its_own(request, monkeypatch):
    """The purity analysis reads all of the user's modules. Other test files are not among them."""
    from uplift_nb._experiments.purity import constants

    def is_another_test(path):
        return os.path.basename(path).startswith("test_") and path != str(request.path)

    find = constants._users_files
    monkeypatch.setattr(
        constants, "_users_files", lambda count: [*filterfalse(is_another_test, find(count))]
    )


@pytest.fixture(autouse=True)
def starts_without_a_global_seed():
    """One that an earlier test has set would change which rewrites keep a pipeline's data."""
    if tf := sys.modules.get("tensorflow"):
        tf.random.set_seed(None)


@pytest.fixture(autouse=True)
def leaves_nothing_running():
    yield
    from uplift_nb._api import process

    assert not process.session.recorders
    # Any thread may have to free an earlier test's iterator, which can take TensorFlow a minute.
    for thread in threading.enumerate():
        if thread.name.startswith("uplift-") and list(gc_phases)[-1] == "start":
            thread.join(300)
    assert not [t.name for t in threading.enumerate() if t.name.startswith("uplift-")]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.timeout(SLOW_TIMEOUT_S))
