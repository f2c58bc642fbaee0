"""Google's real client against a loopback server. Nothing here looks credentials up."""

import json
import re
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import simulated_faults
from hypothesis import given
from hypothesis import strategies as st
from monitored import free_ports, made_up

import uplift_nb
from uplift_nb import Recording, UpliftError
from uplift_nb._core.measurements import Setting
from uplift_nb._core.past import as_past
from uplift_nb._core.windows import cut
from uplift_nb._monitoring import cloud, cloud_client, cloud_series
from uplift_nb._monitoring.cloud_metrics import Metric
from uplift_nb._views.timeline import timeline

monitoring = pytest.importorskip("google.cloud.monitoring_v3")
grpc = pytest.importorskip("grpc")
auth = pytest.importorskip("google.auth")
MetricDescriptor = pytest.importorskip("google.api.metric_pb2").MetricDescriptor

VM, TPU = "compute.googleapis.com/instance/", "tpu.googleapis.com/"
START = 1_700_000_000
SECRET = "ya29.s3cr3t"


def series(metric, values, *, first=START, kind="GAUGE", resource=None, unit="", **labels):
    """A point each minute, the first one ending a minute after `first`."""
    points = []
    for number, value in enumerate(values):
        end = {"seconds": first + 60 * (number + 1)}
        starts = {"DELTA": {"seconds": first + 60 * number, "nanos": 10**6}, "GAUGE": end}
        points.append(
            {
                "interval": {"start_time": starts.get(kind, {"seconds": 1}), "end_time": end},
                "value": {"int64_value" if isinstance(value, int) else "double_value": value},
            }
        )
    return monitoring.TimeSeries(
        metric={"type": metric, "labels": labels},
        resource={"labels": resource or {"instance_id": "11"}},
        metric_kind=kind,
        unit=unit,
        points=points[::-1],
    )


def vm(first=START, minutes=5):
    def each(metric, value, kind="GAUGE", **facts):
        return series(metric, [value] * minutes, first=first, kind=kind, **facts)

    chip = {"resource": {"worker_id": "11"}, "accelerator_id": "11-0"}
    return [
        series(
            f"{VM}cpu/utilization", np.arange(1, minutes + 1) / 10, first=first, instance_name="a"
        ),
        each(f"{VM}cpu/utilization", 0.9, resource={"instance_id": "22"}, instance_name="b"),
        each(f"{VM}disk/read_bytes_count", 6 * 10**9, "DELTA", device_name="boot"),
        each(f"{VM}disk/average_io_latency", 2500.0, device_name="boot"),
        each(f"{VM}network/received_bytes_count", 12 * 10**8, "DELTA", loadbalanced="false"),
        each(f"{VM}network/received_bytes_count", 6 * 10**8, "DELTA", loadbalanced="true"),
        each(f"{TPU}accelerator/duty_cycle", 35, **chip),
        each(f"{TPU}accelerator/memory_used", 8 * 10**9, **chip),
        each(f"{TPU}accelerator/memory_total", 16 * 10**9, **chip),
        each(f"{TPU}accelerator/duty_cycle", 99, resource={"worker_id": "x"}, accelerator_id="x-0"),
    ]


class Service:
    """Filters and pages as Google's does: a page counts points, and may cut a series in two."""

    def __init__(self):
        self.series, self.units, self.requests = vm(), {}, []
        self.page_points, self.before = 1000, lambda request, context: None

    def list(self, request, context):
        self.requests.append(request)
        self.before(request, context)
        metric, *conditions = request.filter.split(" AND ")
        found = [s for s in self.series if metric == f'metric.type = "{s.metric.type}"']
        for condition in conditions:
            owner, key, values = re.fullmatch(
                r"(\w+)\.labels\.(\w+) = one_of\((.*)\)", condition
            ).groups()
            values = json.loads(f"[{values}]")
            assert len(values) <= 100
            found = [s for s in found if getattr(s, owner).labels.get(key) in values]
        window = request.interval
        points = [
            (one, point)
            for one in found
            for point in one.points
            if window.start_time < point.interval.end_time <= window.end_time
        ]
        first = int(request.page_token or 0)
        last = first + self.page_points
        page = monitoring.ListTimeSeriesResponse(next_page_token=str(last) * (last < len(points)))
        for one, point in points[first:last]:
            part = monitoring.TimeSeries(one)
            part.points = [point] if request.view.name == "FULL" else []
            page.time_series.append(part)
        return page

    def describe(self, request, context):
        return MetricDescriptor(unit=self.units[request.name.partition("/metricDescriptors/")[2]])


