"""The saved format: what goes in comes out, and nothing else gets past the reader."""

import dataclasses
import gzip
import json
import random
import re
import typing
from pathlib import Path

import made_up
import numpy as np
import pandas as pd
import pytest
import simulated_faults
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import uplift_nb
from uplift_nb import UpliftError
from uplift_nb._core.measurements import Run
from uplift_nb._core.slimming import slim
from uplift_nb._core.source import Source
from uplift_nb._files import codec, records
from uplift_nb._files.records import Header

HERE = Path(__file__).parent
FIXTURE = HERE / "version-1.uplift"
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def shown(recording):
    report = uplift_nb.diagnose(recording)
    json.dumps(report.to_dict(), allow_nan=False)
    frames = recording.steps, recording.stages, recording.devices
    return str(report), report._repr_html_(), str(recording), *(frame.to_csv() for frame in frames)


def shape(kind, seen):
    """The fields of every class that a file can hold."""
    if dataclasses.is_dataclass(kind) and kind.__name__ not in seen:
        seen[kind.__name__] = list(codec.hints(kind))
        for hint in codec.hints(kind).values():
            shape(hint, seen)
    for part in typing.get_args(kind):
        shape(part, seen)
    return seen


@pytest.mark.parametrize(("version", "migrated"), [(1, {"by_jax"}), (2, set())])
def test_no_saved_field_is_renamed_or_dropped_and_each_is_documented(version, migrated):
    now = shape(tuple[Header, Run], {})
    page = (HERE.parents[1] / "docs" / "files.md").read_text()
    documented = {
        name: re.findall(r"`(\w+)`", fields)
        for name, fields in re.findall(r"^\| ([A-Z]\w+) \| (`.*) \|$", page, re.MULTILINE)
    }
    assert {name: set(fields) - set(documented.get(name, ())) for name, fields in now.items()} == {
        name: set() for name in now
    }
    known = migrated.union(*now.values())
    for line in made_up.lines_of((HERE / f"version-{version}.uplift").read_bytes())[1:-1]:
        record = json.loads(line)
        if record["record"] == "run":
            assert written_keys(record["value"]) <= known


def written_keys(value):
    if isinstance(value, dict):
        free = ("unavailable", "reason_codes", "versions", "extras")
        return set(value).union(*(written_keys(v) for k, v in value.items() if k not in free))
    return set().union(*map(written_keys, value)) if isinstance(value, list) else set()


def test_version_1_opens_whole():
    recording = uplift_nb.load(FIXTURE)
    expected = json.loads((HERE / "version-1.json").read_text())
    report = uplift_nb.diagnose(recording).to_dict()
    assert {key: report["steps"][key] for key in expected["steps"]} == pytest.approx(
        expected["steps"]
    )
    assert {key: report["findings"][0][key] for key in expected["finding"]} == expected["finding"]
    assert report["targets"][0]["name"] == "median_s"
    assert recording.steps.groupby("run")["count"].sum().tolist() == expected["counts"]
    assert recording.stages["label"].tolist() == expected["stages"]
    assert len(recording.devices) == expected["samples"]


def test_version_2_opens_whole():
    recording = uplift_nb.load(HERE / "version-2.uplift")
    (run, _), report = recording._runs, uplift_nb.diagnose(recording)
    assert (run.framework, run.reason_codes["gpu"]) == ("TensorFlow", "no-driver")
    assert not report.to_dict()["is_cut_short"]
    assert recording.steps.groupby("run")["count"].sum().tolist() == [260, 30]
    assert len(run.steps) < 260
    assert run.fetch_times.shortest_s <= run.steps.input_wait_s.min()
    assert (report.findings[0].id, report.findings[0].stage) == ("slow-stage", "map")


@in_one_folder
@given(
    rows=st.lists(st.tuples(*[st.floats(0, 50)] * 3), min_size=1, max_size=300),
    name=st.text(st.characters(), min_size=1),
    batches=st.integers(1, 9),
    is_summarised=st.booleans(),
)
def test_round_trip(tmp_path, rows, name, batches, is_summarised):
    run = made_up.Clockwork(name).train(*np.array(rows).T, callback=name, batches=batches).run()
    recording = uplift_nb.Recording([slim(run) if is_summarised else run] * 2)
    recording.save(tmp_path / "a", overwrite=True)
    loaded = uplift_nb.load(tmp_path / "a")
    pd.testing.assert_frame_equal(loaded.steps, recording.steps)
    assert [codec.encode(Run, r) for r in loaded._runs] == [
        codec.encode(Run, r) for r in recording._runs
    ]


def test_a_real_recording_saved_again_is_the_same(tmp_path):
    recording = uplift_nb.load(FIXTURE)
    recording.save(tmp_path / "again")
    assert shown(uplift_nb.load(tmp_path / "again")) == shown(recording)


@pytest.mark.parametrize("name", simulated_faults.FAULTS)
def test_a_fault_of_the_hardware_is_found_in_the_file_too(tmp_path, name):
    recording = simulated_faults.simulate(name)
    recording.save(tmp_path / "a")
    assert shown(uplift_nb.load(tmp_path / "a")) == shown(recording)
    shipped = uplift_nb.diagnose(uplift_nb.load(simulated_faults.FOLDER / f"{name}.uplift"))
    assert [f.id for f in shipped.findings] == [
        f.id for f in uplift_nb.diagnose(recording).findings
    ]
    assert str(shipped).startswith("Simulated")


def test_a_recording_without_training(tmp_path):
    with uplift_nb.record(path=tmp_path / "none"):
        pass
    assert "No training was seen" in str(uplift_nb.diagnose(uplift_nb.load(tmp_path / "none")))


