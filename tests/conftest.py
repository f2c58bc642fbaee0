import gc
import os
import threading

import pytest
from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the jobs' timings are planned for a CPU

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

collectors = set()  # the threads that are collecting garbage
gc.callbacks.append(
    lambda phase, _: (collectors.add if phase == "start" else collectors.discard)(
        threading.get_ident()
    )
)


@pytest.fixture(autouse=True)
def overlooks_other_work_on_the_cores(monkeypatch):
    """On a busy machine that is a true finding, in any test. Its own test undoes this."""
    from uplift_nb._diagnosis import contention

    monkeypatch.setattr(contention, "FOREIGN_CORES", float("inf"))


@pytest.fixture(autouse=True)
def leaves_nothing_running():
    yield
    from uplift_nb._api import process

    assert not process.hub.recorders
    # Any thread may have to free an earlier test's iterator, which can take TensorFlow a minute.
    for thread in threading.enumerate():
        if thread.name.startswith("uplift-") and thread.ident in collectors:
            thread.join(300)
    assert not [t.name for t in threading.enumerate() if t.name.startswith("uplift-")]
