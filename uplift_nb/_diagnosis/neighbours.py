"""Tells this run's processes on a GPU from other people's."""

from typing import NamedTuple

import numpy as np

from uplift_nb._core import units, usage
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Run

IDLE = 0.005
# The processes' figures and the card's are sampled apart, and the driver holds some memory itself.
UNLISTED_USE, UNLISTED_BYTES = 0.25, 2e9
CONTEXT_BYTES = 3e8  # the least that a process takes to work on a card
UNLISTED = "programs that the driver does not list, as in another container"
_LIST = ("processes", "process memory")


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
    """The others, busiest first, and whether this run's own process could be told from them.

    In a container, the driver may use the host's process numbers, or leave other containers out.
    """
    clients = [c for c in usage.clients_on(run, gpu) if usage.weights(run, c).any()]
    ours = [described(run, client, gpu) for client in clients if client.about.is_ours]
    strangers = [client for client in clients if not client.about.is_ours]
    if usage.is_in_use(run, gpu):
        has_own_use = any(each.use >= 0 for each in ours)
    else:  # a framework also opens the cards that it does not train on
        has_own_use = True
        own_pids = {c.about.pid for card in usage.in_use(run) for c in usage.clients_on(run, card)}
        strangers = [client for client in strangers if ours or client.about.pid not in own_pids]
    others = [described(run, client, gpu) for client in strangers]
    is_recognised = bool(ours) or not usage.is_in_use(run, gpu)
    unlisted = _unlisted(run, gpu, [described(run, client, gpu) for client in clients])
    if not is_recognised or (not has_own_use and any(each.use > IDLE for each in others)):
        others, is_recognised = _at_least(others, is_listed=is_recognised), False
    others += unlisted
    others.sort(key=lambda other: tuple(-np.nan_to_num([other.use, other.memory_bytes])))
    return others, is_recognised


def is_alone(run: Run, gpu: Device) -> bool:
    """Whether the driver shows that nothing else works on it."""
    others = on_card(run, gpu)[0]
    return not _lacks_list(run, gpu) and all(each.use <= IDLE for each in others)


def _lacks_list(run: Run, gpu: Device) -> bool:
    return any(f"{gpu.name} {what}" in run.unavailable for what in _LIST)


def _at_least(others: list[Neighbour], *, is_listed: bool) -> list[Neighbour]:
    """One of the busy ones is this run. None is named, and the largest figures are left out."""
    named = [each for each in others if each.use <= IDLE or (is_listed and not each.use >= 0)]
    unnamed = [each for each in others if each not in named]
    if len(unnamed) < 2:
        return named
    use, held = (np.sort(column)[:-1].sum() for column in np.array([n[1:] for n in unnamed]).T)
    return [*named, Neighbour(units.count(len(unnamed) - 1, "other program"), use, held)]


def _unlisted(run: Run, gpu: Device, listed: list[Neighbour]) -> list[Neighbour]:
    """What the GPU's own figures show beyond all processes that the driver lists."""
    if gpu.kind != "gpu" or _lacks_list(run, gpu):
        return []
    held = gpu.latest("memory_bytes") - np.nansum([each.memory_bytes for each in listed])
    used = np.nansum([each.use for each in listed])
    use = usage.mean(run, gpu, "utilization") - used if used > IDLE else np.nan
    if (use >= UNLISTED_USE and held >= CONTEXT_BYTES) or held >= UNLISTED_BYTES:
        return [Neighbour(UNLISTED, use if use >= UNLISTED_USE else np.nan, held)]
    return []


def titles(devices: list[Device]) -> str:
    """As in "GPUs 0, 1 and 3"."""
    if len(devices) == 1:
        return devices[0].title
    numbers = units.listed((device.name.partition(":")[2] for device in devices), 8)
    return f"{devices[0].kind.upper()}s {numbers}"
