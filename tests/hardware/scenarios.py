"""A job that needs no framework, for scenarios in which only the hardware matters."""

import itertools
import time

import uplift_nb
from uplift_nb._api import process

PATIENCE_S = 60


def samples_of(device):
    logs = process.session.recorders[-1].logs
    history = logs[-1].devices._histories.get(device) if logs else None
    return len(history.rows()) if history else 0


def train(device="gpu:0", samples=6, *, step=lambda sample: 0.02, until=lambda: True):
    """Goes on until `device` has been sampled that often, however slow the machine is.

    `step` gets the number of samples so far, may change the hardware, and gives the step's length.
    """
    deadline = time.monotonic() + PATIENCE_S
    with uplift_nb.record() as recorder:
        for number in itertools.count(1):
            with uplift_nb.step(examples=64):
                time.sleep(step(samples_of(device)))
                assert time.monotonic() < deadline, f"{device} was not sampled"
                assert not process.session.faults.off
                if number >= 25 and samples_of(device) >= samples and until():
                    break
    assert "internal error" not in str(uplift_nb.diagnose().to_dict()["unavailable"])
    return recorder.snapshot()


def train_with_gpus(count):
    """Each card has a thread of its own, so the last may be sampled before the first."""
    names = ["cpu", *(f"gpu:{number}" for number in range(count))]
    return train(samples=0, until=lambda: min(map(samples_of, names)) >= 3)


def verdict(*arguments, **options):
    return uplift_nb.diagnose(train(*arguments, **options))


def latest(recording, prefix="gpu"):
    """The last known value of each reading, by device."""
    devices = recording.devices
    return devices[devices.device.str.startswith(prefix)].groupby("device").last()


def unavailable(recording):
    return uplift_nb.diagnose(recording).to_dict()["unavailable"]


def found(report):
    return {f.id: f.severity for f in report.findings}


def expect(report, cause, finding, *says):
    assert (report.cause, report.findings[0].id) == (cause, finding), str(report)
    top = report.findings[0]
    for words in says:
        assert words in " ".join([top.summary, top.fix, *top.evidence]), str(report)
    return top


def expect_nothing(report):
    assert (report.cause, found(report)) == ("compute", {}), str(report)


def expect_no_fault(report):
    """For a card that is idle or does not tell its use, which is no evidence of health."""
    assert report.cause in ("compute", "unknown"), str(report)
    assert set(found(report)) <= {"idle-device"}, str(report)
