"""What is measured of the machine under a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import nan
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_MEMORY = ("memory_bytes", "memory_limit_bytes")
_TRAFFIC = ("read_bytes_per_s", "write_bytes_per_s")

# What each kind of device can report. These are public, as columns of `Recording.devices`.
METRICS: Mapping[str, tuple[str, ...]] = {
    "gpu": (
        *("utilization", *_MEMORY, "sm_activity", "tensor_activity", "dram_activity"),
        *("temperature_c", "temperature_limit_c"),
        *("power_w", "power_limit_w", "default_power_limit_w"),
        *("clock_mhz", "max_clock_mhz", "memory_clock_mhz"),
        *("throttled_heat", "throttled_power", "throttled_brake"),
        *("pcie_in_bytes_per_s", "pcie_out_bytes_per_s", "pcie_replays_per_s"),
        *("pcie_generation", "pcie_max_generation", "pcie_width", "pcie_max_width"),
        *("link_in_bytes_per_s", "link_out_bytes_per_s", "link_limit_bytes_per_s"),
        "link_errors_per_s",
    ),
    "tpu": ("utilization", *_MEMORY),
    # The framework's own, for one accelerator. What it has reserved is in use, free, or stranded:
    # free, but in a block of which another part is in use.
    "allocator": (*_MEMORY, "peak_bytes", "reserved_bytes", "stranded_bytes", "retries"),
    "client": ("utilization", "memory_bytes"),  # a process on a card, or another one on the cores
    "cpu": ("utilization", "quota_cores", "quota_utilization", "throttled_quota"),
    "core": ("utilization",),
    "process": ("utilization", *_MEMORY, *_TRAFFIC),
    "heap": _MEMORY,  # the process without mapped files, which the system can take back
    "children": ("utilization", "memory_bytes", "processes", *_TRAFFIC),
    "scheduler": ("queued_threads",),  # ours that could run, and have no core
    "memory": _MEMORY,  # the container's, or else the machine's
    "disk": ("utilization", *_TRAFFIC, "operations_per_s", "latency_s", "queue_depth"),
    "io": ("pressure",),
    "net": ("utilization", *_TRAFFIC),
    "cloud": (
        *("utilization", "tensor_activity", "dram_activity", *_MEMORY, *_TRAFFIC),
        *("latency_s", "queue_depth"),
    ),
}
ACCELERATORS = ("gpu", "tpu")
# The longest time that one reading of its use looks back over.
READING_S = {"gpu": 1.0, "tpu": 5.0}
# The kind of every series from Cloud Monitoring, as in "cloud:tpu:0". They are too coarse for any
# rule to judge by.
CLOUD = "cloud"


@dataclass(frozen=True)
class About:
    """What does not change about a device."""

    label: str = ""  # its model, or a process's name
    ordinal: int | None = None  # the framework's number for an accelerator
    vendor: Literal["nvidia", "amd", None] = None
    has_tensor_cores: bool = False
    # For a client.
    on: str | None = None
    pid: int | None = None
    is_ours: bool = False


@dataclass(frozen=True)
class Device:
    """The samples of one device. Each covers the `span_s` before its time."""

    name: str
    kind: str
    time_s: Floats
    span_s: Floats
    metrics: Mapping[str, Floats]
    about: About = field(default_factory=About)

    def __getitem__(self, metric: str) -> Floats:
        return self.metrics[metric] if metric in self.metrics else np.full(len(self.time_s), nan)

    def latest(self, metric: str) -> float:
        known = self[metric][~np.isnan(self[metric])]
        return float(known[-1]) if len(known) else nan

    @property
    def title(self) -> str:
        kind, _, number = self.name.partition(":")
        return f"{kind.upper()} {number}" if self.kind in ACCELERATORS else self.name


@dataclass(frozen=True)
class Placement:
    """Where the framework put the model."""

    framework: str
    kind: str  # "cpu", "gpu" or "tpu"
    used: tuple[int, ...] = ()  # the ordinals of the accelerators that hold its weights
    seen: int = 0  # how many the framework could use
    # Why it is on the CPU: a build with no GPU support, or none for Windows; libraries that did not
    # load; a setting that hides the accelerators; or a scope that put it there.
    obstacle: Literal["build", "windows", "libraries", "setting", "scope", None] = None
    reserves_all: bool = False  # it takes a card's memory ahead of need
    is_float32: bool = False


@dataclass(frozen=True)
class OutOfMemory:
    """What the error that ended a run said."""

    steps: int  # that came before it
    on_host: bool
    request_bytes: float = nan
    tensor: str = ""  # its shape and type
    allocator: int | None = None
    unused_bytes: float = nan  # that the allocator had reserved, and could not hand out