def test_nothing_is_overwritten_unasked(tmp_path):
    path, recording = tmp_path / "run.uplift", made_up.recording()
    path.write_text("mine")
    for attempt in (recording.save, lambda path: uplift_nb.record(path=path)):
        with pytest.raises(UpliftError, match=r"run\.uplift exists"):
            attempt(path)
    assert path.read_text() == "mine"
    recording.save(path, overwrite=True)
    assert len(uplift_nb.load(str(path)).steps) == 60
    assert [file.name for file in tmp_path.iterdir()] == ["run.uplift"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("absent/a", "no folder"),
        (".", "is a folder"),
        ("", "name"),
        (3, "name"),
        ("x" * 300, "long"),
    ],
)
def test_a_bad_place_is_refused(tmp_path, monkeypatch, path, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UpliftError, match=cause):
        made_up.recording().save(path)
    assert not list(tmp_path.iterdir())


def test_a_file_cut_anywhere_opens_as_far_as_it_goes(tmp_path):
    whole, path = made_up.recording(400, host_s=0.01, callback="Logger"), tmp_path / "cut.uplift"
    whole.save(path)
    data, counts = path.read_bytes(), []
    for length in range(0, len(data) - 30, 97):
        path.write_bytes(data[:length])
        try:
            recording = uplift_nb.load(path)
        except UpliftError as refusal:
            assert not counts
            assert "cut.uplift holds nothing readable" in str(refusal)
            continue
        counts.append(len(recording.steps))
        assert recording.steps["start_s"].equals(whole.steps["start_s"][: counts[-1]])
        report = uplift_nb.diagnose(recording)
        assert "cut short" in str(report)
        assert report.to_dict()["is_cut_short"]
        if counts[-1] > 20:
            assert report.findings[0].estimated_speedup == pytest.approx(2, rel=0.1)
    assert counts == sorted(counts)
    assert len(set(counts)) > 4


def header(**changes):
    return records.line(records.of_header(Header()) | changes)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "nothing readable"),
        (lambda: b"loss,0.3\n", "not a recording"),
        (lambda: b"\x80\x04K\x01.", "not a recording"),
        (lambda: gzip.compress(b'{"format": "other"}\n'), "not a recording"),
        (lambda: gzip.compress(b"[" * 100_000 + b"\n"), "not a recording"),
        (lambda: gzip.compress(header(format_version=3)), "newer uplift_nb, in format 3"),
        (lambda: gzip.compress(header(format_version="1")), "no format version"),
        (lambda: gzip.compress(header()) + gzip.compress(bytes(2**20)) * 300, "limit of 256 MiB"),
        (lambda: gzip.compress(header() + b"\n" * 10**6), "200,000 records"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, content, cause):
    (tmp_path / "odd.uplift").write_bytes(content())
    with pytest.raises(UpliftError, match=rf"odd\.uplift .*{cause}"):
        uplift_nb.load(tmp_path / "odd.uplift")


def opens_or_is_refused(path, data):
    path.write_bytes(data)
    try:
        recording = uplift_nb.load(path)
    except UpliftError as refusal:
        assert path.name in str(refusal)
        return False
    return bool(shown(recording))


def test_damaged_bytes(tmp_path):
    chance, whole = random.Random(0), FIXTURE.read_bytes()
    for _ in range(25):
        data, at = bytearray(whole), int(len(whole) * chance.random() ** 3)
        data[at : at + chance.choice([0, 1, 1, 50])] = chance.randbytes(chance.choice([0, 1, 9]))
        opens_or_is_refused(tmp_path / "damaged", bytes(data))
    assert opens_or_is_refused(tmp_path / "damaged", whole + bytes(100))


ODD = [None, True, -1, 0, 1, 7, 10**9, 10**400, -0.5, 1e300, 1e-300, "inf", "", "<b>", [], [[]], {}]


def spoiled(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.93:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = spoiled(value[key], chance)
        return value
    if isinstance(value, str) and len(value) > 30 and len(value) % 4 == 0 and " " not in value:
        size = len(value.rstrip("=")) * 3 // 32
        odd = np.full(size, chance.choice([np.nan, np.inf, -1, 0, 1e9, 1e-300]))
        return codec.encode(codec.Floats, chance.choice([odd, odd[1:], np.arange(size)[::-1]]))
    return chance.choice(ODD)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rounds", [60, pytest.param(2500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("version", [1, 2])
def test_well_formed_files_with_odd_values(tmp_path, rounds, version):
    lines, opened = made_up.lines_of((HERE / f"version-{version}.uplift").read_bytes()), 0
    weights = [8 if b'"record":"run"' in line else 1 for line in lines]
    for seed in range(rounds):
        chance, changed = random.Random(seed), list(lines)
        [at] = chance.choices(range(len(lines)), weights)
        record = json.loads(lines[at])
        part = "value" if "value" in record and chance.random() < 0.9 else None
        record = record | {part: spoiled(record[part], chance)} if part else spoiled(record, chance)
        changed[at] = json.dumps(record).encode() + b"\n"
        opened += opens_or_is_refused(tmp_path / f"odd-{seed}", gzip.compress(b"".join(changed), 1))
    assert opened > rounds / 2


def test_a_name_with_a_lone_surrogate_survives(tmp_path):
    run = dataclasses.replace(made_up.recording()._runs[0], source=Source("f", "caf\udce9.py", 1))
    uplift_nb.Recording([run]).save(tmp_path / "a")
    assert uplift_nb.load(tmp_path / "a")._runs[0].source == run.source
