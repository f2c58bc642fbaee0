"""Experiments on how a step of the user's own runs: eagerly, as a graph, or under XLA."""

import functools
from dataclasses import replace
from typing import Any

import tensorflow as tf

from uplift_nb._experiments.arms import Arm, Plan, StopRule, Timing
from uplift_nb._experiments.borrowing.python_state import PythonState
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.plans.step import graph_plan, xla_plan
from uplift_nb._experiments.trainer import RecordedStep, functions_of
from uplift_nb._frameworks.tensorflow.experiments.backend import running_eagerly


def graph(harness: Harness, values: Any) -> Plan:
    def arm(name: str) -> Arm:
        if name == "graph":
            return _compiled_arm(harness, name, use_xla=False)
        eager = harness.trainer.retraced(around=lambda: running_eagerly(True))
        return harness.arm(name, trainer=eager)

    usual = ["graph", "eager"]  # a plain function may call compiled ones
    if all(map(_is_graph, functions_of(harness.job.model.value))):
        usual = ["graph" if tf.config.functions_run_eagerly() else "eager"]
    return graph_plan(harness, values, usual, arm)


def xla(harness: Harness, values: Any) -> Plan:
    is_on = any(getattr(f, "_jit_compile", False) for f in functions_of(harness.job.model.value))
    return xla_plan(harness, values, is_on, functools.partial(_compiled_arm, harness))


def _is_graph(function: Any) -> bool:
    return hasattr(function, "python_function")


def _compiled_arm(harness: Harness, name: str, use_xla: bool) -> Arm:
    """The user's step under a `tf.function` of ours."""

    def traced(function: Any) -> Any:
        if not _is_graph(function):
            return tf.function(function, jit_compile=use_xla)
        return tf.function(function.python_function, function.input_signature, jit_compile=use_xla)

    step = harness.job.model.value
    functions = [traced(function) for function in functions_of(step)]
    step = replace(step, functions=functions) if isinstance(step, RecordedStep) else functions[0]
    trainer = harness.trainer.retraced(step=step, around=lambda: running_eagerly(False))
    arm = harness.arm(name, trainer=trainer)
    run = arm.run

    def run_and_restore(rule: StopRule) -> Timing:
        # Tracing leaves symbolic tensors in whatever Python state the step keeps.
        state = PythonState(harness.job.model.reachable)
        try:
            return run(rule)
        finally:
            state.restore()

    arm.run = run_and_restore
    return arm
