"""What dcgm-exporter and node_exporter say of the machines that the workers run on."""

import ipaddress
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import nan
from typing import NamedTuple

from uplift_nb._core.workers import Scraped
from uplift_nb._monitoring import promql
from uplift_nb._monitoring.prometheus import Prometheus, Sample

# For each figure of a card: its name, its scale, and the most that is believable. DCGM marks a
# missing value with a huge one.
_DCGM = {
    "use": ("DCGM_FI_DEV_GPU_UTIL", 0.01, 100),
    "engine": ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", 1, 1),  # all there is under MIG
    "heat": ("DCGM_FI_DEV_GPU_TEMP", 1, 200),
    "power": ("DCGM_FI_DEV_POWER_USAGE", 1, 1e4),
}
_NAMES = "instance, node, nodename, Hostname, hostname"
# Traffic on these is also counted on the device under them.
_LAYERED_DISKS = 'device!~"(dm-|md|loop|zram).*"'
_LAYERED_NETWORKS = 'device!~"lo|(veth|docker|br-|cni|cali|flannel|lxc|tun|bond|virbr|ifb).*"'


@dataclass(frozen=True)
class Machine:
    """The figures of its cards are in the driver's order."""

    has_node_exporter: bool = False
    cpu: float = nan
    memory: float = nan
    disk_bytes_per_s: float = nan
    network_bytes_per_s: float = nan
    gpu_use: tuple[float, ...] = ()
    gpu_temperature_c: tuple[float, ...] = ()
    gpu_power_w: tuple[float, ...] = ()


class _Source(NamedTuple):
    """One machine's series in one exporter."""

    instance: str
    name: str
    node: str

    @staticmethod
    def of(labels: Mapping[str, str]) -> "_Source":
        name = labels.get("nodename") or labels.get("Hostname") or labels.get("hostname", "")
        return _Source(labels.get("instance", ""), name, labels.get("node", ""))


def read_nodes(server: Prometheus, workers: Sequence[Scraped]) -> list[Machine]:
    """One for each worker. Only their machines' series are fetched: the cluster may be vast."""
    any_dcgm = " or ".join(name for name, *_ in _DCGM.values())
    any_host = "node_uname_info or on(instance) node_memory_MemTotal_bytes"
    known = server.ask(
        {"host": f"count by({_NAMES}) ({any_host})", "gpu": f"count by({_NAMES}) ({any_dcgm})"}
    )
    hosts, gpus = (_matched(workers, known[kind]) for kind in ("host", "gpu"))
    queries: dict[str, str] = {}
    if instances := {source.instance for source in hosts if source}:
        queries |= _host_queries(promql.one_of("instance", instances))
    if instances := {source.instance for source in gpus if source}:
        where = promql.one_of("instance", instances)
        for key, (name, _, most) in _DCGM.items():
            # A card has several series under MIG, and when pods share it.
            queries[key] = f"avg by({_NAMES}, gpu) ({name}{{{where}}} <= {most:g})"
        every = " or ".join(f"{name}{{{where}}}" for name, *_ in _DCGM.values())
        queries["cards"] = f"count by({_NAMES}, gpu) ({every})"  # even one with no valid figure

    figures: dict[str, dict[str, float]] = {}
    cards: dict[_Source, dict[str, dict[str, float]]] = {}
    for key, samples in (server.ask(queries) if queries else {}).items():
        for labels, value in samples:
            if "gpu" in labels:
                card = cards.setdefault(_Source.of(labels), {}).setdefault(labels["gpu"], {})
                card[key] = value if value >= 0 else nan
            else:
                figures.setdefault(labels.get("instance", ""), {})[key] = value
    return [
        _node(figures.get(host.instance, {}) if host else None, cards.get(gpu, {}) if gpu else {})
        for host, gpu in zip(hosts, gpus, strict=True)
    ]


def _host_queries(where: str) -> dict[str, str]:
    def rate(name: str, also: str) -> str:
        """Between the last two scrapes. `rate` is too low for a series younger than its window."""
        return f"(irate(node_{name}_total{{{where},{also}}}[5m]))"

    def total(name: str, devices: str) -> str:
        """Two jobs may scrape one exporter."""
        return f"sum by(instance) (max by(instance, device) {rate(name, devices)})"

    idle = rate("cpu_seconds", 'mode="idle"')
    free, whole = (f"node_memory_Mem{kind}_bytes{{{where}}}" for kind in ("Available", "Total"))
    return {
        "cpu": f"clamp_min(1 - avg by(instance) {idle}, 0)",
        "memory": f"1 - avg by(instance) ({free} / {whole})",
        "disk": total("disk_read_bytes", _LAYERED_DISKS),
        "network": total("network_receive_bytes", _LAYERED_NETWORKS),
    }


def _node(host: Mapping[str, float] | None, cards: Mapping[str, Mapping[str, float]]) -> Machine:
    ordered = [cards[number] for number in sorted(cards, key=lambda n: (len(n), n))]

    def of_cards(*keys: str) -> tuple[float, ...]:
        return tuple(
            next((card[key] * _DCGM[key][1] for key in keys if key in card), nan)
            for card in ordered
        )

    def of_host(key: str) -> float:
        value = (host or {}).get(key, nan)
        return value if 0 <= value < 1e15 else nan

    return Machine(
        host is not None,
        cpu=of_host("cpu"),
        memory=of_host("memory"),
        disk_bytes_per_s=of_host("disk"),
        network_bytes_per_s=of_host("network"),
        gpu_use=of_cards("use", "engine"),
        gpu_temperature_c=of_cards("heat"),
        gpu_power_w=of_cards("power"),
    )


def _matched(workers: Sequence[Scraped], samples: Iterable[Sample]) -> list[_Source | None]:
    """By a `node` label, the host's name, or the address. One that fits two machines fits none."""
    index: dict[tuple[str, str], set[_Source]] = {}
    for source in {_Source.of(sample.labels) for sample in samples}:
        address = _address(source.instance)
        for name in filter(None, (source.node, source.name, address)):
            index.setdefault(("name", name.lower()), set()).add(source)
            index.setdefault(("short", _short(name)), set()).add(source)
    hosts_at: dict[str, set[str]] = {}
    for worker in workers:
        hosts_at.setdefault(_address(worker.labels.get("instance", "")), set()).add(worker.host)

    def find(worker: Scraped) -> _Source | None:
        address = _address(worker.labels.get("instance", ""))
        keys = [("name", worker.labels.get("node", "").lower()), ("name", worker.host.lower())]
        if len(hosts_at[address]) == 1:  # or else it is a tunnel's, or a gateway's
            keys.append(("name", address.lower()))
        for key in (*keys, ("short", _short(worker.host))):
            found = index.get(key, set())
            if len(found) == 1:
                return next(iter(found))
        return None

    return [find(worker) for worker in workers]


def _address(instance: str) -> str:
    host, _, port = instance.rpartition(":")
    host = (host if host and port.isdecimal() else instance).strip("[]")
    return "127.0.0.1" if host in ("localhost", "::1") else host


def _short(name: str) -> str:
    try:
        return str(ipaddress.ip_address(name))
    except ValueError:
        return name.lower().partition(".")[0]
