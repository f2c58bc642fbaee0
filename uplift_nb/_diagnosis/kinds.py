"""Every kind of finding, in one table. Rules make their findings with `make_finding`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any

from uplift_nb._core.compiles import StepTimes, take_compiling
from uplift_nb._core.findings import Finding
from uplift_nb._diagnosis.evidence import Evidence, speedup_without

# Whether a problem, the first finding, accounts for a symptom, the second.
Explains = Callable[[Finding, Finding, Evidence], bool]
# The speedup that a finding ranks like, where that is more than its own estimate.
Rank = Callable[[Finding, Evidence], float]

# How much of its compute a model would lose on an accelerator is unknown. It ranks as if this.
ACCELERATED_SHARE = 0.8

# Each cause, with its headline.
CAUSES = {
    "input": "Waiting for input",
    "retracing": "Compiling again and again",
    "eager": "Running op by op",
    "host": "Losing time between steps",
    "validation": "Validation takes the time",
    "small_batch": "Batches too small",
    "memory": "Memory at risk",
    "placement": "Training on the CPU",
    "configuration": "A setting wastes the hardware",
    "interconnect": "Held back by a link",
    "throttling": "Throttled",
    "contention": "Sharing the hardware",
    "straggler": "One worker holds the others back",
    "compute": "Healthy: the model is the limit",
    "unknown": "Cannot tell",
}
# In place of "Healthy", for a step that was not seen into.
INSIDE_THE_STEP = "The time is inside the step"
SAME_SHARE = 0.1  # two measurements of the same time may differ by this part of the run


@dataclass(frozen=True)
class Kind:
    cause: str | None  # None where the rule decides it
    experiment: str | None = None  # the one that tests it, unless the rule names another
    title: str | None = None  # in place of the headline of its cause
    explains: Mapping[str, Explains] = field(default_factory=dict)  # by the id of the symptom
    ranks_like: Rank = lambda finding, evidence: 1.0
    is_fatal: bool = False  # it ended the run
    is_doubt: bool = False  # it says that the cause is unknown, and names no fault
    is_closing: bool = False  # it is about the pauses to close an iterator
    is_tuned_away: bool = False  # `tune` treats it, though no experiment tests it


def _always(problem: Finding, symptom: Finding, evidence: Evidence) -> bool:
    return True


def _compiles_between_steps(problem: Finding, symptom: Finding, evidence: Evidence) -> bool:
    return any(not event.trains for event in evidence.run.compiles)


def _is_on_same_line(problem: Finding, symptom: Finding, evidence: Evidence) -> bool:
    return symptom.line == problem.line


def _costs_no_more(problem: Finding, symptom: Finding, evidence: Evidence) -> bool:
    # In shares of the time, since a large gain swings with a small error.
    excess = 1 / (problem.estimated_speedup or 1) - 1 / (symptom.estimated_speedup or 1)
    return excess <= SAME_SHARE


def _compiles_in_loader(problem: Finding, symptom: Finding, evidence: Evidence) -> bool:
    """A loader's ops may compile for the shape of each example."""
    run, steady = evidence.run, ~evidence.run.steps.warmup
    times = StepTimes.of(run.steps)
    left = take_compiling(run, run.compiles, times)
    return bool(left.wait[steady].sum() < times.wait[steady].sum() / 2)


def _is_the_copy(problem: Finding, symptom: Finding, evidence: Evidence) -> bool:
    """The line that copies a batch also looks like slow code between steps."""
    index = symptom._stage_index
    is_loaders = index is not None and evidence.run.stages[index].framework
    return not is_loaders and _costs_no_more(problem, symptom, evidence)


def _hits_quota(problem: Finding, symptom: Finding, evidence: Evidence) -> bool:
    return problem.layer == "quota"


def _rank_as(speedup: float) -> Rank:
    """For a danger, which brings no gain in speed once it is fixed."""
    return lambda finding, evidence: speedup


def _rank_as_accelerated(finding: Finding, evidence: Evidence) -> float:
    return speedup_without(ACCELERATED_SHARE * evidence.computing)


def _rank_as_likely(finding: Finding, evidence: Evidence) -> float:
    """For a part that is not timed, whose gain is stated far below the likely one."""
    return (finding.estimated_speedup or 1.0) * finding._best_case


