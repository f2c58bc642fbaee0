"""Debian's Prometheus scrapes our exporter and Debian's node_exporter, and we ask it."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from math import isnan
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from monitored import PATIENCE_S, answering, free_ports, made_up, node_exporter, prometheus, until
from system import program

from uplift_nb import UpliftError
from uplift_nb._core.cluster import Worker
from uplift_nb._core.workers import Scraped
from uplift_nb._frontends.notebook import cluster, extension
from uplift_nb._monitoring import promql
from uplift_nb._monitoring.exporter import exposed
from uplift_nb._monitoring.prometheus import Prometheus
from uplift_nb._monitoring.prometheus_nodes import read_nodes
from uplift_nb._monitoring.prometheus_workers import read_workers
from uplift_nb._recorder.faults import Faults

HOST = socket.gethostname()
ODD = '<b>"a\\b"</b> {é}|.*'
RECORDED = Path(__file__).parents[3] / "shared/device-data/dcgm-8xh100-excerpt.prom"
BLANK = 9223372036854775794
GPUS = f"""\
DCGM_FI_DEV_GPU_UTIL{{gpu="0",Hostname="{HOST}"}} 97
DCGM_FI_DEV_GPU_UTIL{{gpu="1",Hostname="{HOST}"}} 12
DCGM_FI_DEV_GPU_UTIL{{gpu="2",Hostname="{HOST}"}} {BLANK}
DCGM_FI_DEV_GPU_TEMP{{gpu="0",Hostname="{HOST}"}} 71
DCGM_FI_DEV_GPU_TEMP{{gpu="1",Hostname="{HOST}"}} {BLANK}
DCGM_FI_DEV_POWER_USAGE{{gpu="0",Hostname="{HOST}"}} 312.4
DCGM_FI_PROF_GR_ENGINE_ACTIVE{{gpu="0",GPU_I_ID="1",hostname="mig-node"}} 0.2
DCGM_FI_PROF_GR_ENGINE_ACTIVE{{gpu="0",GPU_I_ID="2",hostname="mig-node"}} 0.6
"""


def counters(handler):
    now_ms = time.time_ns() // 10**6
    lines = [
        'node_uname_info{nodename="counted"} 1',
        "node_memory_MemTotal_bytes 400",
        "node_memory_MemAvailable_bytes 300",
        f'node_cpu_seconds_total{{cpu="0",mode="idle"}} {now_ms * 6e-4}',
        *(f'node_disk_read_bytes_total{{device="{d}"}} {now_ms * 1e5}' for d in ("sda", "dm-0")),
        *(
            f'node_network_receive_bytes_total{{device="{device}"}} {now_ms * 1e5}'
            for device in ("eth0", "ib0", "lo", "veth1")
        ),
    ]
    handler.send(200, "".join(f"{line} {now_ms}\n" for line in lines).encode())


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    port, node, odd, *ports = free_ports(9)
    jobs = {
        "training": {target: {} for target in ports[:3]},
        "scripts": {target: {} for target in ports[3:]},
        "odd": {odd: {"team": ODD, "host": "renames ours"}},
        "node": {node: {}},
    }
    lines = GPUS + (RECORDED.read_text() if RECORDED.exists() else "")
    with ExitStack() as stack:
        jobs["counted"] = {stack.enter_context(answering(counters)).server_port: {}}
        stack.enter_context(node_exporter(folder, node, lines))
        stack.enter_context(prometheus(folder, port, jobs))
        address = f"http://127.0.0.1:{port}"
        server = Prometheus(address)
        until(lambda: server.ask({"up": 'up{job="node"} == 1'})["up"])
        yield SimpleNamespace(address=address, server=server, ports=ports, odd=odd)


def three_workers(stack, real):
    """The one on the last port waits for input. Each can be stopped by itself."""
    stops = []
    for number, wait in enumerate((0.01, 0.01, 0.15)):
        run = partial(made_up, 100, wait, 0.04, 0.16 - wait, host=HOST, worker=Worker(number, 3))
        stops.append(stack.enter_context(ExitStack()))
        stops[-1].enter_context(exposed(real.ports[number], run, Faults()))
    return stops


def frame_with(real, *phrases, job="training"):
    def look():
        found = cluster.read(real.server, f'job="{job}"')
        text = " ".join(found.text("").split())
        return all(phrase in text for phrase in phrases) and found

    return until(look)


def test_from_workers_to_the_magic(real, capsys):
    with ExitStack() as stack:
        stops = three_workers(stack, real)
        stack.enter_context(exposed(real.odd, partial(made_up, host=ODD), Faults()))
        until(lambda: read_nodes(real.server, [Scraped({}, HOST)])[0].cpu >= 0)
        found = frame_with(real, "Worker 2 holds the others back", "3 workers")
        slow = next(row for row in found.workers.rows if row.is_straggler)
        assert (slow.input_wait_s, slow.compute_s, slow.sync_s) == pytest.approx((0.15, 0.04, 0.01))
        assert slow.gpus[:2] == pytest.approx((0.97, 0.12)) and isnan(slow.gpus[2])
        assert slow.extras["GPU peak"] == "71 °C 312 W"
        assert slow.extras["CPU"].endswith("%") and slow.extras["RAM"].endswith("%")

        magic = extension._Extension(None).uplift
        magic(f"cluster {real.address} --label job=training --seconds 0")
        assert f"Worker 2 on {HOST} spends 150 ms" in capsys.readouterr().out

        (odd,) = until(lambda: read_workers(real.server, promql.matchers([f"team={ODD}"])))
        assert odd.host == ODD and odd.step_s == pytest.approx(0.05)
        assert "<b>&quot;" not in cluster.read(real.server, "").html("")
        frame_with(real, "3 workers")
        assert "several jobs" in cluster.read(real.server, "").headline.summary

        stops[2].close()
        found = frame_with(real, "1 of 3 workers is not reporting", "out of reach): worker 2")
        assert isnan(next(row for row in found.workers.rows if row.remark == "down").step_s)


@given(st.text(st.characters(codec="utf-8"), min_size=1))
@example('"} or vector(1) # \\')
@example("a|b\n$1.*`'")
def test_any_label_value_reaches_prometheus_as_itself(real, value):
    def labelled(text):  # only here does a dollar sign have a meaning
        return f'label_replace(vector(1), "v", {promql.quoted(text.replace("$", "$$"))}, "", "")'

    pattern = promql.one_of("v", [value]).removeprefix("v=~")
    found = real.server.ask(
        {
            "equal": f"absent(nothing{{{promql.matchers([f'v={value}'])}}})",
            "itself": f'label_replace({labelled(value)}, "hit", "yes", "v", {pattern})',
            "other": f'label_replace({labelled(value + "x")}, "hit", "yes", "v", {pattern})',
        }
    )
    assert found["equal"][0].labels == {"v": value}
    assert found["itself"][0].labels == {"v": value, "hit": "yes"}
    assert "hit" not in found["other"][0].labels


def test_a_long_query_is_posted(real):
    instances = promql.one_of("job", ["node", *(f"job-{n}.example" for n in range(2000))])
    assert len(real.server.ask({"up": f"up{{{instances}}}"})["up"]) == 1


def test_a_card_that_is_split_by_mig(real):
    (node,) = read_nodes(real.server, [Scraped({}, "mig-node")])
    assert node.gpu_use == pytest.approx((0.4,)) and not node.has_node_exporter


def test_the_rates_of_a_machine_that_has_only_just_been_scraped(real):
    def rates():
        (node,) = read_nodes(real.server, [Scraped({}, "counted")])
        found = node.cpu, node.memory, node.disk_bytes_per_s, node.network_bytes_per_s
        return found == pytest.approx((0.4, 0.25, 1e8, 2e8), rel=0.01)

    assert until(rates)


@pytest.mark.skipif(not RECORDED.exists(), reason="there is no ../shared/device-data")
def test_recorded_dcgm_output(real):
    (node,) = read_nodes(real.server, [Scraped({}, "gpu-node-1")])
    assert node.gpu_use == (0,) * 8
    assert node.gpu_temperature_c == (30, 29, 26, 29, 28, 26, 28, 26)
    assert node.gpu_power_w[0] == pytest.approx(113.611)


@pytest.mark.slow
def test_a_kernel_updates_one_output_and_leaves_it_at_an_interrupt(real):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(startup_timeout=PATIENCE_S)
    messages = []

    def notice(message):
        messages.append((message["msg_type"], message["content"]))
        if [kind for kind, _ in messages[-2:]] == ["display_data", "update_display_data"]:
            manager.interrupt_kernel()

    def run(**options):
        messages.clear()
        code = f"%load_ext uplift_nb\n%uplift cluster {real.address} --label job=training"
        reply = client.execute_interactive(code, output_hook=notice, timeout=PATIENCE_S, **options)
        assert reply["content"]["status"] == "ok"
        return [content for kind, content in messages if kind.endswith("display_data")]

    with ExitStack() as stack:
        stack.callback(manager.shutdown_kernel, now=True)
        stack.callback(client.stop_channels)
        three_workers(stack, real)
        frame_with(real, "Worker 2 holds the others back")
        frames = run(allow_stdin=True)
        assert len(frames) >= 3 and len({f["transient"]["display_id"] for f in frames}) == 1
        assert "live, " in frames[0]["data"]["text/html"]
        assert "as of " in frames[-1]["data"]["text/html"]
        assert "Worker 2 holds the others back" in frames[-1]["data"]["text/html"]
        manager.interrupt_kernel = lambda: None
        assert "as of " in run(allow_stdin=False)[-1]["data"]["text/plain"]


@pytest.mark.slow
def test_tls(tmp_path, monkeypatch):
    key, certificate, (port,) = tmp_path / "key", tmp_path / "certificate", free_ports(1)
    command = "req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    openssl = [program("openssl", package="openssl"), *command.split()]
    subprocess.run([*openssl, "-keyout", key, "-out", certificate], check=True)
    config = {"tls_server_config": {"cert_file": str(certificate), "key_file": str(key)}}
    (tmp_path / "web.yml").write_text(json.dumps(config))
    server = Prometheus(f"https://127.0.0.1:{port}")
    with prometheus(tmp_path, port, {}, f"--web.config.file={tmp_path / 'web.yml'}"):
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert until(lambda: server.ask({"one": "vector(1)"}))["one"][0].value == 1
        monkeypatch.delenv("SSL_CERT_FILE")
        with pytest.raises(UpliftError, match="certificate that is not trusted"):
            server.ask({"one": "vector(1)"})


SCRIPT = """
import time
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
delay = 0.2 if strategy.cluster_resolver.task_id == 1 else 0.0

def rows():
    while True:
        time.sleep(delay)
        yield [1.0]

def dataset(context):
    return tf.data.Dataset.from_generator(rows, output_signature=tf.TensorSpec([1]))

with strategy.scope():
    weight = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM)

@tf.function
def step(batch):
    strategy.run(lambda x: weight.assign_add(tf.reduce_sum(x)), args=(batch,))

for batch in strategy.distribute_datasets_from_function(dataset):
    step(batch)
"""


@pytest.mark.slow
def test_real_workers_under_the_command(real, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    peers = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
    with ExitStack() as stack:
        for index in range(2):
            config = json.dumps({"cluster": peers, "task": {"type": "worker", "index": index}})
            command = ["run", "--expose", str(real.ports[3 + index]), str(tmp_path / "train.py")]
            process = subprocess.Popen(
                [sys.executable, "-m", "uplift_nb", *command],
                env={**os.environ, "TF_CONFIG": config},
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
        found = frame_with(real, "Worker 1 holds the others back", job="scripts")
    assert "waiting for input" in found.headline.summary
