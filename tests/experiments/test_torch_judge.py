"""Which settings of a DataLoader are shown to keep the data."""

import functools
import importlib.util
import sys
import textwrap

import pytest
import torch
from torch.utils.data import DataLoader
from torch_learners import Slow

from uplift_nb._experiments.arms import Budget, Context
from uplift_nb._experiments.purity import constants
from uplift_nb._experiments.purity.workers import is_vouched_for
from uplift_nb._frameworks.torch.experiments.judge import Judge
from uplift_nb._frameworks.torch.experiments.loader_data import LoaderData

HEAD = """
import random, time
import numpy as np, pandas as pd, torch
from PIL import Image
from torch.utils.data import *
from torch_learners import OwnGenerator, ShardedStream, Slow, Stream, jitter

class Sized(Dataset):
    def __len__(self):
        return 64
"""
ALL, RESTARTED, ONE, NONE = "one many lasting", "one many", "one lasting", ""


@pytest.fixture(autouse=True)
def the_tests_helpers_are_no_part_of_the_program(monkeypatch):
    """Any module of the user's that assigns to an attribute of the same name raises a doubt."""
    monkeypatch.setattr(constants, "_users_files", lambda count: [])


CASES = {
    "tensors": (ALL, "loader = DataLoader(TensorDataset(torch.ones(64, 2)), 4, shuffle=True)"),
    "a split of several": (
        ALL,
        "loader = DataLoader(random_split(Slow(40) + Slow(24), [50, 14])[0], 4)",
    ),
    "global draws with no seed": (ALL, "loader = DataLoader(Slow(transform=jitter), 4)"),
    "a table and images, as in the tutorial": (
        ALL,
        """
        class Photos(Sized):
            def __init__(self, frame, paths, transforms):
                self.frame, self.photo_paths, self.steps = frame, paths, transforms
                self._index()
            def _index(self):
                self.lookup = {path: n for n, path in enumerate(self.photo_paths)}
            def __getitem__(self, index):
                image = np.array(Image.new("L", (4, 4), self.lookup[self.photo_paths[index]]))
                image = torch.from_numpy(image).unsqueeze(0).float()
                image /= 255
                for change in self.steps:
                    image = change(image)
                return image, torch.tensor(self.frame.iloc[index, 0])
        found = [f"{n}.png" for n in range(64)]
        found.sort()
        steps = [lambda image: image.flip(1), torch.nn.ZeroPad2d(1)]
        loader = DataLoader(Photos(pd.DataFrame({"label": range(64)}), found, steps), 4)
        """,
    ),
    "a generator for each example, and a clock": (
        ALL,
        """
        class Made(Sized):
            def __getitem__(self, index):
                began = time.perf_counter()
                while time.perf_counter() < began:
                    pass
                return np.random.default_rng(index).normal(size=2)
        loader = DataLoader(Made(), 4)
        """,
    ),
    "told the epoch": (
        RESTARTED,
        """
        class Staged(Sized):
            def __init__(self):
                self.staged_epoch = 0
            def set_epoch(self, epoch):
                self.staged_epoch = epoch
            def __getitem__(self, index):
                return index + self.staged_epoch
        loader = DataLoader(Staged(), 4)
        """,
    ),
    "a seeded shuffle": (
        RESTARTED,
        "loader = DataLoader(Slow(), 4, shuffle=True, generator=torch.Generator())",
    ),
    "a stream": (ONE, "loader = DataLoader(Stream(), 4)"),
    "a sharded stream": (ONE, "loader = DataLoader(ShardedStream(), 4)"),
    "batches that may overtake": (ONE, "loader = DataLoader(Slow(), 4, in_order=False)"),
    "global draws under a seed": (
        NONE,
        "torch.manual_seed(0); loader = DataLoader(Slow(transform=jitter), 4)",
    ),
    "a seed that is set later": (
        NONE,
        """
        def train():
            np.random.seed(0)
        loader = DataLoader(Slow(transform=lambda x: x + np.random.rand()), 4)
        """,
    ),
    "the same seed in each worker": (
        NONE,
        """
        loader = DataLoader(Slow(transform=jitter), 4, worker_init_fn=lambda _: np.random.seed(7))
        """,
    ),
    "a rare draw from its own generator": (NONE, "loader = DataLoader(OwnGenerator(), 4)"),
    "a generator in a collate function": (
        NONE,
        """
        source = torch.Generator()
        def mix(examples):
            return default_collate(examples)[0] * torch.rand(1, generator=source)
        loader = DataLoader(Slow(), 4, collate_fn=mix)
        """,
    ),
    "a counter behind a subset and a list": (
        NONE,
        """
        class Counting(Sized):
            reads = 0
            def __getitem__(self, index):
                self.reads += 1
                return self.reads
        class Joined(Sized):
            def __init__(self):
                self.sources = [Counting()]
            def __getitem__(self, index):
                return self.sources[0][index]
        loader = DataLoader(Subset(Joined(), range(32)), 4)
        """,
    ),
    "a tensor that it changes in place": (
        NONE,
        """
        class Fading(Sized):
            def __init__(self):
                self.levels = torch.ones(64, 2)
            def __getitem__(self, index):
                return self.levels[index].mul_(0.9)
        loader = DataLoader(Fading(), 4)
        """,
    ),
    "an array that the loop writes to": (
        NONE,
        """
        class Weighted(Sized):
            def __init__(self, given):
                self.hardness = given
            def __getitem__(self, index):
                return self.hardness[index]
        def main():
            losses_seen = np.zeros(64)
            loader = DataLoader(Weighted(losses_seen), 4)
            yield loader
            for batch in loader:
                losses_seen[:] += 1
        loader = next(main())
        """,
    ),
    "a global that the loop raises": (
        NONE,
        """
        strength = 0
        def train():
            global strength
            for batch in loader:
                strength += 1
        loader = DataLoader(Slow(transform=lambda x: x * strength), 4)
        """,
    ),
    "the model that is trained": (
        NONE,
        "loader = DataLoader(Slow(transform=torch.nn.Linear(4, 4).requires_grad_(False)), 4)",
    ),
    "an open file": (
        NONE,
        """
        class Packed(Sized):
            def __init__(self):
                self.archive = open(__file__, "rb")
            def __getitem__(self, index):
                self.archive.seek(index)
                return self.archive.read(1)[0]
        loader = DataLoader(Packed(), 4)
        """,
    ),
    "a sampler that follows the loss": (
        NONE,
        """
        class Hardest(Sampler):
            def __init__(self):
                self.priorities = np.zeros(64)
            def report(self, index, loss):
                self.priorities[index] = loss
            def __iter__(self):
                for _ in range(64):
                    yield int(self.priorities.argmax())
        loader = DataLoader(Slow(), 4, sampler=Hardest())
        """,
    ),
}


