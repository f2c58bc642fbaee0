"""Runs a profile from its request to its report."""

import importlib.util
from typing import Any

import numpy as np

from uplift_nb._api import experimenting, process
from uplift_nb._api.progress import Show
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.findings import Diagnosis
from uplift_nb._core.summary import summarise_runs
from uplift_nb._diagnosis import model_layers
from uplift_nb._diagnosis.account import Account, saving_of
from uplift_nb._diagnosis.pooling import pooled
from uplift_nb._diagnosis.verdict import has_enough_steps, judge
from uplift_nb._frameworks import borrowing
from uplift_nb._recorder.assemble import assemble
from uplift_nb._views.profile import Profile

BUDGET_S, BASELINE_S = 30.0, 1.5


def profile(
    model: Any,
    dataset: Any,
    logdir: Any,
    verdict: Diagnosis | None = None,
    show: Show | None = None,
    budget_s: float = BUDGET_S,
) -> Profile:
    """The profiler slows a step, so the verdict is never drawn from its capture.

    Unless it is given, it is that of the latest run, or of a short one that is recorded first.
    """
    _require_tensorflow(model)
    from uplift_nb._frameworks.tensorflow.experiments import profile_session
    from uplift_nb._frameworks.tensorflow.profiler import keeping

    profile_session.require_free()
    with (
        process.hooks(),
        experimenting.open_harness("profile", model, dataset, budget_s, show) as harness,
    ):
        folder = None if logdir is None else keeping.prepare(logdir)
        # A model that is passed may have been compiled anew since it was recorded.
        if verdict is None and harness.run and model is None and dataset is None:
            latest = judge([harness.run])
            verdict = latest if has_enough_steps(harness.run) else None
        if verdict is None:
            verdict = judge(
                pooled(experimenting.record_training(harness, BASELINE_S), lambda _: True)
            )
        capture, space = profile_session.capture(harness)
        batch = float(np.median(harness.data.first.sizes))
    computing = summarise_runs(verdict.runs).compute_fraction
    advice = model_layers.findings(capture, computing, batch)
    verdict, advice = model_layers.reconsidered(verdict, advice, batch)
    account = Account.behind(verdict)
    advice = [account.with_gain(each, saving_of(each, account.runs[-1])) for each in advice]
    return Profile(verdict, advice, capture, folder and keeping.keep(space, folder))


def _require_tensorflow(model: Any) -> None:
    last_job = process.session.last_job
    placement = assemble(last_job.log, 0.0).placement if last_job else None
    if other := borrowing.find_own_profiler(model, placement.framework if placement else None):
        raise UpliftError(
            f"`profile` needs TensorFlow's profiler, and this step runs on {other.name}. "
            f"{other.own_profiler}"
        )
    if not importlib.util.find_spec("tensorflow"):
        raise UpliftError("Looking inside a step needs TensorFlow: pip install tensorflow")
