"""Every experiment: those that need no framework, and those that the adapters list."""

import difflib
import pkgutil
from typing import Any

from uplift_nb._core.errors import UpliftError
from uplift_nb._experiments.arms import Plan
from uplift_nb._experiments.harness import Harness
from uplift_nb._frameworks.base import Experiment
from uplift_nb._frameworks.registry import FRAMEWORKS

_PLANS = "uplift_nb._experiments.plans"

EXPERIMENTS = (
    Experiment("synthetic-input", f"{_PLANS}.input:synthetic_input"),
    Experiment("batch-size", f"{_PLANS}.batch_size:batch_size"),
    *(experiment for framework in FRAMEWORKS for experiment in framework.experiments),
    Experiment("variants", f"{_PLANS}.input:variants"),
)
NAMES = tuple(dict.fromkeys(experiment.name for experiment in EXPERIMENTS))


def find(name: str) -> list[Experiment]:
    if name not in NAMES:
        close = difflib.get_close_matches(str(name), NAMES, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UpliftError(f"There is no experiment {name!r}.{hint} They are: {', '.join(NAMES)}.")
    return [experiment for experiment in EXPERIMENTS if experiment.name == name]


def make_plan(name: str, harness: Harness, values: Any) -> Plan:
    """Of the first experiment with that name for which the job lacks nothing."""
    experiments = find(name)
    for experiment in experiments:
        if not experiment.lack(harness.job):
            plan: Plan = pkgutil.resolve_name(experiment.plan)(harness, values)
            return plan
    raise UpliftError(f"`{name}` {experiments[0].lack(harness.job)}")