def _rank_above_input(finding: Finding, evidence: Evidence) -> float:
    """Refilling the buffer is the wait that an `input` finding would blame on the stage before."""
    if not finding.estimated_speedup:
        return _DANGER(finding, evidence)
    without_wait = speedup_without(evidence.summary.input_wait_fraction)
    return max(_DANGER(finding, evidence), 1.01 * without_wait)


_DANGER, _LEAK = _rank_as(1.5), _rank_as(2.0)
_HOST_CODE = ("slow-host-code", "single-pause", "host-time")
# What takes a step's time looks like its fixed cost, and leaves an accelerator idle.
_FILLS_STEP: dict[str, Explains] = dict.fromkeys(("small-batch", "idle-device"), _always)
# Compiled graphs pile up in memory, and a helper that compiles between steps looks like host time.
_RECOMPILING = _FILLS_STEP | {"memory-growth": _always}
_RECOMPILING |= dict.fromkeys(_HOST_CODE, _compiles_between_steps)
_RECOMPILING |= dict.fromkeys(("slow-stage", "input-wait"), _compiles_in_loader)
_COPYING = dict.fromkeys((*_HOST_CODE, "slow-stage"), _is_the_copy)
_DRAWN_OUT = _FILLS_STEP | dict.fromkeys(
    ("slow-stage", "input-wait", "host-time", "python-in-step"), _costs_no_more
)
_RESTARTING = dict.fromkeys((*_HOST_CODE, "short-epochs", "iterator-closing"), _is_on_same_line)

