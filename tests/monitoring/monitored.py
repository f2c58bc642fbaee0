"""Made-up runs, and the servers that the monitoring tests start on loopback."""

import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from system import program

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Run, Setting, Steps
from uplift_nb._core.source import Source

PATIENCE_S = 90


def made_up(count=100, wait=0.01, compute=0.04, sync=np.nan, *, host="a", ago_s=0.0, **facts):
    """A run whose last step ended `ago_s` ago. `compute` leaves `sync` out."""
    ones, numbers = np.ones(count), np.zeros(count, dtype=np.int64)
    compute = ones * (compute + np.nan_to_num(sync))
    duration = np.nan_to_num(ones * wait) + compute
    start = np.cumsum(duration) - duration
    times = start, duration, ones * wait, compute, ones * 0
    steps = Steps(*times, ones * 32, ones * 0, start == 0, numbers, numbers - 1, ones * sync)
    setting = Setting(time.time() - duration.sum() - ago_s, host)
    return Run("loop", Source(), steps, count, **{"setting": setting, **facts})


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


def until(condition):
    end, last = time.monotonic() + PATIENCE_S, None
    while time.monotonic() < end:
        try:
            if last := condition():
                return last
        except (UpliftError, ConnectionError) as error:
            last = error
        time.sleep(0.1)
    raise AssertionError(f"still {last!r}")


def scrape(port, host="127.0.0.1"):
    """Each sample, by its name and its labels' values."""
    connection = HTTPConnection(host, port, timeout=PATIENCE_S)
    try:
        connection.request("GET", "/metrics")
        body = connection.getresponse().read().decode()
    finally:
        connection.close()
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(body)
        for sample in family.samples
    }


@contextmanager
def running(name, folder, *arguments):
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen([program(name, package=name), *arguments], stderr=log)
        try:
            yield
        finally:
            process.kill()
            process.wait()


def node_exporter(folder, port, lines=""):
    (folder / "gpus.prom").write_text(lines)
    collectors = ("cpu", "meminfo", "diskstats", "netdev", "uname", "textfile")
    return running(
        "prometheus-node-exporter",
        folder,
        f"--web.listen-address=127.0.0.1:{port}",
        "--collector.disable-defaults",
        *(f"--collector.{name}" for name in collectors),
        f"--collector.textfile.directory={folder}",
    )


def prometheus(folder, port, jobs, *arguments):
    """`jobs` maps each job's name to its ports, each with the labels of that target."""
    configs = [
        {
            "job_name": job,
            "static_configs": [
                {"targets": [f"127.0.0.1:{target}"], "labels": labels}
                for target, labels in targets.items()
            ],
        }
        for job, targets in jobs.items()
    ]
    config = {"global": {"scrape_interval": "2s"}, "scrape_configs": configs}
    (folder / "config.yml").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
    return running(
        "prometheus",
        folder,
        f"--config.file={folder / 'config.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address=127.0.0.1:{port}",
        *arguments,
    )


@contextmanager
def answering(answer):
    """A server that leaves each request to `answer(handler)`, and keeps them in `.requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self)
            with suppress(OSError):
                answer(self)

        do_POST = do_GET

        def send(self, status, body=b"", **headers):
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.ending = [], threading.Event()
        server.where = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.ending.set()
            server.shutdown()
