"""Which of Google Cloud Monitoring's metrics stand for which of our figures, and in what units."""

from collections.abc import Mapping
from dataclasses import dataclass
from re import fullmatch

from uplift_nb._core.errors import UpliftError

VM = "compute.googleapis.com/instance/"
_TPU = "tpu.googleapis.com/"
# Points come this often, and up to this late.
PERIOD_S, DELAY_S = 60.0, 240.0

_FRACTION = {"%": 0.01, "10^2.%": 1.0, "1": 1.0}
_BYTES = {"By": 1.0, "bit": 1 / 8, "kBy": 1e3, "MBy": 1e6, "GBy": 1e9}
_BYTES |= {"KiBy": 2.0**10, "MiBy": 2.0**20, "GiBy": 2.0**30}
_TRAFFIC = {"read_bytes_per_s": _BYTES, "write_bytes_per_s": _BYTES}
_MEMORY = {"memory_bytes": _BYTES, "memory_limit_bytes": _BYTES}
_ACCELERATOR = {
    **dict.fromkeys(("utilization", "tensor_activity", "dram_activity"), _FRACTION),
    **_MEMORY,
}
# For each device and column: the units that it can be had from, each with its scale.
UNITS: Mapping[str, Mapping[str, Mapping[str, float]]] = {
    "tpu": _ACCELERATOR,
    "gpu": _ACCELERATOR,
    "cpu": {"utilization": _FRACTION},
    "memory": _MEMORY,
    "disk": {
        **_TRAFFIC,
        "latency_s": {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9},
        "queue_depth": {"1": 1.0, "": 1.0},
    },
    "net": _TRAFFIC,
}


@dataclass(frozen=True)
class Metric:
    device: str
    column: str
    type: str
    unit: str | None = None  # None where the service has to be asked

    @property
    def is_rate(self) -> bool:
        return self.column.endswith("_per_s")

    def scale(self, unit: str) -> float | None:
        return UNITS[self.device][self.column].get(unit.removesuffix("/s" * self.is_rate))


# Where two stand for one figure, the first that has points is taken.
_DEFAULTS = (
    Metric("tpu", "utilization", f"{_TPU}accelerator/duty_cycle", "%"),
    Metric("tpu", "tensor_activity", f"{_TPU}accelerator/tensorcore_utilization", "%"),
    Metric("tpu", "dram_activity", f"{_TPU}accelerator/memory_bandwidth_utilization", "%"),
    Metric("tpu", "memory_bytes", f"{_TPU}accelerator/memory_used", "By"),
    Metric("tpu", "memory_limit_bytes", f"{_TPU}accelerator/memory_total", "By"),
    Metric("cpu", "utilization", f"{VM}cpu/utilization", "10^2.%"),
    Metric("cpu", "utilization", f"{_TPU}cpu/utilization", "%"),
    Metric("memory", "memory_bytes", f"{_TPU}memory/usage", "By"),
    Metric("disk", "read_bytes_per_s", f"{VM}disk/read_bytes_count", "By"),
    Metric("disk", "write_bytes_per_s", f"{VM}disk/write_bytes_count", "By"),
    Metric("disk", "latency_s", f"{VM}disk/average_io_latency", "us"),
    Metric("disk", "queue_depth", f"{VM}disk/average_io_queue_depth", "1"),
    Metric("net", "read_bytes_per_s", f"{VM}network/received_bytes_count", "By"),
    Metric("net", "read_bytes_per_s", f"{_TPU}network/received_bytes_count", "By"),
    Metric("net", "write_bytes_per_s", f"{VM}network/sent_bytes_count", "By"),
    Metric("net", "write_bytes_per_s", f"{_TPU}network/sent_bytes_count", "By"),
)


def chosen(metrics: object) -> list[Metric]:
    """The user's take the place of the defaults for the same figures."""
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping):
        raise UpliftError(
            "metrics maps figures to metric types, as in {'tpu.utilization': 'HOST/PATH'}, and "
            f"cannot be a {type(metrics).__name__}."
        )
    keys = [f"{device}.{column}" for device, columns in UNITS.items() for column in columns]
    units = {metric.type: metric.unit for metric in _DEFAULTS}
    own = []
    for key, name in metrics.items():
        if key not in keys:
            raise UpliftError(f"metrics has no figure {key!r}. Choose from {', '.join(keys)}.")
        if not (isinstance(name, str) and fullmatch(r"[\w.-]+/[\w./:-]+", name)):
            raise UpliftError(f"{key} needs a metric type such as {VM}cpu/utilization: {name!r}.")
        device, column = key.split(".")
        own.append(Metric(device, column, name, units.get(name)))
    return own + [m for m in _DEFAULTS if f"{m.device}.{m.column}" not in metrics]