def client_at(port):
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    transport = monitoring.MetricServiceClient.get_transport_class("grpc")(channel=channel)
    return monitoring.MetricServiceClient(transport=transport)


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch):
    def refuse(*_, **__):
        raise auth.exceptions.DefaultCredentialsError(SECRET)

    monkeypatch.setattr(auth, "default", refuse)


@pytest.fixture
def service():
    service, unary = Service(), grpc.unary_unary_rpc_method_handler
    methods = {
        "ListTimeSeries": unary(
            service.list,
            monitoring.ListTimeSeriesRequest.deserialize,
            monitoring.ListTimeSeriesResponse.serialize,
        ),
        "GetMetricDescriptor": unary(
            service.describe,
            monitoring.GetMetricDescriptorRequest.deserialize,
            MetricDescriptor.SerializeToString,
        ),
    }
    handler = grpc.method_handlers_generic_handler("google.monitoring.v3.MetricService", methods)
    with ThreadPoolExecutor(2) as pool:
        server = grpc.server(pool, [handler])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        with client_at(port) as service.client:
            yield service
        server.stop(0).wait()


def run_on(host="a", start=START + 30):
    """Four minutes long."""
    return made_up(240, 0.5, 0.5, setting=Setting(start, host))


def overlay(service, *runs, **options):
    recording = Recording(runs or [run_on()])
    return recording.with_cloud_monitoring("my-project", client=service.client, **options)


def rows(recording, device):
    return recording.devices[recording.devices.device == device]


def note(recording):
    return recording._runs[-1].unavailable.get("Cloud Monitoring", "")


def failure(action):
    with pytest.raises(UpliftError) as caught:
        action()
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    (line,) = str(caught.value).splitlines()
    return line


@pytest.mark.parametrize("page_points", [1000, 2])
def test_series_land_on_the_runs_time_in_our_units(service, page_points):
    service.page_points = page_points
    found = overlay(service)
    assert set(found.devices.device) == {"cloud:cpu", "cloud:disk:boot", "cloud:net", "cloud:tpu:0"}
    cpu, disk, tpu = (rows(found, f"cloud:{name}") for name in ("cpu", "disk:boot", "tpu:0"))
    assert list(cpu.time_s) == [30, 90, 150, 210, 270] and set(cpu.span_s) == {60}
    assert list(cpu.utilization) == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5])
    assert list(tpu.utilization) == pytest.approx([0.35] * 5) and set(tpu.memory_bytes) == {8e9}
    assert list(disk.read_bytes_per_s) == pytest.approx([1e8] * 5, rel=1e-4)
    assert set(disk.latency_s) == {0.0025} and disk.write_bytes_per_s.isna().all()
    assert list(rows(found, "cloud:net").read_bytes_per_s) == pytest.approx([3e7] * 5, rel=1e-4)
    assert not note(found)
    assert {request.name for request in service.requests} == {"projects/my-project"}
    assert any(request.page_token for request in service.requests) == (page_points == 2)
    assert re.search(r"Cloud · TPU 0 +35% busy · 8 of 16 GB", repr(found))
    assert re.search(r"Cloud · disk boot +read 100 MB/s · 2.5 ms each", repr(found))


def test_the_part_that_is_late_is_missing_and_a_later_call_fills_it(service):
    first = int(time.time()) - 280
    service.series = vm(first, 2)
    early = overlay(service, run_on(start=first + 30))
    assert list(rows(early, "cloud:cpu").time_s) == [30, 90]
    assert note(early).startswith("no points yet for the last 3 min of the run")
    assert "ask again in" in note(early) and "Cloud Monitoring: no points yet" in repr(early)
    lane = next(lane for lane in timeline(early._runs[0]).lanes if lane.label == "Cloud · CPU")
    assert lane.gaps[-1] and not lane.gaps[0]
    assert np.isnan(lane.series[0].values[-1]) and lane.figure == "18% busy · no points for 62%"
    service.series = vm(first)
    later = overlay(service, *early._runs)
    assert len(rows(later, "cloud:cpu")) == 5 and not note(later)
    assert len(rows(early, "cloud:cpu")) == 2


