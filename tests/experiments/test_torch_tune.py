"""`tune`, and the experiments on a DataLoader's settings."""

import pytest
import torch
from torch.utils.data import DataLoader
from torch_learners import Learner, OwnGenerator, Slow, Stream, bits, jitter

import uplift_nb
from uplift_nb._frameworks.torch.experiments.loader_data import Settings
from uplift_nb._frameworks.torch.experiments.loader_fix import write_code


def words(result):
    return " ".join(str(result).split())


def two_epochs(loader):
    torch.manual_seed(3)
    return bits([list(loader), list(loader), torch.rand(3)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Slow(9), 2, shuffle=True, drop_last=True),
        lambda: DataLoader(Slow(9), batch_sampler=[[3, 1], [2]], collate_fn=len),
        lambda: DataLoader(Slow(3), batch_size=None, num_workers=2, timeout=60),
        lambda: DataLoader(Stream(), 150, num_workers=1, prefetch_factor=3),
    ],
)
def test_the_code_and_the_tuned_loader_give_the_same_batches(make):
    loader = make()
    settings = Settings.of(loader).with_workers(int(not loader.num_workers))
    names = {"loader": loader}
    exec(write_code(loader, settings, names), names)
    assert Settings.of(names["loader"]) == settings
    assert two_epochs(loader) == two_epochs(names["loader"]) == two_epochs(settings.apply(loader))


@pytest.mark.slow
def test_a_waiting_dataset_gets_workers_and_a_seeded_run_keeps_its_batches():
    torch.manual_seed(0)
    loader = DataLoader(Slow(96, read_s=0.005), 8, shuffle=True, drop_last=True)
    learner = Learner(0.02)
    before = learner.state()
    tuning = uplift_nb.tune(learner.step, loader, budget_s=25)
    assert learner.state() == before
    assert type(tuning.dataset) is DataLoader
    assert (loader.num_workers, tuning.dataset.num_workers > 0) == (0, True), tuning
    assert not tuning.dataset.persistent_workers  # they would shuffle the second epoch otherwise

    names = {"loader": loader}
    exec(tuning.code, names)
    assert names["loader"].num_workers == tuning.dataset.num_workers
    assert two_epochs(loader) == two_epochs(tuning.dataset) == two_epochs(names["loader"])


@pytest.mark.slow
def test_workers_that_start_anew_in_every_short_epoch_are_kept():
    def start(worker):
        import time

        time.sleep(0.2)

    torch.seed()
    loader = DataLoader(Slow(48), 8, num_workers=2, worker_init_fn=start)
    tuned = uplift_nb.tune(Learner(0.005, dropout=0).step, loader, budget_s=25).dataset
    assert tuned.persistent_workers or not tuned.num_workers


@pytest.mark.slow
def test_a_stream_is_never_read_twice():
    loader = DataLoader(Stream(read_s=0.003), 8)
    tuning = uplift_nb.tune(Learner(0.012).step, loader, budget_s=25)
    assert tuning.dataset.num_workers == 1
    assert bits(list(tuning.dataset)) == bits(list(loader))
    assert "each worker would repeat all of it" in words(tuning)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (OwnGenerator(read_s=0.004), "copy of the random generator `rng`"),
        (Slow(read_s=0.004, transform=jitter), "your program sets a seed"),
    ],
)
def test_random_draws_are_neither_repeated_nor_changed(dataset, reason):
    torch.manual_seed(0)
    loader = DataLoader(dataset, 8)
    tuning = uplift_nb.tune(Learner(0.008).step, loader, budget_s=15)
    assert tuning.dataset is loader
    assert tuning.diff is None
    assert "One question" in words(tuning)
    assert reason in words(tuning)


@pytest.mark.slow
def test_a_question_is_answered_with_pure():
    seen = {}

    def remember(x):
        return seen.setdefault(float(x[0]), x)

    step, loader = Learner(0.008).step, DataLoader(Slow(read_s=0.004, transform=remember), 8)
    assert 'tune(pure=["remember"])' in words(uplift_nb.tune(step, loader, budget_s=15))
    assert uplift_nb.tune(step, loader, budget_s=20, pure=["remember"]).dataset.num_workers > 1
    assert not seen
    with pytest.raises(uplift_nb.UpliftError, match="no function or class `forget`"):
        uplift_nb.tune(step, loader, pure=["forget"])


@pytest.mark.slow
def test_a_loader_that_keeps_up_stays():
    loader = DataLoader(Slow(), 8)
    assert uplift_nb.tune(Learner(0.03).step, loader, budget_s=15).dataset is loader


@pytest.mark.slow
def test_the_experiments_say_what_to_pass_and_what_it_would_change():
    def run(name, dataset, values):
        step, loader = Learner(0.015).step, DataLoader(dataset, 8)
        return words(uplift_nb.experiment(name, step, loader, values=values, budget_s=12))

    assert "give the DataLoader `num_workers=2`" in run("parallelism", Slow(read_s=0.004), [2])
    assert "each worker would repeat all of it" in run("parallelism", Stream(0.004), [2])
    assert "`num_workers=1, prefetch_factor=4`" in run("prefetch", Slow(read_s=0.002), [4])
