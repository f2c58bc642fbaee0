"""Runs an experiment's arms for a set number of steps, so that a busy machine skips none."""

from uplift_nb._api.experimenting import open_harness
from uplift_nb._experiments.arms import StopRule
from uplift_nb._frameworks.catalogue import make_plan


def exercise(step=None, data=None, name="synthetic-input", values=None):
    """Gives the timing of each arm, by name."""
    timings = {}
    with open_harness(name, step, data, 600, None) as harness:
        for arm in make_plan(name, harness, values).arms:
            timings[arm.name] = timing = arm.run(StopRule(1e-6, 4))
            arm.costs.append((min(timing.steps_s, default=0.0), 0.0))  # later arms may ask
    return timings