def test_a_long_run_is_covered_from_its_start_and_can_be_saved(service, tmp_path):
    whole = run_on()
    past = as_past([cut(whole, 0, 200)])
    found = overlay(service, replace(cut(whole, 200), past=past))
    assert list(rows(found, "cloud:cpu").time_s) == [30, 90, 150, 210, 270]
    found.save(tmp_path / "run.uplift")
    loaded = uplift_nb.load(tmp_path / "run.uplift")
    assert loaded.devices.equals(found.devices)
    assert overlay(service, *loaded._runs).devices.equals(found.devices)


def test_empty_replies(service):
    service.series = []
    found = overlay(service)
    assert found.devices.empty and "no series of a" in note(found)
    service.series = vm(START - 1800)
    assert note(overlay(service)) == "no points for this run"


def test_a_run_shorter_than_a_point(service):
    found = overlay(service, made_up(20, 0.5, 0.5, setting=Setting(START + 70, "a")))
    assert list(rows(found, "cloud:cpu").utilization) == [0.2]
    assert "from outside this run" in note(found)


def test_each_host_gets_its_own_series(service):
    hosts = ["a.c.my-project.internal", "b", *(f'odd"\\{number}' for number in range(120))]
    found = overlay(service, *map(run_on, hosts))
    assert rows(found, "cloud:cpu").groupby("run").utilization.max().to_dict() == {0: 0.5, 1: 0.9}
    assert set(rows(found, "cloud:tpu:0").run) == {0}
    assert "no series of odd" in note(found) and "TPU series there are of 11 and x" in note(found)


@pytest.mark.parametrize("instance", ["b", "22", {"pod": "b"}])
def test_a_host_under_another_name(service, instance):
    assert set(overlay(service, run_on("pod"), instance=instance).devices.utilization) == {0.9}


def test_a_name_that_two_vms_have_is_not_guessed_at(service):
    twin = {"resource": {"instance_id": "33"}, "instance_name": "a"}
    service.series.append(series(f"{VM}cpu/utilization", [1.0] * 5, **twin))
    found = overlay(service)
    assert found.devices.empty and "(11 and 33)" in note(found)


def test_one_host_of_a_tpu_slice(service):
    service.series = [
        series(f"{TPU}cpu/utilization", [use] * 5, resource={"node_id": "pod", "worker_id": n})
        for n, use in (("0", 20.0), ("1", 80.0))
    ]
    assert set(overlay(service, run_on("t1v-w-1"), instance="pod").devices.utilization) == {0.8}
    assert "names several machines" in note(overlay(service, instance="pod"))


def test_metrics_of_the_users_choice(service):
    service.series += [
        series(f"{VM}tpu/duty", [0.6] * 5, unit="10^2.%", accelerator_id="0"),
        series("agent.example/sent", range(0, 4200, 600), first=START - 60, kind="CUMULATIVE"),
        series("agent.example/heat", [70.0] * 5, unit="Cel"),
    ]
    service.units["agent.example/sent"] = "kBy"
    metrics = {
        "tpu.utilization": f"{VM}tpu/duty",
        "net.write_bytes_per_s": "agent.example/sent",
        "gpu.utilization": "agent.example/heat",
        "memory.memory_bytes": "agent.example/typo",
    }
    found = overlay(service, metrics=metrics)
    assert set(rows(found, "cloud:tpu:0").utilization) == {0.6}
    assert set(rows(found, "cloud:net").write_bytes_per_s) == {1e4}
    assert "heat is in Cel" in note(found) and "typo has no numbers for a" in note(found)


@given(
    st.lists(st.tuples(st.integers(0, 59), st.lists(st.integers(0, 10**9), min_size=1)), max_size=3)
)
def test_no_byte_is_lost_or_counted_twice_however_series_are_offset(parts):
    found = []
    for offset, counts in parts:
        ends = START + offset + 60 * np.arange(len(counts))
        points = {end: (end - 60, count) for end, count in zip(ends, counts, strict=True)}
        found.append(cloud_client.TimeSeries({}, {}, "delta", "", points))
    figures = {}
    cloud_series.add(figures, Metric("net", "read_bytes_per_s", ""), found, "By", 1)
    devices = cloud_series.devices(figures, START, 0, np.inf)
    total = sum((device["read_bytes_per_s"] * device.span_s).sum() for device in devices)
    assert total == pytest.approx(sum(sum(counts) for _, counts in parts))


