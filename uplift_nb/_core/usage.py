"""Which devices a run uses, how busy they are after warm-up, and whether they are throttled."""

from math import nan
from typing import NamedTuple

import numpy as np

from uplift_nb._core.hardware import ACCELERATORS, Device, Floats
from uplift_nb._core.measurements import Flags, Run
from uplift_nb._core.summary import known_mean, ratio

# From this use on, a card is under load. An idle one lowers its clocks and its link by itself.
LOADED = 0.3
NEAR_POWER_LIMIT, NEAR_HEAT_LIMIT_C = 0.9, 5.0
# A clock within this part of its top is not held back by anything worth a mark.
FULL_CLOCK = 0.9
# Cards are built to run at their power limit, and makers give a top clock that few ever reach.
USUAL_POWER_LOSS = 0.25


def accelerators(run: Run) -> list[Device]:
    return [device for device in run.devices if device.kind in ACCELERATORS]


def clients_on(run: Run, device: Device) -> list[Device]:
    return [client for client in run.devices_of("client") if client.about.on == device.name]


def in_use(run: Run) -> list[Device]:
    """The accelerators that this run trains on. Where nothing tells, all of them."""
    found, placement = accelerators(run), run.placement
    if placement and placement.kind == "tpu":
        chips = run.devices_of("tpu")
        numbers = {ordinal * len(chips) // placement.seen for ordinal in placement.used}
        return [chip for chip in chips if chip.about.ordinal in numbers]
    if placement and placement.kind == "gpu":
        return [gpu for gpu in run.devices_of("gpu") if gpu.about.ordinal in placement.used]
    ours = [d for d in found if any(client.about.is_ours for client in clients_on(run, d))]
    if placement:  # weights on the CPU can still be computed with on a card
        return [device for device in ours if _works_on(run, device)]
    return ours or found


def is_in_use(run: Run, device: Device) -> bool:
    return any(device is ours for ours in in_use(run))


def _works_on(run: Run, device: Device) -> bool:
    ours = [client for client in clients_on(run, device) if client.about.is_ours]
    return any(mean(run, client, "utilization") >= 0.05 for client in ours)


def accelerator_use(run: Run, devices: list[Device] | None = None) -> float:
    """Of the busiest one, after warm-up."""
    uses = [mean(run, d, "utilization") for d in (in_use(run) if devices is None else devices)]
    return max((use for use in uses if use >= 0), default=nan)


def steady_span(run: Run) -> tuple[float, float]:
    """From the end of warm-up to the end of the last step."""
    steps = run.steps
    if steps.warmup.all():
        return -np.inf, np.inf
    return float(steps.start_s[steps.warmup.argmin()]), float(
        steps.start_s[-1] + steps.duration_s[-1]
    )


def weights(run: Run, device: Device) -> Floats:
    """For each sample, the seconds of it that lie in steps after warm-up.

    So what a device does in validation, or while an iterator closes, is not laid to the steps.
    """
    steady = ~run.steps.warmup
    if not steady.any():
        return device.span_s
    start_s, duration_s = run.steps.start_s[steady], run.steps.duration_s[steady]
    times = np.array([device.time_s - device.span_s, device.time_s])
    step = np.maximum(np.searchsorted(start_s, times) - 1, 0)
    left_s = np.clip(start_s[step] + duration_s[step] - times, 0, duration_s[step])
    before_s, after_s = np.cumsum(duration_s)[step] - left_s
    return np.asarray(np.clip(after_s - before_s, 0, device.span_s))


def mean(run: Run, device: Device, values: str | Floats | Flags) -> float:
    """Over the steps after warm-up. A sample that is mostly of something else says little."""
    series = device[values] if isinstance(values, str) else values.astype(float)
    known = ~np.isnan(series)
    seconds = (weights(run, device) ** 2 / np.maximum(device.span_s, 1e-9))[known]
    return ratio((series[known] * seconds).sum(), seconds.sum())


def mean_of(run: Run, kind: str, metric: str) -> float:
    """Summed over the devices of a kind."""
    means = [mean(run, device, metric) for device in run.devices_of(kind)]
    return float(np.nansum(means)) if known_mean(np.array(means, dtype=float)) >= 0 else nan


def is_loaded(gpu: Device) -> Flags:
    """Under MIG there is no utilization, and power has to tell."""
    use = gpu["utilization"]
    return np.asarray(np.where(np.isnan(use), gpu["power_w"] / gpu["power_limit_w"], use) >= LOADED)


class Throttled(NamedTuple):
    """For each sample: whether the clock is low, and a reason and its reading agree on why."""

    brake: Flags
    heat: Flags
    power: Flags
    full_mhz: float  # the clock that the card keeps when nothing holds it back


def throttled(gpu: Device) -> Throttled:
    clock, loaded = gpu["clock_mhz"], is_loaded(gpu)

    def says(reason: str, otherwise: Flags | bool) -> Flags:
        return np.asarray(np.where(np.isnan(gpu[reason]), otherwise, gpu[reason] >= 0.5))

    is_hot = gpu["temperature_c"] >= gpu["temperature_limit_c"] - NEAR_HEAT_LIMIT_C
    at_limit = gpu["power_w"] >= NEAR_POWER_LIMIT * gpu["power_limit_w"]
    brake = says("throttled_brake", False)
    heat = says("throttled_heat", is_hot) & loaded & ~brake
    power = says("throttled_power", True) & at_limit & loaded & ~brake & ~heat
    free = clock[loaded & ~(brake | heat | power) & ~np.isnan(clock)]
    full_mhz = float(np.median(free)) if len(free) >= 2 else gpu.latest("max_clock_mhz")
    is_low = clock < FULL_CLOCK * full_mhz
    is_usual = ~is_power_lowered(gpu) & (clock > (1 - USUAL_POWER_LOSS) * full_mhz)
    return Throttled(brake & is_low, heat & is_low, power & is_low & ~is_usual, full_mhz)


def is_power_lowered(gpu: Device) -> Flags:
    return np.asarray(gpu["power_limit_w"] < 0.9 * gpu["default_power_limit_w"])