class Roomy:
    def free_bytes(self):
        return 1e12


def judge_of(loader, pure=()):
    data = LoaderData(loader, Context(Budget(60), Roomy()), None)
    return Judge(data, functools.partial(is_vouched_for, pure=pure)), data.own


@pytest.fixture
def make_loader(tmp_path, monkeypatch):
    def make(source):
        torch.seed()  # as in a program that has set none
        path = tmp_path / "program.py"
        path.write_text(HEAD + textwrap.dedent(source))
        spec = importlib.util.spec_from_file_location("program", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "program", module)
        spec.loader.exec_module(module)
        return module.loader

    return make


def allowed(loader, pure=()):
    judge, own = judge_of(loader, pure)
    one = own.with_workers(1)
    trials = {
        "one": one,
        "many": own.with_workers(4),
        "lasting": one._replace(persistent_workers=True),
    }
    doubts = {name: judge.doubts(settings) for name, settings in trials.items()}
    return " ".join(name for name in trials if not doubts[name]), doubts


@pytest.mark.parametrize("case", CASES)
def test_only_settings_that_keep_the_data_are_allowed(case, make_loader):
    expected, source = CASES[case]
    found, doubts = allowed(make_loader(source))
    assert found == expected, doubts


@pytest.mark.parametrize(
    ("case", "pure", "expected"),
    [
        ("an open file", "Packed.__getitem__", ALL),
        ("an open file", "Packed", ALL),
        ("an open file", "Slow", NONE),
        ("told the epoch", "Staged", RESTARTED),
        ("a stream", "Stream", ONE),
        ("a generator in a collate function", "mix", NONE),
    ],
)
def test_vouching_lifts_only_what_the_user_can_know(case, pure, expected, make_loader):
    assert allowed(make_loader(CASES[case][1]), [pure])[0] == expected


def test_batches_that_differ_are_noticed_even_if_the_dataset_was_vouched_for(make_loader):
    judge, own = judge_of(make_loader(CASES["a counter behind a subset and a list"][1]), ["Joined"])
    assert not judge.doubts(own.with_workers(2))
    assert not judge.gives_same_batches(own.with_workers(2))
    judge, own = judge_of(DataLoader(Slow(), 4, shuffle=True))
    assert judge.gives_same_batches(own.with_workers(2))


def test_workers_that_repeat_a_stream_already_are_pointed_out(make_loader):
    for name, is_repeated in (("Stream", True), ("ShardedStream", False)):
        judge, _ = judge_of(make_loader(f"loader = DataLoader({name}(), 4, num_workers=2)"))
        assert bool(judge.notes()) == is_repeated
