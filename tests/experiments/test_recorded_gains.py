"""What an experiment takes from the recorded run, and what it gives back to the verdict."""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up import Clockwork

import uplift_nb
from uplift_nb._core.outcome import Outcome, Trial
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._experiments.recorded import calls_in_epoch, has_long_waits, in_whole_run


def epochs(first_wait_s, later_wait_s, count=6, **options):
    clock = Clockwork(**options)
    for clock.epoch in range(count):
        clock.train([first_wait_s, *[later_wait_s] * 19], 0.01)
    return clock.run()


def test_the_start_of_an_epoch_is_charged_only_where_it_recurs_and_matters():
    assert calls_in_epoch(epochs(0.2, 0.0)) == 20
    assert calls_in_epoch(epochs(0.01, 0.01)) is None
    assert calls_in_epoch(epochs(0.2, 0.0, count=1)) is None
    assert has_long_waits(epochs(0.2, 0.0)) and not has_long_waits(epochs(0.04, 0.04))


def test_a_pause_to_close_an_iterator_does_not_dilute_the_gain():
    run = Clockwork().train(0.04, [0.01] * 400).run()
    closing_s = np.where(np.arange(400) == 200, 10.0, 0.0)
    start_s = run.steps.start_s + np.cumsum(closing_s) - closing_s
    paused = replace(run, steps=replace(run.steps, closing_s=closing_s, start_s=start_s))
    plain, other = (in_whole_run([each], 5.0, with_host=False)[0] for each in (run, paused))
    assert other == pytest.approx(plain, rel=0.02) and plain == pytest.approx(5, rel=0.02)


@pytest.mark.parametrize(("name", "outcome"), [("train", "confirmed"), ("another", None)])
def test_an_experiment_holds_for_the_longer_runs_of_its_line(name, outcome):
    arm = Outcome(name="synthetic", speedup=4, low=3.8, high=4.2, verdict="faster")
    last = replace(
        epochs(0.03, 0.03, 2, name=name), trials=(Trial("synthetic-input", (arm,), True),)
    )
    assert judge([epochs(0.03, 0.03), last]).findings[0].outcome == outcome


@pytest.mark.slow
def test_a_wait_at_the_start_of_each_epoch_is_confirmed():
    def batches():
        time.sleep(0.25)
        yield from [torch.ones(32, 8) for _ in range(20)]

    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with uplift_nb.record():
        for _ in range(6):
            for batch in batches():
                loss = model(batch).mean()
                time.sleep(0.004)
                loss.backward()
                optimizer.step()
    result = uplift_nb.experiment("synthetic-input", budget_s=20)
    assert uplift_nb.diagnose().findings[0].outcome == "confirmed", result
