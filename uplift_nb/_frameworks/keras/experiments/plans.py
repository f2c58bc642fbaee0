"""Experiments on a Keras model and its loader. Each changes a setting for its own turns alone."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.outcome import Outcome
from uplift_nb._core.risks import ask_about_workers
from uplift_nb._experiments import values as checked
from uplift_nb._experiments.arms import Arm, Plan
from uplift_nb._experiments.batches import Batches
from uplift_nb._experiments.conclusion import fastest
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.plans.input import in_parallel
from uplift_nb._experiments.plans.step import graph_plan, xla_plan
from uplift_nb._experiments.purity.analysis import risk_of_threads
from uplift_nb._experiments.trainer import Trainer
from uplift_nb._frameworks.keras_layers import find_uncompilable
from uplift_nb._frameworks.keras_versions import batches_per_call, is_legacy

STEPS_PER_EXECUTION = (1, 4, 16, 64)
POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")
MOST_CALLBACKS = 6


def workers_question(loader: Any) -> str | None:
    risk = risk_of_threads(loader.__getitem__)
    return ask_about_workers(type(loader).__name__, risk) if risk else None


def workers(harness: Harness, values: Any) -> Plan:
    counts = (1, 2, 4, 8, 16) if values is None else checked.counts(values, "`workers`")
    loader: Any = harness.data
    arms = [
        harness.arm(f"workers {count}", functools.partial(loader.batches, count))
        for count in counts
        if values is not None or count != loader.workers
    ]
    question = workers_question(harness.job.data.value)
    return in_parallel(harness, arms, question and f"{question} If not, it would change your data.")


def _with_settings(harness: Harness, **settings: Any) -> Trainer:
    """On top of those that the harness's trainer has."""
    trainer: Any = harness.trainer
    return harness.trainer.retraced(settings={**trainer.settings, **settings})


def _require_xla(model: Any) -> None:
    if layers := find_uncompilable(model):
        raise UpliftError(
            f"XLA cannot be tried: the layer `{layers[-1].name}` does not support it."
        )


def graph(harness: Harness, values: Any) -> Plan:
    trainer: Any = harness.trainer
    model, backend = trainer.model, trainer.backend

    def arm(name: str) -> Arm:
        settings = {"_run_eagerly": name == "eager"}
        if name == "eager" or backend.name == "JAX":
            settings["_jit_compile"] = name != "eager"
        if settings.get("_jit_compile"):
            _require_xla(model)
        changed = replace(_with_settings(harness, **settings), around=backend.allowing_graphs)
        return harness.arm(name, trainer=changed)

    is_eager = model.run_eagerly or backend.forces_eager(model)
    return graph_plan(harness, values, ["graph" if is_eager else "eager"], arm)


def xla(harness: Harness, values: Any) -> Plan:
    model = harness.job.model.value
    if model.run_eagerly:
        raise UpliftError("XLA needs a graph, and the model runs eagerly. Try `graph` first.")

    def arm(name: str, is_on: bool) -> Arm:
        if is_on:
            _require_xla(model)
        return harness.arm(name, trainer=_with_settings(harness, _jit_compile=is_on))

    return xla_plan(harness, values, bool(model.jit_compile), arm)


def steps_per_execution(harness: Harness, values: Any) -> Plan:
    model = harness.job.model.value
    if model.run_eagerly:
        raise UpliftError("Steps that run eagerly gain nothing from this. Try `graph` first.")
    counts = [count for count in STEPS_PER_EXECUTION if count != batches_per_call(model)]
    if values is not None:
        counts = checked.counts(values, "`steps_per_execution`")
    elif harness.run and len(harness.run.steps):
        affordable = harness.context.budget.seconds / 60 / harness.run.steps.duration_s.min()
        counts = [count for count in counts if count <= max(affordable, counts[0])]

    def batches(count: int) -> Batches:
        """A pass has to hold several calls."""
        data = harness.data
        return data.batches() if (data.length or 0) >= 8 * count else data.lengthened(8 * count)

    arms = [
        harness.arm(
            f"{count} per call",
            functools.partial(batches, count),
            _with_settings(harness, steps_per_execution=count),
        )
        for count in counts
    ]
    note = "Callbacks and the progress bar then run once for each call, not for each batch."
    return Plan([harness.baseline(), *arms], notes=[note])