KINDS = {
    "slow-stage": Kind("input", "synthetic-input", explains={"cpu-quota": _hits_quota}),
    "input-wait": Kind("input", "synthetic-input", explains={"cpu-quota": _hits_quota}),
    "no-prefetch": Kind("input", "prefetch"),
    "shuffle-refill": Kind("input", "synthetic-input"),
    "iterator-per-step": Kind("input", explains=_RESTARTING),
    "worker-startup": Kind("input", title="Starting workers for every epoch", is_tuned_away=True),
    "cache-filling": Kind("input", title="The first pass filled the cache"),
    "cold-first-epoch": Kind("input", title="A slow first epoch"),
    "loader-epoch-end": Kind("input"),
    "loading-in-step": Kind("input", explains=_FILLS_STEP),
    # The converted copies pile up in the queue.
    "batch-conversion": Kind(
        "input",
        title="Converting every batch",
        explains=_FILLS_STEP | dict.fromkeys(("memory-growth", "host-copies"), _always),
    ),
    "retracing": Kind("retracing", explains=_RECOMPILING),
    "xla-recompiles": Kind("retracing", "xla", explains=_RECOMPILING),
    "compile-limit": Kind("retracing", title="The compiler gave up"),
    "rebuilt-models": Kind("retracing"),
    "eager-step": Kind("eager", "graph", explains=_FILLS_STEP),
    "slow-callback": Kind("host", "callbacks"),
    "slow-host-code": Kind("host"),
    "single-pause": Kind("host", title="One long pause"),
    "gpu-work-between-steps": Kind("host", title="Other work keeps the GPU busy"),
    "queued-work": Kind(None, title="Other work keeps the device busy", explains=_FILLS_STEP),
    "idle-pass": Kind("host", title="Reading data that no model gets"),
    "host-time": Kind("host"),
    "rival-thread": Kind("host", title="Another thread holds the GIL", explains=_DRAWN_OUT),
    "short-epochs": Kind("host"),
    "iterator-closing": Kind("host", is_closing=True),
    "call-setup": Kind("host", title="Setting up call after call"),
    "between-runs": Kind("host", title="Losing time between runs"),
    "python-in-step": Kind(
        "host", title="Python inside the step", explains={"idle-device": _always}
    ),
    "cpu-ops-in-step": Kind("host", title="CPU work inside the step", explains=_FILLS_STEP),
    "long-validation": Kind("validation"),
    "repeated-validation": Kind("validation"),
    "validation-input": Kind("validation"),
    "eager-validation": Kind("validation"),
    "validation-overhead": Kind("validation"),
    "validation-code": Kind("validation"),
    "idle-in-loop": Kind(
        "small_batch",
        title="Many tiny kernels",
        explains=_FILLS_STEP | {"per-example-loop": _always},
    ),
    "idle-in-rnn": Kind("configuration", title="Many tiny kernels", explains=_FILLS_STEP),
    "float16-on-cpu": Kind(
        "configuration",
        explains=_FILLS_STEP,
        ranks_like=_rank_as_accelerated,
        title="float16 on a CPU",
    ),
    "float64": Kind("configuration", title="Training in float64"),
    "debug-mode": Kind("configuration", title="A debugging mode is on", explains=_FILLS_STEP),
    "host-copies": Kind(
        "interconnect", title="Copying batches to the GPU", explains=_FILLS_STEP | _COPYING
    ),
    "idle-device": Kind(
        "unknown", "batch-size", title="Cannot tell why the GPU or TPU is idle", is_doubt=True
    ),
    "interrupted-stall": Kind(None, title="Stalled", is_fatal=True),
    "dense-embedding": Kind(
        "compute",
        title="A large table is updated whole",
        explains=_FILLS_STEP,
        ranks_like=_rank_as_likely,
    ),
    "small-batch": Kind("small_batch", "batch-size"),
    "shuffle-buffer": Kind(
        "memory", explains={"shuffle-refill": _always}, ranks_like=_rank_above_input
    ),
    "prefetch-buffer": Kind("memory", "prefetch", ranks_like=_DANGER),
    "cache-after-repeat": Kind("memory", ranks_like=_DANGER),
    "memory-growth": Kind("memory", ranks_like=_LEAK),
    "memory-limit": Kind("memory", ranks_like=_rank_as(inf)),
    "device-memory-growth": Kind("memory", ranks_like=_LEAK),
    "device-memory-limit": Kind("memory", ranks_like=_DANGER),
    "out-of-memory": Kind("memory", title="Out of memory", is_fatal=True),
    "fragmentation": Kind("memory", title="Out of memory", is_fatal=True),
    "allocator-retries": Kind("memory", title="GPU memory is fragmented"),
    "gpu-unseen": Kind("placement", ranks_like=_rank_as_accelerated),
    "gpu-unused": Kind("placement", ranks_like=_rank_as_accelerated),
    "gpu-hidden": Kind("placement", ranks_like=_rank_as_accelerated),
    "idle-accelerators": Kind("configuration", title="Some GPUs or TPUs go unused"),
    "memory-growth-off": Kind("configuration", title="The run reserves all GPU memory"),
    "float32": Kind("configuration", "mixed-precision", title="Mixed precision is off"),
    "cpu-quota": Kind("configuration", title="Held back by a CPU quota"),
    "pcie-saturated": Kind(
        "interconnect",
        explains=_FILLS_STEP | {"host-copies": _always},
        title="The PCIe link is full",
    ),
    "pcie-degraded": Kind(
        "interconnect",
        explains=_FILLS_STEP | {"host-copies": _always},
        title="The PCIe link runs below its speed",
    ),
    "pcie-replays": Kind("interconnect", title="The PCIe link has errors"),
    "link-saturated": Kind("interconnect", title="The link between the GPUs is full"),
    "link-errors": Kind("interconnect", title="The link between the GPUs has errors"),
    "thermal-throttling": Kind("throttling", title="The GPU is too hot"),
    "power-throttling": Kind("throttling", title="The GPU is at its power limit"),
    "power-brake": Kind("throttling", title="The GPU has a power fault"),
    "shared-gpu": Kind("contention", title="Another program uses the GPU"),
    "shared-cores": Kind("contention", title="Another program uses the CPU"),
    "idle-process": Kind("contention", title="An idle program holds GPU memory"),
    "turned-slow": Kind(None, title="The run turned slow"),
    "rare-pauses": Kind(None, title="Rare long pauses"),
    "straggler": Kind("straggler"),
    "uneven-workers": Kind(None, title="The workers are uneven"),
    "slow-exchange": Kind("compute", title="Exchanging gradients takes time"),
    "lost-worker": Kind("unknown", title="A worker was lost"),
    "dominant-layer": Kind("compute", title="One layer takes most of the step"),
    "unfused-rnn": Kind("compute", title="A recurrent layer runs as many small ops"),
    "op-loop": Kind("compute", title="A loop runs many small ops"),
    "per-example-loop": Kind(
        "compute",
        title="The step loops over the batch",
        explains=_FILLS_STEP,
        ranks_like=_rank_as_likely,
    ),
}


def make_finding(id: str, **fields: Any) -> Finding:
    """A finding with the cause and the experiment of its row, unless `fields` has others."""
    row: dict[str, Any] = {"cause": KINDS[id].cause, "experiment": KINDS[id].experiment}
    return Finding(id=id, **(row | fields))
