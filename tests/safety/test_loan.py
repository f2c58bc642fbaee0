"""What borrowed code does is undone, or refused. Each test takes one short turn."""

import abc
import array
import collections
import contextlib
import io
import itertools
import logging
import multiprocessing
import os
import pathlib
import pickle
import socket
import sqlite3
import subprocess
import tempfile
import threading
import types

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from jobs import Dataset
from sklearn.preprocessing import StandardScaler

from uplift_nb import UpliftError
from uplift_nb._api import experimenting
from uplift_nb._experiments.arms import StopRule
from uplift_nb._experiments.borrowing import python_state

BATCHES = Dataset.from_tensors(np.ones((2, 2), "float32")).repeat(4)


def borrow(step, dataset=BATCHES):
    with experimenting.open_harness("test", step, dataset, 60, lambda *_: None) as harness:
        harness.trainer.run(harness.data.batches(), StopRule(0, 1))


def reading(function):
    def rows():
        function()
        yield np.ones((2, 2))

    return Dataset.from_generator(rows, output_signature=tf.TensorSpec((2, 2)))


class Slotted:
    __slots__ = ("count", "later")


class Counting(abc.ABC):  # noqa: B024
    made = 0

    def __init__(self):
        self.nothing_yet, self.slotted = None, Slotted()
        self.slotted.count = 0
        self.losses, self.seen = [1.0], collections.Counter(a=1)
        self.recent = collections.OrderedDict(a=1, b=2)
        self.rows = [{"uses": 0} for _ in range(300)]
        self.samples = [types.SimpleNamespace(marks=[np.zeros(1)]) for _ in range(300)]
        self.bytes, self.numbers = bytearray(b"a"), array.array("i", [1])
        self.numbered = itertools.count(5, 2)
        self.table = pd.DataFrame({"uses": [0, 0]})
        self.scaler = StandardScaler().fit([[0.0], [1.0]])

    def use(self):
        global never_set
        never_set = type(self).made = self.made + 1
        self.nothing_yet = self.added = self.slotted.later = self.slotted.count = 5
        self.losses.append(2.0)
        self.seen.update("ab")
        self.recent.move_to_end("a")
        self.rows[-1]["uses"] += 1
        self.samples[-1].marks[0] += 1
        self.samples[-2].seen = True
        next(self.numbered)
        self.bytes += b"b"
        self.numbers.append(2)
        self.table.loc[0, "uses"] = 1
        self.table["new"] = 1
        self.scaler.partial_fit([[5.0]])
        Counting.use.calls = 1

    def state(self):
        plain = {key: value for key, value in vars(self).items() if key not in ("table", "scaler")}
        plain["numbered"] = repr(self.numbered)
        more = self.made, vars(Counting.use), "never_set" in globals()
        return pickle.dumps((plain, more, self.table.to_dict(), self.scaler.mean_.tolist()))


def test_python_state_of_every_kind_is_put_back():
    counting = Counting()
    before = counting.state()
    borrow(lambda batch: None, reading(counting.use))
    assert counting.state() == before
    counting.use()
    assert counting.state() != before


def test_an_array_that_is_too_large_to_copy_is_read_but_never_written(monkeypatch, tmp_path):
    monkeypatch.setattr(python_state, "MOST_ARRAY_BYTES", 100)
    for large in (np.arange(99.0)[1:], np.memmap(tmp_path / "a", "uint8", "w+", shape=9)):
        before = large.tolist()
        borrow(lambda batch, large=large: large.sum())
        with pytest.raises(UpliftError, match="too large to be saved or is mapped"):
            borrow(lambda batch: None, reading(lambda large=large: large.fill(1)))
        assert large.tolist() == before and large.flags.writeable


def test_a_function_that_changes_its_argument_does_not_reach_the_source():
    def double(x):
        x *= 2
        return x

    source = Dataset.from_tensor_slices(np.ones((8, 2, 64), "float32"))
    borrow(lambda batch: None, source.map(lambda x: tf.numpy_function(double, [x], tf.float32)))
    assert all(np.all(batch == 1) for batch in source)


def test_a_step_that_builds_itself_is_unbuilt_again():
    def train(disturb):
        keras.utils.set_random_seed(1)
        layer, optimizer, made = keras.layers.Dense(1), keras.optimizers.Adam(), {}

        @tf.function
        def step(batch):
            if not made:
                made["bias"] = tf.Variable(np.random.rand(), dtype=tf.float32)
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(batch)) + made["bias"] + tf.random.uniform(())
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
            return loss

        disturb(step)
        assert not (made or layer.built or optimizer.built)
        return [float(step(batch)) for batch in BATCHES]

    assert train(borrow) == train(lambda step: None)
    tf.random.set_seed(None)


