"""A dataset may hold objects that raise when they are looked at. The verdict still comes."""

import weakref

import numpy as np
import pytest
from torch.utils.data import DataLoader
from torch_jobs import Rows, network, stepper

import uplift_nb
from uplift_nb._api import experimenting


class Settings(dict):
    __getattr__ = dict.__getitem__


class Lazy:
    @property
    def __class__(self):
        raise RuntimeError("not set up yet")


class Slotted:
    __slots__ = ()

    def __getattr__(self, name):
        raise KeyError(name)


def open_archive(folder):
    np.savez(folder / "rows.npz", x=np.ones(3))
    return np.load(folder / "rows.npz")


class Holding(Rows):
    def __getitem__(self, index):
        assert self.held is not None
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("make", "can_borrow"),
    [
        (open_archive, True),
        (lambda folder: Settings(size=3), True),
        (lambda folder: Lazy(), False),
        (lambda folder: Slotted(), False),
        (lambda folder: weakref.proxy(Settings()), False),
    ],
)
def test_it_is_borrowed_or_refused(make, can_borrow, tmp_path, capsys):
    rows, step = Holding(28, 0.005), stepper(network(0.001))
    rows.held, loader = make(tmp_path), DataLoader(rows, 2)
    with uplift_nb.record():
        for x, y in loader:
            step(x, y)
    report = uplift_nb.diagnose()
    assert report.cause == "input" and ("dataset=dataset" in str(report)) != can_borrow
    assert "turned off" not in capsys.readouterr().err

    def borrow():
        with experimenting.open_harness("test", lambda b: step(*b), loader, 60, None) as harness:
            return harness.data.batch_size

    if can_borrow:
        assert borrow() == 2
    else:
        with pytest.raises(uplift_nb.UpliftError, match="whose state cannot be found"):
            borrow()
