"""What an experiment takes from the recorded run, and what it gives back to the verdict."""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up import Clockwork

import uplift_nb
from uplift_nb._core.outcome import Outcome, Trial
from uplift_nb._core.past import as_past
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._experiments.recorded import (
    FirstPass,
    batches_in_epoch,
    has_slow_starts,
    in_whole_run,
    time_between_steps,
)


def epochs(first_wait_s, later_wait_s, count=6, **options):
    clock = Clockwork(**options)
    for clock.epoch in range(count):
        clock.train([first_wait_s, *[later_wait_s] * 19], 0.01)
    return clock.run()


def test_the_start_of_an_epoch_is_charged_only_where_it_recurs_and_matters():
    assert has_slow_starts(epochs(0.2, 0.0)) and batches_in_epoch(epochs(0.2, 0.0)) == 20
    assert not has_slow_starts(epochs(0.01, 0.01)) and not has_slow_starts(epochs(0.04, 0.04))
    once = epochs(0.2, 0.0, count=1)
    assert not has_slow_starts(once) and batches_in_epoch(once) is None
    unmarked = Clockwork().train([0.2, *[0.0] * 19] * 6, 0.01).run()
    assert has_slow_starts(unmarked) and batches_in_epoch(unmarked) is None


def test_an_epoch_whose_start_was_summarised_gives_no_length():
    run = epochs(0.2, 0.0, count=3)
    assert batches_in_epoch(cut_off_before(run, 17)) == 20
    assert batches_in_epoch(cut_off_before(run, 37)) is None


def cut_off_before(run, step):
    return replace(run, steps=run.steps.where(np.arange(60) >= step), past=as_past([run]))


def test_a_pause_to_close_an_iterator_does_not_dilute_the_gain():
    run = Clockwork().train(0.04, [0.01] * 400).run()
    closing_s = np.where(np.arange(400) == 200, 10.0, 0.0)
    start_s = run.steps.start_s + np.cumsum(closing_s) - closing_s
    paused = replace(run, steps=replace(run.steps, closing_s=closing_s, start_s=start_s))
    plain, other = (in_whole_run([each], 5.0, with_host=False)[0] for each in (run, paused))
    assert other == pytest.approx(plain, rel=0.02) and plain == pytest.approx(5, rel=0.02)


def test_leaving_out_a_callback_saves_its_time_after_a_step_that_compiled_too():
    run = Clockwork().train(0.0, 0.001, [*[0.0] * 19, 1.0] * 3).run()
    compiled = replace(run, steps=replace(run.steps, warmup=np.isin(np.arange(60), (0, 19))))
    assert in_whole_run([compiled], 100.0, with_host=True)[1] == pytest.approx(3.03, abs=0.01)


def test_what_follows_an_epoch_does_not_come_with_each_step():
    clock = Clockwork()
    for clock.epoch in range(3):
        clock.train(0.0, 0.001, [*[0.004] * 19, 1.0])
    assert time_between_steps([clock.run()]) == pytest.approx((3 * 19 - 1) * 0.004)


@pytest.mark.parametrize(
    ("batches", "is_shared", "cold_share"),
    [(None, False, 1 / 2), (None, True, 1 / 4), (30, True, 3 / 8), (1000, True, 1)],
)
def test_a_cache_gains_nothing_until_its_first_pass_has_ended(batches, is_shared, cold_share):
    first = Clockwork()
    for first.epoch in range(2):
        first.train(0.04, [0.01] * 20)
    second = Clockwork(time=first.time)
    second.origin = first.origin
    for second.epoch in range(2):
        second.train(0.04, [0.01] * 20)
    runs = [first.run(), second.run()]
    gain, _ = in_whole_run(runs, 5.0, with_host=False, first=FirstPass(1.0, batches, is_shared))
    assert 1 / gain == pytest.approx(cold_share + (1 - cold_share) / 5, abs=0.02)


@pytest.mark.parametrize(("name", "outcome"), [("train", "confirmed"), ("another", None)])
def test_an_experiment_holds_for_the_longer_runs_of_its_line(name, outcome):
    arm = Outcome(name="synthetic", speedup=4, low=3.8, high=4.2, verdict="faster")
    last = replace(
        epochs(0.03, 0.03, 2, name=name), trials=(Trial("synthetic-input", (arm,), True),)
    )
    assert judge([epochs(0.03, 0.03), last]).findings[0].outcome == outcome


def train_on_slow_starts(load_s):
    def batches():
        time.sleep(0.25)
        for _ in range(20):
            time.sleep(load_s)
            yield torch.ones(32, 8)

    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with uplift_nb.record():
        for _ in range(6):
            for batch in batches():
                loss = model(batch).mean()
                time.sleep(0.004)
                loss.backward()
                optimizer.step()
    return model, optimizer


@pytest.mark.slow
def test_prefetching_is_not_credited_with_the_start_of_each_epoch():
    kept = train_on_slow_starts(0.004)
    result = uplift_nb.experiment("prefetch", values=[2], budget_s=20)
    # The other steps take half as long, and the start takes 60% of an epoch.
    assert kept and 1 < result._outcomes[1].speedup < 1.5, result


@pytest.mark.slow
def test_more_workers_are_charged_with_stopping_after_each_epoch():
    import keras

    class Rows(keras.utils.PyDataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            time.sleep(0.01)
            return np.ones((8, 4), "float32"), np.ones((8, 1), "float32")

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with uplift_nb.record():
        model.fit(Rows(), epochs=10, verbose=0)
    result = uplift_nb.experiment("parallelism", values=[4], budget_s=20)
    assert result._outcomes[1].verdict == "slower", result


@pytest.mark.slow
def test_a_wait_at_the_start_of_each_epoch_is_confirmed():
    kept = train_on_slow_starts(0)
    result = uplift_nb.experiment("synthetic-input", budget_s=20)
    assert kept and uplift_nb.diagnose().findings[0].outcome == "confirmed", result


@pytest.mark.slow
def test_a_gain_is_a_range_where_validation_may_share_it():
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.ones((8000, 4), "float32")
    with uplift_nb.record():
        model.fit(x, x[:, :1], batch_size=8, epochs=2, validation_split=0.3, verbose=0)
    result = uplift_nb.experiment("batch-size", values=[128], budget_s=20)
    whole = result._whole_gain
    assert 1.3 * whole.speedup < whole.most <= max(result._outcomes[1].speedup, 16.01)
    assert "if validation " in " ".join(str(result).split())


@pytest.mark.slow
def test_a_larger_batch_is_credited_with_fewer_calls_of_a_callback():
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.ones((4000, 4), "float32")
    logger = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: time.sleep(0.003))
    with uplift_nb.record():
        model.fit(x, x[:, :1], batch_size=8, callbacks=[logger], verbose=0)
    result = uplift_nb.experiment("batch-size", values=[64], budget_s=20)
    assert result._whole_gain.speedup < 2 and 4 < result._whole_gain.most < 10
    assert "if the code between steps gains too" in " ".join(str(result).split())
