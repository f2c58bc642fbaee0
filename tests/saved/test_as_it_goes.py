"""A recording that is written while it goes on, and outlives a kill or a full disk."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import made_up
import numpy as np
import pytest

import uplift_nb
from uplift_nb import UpliftError
from uplift_nb._api import process
from uplift_nb._core.targets import Aim
from uplift_nb._files.destination import Destination
from uplift_nb._recorder import ageing, journal
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.store import RunStore

STEPS = """
import time, uplift_nb
def train(count):
    for number in range(count):
        with uplift_nb.step(examples=8):
            time.sleep(0.002)
"""


def train(count):
    for _ in range(count):
        with uplift_nb.step(examples=8):
            time.sleep(0.001)


def steps_in(path):
    try:
        return len(uplift_nb.load(path).steps)
    except UpliftError:
        return 0


def test_the_finished_file_is_the_snapshot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with uplift_nb.record(path="run.uplift", targets=uplift_nb.Targets(p95_s=1)) as recorder:
        os.chdir("..")
        while steps_in(tmp_path / "run.uplift") < 20:
            train(20)
    with recorder:
        train(15)
    loaded = uplift_nb.load(tmp_path / "run.uplift")
    assert loaded.steps.equals(recorder.snapshot().steps)
    assert str(uplift_nb.diagnose(loaded)) == str(uplift_nb.diagnose(recorder.snapshot()))
    assert [path.name for path in tmp_path.iterdir()] == ["run.uplift"]


def test_a_killed_process_leaves_its_steps(tmp_path):
    script = STEPS + "with uplift_nb.record(path='run.uplift'):\n    train(10**6)"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as child:
        seen = set()
        while len(seen) < 4 and child.poll() is None:
            seen.add(steps_in(tmp_path / "run.uplift"))
            time.sleep(0.1)
        child.send_signal(signal.SIGKILL)
    recording = uplift_nb.load(tmp_path / "run.uplift")
    assert recording.steps["step"].tolist() == list(range(len(recording.steps)))
    assert len(recording.steps) >= max(seen) > 0
    assert recording.steps["warmup"].sum() == 1
    assert recording.devices.query("device == 'cpu'")["time_s"].is_unique
    assert "The file was cut short" in str(uplift_nb.diagnose(recording))


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
@pytest.mark.slow
def test_a_full_disk_is_said_once_and_training_goes_on(tmp_path):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))\n"
    (tmp_path / "train.py").write_text(limit + STEPS + "train(1500)\nprint('trained')")
    command = [sys.executable, "-m", "uplift_nb", "run", "--save", "run.uplift", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith("trained")
    assert "1,499 steps after warm-up" in done.stdout
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Cannot write" in done.stderr
    assert 10 < steps_in(tmp_path / "run.uplift") < 1500
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.uplift", "train.py"]


class ByHand:
    """A journal whose every turn the test makes."""

    def __init__(self, path, monkeypatch):
        monkeypatch.setattr(journal, "Ticker", lambda *_, **__: None)
        self.path, self.store, self.faults = path, RunStore(), Faults()
        self.journal = journal.Journal(Destination(path, "", None))
        self.journal.start(self.store, Aim, self.faults)

    def begin(self):
        for log in self.store.logs:
            log.open = False
        clock = made_up.Clockwork(time=self.store.origin + 1000 * self.store.count)
        self.store.add(clock.log)
        self.store.tidy()
        return clock

    def written(self):
        self.journal._attempt(self.journal._update)
        assert not self.faults.off
        return uplift_nb.load(self.path)


@pytest.mark.parametrize("seed", range(4))
def test_what_is_appended_adds_up_to_the_run(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(ageing, "HELD_STEPS", 600)
    monkeypatch.setattr(ageing, "STEPS_AT_ONCE", 300)
    monkeypatch.setattr(journal, "MOST_APPENDED_BYTES", 150_000)
    chance, by_hand = np.random.default_rng(seed), ByHand(tmp_path / "a", monkeypatch)
    clock = by_hand.begin()
    for turn in range(14):
        clock = by_hand.begin() if turn and chance.random() < 0.15 else clock
        count = int(chance.choice([2, 3, 40, 300, 1500]))
        clock.train(0.0, made_up.steady(count, 0.01), 0.01, callback="Logger")
        by_hand.written()
        clock.time += 0.5  # the end of an epoch makes a step longer once it has been written
        clock.log.extend_last(clock.time)
        loaded, held = by_hand.written(), uplift_nb.Recording(by_hand.store.runs())
        figures = [uplift_nb.diagnose(r).to_dict()["steps"] for r in (loaded, held)]
        for key in ("count", "total_s", "host_fraction"):
            assert figures[0][key] == pytest.approx(figures[1][key])
        run = loaded._runs[-1]
        assert 0.007 * (len(run.steps) - 2) < run.host_costs[0].seconds < run.steps.host_s.sum()
    assert (tmp_path / "a").stat().st_size < 500_000


def test_a_file_that_is_removed_is_made_again(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    by_hand = ByHand(tmp_path / "out" / "a", monkeypatch)
    clock = by_hand.begin().train(0.0, made_up.steady(10, 0.01))
    by_hand.written()
    shutil.rmtree(tmp_path / "out")
    clock.train(0.0, made_up.steady(10, 0.01))
    assert len(by_hand.written().steps) == 20


def test_a_fault_in_saving_spares_the_training(tmp_path, monkeypatch, capsys):
    with uplift_nb.record(path=tmp_path / "a") as recorder:
        monkeypatch.setattr(journal.records, "of_run", None)
        while "saving" not in process.session.faults.off:
            train(10)
        train(10)
    assert len(recorder.snapshot().steps) >= 20
    assert capsys.readouterr().err.count("saving turned off") == 1


def as_worker(monkeypatch, folder, index, task="worker", steps=12, **cluster):
    cluster = cluster or {"worker": ["a:1", "b:1", "c:1"]}
    config = {"cluster": cluster, "task": {"type": task, "index": index}}
    monkeypatch.delenv("TF_CONFIG", raising=False)
    with uplift_nb.record(path=f"{folder}/"):
        monkeypatch.setenv("TF_CONFIG", json.dumps(config))  # as many scripts do for themselves
        train(steps)


def test_a_folder_has_a_file_for_each_worker(tmp_path, monkeypatch):
    folder, cluster = tmp_path / "new" / "run", {"chief": ["a:1"], "worker": ["b:1"] * 4}
    as_worker(monkeypatch, folder, 0, "chief", **cluster)
    as_worker(monkeypatch, folder, 0, **cluster)
    as_worker(monkeypatch, folder, 1, steps=0, **cluster)
    as_worker(monkeypatch, folder, 0, "evaluator", **cluster)
    (folder / "worker-2.uplift").write_text("?")
    (folder / "notes.txt").write_text("mine")
    recording = uplift_nb.load(folder)
    assert recording.steps.groupby(["worker", "run"]).size().to_dict() == {(0, 0): 12, (1, 0): 12}
    absent = recording._cluster.absent
    assert list(absent) == ["worker 1", "worker 2", "worker 3"]
    for reason, words in zip(
        absent.values(), ["first step", "not a recording", "no file"], strict=True
    ):
        assert words in reason
    recording.save(tmp_path / "all.uplift")
    assert uplift_nb.load(tmp_path / "all.uplift")._cluster == recording._cluster


def test_two_runs_in_one_folder_are_neither_overwritten_nor_mixed(tmp_path, monkeypatch):
    as_worker(monkeypatch, tmp_path, 1)
    first = (tmp_path / "worker-1.uplift").read_bytes()
    with pytest.raises(UpliftError, match=r"worker-1\.uplift exists"):
        uplift_nb.record(path=tmp_path)
    as_worker(monkeypatch, tmp_path, 1)
    assert (tmp_path / "worker-1.uplift").read_bytes() == first
    with pytest.raises(UpliftError, match="are of different runs"):
        uplift_nb.load(tmp_path)


def test_a_folder_without_a_cluster(tmp_path):
    with pytest.raises(UpliftError, match="holds no recording"):
        uplift_nb.load(tmp_path)
    with uplift_nb.record(path=tmp_path):
        train(12)
    assert len(uplift_nb.load(tmp_path).steps) == 12
