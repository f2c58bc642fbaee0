"""What a worker serves, and that serving it harms nothing."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import psutil
import pytest
from monitored import PATIENCE_S, free_ports, made_up, scrape, until
from prometheus_client import REGISTRY

import uplift_nb
from uplift_nb._core.cluster import Worker
from uplift_nb._core.measurements import Stage
from uplift_nb._monitoring import exporter
from uplift_nb._monitoring.exporter import exposed, parse_address
from uplift_nb._recorder.faults import Faults


@pytest.fixture
def port():
    return free_ports(1)[0]


def served(port, run):
    with exposed(port, lambda: run, Faults()):
        return scrape(port)


def listening():
    process = psutil.Process()
    found = getattr(process, "net_connections", None) or process.connections
    return {tuple(c.laddr) for c in found() if c.status == psutil.CONN_LISTEN}


def train(steps):
    for _ in range(steps):
        with uplift_nb.step(examples=8):
            time.sleep(0.002)


def test_the_public_metrics(port):
    run = made_up(sync=0.05, worker=Worker(1, 3), ago_s=1000)
    stages = [Stage("map", "", "map", per_batch_s=0.08, parallelism=n) for n in (2, 4)]
    found = served(port, replace(run, stages=tuple(stages)))
    assert 1000 <= found.pop("uplift_nb_last_step_age_seconds") < 1000 + PATIENCE_S
    assert found == pytest.approx(
        {
            "uplift_nb_worker_info a worker 1 3": 1,
            "uplift_nb_steps_total": 100,
            "uplift_nb_step_seconds": 0.1,
            "uplift_nb_slowest_stage_seconds": 0.04,
            "uplift_nb_examples_per_second": 320,
            "uplift_nb_step_part_seconds input_wait": 0.01,
            "uplift_nb_step_part_seconds compute": 0.04,
            "uplift_nb_step_part_seconds host": 0,
            "uplift_nb_step_part_seconds sync": 0.05,
        }
    )


def test_what_is_unknown_is_left_out(port):
    parts = [name.split()[1] for name in served(port, made_up(wait=np.nan)) if "part" in name]
    assert parts == ["compute", "host"]
    assert not [name for name in served(port, made_up(1)) if "step_seconds" in name]


@pytest.mark.parametrize(("step_s", "count"), [(0.1, 400), (20.0, 10)])
def test_figures_follow_the_latest_steps(port, step_s, count):
    compute = np.r_[np.full(500, 3 * step_s), np.full(count, step_s)]
    found = served(port, made_up(len(compute), 0, compute))
    assert found["uplift_nb_step_seconds"] == pytest.approx(step_s)


def test_a_recording_is_served_on_loopback_and_leaves_nothing(port, monkeypatch):
    config = '{"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 1}}'
    monkeypatch.setenv("TF_CONFIG", config)
    before, info = listening(), f"uplift_nb_worker_info {socket.gethostname()} worker 1 2"
    with uplift_nb.record():
        assert listening() == before
    with uplift_nb.record(expose=port):
        assert listening() - before == {("127.0.0.1", port)}
        assert scrape(port) == {info: 1, "uplift_nb_steps_total": 0}
        train(12)
        found = scrape(port)
        assert found[info] == 1 and found["uplift_nb_steps_total"] in (11, 12)
        assert found["uplift_nb_step_seconds"] >= 0.002
    assert listening() == before
    assert not [metric for metric in REGISTRY.collect() if "uplift" in metric.name]
    with uplift_nb.record(expose=f"localhost:{port}"):
        assert info in scrape(port)


def test_a_port_that_is_taken_costs_one_line(port, capsys):
    with socket.create_server(("127.0.0.1", port)), uplift_nb.record(expose=port) as recorder:
        train(3)
    (line,) = capsys.readouterr().err.splitlines()
    assert str(port) in line and "Training goes on" in line
    assert len(recorder.snapshot().steps) == 3


@pytest.mark.parametrize(
    "address",
    [0, -1, 65536, True, 9464.0, "", ":9464", "a:", "a:b", "::1:80", "http://a:1", "u:secret@a:1"],
)
def test_a_malformed_address_is_refused(address):
    with pytest.raises(uplift_nb.UpliftError, match="HOST:PORT") as caught:
        uplift_nb.record(expose=address).__enter__()
    assert "secret" not in str(caught.value)


def test_addresses():
    assert parse_address("9464") == parse_address(np.int64(9464)) == ("127.0.0.1", 9464)
    assert parse_address("0.0.0.0:1") == ("0.0.0.0", 1)
    assert parse_address("[::1]:80") == ("::1", 80)


def test_silent_and_garbled_clients_keep_nobody_out_and_are_dropped(port, capsys, monkeypatch):
    monkeypatch.setattr(exporter._QuietHandler, "timeout", 0.5)
    before = set(threading.enumerate())
    with ExitStack() as stack, exposed(port, made_up, Faults()):
        clients = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE_S))
            for _ in range(5)
        ]
        clients.pop().sendall(b"\xff\x00 nonsense\r\n\r\n")
        assert scrape(port)["uplift_nb_steps_total"] == 100
        assert [client.recv(1) for client in clients] == [b""] * 4
    until(lambda: set(threading.enumerate()) <= before)
    assert capsys.readouterr().err == ""


def test_a_fault_is_said_once(port, capsys):
    with exposed(port, lambda: 1 / 0, Faults()):
        assert scrape(port) == scrape(port) == {}
    assert capsys.readouterr().err.count("turned off") == 1


FORKS = """
import os, socket, sys
import uplift_nb
from monitored import scrape

port, (wait, tell), (started, start) = int(sys.argv[1]), os.pipe(), os.pipe()
with uplift_nb.record(expose=port):
    if not os.fork():
        sys.exit()
    os.wait()
    assert scrape(port)
    if not os.fork():
        os.close(tell), os.write(start, b"x"), os.read(wait, 1), os._exit(0)
    os.read(started, 1)
socket.create_server(("127.0.0.1", port)).close()
os.close(tell), os.wait()
"""


def test_a_forked_child_neither_stops_it_nor_holds_its_port(port):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", FORKS, str(port)]
    assert subprocess.run(command, env=environment, timeout=PATIENCE_S).returncode == 0