def test_streams_and_hidden_state_are_refused_unread(tmp_path):
    (tmp_path / "lines").write_text("a\nb\n")
    with contextlib.ExitStack() as stack:
        text = stack.enter_context(open(tmp_path / "lines"))
        log = stack.enter_context(open(tmp_path / "log", "w"))
        store = stack.enter_context(h5py.File(tmp_path / "a.h5", "w"))
        reader, writer = os.pipe()
        pipe = stack.enter_context(open(reader, "rb"))
        os.close(writer)
        next(text)
        for thing in (
            *(text, log, store, pipe, io.StringIO(), itertools.count()),
            *(multiprocessing.Queue(), multiprocessing.Value("i"), multiprocessing.Pipe()[0]),
            *map(stack.enter_context, socket.socketpair()),
            stack.enter_context(contextlib.closing(sqlite3.connect(":memory:"))),
        ):
            holder = {"nested": [thing]}
            with pytest.raises(UpliftError, match=r"The dataset uses `holder`.* Pass "):
                borrow(lambda batch: None, reading(lambda holder=holder: holder))
        assert next(text) == "b\n"


def test_an_open_archive_of_arrays_is_no_obstacle(tmp_path):
    np.savez(tmp_path / "a.npz", x=[1, 2])
    with np.load(tmp_path / "a.npz") as archive:
        borrow(lambda batch: None, reading(lambda: archive["x"]))
        assert archive["x"].tolist() == [1, 2]


def test_what_is_only_read_is_no_obstacle(tmp_path):
    (tmp_path / "lines").write_bytes(b"abc")
    with h5py.File(tmp_path / "a.h5", "w") as store:
        store["x"] = [1]
    lock, logger = threading.Lock(), logging.getLogger("loan")
    logger.addHandler(handler := logging.FileHandler(tmp_path / "log"))
    with open(tmp_path / "lines", "rb") as file, h5py.File(tmp_path / "a.h5") as store:

        def load():
            with lock, tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "scratch").write_bytes(file.read(1) + bytes(store["x"][0]))
            logger.error("loaded")

        borrow(lambda batch: None, reading(load))
        assert file.read() == b"abc"
    handler.close()
    assert not (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("new"),
        lambda path: path.unlink(),
        lambda path, remove=os.remove: remove(path),
        lambda path, reopen=io.open: reopen(path, "w"),
        lambda path: np.save(f"{path}2", [1]),
        lambda path: h5py.File(f"{path}2", "w"),
        lambda path: sqlite3.connect(f"{path}2").execute("create table a (b)"),
        lambda path: tf.io.write_file(str(path), "new"),
        lambda path: tf.io.gfile.remove(str(path)),
        lambda path: tf.train.Checkpoint(v=tf.Variable(1)).save(str(path)),
        lambda path: tf.function(lambda: tf.io.write_file(str(path), "new") and None)(),
        lambda path: subprocess.run(["rm", path]),
    ],
)
def test_a_step_that_changes_a_file_is_stopped_first_even_if_it_catches_errors(tmp_path, write):
    def step(batch):
        with contextlib.suppress(Exception):
            write(tmp_path / "mine")

    (tmp_path / "mine").write_text("old")
    with pytest.raises(UpliftError, match=r"The step .* Pass a step that only trains"):
        borrow(step)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine", "old")]


def test_a_pipeline_that_writes_is_refused(tmp_path):
    with pytest.raises(UpliftError, match=r"The dataset writes a file \(`seen`\)"):
        borrow(lambda batch: None, reading(lambda: (tmp_path / "seen").write_text("1")))
    assert not list(tmp_path.iterdir())


def test_no_summary_event_is_left(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))

    def step(batch):
        with writer.as_default():
            tf.summary.scalar("loss", 1.0, step=0)

    def size():
        writer.flush()
        return sum(path.stat().st_size for path in tmp_path.iterdir())

    traced = tf.function(step)
    traced(next(iter(BATCHES)))
    before = size()
    borrow(step)
    with pytest.raises(UpliftError, match=r"writes `tf\.summary` events"):
        borrow(traced)
    assert size() == before
    step(None)
    assert size() > before
