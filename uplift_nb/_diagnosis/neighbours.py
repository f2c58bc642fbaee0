"""Tells this run's processes on a card from other people's."""

from typing import NamedTuple

import numpy as np

from uplift_nb._core import units, usage
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Run


class Neighbour(NamedTuple):
    name: str
    use: float  # of the device, over all the time after warm-up
    memory_bytes: float


def described(run: Run, client: Device, host: Device) -> Neighbour:
    """`host` has samples for the time in which the client had none."""
    name = f"process {client.about.pid}"
    name = f"`{client.about.label.replace('`', '')}` ({name})" if client.about.label else name
    seen_s, whole_s = usage.weights(run, client).sum(), usage.weights(run, host).sum()
    share = min(seen_s / whole_s, 1.0) if whole_s else 1.0
    use = usage.mean(run, client, "utilization") * share
    return Neighbour(name, use, client.latest("memory_bytes"))


def on_card(run: Run, gpu: Device) -> tuple[list[Neighbour], bool]:
    """The others, busiest first, and whether this run's own process was recognised.

    In a container it may be listed under another number. The likeliest is then left out.
    """
    clients = [c for c in usage.clients_on(run, gpu) if usage.weights(run, c).any()]
    others = [described(run, client, gpu) for client in clients if not client.about.is_ours]
    others.sort(key=lambda other: tuple(-np.nan_to_num([other.use, other.memory_bytes])))
    is_recognised = len(others) < len(clients)
    may_be_among_them = not is_recognised and usage.is_in_use(run, gpu)
    return others[may_be_among_them:], is_recognised


def titles(devices: list[Device]) -> str:
    """As in "GPUs 0, 1 and 3"."""
    if len(devices) == 1:
        return devices[0].title
    numbers = units.listed((device.name.partition(":")[2] for device in devices), 8)
    return f"{devices[0].kind.upper()}s {numbers}"
