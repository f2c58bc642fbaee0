"""`prefetch` and `parallelism` for a DataLoader."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from uplift_nb._core.outcome import Outcome
from uplift_nb._experiments import values as checked
from uplift_nb._experiments.arms import Arm, Plan
from uplift_nb._experiments.conclusion import as_fast
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.plans.input import cheapest_of_the_fastest
from uplift_nb._frameworks.torch.experiments.judge import Judge
from uplift_nb._frameworks.torch.experiments.loader_data import LoaderData, Settings

WORKERS, DEPTHS = (0, 1, 2, 4, 8, 16), (0, 1, 2, 4, 16)


def loader_of(harness: Harness) -> LoaderData:
    assert isinstance(harness.data, LoaderData)
    return harness.data


def arm_of(harness: Harness, name: str, settings: Settings, note: str = "") -> Arm:
    data = loader_of(harness)
    arm = harness.arm(name, functools.partial(data.batches, settings), note=note)
    arm.extras["buffer_bytes"] = data.buffer_bytes(settings)
    arm.is_ready = True  # the step has been run on these batches before its turn comes
    return arm


def parallelism(harness: Harness, values: Any) -> Plan:
    counts = WORKERS if values is None else checked.counts(values, "`num_workers`", off=True)
    own = loader_of(harness).own
    trials = {f"workers {count}": own.with_workers(count) for count in counts}
    return _plan(harness, trials, is_chosen=values is not None)


def prefetch(harness: Harness, values: Any) -> Plan:
    """Only a worker can prepare a batch ahead, so a loader that has none is given one."""
    depths = DEPTHS if values is None else checked.counts(values, "A depth", off=True)
    own = loader_of(harness).own
    ahead = own.with_workers(own.num_workers or 1)
    trials = {
        f"prefetch {depth or 'off'}": ahead._replace(prefetch_factor=depth)
        if depth
        else own.with_workers(0)
        for depth in depths
    }
    return _plan(harness, trials, is_chosen=values is not None)


def _plan(harness: Harness, trials: Mapping[str, Settings], *, is_chosen: bool) -> Plan:
    data = loader_of(harness)
    judge = Judge(data)
    arms = [arm_of(harness, n, each) for n, each in trials.items() if is_chosen or each != data.own]

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        if not (best := cheapest_of_the_fastest(outcomes)):
            return None
        settings = trials[best.name]
        change = f"`{', '.join(settings.spelled_against(data.own))}`"
        if doubts := judge.doubts(settings):
            return f"{as_fast(best)} But {change} may change your data, since {doubts[0].reason}."
        return f"{as_fast(best)} To get that, give the DataLoader {change}."

    return Plan(
        [harness.baseline(), *arms],
        conclude,
        judge.notes(),
        choose=cheapest_of_the_fastest,
        seeks_fastest=True,
    )
