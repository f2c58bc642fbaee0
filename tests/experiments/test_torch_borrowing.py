"""What an experiment does to a PyTorch job: nothing that lasts, or it refuses."""

import copy
import gc
import multiprocessing
import random
import tempfile
import weakref

import numpy as np
import pytest
import torch
from exercising import exercise
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler
from torch_learners import Learner, Slow, bits, jitter

import uplift_nb
from uplift_nb._frameworks import copies


def seeded_job(**options):
    torch.manual_seed(1), random.seed(2), np.random.seed(3)
    learner = Learner()
    learner.noise.manual_seed(4)
    if options.pop("is_weighted", False):
        generator = torch.Generator().manual_seed(5)
        options["sampler"] = WeightedRandomSampler([1.0] * 48, 48, generator=generator)
    return learner, DataLoader(Slow(48, transform=jitter), 8, **options)


def train(learner, loader):
    for batch in loader:
        learner.step(batch)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("synthetic-input", {"shuffle": True}),
        ("batch-size", {"is_weighted": True}),
        ("prefetch", {"shuffle": True, "num_workers": 1, "persistent_workers": True}),
        slow("parallelism", {"shuffle": True, "num_workers": 2}),
        slow("synthetic-input", {"num_workers": 1, "multiprocessing_context": "spawn"}),
    ],
)
def test_training_goes_on_as_if_there_had_been_no_experiment(name, options):
    def two_epochs(between):
        learner, loader = seeded_job(**options)
        train(learner, loader)
        between(learner.step, loader)
        train(learner, loader)
        return learner.state()

    def experiment(step, loader):
        workers = set(multiprocessing.active_children())
        exercise(step, loader, name, {"synthetic-input": None}.get(name, [2]))
        assert set(multiprocessing.active_children()) <= workers

    assert two_epochs(experiment) == two_epochs(lambda *_: None)


def test_an_optimizer_that_has_not_stepped_yet_stays_so():
    learner, loader = seeded_job()
    before = learner.state()
    exercise(learner.step, loader)
    assert not learner.optimizer.state
    assert learner.state() == before


def test_a_librarys_generator_comes_back_after_gc_freeze():
    before = tempfile._get_candidate_names().rng.getstate()
    gc.freeze()
    exercise(lambda batch: tempfile.mktemp(), seeded_job()[1])
    assert tempfile._get_candidate_names().rng.getstate() == before