@pytest.mark.parametrize("fault", simulated_faults.FAULTS)
def test_verdicts_stay_as_they_were(service, fault):
    (run,) = simulated_faults.simulate(fault)._runs
    run = replace(run, setting=Setting(START, "a"))
    before, after = (uplift_nb.diagnose(r) for r in (Recording([run]), overlay(service, run)))
    assert after.findings == before.findings and "Cloud · CPU" in str(after)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("PERMISSION_DENIED", "roles/monitoring.viewer"),
        ("UNAUTHENTICATED", "refused the credentials"),
        ("RESOURCE_EXHAUSTED", "quota"),
        ("NOT_FOUND", "knows no project my-project"),
        ("INTERNAL", "failed (INTERNAL)"),
    ],
)
def test_a_refusal_on_a_later_page(service, code, words):
    def refuse(request, context):
        if request.page_token:
            context.abort(grpc.StatusCode[code], f"Bearer {SECRET}\nis bad")

    service.page_points, service.before = 2, refuse
    assert words in failure(lambda: overlay(service))


def test_a_metric_that_the_project_lacks_is_passed_over(service):
    def refuse(request, context):
        if TPU in request.filter:
            context.abort(grpc.StatusCode.NOT_FOUND, "no such metric")

    service.before = refuse
    assert set(overlay(service).devices.device) == {"cloud:cpu", "cloud:disk:boot", "cloud:net"}


@pytest.mark.parametrize("pause_s", [0.1, 60])
def test_one_deadline_covers_all_pages(service, monkeypatch, pause_s):
    monkeypatch.setattr(cloud_client, "DEADLINE_S", 0.5)
    done = threading.Event()
    service.page_points, service.before = 1, lambda *_: done.wait(pause_s)
    try:
        assert "within 0.5 s" in failure(lambda: overlay(service))
    finally:
        done.set()


def test_credentials_are_looked_up_only_where_a_file_holds_them(monkeypatch, tmp_path):
    """Google's look-up goes on to a metadata service if it finds no file."""
    looked, stored = [], tmp_path / "application_default_credentials.json"
    monkeypatch.setattr(auth, "default", lambda: looked.append(True))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    for text, count in ((None, 0), ('{"credential_source": {}}', 0), ('{"type": "x"}', 1)):
        if text:
            stored.write_text(text)
        assert "client=" in failure(lambda: Recording([run_on()]).with_cloud_monitoring("project"))
        assert len(looked) == count


def test_no_server_no_credentials_and_no_client(monkeypatch):
    ask = Recording([run_on()]).with_cloud_monitoring
    with client_at(free_ports(1)[0]) as client:
        assert "cannot be reached" in failure(lambda: ask("my-project", client=client))
    assert "No Google Cloud credentials" in failure(lambda: ask("my-project"))
    monkeypatch.setitem(sys.modules, "google.cloud.monitoring_v3", None)
    assert "uplift-nb[cloud]" in failure(lambda: ask("my-project"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"project": "a b"}, "project's ID"),
        ({"project": None}, "project's ID"),
        ({"metrics": ["a"]}, "cannot be a list"),
        ({"metrics": {"tpu": "a/b"}}, "Choose from tpu.utilization"),
        ({"metrics": {"tpu.utilization": 'a/b" OR "'}}, "needs a metric type"),
        ({"client": "key.json"}, "MetricServiceClient"),
        ({"instance": 11}, "as a string"),
        ({"instance": {"z": "b"}}, "was recorded on 'a'"),
        ({"instance": "b", "runs": [run_on("a"), run_on("b")]}, "a mapping"),
        ({"runs": []}, "no steps"),
        ({"runs": [made_up(setting=Setting())]}, "wall-clock"),
    ],
)
def test_bad_arguments(service, change, words):
    given = {"runs": [run_on()], "project": "p", "metrics": None, "client": service.client}
    assert words in failure(lambda: cloud.overlaid(**{**given, **change}))
    assert not service.requests
