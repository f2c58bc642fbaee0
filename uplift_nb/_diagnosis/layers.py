"""Which layer of the host holds the input back, and so whether more parallelism will help."""

from typing import NamedTuple

import numpy as np

from uplift_nb._core import units, usage
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Stage
from uplift_nb._diagnosis.advice.stages import UNDER_GIL, Mechanism
from uplift_nb._diagnosis.evidence import SATURATED_CPU, Evidence
from uplift_nb._diagnosis.signals import lines_up

THROTTLED_PERIODS, USED_QUOTA = 0.25, 0.8
SMALLEST_BYTES_PER_S = 1e5
CHECKPOINT_BYTES_PER_S = 1e6
# A disk is saturated when it is never idle and requests queue. One alone is true of healthy disks.
BUSY_DISK, DEEP_QUEUE = 0.9, 4.0
FULL_LINK = 0.8
# Compressed pictures are this much smaller than their batch, and records with unused fields larger.
SMALLEST_FETCH, LARGEST_FETCH = 0.02, 50.0

_HELPS = "so more parallelism will help."
_DOES_NOT = "so more parallelism will not help."
_LESS_WORK = "Prepare what is not random once, before training, or get more cores."


class Limit(NamedTuple):
    layer: str
    sentence: str
    fact: str
    fix: str = ""  # only where more threads will not help

    @property
    def is_io(self) -> bool:
        return self.layer in ("storage", "network")


def limit_on_input(evidence: Evidence, stage: Stage | None, why: Mechanism) -> Limit | None:
    """None unless two signals agree, or one lines up with the stalls."""
    waits = why in ("waiting", "storage", "unknown")
    may_read = stage and (stage.reads_files or stage.python)
    # A sampler stays in the training process, however many cores there are.
    may_spread = why not in ("waiting", "storage") and not (stage and stage.kind == "sampler")
    return (
        _quota(evidence)
        or (_storage(evidence, waits=waits) if waits or may_read else None)
        or (_network(evidence, stage) if waits else None)
        or (_processors(evidence, stage, why) if stage and may_spread else None)
    )


def quota_fact(evidence: Evidence) -> str | None:
    """A sentence if the quota is used up, and the scheduler says that it held the cores back."""
    throttled = evidence.mean("cpu", "throttled_quota")
    used = evidence.mean("cpu", "quota_utilization")
    if not (throttled >= THROTTLED_PERIODS and used >= USED_QUOTA):
        return None
    return (
        f"The container used {units.percent(min(used, 1))} of its quota, and was held back in "
        f"{units.percent(throttled)} of the scheduler's periods."
    )


def _quota(evidence: Evidence) -> Limit | None:
    if not (fact := quota_fact(evidence)):
        return None
    quota = units.cores(evidence.mean("cpu", "quota_cores"))
    fix = "Raise the container's or the job's CPU limit, or give the pipeline less to do."
    return Limit("quota", f"The quota of {quota} is used up, {_DOES_NOT}", fact, fix)


def _storage(evidence: Evidence, *, waits: bool) -> Limit | None:
    """A stage that computes also reads whenever it stalls the step, which proves nothing."""
    run, share = evidence.run, evidence.summary.input_wait_fraction
    disk = max(run.devices_of("disk"), key=lambda d: _busy(evidence, d), default=None)
    busy = _busy(evidence, disk) if disk else 0.0
    pressure = evidence.mean("io", "pressure")
    # On many cores, pressure is diluted by the ones that work. A busy disk is the weaker sign.
    blocked = max(np.nan_to_num(pressure), 0.5 * busy)
    reads = evidence.of_family("read_bytes_per_s")
    wait_s = evidence.steps.input_wait_s

    def in_step(metric: str) -> bool:
        devices = [*run.devices_of("process"), *([disk] if disk else [])]
        return any(lines_up(evidence, device, device[metric], wait_s) for device in devices)

    if not (reads >= SMALLEST_BYTES_PER_S and blocked >= 0.1 * share):
        return None
    fact = f"This process read {units.rate(reads)} from storage, beyond cached files."
    if disk:
        fact += f" {_about(evidence, disk)}"
    if pressure >= 0:
        fact += f" Some task waited for storage {units.percent(pressure)} of the time."
    written = usage.mean(run, disk, "write_bytes_per_s") if disk else 0.0
    if written >= max(CHECKPOINT_BYTES_PER_S, 0.2 * reads) and in_step("write_bytes_per_s"):
        sentence = f"The stalls line up with writes to the disk, {_DOES_NOT}"
        return Limit("storage", sentence, fact, "Write checkpoints less often, or to another disk.")
    if not (blocked >= 0.3 * share or (waits and in_step("read_bytes_per_s"))):
        return None
    if disk and busy >= BUSY_DISK and usage.mean(run, disk, "queue_depth") >= DEEP_QUEUE:
        fix = "Read fewer bytes, or move the files to a faster disk."
        return Limit("storage", f"The disk is saturated, {_DOES_NOT}", fact, fix)
    return Limit("storage", f"The disk could serve more reads at once, {_HELPS}", fact)


