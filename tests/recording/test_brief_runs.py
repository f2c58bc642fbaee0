"""A loop of brief runs does not start the samplers for each, and still has device figures."""

from dataclasses import replace
from itertools import pairwise

import made_up
import numpy as np
import pytest

from uplift_nb._core.hardware import Device
from uplift_nb._core.source import Source
from uplift_nb._core.windows import join_runs
from uplift_nb._recorder import active
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.sampling import Sampling
from uplift_nb._recorder.session import Session


@pytest.fixture
def sampled_at(monkeypatch):
    """Gives the times at which samplers start, for runs that begin and end at these times."""
    now, opened = [0.0], []
    monkeypatch.setattr(active, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Sampling, "open", lambda *_: opened.append(now[0]))

    def run_between(times):
        session = Session({"host": lambda unavailable: []})
        for now[0], end in pairwise(times):
            run = active.ActiveRun(RunLog("fit", Source()), session.faults, {})
            session._start_run(run, None)
            now[0] = end
            run.open_samplers_unless_brief()
            run.close(None)
        return opened

    return run_between


def test_one_brief_run_in_each_half_second_is_sampled(sampled_at):
    assert sampled_at(np.arange(20) / 16) == [0, 0.5, 1]


def test_a_run_that_proves_longer_is_sampled_from_then_on_and_so_is_the_next(sampled_at):
    assert sampled_at([0, 0.05, 0.25, 0.3]) == [0, 0.25, 0.25]


def test_pooled_runs_have_the_latest_device_samples():
    run = made_up.Clockwork().train(0.0, [0.01] * 3).run()
    cpu = Device("cpu", "cpu", np.ones(1), np.ones(1), {"utilization": np.ones(1)})
    pooled = join_runs([run, replace(run, devices=(cpu,), cores=4), run])
    assert pooled.devices[0] is cpu
    assert pooled.cores == 4
