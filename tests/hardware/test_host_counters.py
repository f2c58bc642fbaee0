"""The host's counters, from trees of the kernel's files."""

from collections import namedtuple
from itertools import count
from types import SimpleNamespace

import psutil
import pytest
from amd_driver import write_files
from scenarios import train, unavailable

from uplift_nb._samplers import cgroups, counters, host
from uplift_nb._samplers.traffic import TrafficSampler

V2 = "30 1 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"
HYBRID = """31 1 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw
32 1 0:28 /docker/a1 /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct
33 1 0:29 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"""


@pytest.fixture
def seconds(monkeypatch):
    """Two seconds pass between any two readings of a rate."""
    clocks = {}

    def rates(self, counts, original=counters.Rates.__call__):
        clock = clocks.setdefault(self, count(0, 2))
        with monkeypatch.context() as patch:
            patch.setattr(counters, "perf_counter", lambda: next(clock))
            return original(self, counts)

    return lambda: monkeypatch.setattr(counters.Rates, "__call__", rates)


@pytest.mark.parametrize(
    ("before", "now"),
    [((11.9, 15.4, 4.1), (12.0, 15.4, 4.1)), ((1, 5, 3), (2, 5, 2.5))],
    ids=["rounding", "iowait runs backwards"],
)
def test_a_core_is_never_more_than_fully_busy(monkeypatch, before, now):
    times, readings = namedtuple("times", "user idle iowait"), iter((before, now))
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [times(*next(readings))])
    monkeypatch.setattr(host, "usable_cores", lambda: {0})
    cores = host.Cores()
    cores()
    together, each = cores()
    assert 0.999 < together == each[0] <= 1


def test_version_2_where_a_parent_is_tighter(root, seconds):
    seconds()
    job = root / "sys/fs/cgroup/job"
    write_files(root, {"proc/self/cgroup": "0::/job/step", "proc/self/mountinfo": V2})
    write_files(job / "step", {"cpu.max": "max 100000", "memory.max": "max"})
    write_files(job, {"cpu.max": "50000 100000", "memory.max": 10**8, "memory.current": 9 * 10**7})
    write_files(job, {"memory.stat": "inactive_file 20000000\nactive_file 10000000"})
    write_files(job, {"cpu.stat": "usage_usec 5000000\nnr_periods 100\nnr_throttled 10"})
    quota = cgroups.cpu_quota()
    quota()
    write_files(job, {"cpu.stat": "usage_usec 5900000\nnr_periods 120\nnr_throttled 25"})
    assert quota.cores == 0.5
    assert quota() == pytest.approx({"quota_utilization": 0.9, "throttled_quota": 0.75})
    assert (cgroups.Memory().limit_bytes, cgroups.Memory().free_bytes()) == (1e8, 4e7)


def test_version_1_with_a_path_for_each_controller(root):
    groups = "4:memory:/elsewhere\n2:cpu,cpuacct:/docker/a1\n0::/"
    write_files(root, {"proc/self/cgroup": groups, "proc/self/mountinfo": HYBRID})
    write_files(
        root / "sys/fs/cgroup",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": 300000,
            "cpu,cpuacct/cpu.cfs_period_us": 200000,
            "memory/memory.limit_in_bytes": 9223372036854771712,
            "memory/elsewhere/memory.limit_in_bytes": 10**8,
        },
    )
    assert (cgroups.cpu_quota().cores, cgroups.Memory().limit_bytes) == (1.5, 1e8)
    write_files(root, {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1})
    assert cgroups.cpu_quota() is None


def test_disks_pressure_and_networks(root, seconds, monkeypatch):
    def advance(n):
        figures = " ".join(
            str(1 + n * f) for f in (300, 0, 4000, 500, 100, 0, 2000, 300, 0, 1000, 7000)
        )
        disks = "\n".join(f"8 0 {name} {figures}" for name in ("loop0", "sda", "sda1", "zram0"))
        pressure = f"some avg10=0.00 total={n * 500000}\nfull avg10=0.00 total=0"
        write_files(root, {"proc/diskstats": disks, "proc/pressure/io": pressure})
        counts = SimpleNamespace(bytes_recv=1 + n * 2e8, bytes_sent=n * 1e6)
        interfaces = dict.fromkeys(("lo", "eth0", "tun0", "veth12"), counts)
        monkeypatch.setattr(psutil, "net_io_counters", lambda **_: interfaces)
        return {reading.name: reading.values for reading in sampler()}

    seconds()
    write_files(root, {"sys/class/block/sda1/partition": 1, "sys/class/net/eth0/speed": 1000})
    write_files(root, {"sys/class/net/tun0/speed": -1})
    sampler = TrafficSampler({})
    assert all(value != value for values in advance(0).values() for value in values.values())
    readings = advance(1)
    assert list(readings) == ["disk:sda", "io", "net:eth0", "net:tun0"]
    assert readings["disk:sda"] == pytest.approx(
        {
            "utilization": 0.5,
            "read_bytes_per_s": 1024e3,
            "write_bytes_per_s": 512e3,
            "operations_per_s": 200,
            "latency_s": 0.002,
            "queue_depth": 3.5,
        }
    )
    assert readings["io"] == {"pressure": 0.25}
    assert readings["net:eth0"] == {
        "read_bytes_per_s": 1e8,
        "write_bytes_per_s": 5e5,
        "utilization": 0.8,
    }
    assert readings["net:tun0"]["utilization"] != readings["net:tun0"]["utilization"]


def test_a_system_without_these_files_says_so(root):
    reasons = unavailable(train("cpu", 3))
    assert "there is no" in reasons["disk"] and "there is no" in reasons["I/O pressure"]