def test_gradients_that_are_being_accumulated_and_a_pending_backward_pass_survive():
    model = nn.Sequential(nn.Embedding(10, 4, sparse=True), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(batch):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    model(torch.arange(3)).sum().backward()
    twin, pending = copy.deepcopy(model), model(torch.arange(5)).square().sum()
    twin.zero_grad()
    twin(torch.arange(3)).sum().backward()
    twin(torch.arange(5)).square().sum().backward()
    exercise(step, [torch.arange(4)] * 5)
    pending.backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert bits([ours, ours.grad.to_dense()]) == bits([theirs, theirs.grad.to_dense()])


def test_weights_that_are_given_new_memory_and_data_that_is_changed_in_place_come_back():
    weight, table = torch.ones(4, requires_grad=True), torch.ones(40, 4)
    view = weight.detach()

    class Scaled(Dataset):
        def __len__(self):
            return len(table)

        def __getitem__(self, index):
            return table[index].mul_(0.5)

    def step(batch):
        (batch @ weight).sum().backward()
        weight.data = weight.data - weight.grad

    exercise(step, DataLoader(Scaled(), 4))
    assert weight.grad is None
    assert weight.data_ptr() == view.data_ptr()
    assert weight.eq(1).all()
    assert table.eq(1).all()


def test_persistent_workers_behind_a_generator_are_not_disturbed():
    def second_epoch(between):
        learner, loader = seeded_job(num_workers=1, persistent_workers=True)
        list(loader)
        between(learner.step, lambda: (batch for batch in loader))
        return bits(list(loader))

    assert second_epoch(exercise) == second_epoch(lambda *_: None)


def test_an_interrupt_puts_the_model_back_and_stops_the_workers():
    learner, loader = seeded_job(num_workers=1)
    before, workers = learner.state(), set(multiprocessing.active_children())

    def step(batch):
        learner.step(batch)
        if len(learner.losses) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        uplift_nb.experiment("synthetic-input", step, loader)
    assert set(multiprocessing.active_children()) <= workers
    assert learner.state() == before


def test_a_loader_that_is_deleted_afterwards_does_not_wait_for_the_collector():
    learner, loader = seeded_job()
    reference = weakref.ref(loader)
    gc.disable()
    try:
        exercise(learner.step, loader, "batch-size", values=[4])
        del loader
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_variants_may_be_loaders_or_lists():
    learner, loader = Learner(), DataLoader(Slow(80, read_s=0.003), 8)
    values = {"in memory": list(loader), "quick": DataLoader(Slow(80), 8)}
    frame = uplift_nb.experiment("variants", learner.step, loader, values=values).to_frame()
    assert frame.index.tolist() == ["baseline", "in memory", "quick"]
    assert (frame.speedup[1:] > 1.5).all()


def refused(words, step, data):
    with pytest.raises(uplift_nb.UpliftError, match=words):
        exercise(step, data)


def test_what_could_not_be_put_back_is_refused(tmp_path, monkeypatch):
    learner, loader = seeded_job()
    before, path = learner.state(), tmp_path / "weights.pt"
    refused("module alone cannot be trained.*model=step", learner.model, loader)
    refused("generator or an iterator", learner.step, iter(loader))
    refused("one-shot", learner.step, DataLoader(Slow(), batch_sampler=iter([[0, 1]] * 9)))
    refused("A Slow cannot be used", learner.step, Slow())
    refused("is empty", learner.step, DataLoader(Slow(0), 8))
    refused("writes a file", lambda batch: torch.save(learner.model.state_dict(), path), loader)
    assert not path.exists()
    lazy = nn.LazyLinear(1)
    refused("has no weights yet", lambda batch: lazy(batch[0]), loader)
    assert lazy.has_uninitialized_params()
    monkeypatch.setattr(copies, "MEMORY_SHARE", 0)
    refused("has to copy", learner.step, DataLoader(TensorDataset(torch.ones(9, 4)), 2))
    assert learner.state()[:2] == before[:2]


def test_a_worker_may_not_write_files_either(tmp_path):
    def keep(x):
        np.save(tmp_path / "example.npy", x.numpy())
        return x

    refused(
        "^The dataset writes a file",
        Learner().step,
        DataLoader(Slow(transform=keep), 8, num_workers=1),
    )
    assert not list(tmp_path.iterdir())


def test_an_error_in_a_worker_is_named():
    loader = DataLoader(Slow(transform=lambda x: int("a")), 8, num_workers=1)
    refused("fails when it is read: ValueError: invalid literal", Learner().step, loader)


def test_an_open_file_reads_on_from_its_place_after_workers_have_used_it(tmp_path):
    path = tmp_path / "records"
    path.write_bytes(content := np.random.bytes(100_000))
    with path.open("rb") as file:
        file.read(10)
        loader = DataLoader(Slow(transform=lambda x: x + len(file.read(9000))), 8, num_workers=1)
        exercise(Learner().step, loader)
        assert file.read() == content[10:]


def test_profile_names_the_profiler_of_pytorch():
    learner, loader = seeded_job()
    with pytest.raises(uplift_nb.UpliftError, match=r"runs on PyTorch.*torch\.profiler\.profile"):
        uplift_nb.profile(learner.step, loader)
    with uplift_nb.record():
        train(learner, loader)
    with pytest.raises(uplift_nb.UpliftError, match=r"torch\.profiler\.profile"):
        uplift_nb.profile()


@pytest.mark.slow
def test_a_compiled_step_is_not_left_compiled_for_other_batch_sizes():
    learner, loader = seeded_job()
    sizes = []

    def backend(graph, inputs):
        sizes.append(any(isinstance(each, torch.SymInt) for each in inputs))
        return graph

    learner.model = torch.compile(learner.model, backend=backend)
    train(learner, loader)
    before = learner.state()
    assert len(exercise(learner.step, loader, "batch-size", [4, 16])) == 3
    assert learner.state() == before
    train(learner, loader)
    assert not any(sizes)


class Columns(TensorDataset):
    def __getattr__(self, name):
        raise (AttributeError if name.startswith("__") else KeyError)(name)


def test_sparse_batches_of_a_dataset_with_its_own_attribute_lookup():
    weights = torch.ones(4, 1, requires_grad=True)

    def collate(rows):
        return torch.stack([x for (x,) in rows]).to_sparse()

    def step(batch):
        (batch @ weights).mean().backward()

    exercise(step, DataLoader(Columns(torch.rand(32, 4)), 8, collate_fn=collate))
    assert weights.grad is None