def mixed_precision(harness: Harness, values: Any) -> Plan:
    model = harness.job.model.value
    if is_legacy(model):
        raise UpliftError(
            "`tf_keras` fixes a layer's precision when it is built, so it cannot be changed in "
            "place. Build the model again after `mixed_precision.set_global_policy`, train it, and "
            "`compare` the two recordings."
        )
    import keras

    layers = list(model._flatten_layers())
    for layer in layers:
        if layer.dtype_policy.name not in POLICIES and layer.weights:
            raise UpliftError(
                f"The layer `{layer.name}` keeps its weights as {layer.dtype_policy.name}, so its "
                "precision cannot be changed in place. Build the model with float32 weights."
            )
    has_gpu = harness.job.model.backend.has_accelerator()
    usual = list(POLICIES[1:] if has_gpu else POLICIES[2:])
    if any(layer.dtype_policy.name in POLICIES[1:] for layer in layers):
        usual = ["float32"]
    # The loss is computed from the last layer, which is usually left in float32.
    last = list(model.layers[-1]._flatten_layers()) if len(model.layers) > 1 else []
    inner = [
        layer
        for layer in layers
        if layer.dtype_policy.name in POLICIES
        and not isinstance(layer, keras.layers.InputLayer | keras.Model)
    ]
    arms = []
    for name in usual if values is None else checked.choices(values, POLICIES):
        policy = keras.DTypePolicy(name)
        policies = {layer: policy for layer in inner if name == "float32" or layer not in last}
        arms.append(harness.arm(name, trainer=harness.trainer.retraced(policies=policies)))
    notes = [
        "Only speed is measured. To keep a policy, set it with "
        "`keras.mixed_precision.set_global_policy` before the model is built; `mixed_float16` then "
        "also scales the loss, which costs a little."
    ]
    notes += [] if has_gpu else ["This ran on a CPU, where few processors gain from it."]
    return Plan([harness.with_device_peak(arm) for arm in (harness.baseline(), *arms)], notes=notes)


def callbacks(harness: Harness, values: Any) -> Plan:
    run = harness.run
    if run is None or run.kind != "fit":
        raise UpliftError(
            "`callbacks` uses what each one cost in the last `fit`, and does not run them again. "
            "Train with them first, and leave out `model` and `dataset`."
        )
    steps = max(int((~run.steps.warmup).sum()), 1)
    costs: dict[str, float] = {}
    for cost in sorted(run.host_costs, key=lambda cost: -cost.seconds):
        if cost.kind == "callback" and cost.source.name:
            costs[cost.source.name] = costs.get(cost.source.name, 0.0) + cost.seconds / steps
    if not costs:
        raise UpliftError("No callback held up the last `fit`, so there is nothing to compare.")
    names = list(costs)[:MOST_CALLBACKS] if values is None else checked.choices(values, list(costs))
    total_s = sum(costs.values())

    def pausing(seconds: float) -> Trainer:
        return replace(harness.trainer, pause_s=max(seconds, 0.0))

    removed = {f"without {name}": costs[name] for name in names}
    if len(names) > 1:
        removed["without any" if len(names) == len(costs) else "without these"] = sum(
            removed.values()
        )
    arms = [harness.arm(name, trainer=pausing(total_s - s)) for name, s in removed.items()]
    for arm, callback in zip(arms, [*names, ""], strict=False):
        arm.extras["cost_s"] = removed[arm.name]
        arm.without_callback, arm.is_reference = callback, not callback

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        best = fastest([outcome for outcome in outcomes if outcome.without_callback])
        if best is None:
            return None
        return (
            f"`{best.without_callback}` costs {units.seconds(best.extras['cost_s'])} "
            f"a step: without it, training is {best.pace}."
        )

    note = "Replayed: no callback ran. Each step paused for as long as they took in your run."
    return Plan([harness.baseline(pausing(total_s)), *arms], conclude, [note])