def _busy(evidence: Evidence, disk: Device) -> float:
    return float(np.nan_to_num(usage.mean(evidence.run, disk, "utilization")))


def _about(evidence: Evidence, disk: Device) -> str:
    depth = usage.mean(evidence.run, disk, "queue_depth")
    return (
        f"`{disk.name.partition(':')[2]}` was {units.percent(_busy(evidence, disk))} busy, with "
        f"{units.number(round(depth, 1))} requests in its queue."
    )


def _network(evidence: Evidence, stage: Stage | None) -> Limit | None:
    run = evidence.run
    batch_bytes = run.stages[-1].element_bytes if run.stages else np.nan
    for net in run.devices_of("net"):
        rate = usage.mean(run, net, "read_bytes_per_s")
        if not rate >= SMALLEST_BYTES_PER_S:
            continue
        fetched = rate * evidence.mean_step_s
        is_our_data = stage and SMALLEST_FETCH <= fetched / max(batch_bytes, 1) <= LARGEST_FETCH
        in_step = lines_up(evidence, net, net["read_bytes_per_s"], evidence.steps.input_wait_s)
        if not (is_our_data or in_step):
            continue
        fact = f"`{net.name.partition(':')[2]}` received {units.rate(rate)}, "
        fact += "in step with the stalls." if in_step else f"{units.size(fetched)} for each batch."
        use = usage.mean(run, net, "utilization")
        if use >= FULL_LINK:
            sentence = f"The network link is {units.percent(use)} full, {_DOES_NOT}"
            fix = "Copy the data to a local disk once, or store it compressed."
            return Limit("network", sentence, fact, fix)
        if use >= 0:
            return Limit("network", f"The data comes over a network with room, {_HELPS}", fact)
        sentence = "The data comes over a network. More parallelism will help until that is full."
        return Limit("network", sentence, fact)
    return None


def _processors(evidence: Evidence, stage: Stage, why: Mechanism) -> Limit | None:
    cores, busy = evidence.run.cores, evidence.mean("cpu", "utilization")
    own = evidence.of_family("utilization") * cores
    fact = f"This run kept {units.cores(own)} busy, and the CPU was {units.percent(busy)} busy."
    is_serial = not (stage.parallel or stage.parallelism > 1)
    if why in UNDER_GIL and cores > 1 and 0.6 <= own <= 1.5:
        if is_serial:
            return Limit("gil", "More threads help only where its libraries release the GIL.", fact)
        return Limit("gil", f"Its threads take turns on one core, {_DOES_NOT}", fact)
    if busy >= SATURATED_CPU and (own >= 0.5 * cores or why != "unknown"):
        return Limit("cores", f"Every core is busy, {_DOES_NOT}", fact, _LESS_WORK)
    spare = np.fmin(cores * (1 - busy), evidence.mean("cpu", "quota_cores") - own)
    if is_serial and why in ("cpu", "calls") and own >= 0.75 and spare >= 0.5:
        return Limit("core", f"It pins one core while others are idle, {_HELPS}", fact)
    return None


def writes_between_steps(evidence: Evidence) -> str | None:
    """A sentence if the pauses between steps are spent on writing files."""
    written = evidence.mean("process", "write_bytes_per_s")
    if not written >= CHECKPOINT_BYTES_PER_S:
        return None
    [process] = evidence.run.devices_of("process")
    if lines_up(evidence, process, process["write_bytes_per_s"], evidence.steps.host_s):
        return f"The pauses line up with this process's writes to storage, {units.rate(written)}."
    pressure = evidence.mean("io", "pressure")
    if pressure >= 0.3 * evidence.summary.host_fraction:
        return (
            f"This process wrote {units.rate(written)} to storage, and some task waited for it "
            f"{units.percent(pressure)} of the time."
        )
    return None
