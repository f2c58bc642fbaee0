"""Layers under a slow input that cannot be caused here, on made-up readings."""

from dataclasses import replace
from math import nan

import numpy as np
import pytest
from test_properties import run_of

from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Stage
from uplift_nb._core.risks import StageRisks
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._views.report import Report

READER = Stage(
    "TFRecordDataset", "TFRecordDataset", "reader", reads_files=True, risks=StageRisks(None)
)
READER = replace(READER, per_batch_s=0.04, per_element_s=1e-3, element_bytes=1e6, elements=99)
STEADY = [(0.04, 0.01, 0.0)] * 200
# Stalls for one second in every two.
FITFUL = ([(0.0, 0.02, 0.0)] * 50 + [(0.08, 0.02, 0.0)] * 10) * 5
TIMES = np.arange(1, 41) / 4
STALLED = (TIMES - 0.125) % 2 > 1


def top(rows, **devices):
    devices = {"process": {}, "cpu": {"utilization": 0.1}} | devices
    devices["process"] = {"utilization": 0.05, "read_bytes_per_s": 0} | devices["process"]
    cores = {f"core:{n}": {"utilization": 0.1} for n in range(4)}
    made = tuple(
        Device(
            f"{name}:a" if name in ("net", "disk") else name,
            name.partition(":")[0],
            TIMES,
            np.full(len(TIMES), 0.25),
            {metric: np.ones(len(TIMES)) * value for metric, value in metrics.items()},
        )
        for name, metrics in (devices | cores).items()
    )
    return Report(
        judge([run_of(rows, stages=(READER,), devices=made, cores=4, framework="TensorFlow")])
    ).findings[0]


def disk(busy, queue, written=0):
    values = {"utilization": busy, "queue_depth": queue, "write_bytes_per_s": written}
    return {"disk": values, "process": {"read_bytes_per_s": 2e7}}


@pytest.mark.parametrize(
    ("rows", "devices", "layer", "helps"),
    [
        (STEADY, disk(0.99, 30), "storage", False),
        (STEADY, disk(0.99, 1), "storage", True),
        (FITFUL, disk(0.6, 9, 3e8 * STALLED), "storage", False),
        (STEADY, {"net": {"read_bytes_per_s": 2e7, "utilization": 0.95}}, "network", False),
        (STEADY, {"net": {"read_bytes_per_s": 2e7, "utilization": 0.1}}, "network", True),
        (FITFUL, {"net": {"read_bytes_per_s": 9e9 * STALLED, "utilization": nan}}, "network", True),
    ],
)
def test_the_layer_decides_whether_to_read_in_parallel(rows, devices, layer, helps):
    finding = top(rows, **devices)
    assert (finding.cause, finding.layer) == ("input", layer)
    assert ("will help" in finding.summary) == ("num_parallel_reads" in finding.fix) == helps


@pytest.mark.parametrize(
    "devices",
    [
        pytest.param(disk(0.99, 30) | {"process": {}}, id="another process's reads"),
        pytest.param(disk(0.02, 0), id="reads that never wait"),
        pytest.param({"io": {"pressure": 0.9}}, id="pressure from elsewhere"),
        pytest.param({"net": {"read_bytes_per_s": 2e5}}, id="chatter on the network"),
        pytest.param({"cpu": {"throttled_quota": 0.9, "quota_utilization": 0.2}}, id="bursts"),
    ],
)
def test_one_signal_names_no_layer(devices):
    assert top(STEADY, **devices).layer is None
