"""Every experiment: those that need no framework, and those that the adapters list."""

import difflib
import pkgutil
from collections.abc import Callable
from typing import Any

from uplift_nb._core.errors import UpliftError
from uplift_nb._experiments.arms import Plan
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.job import Job
from uplift_nb._frameworks.base import Experiment
from uplift_nb._frameworks.registry import FRAMEWORKS

_PLANS = "uplift_nb._experiments.plans"


def _lacks_iterable(job: Job) -> str | None:
    return None if job.data.kind == "iterable" else "needs a Python iterable."


EXPERIMENTS = (
    Experiment("synthetic-input", f"{_PLANS}.input:synthetic_input"),
    Experiment("batch-size", f"{_PLANS}.batch_size:batch_size"),
    *(experiment for framework in FRAMEWORKS for experiment in framework.experiments),
    Experiment("prefetch", f"{_PLANS}.iterable:prefetch", _lacks_iterable),
    Experiment("parallelism", f"{_PLANS}.iterable:parallelism", _lacks_iterable),
    Experiment("variants", f"{_PLANS}.input:variants"),
)
NAMES = tuple(dict.fromkeys(experiment.name for experiment in EXPERIMENTS))


def find(name: str) -> list[Experiment]:
    if name not in NAMES:
        close = difflib.get_close_matches(str(name), NAMES, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UpliftError(f"There is no experiment {name!r}.{hint} They are: {', '.join(NAMES)}.")
    return [experiment for experiment in EXPERIMENTS if experiment.name == name]


def can_run(name: str, job: Job) -> bool:
    """`name` is an experiment's, or "tune"."""
    return any(not experiment.lack(job) for experiment in _rows(name))


def choose(name: str, job: Job) -> Callable[..., Any]:
    """The function of the first experiment or tuner with that name for which nothing is lacking."""
    rows = _rows(name)
    for row in rows:
        if not row.lack(job):
            function: Callable[..., Any] = pkgutil.resolve_name(row.plan)
            return function
    raise UpliftError(f"`{name}` {rows[0].lack(job)}")


def make_plan(name: str, harness: Harness, values: Any) -> Plan:
    plan: Plan = choose(name, harness.job)(harness, values)
    return plan


def _rows(name: str) -> list[Experiment]:
    return [each.tuner for each in FRAMEWORKS if each.tuner] if name == "tune" else find(name)
