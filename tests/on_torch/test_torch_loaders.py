"""A DataLoader's slow part is named with its line, in this process and in workers."""

import itertools
import random
import sys
import time
import traceback

import pandas as pd
import pytest
import torch
import torch_jobs
from torch.utils.data import DataLoader, IterableDataset, Sampler, Subset, WeightedRandomSampler
from torch_jobs import (
    Blur,
    Rows,
    connect,
    line_of,
    only_run,
    pad,
    stepper,
    table,
    top_finding,
    train,
)

import uplift_nb
from uplift_nb._core.observations import CodeProfile
from uplift_nb._core.source import frames_from
from uplift_nb._diagnosis.lines import hottest
from uplift_nb._experiments.purity.workers import risks_in_workers
from uplift_nb._frameworks.torch.loader_stages import LoaderStages
from uplift_nb._recorder.tracing import may_trace

FAULTS = {
    "Rows": ({"dataset": Subset(Rows(80, 0.008), range(80))}, "reading"),
    "Blur": ({"dataset": Rows(80, transform=Blur())}, "blurring"),
    "pad": ({"dataset": Rows(80), "collate_fn": pad}, "padding"),
}


@pytest.mark.parametrize("start", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", FAULTS)
def test_the_slow_part_is_named_with_its_line(function, start):
    options, words = FAULTS[function]
    loader = DataLoader(
        **options, batch_size=4, num_workers=1 if start else 0, multiprocessing_context=start
    )
    finding = top_finding("input", train, loader, 0.001)
    is_nameless = function == "Blur" and sys.version_info < (3, 11)  # stacks have no classes there
    assert (finding.id, finding.function) == ("slow-stage", "__call__" if is_nameless else function)
    assert words in line_of(finding, torch_jobs)
    assert "PyDataset" not in finding.fix


def hold_the_gil(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


class InPython(Rows):
    def __getitem__(self, index):
        hold_the_gil(0.001)
        return 0.5, 0.5


def release_the_gil(rows):
    time.sleep(1e-5)
    return torch.ones(4, torch_jobs.WIDTH), torch.ones(4, 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_holds_the_gil_is_not_laid_to_the_call_that_lets_go(workers):
    loader = DataLoader(InPython(400), 4, num_workers=workers, collate_fn=release_the_gil)
    stages = {stage.kind: stage.per_batch_s for stage in only_run(train, loader, 0).stages}
    assert max(stages["dataset"], stages["transform"]) > max(stages["collate"], 0.0019)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_timed_fetch_leaves_its_iterator_as_it_was(workers):
    def names(batches):
        next(batches)
        fetcher = getattr(batches, "_dataset_fetcher", batches)
        assert getattr(fetcher, "collate_fn", pad) is pad
        return set(vars(batches)), set(vars(fetcher))

    loader = DataLoader(Rows(8), 4, num_workers=workers, sampler=Choosy(), collate_fn=pad)
    alone = names(iter(loader))
    with uplift_nb.record():
        assert names(iter(loader)) == alone


class Customers(Rows):
    frame = pd.DataFrame(torch.rand(256, torch_jobs.WIDTH).numpy()).astype({0: "int8"})

    def __getitem__(self, index):
        row = self.frame.iloc[index % 256]
        return torch.tensor(row.to_numpy()), torch.ones(1)


@pytest.mark.slow  # a loader that has to share its core is left to the samples
@pytest.mark.skipif(not may_trace(), reason="Python 3.10, a debugger or coverage")
def test_a_lookup_in_pandas_is_named_though_no_sample_lands_in_it():
    finding = top_finding("input", train, DataLoader(Customers(192 * 250), 192), 0.001)
    # The next line's calls into PyTorch can come out as long, and then both lines are named.
    lookup = Customers.__getitem__.__code__.co_firstlineno + 1
    assert (
        finding.line == lookup or f"line {lookup}." in finding.fix
    ) and "to_numpy" in finding.fix


def test_a_dataset_that_does_the_same_work_for_every_example():
    class Everything(Rows):
        def __getitem__(self, index):
            row = torch.linalg.inv(torch.eye(300))[index % 300, : torch_jobs.WIDTH]
            return row, row[:1]

    finding = top_finding("input", train, DataLoader(Everything(400), 8), 0.001)
    assert "same arguments" in finding.fix.splitlines()[0]


@pytest.mark.parametrize(("late_s", "has_line"), [(1e-4, True), (2e-3, False), (6e-3, True)])
def test_a_sample_that_was_handed_the_gil_names_no_line(late_s, has_line):
    class Sampled(Rows):
        def __getitem__(self, index):
            probe.sample([*frames_from(sys._getframe())], 1.0, late_s)
            return 0

    probe = LoaderStages(None)
    list(DataLoader(Sampled(1)))
    assert bool(hottest(CodeProfile(tuple(probe.hot_lines())))) == has_line


class Choosy(Sampler):
    def __iter__(self):
        for index in range(80):
            time.sleep(0.008)
            yield index


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_sampler_is_not_told_to_use_workers(workers):
    loader = DataLoader(Rows(80), 4, sampler=Choosy(), num_workers=workers)
    finding = top_finding("input", train, loader, 0.001)
    assert (finding.function, "num_workers" in finding.fix) == ("Choosy", False)


def test_a_sampler_that_is_slow_to_begin_each_epoch_is_named_beside_workers():
    class Mining(Sampler):
        def __iter__(self):
            time.sleep(0.2)
            return iter(range(40))

    loader = DataLoader(Rows(40), 4, sampler=Mining(), num_workers=1, persistent_workers=True)
    assert top_finding("input", train, loader, 0.002, epochs=5).function.endswith("Mining")


def test_a_slow_sampler_of_pytorchs_own_is_not_taken_for_the_dataset():
    weights = torch.cat([torch.ones(24), torch.zeros(2_000_000)])
    loader = DataLoader(Rows(24), 4, sampler=WeightedRandomSampler(weights, 24, False))
    finding = top_finding("input", train, loader, 0.001, epochs=6)
    assert finding.function == "WeightedRandomSampler" and "epochs longer" in finding.fix


def test_a_dataset_that_is_built_for_each_epoch_is_input():
    def read_all():
        time.sleep(0.2)
        return Rows(40)

    def job():
        step = stepper(torch_jobs.network(0.002))
        for _ in range(5):
            loader = DataLoader(read_all(), 4)
            for x, y in loader:
                step(x, y)

    assert top_finding("input", job).function.endswith("read_all")


def test_workers_that_start_in_every_epoch():
    loader = table(5, num_workers=1, worker_init_fn=connect)
    finding = top_finding("input", train, loader, epochs=4)
    assert (finding.id, finding.function) == ("worker-startup", "connect")
    assert "persistent_workers=True" in finding.fix


def test_persistent_workers_start_once_and_outlive_the_recording():
    loader = table(5, num_workers=1, worker_init_fn=connect, persistent_workers=True)
    run = only_run(train, loader, epochs=3)
    assert (run.stages[0].kind, run.stages[0].per_batch_s) == ("start-up", 0)
    assert run.steps.epoch[-1] == 2
    assert torch.equal(torch.cat([x for x, _ in loader]), loader.dataset.tensors[0])


def test_an_iterator_for_each_step():
    loader, step = DataLoader(Rows(8, 0.002), 4), stepper(torch_jobs.network(0.001))
    finding = top_finding("input", lambda: [step(*next(iter(loader))) for _ in range(15)])
    assert finding.id == "iterator-per-step"
    assert "next(iter(loader))" in finding.fix


@pytest.mark.parametrize("workers", [0, 1])
def test_a_step_that_fetches_several_batches_first_is_charged_for_all(workers):
    loader = DataLoader(Rows(240, 0.005), 2, num_workers=workers)
    step = stepper(torch_jobs.network(0.001))

    def accumulate():
        batches = iter(loader)
        while several := list(itertools.islice(batches, 6)):
            step(*map(torch.cat, zip(*several, strict=True)))

    finding = top_finding("input", accumulate)
    assert finding.function == "Rows"
    stage = next(each for each in uplift_nb.current()._runs[0].stages if each.kind == "dataset")
    assert stage.per_batch_s == pytest.approx(12 * stage.per_element_s)


def mix(x, y):
    time.sleep(0.015)
    return x, y


def mixed(loader):
    for batch in loader:
        yield mix(*batch)


@pytest.mark.parametrize(
    ("wrap", "function"),
    [
        (mixed, "mixed"),
        (lambda data: (mix(*batch) for batch in data), "mix"),
        (lambda data: itertools.starmap(mix, data), "mix"),
    ],
)
def test_what_stands_between_a_loop_and_its_loader_is_input(wrap, function):
    loader, step = DataLoader(Rows(160), 4), stepper(torch_jobs.network(0.002))

    def loop():
        for batch in wrap(loader):
            step(*batch)

    finding = top_finding("input", loop)
    assert (finding.function, finding.line) == (function, mix.__code__.co_firstlineno + 1)
    assert "into the input pipeline" in finding.fix
    assert finding.experiment is None  # which would time the loader without it


def test_a_generator_that_holds_the_loop_is_not_input():
    loader, step = DataLoader(Rows(160), 4), stepper(torch_jobs.network(0.002))

    def losses():
        for batch in loader:
            yield mix(step(*batch), None)

    assert top_finding("host", lambda: list(losses())).function == "mix"


class Stream(IterableDataset):
    def __iter__(self):
        rows = Rows(60, 0.004)
        return (rows[index] for index in range(len(rows)))


def test_more_workers_for_a_stream_come_with_their_condition():
    assert "get_worker_info" in top_finding("input", train, DataLoader(Stream(), 4), 0.001).fix


class Broken(Rows):
    def __getitem__(self, index):
        return super().__getitem__(index) if index < 240 else {}[index]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_of_the_dataset_passes_through(workers):
    with pytest.raises(KeyError, match="240") as caught, uplift_nb.record() as recorder:
        train(DataLoader(Broken(400), 4, num_workers=workers), 0)
    assert "uplift_nb/" not in str(caught.value)
    traceback.clear_frames(caught.tb)  # which hold the iterator, and so its worker
    assert len(recorder.snapshot().steps) == 60


@pytest.mark.parametrize("workers", [0, 2])
def test_weights_and_random_numbers_are_the_same_without_the_kit(workers):
    def job():
        torch.manual_seed(0)
        random.seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch_jobs.network(0))
        step = stepper(model)
        for _ in range(2):
            for x, y in DataLoader(Rows(40), 4, shuffle=True, num_workers=workers):
                step(x, y)
        return [*(w.tolist() for w in model.parameters()), torch.rand(1).item(), random.random()]

    with uplift_nb.record():
        watched = job()
    assert watched == job()


def unpack_slowly(batch):
    time.sleep(0.02)
    return batch


class Parcel(tuple):
    def __reduce__(self):
        return unpack_slowly, (tuple(self),)


def wrap(rows):
    return Parcel(torch.utils.data.default_collate(rows))


def test_workers_that_keep_up_are_not_blamed_for_the_way_between_processes():
    loader = table(30, num_workers=1, collate_fn=wrap, multiprocessing_context="fork")
    finding = top_finding("input", train, loader, 0.03)
    assert "passing each batch" in finding.summary and "num_workers=0" in finding.fix


def test_a_bare_tensor_is_safe_in_workers():
    assert risks_in_workers(torch.ones(8, 2), lambda _: False) == []
