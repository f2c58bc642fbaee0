"""Lets a test of the rules judge a saved recording of its job, in place of training again.

A test that is marked `replayed` runs twice: on the files in `recordings/`, and live among the slow
tests. To record anew, on a quiet machine: `pytest -m "slow and replayed" --save-recordings`.
"""

import gzip
import re
import socket
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import uplift_nb
from uplift_nb._core.privacy import anonymise

FOLDER = Path(__file__).with_name("recordings")
_PLACES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(FOLDER.parents[1]))


@dataclass
class _Test:
    stem: Path
    is_live: bool
    recordings: list = field(default_factory=list)

    def path(self, number):
        return self.stem.with_name(f"{self.stem.name}{f'-{number + 1}' * bool(number)}.uplift")


_current = []


def is_live():
    return not _current or _current[0].is_live


def obtain(record):
    """The test's next recording. `record` makes it, if the test is live."""
    if not _current:
        return record()
    [test] = _current
    recording = record() if test.is_live else uplift_nb.load(test.path(len(test.recordings)))
    test.recordings.append(recording)
    return recording


def _save(recording, path):
    """With nothing of the machine's folders or its name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    recording.save(path, overwrite=True)
    text = gzip.decompress(path.read_bytes()).decode()
    for place in _PLACES:
        text = text.replace(f"{anonymise(place)}/", "")
    text = re.sub(rf'"host": ?"{re.escape(socket.gethostname())}"', '"host":"host"', text)
    lines = text.splitlines(keepends=True)
    path.write_bytes(b"".join(gzip.compress(line.encode(), mtime=0) for line in lines))


def pytest_addoption(parser):
    parser.addoption("--save-recordings", action="store_true", help="of live tests that pass")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("replayed"):
        live = pytest.param("live", marks=pytest.mark.slow)
        metafunc.parametrize("source_of_recordings", ["saved", live], indirect=True)


@pytest.fixture(autouse=True)
def source_of_recordings(request):
    if not hasattr(request, "param"):
        yield
        return
    name = re.sub(r"\[(saved|live)-?|\W+", "_", request.node.name.removeprefix("test_")).strip("_")
    stem = FOLDER / request.path.stem.removeprefix("test_") / name
    _current.append(_Test(stem, request.param == "live"))
    yield
    _current.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if _current and is_live() and item.config.getoption("--save-recordings"):
        for number, recording in enumerate(_current[0].recordings):
            _save(recording, _current[0].path(number))
    return result
