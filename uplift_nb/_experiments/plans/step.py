"""The `graph` and `xla` experiments, from the arms that an adapter makes for them."""

from collections.abc import Callable, Sequence
from typing import Any

from uplift_nb._experiments import values as checked
from uplift_nb._experiments.arms import Arm, Plan
from uplift_nb._experiments.harness import Harness


def graph_plan(
    harness: Harness, values: Any, usual: Sequence[str], make_arm: Callable[[str], Arm]
) -> Plan:
    names = usual if values is None else checked.choices(values, ("eager", "graph"))
    arms = [make_arm(name) for name in names]
    for arm in arms:
        arm.is_reference = arm.name == "eager"
    return Plan([harness.baseline(), *arms])


def xla_plan(
    harness: Harness, values: Any, is_on: bool, make_arm: Callable[[str, bool], Arm]
) -> Plan:
    settings = [not is_on] if values is None else checked.choices(values, (True, False))
    arms = [make_arm("xla on" if setting else "xla off", bool(setting)) for setting in settings]
    note = "Compiling is warm-up, and is not counted. XLA compiles again for each new shape."
    return Plan([harness.baseline(), *arms], notes=[note])
